"""Where each toolchain keeps its cache, and how a sandbox gets one that it may write in.

Where it can, a sandbox lays a layer of ours over the real folder. Otherwise the toolchain is pointed
at a folder of ours, which starts cold but lasts.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from agent import Context, Sandbox
from onefold_plugins.caches.store import claim_folder


class Cache(NamedTuple):
    variable: str
    usual: str = ""  # in the home folder; if empty, it is inside another unless the variable is set
    kept: tuple[str, ...] = ()  # the person's programs and settings there, which stay read-only


CACHES = (
    Cache("XDG_CACHE_HOME", ".cache"),
    Cache("npm_config_cache", ".npm"),
    Cache("pnpm_config_store_dir", ".local/share/pnpm/store"),
    Cache("pnpm_config_state_dir", ".local/state/pnpm"),
    Cache("BUN_INSTALL_CACHE_DIR", ".bun/install/cache"),
    Cache("UV_TOOL_DIR", ".local/share/uv/tools"),
    Cache("CARGO_HOME", ".cargo", ("bin", "config", "config.toml")),
    Cache("GOPATH", "go", ("bin", "src")),
    Cache("MAVEN_USER_HOME", ".m2"),
    Cache("GRADLE_USER_HOME", ".gradle", ("init.d", "init.gradle", "init.gradle.kts")),
    *map(Cache, ("PIP_CACHE_DIR", "UV_CACHE_DIR", "YARN_CACHE_FOLDER", "CCACHE_DIR")),
    *map(Cache, ("GOCACHE", "GOMODCACHE")),
)
WRITERS = r"pip|uv|go-build|gopls|yarn|pnpm|node|node-gyp|pre-commit|ccache|pypoetry|deno|composer"
MAC_VARIABLES = ("PIP_CACHE_DIR", "YARN_CACHE_FOLDER", "GOCACHE")  # there, these ignore XDG's


def place_of(cache: Cache, environment: Mapping[str, str]) -> Path | None:
    given = environment.get(cache.variable) or environment.get(cache.variable.upper(), "")
    if os.path.isabs(first := given.partition(":")[0]):
        return Path(first).resolve()
    return (Path.home() / cache.usual).resolve() if cache.usual else None


def link(own: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        if own.is_symlink():
            own.unlink()
        own.symlink_to(target)


def parts_to_share(cache: Cache, real: Path) -> Iterator[Path]:
    """What a toolchain must still find when it is pointed elsewhere, such as browsers and models."""
    if cache.variable != "XDG_CACHE_HOME":
        yield from filter(Path.exists, (real / name for name in cache.kept))
    elif real.is_dir():
        yield from (path for path in real.iterdir() if not re.fullmatch(WRITERS, path.name))


def point_elsewhere(sandbox: Sandbox, cache: Cache, real: Path, own: Path) -> None:
    own.mkdir(parents=True, exist_ok=True)
    sandbox.writable.append(own)
    environment = sandbox.environment
    environment.pop(cache.variable.upper(), None)
    environment[cache.variable] = str(own)
    for part in parts_to_share(cache, real):
        link(own / part.name, part)
    stand_ins = sandbox.plan.stand_ins
    if cache.variable == "GOPATH" and (real / "pkg/mod/cache/download").is_dir():
        if not (environment.get("GOPROXY") or (Path.home() / ".config/go/env").exists()):
            downloads = (real / "pkg/mod/cache/download").as_uri()
            environment["GOPROXY"] = f"{downloads},https://proxy.golang.org,direct"
    elif cache.variable == "MAVEN_USER_HOME":
        options = f"-Dmaven.repo.local={own}/repository -Dmaven.repo.local.tail={real}/repository"
        environment["MAVEN_OPTS"] = f"{options} {environment.get('MAVEN_OPTS', '')}".strip()
        if settings := stand_ins.get(real / "settings.xml"):
            environment.setdefault("MAVEN_ARGS", f"-s {settings}")
    elif cache.variable == "GRADLE_USER_HOME" and (settings := stand_ins.get(real / "gradle.properties")):
        link(own / "gradle.properties", settings)


def can_lie_over(context: Context, sandbox: Sandbox, real: Path) -> bool:
    """Not over a folder whose changes must be real, such as the project."""
    ours = (*sandbox.plan.roots, sandbox.plan.scratch, context.settings.data_folder)
    return sandbox.can_layer and real.is_dir() and not any(path.is_relative_to(real) for path in ours)


def give_caches(context: Context, sandbox: Sandbox) -> None:
    given = context.settings.environment
    environment = sandbox.environment
    folder = claim_folder(context, sandbox.cleanup)
    if sandbox.can_layer:
        with contextlib.suppress(OSError):
            (Path.home() / ".cache").mkdir(mode=0o700, exist_ok=True)  # many programs count on it
    for cache in CACHES:
        environment.pop(cache.variable, None)
        if cache.variable in given:
            environment[cache.variable] = given[cache.variable]
        real = place_of(cache, given)
        if not real and sys.platform == "darwin" and cache.variable in MAC_VARIABLES:
            real = Path.home() / "Library/Caches"
        if not real or any(map(real.is_relative_to, (*sandbox.plan.writable, *sandbox.layers))):
            continue
        if can_lie_over(context, sandbox, real):
            sandbox.layers[real] = folder / cache.variable / "layer"
            sandbox.readable += filter(Path.exists, (real / name for name in cache.kept))
            if cache.variable == "pnpm_config_store_dir":  # or it would start one in the project
                environment[cache.variable] = str(real)
        else:
            point_elsewhere(sandbox, cache, real, folder / cache.variable / "own")
    environment.setdefault("UV_LINK_MODE", "copy")  # a link cannot cross from a layer
    if sandbox.backend != "bubblewrap":  # only that shows a stand-in at the file's own path
        if npm_settings := sandbox.plan.stand_ins.get((Path.home() / ".npmrc").resolve()):
            environment.setdefault("npm_config_userconfig", str(npm_settings))
