"""Kept tasks and their unfinished runs, in the data folder."""

import json
import os
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from agent import Context, Json, UsageError, cause, parse_json, tell

VERSION = 1
NAME = r"\w[\w.-]{0,59}"
TEST_FILE = r"(?i)(^|/)(tests?|__tests__|specs?)/|(^|/)(test_[^/]*|conftest\.py)$|[._-](test|spec)s?\.\w+$"


@dataclass
class Task:
    """As in task.json, which the person may edit."""

    id: str
    request: str
    check: str
    changed: list[str]  # by the kept turn
    tests: list[str]  # of those, the ones that judge each run
    libraries: list[str]  # installed folders, which are borrowed from the project
    below: str  # the workdir's place in its repository
    attached: list[Json]  # what the person gave from outside the project
    trace: str = ""
    version: int = VERSION


def is_test(name: str) -> bool:
    return bool(re.search(TEST_FILE, name))


def tasks_folder(context: Context) -> Path:
    return context.settings.data_folder / "tasks" / context.settings.folder_id


def save_json(path: Path, value: Json) -> None:
    """Whole or not at all."""
    draft = path.with_name(f".{os.urandom(6).hex()}")
    draft.write_text(json.dumps(value, ensure_ascii=False, indent=1), "utf-8", "backslashreplace")
    draft.replace(path)


def save_task(folder: Path, task: Task) -> None:
    save_json(folder / "task.json", asdict(task))


def read_task(folder: Path) -> Task:
    task = Task(**parse_json((folder / "task.json").read_bytes()))
    if task.version > VERSION:
        raise ValueError("a newer Onefold wrote it")
    if not all(isinstance(text, str) and text.strip() for text in (task.request, task.check)):
        raise ValueError("its request and its check must be text")
    if not (folder / "files").is_dir():
        raise ValueError("its files are gone")
    return task


def kept_tasks(context: Context) -> dict[Path, Task]:
    tasks = {}
    for folder in sorted(tasks_folder(context).glob("*/")):
        try:
            if re.fullmatch(NAME, folder.name):
                tasks[folder] = read_task(folder)
        except (OSError, ValueError, TypeError) as error:
            tell(f"Skipped the task in {folder}: {cause(error)}")
    if not tasks:
        raise UsageError(f"No task is kept for {context.workdir}. After a turn with a check, type /keep.")
    return tasks
