"""Where each toolchain keeps its cache."""

import contextlib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple


class Cache(NamedTuple):
    variable: str
    usual: str = ""  # in the home folder; if empty, it is inside another unless the variable is set
    shared: str = ""  # patterns for what a toolchain must still find when it is pointed elsewhere


# What programs run or load, and cannot fetch when they miss it. The rest of a cache must be writable to be of use.
BROWSERS_AND_MODELS = "ms-playwright/*-* puppeteer/*/* Cypress/* huggingface/hub/*--* torch/hub/checkpoints/* whisper/*"
GENERAL = Cache("XDG_CACHE_HOME", ".cache", BROWSERS_AND_MODELS)
PNPM = Cache("pnpm_config_store_dir", ".local/share/pnpm/store")
CARGO = Cache("CARGO_HOME", ".cargo", "bin config config.toml credentials credentials.toml")
GO = Cache("GOPATH", "go", "bin src")
MAVEN = Cache("MAVEN_USER_HOME", ".m2", "settings.xml settings-security.xml toolchains.xml")
GRADLE = Cache("GRADLE_USER_HOME", ".gradle", "init.d init.gradle init.gradle.kts gradle.properties")
CACHES = (
    GENERAL,
    Cache("npm_config_cache", ".npm"),
    PNPM,
    Cache("pnpm_config_state_dir", ".local/state/pnpm"),
    Cache("BUN_INSTALL_CACHE_DIR", ".bun/install/cache"),
    Cache("UV_TOOL_DIR", ".local/share/uv/tools"),
    CARGO,
    GO,
    MAVEN,
    GRADLE,
    *map(Cache, ("PIP_CACHE_DIR", "UV_CACHE_DIR", "YARN_CACHE_FOLDER", "CCACHE_DIR")),
    *map(Cache, ("GOCACHE", "GOMODCACHE")),
)
PARENTS = {  # a usual folder, and the variable that moves all that is in it
    ".local/share/pnpm": "PNPM_HOME",
    ".local/share": "XDG_DATA_HOME",
    ".local/state": "XDG_STATE_HOME",
    ".bun": "BUN_INSTALL",
}
MAC_VARIABLES = ("PIP_CACHE_DIR", "YARN_CACHE_FOLDER", "GOCACHE")  # there, these ignore XDG's


def assignments_in(file: Path) -> dict[str, str]:
    with contextlib.suppress(OSError):
        return dict(re.findall(r"(?m)^(\w+) *= *(.*\S)", file.read_text(errors="replace")))
    return {}


def with_saved_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """`go env -w` and `npm config set` move a cache as a variable does."""
    usual = "Library/Application Support" if sys.platform == "darwin" else ".config"
    config = Path(environment.get("XDG_CONFIG_HOME") or Path.home() / usual)
    saved = assignments_in(Path(environment.get("GOENV") or config / "go/env"))
    if npm_cache := assignments_in(Path.home() / ".npmrc").get("cache"):
        saved["NPM_CONFIG_CACHE"] = os.path.expanduser(npm_cache)
    return saved | dict(environment)


def usual_place(cache: Cache, settings: Mapping[str, str]) -> Path | None:
    if sys.platform == "darwin" and cache.variable in MAC_VARIABLES:
        return Path.home() / "Library/Caches"
    for parent, variable in PARENTS.items():
        if cache.usual.startswith(f"{parent}/") and os.path.isabs(settings.get(variable, "")):
            return Path(settings[variable], Path(cache.usual).relative_to(parent))
    return Path.home() / cache.usual if cache.usual else None


def place_of(cache: Cache, settings: Mapping[str, str]) -> Path | None:
    given = settings.get(cache.variable) or settings.get(cache.variable.upper(), "")
    first = given.partition(":")[0]
    place = Path(first) if os.path.isabs(first) else usual_place(cache, settings)
    return place and place.resolve()
