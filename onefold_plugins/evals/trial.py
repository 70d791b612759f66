"""One kept task on one model."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent import Context, Json, Refusal, Session, Settings, file_names
from onefold_plugins.checks.rounds import failure_of
from onefold_plugins.evals.scratch import Redirection, agent_in, scratch_copy
from onefold_plugins.evals.tasks import Task

TEST_FILE = r"(?i)(^|/)(tests?|__tests__|specs?)/|(^|/)(test_[^/]*|conftest\.py)$|[._-](test|spec)s?\.\w+$"


@dataclass
class Result:
    task: str
    model: str
    passed: bool | None = False  # None if the provider failed, which says nothing about the model
    cost: float | None = 0  # None if the price is unknown
    seconds: float = 0
    steps: int = 0
    error: str = ""  # the provider's
    detail: str = ""  # why it did not pass
    trace: str = ""
    log: str = ""


class Trial:
    def __init__(self, folder: Path, task: Task, result: Result, show: Callable[[str], None]) -> None:
        self.folder = folder
        self.task = task
        self.result = result
        self.show = show
        self.labels: Callable[[str], Json] = lambda _trace: {}  # for its spans
        self.session: Session | None = None
        self.awaits_reply = False
        self.checked: bool | None = None  # the check's verdict, while the model has done nothing since

    def hear(self, record: Json) -> None:
        result = self.result
        match record:
            case {"type": "TurnStarted", "trace": trace} if self.session:
                result.trace = trace
                self.session.labels.update(self.labels(trace))
            case {"type": "RequestStarted"}:
                self.awaits_reply = True
                self.show(f"step {result.steps + 1}")
            case {"type": "Reply", "cost": cost}:
                self.awaits_reply = False
                result.steps += not record["aside"]
                result.cost = None if None in (cost, result.cost) else result.cost + cost
            case {"type": "ToolStarted" | "Retrying", "words": words}:
                self.show(words)
            case {"type": "ToolResult"}:
                self.checked = not record["error"] if record["id"].startswith("check_") else None

    def put_tests_back(self, copy: Path, changed: list[str]) -> list[str]:
        """A model may add tests, but must also pass those that the kept turn left as they were."""
        named = {name.removeprefix("./") for name in file_names(self.task.check)}
        tests = [name for name in changed if name in named or re.search(TEST_FILE, name)]
        guarded = [name for name in tests if name not in self.task.changed and not os.path.isabs(name)]
        originals = [name for name in guarded if (self.folder / "files" / name).is_file()]
        for name in originals:
            place = copy / name
            if place.parent.resolve() != place.parent or place.is_dir():  # never write through a link
                raise Refusal(f"it moved {name}")
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)
            (self.folder / "files" / name).copy(place, follow_symlinks=False)
            shutil.copymode(self.folder / "files" / name, place, follow_symlinks=False)
        return originals

    def fault_in(self, context: Context, ended: Json) -> str:
        """Why the work does not count, or "" if it does."""
        if self.task.changed and not ended["changes"]:
            return f"It changed nothing. {ended['detail']}".strip()
        try:
            restored = self.put_tests_back(context.workdir, list(ended["changes"]))
            if restored or self.checked is None:
                self.checked = not failure_of(context, context.settings.flags.check)
        except Refusal as refusal:
            return f"The check could not run: {refusal}"
        if self.checked:
            return ""
        return f"The check fails with {restored[0]} as it was." if restored else ended["detail"] or "The check fails."

    def keep_log(self, context: Context) -> None:
        if context.log:
            log = self.folder / "logs" / f"{re.sub(r'[^\w.-]', '_', self.result.model)[-100:]}.jsonl"
            log.parent.mkdir(exist_ok=True)
            with contextlib.suppress(OSError):
                self.result.log = str(context.log.copy(log))

    def run(self, context: Context, settings: Settings) -> None:
        result = self.result
        with scratch_copy(context) as copy:
            self.show("copying")
            shutil.copytree(self.folder / "files", copy, symlinks=True)
            redirection = Redirection(context.workdir, copy, self.task.libraries)
            settings = settings.with_model(result.model)
            settings.flags.check = redirection.of_text(self.task.check)
            with agent_in(context, settings, redirection, self.hear) as self.session:
                began = time.monotonic()
                ended = self.session.turn(redirection.of_text(self.task.request))
                result.seconds = round(time.monotonic() - began, 2)
                if ended["outcome"] == "interrupted":
                    raise KeyboardInterrupt
                if self.awaits_reply:
                    result.passed = None
                    result.error = ended["detail"]
                else:
                    result.detail = self.fault_in(self.session.context, ended)
                    result.passed = not result.detail
                self.keep_log(self.session.context)
