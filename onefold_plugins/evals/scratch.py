"""An agent in a scratch copy of the project, from which the project itself is out of reach."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from agent import Context, Json, Sandbox, Session, Settings
from onefold_plugins._layers import delete
from onefold_plugins.evals import InScratch

INHERITED_RULES = ("host: ", "env: ", "network: ")  # none of these lets a command write anywhere else


class Redirection:
    """Editable installs, scripts and the request itself name the project by its full path."""

    def __init__(self, project: Path, copy: Path, libraries: list[str]) -> None:
        self.project = project
        self.copy = copy
        self.libraries = [name for name in libraries if (project / name).is_dir() and self.is_free(name)]

    def is_free(self, name: str) -> bool:
        place = self.copy / name
        return place.resolve() == place and place.is_relative_to(self.copy) and ".." not in place.parts

    def of_text(self, text: str) -> str:
        return re.sub(rf"(?<![\w.-]){re.escape(str(self.project))}(?![\w-]|\.\w)", lambda _: str(self.copy), text)

    def of_call(self, arguments: Json) -> Json:
        places = {name: arguments[name] for name in ("path", "command") if isinstance(arguments.get(name), str)}
        return arguments | {name: self.of_text(text) for name, text in places.items()}

    def borrow_libraries(self, can_mount: bool) -> None:
        for name in self.libraries:
            (self.copy / name).mkdir(parents=True, exist_ok=True)
            if not can_mount:
                shutil.copytree(self.project / name, self.copy / name, symlinks=True, dirs_exist_ok=True)

    def prepare(self, sandbox: Sandbox) -> None:
        if sandbox.backend != "bubblewrap":  # an editable install would still import from the project
            folders = [self.copy / "src", self.copy, sandbox.environment.get("PYTHONPATH")]
            sandbox.environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, folders)))
            return
        sandbox.replaced[self.project] = self.copy
        for number, name in enumerate(self.libraries):
            sandbox.moved[self.project / name] = self.copy / name
            if sandbox.can_layer:
                layers = self.copy.parents[1] / "layers"
                layers.mkdir(exist_ok=True)
                sandbox.layers[self.project / name] = Path(tempfile.mkdtemp(f"-{number}", dir=layers))


@contextlib.contextmanager
def scratch_copy(context: Context) -> Iterator[Path]:
    """Where to make one. It has the project's name, as some builds go by that."""
    places = [Path(place).resolve() for place in ("/var/tmp", tempfile.gettempdir()) if os.access(place, os.W_OK)]
    outside = next((place for place in places if not place.is_relative_to(context.top)), places[0])
    base = Path(tempfile.mkdtemp(prefix="onefold-eval-", dir=outside))
    try:
        (base / "data").mkdir()
        (base / "copy").mkdir()
        yield base / "copy" / (context.workdir.name or "project")
    finally:
        delete(base)


@contextlib.contextmanager
def agent_in(
    context: Context,
    settings: Settings,
    redirection: Redirection,
    listener: Callable[[Json], object],
) -> Iterator[Session]:
    """With nobody to ask, no further folder, and no other model to fall back on or to help."""
    settings = replace(settings.in_folder(redirection.copy), data_folder=redirection.copy.parents[1] / "data")
    vars(settings.flags).update(add_dir=[], fallback="", read_only=False)
    settings.remember(settings.folder_id, [rule for rule in context.allowances() if rule.startswith(INHERITED_RULES)])
    redirection.borrow_libraries(can_mount=context.sandbox == "bubblewrap")
    with contextlib.closing(Session(settings, listener, parent=context)) as session:
        session.context.state(InScratch).redirection = redirection
        session.keep_tools(lambda tool: tool.name != "delegate")
        yield session
