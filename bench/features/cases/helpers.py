"""Eight helpers at once, each of which runs a command and answers, in repositories of two sizes."""

from features.cases import Samples
from features.interfaces import Interface
from harness import Onefold
from script import bash, call
from waits import make_repository

SIZES = (500, 5000)
UNIT = "files"
HELPERS = 8


def prepare(onefold: Onefold, size: int) -> None:
    make_repository(onefold, size)


def helpers_step(request: object) -> object:
    return "Found it." if request.results else bash("ls package_0")


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    calls = [call("delegate", task=f"Look at part {number}") for number in range(HELPERS)]
    with interface(onefold) as program:
        for _ in range(runs):
            turn = program.turn(calls, *[helpers_step] * 2 * HELPERS)
            assert turn.results[-HELPERS:] == ["Found it."] * HELPERS
            first, *_, last = onefold.server.requests
            yield "Eight helpers with one command each, all together", last.received - first.replied
