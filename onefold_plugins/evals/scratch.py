"""An agent in a scratch copy of the project, from which the project itself is out of reach."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from agent import Context, Json, Sandbox, Session, Settings, in_background, is_secret_file, one_line
from onefold_plugins._layers import delete
from onefold_plugins.evals import InScratch, UsedCopies, finish_deleting
from onefold_plugins.evals.tasks import Task

INHERITED_RULES = ("host: ", "env: ", "network: ")  # none of these lets a command write anywhere else
CP = "/bin/cp"


def copy_folder(source: Path, target: Path) -> None:
    """cp takes half as long, and does not compete for the interpreter with a deletion."""
    if sys.platform != "linux" or not os.path.exists(CP):
        shutil.copytree(source, target, symlinks=True)
        return
    contents = f"{source}/."  # of a link, cp would otherwise copy the link
    done = subprocess.run([CP, "-a", contents, target], capture_output=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(f"Cannot copy {source}: {one_line(done.stderr, 300)}")


class Scratch:
    """Editable installs, scripts and the request itself name the project by its full path, which must lead here."""

    def __init__(self, context: Context, base: Path, below: str) -> None:
        self.context = context
        self.base = base
        self.project = context.workdir
        self.depth = len(Path(below).parts)  # of the workdir in its repository
        top = [self.project, *self.project.parents][self.depth]
        self.root = base / "copy" / (top.name or "project")  # some builds go by the name
        self.copy = self.root / below
        self.links = base / "links"  # to what the copy holds; the sandbox shows them in the project's place
        self.libraries: list[str] = []
        for folder in (base / "data", base / "layers", self.links, self.root.parent):
            folder.mkdir()

    def folders_above(self) -> Iterator[tuple[Path, Path]]:
        """Up to the repository's root: each real one, with its place in the copy."""
        return zip(self.project.parents[: self.depth], self.copy.parents, strict=False)

    def place_of(self, name: str) -> Path | None:
        """None if the way there leads through a link, or out of the copy."""
        place = self.copy / name
        is_inside = place.is_relative_to(self.copy) and ".." not in place.parts
        return place if is_inside and place.parent.resolve() == place.parent else None

    def put(self, name: str, source: Path) -> bool:
        """Make a file of the copy like the source, which may be absent."""
        if not (place := self.place_of(name)) or (place.is_dir() and not place.is_symlink()):
            return False
        place.unlink(missing_ok=True)
        if source.is_symlink() or source.is_file():
            place.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, place, follow_symlinks=False)
        return True

    def fill(self, folder: Path, task: Task) -> None:
        """With a task's files. Libraries and the rest of the repository are borrowed as they are now."""
        copy_folder(folder / "files", self.root)
        for real, place in self.folders_above():
            for path in real.iterdir():
                if not (os.path.lexists(place / path.name) or is_secret_file(path.name) or path.name == ".git"):
                    (place / path.name).symlink_to(path, path.is_dir())
        self.libraries = [name for name in task.libraries if (self.project / name).is_dir() and self.place_of(name)]
        for name in self.libraries:
            (self.copy / name).mkdir(parents=True, exist_ok=True)
            if self.context.sandbox != "bubblewrap":
                shutil.copytree(self.project / name, self.copy / name, symlinks=True, dirs_exist_ok=True)

    def redirected(self, text: str) -> str:
        return re.sub(rf"(?<![\w.-]){re.escape(str(self.project))}(?![\w-]|\.\w)", lambda _: str(self.copy), text)

    def redirected_call(self, arguments: Json) -> Json:
        places = {name: arguments[name] for name in ("path", "command") if isinstance(arguments.get(name), str)}
        return arguments | {name: self.redirected(text) for name, text in places.items()}

    def link_new_entries(self) -> None:
        """Links, not a second mount, so that all that hides or covers the copy's files holds there too."""
        if self.context.sandbox == "bubblewrap":
            for name in {*os.listdir(self.copy)}.difference(os.listdir(self.links)):
                (self.links / name).symlink_to(self.copy / name)

    def prepare(self, sandbox: Sandbox) -> None:
        if sandbox.backend != "bubblewrap":  # an editable install would still import from the project
            folders = [self.copy / "src", self.copy, sandbox.environment.get("PYTHONPATH")]
            sandbox.environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
            return
        self.link_new_entries()
        sandbox.moved[self.links] = self.project
        for name in self.libraries:
            sandbox.moved[self.project / name] = self.copy / name
            if sandbox.can_layer:
                sandbox.layers[self.project / name] = Path(tempfile.mkdtemp(dir=self.base / "layers"))

    @contextlib.contextmanager
    def agent(self, settings: Settings, workdir: Path, listener: Callable[[Json], object] = id) -> Iterator[Session]:
        """With nobody to ask, no further folder, and no other model to fall back on or to help."""
        context = self.context
        finish_deleting(context)  # an earlier run's copy holds its answer
        settings = replace(settings.in_folder(workdir), data_folder=self.base / "data")
        has_nothing_to_lose = ["destructive"] if context.sandbox == "bubblewrap" else []
        allowed = [*settings.flags.allow, *has_nothing_to_lose]
        vars(settings.flags).update(add_dir=[], fallback="", read_only=False, allow=allowed)
        rules = [rule for rule in context.allowances() if rule.startswith(INHERITED_RULES)]
        settings.remember(settings.folder_id, rules)
        with contextlib.closing(Session(settings, listener, parent=context)) as session:
            session.context.state(InScratch).scratch = self
            session.keep_tools(lambda tool: tool.name != "delegate")
            yield session


@contextlib.contextmanager
def new_scratch(context: Context, below: str) -> Iterator[Scratch]:
    places = [Path(place).resolve() for place in ("/var/tmp", tempfile.gettempdir()) if os.access(place, os.W_OK)]
    outside = next((place for place in places if not place.is_relative_to(context.top)), places[0])
    base = Path(tempfile.mkdtemp(prefix="onefold-eval-", dir=outside))
    try:
        yield Scratch(context, base, below)
    finally:
        deletion = in_background(lambda: delete(base))  # mostly a wait for the disk, in which the next copy is made
        context.state(UsedCopies).deletions.append(deletion)
