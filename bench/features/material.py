"""Code and prose for the cases, taken from Python's own library, which nothing here was written for."""

import shutil
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from harness import Onefold
from waits import commit_files

LIBRARY = Path(sysconfig.get_path("stdlib"))
PACKAGES = "asyncio concurrent email encodings http importlib json logging multiprocessing unittest urllib xml"
PROSE = "\n".join(topics.values())


def make_project(onefold: Onefold) -> None:
    """A repository of about 300 files, with whatever the workdir holds already."""
    for name in PACKAGES.split():
        shutil.copytree(LIBRARY / name, onefold.work / "src" / name, ignore=shutil.ignore_patterns("__pycache__"))
    commit_files(onefold)


def prose(number: int, length: int) -> str:
    """Another passage for each number."""
    start = number * 7919 % (len(PROSE) - length)
    return PROSE[start : start + length]
