"""The instructions of a subfolder, and rules for certain paths, when the model works there."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

lazy from wcmatch import glob

from agent import Call, Context, ToolResult, cause, estimate_tokens, ignored_by_git
from onefold_plugins._their_files import HOMES, project_folders
from onefold_plugins._their_files.reading import name_of, tell_once
from onefold_plugins.instructions.finding import OVERRIDE, USUAL, Loaded, Rule, Search

OWN_FILES = (*USUAL, OVERRIDE, "CLAUDE.local.md", ".claude/CLAUDE.md", ".claude/rules")
INSTALLED = frozenset("node_modules bower_components site-packages .venv venv vendor Pods".split())
AGENTS_FOLDERS = frozenset({".git", *(f".{agent}" for agent in HOMES)})  # an AGENTS.md in a skill is the skill's
WORD = r""""([^"\n]+)"|'([^'\n]+)'|((?:\\ |[^\s;&|<>()=`"'])+)"""
MAX_WORDS = 200
DISTINCTIVE = 200  # characters of text that could not be another file's by chance
HEADING = "[The project has instructions for where you are working. Follow them there, also in what you just did.]"


def paths_in_command(workdir: Path, command: str) -> Iterator[Path]:
    """Each word that names something in a folder that exists, following `cd`."""
    folder = workdir
    previous = ""
    before_document = re.sub(r"(<<.*)(?s:.*)", r"\1", command)
    for parts in re.findall(WORD, before_document)[:MAX_WORDS]:
        word = "".join(parts).replace("\\ ", " ")
        path = folder / word
        if "/" in word or os.path.exists(path):
            yield path
            if previous == "cd":
                folder = path
        previous = word


def paths_in(context: Context, call: Call) -> list[Path]:
    if call.name == "bash":
        paths = list(paths_in_command(context.workdir, str(call.arguments.get("command", ""))))
    else:
        paths = [context.workdir / str(call.arguments.get("path", ""))]
    # On Windows, to resolve //host/name is to contact that host.
    local = (path for path in paths if path.anchor == context.workdir.anchor and "\0" not in str(path))
    return list(dict.fromkeys(Path(os.path.realpath(path)) for path in local))


def why_not(folder: Path, chain: list[Path]) -> str:
    """Why a folder's instructions are someone else's, if they are. `chain` leads to it from the project's own."""
    if any(step.name in INSTALLED for step in chain):
        return "it is in an installed package"
    repository = next((step for step in reversed(chain) if os.path.exists(step / ".git")), chain[0].parent)
    if repository != folder and ignored_by_git(repository, [folder.relative_to(repository).as_posix()]):
        return "git ignores that folder"
    return ""


def folders_with_instructions(context: Context, paths: list[Path]) -> Iterator[Path]:
    """On the way to each path, outermost first."""
    loaded = project_folders(context) if paths else []
    reasons = context.state(Loaded).reasons
    visited = set()
    for path in paths:
        chain = [step for step in (*reversed(path.parents), path) if step.is_relative_to(loaded[-1])]
        chain = [step for step in chain if step not in loaded]
        for depth, folder in enumerate(chain, 1):
            if folder.name in AGENTS_FOLDERS or not os.path.isdir(folder):
                break
            if folder in visited or not any(os.path.lexists(folder / name) for name in OWN_FILES):
                continue
            visited.add(folder)
            if folder not in reasons:
                reasons[folder] = why_not(folder, chain[:depth])
            if reason := reasons[folder]:
                context.notice_once(f"Skipped the instructions in {name_of(context, folder)}: {reason}.")
            else:
                yield folder


def applies(rule: Rule, path: Path) -> bool:
    """As in .gitignore, a bare name matches at any depth, and a folder's name all that it holds."""
    if not path.is_relative_to(rule.base):
        return False
    patterns = []
    for written in rule.patterns:
        pattern = written.removeprefix("./").strip("/")
        start = "" if "/" in written.rstrip("/") else "**/"
        patterns += [f"{start}{pattern}", f"{start}{pattern}/**"]
    name = path.relative_to(rule.base).as_posix()
    return glob.globmatch(name, patterns, flags=glob.GLOBSTAR | glob.BRACE | glob.DOTGLOB)


def search_for(context: Context, paths: list[Path]) -> Search:
    search = Search(context)
    for folder in folders_with_instructions(context, paths):
        search.add_folder(folder, [folder / name for name in USUAL])
    for rule in (*context.state(Loaded).rules, *search.rules):
        try:
            is_wanted = any(applies(rule, path) for path in paths)
        except Exception as error:  # the library's error for too many patterns is not public
            search.notes.append(f"Skipped {name_of(context, rule.place.path)}: {cause(error)}.")
        else:
            if is_wanted:
                search.add(rule.place)
    return search


def for_call(context: Context, call: Call, result: ToolResult) -> str | None:
    """Only what the history lacks. Undo, compaction and pruning can each take a file out of it again."""
    search = search_for(context, paths_in(context, call))
    tell_once(context, search.notes)
    if not search.files:
        return None
    started = context.conversation.started
    held = [started.system if started else "", *(message.text for message in context.conversation.messages)]
    held.append(result.text)
    added: list[str] = []
    room = context.page_tokens * 0.9  # the core cuts what all plug-ins add, in the middle
    for path, whole in search.files.values():
        name = name_of(context, path)
        text = context.mask(whole.replace("\r\n", "\n").strip())
        titled = f"Instructions from {name}:\n{text}"
        pointer = f"Instructions from {name} are too long to show here. Read that file."
        signs = [text if len(text) > DISTINCTIVE else titled, f"Instructions from {path}:\n{text}", pointer]
        if any(sign in message for sign in signs for message in (*held, *added)):
            continue
        if estimate_tokens(titled) > room:
            added.append(pointer)
            context.notice(f"{name} is too long to add to a result, so the model is asked to read it.", warning=True)
        else:
            added.append(titled)
            context.notice(f"Loaded {name}")
        room -= estimate_tokens(added[-1])
    return "\n\n".join([f"\n{HEADING}", *added]) if added else None
