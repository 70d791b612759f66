"""Git commands that would go wrong unnoticed in a sandbox with no terminal."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from agent import Context, Json, ToolError, ToolResult, hook

TAKES_A_VALUE = ("-b", "-B", "--reason")
EDITS_ITS_LIST = r"\bgit\b.* rebase\b.* (-i|--interactive)\b"
NEEDS_NO_EDITOR = r"(?i)sequence.editor|GIT_EDITOR|--autosquash|--exec| -x "
NO_EDITOR = "[There is no editor, so the rebase took its list as it was. To change it, set GIT_SEQUENCE_EDITOR.]"


def operands_among(arguments: list[str]) -> Iterator[str]:
    words = iter(arguments)
    for word in words:
        if word in TAKES_A_VALUE:
            next(words, None)
        elif not word.startswith("-"):
            yield word


def worktrees_in(context: Context, command: str) -> Iterator[tuple[str, Path]]:
    """Each action with its folder, unless only the shell can tell that."""
    for step in context.steps(command):
        match list(operands_among(step.words)):
            case ["git", "worktree", action, name, *_] if not re.search(r"[$`*,]", f"{step.folder}{name}"):
                yield action, (step.folder / os.path.expanduser(name)).resolve()


def is_allowed(context: Context, folder: Path) -> bool:
    try:
        context.resolve(str(folder))
    except ToolError:
        return False
    return True


@hook("before_call")
def ask_first(context: Context, name: str, arguments: Json) -> Json | None:
    """About a worktree beside the project. Blocked half way, git leaves a branch or a folder behind."""
    if name != "bash" or "worktree" not in arguments["command"]:
        return None
    if arguments["access"] == "outside" or not context.sandbox:
        return None
    for action, folder in worktrees_in(context, arguments["command"]):
        is_beside = (folder / ".git").is_file() and not folder.is_relative_to(context.workdir)
        if action == "add" and not is_allowed(context, folder):
            arguments = arguments | {"ask_for": f"{arguments['ask_for']},{folder}"}
        elif action == "remove" and is_beside:  # even an added folder cannot be taken away from inside
            arguments = arguments | {"access": "outside"}
    return arguments


@hook("after_call")
def name_unedited_list(context: Context, result: ToolResult) -> str:
    if not (context.call and "Successfully rebased" in result.text):
        return ""
    command = str(context.call.arguments.get("command"))
    return NO_EDITOR if re.search(EDITS_ITS_LIST, command) and not re.search(NEEDS_NO_EDITOR, command) else ""
