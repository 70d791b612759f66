"""What a rule such as `Read(./secrets/**)` or `Bash(git push *)` covers."""

import contextlib
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from agent import Context, Json, Question, Refusal, parse_json
from onefold_plugins._their_files.reading import name_of
from onefold_plugins.hooks.calls import ToolUse, command_fits, names_tool, path_fits, simple_commands, use_of

COVERS = frozendict(Read=("Read", "Edit"), Edit=("Edit",), Write=("Edit",))
CHANGES_ITS_FILES = r"(rm|mv|tee|touch|truncate)\b|sed( .*)? (-\w*i|--in-place)"
TAKES_FILES = r"(cat|head|tail|less|more|nl|sort|cut|[ef]?grep|rg|sed|awk|jq|diff|strings|base64|xxd|cp|mv|rm) "
QUOTED = r"""(\b(?:(?:ba|z|da)?sh(?: +-\w+)* +-\w*c|eval) +)?(?:'([^']*)'|"((?:[^"\\]|\\.)*+)")"""
ONLY_NAMES = r"(test|\[|git check-ignore) "
EXCLUDING = r"--(exclude|exclude-dir|ignore|ignore-dir)"
STARTS_WITH_A_PATTERN = r"([ef]?grep|rg|git grep)(?= )(?!.* (-[a-zA-Z]*[ef]|--regexp|--file|[<>]))"
MAX_EXPANDED = 1000  # files for one word with a wildcard


class Rule(NamedTuple):
    kind: str  # "deny" or "ask"
    text: str
    tool: str
    pattern: str
    source: str
    file: Path
    anchor: Path  # where /path starts
    folders: tuple[Path, ...]  # where a relative path starts
    exceptions: tuple[str, ...] = ()


def rules_in(context: Context, path: Path, data: bytes, anchor: Path) -> list[Rule]:
    source = name_of(context, path)
    folders = (context.workdir, anchor) if anchor == context.top else (context.workdir,)
    rules: list[Rule] = []
    try:
        permissions = parse_json(data).get("permissions") or {}
        lists = {kind: permissions.get(kind) or [] for kind in ("deny", "ask")}
    except ValueError, AttributeError, RecursionError:
        context.notice(f"The permission rules in {source} do not hold: it is not valid settings.", warning=True)
        return []
    for kind, texts in lists.items():
        for text in texts if isinstance(texts, list) else [texts]:
            if not (parts := re.fullmatch(r"(?s)([\w*.-]+)(?:\((.*)\))?", str(text).strip())):
                context.notice(f"Skipped {text!r} in {source}: write Tool or Tool(pattern).", warning=True)
                continue
            tool, pattern = parts.groups("")
            if tool in COVERS and pattern.startswith("!"):
                for index, earlier in enumerate(rules):
                    if (earlier.kind, earlier.tool) == (kind, tool):
                        rules[index] = earlier._replace(exceptions=(*earlier.exceptions, pattern[1:]))
            else:
                rules.append(Rule(kind, parts[0], tool, pattern, source, path, anchor.resolve(), folders))
    return rules


def covers_path(rule: Rule, path: Path) -> bool:
    def fits(pattern: str, path: Path) -> bool:
        folders = (rule.anchor,) if pattern.startswith("/") else rule.folders
        pattern = re.sub(r"(?<=[^/~])/\*\*$", "", pattern.removeprefix("./"))  # so src/** holds at any depth
        return any(path_fits(pattern, path, folder, case_sensitive=False) for folder in folders)

    if not fits(rule.pattern, path):
        return False
    if not any(fits(exception, path) for exception in rule.exceptions):
        return True
    return rule.pattern.startswith(("/", "~/")) or fits(rule.pattern, path.parent)


def covers_host(pattern: str, url: str) -> bool:
    wanted = re.escape(pattern.removeprefix("domain:").strip().lower().removesuffix("."))
    wanted = re.sub(r"^\\\*(?=\\\.|$)", ".+", wanted).replace(r"\*", "[^.]*")
    with contextlib.suppress(ValueError):
        return bool(re.fullmatch(wanted, (urlsplit(url.strip()).hostname or "").removesuffix(".")))
    return False


def scripts_in(command: str) -> Iterator[str]:
    """It, and what it hands to another shell."""
    yield command
    for shell, single, double in re.findall(QUOTED, command):
        if shell:
            yield from scripts_in(single or double.replace('\\"', '"'))


def covers_use(rule: Rule, use: ToolUse) -> bool:
    if not names_tool(rule.tool, use):
        return False
    if rule.pattern in ("", "*"):
        return True
    if use.name == "Bash":
        return any(command_fits(rule.pattern, script) for script in scripts_in(use.input["command"]))
    return use.name == "WebFetch" and covers_host(rule.pattern, use.input["url"])


