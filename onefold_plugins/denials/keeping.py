"""Rules stay in their files. One that was taken out would be gone at the next start."""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from agent import Context, Question, Refusal, decode, parse_json
from onefold_plugins._their_files import content_of
from onefold_plugins.denials.rules import Rule

SWITCHES_COMMITS = r"\bgit( -[Cc] \S+| --\S+)* (checkout|switch|bisect|rebase|merge|pull|stash)\b"


class Kept(NamedTuple):
    """A file with rules, as it was before a command."""

    path: Path
    real: Path
    content: bytes
    may_switch: bool  # whether the command may bring another commit


def files_with_rules(context: Context, rules: list[Rule], command: str) -> list[Kept]:
    """The project's, which a command can change."""
    may_switch = bool(re.search(SWITCHES_COMMITS, command))
    files = {rule.file for rule in rules if rule.file.is_relative_to(context.top)}
    return [Kept(path, path.resolve(), content_of(path), may_switch) for path in files]


def is_gits_doing(context: Context, kept: Kept) -> bool:
    """Whether the file is as the present commit has it, and git has its other versions."""
    name = f"./{kept.real.relative_to(context.workdir, walk_up=True).as_posix()}"
    committed = context.git("cat-file", "blob", f"HEAD:{name}") or b""
    is_as_committed = content_of(kept.path).splitlines() == committed.splitlines()
    return is_as_committed and bool(context.git("rev-list", "--all", "-1", "--", name))


def holds(rule: Rule, settings: str) -> bool:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        listed = parse_json(settings.encode(errors="replace"))["permissions"][rule.kind]
        return rule.text in str(listed) if isinstance(listed, str) else rule.text in map(str.strip, listed)
    return False


def check_rules_stay(context: Context, rules: list[Rule], path: Path, before: str, after: str) -> None:
    own = [rule for rule in rules if os.path.realpath(rule.file) == os.path.realpath(path)]
    if lost := [rule for rule in own if holds(rule, before) and not holds(rule, after)]:
        subject = f"{lost[0].source}: {', '.join(rule.text for rule in lost)}"
        context.approve(Question("removing permission rules", subject, "--allow protected"))


def keep_rules_in(context: Context, rules: list[Rule], kept: Kept) -> str:
    """After a command: put the file back, unless it still has its rules or the person agrees. Returns a note."""
    if (after := content_of(kept.path)) == kept.content:
        return ""
    if kept.may_switch and is_gits_doing(context, kept):
        return ""
    try:
        check_rules_stay(context, rules, kept.path, decode(kept.content), decode(after))
    except Refusal as refusal:
        note = f"{context.name_of(kept.path)} lost rules while a command ran, and was put back."
        aside = set_aside(context, kept.path.name, after)
        put_back(kept)
        context.notice(f"{note} The changed file is {aside}", warning=True)
        return f"[{note} {refusal}]"
    return ""


def set_aside(context: Context, name: str, content: bytes) -> Path:
    """With what undo takes away, as the change may be the person's."""
    undone = context.settings.data_folder / "undone"
    undone.mkdir(mode=0o700, exist_ok=True)
    copy = Path(tempfile.mkdtemp(prefix="rules-", dir=undone), name)
    copy.write_bytes(content)
    return copy


def put_back(kept: Kept) -> None:
    """Never through a link that the command made, which could lead anywhere."""
    for step in (kept.path.parent, kept.path):
        if step.is_symlink() and kept.path.resolve() != kept.real:
            step.unlink()
    if kept.path.is_fifo():  # a write to it would never end
        kept.path.unlink()
    kept.path.parent.mkdir(exist_ok=True)
    kept.path.write_bytes(kept.content)
