"""The `delegate` tool, and the subagents that people keep for Claude Code. The rest loads when needed."""

from collections.abc import Callable

from agent import Context, hook, tool
from onefold_plugins._their_files import count, listing, places
lazy from onefold_plugins.delegate.helper import ask_helper
lazy from onefold_plugins.delegate.roles import Role, catalogue, find_roles


class Roles:
    def __init__(self) -> None:
        self.found: dict[str, Role] = {}
        self.notes: list[str] = []
        self.own = ""  # in a helper, what it is told about itself


@tool(timeout=None, writes=False)
def delegate(context: Context, task: str, model: str = "", agent: str = "") -> str:
    """Give a wide search or a review to a read-only helper, and get only its answer. It knows nothing but
    task. Several run at once. Set model or agent only to one that you were told of."""
    return ask_helper(context, task, model, agent)


@hook("start")
def load_roles(context: Context) -> None:
    if not context.parent and (folders := places(context, [("claude", "agents")])):
        roles = context.state(Roles)
        roles.found = find_roles(context, folders, roles.notes)


@hook("system")
def describe_helpers(context: Context) -> str:
    roles = context.state(Roles)
    return catalogue(context, list(roles.found.values())) if roles.found else roles.own


@hook("found")
def count_roles(context: Context) -> list[str]:
    return count(len(context.state(Roles).found), "subagent")


@hook("doctor")
def list_roles(context: Context) -> dict[str, Callable[[], str]]:
    roles = context.state(Roles)
    return listing("Subagents", [f"{name}  {role.path}" for name, role in roles.found.items()], roles.notes)
