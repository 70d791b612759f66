"""Leaves out what a search or a diff shows of a file that may not be read.

The sandbox does not hide such files: builds need some of them, and git would commit their absence.
"""

import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from agent import Context, ToolError, ToolResult
from onefold_plugins.denials.rules import Rule, rules_for_file

HEADING = re.compile(r"diff --git a/.* b/(.*)|diff -\S+ .*?(\S+)|==> (.*) <==")  # the last is `head`'s
IN_A_DIFF = r"[-+ @\\]|(index|new|deleted|old|similarity|rename) |$"
IN_A_DIFF_OF_WORDS = r"(?!commit [\da-f]{7})"
AFTER_A_NAME = re.compile("[:-]")  # as grep ends a file's name, before a match and before the lines around it
SAVED_AS = r"(\w+\.txt): use read_file or grep\.\]"
AROUND_A_CUT = r"(?m)^.*\n(\[\.\.\.( [\d,]+ characters left out \.\.\.)?\])\n.*"
MAX_NAME = 300
SHOWN_LINES = 2000  # at each end of a long output; more than a result has room for


def names_opening(line: str) -> Iterator[str]:
    """Also after a commit's name, as `git grep` may put it."""
    for end in itertools.islice(AFTER_A_NAME.finditer(line, 1, MAX_NAME), 12):
        yield line[: end.start()].rpartition(":")[2].strip('"')


class Sieve:
    """For the output of one command."""

    def __init__(self, context: Context, rules: list[Rule], command: str) -> None:
        self.context = context
        self.rules = rules
        entered = re.findall(r"""(?:\bcd|\bpushd| -C) +["']?([^\s;&|"']+)""", command)[:10]
        self.folders = {context.workdir, context.top, *(context.workdir / os.path.expanduser(name) for name in entered)}
        self.in_a_diff = IN_A_DIFF_OF_WORDS if re.search("--word-diff|--color-words", command) else IN_A_DIFF
        self.is_denied_file = functools.lru_cache(maxsize=4096)(self.names_denied_file)
        self.dropped: list[str] = []

    def is_denied(self, name: str) -> bool:
        paths = (folder / name.replace("\0", "") for folder in self.folders)
        return any(rules_for_file(self.context, self.rules, "Read", path) for path in paths)

    def names_denied_file(self, name: str) -> bool:
        return any(os.path.isfile(os.path.join(folder, name)) for folder in self.folders) and self.is_denied(name)

    def kept_lines(self, text: str) -> Iterator[str]:
        section = ""  # a pattern for the lines that belong to a denied file's heading
        for line in text.split("\n"):
            if heading := HEADING.fullmatch(line[: 2 * MAX_NAME]):
                belongs = self.in_a_diff if line.startswith("diff") else ".?"
                section = belongs if self.is_denied("".join(heading.groups(""))) else ""
                yield line
                continue
            section = section if re.match(section, line) else ""
            if section or any(map(self.is_denied_file, names_opening(line))):
                self.dropped.append(line)
            else:
                yield line

    def sift_saved(self, saved: Path, shown: str) -> str:
        """A long output is shown cut, perhaps between a heading and its lines. Its file has all of it."""
        kept = list(self.kept_lines(saved.read_bytes().decode(errors="surrogateescape").replace("\r\n", "\n")))
        if not self.dropped:
            return shown
        saved.write_bytes("\n".join(kept).encode(errors="surrogateescape"))
        denied = set(self.dropped).difference(kept)
        whole_lines = re.sub(AROUND_A_CUT, r"\1", shown).split("\n")
        ends = "\n".join([*kept[:SHOWN_LINES], *kept[-SHOWN_LINES:]])
        allowed = set(self.context.mask(ends).split("\n"))  # the file has no masks
        comparable = (line for line in whole_lines if "[hidden:" not in line or line in allowed)
        return "\n".join(line for line in comparable if line not in denied)


def is_commands_output(context: Context, result: ToolResult) -> bool:
    """Or the file in which that of a job goes on."""
    with contextlib.suppress(ToolError, OSError, ValueError):
        if result.name == "read_file" and context.call:
            return context.resolve(str(context.call.arguments.get("path"))).parent == context.scratch / "output"
    return result.name == "bash"


def without_denied_files(context: Context, rules: list[Rule], result: ToolResult) -> str:
    denying = [rule for rule in rules if (rule.kind, rule.tool) == ("deny", "Read")]
    if not (denying and context.call and is_commands_output(context, result)):
        return result.text
    sieve = Sieve(context, denying, str(context.call.arguments.get("command")))
    text = result.text
    for name in re.findall(SAVED_AS, text[-2000:])[-1:]:
        with contextlib.suppress(FileNotFoundError):
            text = sieve.sift_saved(context.scratch / "output" / name, text)
    text = "\n".join(sieve.kept_lines(text))
    count = len(sieve.dropped)
    return f"{text}\n[Left out: {count:,} lines of files that the user's rules deny you.]" if count else text
