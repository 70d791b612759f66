"""One session as the editor sees it: the agent's events become updates, and its questions requests."""

import asyncio
import contextlib
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from acp import Client, RequestError, schema

from agent import Answer, Context, Json, Question, wait_for
from onefold_plugins.acp import calls

LIVE_OUTPUT = 8000  # the latest characters of a running command, as each update replaces the last
MARKUP = r"[\n`*<\[\\|~&$]|\b_|_\b|^[\s#>+=-]|^\d+[.)]"


class Editor(NamedTuple):
    client: Client
    loop: asyncio.AbstractEventLoop
    shows_notices: bool


def text_block(text: str) -> schema.TextContentBlock:
    return schema.TextContentBlock(text=text)


class View:
    """Its methods may be called on any thread."""

    def __init__(self, editor: Editor, context: Callable[[], Context]) -> None:
        self.editor = editor
        self.context = context
        self.session_id = ""
        self.lock = threading.RLock()
        self.held: list[Json] | None = []  # between prompts, when editors drop what they are sent
        self.in_command = False
        self.open_calls: dict[str, schema.ToolCallStart] = {}
        self.output = ""
        self.streamed: set[str] = set()  # the kinds of delta that this reply has had
        self.gap = ""  # sets the next text apart from the last
        self.stop = ""  # why the latest reply ended

    def send(self, update: Any) -> None:
        sending = self.editor.client.session_update(self.session_id, update)
        asyncio.run_coroutine_threadsafe(sending, self.editor.loop)

    @contextlib.contextmanager
    def prompted(self) -> Iterator[None]:
        with self.lock:
            held, self.held = self.held or [], None
            self.gap = self.stop = ""
            for record in held:
                self.show(record)
        try:
            yield
        finally:
            with self.lock:
                self.held = []

    @contextlib.contextmanager
    def running_command(self) -> Iterator[None]:
        """Its notices are its answer."""
        self.in_command = True
        try:
            yield
        finally:
            self.in_command = False

    def hear(self, record: Json) -> None:
        with self.lock:
            self.show(record) if self.held is None else self.held.append(record)

    def replay(self, history: Iterable[Json]) -> None:
        """Of the notices, only warnings are worth seeing again."""
        with self.lock:
            for record in history:
                match record:
                    case {"type": "UserMessage"}:
                        self.replay_message(record)
                    case {"type": "Reply", "aside": False}:
                        for kind in ("thinking", "text"):
                            self.stream(kind, record[kind])
                        self.end_reply(record)
                    case {"type": "Notice", "warning": False} | {"type": "Retrying"}:
                        pass
                    case {"type": "TurnEnded", "detail": detail} if detail:
                        self.say(detail)
                    case _:
                        self.show(record)

    def replay_message(self, message: Json) -> None:
        self.gap = ""
        if message["image"]:
            self.send(schema.UserMessageChunk(content=calls.image_block(message["image"])))
        if message["typed"]:
            self.send(schema.UserMessageChunk(content=text_block(message["text"])))

    def show(self, record: Json) -> None:
        match record:
            case {"type": "RequestStarted"}:
                self.streamed.clear()
            case {"type": "Delta", "kind": "text" | "thinking" as kind, "text": text}:
                self.stream(kind, text)
            case {"type": "Reply", "aside": False}:
                self.end_reply(record)
            case {"type": "ToolStarted"}:
                self.start_call(calls.call_started(self.context(), record))
            case {"type": "ToolOutput"}:
                self.add_output(record["text"])
            case {"type": "ToolResult"} if self.open_calls.pop(record["id"], None):
                self.send(calls.call_ended(self.context(), record))
            case {"type": "Notice", "warning": False} if self.editor.shows_notices and not self.in_command:
                title, _, more = record["text"].strip().partition("\n")
                self.send(schema.SessionUpdateNotice(severity="info", title=title, description=more or None))
            case {"type": "TurnEnded"} | {"type": "ModelChanged", "instead_of": ""}:
                pass  # the prompt's response and the options tell of these
            case {"words": words} if words:
                self.say(words)

    def stream(self, kind: str, text: str) -> None:
        if not text:
            return
        if kind == "thinking":
            self.send(schema.AgentThoughtChunk(content=text_block(text)))
        else:
            lead = "" if kind in self.streamed else self.gap
            self.send(schema.AgentMessageChunk(content=text_block(lead + text)))
            self.gap = "\n\n"
        self.streamed.add(kind)

    def end_reply(self, reply: Json) -> None:
        self.stop = reply["stop"]
        if self.stop == "length" and not reply["calls"]:
            self.gap = ""  # the next reply carries on in mid-sentence

    def say(self, words: str) -> None:
        """Our own words go in the conversation, as an editor may hide a notice."""
        shown = calls.code_block(words) if re.search(MARKUP, words) else f"> {words}"
        with self.lock:
            self.send(schema.AgentMessageChunk(content=text_block(f"{self.gap}{shown}\n\n")))
            self.gap = ""

    def start_call(self, call: schema.ToolCallStart) -> None:
        self.open_calls[call.tool_call_id] = call
        self.output = ""
        self.send(call)

    def add_output(self, text: str) -> None:
        """Commands take turns, and so it is the earliest open call's."""
        self.output = (self.output + text)[-LIVE_OUTPUT:]
        if running := next(iter(self.open_calls), None):
            self.send(schema.ToolCallProgress(tool_call_id=running, content=[calls.verbatim(self.output)]))

    def ask(self, question: Question, stopping: threading.Event) -> Answer:
        """On the call that it is about, if that is certain. Otherwise as an entry of its own."""
        with self.lock:
            candidates = list(self.open_calls.values())
        stands_alone = len(candidates) != 1
        if stands_alone:
            name = f"question-{os.urandom(6).hex()}"
            title = f"Allow {question.title}?"
            call = schema.ToolCallStart(tool_call_id=name, title=title, kind="other", status="pending")
            self.send(call)
        else:
            [call] = candidates
        answer = Answer(False)
        after = schema.ToolCallProgress(tool_call_id=call.tool_call_id, title=call.title, kind=call.kind)
        try:
            answer = self.request_permission(question, call, stopping)
        finally:
            decided: schema.ToolCallStatus = "completed" if answer.allowed else "failed"
            after.status = decided if stands_alone else "in_progress"
            self.send(after)
        return answer

    def request_permission(self, question: Question, call: schema.ToolCallStart, stopping: threading.Event) -> Answer:
        """Anything but one of the offered ways to allow it is a refusal."""
        options = list(calls.choices(question))
        shown = calls.question_shown(self.context(), question, call)
        asking = self.editor.client.request_permission(self.session_id, shown, options)
        reply = asyncio.run_coroutine_threadsafe(asking, self.editor.loop)
        try:
            while not (reply.done() or stopping.is_set()):
                with contextlib.suppress(Exception):  # its own is met below
                    wait_for(reply, 0.05)
            if stopping.is_set() or reply.cancelled():
                return Answer(False)
            chosen = getattr(reply.result().outcome, "option_id", "")
        except RequestError, OSError, ValueError:
            return Answer(False, reason="the editor could not ask them.")
        finally:
            reply.cancel()
        kind = next((option.kind for option in options if option.option_id == chosen), "")
        return Answer(kind in ("allow_once", "allow_always"), always=kind == "allow_always")
