"""The scripts that a hook would run, as far as its command and those scripts spell them out."""

import contextlib
import functools
import itertools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from agent import MB, Context, decode
from onefold_plugins._their_files import project_folders
from onefold_plugins.hooks.listings import Handler

CODE = frozenset(
    ".sh .bash .zsh .fish .py .pyc .pyd .so .js .mjs .cjs .ts .mts .cts .rb .pl .php .lua .go .jar "
    ".awk .jq .ps1 .psm1 .cmd .bat .exe".split()
)
RUNNERS = frozenset("sh bash zsh source . exec node python python3 ruby perl".split())
INSTALLED = frozenset({"node_modules", ".venv", "venv", ".git"})
MAX_SCRIPT = 2 * MB
MAX_FILES = 5000
HOME = r"""(\$HOME|\$\{HOME\}|%USERPROFILE%)(?="?[/\\])"""
EXPANSION = r"""(\$\w+|\$\{[^{}]*\}+|\$\([^()]*\)|`[^`]*`|%\w+%)(?="?[/\\])"""
ASSIGNMENT = r"""\b(\w+)(?:=| = )(?:"([^"`(\n]{1,200})"|'([^'\n]{1,200})'|([^\s"'`(;]{1,200})(?![^\s;]))"""
ONLY_TEXT = r"""(?x)
    (?<![\w./-]) (echo|printf|e?grep|jq|say|notify-send|terminal-notifier|osascript|==)
    (\ + ( '[^'\n]*' | "(\\.|\$(?!\()|[^"\\$`\n])*+" | [\w./=-]+ ))+
    | \ =~\ [^\s$`]+
"""
MODULE_ENDINGS = ("", ".py", ".js", ".ts", "/__init__.py", "/index.js")


def assignments_in(script: str) -> dict[str, str]:
    return {name: "".join(forms) for name, *forms in re.findall(ASSIGNMENT, script)}


def simplified(script: str) -> str:
    """Without what cannot run. An unknown folder is taken for the project's, or the script's own."""
    script = re.sub(r"(?m)^[ \t]*#.*", "", script)
    if not re.search(r"\beval\b|\| *(ba|z)?sh\b", script):
        script = re.sub(ONLY_TEXT, "echo", script)
    values = assignments_in(script)
    script = re.sub(r"\$(\w+)|\$\{(\w+)\}", lambda use: values.get(use[1] or use[2], use[0]), script)
    script = re.sub(EXPANSION, ".", re.sub(HOME, "~", script))
    if sys.platform == "win32":
        script = re.sub(r"\\(?=[\w.])", "/", script)
    return re.sub(r">+ *[^\s;&|]+", "", script)


@functools.lru_cache(maxsize=64)
def commands_in(script: str) -> list[list[str]]:
    """Each simple command's words."""
    commands = []
    for part in re.split(r"[;&|()`\n]", simplified(script)):
        part = re.sub(r"^\s*((\w+=\S*|if|then|else|do|env|[!{])\s+)+", "", part)
        # Without quotes too, as they may hold a further command.
        commands.append(re.split(r"[\s=,<]+", re.sub("[\"']", "", part).strip()))
        with contextlib.suppress(ValueError):
            commands.append(shlex.split(part))
    return [words for words in commands if any(words)]


def is_program(path: Path) -> bool:
    if path.suffix:
        return path.suffix.lower() in CODE
    return os.path.isfile(path) and os.access(path, os.X_OK)


def is_shell(path: Path, text: str) -> bool:
    return path.suffix in (".sh", ".bash", ".zsh") or bool(re.match(r"#!.*\b(ba|da|z)?sh\b", text))


def is_installed(path: Path) -> bool:
    """A program that is not the hook's own, and too much for a person to trust."""
    return not INSTALLED.isdisjoint(path.parts) or (os.path.isfile(path) and path.stat().st_size > MAX_SCRIPT)


def named_by(script: str, folders: list[Path], arguments_too: bool = True) -> Iterator[Path]:
    """Also those that do not exist yet. Data, such as a log, stays the model's to change."""
    for words in commands_in(script):
        if words[0] == "cd":
            entered = (folder / os.path.expanduser(words[-1]) for folder in folders[:2])
            folders = list(dict.fromkeys([*folders, *filter(os.path.isdir, entered)]))
            continue
        for before, word in itertools.pairwise(["", *words]):
            may_run = arguments_too or not before or before in RUNNERS
            if not (word and may_run) or re.search(r"[*?$\\{}\[\]\0]|://|^-", word):
                continue
            paths = [Path(os.path.abspath(folder / os.path.expanduser(word))) for folder in folders]
            for path in list(filter(os.path.exists, paths)) or paths:
                is_started = "/" in word and not before and (not path.suffix or os.access(path, os.X_OK))
                is_given = before in RUNNERS and ("/" in word or os.path.isfile(path))
                is_argument = arguments_too and is_program(path)
                if (is_started or is_given or is_argument) and not os.path.isdir(path):
                    yield path


