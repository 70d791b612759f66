"""Claude Code's `permissions.deny` and `permissions.ask`. They only take away, so they need no trust.

Plug-ins load by name, and this one must see a read before `documents` answers it.
"""

from collections.abc import Iterator
from pathlib import Path

from agent import Context, Event, Json, ToolResult, Write, hook
from onefold_plugins._their_files import content_of, count, home_of
lazy from onefold_plugins.denials.keeping import Kept, check_rules_stay, files_with_rules, keep_rules_in
lazy from onefold_plugins.denials.output import without_denied_files
lazy from onefold_plugins.denials.rules import Rule, check_call, check_file, rules_in


class Denials:
    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.files: list[Kept] = []


def read_rules(context: Context) -> Iterator[Rule]:
    own = home_of(context, "claude")
    anchors = {own / "settings.json": own}  # where a file's /path starts
    for folder in (context.workdir, context.top):
        for name in ("settings.json", "settings.local.json"):
            anchors.setdefault(folder / ".claude" / name, folder)
    for path, anchor in anchors.items():
        data = content_of(path)  # `hooks` tells of one that cannot be read
        if b'"deny"' in data or b'"ask"' in data:
            yield from rules_in(context, path, data, anchor)


@hook("start")
def keep_rules(context: Context) -> None:
    """A further agent has its parent's. Under --eval the parent never starts, so they are read for it."""
    inherited = context.parent.state(Denials).rules if context.parent else []
    context.state(Denials).rules = inherited or list(read_rules(context.parent or context))


@hook("found")
def count_rules(context: Context) -> list[str]:
    return count(len(context.state(Denials).rules), "permission rule")


@hook("before_call")
def before_tool(context: Context, name: str, arguments: Json) -> None:
    state = context.state(Denials)
    if state.rules:
        check_call(context, state.rules, name, arguments)
        state.files = files_with_rules(context, state.rules, arguments["command"]) if name == "bash" else []


@hook("after_call")
def after_tool(context: Context, result: ToolResult) -> str:
    state = context.state(Denials)
    if state.rules:
        result.text = without_denied_files(context, state.rules, result)
    return check_files(context)


@hook("event")
def after_interruption(context: Context, event: Event) -> None:
    if isinstance(event, ToolResult):
        check_files(context)


def check_files(context: Context) -> str:
    state = context.state(Denials)
    files, state.files = state.files, []
    return "\n".join(keep_rules_in(context, state.rules, kept) for kept in files).strip()


@hook("read")
def before_reading(context: Context, path: Path, _offset: int, _limit: int) -> None:
    if rules := context.state(Denials).rules:
        check_file(context, rules, "Read", path)


@hook("before_text")
def before_a_plug_in_reads(context: Context, path: Path) -> None:
    """Nobody asked for this file, so it is not worth a question."""
    if rules := context.state(Denials).rules:
        check_file(context, [rule._replace(kind="deny") for rule in rules], "Read", path)


@hook("edit")
def before_editing(context: Context, path: Path, *_change: object) -> None:
    if rules := context.state(Denials).rules:
        check_file(context, rules, "Edit", path)


@hook("before_write")
def before_writing(context: Context, write: Write) -> None:
    if rules := context.state(Denials).rules:
        check_file(context, rules, "Edit", write.path)
        check_rules_stay(context, rules, write.path, write.before, write.after)
