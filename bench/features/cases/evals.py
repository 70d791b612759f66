"""/keep, and one task of --eval with a model that takes no time. --eval has only the command line."""

import time

from features.cases import Samples
from features.interfaces import Headless, Interface
from harness import Onefold
from script import write
from waits import make_repository

SIZES = (500, 5000)
UNIT = "files"
CHECK = ("--check", "test -f notes.txt")
MODELS = ("first", "second", "third")


def prepare(onefold: Onefold, size: int) -> None:
    make_repository(onefold, size)


def seconds_for(onefold: Onefold, *flags: str) -> float:
    began = time.monotonic()
    run = onefold.run(*flags, timeout=300)
    assert run.code == 0 and "failed" not in run.stdout, run.stderr
    return time.monotonic() - began


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    if interface is not Headless:
        return
    onefold.server.script = lambda request: "Done." if request.results else write("notes.txt")
    seconds_for(onefold, "-p", "Write the notes", *CHECK)
    yield (
        "`/keep`, with its two runs of the check; one sample",
        seconds_for(onefold, "-p", "/keep", "--continue", *CHECK),
    )
    for _ in range(runs):
        yield "`--eval`, each of three runs", seconds_for(onefold, "--eval", *MODELS) / len(MODELS)
