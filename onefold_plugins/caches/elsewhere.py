"""Points a toolchain at a folder of ours, which starts cold but lasts, where no layer can lie over its cache."""

import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from agent import Sandbox
from onefold_plugins.caches.places import GO, MAVEN, Cache, assignments_in


def link(place: Path, target: Path | None) -> None:
    """Make a link, or with no target remove it. Commands can write here, so no link of theirs is followed."""
    with contextlib.suppress(OSError):
        if place.parent.resolve() != place.parent:
            return
        if place.is_symlink():
            place.unlink()
        if target:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.symlink_to(target)


def as_readable(sandbox: Sandbox, path: Path) -> Path | None:
    """The file, or its copy without secrets, or nothing if it is hidden."""
    real = path.resolve()
    return sandbox.plan.stand_ins.get(real) if real in sandbox.plan.hidden else path


def usual_go_proxies(sandbox: Sandbox) -> str:
    """Go's own default, from the go.env at the top of its installation."""
    go = shutil.which("go", path=sandbox.environment.get("PATH"))
    return assignments_in(Path(go).resolve().parent.parent / "go.env").get("GOPROXY", "") if go else ""


def offer_go_modules(sandbox: Sandbox, real: Path, go_env: Mapping[str, str]) -> None:
    """The person's downloads have the layout of a proxy."""
    downloads = Path(go_env.get("GOMODCACHE") or real / "pkg/mod", "cache/download")
    proxies = go_env.get("GOPROXY") or usual_go_proxies(sandbox)
    can_go_on = proxies and "@" not in proxies  # that would export a password
    if can_go_on and downloads.is_absolute() and downloads.is_dir():
        sandbox.environment["GOPROXY"] = f"{downloads.as_uri()},{proxies}"


def give_maven_a_home(sandbox: Sandbox, real: Path, own: Path) -> None:
    """Before 3.9, no variable names its settings. It also splits its options at spaces, which this path lacks."""
    home = sandbox.plan.scratch / f"maven-{own.parent.parent.name}"
    with contextlib.suppress(OSError):
        for path in Path.home().iterdir():
            link(home / path.name, path)
    link(home / ".m2", own)
    link(home / ".m2-tail", real / "repository")
    options = [
        f"-Duser.home={home}",
        f"-Dmaven.repo.local={home}/.m2/repository",
        f"-Dmaven.repo.local.tail={home}/.m2-tail",
        sandbox.environment.get("MAVEN_OPTS", ""),
    ]
    sandbox.environment["MAVEN_OPTS"] = " ".join(options).strip()


def point_elsewhere(sandbox: Sandbox, cache: Cache, real: Path, own: Path, settings: Mapping[str, str]) -> None:
    own.mkdir(parents=True, exist_ok=True)
    sandbox.writable.append(own)
    sandbox.environment.pop(cache.variable.upper(), None)
    sandbox.environment[cache.variable] = str(own)
    for pattern in cache.shared.split():
        for part in real.glob(pattern):
            link(own / part.relative_to(real), as_readable(sandbox, part))
    if cache is GO:
        offer_go_modules(sandbox, real, settings)
    elif cache is MAVEN:
        give_maven_a_home(sandbox, real, own)
