"""Where other agents keep their files. The `instructions`, `skills` and `commands` plug-ins share this package."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from agent import MB, Context

# Each agent's folder in the home folder, and the variable that moves it. In a project it is .NAME.
HOMES = frozendict(
    claude=(".claude", "CLAUDE_CONFIG_DIR"),
    agents=(".agents", ""),
    codex=(".codex", "CODEX_HOME"),
    pi=(".pi/agent", "PI_CODING_AGENT_DIR"),
    opencode=(".config/opencode", "OPENCODE_CONFIG_DIR"),
)
FITS_ANY_WINDOW = 400  # tokens
FILES_SHARE = 0.3  # of the window
MAX_FILES_TOKENS = 60_000


class Place:
    """A file or folder of some agent's. It is the person's `own`, or else a project's."""

    def __init__(self, path: Path, own: bool, agent: str = "") -> None:
        self.path = path
        self.own = own
        self.agent = agent

    def at(self, path: Path) -> Place:
        return Place(path, self.own, self.agent)


def home_of(context: Context, agent: str) -> Path:
    """Only the real environment moves it: a project's .env must not pass its files off as the person's."""
    name, variable = HOMES[agent]
    environment = context.settings.environment
    if moved := environment.get(variable):
        return Path(os.path.expanduser(moved)).absolute()
    if name.startswith(".config/") and os.path.isabs(environment.get("XDG_CONFIG_HOME", "")):
        return Path(environment["XDG_CONFIG_HOME"], agent)
    return Path.home() / name


def content_of(path: Path) -> bytes:
    """Empty for what is no file, or cannot be read."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(MB)
    return b""


def project_folders(context: Context) -> list[Path]:
    """From the workdir up to the repository's root. A home folder that is kept in git is no project."""
    if context.workdir == context.top:
        return [context.workdir]
    home = Path.home().resolve()
    above = (folder for folder in context.workdir.parents if folder.is_relative_to(context.top))
    return [context.workdir, *(folder for folder in above if not home.is_relative_to(folder))]


def places(context: Context, wanted: list[tuple[str, str]]) -> list[Place]:
    """Of these agents' subfolders, those that exist: the project's, nearest first, then the person's."""
    own = [Place(home_of(context, agent) / name, True, agent) for agent, name in wanted]
    own_paths = {place.path for place in own}
    found = [
        Place(folder / f".{agent}" / name, False, agent)
        for folder in project_folders(context)
        for agent, name in wanted
    ]
    found = [place for place in found if place.path not in own_paths]
    return [place for place in (*found, *own) if os.path.lexists(place.path)]


def share_of_window(context: Context, share: float, most: int, wanted: int) -> int:
    """In tokens. To look the window up takes time, and a short text fits any."""
    if wanted <= FITS_ANY_WINDOW or not context.model:
        return most
    return min(int(context.model.window * share), most)


def room_for_files(context: Context, wanted: int) -> int:
    """In tokens: for the instructions in the prompt, or the files that a template brings."""
    return share_of_window(context, FILES_SHARE, MAX_FILES_TOKENS, wanted)


def count(number: int, noun: str) -> list[str]:
    """A phrase for the start-up line, or none."""
    return [f"{number} {noun}{'s' * (number > 1)}"] if number else []


def listing(title: str, found: list[str], notes: list[str]) -> dict[str, Callable[[], str]]:
    """What --doctor shows, if there is anything."""
    lines = "\n        ".join([str(len(found)), *found, *dict.fromkeys(notes)])
    return {title: lambda: lines} if found or notes else {}
