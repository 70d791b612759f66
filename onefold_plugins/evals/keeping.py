"""/keep: stores the last request with the files before it, and tries its check in a scratch copy."""

import itertools
import os
import re
import shutil
from pathlib import Path

from agent import MB, Context, Json, Refusal, Settings, UsageError, UserMessage, is_secret_file, one_line
from onefold_plugins._layers import delete
from onefold_plugins._requests import changed_files, count_turns, given_with_request, last_request
from onefold_plugins._their_files import project_folders
from onefold_plugins.checks.rounds import SECONDS, failure_of
from onefold_plugins.evals.scratch import Scratch, new_scratch
from onefold_plugins.evals.tasks import NAME, Task, is_test, save_task, tasks_folder

MAX_BYTES = 2048 * MB
MARKS_OF_LIBRARIES = ("pyvenv.cfg", "conda-meta")
OUTSIDE_TITLE = r"(?:~|/|\.\./|[A-Za-z]:\\).*:\n```"  # how an attached file's message starts
# As a "big" file, each goes straight into a pack, with no file of its own and no search for deltas.
GIT = (
    "git -c core.bigFileThreshold=1 -c core.compression=1 -c gc.auto=0 "
    "-c user.name=Onefold -c user.email=onefold@localhost -c commit.gpgsign=false"
)
# The project's own history would give the answer away. The sandbox's .env files are only stand-ins.
FIRST_COMMIT = (
    f"git init -q --template= -b main && {GIT} add -A -- . ':(exclude,glob)**/.env' ':(exclude,glob)**/.env.*' && "
    f"{GIT} commit -q --no-verify --allow-empty -m Start && {GIT} repack -adq"  # one pack is quick to copy for each run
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


def attached_from_outside(context: Context) -> list[Json]:
    def is_from_outside(message: UserMessage) -> bool:
        return bool(re.match(OUTSIDE_TITLE, message.text)) and not message.text.startswith(f"{context.workdir}{os.sep}")

    messages = filter(is_from_outside, given_with_request(context))
    return [{"text": message.text, "image": message.image} for message in messages]


def describe_task(context: Context, request: str) -> Task:
    changed = sorted(name for name in changed_files(context) if not os.path.isabs(name))
    files = [name for name in changed if not (context.workdir / name).is_dir()]
    is_about_tests = all(map(is_test, files))
    tests = [name for name in files if is_test(name) and (context.workdir / name).is_file()]
    return Task(
        id=os.urandom(16).hex(),
        request=request,
        check=context.settings.flags.check,
        changed=changed,
        tests=[] if is_about_tests else tests,
        libraries=installed_libraries(context),
        below=context.workdir.relative_to(project_folders(context)[-1]).as_posix(),
        attached=attached_from_outside(context),
        trace=context.conversation.turns[-count_turns(context)].started.trace,
    )


def gather_files(context: Context, scratch: Scratch) -> None:
    """The workdir's as they were, and those in the folders above it, where settings and instructions are."""
    scratch.copy.mkdir(parents=True)
    if lost := context.copy_project(scratch.copy, MAX_BYTES, count_turns(context)):
        names = one_line(", ".join(lost), 300)
        raise UsageError(f"Not kept, as no copy is left of how these were before the turn: {names}")
    for real, place in scratch.folders_above():
        for path in filter(Path.is_file, real.iterdir()):
            if not (is_secret_file(path.name) or path.name == ".git" or path.stat().st_size > MB):
                shutil.copy2(path, place, follow_symlinks=False)
    for link in [path for path in scratch.copy.rglob("*") if path.is_symlink()]:
        if (target := link.readlink()).is_relative_to(context.workdir):  # it would lead back to the project
            link.unlink()
            link.symlink_to((scratch.copy / target.relative_to(context.workdir)).relative_to(link.parent, walk_up=True))


def store(scratch: Scratch, folder: Path, task: Task) -> None:
    """Under its name only once it is whole."""
    draft = folder.with_name(f".{task.id}")
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        draft.mkdir()
        shutil.move(scratch.root, draft / "files")
        for name in task.tests:
            (draft / "tests" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(scratch.project / name, draft / "tests" / name)
        save_task(draft, task)
        draft.rename(folder)
    finally:
        delete(draft)


def failure_with(context: Context, settings: Settings, folder: Path, task: Task, names: list[str]) -> str:
    """The check's last words on the task's files, with these taken from the project; "" if it passes."""
    with new_scratch(context, task.below) as scratch:
        scratch.fill(folder, task)
        for name in names:
            scratch.put(name, context.workdir / name)
        with scratch.agent(settings, scratch.copy) as session:
            lines = failure_of(session.context, scratch.redirected(task.check)).split("\n")
    return "\n".join(one_line(line, 200) for line in lines[-12:] if line.strip())


def judge_check(context: Context, settings: Settings, folder: Path, task: Task) -> None:
    """Only a check that fails before the work, and can pass in a copy, tells models apart."""
    if not failure_with(context, settings, folder, task, task.tests):
        text = "Its check passes before the work too, so it shows only that a model changed files and broke nothing."
        context.notice(text, warning=True)
    elif failure := failure_with(context, settings, folder, task, task.changed):
        context.notice(f"In a scratch copy its check fails before the work, and also after it:\n{failure}", True)
    else:
        context.notice("In a scratch copy its check fails before the work, and passes after it.")


def keep_task(context: Context, name: str) -> None:
    request = last_request(context)
    if not context.settings.flags.check:
        raise UsageError("A task needs a command that tells whether it is done. Type /check COMMAND, then /keep.")
    if not context.model:
        raise UsageError("Pick a model first, with /model.")
    folder = folder_for(context, name, request)
    task = describe_task(context, request)
    settings = context.settings.with_model(context.model.name)
    may_run = context.sandbox or settings.flags.no_sandbox
    with new_scratch(context, task.below) as scratch:
        gather_files(context, scratch)
        if may_run and (project_folders(context)[-1] / ".git").exists() and context.shell != "cmd.exe":
            with scratch.agent(settings, scratch.root) as session:
                session.context.run_quietly(FIRST_COMMIT, SECONDS, outside=not context.sandbox)
        store(scratch, folder, task)
    context.notice(f"Kept as {folder.name}, in {folder}\nonefold --eval MODEL... runs the kept tasks.")
    if task.tests:
        tests = one_line(", ".join(task.tests), 200)
        context.notice(f"This turn's {tests} will judge each run, so the request must give any name that they use.")
    try:
        judge_check(context, settings, folder, task)
    except Refusal as refusal:
        context.notice(f"Its check cannot run with nobody to ask. {refusal}", warning=True)
