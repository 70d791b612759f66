"""One session that an editor has opened. Its agent works on a thread of its own."""

import contextlib
import threading
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor

from acp import schema

from agent import (
    Answer,
    Json,
    Question,
    Session,
    Settings,
    UsageError,
    connect_mcp,
    in_background,
    one_line,
)
from onefold_plugins.acp import options
from onefold_plugins.acp.prompts import Block, Prompt
from onefold_plugins.acp.view import Editor, View

MODEL_LIST_SECONDS = 3  # a slower list follows as an update
WARM_UP_SECONDS = 0.15  # the response comes first, and so does a prompt that was waiting for it
STOPPING_SECONDS = 5  # for a cancelled turn to end


class Chat:
    def __init__(self, editor: Editor, settings: Settings, name: str) -> None:
        self.view = View(editor, lambda: self.session.context)
        self.session: Session = Session(settings, self.view.hear, self.ask, name)
        self.view.session_id = self.session.name
        self.worker = ThreadPoolExecutor(1)
        self.preparing: Future[None] = Future()
        self.running: Future[schema.StopReason] | None = None  # the latest prompt
        self.settled = threading.Event()  # it is prepared, or waits to ask something
        self.may_ask = threading.Event()
        self.stopping = threading.Event()
        self.models: dict[str, str] = {}
        self.told: dict[type, object] = {}  # the latest update of each kind that is a state

    @property
    def busy(self) -> bool:
        return bool(self.running and not self.running.done())

    def open(self, servers: Json) -> None:
        """Get as far as can be without a question. Raises if there is no way to go on."""
        self.preparing = self.worker.submit(self.prepare, servers)
        self.preparing.add_done_callback(lambda _: self.settled.set())
        self.settled.wait()
        if self.preparing.done():
            self.preparing.result()
        with contextlib.suppress(TimeoutError):
            in_background(self.list_models).exception(MODEL_LIST_SECONDS)
        if self.preparing.done():
            in_background(self.warm_up)

    def warm_up(self) -> None:
        """While the person types."""
        if not self.may_ask.wait(WARM_UP_SECONDS):
            self.session.warm_up()

    def prepare(self, servers: Json) -> None:
        self.session.prepare()
        context = self.session.context
        if servers:  # not in the workdir, where `python -m` or `npx` would run the project's code
            connect_mcp(context, servers, context.settings.config_folder)

    def list_models(self) -> None:
        self.models = {self.session.model_name: ""} | self.session.models()
        if self.told:
            self.tell_state()

    def options(self) -> list[options.Option]:
        """For a response, after which no update need repeat them."""
        current = list(options.options_of(self.session, self.models))
        self.told[schema.ConfigOptionUpdate] = schema.ConfigOptionUpdate(config_options=current)
        return current

    def set_option(self, name: str, value: str) -> None:
        if name == "mode" and self.busy:
            raise UsageError("The mode cannot change while a turn runs. Stop it first.")
        options.set_option(self.session, self.models, name, value)
        self.tell_state()

    def tell_state(self) -> None:
        """Whatever has changed since the editor was last told."""
        session = self.session
        with self.view.lock:
            for update in (
                schema.AvailableCommandsUpdate(available_commands=list(options.commands_of(session))),
                schema.CurrentModeUpdate(current_mode_id=options.mode_of(session)),
                schema.ConfigOptionUpdate(config_options=list(options.options_of(session, self.models))),
                *self.usage(),
            ):
                if self.told.get(type(update)) != update:
                    self.told[type(update)] = update
                    self.view.send(update)

    def usage(self) -> list[schema.UsageUpdate]:
        conversation = self.session.context.conversation
        windows = [reply.window for reply in conversation.replies if reply.window]
        costs = [reply.cost for reply in conversation.replies]
        if not windows:
            return []
        cost = None if None in costs else schema.Cost(amount=sum(filter(None, costs)), currency="USD")
        return [schema.UsageUpdate(used=conversation.tokens, size=windows[-1], cost=cost)]

    def ask(self, question: Question) -> Answer:
        """Editors show a question only during a prompt, so one about trust waits for the first."""
        self.settled.set()
        self.may_ask.wait()
        return Answer(False) if self.stopping.is_set() else self.view.ask(question, self.stopping)

    def begin(self, blocks: Sequence[Block]) -> Future[schema.StopReason]:
        if self.busy:
            raise UsageError("This session is still working on a prompt. Cancel that first.")
        self.stopping.clear()
        self.running = self.worker.submit(self.answer, blocks)
        self.may_ask.set()
        return self.running

    def answer(self, blocks: Sequence[Block]) -> schema.StopReason:
        with self.view.prompted():
            try:
                reason = self.carry_out(blocks)
            except KeyboardInterrupt:
                reason = "cancelled"
            except Exception:
                if not self.stopping.is_set():
                    raise
            finally:
                self.tell_state()
        return "cancelled" if self.stopping.is_set() else reason

    def carry_out(self, blocks: Sequence[Block]) -> schema.StopReason:
        self.preparing.result()
        if self.stopping.is_set():
            return "cancelled"
        session = self.session
        prompt = Prompt(session.context, blocks, {*options.OWN_COMMANDS, *session.commands()})
        started = session.context.conversation.started
        if not prompt.text:
            raise UsageError("The prompt is empty.")
        if prompt.text == "/retry" and started:
            return self.stop_reason(session.turn(""))
        task = self.task_in(prompt.text)
        if not task and prompt.attached:
            self.view.say("What the editor sent along with the command did not go to the model.")
        if not task or self.stopping.is_set():
            return "end_turn"
        if not started:
            title = one_line(session.context.mask(prompt.paragraphs[-1]), 80)
            self.view.send(schema.SessionInfoUpdate(title=title))
        return self.stop_reason(session.turn(task, prompt.attached, passed_on=len(prompt.paragraphs) > 1))

    def task_in(self, line: str) -> str:
        """The line itself, unless it is a command. That is run, and may give no task."""
        match line.split(maxsplit=1):
            case ["/undo" | "/redo"]:
                self.session.undo(redo=line == "/redo")
            case ["/compact", *wishes]:
                if not self.session.compact(*wishes):
                    self.view.say("There is nothing to compact.")
            case ["/retry"]:
                raise UsageError("There is nothing to retry.")
            case [name, _] if name in options.OWN_COMMANDS:
                raise UsageError(f"{name} takes no argument.")
            case ["/model" | "/effort" | "/plan", *_]:
                raise UsageError("In an editor, choose the model, effort and mode in its own menus.")
            case _:
                with self.view.running_command():
                    return self.session.expand(line)
        return ""

    def stop_reason(self, ended: Json) -> schema.StopReason:
        """A failure has none, and is raised."""
        reason: schema.StopReason
        match ended["outcome"], self.view.stop:
            case "done", _:
                return "end_turn"
            case "interrupted", _:
                return "cancelled"
            case "limit", "length" | "overflow":
                reason = "max_tokens"
            case "limit" | "stuck", _:
                reason = "max_turn_requests"
            case "failed", "refused":
                reason = "refusal"
            case _:
                raise UsageError(ended["detail"])
        self.view.say(ended["detail"])
        return reason

    def cancel(self) -> None:
        """Again and again, as a prompt has several stages and each forgets an earlier request."""

        def insist(running: Future[schema.StopReason]) -> None:
            while not running.done():
                self.session.cancel()
                futures.wait([running], 0.05)

        if (running := self.running) and self.busy and not self.stopping.is_set():
            self.stopping.set()
            in_background(lambda: insist(running))

    def close(self) -> None:
        self.cancel()
        self.stopping.set()
        self.may_ask.set()
        with contextlib.suppress(TimeoutError):
            (self.running or self.preparing).exception(STOPPING_SECONDS)
        self.session.close()
        self.worker.shutdown(wait=False)
