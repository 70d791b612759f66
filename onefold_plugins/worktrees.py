"""Asks first about a git worktree beside the project. Blocked half way, git leaves a branch or a folder behind."""

import contextlib
import os
import re
lazy import shlex

from agent import Context, Json, ToolError, hook

COMMAND = r"(?:^|[;&\n])\s*git worktree (add|remove) ([^;&|<>\n]*)"
CHANGES_FOLDER = r"\b(cd|pushd) "
TAKES_A_VALUE = ("-b", "-B", "--reason")


def path_among(arguments: str) -> str:
    """Empty if only the shell can tell."""
    with contextlib.suppress(ValueError):
        words = iter(shlex.split(arguments))
        for word in words:
            if word in TAKES_A_VALUE:
                next(words, None)
            elif not word.startswith("-"):
                return "" if re.search(r"[$`*,]", word) else word
    return ""


def is_allowed(context: Context, path: str) -> bool:
    try:
        context.resolve(path)
    except ToolError:
        return False
    return True


def is_beside(context: Context, path: str) -> bool:
    """Even if it has been added, the sandbox cannot take such a folder away."""
    real = (context.workdir / os.path.expanduser(path)).resolve()
    return (real / ".git").is_file() and not real.is_relative_to(context.workdir)


@hook("before_call")
def ask_first(context: Context, name: str, arguments: Json) -> Json | None:
    if name != "bash" or "worktree" not in arguments["command"] or arguments["access"] == "outside":
        return None
    found = re.search(COMMAND, arguments["command"])
    if not found or re.search(CHANGES_FOLDER, found.string[: found.start()]):
        return None
    if not (context.sandbox and (path := path_among(found[2]))):
        return None
    if found[1] == "remove":
        return arguments | {"access": "outside"} if is_beside(context, path) else None
    return None if is_allowed(context, path) else arguments | {"ask_for": f"{arguments['ask_for']},{path}"}
