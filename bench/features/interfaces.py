"""The three ways to drive the program, behind one set of methods."""

import time
from collections.abc import Callable
from typing import NamedTuple, Protocol, Self

from editor import Editor
from harness import Onefold
from waits import PROMPT, SUMMARY, Repl, wait_until_idle, waits_between


class Turn(NamedTuple):
    to_request: float  # seconds from the task, which under -p is the launch
    steps: list[float]  # from each reply to the next request
    to_end: float  # from the last reply to the prompt, the response or the exit
    results: list[str]  # of this turn's calls, as the model got them


class Interface(Protocol):
    """One launch, for a `with` block. The arguments after `onefold` are the program's flags."""

    name: str
    to_ready: float | None  # seconds from the launch until it takes a task
    undo: Callable[[], float] | None

    def __init__(self, onefold: Onefold, *flags: str) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *error: object) -> None: ...
    def turn(self, *steps: object) -> Turn: ...


def play(onefold: Onefold, steps: tuple[object, ...], send_task: Callable[[], float]) -> Turn:
    """`send_task` returns once the turn is over, with the time at which it began."""
    server = onefold.server
    server.script = steps
    server.requests.clear()
    began = send_task()
    to_request, *between, to_end = waits_between(began, server.requests, time.monotonic())
    results = []
    for request in server.requests[1:]:
        results += request.new_results
        assert not any(part.raw.get("is_error") for part in request.of_kind("result")), results[-1]
    return Turn(to_request, between, to_end, results)


class InTerminal:
    name = "REPL"

    def __init__(self, onefold: Onefold, *flags: str) -> None:
        self.onefold = onefold
        self.repl = Repl(onefold, *flags)
        self.to_ready = self.repl.to_prompt

    def __enter__(self) -> Self:
        self.repl.loaded()
        return self

    def __exit__(self, *error: object) -> None:
        if not any(error):
            self.repl.leave()

    def send_task(self) -> float:
        pressed = self.repl.type_line("Go on ~")
        self.repl.see(SUMMARY, PROMPT)
        return pressed

    def turn(self, *steps: object) -> Turn:
        return play(self.onefold, steps, self.send_task)

    def undo(self) -> float:
        pressed = self.repl.type_line("/undo")
        return self.repl.see("/redo reverses", PROMPT) - pressed


class Headless:
    """Each turn is a launch."""

    name = "`-p`"
    to_ready = None
    undo = None

    def __init__(self, onefold: Onefold, *flags: str) -> None:
        self.onefold = onefold
        self.flags = flags

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def send_task(self) -> float:
        launched = time.monotonic()
        run = self.onefold.run("-p", "Go on", *self.flags, timeout=120)
        assert run.code == 0, run.stderr
        return launched

    def turn(self, *steps: object) -> Turn:
        return play(self.onefold, steps, self.send_task)


class InEditor:
    name = "`--acp`"

    def __init__(self, onefold: Onefold, *flags: str) -> None:
        self.onefold = onefold
        launched = time.monotonic()
        self.editor = Editor(onefold, *flags)
        self.session = self.editor.new_session()
        self.to_ready = time.monotonic() - launched

    def __enter__(self) -> Self:
        wait_until_idle(self.editor.process.pid)
        return self

    def __exit__(self, *error: object) -> None:
        self.editor.leave()

    def prompt(self, text: str = "Go on") -> float:
        sent = time.monotonic()
        assert self.session.prompt(text) == "end_turn"
        return sent

    def turn(self, *steps: object) -> Turn:
        return play(self.onefold, steps, self.prompt)

    def undo(self) -> float:
        sent = self.prompt("/undo")
        return time.monotonic() - sent


INTERFACES: tuple[type[Interface], ...] = (InTerminal, Headless, InEditor)