@functools.lru_cache(maxsize=64)
def imports_of(code: str) -> list[str]:
    """The modules that Python or JavaScript names, with slashes for Python's dots."""
    names = re.findall(r"""\b(?:require\(|import\(|import |from )["']([^"'\n]+)""", code)
    for package, members in re.findall(r"(?m)^[ \t]*(?:from ([\w.]+) )?import ([\w., ]+)(?:[;#].*)?\r?$", code):
        dotted = [package, *(f"{package}.{member.split()[0]}" for member in members.split(",") if member.strip())]
        names += [name.strip(".").replace(".", "/") for name in dotted if name.strip(".")]
    return names


def code_in(folder: Path) -> list[Path]:
    """Hooks keep logs and state beside themselves, which must not cost them their trust."""
    found = []
    count = 0
    for parent, folders, files in folder.walk(follow_symlinks=True):
        folders[:] = sorted(set(folders) - INSTALLED)
        count += len(folders) + len(files)
        if count > MAX_FILES:
            raise OSError(0, f"Over {MAX_FILES:,} files", str(folder))
        paths = (parent / name for name in sorted(files))
        found += [path for path in paths if is_program(path) or path.name == "package.json"]
    return found


class Exposed:
    """The folders that a cloned repository brings, or the model can change."""

    def __init__(self) -> None:
        self.roots: list[Path] = []


def is_exposed(context: Context, path: Path) -> bool:
    state = context.state(Exposed)
    state.roots = state.roots or [project_folders(context)[-1], *map(Path.resolve, context.settings.flags.add_dir)]
    return any(form.is_relative_to(root) for form in {path, Path(os.path.realpath(path))} for root in state.roots)


class Scripts:
    """What one hook would run at this moment."""

    def __init__(self, context: Context, handler: Handler, walk: Callable[[Path], list[Path]] = code_in) -> None:
        listing = handler.listing
        self.folder = listing.folder
        self.search_path = context.settings.environment.get("PATH", os.defpath)
        self.named: list[Path] = []  # the project's, whether or not they exist
        self.own: list[Path] = []  # the person's
        self.installed: list[Path] = []  # in the project
        self.read: set[Path] = set()  # those whose text is among the following
        self.shell = [handler.line]  # the text of each
        self.code: dict[Path, str] = {}  # in other languages
        self.hook_folders = [listing.path.with_name("hooks")] if listing.is_projects else []

        bases = [listing.folder, context.top] if "toplevel" in handler.line else [listing.folder]
        reached = list(dict.fromkeys([*named_by(handler.line, bases), *self.on_path(handler.line)]))
        for path in reached:
            reached += [further for further in dict.fromkeys(self.take(context, path)) if further not in reached]
        found = dict.fromkeys([*self.named, *(*walk(folder) for folder in dict.fromkeys(self.hook_folders))])
        self.installed += filter(is_installed, found)
        self.to_trust = [path for path in found if os.path.isfile(path) and path not in self.installed]

    def take(self, context: Context, path: Path) -> Iterable[Path]:
        """Notes a script, and returns those that it runs in its turn."""
        exposed = is_exposed(context, path)
        if is_installed(path):
            self.installed += [path] * exposed
            return []
        if exposed:
            self.named.append(path)
            around = [parent for parent in path.parents if parent.name in ("hooks", ".hooks")][:1]
            # The workdir may itself be in a folder of that name.
            self.hook_folders += [folder for folder in around if not context.workdir.is_relative_to(folder)]
        if not (os.path.isfile(path) and os.access(path, os.R_OK)):
            return []
        if not exposed:
            self.own.append(path)
        data = path.read_bytes()
        if b"\0" in data:
            return []
        text = decode(data)
        self.read.add(path)
        if is_shell(path, text):
            self.shell.append(text)
            started = named_by(text, [self.folder, path.parent], arguments_too=False)
            return [*filter(os.path.isfile, started), *self.on_path(text)]
        self.code[path] = text
        if exposed and not self.is_in_hook_folder(path):  # what it imports stays the model's to change
            return []
        modules = (path.parent / f"{name}{ending}" for name in imports_of(text) for ending in MODULE_ENDINGS)
        return [Path(os.path.abspath(module)) for module in modules if os.path.isfile(module)]

    def on_path(self, script: str) -> Iterator[Path]:
        """The person's own programs, such as those in ~/bin."""
        for name in sorted({words[0] for words in commands_in(script)} - RUNNERS):
            found = re.fullmatch(r"[\w.-]+", name) and shutil.which(name, path=self.search_path)
            if found and Path(found).is_relative_to(Path.home()):
                yield Path(found)

    def is_in_hook_folder(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.hook_folders))
