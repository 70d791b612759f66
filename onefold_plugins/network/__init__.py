"""The network, host by host, for a bubblewrap sandbox. The rest loads when one starts."""

import re

from agent import Context, Json, Sandbox, ToolResult, UsageError, flag, hook
from onefold_plugins.network.hosts import HOST_PATTERN, Gate, host_pattern
lazy from onefold_plugins.network.bridge import connect

flag(
    "--allow-host",
    action="append",
    default=[],
    type=host_pattern,
    metavar="HOST",
    help="let commands reach name, *.name or localhost:PORT",
)


@hook("settings")
def check_hosts(context: Context) -> None:
    for pattern in context.settings.flags.allow_host:
        if not re.fullmatch(HOST_PATTERN, pattern):
            raise UsageError(f"--allow-host takes name, *.name or localhost:PORT, not {pattern!r}.")


@hook("sandbox")
def filter_hosts(context: Context, sandbox: Sandbox) -> None:
    if sandbox.backend == "bubblewrap" and not sandbox.plan.network:
        connect(context, sandbox)


@hook("before_call")
def get_ready(context: Context, name: str, arguments: Json) -> None:
    gate = context.state(Gate)
    gate.match_ports()
    if name == "bash":
        gate.latest_command = arguments["command"]


@hook("after_call")
def name_refused_hosts(context: Context, _result: ToolResult) -> str:
    gate = context.state(Gate)
    gate.match_ports()
    return "\n".join(f"[{note}]" for note in gate.take_notes())


@hook("attach")
def ask_again(context: Context, _task: str) -> None:
    """A refusal holds until the person has spoken again."""
    context.state(Gate).refused.clear()
