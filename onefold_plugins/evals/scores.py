"""Langfuse's scores, datasets and experiments."""

import hashlib
import json

import httpx2

from agent import Context, Json, UsageError, cause, http_client, in_background, one_line, wait_for
lazy from onefold_plugins.evals.tasks import Task

SECONDS = 10
RATINGS = frozendict(good=1, bad=0)


class Langfuse:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.public_key = context.settings.get("LANGFUSE_PUBLIC_KEY")
        self.secret_key, self.url = context.settings.service("LANGFUSE", "https://cloud.langfuse.com")
        self.is_on = bool(self.public_key and self.secret_key)

    def post(self, path: str, body: Json | list[Json]) -> Json:
        def send() -> Json:
            with http_client(self.url, SECONDS) as client:
                keys = (self.public_key, self.secret_key)
                reply = client.post(f"{self.url}/api/public/{path}", json=body, auth=keys)
            if reply.status_code in (401, 403):
                raise ValueError("it rejected the keys")
            if reply.status_code == 207 or not reply.is_success:  # 207: it refused some of the scores
                raise ValueError(f"HTTP {reply.status_code}: {reply.text}")
            return dict(reply.json()) if reply.content else {}

        try:
            return wait_for(in_background(send))
        except (httpx2.HTTPError, ValueError, TypeError) as error:
            reason = one_line(self.context.mask(cause(error).removeprefix("ValueError: ")), 200)
            raise UsageError(f"Langfuse at {self.url} did not take the {path.rpartition('/')[2]}: {reason}") from None

    def score(self, trace: str, values: dict[str, bool | float], comment: str = "", **more: str) -> None:
        """A second score of the same name takes the place of the first."""
        scores = []
        for name, value in values.items():
            kind = "BOOLEAN" if isinstance(value, bool) else "NUMERIC"
            score = {"id": f"{trace}-{name}", "traceId": trace, "name": name, "value": float(value), "dataType": kind}
            scores.append(score | more | ({"comment": self.context.mask(comment)} if comment else {}))
        self.post("scores", scores)

    def add_dataset(self, name: str, tasks: dict[str, Task]) -> Json:
        """Each task is an item, under its own id, so that a second run adds none. Files stay on this machine."""
        mask = self.context.mask
        dataset = self.post("v2/datasets", {"name": name, "description": "Tasks kept with Onefold's /keep"})
        for title, task in tasks.items():
            item = {"datasetName": name, "id": task.id, "input": mask(task.request)}
            source = {"sourceTraceId": task.trace} if task.trace else {}
            self.post("dataset-items", item | source | {"metadata": {"task": title, "check": mask(task.check)}})
        return dataset


def experiment_labels(dataset: Json, run_name: str, task: Task, trace: str) -> Json:
    """An experiment is only these attributes, on each span. Langfuse derives its id from the name in this way."""
    identity = ["langfuse-experiment-v1", dataset.get("projectId"), dataset.get("id"), run_name]
    written = json.dumps(identity, separators=(",", ":"), ensure_ascii=False)
    return {
        "langfuse.experiment.id": hashlib.sha256(written.encode()).hexdigest()[:16],
        "langfuse.experiment.name": run_name,
        "langfuse.experiment.dataset.id": str(dataset.get("id")),
        "langfuse.experiment.item.id": task.id,
        "langfuse.experiment.item.root_observation_id": trace[:16],
    }


def rate_turn(context: Context, argument: str) -> None:
    word, _, comment = argument.partition(" ")
    rating = word.lower().rstrip(",:.")
    if rating not in RATINGS:
        raise UsageError("Type /rate good or /rate bad, and perhaps a comment after it.")
    langfuse = Langfuse(context)
    if not langfuse.is_on:
        raise UsageError("A rating goes to Langfuse. Set LANGFUSE_PUBLIC_KEY and LANGFUSE_SECRET_KEY to turn it on.")
    turns = context.conversation.turns
    if not (turns and turns[-1].started.trace):
        raise UsageError("The last turn was not traced." if turns else "This conversation has no turn yet.")
    langfuse.score(turns[-1].started.trace, {"rating": bool(RATINGS[rating])}, comment.strip())
    context.notice(f"Rated {rating}.")
