"""Long output with secrets in it: source code, between the lines of a server's log."""

import hashlib
import itertools
from collections.abc import Iterator

from features.cases import Samples
from features.interfaces import Interface
from features.material import LIBRARY
from harness import Onefold
from script import bash, call, read

SIZES = (10, 100)
UNIT = "MB"
SECRET = "ghp_" + hashlib.sha256(b"made up").hexdigest()[:36]
SECRET_LINE = f"Cloning with {SECRET}\n"
LOG_LINE = '2026-03-01T10:{0:02}:07Z INFO url=https://api.example.com/v1/orders/{1} cache_key="orders:{1}" status=200\n'
TOOL = '''from agent import Context, tool


@tool(writes=False)
def whole_log(context: Context, name: str) -> str:
    """Give all of a log."""
    return (context.workdir / name).read_text()
'''


def parts() -> Iterator[str]:
    for number, path in enumerate(itertools.cycle(sorted(LIBRARY.glob("*.py")))):
        yield SECRET_LINE
        yield path.read_text()
        yield from (LOG_LINE.format(line % 60, number * 100 + line) for line in range(100))


def prepare(onefold: Onefold, size: int) -> None:
    onefold.write(onefold.config / "tools/whole_log.py", TOOL)
    with (onefold.work / "server.log").open("wb") as file:
        for part in itertools.takewhile(lambda _: file.tell() < size * 1_000_000, parts()):
            file.write(part.encode())
        file.write(SECRET_LINE.encode())


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    last_line = (onefold.work / "server.log").read_bytes().count(b"\n")
    steps = []
    for run in range(runs):  # each differs a little, so as not to be taken for a loop
        steps.append(("a command's output", bash(f"cat server.log # {run}")))
        steps.append(("`read_file`, the first page", read("server.log", limit=2000 - run)))
        steps.append(("`read_file`, the last page", read("server.log", offset=last_line - 200 - run)))
    steps.append(("a plug-in's result, one sample", call("whole_log", name="server.log")))  # it takes seconds
    titles, calls = zip(*steps, strict=True)
    with interface(onefold) as program:
        turn = program.turn(bash("true"), *calls)  # the first waits for the snapshot
    assert all("[hidden:" in result and SECRET not in result for result in turn.results[1:]), turn.results
    yield from zip((f"Masking {title}" for title in titles), turn.steps[1:], strict=True)
