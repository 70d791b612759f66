"""Gives a sandbox caches that it may write in: where it can, a layer of ours over each real folder."""

import contextlib
import shutil
from pathlib import Path

from agent import Context, Sandbox
from onefold_plugins.caches.elsewhere import point_elsewhere
from onefold_plugins.caches.places import CACHES, GENERAL, GO, MAVEN, PNPM, Cache, place_of, with_saved_settings
from onefold_plugins.caches.store import claim_folder


def is_writable(sandbox: Sandbox, real: Path) -> bool:
    return any(map(real.is_relative_to, (*sandbox.plan.writable, *sandbox.layers)))


def can_lie_over(context: Context, sandbox: Sandbox, real: Path) -> bool:
    """Not over a folder whose changes must be real, such as the project."""
    ours = (*sandbox.plan.roots, sandbox.plan.scratch, context.settings.data_folder.resolve())
    return sandbox.can_layer and real.is_dir() and not any(path.is_relative_to(real) for path in ours)


def must_exist(sandbox: Sandbox, cache: Cache) -> bool:
    """Many programs count on ~/.cache. pnpm writes its store's path into the project, and then accepts no other."""
    return cache is GENERAL or (cache is PNPM and bool(shutil.which("pnpm", path=sandbox.environment.get("PATH"))))


def lay_over(context: Context, sandbox: Sandbox, cache: Cache, real: Path, layer: Path) -> bool:
    if sandbox.can_layer and must_exist(sandbox, cache):
        with contextlib.suppress(OSError):
            real.mkdir(mode=0o700, parents=True, exist_ok=True)
    covered = (real / "pkg").resolve() if cache is GO else real  # projects live in the rest of Go's
    if not can_lie_over(context, sandbox, covered):
        return False
    sandbox.layers[covered] = layer
    if cache is not GENERAL:  # the person's programs and settings stay read-only
        kept = (real / name for name in cache.shared.split())
        sandbox.readable += (path for path in kept if is_plain_part(sandbox, path, covered))
    if cache is PNPM:  # or it would start a store in the project
        sandbox.environment[cache.variable] = str(real)
    return True


def is_plain_part(sandbox: Sandbox, path: Path, folder: Path) -> bool:
    """Bubblewrap cannot mount on a link, and a hidden file has a mount already."""
    return path.parent == folder and path.exists() and not path.is_symlink() and path not in sandbox.plan.hidden


def give_runtime_folder(sandbox: Sandbox) -> None:
    """pnpm keeps its locks there, or else in /tmp. Neither the person's nor Landlock's /tmp is writable."""
    folder = sandbox.plan.scratch / "tmp" / "runtime"
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
        sandbox.environment["XDG_RUNTIME_DIR"] = str(folder)


def give_caches(context: Context, sandbox: Sandbox) -> None:
    given = context.settings.environment
    settings = with_saved_settings(given)
    environment = sandbox.environment
    folder = claim_folder(context, sandbox.cleanup)
    for cache in CACHES:
        environment.pop(cache.variable, None)
        if cache.variable in given:
            environment[cache.variable] = given[cache.variable]
        real = place_of(cache, settings)
        if not real or is_writable(sandbox, real):
            continue
        if not lay_over(context, sandbox, cache, real, folder / cache.variable / "layer"):
            point_elsewhere(sandbox, cache, real, folder / cache.variable / "own", settings)
    for cache in (GENERAL, MAVEN):  # not every program follows their variables
        usual = (Path.home() / cache.usual).resolve()
        if not is_writable(sandbox, usual) and can_lie_over(context, sandbox, usual):
            sandbox.layers[usual] = folder / cache.variable / "usual"
    give_runtime_folder(sandbox)
    environment.setdefault("UV_LINK_MODE", "copy")  # a link cannot cross from a layer
    if sandbox.backend != "bubblewrap":  # only that shows a stand-in at the file's own path
        if npm_settings := sandbox.plan.stand_ins.get((Path.home() / ".npmrc").resolve()):
            environment.setdefault("npm_config_userconfig", str(npm_settings))
