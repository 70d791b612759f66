"""/keep: stores the last request with the files before it, and tries its check in a scratch copy."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from agent import MB, Context, Session, ToolError, UsageError, one_line
from onefold_plugins._layers import delete
from onefold_plugins._requests import changed_files, count_turns, last_request
from onefold_plugins.checks.rounds import SECONDS
from onefold_plugins.evals.scratch import Redirection, agent_in, scratch_copy
from onefold_plugins.evals.tasks import NAME, Task, save_task, tasks_folder

MAX_BYTES = 2048 * MB
MARKS_OF_LIBRARIES = ("pyvenv.cfg", "conda-meta")
# The project's own history would give the answer away. The sandbox's .env is only a stand-in.
FIRST_COMMIT = (
    "git init -q --template= -b main && git add -A -- . ':(exclude,glob)**/.env' ':(exclude,glob)**/.env.*' && "
    "git -c user.name=Onefold -c user.email=onefold@localhost -c commit.gpgsign=false -c gc.auto=0 "
    "commit -q --no-verify --allow-empty -m Start"
)


def folder_for(context: Context, name: str, request: str) -> Path:
    tasks = tasks_folder(context)
    if not name:
        stem = "-".join(re.findall(r"[^\W_]+", request.lower())[:5])[:40].rstrip("-") or "task"
        names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        return next(tasks / name for name in names if not (tasks / name).exists())
    name = "-".join(name.strip("\"'").split())
    if not re.fullmatch(NAME, name):
        raise UsageError("A task's name is up to 60 letters, digits, hyphens and dots.")
    if (tasks / name).exists():
        raise UsageError(f"A task {name} is kept already. Give another name, or delete {tasks / name}")
    return tasks / name


def installed_libraries(context: Context) -> list[str]:
    """Other output is built from the sources, and so would carry the turn's work."""

    def is_installed(folder: Path) -> bool:
        return folder.name == "node_modules" or any((folder / mark).exists() for mark in MARKS_OF_LIBRARIES)

    return sorted(map(context.name_of, filter(is_installed, context.outputs())))


@contextlib.contextmanager
def agent_on_files(context: Context, task: Task, copy: Path) -> Iterator[Session]:
    redirection = Redirection(context.workdir, copy, task.libraries)
    assert context.model
    with agent_in(context, context.settings.with_model(context.model.name), redirection, id) as session:
        yield session


def failure_in(context: Context, session: Session, task: Task) -> str:
    """The end of the check's output, or "" if it passes."""
    check = Redirection(context.workdir, session.context.workdir, []).of_text(task.check)
    ran = session.context.run_quietly(check, SECONDS, outside=not context.sandbox)
    return "" if ran.status == 0 else one_line(" ".join(ran.output.split("\n")[-3:]), 300) or f"status {ran.status}"


def store(folder: Path, task: Task, copy: Path) -> None:
    """Under its name only once it is whole."""
    draft = folder.with_name(f".{task.id}")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)

    def borrowed(parent: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(parent, name).relative_to(copy).as_posix() in task.libraries]

    try:
        shutil.copytree(copy, draft / "files", symlinks=True, ignore=borrowed)
        save_task(draft, task)
        draft.rename(folder)
    finally:
        delete(draft)


def judge_check(context: Context, task: Task, failure_before: str) -> None:
    """Only a check that fails before the work, and can pass in a copy, tells models apart."""
    if not failure_before:
        text = "Its check passes before the work too, so it shows only that a model changed files and broke nothing."
        return context.notice(text, warning=True)
    with scratch_copy(context) as copy:
        copy.mkdir()
        context.copy_project(copy, MAX_BYTES)
        with agent_on_files(context, task, copy) as session:
            commit_files(context, session)
            failure = failure_in(context, session, task)
    if failure:
        context.notice(f"In a scratch copy its check fails before the work, and also now: {failure}", warning=True)
    else:
        context.notice("In a scratch copy its check fails before the work, and passes now.")


def commit_files(context: Context, session: Session) -> None:
    if (context.top / ".git").exists() and context.shell != "cmd.exe":
        session.context.run_quietly(FIRST_COMMIT, SECONDS, outside=not context.sandbox)


def keep_task(context: Context, name: str) -> None:
    request = last_request(context)
    if not (check := context.settings.flags.check):
        raise UsageError("A task needs a command that tells whether it is done. Type /check COMMAND, then /keep.")
    if not context.model:
        raise UsageError("Pick a model first, with /model.")
    folder = folder_for(context, name, request)
    count = count_turns(context)
    changed = sorted(changed_files(context))
    trace = context.conversation.turns[-count].started.trace
    task = Task(os.urandom(16).hex(), request, check, changed, installed_libraries(context), trace)
    may_run = context.sandbox or context.settings.flags.no_sandbox
    with scratch_copy(context) as copy:
        copy.mkdir()
        if lost := context.copy_project(copy, MAX_BYTES, turns_back=count):
            names = one_line(", ".join(lost), 300)
            raise UsageError(f"Not kept, as no copy is left of how these were before the turn: {names}")
        with agent_on_files(context, task, copy) as session:
            if may_run:
                commit_files(context, session)
            store(folder, task, copy)
            context.notice(f"Kept as {folder.name}, in {folder}\nonefold --eval MODEL... runs the kept tasks.")
            if not may_run:
                return
            try:
                failure = failure_in(context, session, task)
            except ToolError as error:
                failure = str(error)
    judge_check(context, task, failure)
