"""Tells the model what an edit has broken, and holds a turn to the person's check. The rest loads when needed."""

import itertools

from agent import Context, Reply, ToolResult, UsageError, UserMessage, Write, command, flag, hook
lazy from onefold_plugins.checks.edits import Edits
lazy from onefold_plugins.checks.rounds import Rounds, announcement

FILE_TOOLS = ("write_file", "edit_file")
flag("--check", metavar="COMMAND", help="a turn that changed files is done only when this passes")


def another_edit_follows(context: Context, result: ToolResult) -> bool:
    messages = reversed(context.conversation.messages)
    calls = next((message.calls for message in messages if isinstance(message, Reply)), ())
    return any(call.id == result.id and following.name in FILE_TOOLS for call, following in itertools.pairwise(calls))


@hook("before_write")
def note_write(context: Context, write: Write) -> None:
    context.state(Edits).begin(context, write)


@hook("after_call")
def report_faults(context: Context, result: ToolResult) -> str:
    if result.name not in FILE_TOOLS:
        return ""
    edits = context.state(Edits)
    edits.finish(saved=not result.error)
    # Between the edits of one reply, a file is often broken on purpose.
    return "" if another_edit_follows(context, result) else edits.report(context)


@hook("settings")
def refuse_blank_check(context: Context) -> None:
    """It would always pass, and is most likely a script's unset variable."""
    given = context.settings.flags.check
    if given is not None and not given.strip():
        raise UsageError('--check needs a command, such as --check "pytest -q".')


@command
def check(context: Context, argument: str) -> None:
    """[COMMAND] what changes must pass, or off"""
    flags = context.settings.flags
    if argument:
        is_quoted = argument[0] == argument[-1] in "\"'`" and argument.count(argument[0]) == 2
        is_a_path = is_quoted and (context.workdir / argument[1:-1]).is_file()
        given = argument[1:-1].strip() if is_quoted and not is_a_path else argument
        flags.check = None if given in ("off", "") else given
    if flags.check:
        context.notice(f"A turn that changes files is done only when this passes: {flags.check}")
    else:
        context.notice("No check is set. /check COMMAND sets one.")


@hook("attach")
def name_the_check(context: Context, _task: str) -> list[UserMessage]:
    return announcement(context) if context.settings.flags.check else []


@hook("before_end")
def hold_to_the_check(context: Context, answer: str) -> str | None:
    return context.state(Rounds).objection(context, answer) if context.settings.flags.check else None
