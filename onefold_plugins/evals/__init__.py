"""The person's own benchmark: /keep, --eval and /rate. The rest loads when one is used."""

lazy from concurrent.futures import Future

from agent import Context, Json, Sandbox, ToolResult, command, flag, hook
lazy from onefold_plugins.evals.keeping import keep_task
lazy from onefold_plugins.evals.running import evaluate
lazy from onefold_plugins.evals.scores import rate_turn
lazy from onefold_plugins.evals.scratch import Scratch

flag("--eval", nargs="+", metavar="MODEL", help="run this folder's kept tasks on these models")


class InScratch:
    scratch: Scratch | None = None  # set for an agent that works in a copy of the project


class UsedCopies:
    def __init__(self) -> None:
        self.deletions: list[Future[None]] = []


@command
def keep(context: Context, argument: str) -> None:
    """[NAME] keep the last turn as a task for --eval"""
    keep_task(context, argument)


@command
def rate(context: Context, argument: str) -> None:
    """[good|bad] score the last turn in Langfuse"""
    rate_turn(context, argument)


@hook("main")
def run_kept_tasks(context: Context) -> int | None:
    return evaluate(context) if context.settings.flags.eval else None


@hook("close")
def finish_deleting(context: Context) -> None:
    for deletion in context.state(UsedCopies).deletions:
        deletion.result()


@hook("sandbox")
def hide_the_project(context: Context, sandbox: Sandbox) -> None:
    if scratch := context.state(InScratch).scratch:
        scratch.prepare(sandbox)


@hook("before_call")
def point_at_the_copy(context: Context, _name: str, arguments: Json) -> Json | None:
    scratch = context.state(InScratch).scratch
    return scratch.redirected_call(arguments) if scratch else None


@hook("after_call")
def show_new_files(context: Context, _result: ToolResult) -> None:
    if scratch := context.state(InScratch).scratch:
        scratch.link_new_entries()
