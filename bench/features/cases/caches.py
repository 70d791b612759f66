"""The first command after a launch, with layers over the person's caches. It reads from one and writes to it."""

import hashlib

from features.cases import Samples
from features.interfaces import Interface
from harness import Onefold
from script import bash

SIZES = (0, 5000, 50_000)
UNIT = "cached files"
PLACES = (
    ".cache/pip/http-v2",
    ".cache/uv/archive-v0",
    ".cache/go-build",
    ".npm/_cacache/content-v2",
    ".cargo/registry/src",
    "go/pkg/mod",
    ".m2/repository",
    ".gradle/caches",
)
COMMAND = "mkdir -p ~/.cache/go-build && cd ~/.cache/go-build && date > trim.txt && ls | wc -l"


def prepare(onefold: Onefold, size: int) -> None:
    for number in range(size):
        name = hashlib.sha256(b"%d" % number).hexdigest()
        onefold.write(onefold.home / PLACES[number % len(PLACES)] / name[:2] / name)


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    for _ in range(runs):
        with interface(onefold) as program:
            turn = program.turn(bash(COMMAND))
        assert turn.results[0].strip().isdecimal(), turn.results
        assert not (onefold.home / ".cache/go-build/trim.txt").exists()
        yield "The first command", turn.steps[0]
