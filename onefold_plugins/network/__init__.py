"""The network, host by host, for a bubblewrap sandbox. The rest loads when one starts."""

from agent import Context, Json, Sandbox, ToolResult, UsageError, flag, hook
from onefold_plugins.network.hosts import HOST_FORMS, Gate, host_pattern
lazy from onefold_plugins.network.bridge import connect

flag(
    "--allow-host",
    action="append",
    default=[],
    metavar="HOST",
    help=f"let commands reach {HOST_FORMS}",
)


@hook("settings")
def check_hosts(context: Context) -> None:
    for written in context.settings.flags.allow_host:
        if not host_pattern(written):
            raise UsageError(f"--allow-host takes {HOST_FORMS}, not {written!r}.")


@hook("sandbox")
def filter_hosts(context: Context, sandbox: Sandbox) -> None:
    if sandbox.backend:
        context.state(Gate).can_filter = sandbox.backend == "bubblewrap"
    if sandbox.backend == "bubblewrap" and not sandbox.plan.network:
        connect(context, sandbox)


@hook("before_call")
def get_ready(context: Context, name: str, arguments: Json) -> None:
    if name == "bash":
        gate = context.state(Gate)
        for bridge in list(gate.bridges):
            bridge.match_ports(inside_too=bridge.may_serve)
        gate.latest_command = arguments["command"]


@hook("after_call")
def name_refused_hosts(context: Context, result: ToolResult) -> str:
    gate = context.state(Gate)
    for bridge in list(gate.bridges) if result.name == "bash" else ():
        if bridge.may_serve:
            bridge.match_ports()
    return "\n".join(f"[{note}]" for note in gate.take_notes(context))


@hook("attach")
def ask_again(context: Context, _task: str) -> None:
    """A refusal holds until the person has spoken again."""
    context.state(Gate).refused.clear()