def rules_for_file(context: Context, rules: list[Rule], access: str, path: Path) -> list[Rule]:
    """A link counts by its own name and by its target's, and a copy in an --eval run as its original."""
    paths = {Path(os.path.abspath(path)), Path(os.path.realpath(path))}
    if context.parent:
        inside = [path.relative_to(context.workdir) for path in paths if path.is_relative_to(context.workdir)]
        paths |= {context.parent.workdir / name for name in inside}
    fitting = (rule for rule in rules if rule.pattern and access in COVERS.get(rule.tool, ()))
    return [rule for rule in fitting if any(covers_path(rule, path) for path in paths)]


def without_mentions(words: list[str]) -> list[str]:
    """A name that is only searched for, left out or tested for is not read."""
    if re.match(ONLY_NAMES, " ".join(words)) and not {"<", ">", ">>"}.intersection(words):
        return []
    kept = []
    for before_that, before, word, after in zip(["", "", *words], ["", *words], words, [*words[1:], ""], strict=False):
        is_excluded = re.fullmatch(EXCLUDING, before) or re.match(f"{EXCLUDING}=", word)
        is_pruned = before in ("-name", "-path") and (after == "-prune" or before_that in ("!", "-not"))
        if not (is_excluded or is_pruned):
            kept.append(word)
    if re.match(STARTS_WITH_A_PATTERN, " ".join(kept)):
        start = 2 if kept[0] == "git" else 1
        operands = (place for place in range(start, len(kept)) if not kept[place].startswith("-"))
        for place in itertools.islice(operands, 1):
            kept[place] = "PATTERN"
    return kept


def files_in(context: Context, command: str) -> Iterator[tuple[str, Path]]:
    """The files that a command plainly names, each with "Read" or "Edit"."""
    folders = [context.workdir]
    for part in simple_commands(command.replace("\0", "")):
        part = re.sub(r"\$HOME\b|\$\{HOME\}", "~", part)
        try:
            words = shlex.split(re.sub(r"[<>]+", r" \g<0> ", part))
        except ValueError:
            words = re.findall(r"""[<>]+|[^\s<>"']+""", part)
        most = MAX_EXPANDED if re.match(TAKES_FILES, part) else 0  # elsewhere a * may be code
        for before, word in itertools.pairwise(without_mentions(words)):
            if words[0] in ("echo", "printf") and before not in ("<", ">", ">>"):
                continue
            is_target = before in (">", ">>") or (words[0] == "cp" and word == words[-1])
            is_changed = is_target or re.match(CHANGES_ITS_FILES, part)
            name = os.path.expanduser(re.sub(r"^(--?[\w-]+=|\w+[=:]|@)", "", word))
            for folder in folders:
                found = itertools.islice(glob.iglob(name, root_dir=folder), most)
                for path in {folder / each for each in (name, *found)}:
                    if is_changed or os.path.lexists(path):
                        yield "Edit" if is_changed else "Read", path
        if len(words) == 2 and words[0] in ("cd", "pushd"):
            folders = [context.workdir, folders[-1] / os.path.expanduser(words[1])]


def enforce(context: Context, rules: list[Rule], subject: str, tool: str, may_ask: bool = True) -> None:
    for rule in rules:
        if rule.kind == "deny":
            reason = f"The user's rule {rule.text} in {rule.source} denies this."
            raise Refusal(f"{reason} Do not look for another way. If you need it, tell the user.")
    if rules and may_ask:
        title = f"what the rule {rules[0].text} in {rules[0].source} asks about"
        context.approve(Question(title, context.mask(subject), f"--allow {tool}"))


def check_call(context: Context, rules: list[Rule], name: str, arguments: Json) -> None:
    use = use_of(context, name, arguments)
    found = [rule for rule in rules if covers_use(rule, use)]
    if use.path:
        written = context.workdir / os.path.expanduser(arguments["path"])
        for path in {written, use.path}:
            found += rules_for_file(context, rules, "Edit" if use.changes_file else "Read", path)
    elif use.name == "Bash":
        for access, path in {*files_in(context, script) for script in scripts_in(arguments["command"])}:
            found += rules_for_file(context, rules, access, path)
    enforce(context, found, f"{name} {use.path or use.input.get('command') or use.input}", name)


def check_file(context: Context, rules: list[Rule], access: str, path: Path) -> None:
    """For a file that is attached, or that a tool found under a like name. A call was asked about already."""
    use = ToolUse(access, {})
    found = [rule for rule in rules if covers_use(rule, use)] + rules_for_file(context, rules, access, path)
    enforce(context, found, f"read_file {path}", "read_file", may_ask=not context.call)
