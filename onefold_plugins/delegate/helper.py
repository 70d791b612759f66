"""Runs one helper: a read-only agent with a fresh context, inside a call of its parent's."""

import contextlib
import threading
from concurrent.futures import Future

from agent import (
    Answer,
    Context,
    Json,
    Question,
    Refusal,
    Session,
    Settings,
    Tool,
    ToolError,
    UsageError,
    in_background,
    one_line,
)
from onefold_plugins.delegate import Roles
lazy from onefold_plugins.delegate.roles import Role

BRIEF = (
    "You are a helper to another agent, which sees only your final answer. You can read and run commands, but change "
    "nothing and ask nobody. Find out what was asked, then answer it in full, with paths and line numbers."
)
CLAUDE_FAMILIES = ("haiku", "sonnet", "opus")
STOPPING_SECONDS = 5


class Running:
    """An agent's helpers, so that one interruption stops them all at once."""

    def __init__(self) -> None:
        self.helpers: set[Helper] = set()


def role_named(context: Context, name: str) -> Role | None:
    roles = context.state(Roles).found
    if name and name not in roles:
        known = f"Use one of: {', '.join(roles)}; or" if roles else "There are none, so"
        raise ToolError(f"There is no agent {name}. {known} leave agent out.")
    return roles.get(name)


def model_for(context: Context, wanted: str) -> str:
    """Claude Code's short names mean a Claude where the agent is on one, and else the agent's own model."""
    assert context.model
    if wanted.lower() not in ("", "inherit", *CLAUDE_FAMILIES):
        return wanted
    provider = context.model.provider
    if wanted.lower() in ("", "inherit") or wanted.lower() in context.model.id:
        return context.model.name
    named = context.settings.get(f"ANTHROPIC_DEFAULT_{wanted.upper()}_MODEL") if provider.name == "anthropic" else ""
    listed = (name for name in provider.models if wanted.lower() in name and not provider.gateway)
    if chosen := named or next(listed, ""):
        return f"{provider.name}/{chosen}"
    context.notice_once(f"No {wanted} model is known at {provider.name}, so the helper uses {context.model.id}.")
    return context.model.name


class Helper:
    def __init__(self, parent: Context, settings: Settings, task: str) -> None:
        self.parent = parent
        self.title = one_line(task, 30)
        self.stopping = threading.Event()
        self.session = Session(settings, self.hear, self.ask, parent=parent)

    def hear(self, record: Json) -> None:
        """Its cost and its troubles are the parent's. Its steps only flit by on the screen."""
        match record:
            case {"type": "RequestStarted" | "ToolStarted"} if self.stopping.is_set():
                raise KeyboardInterrupt
            case {"type": "Reply", "stop": stop} if stop != "interrupted":
                paid = {name: record[name] for name in ("type", "model", "stop", "usage", "cost")}
                self.parent.emit(paid | {"calls": [], "aside": True})
            case {"type": "ToolStarted", "words": words}:
                self.parent.emit({"type": "ToolOutput", "text": f"{self.title}: {one_line(words, 200)}\n"})
            case {"type": "Retrying" | "ModelChanged"} | {"type": "Notice", "warning": True}:
                if self.session.context.conversation.in_turn:  # the parent has told of the rest at its own start
                    self.parent.notice_once(f"Helper: {record['words']}")

    def ask(self, question: Question) -> Answer:
        if not self.session.context.conversation.in_turn:  # the person has refused the parent this already
            return Answer(False)
        self.parent.approve(question._replace(title=f"{question.title}, for a helper"), meanwhile=True)
        return Answer(True)

    def work(self, task: str, role: Role | None) -> Json:
        def is_wanted(tool: Tool) -> bool:
            reads = tool.name == "bash" or not (tool.writes or tool.name == "delegate")
            return reads and (not role or role.allows(tool.name))

        with contextlib.closing(self.session):
            self.session.context.state(Roles).own = f"{BRIEF}\n\n{role.instructions if role else ''}".strip()
            self.session.keep_tools(is_wanted)
            return self.session.turn(task, passed_on=True)

    def stop(self) -> None:
        self.stopping.set()
        self.session.cancel()


def outcome_of(context: Context, helper: Helper, working: Future[Json]) -> Json:
    helpers = context.state(Running).helpers
    helpers.add(helper)
    try:
        return context.wait_for(working)
    except KeyboardInterrupt:
        for other in list(helpers):
            other.stop()
        with contextlib.suppress(TimeoutError):
            working.exception(STOPPING_SECONDS)
        raise
    finally:
        helpers.discard(helper)


def ask_helper(context: Context, task: str, model: str, agent: str) -> str:
    if not task.strip():
        raise ToolError("The task is empty. Say all that the helper must know.")
    if not agent and model in context.state(Roles).found:
        agent, model = model, ""
    role = role_named(context, agent)
    if not context.model:
        raise Refusal("A helper works only inside a turn.")
    settings = context.settings.with_model(model_for(context, model or (role.model if role else "")))
    settings.flags.read_only = True
    helper = Helper(context, settings, task)
    try:
        ended = outcome_of(context, helper, in_background(lambda: helper.work(task, role)))
    except UsageError as error:
        raise ToolError(f"The helper could not start: {error}") from None
    if ended["outcome"] != "done":
        raise ToolError(f"The helper gave no answer: {ended['detail']}")
    return str(ended["answer"])
