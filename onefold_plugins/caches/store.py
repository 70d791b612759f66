"""The folders that take what commands write to caches: one for each running sandbox of a project."""

import contextlib
import itertools
import os
import shutil
import time
from pathlib import Path
lazy import fcntl

from agent import MB, Context, in_background

MAX_BYTES = 10 * 1024 * MB  # of all projects together
MAX_DAYS = 30
MEASURE_SECONDS = 3600


def lock(folder: Path, cleanup: contextlib.ExitStack) -> bool:
    """Two mounts must never share a layer, and one in use must not be removed."""
    file = cleanup.enter_context(folder.with_suffix(".lock").open("ab"))
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    file.close()
    return False


def size_of(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for name in files:
            with contextlib.suppress(OSError):
                total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total


def recorded_size(folder: Path) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(folder.with_suffix(".size").read_text())
    return 0


def discard(folder: Path) -> None:
    """Quickly out of the way, and then slowly off the disk."""
    folder.rename(folder.with_name(f"{os.urandom(6).hex()}.old"))
    folder.with_suffix(".size").unlink(missing_ok=True)


def delete(folder: Path) -> None:
    for parent, folders, _ in os.walk(folder):  # Go's modules and overlayfs's own are read-only
        for path in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not path.is_symlink():
                    path.chmod(0o700)
    shutil.rmtree(folder, ignore_errors=True)


def tidy(store: Path) -> None:
    """Measure what was used lately, and drop the longest unused until the rest fits."""
    folders = [path for path in store.iterdir() if not path.suffix]
    total = 0
    for folder in sorted(folders, key=os.path.getmtime, reverse=True):
        record = folder.with_suffix(".size")
        used = folder.stat().st_mtime
        measured = record.stat().st_mtime if record.exists() else 0
        if measured < used + MEASURE_SECONDS and measured < time.time() - MEASURE_SECONDS:
            record.write_text(str(size_of(folder)))
        total += recorded_size(folder)
        with contextlib.ExitStack() as cleanup:
            is_unwanted = total > MAX_BYTES or used < time.time() - MAX_DAYS * 86400
            if is_unwanted and lock(folder, cleanup):
                total -= recorded_size(folder)
                discard(folder)
    for old in store.glob("*.old"):
        delete(old)


def claim_folder(context: Context, cleanup: contextlib.ExitStack) -> Path:
    """The project's first that is free. No other project sees it, so none can poison another's."""
    store = context.settings.data_folder / "layers"
    store.mkdir(mode=0o700, exist_ok=True)
    folders = (store / f"{context.settings.folder_id}-{number}" for number in itertools.count())
    folder = next(folder for folder in folders if lock(folder, cleanup))
    if recorded_size(folder) > MAX_BYTES and folder.exists():
        discard(folder)
    folder.mkdir(exist_ok=True)
    folder.touch()
    cleanup.callback(folder.touch)
    in_background(lambda: tidy(store))
    return folder
