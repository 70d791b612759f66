"""Lets tests run in read-only mode: their caches and builds go where nothing lasts."""

from pathlib import Path
lazy import shlex
lazy import tempfile

from agent import Context, Sandbox, hook, ignored_by_git
lazy from onefold_plugins._layers import delete

CACHE_VARIABLES = ("RUFF_CACHE_DIR", "MYPY_CACHE_DIR", "HYPOTHESIS_STORAGE_DIRECTORY", "COVERAGE_FILE")
BUILD_FOLDERS = ("node_modules", "target", "build", ".gradle", ".venv", ".tox", ".next")


def move_caches(environment: dict[str, str], temporary: Path) -> None:
    environment |= {name: str(temporary / name.lower()) for name in CACHE_VARIABLES}
    option = shlex.join(["-o", f"cache_dir={temporary / 'pytest_cache'}"])
    environment["PYTEST_ADDOPTS"] = f"{environment.get('PYTEST_ADDOPTS', '')} {option}".strip()


def build_folders(context: Context) -> list[Path]:
    """Those that git ignores, so that a write to a source file still fails."""
    folders = (context.workdir / name for name in BUILD_FOLDERS)
    names = [folder.name for folder in folders if folder.is_dir() and not folder.is_symlink()]
    return [context.workdir / name for name in sorted(ignored_by_git(context.workdir, names))]


def lay_over_builds(context: Context, sandbox: Sandbox) -> None:
    if not (sandbox.can_layer and (folders := build_folders(context))):
        return
    layers = Path(tempfile.mkdtemp(prefix="planning-", dir=context.settings.data_folder))
    sandbox.cleanup.callback(delete, layers)
    sandbox.layers |= {folder: layers / folder.name for folder in folders}


@hook("sandbox")
def let_tests_run(context: Context, sandbox: Sandbox) -> None:
    if not (sandbox.backend and sandbox.plan.read_only):
        return
    temporary = context.scratch / "tmp"
    move_caches(sandbox.environment, temporary)
    lay_over_builds(context, sandbox)
    if context.workdir / "target" not in sandbox.layers:
        sandbox.environment["CARGO_TARGET_DIR"] = str(temporary / "target")
