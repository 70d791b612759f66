"""--eval: each kept task on each model, in turn. What is finished is saved, so that a run can be carried on."""

import contextlib
import functools
import hashlib
import json
import re
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from agent import Context, Json, Model, Session, Settings, UsageError, tell
from onefold_plugins.evals.report import Progress, table
from onefold_plugins.evals.scores import Langfuse, experiment_labels
from onefold_plugins.evals.tasks import Task, kept_tasks, save_json, tasks_folder
from onefold_plugins.evals.trial import Result, Trial

NOT_WITH_EVAL = frozendict(
    task="-p",
    check="--check",
    read_only="--read-only",
    latest="--continue",
    resume="--resume",
    tool="--tool",
    doctor="--doctor",
)


class Unfinished:
    """The results of a model's run that has yet to be completed."""

    def __init__(self, context: Context, model: str) -> None:
        self.file = tasks_folder(context) / f"unfinished-{hashlib.sha256(model.encode()).hexdigest()[:16]}.json"
        self.name = f"{model} {time.strftime('%Y-%m-%d %H:%M:%S')}"
        self.results: dict[str, Result] = {}
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            saved = json.loads(self.file.read_bytes())
            self.results = {key: Result(**result) for key, result in saved["results"].items()}
            self.name = saved["name"]

    def add(self, key: str, result: Result) -> None:
        self.results[key] = result
        save_json(self.file, {"name": self.name, "results": {key: asdict(one) for key, one in self.results.items()}})


def key_of(task: Task) -> str:
    """A task that has been edited is run afresh."""
    return hashlib.sha256(json.dumps([task.id, task.request, task.check]).encode()).hexdigest()[:16]


class Evaluation:
    def __init__(self, context: Context, settings: Settings, models: list[str], tasks: dict[Path, Task]) -> None:
        self.context = context
        self.settings = settings
        self.tasks = tasks
        self.runs = {model: Unfinished(context, model) for model in models}
        self.progress = Progress()
        self.langfuse = Langfuse(context)
        self.dataset: Json | None = None
        self.results: list[Result] = []
        self.output = sys.__stdout__  # a plug-in's sys.stdout is stderr

    @contextlib.contextmanager
    def trying_langfuse(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.dataset = None
            tell(f"{error}. The run goes on without its experiments.")

    def publish_tasks(self) -> None:
        name = f"onefold-{re.sub(r'\W+', '-', self.context.workdir.name)}-{self.settings.folder_id[:6]}"
        with self.trying_langfuse():
            tasks = {folder.name: task for folder, task in self.tasks.items()}
            self.dataset = self.langfuse.add_dataset(name, tasks)
            tell(f"Each model's run is an experiment on the Langfuse dataset {name}.")

    def publish_result(self, result: Result) -> None:
        values = {"passed": bool(result.passed), "seconds": result.seconds, "steps": result.steps}
        if result.cost is not None:
            values["cost"] = result.cost
        with self.trying_langfuse():
            self.langfuse.score(result.trace, values, result.detail, observationId=result.trace[:16])

    def try_task(self, folder: Path, model: str) -> Result:
        task = self.tasks[folder]
        run = self.runs[model]
        if earlier := run.results.get(key_of(task)):
            self.progress.end(earlier, ", in the earlier run")
            return earlier
        result = Result(folder.name, model)
        trial = Trial(folder, task, result, self.progress.step)
        if self.dataset is not None:
            trial.labels = functools.partial(experiment_labels, self.dataset, run.name, task)
        self.progress.begin()
        trial.run(self.context, self.settings)
        if result.passed is not None:
            run.add(key_of(task), result)
        self.progress.end(result)
        if result.passed is not None and self.dataset is not None:
            self.publish_result(result)
        return result

    def run(self) -> None:
        """Model by model, as a local server loads one at a time."""
        if self.langfuse.is_on:
            self.publish_tasks()
        pairs = [(folder, model) for model in self.runs for folder in self.tasks]
        for number, (folder, model) in enumerate(pairs, 1):
            self.progress.title = f"[{number}/{len(pairs)}] {folder.name} on {model}"
            self.results.append(self.try_task(folder, model))
            if self.settings.flags.json:
                print(json.dumps(asdict(self.results[-1])), file=self.output, flush=True)


def check_flags(context: Context) -> None:
    flags = context.settings.flags
    for name, written in NOT_WITH_EVAL.items():
        if vars(flags)[name] not in (None, False):
            raise UsageError(f"--eval runs the kept tasks as they are, so it does not go with {written}.")
    if not (context.sandbox or flags.no_sandbox):
        raise UsageError("--eval lets models run commands unasked, and there is no sandbox. --no-sandbox allows that.")


@contextlib.contextmanager
def serving(context: Context) -> Iterator[Settings]:
    """The settings, with the model of --local running."""
    if not context.settings.flags.local:
        yield context.settings
        return
    with contextlib.closing(Session(context.settings, id, parent=context)) as session:
        session.prepare()
        yield session.context.settings


def evaluate(context: Context) -> int:
    check_flags(context)
    tasks = kept_tasks(context)
    models = list(dict.fromkeys(re.findall(r"[^\s,，]+", " ".join(context.settings.flags.eval))))
    if not models:
        raise UsageError("--eval needs a model's id.")
    with serving(context) as settings:
        for model in models:  # a missing key or price shows before anything is spent
            Model(settings, model).check_price(settings)
        evaluation = Evaluation(context, settings, models, tasks)
        try:
            evaluation.run()
        except KeyboardInterrupt:
            evaluation.progress.draw("")
            tell("What is finished is saved. The same command carries on.")
            raise
    if not settings.flags.json:
        print(table(evaluation.results), file=evaluation.output, flush=True)
    if any(result.passed is None for result in evaluation.results):
        tell("The same command tries again where a provider failed, and keeps the other results.")
        return 1
    for run in evaluation.runs.values():
        run.file.unlink(missing_ok=True)
    return 0
