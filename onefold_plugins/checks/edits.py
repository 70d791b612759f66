"""Follows each edit from before it is saved to its report."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from agent import MB, Context, Write, one_line
from onefold_plugins.checks.checkers import Finding, Installed, checkers_for
from onefold_plugins.checks.findings import added_findings, written_lines
from onefold_plugins.checks.running import Runner
from onefold_plugins.checks.syntax import kind_of, syntax_fault

MAX_CHARACTERS = MB
MAX_LINES = 6
UNUSED = re.compile(r"(?i)(?<!redefinition of )unused|(?:never|not) (?:used|read)")


@dataclass
class Change:
    path: Path
    before: str
    after: str
    # From the checkers that read only the disk, and so must run before the file is saved.
    old_findings: dict[Installed, list[Finding] | None] = field(default_factory=dict)
    named_by_core: bool = False  # it has told of a syntax error
    stamp: int = 0


def plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def stamp_of(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return 0


def listing(context: Context, title: str, findings: list[Finding]) -> list[str]:
    lines = [
        f"{context.name_of(finding.path)}:{finding.line}: {one_line(context.mask(finding.message), 200)}"
        for finding in findings[:MAX_LINES]
    ]
    if len(findings) > MAX_LINES:
        lines.append(f"and {len(findings) - MAX_LINES} more")
    return [title, *lines] if lines else []


class Edits:
    def __init__(self) -> None:
        self.runner = Runner()
        self.saving: Change | None = None
        self.due: dict[Path, Change] = {}
        self.broken: dict[Path, Change] = {}  # kept, so that the repair is compared with the last sound text
        self.latest: dict[Installed, tuple[int, list[Finding]]] = {}  # with the hash of the text that had them

    def checkers(self, context: Context, change: Change) -> list[Installed]:
        return checkers_for(context, self.runner, change.path, kind_of(change.path, change.after))

    def begin(self, context: Context, write: Write) -> None:
        self.saving = None
        if max(len(write.before), len(write.after)) > MAX_CHARACTERS:
            return
        change = Change(write.path, plain(write.before), plain(write.after), named_by_core=bool(write.syntax_error))
        earlier = self.due.get(write.path) or self.broken.get(write.path)
        if earlier and earlier.after == change.before:
            change = replace(change, before=earlier.before, old_findings=earlier.old_findings)
        else:
            for installed in self.checkers(context, change):
                if not installed.takes_text:
                    change.old_findings[installed] = installed.findings(context, self.runner, "", must_work=False)
        self.saving = change

    def finish(self, saved: bool) -> None:
        if saved and (change := self.saving):
            self.due[change.path] = replace(change, stamp=stamp_of(change.path))
            self.broken.pop(change.path, None)
        self.saving = None

    def new_syntax_error(self, context: Context, change: Change) -> str:
        fault = syntax_fault(context, self.runner, change.path, change.after)
        if not fault or syntax_fault(context, self.runner, change.path, change.before):
            return ""
        message = one_line(context.mask(fault.message), 200)
        return f"Warning: {context.name_of(change.path)} now has a syntax error at line {fault.line}: {message}"

    def were_all_there(self, change: Change, installed: Installed, new: list[Finding]) -> bool:
        """By the check after the previous edit, which spares a run. Settings may have changed, so it accuses none."""
        checked, old = self.latest.get(installed, (None, []))
        if checked != hash(change.before):
            return False
        if not written_lines(change.before, change.after).isdisjoint(finding.line for finding in new):
            return False
        return not added_findings(old, new, change.path, change.before, change.after)

    def new_findings(self, context: Context, change: Change, installed: Installed) -> list[Finding]:
        new = installed.findings(context, self.runner, change.after, must_work=True)
        if not new:
            return []
        old = change.old_findings.get(installed)
        if installed.takes_text:
            is_nothing_new = self.were_all_there(change, installed, new)
            self.latest[installed] = hash(change.after), new
            if is_nothing_new:
                return []
            old = installed.findings(context, self.runner, change.before, must_work=False) if change.before else []
        added = added_findings(old or [], new, change.path, change.before, change.after)
        if old is None or any(re.search(installed.checker.fatal, finding.message) for finding in old):
            # What was there before is not known, so only the edit's own lines are surely its doing.
            written = written_lines(change.before, change.after)
            return [finding for finding in added if finding.path == change.path and finding.line in written]
        return added

    def report(self, context: Context) -> str:
        # A turn may have been cut short, and undone, since an edit fell due.
        changes = [change for change in self.due.values() if change.stamp == stamp_of(change.path)]
        self.due = {}
        lines: list[str] = []
        found: dict[Finding, str] = {}
        for change in changes:
            error = self.new_syntax_error(context, change)
            if error or change.named_by_core:
                self.broken[change.path] = change
                lines += filter(None, [error])
                continue
            for installed in self.checkers(context, change):
                found |= dict.fromkeys(self.new_findings(context, change, installed), installed.checker.name)

        names = " and ".join(dict.fromkeys(found.values()))
        unused = [finding for finding in found if UNUSED.search(finding.message)]
        others = [finding for finding in found if not UNUSED.search(finding.message)]
        lines += listing(context, f"New from {names}:", others)
        lines += listing(context, "Unused so far, which is fine if a later edit uses it:", unused)
        lines += self.runner.notes
        self.runner.notes = []
        return "\n".join(lines)
