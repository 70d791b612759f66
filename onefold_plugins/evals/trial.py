"""One kept task on one model."""

import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from agent import Context, Json, Refusal, Session, Settings, UserMessage, file_names
from onefold_plugins.checks.rounds import failure_of
from onefold_plugins.evals.scratch import Scratch, new_scratch
from onefold_plugins.evals.tasks import Task, is_test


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

    def put_tests_in(self, scratch: Scratch, changed: list[str]) -> list[str]:
        """A model may change tests, but must pass them as the kept turn left them. Returns those put in."""
        task = self.task
        named = {name.removeprefix("./") for name in file_names(task.check)}
        guarded = (name for name in changed if (name in named or is_test(name)) and name not in task.changed)
        sources = {name: self.folder / "files" / task.below / name for name in guarded}
        sources |= {name: self.folder / "tests" / name for name in task.tests}
        names = [name for name, source in sources.items() if source.is_relative_to(self.folder) and source.is_file()]
        for name in names:
            if not scratch.put(name, sources[name]):
                raise Refusal(f"{name} was moved.")
        scratch.link_new_entries()
        return names

    def fault_in(self, context: Context, scratch: Scratch, ended: Json) -> str:
        """Why the work does not count, or "" if it does."""
        if self.task.changed and not ended["changes"]:
            return f"It changed nothing. {ended['detail']}".strip()
        try:
            tests = self.put_tests_in(scratch, list(ended["changes"]))
            if tests or self.checked is None:
                self.checked = not failure_of(context, context.settings.flags.check)
        except Refusal as refusal:
            return f"The check could not run. {refusal}"
        if self.checked:
            return ""
        return f"The check fails with the kept {tests[0]}." if tests else ended["detail"] or "The check fails."

    def keep_log(self, context: Context) -> None:
        if context.log:
            log = self.folder / "logs" / f"{re.sub(r'[^\w.-]', '_', self.result.model)[-100:]}.jsonl"
            log.parent.mkdir(exist_ok=True)
            with contextlib.suppress(OSError):
                self.result.log = str(context.log.copy(log))

    def run(self, context: Context, settings: Settings) -> None:
        result = self.result
        task = self.task
        with new_scratch(context, task.below) as scratch:
            self.show("copying")
            scratch.fill(self.folder, task)
            settings = settings.with_model(result.model)
            settings.flags.check = scratch.redirected(task.check)
            attached = [UserMessage(**message) for message in task.attached]
            with scratch.agent(settings, scratch.copy, self.hear) as self.session:
                began = time.monotonic()
                ended = self.session.turn(scratch.redirected(task.request), attached, passed_on=True)
                result.seconds = round(time.monotonic() - began, 2)
                if ended["outcome"] == "interrupted":
                    raise KeyboardInterrupt
                if self.awaits_reply:
                    result.passed = None
                    result.error = ended["detail"]
                else:
                    result.detail = self.fault_in(self.session.context, scratch, ended)
                    result.passed = not result.detail
                self.keep_log(self.session.context)
