"""Leaves out what a search or a diff shows of a file that may not be read.

The sandbox does not hide such files: builds need some of them, and git would commit their absence.
"""

import functools
import os
import re
from collections.abc import Callable, Iterator

from agent import Context, ToolResult
from onefold_plugins.denials.rules import Rule, rules_for_file

HEADING = r"diff --git a/.* b/(.*)|diff -\S+ .*?(\S+)|==> (.*) <=="  # of a diff, or of `head` with several files
IN_A_DIFF = r"[-+ @\\]|(index|new|deleted|old|similarity|rename) |$"
AFTER_A_NAME = r":|-\d+-"  # as grep ends a file's name, before a match and before the lines around it
MAX_NAME = 300


def names_opening(line: str) -> Iterator[str]:
    """Also after a commit's name, as `git grep` may put it."""
    start = line[:MAX_NAME]
    for end in list(re.finditer(AFTER_A_NAME, start))[:3]:
        yield start[: end.start()].rpartition(":")[2].strip('"')


def kept_lines(text: str, is_denied: Callable[..., bool]) -> Iterator[str]:
    skipped = ""  # a pattern for the lines that belong to a denied file's heading
    for line in text.split("\n"):
        if heading := re.fullmatch(HEADING, line[: 2 * MAX_NAME]):
            belongs = IN_A_DIFF if line.startswith("diff") else "."
            skipped = belongs if is_denied("".join(heading.groups("")), may_be_gone=True) else ""
            yield line
        elif not (skipped and re.match(skipped, line or " ")):
            skipped = ""
            if not any(map(is_denied, names_opening(line))):
                yield line


def is_commands_output(context: Context, result: ToolResult) -> bool:
    """Or the file that has all of a long one."""
    path = str(context.call.arguments.get("path")) if context.call else ""
    return result.name == "bash" or (result.name == "read_file" and path.startswith(str(context.scratch)))


def without_denied_files(context: Context, rules: list[Rule], result: ToolResult) -> str:
    denying = [rule for rule in rules if (rule.kind, rule.tool) == ("deny", "Read")]
    if not (denying and is_commands_output(context, result)):
        return result.text
    command = str(context.call.arguments.get("command")) if context.call else ""
    entered = re.findall(r"""(?:\bcd|\bpushd| -C) +["']?([^\s;&|"']+)""", command)[:10]
    folders = {context.workdir, context.top, *(context.workdir / os.path.expanduser(name) for name in entered)}

    @functools.cache
    def is_denied(name: str, may_be_gone: bool = False) -> bool:
        paths = (folder / name.replace("\0", "") for folder in folders)
        files = paths if may_be_gone else filter(os.path.isfile, paths)
        return any(rules_for_file(context, denying, "Read", file) for file in files)

    kept = list(kept_lines(result.text, is_denied))
    if not (count := result.text.count("\n") + 1 - len(kept)):
        return result.text
    return "\n".join([*kept, f"[Left out: {count} lines of files that the user's rules deny you.]"])
