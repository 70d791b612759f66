"""A turn that changes, deletes and adds files in a large repository, and its undo, which -p does not have."""

from features.cases import Samples
from features.interfaces import Interface
from harness import Onefold
from script import bash
from waits import make_repository

SIZES = (5000, 50_000)
UNIT = "files"
COMMAND = "sed -i s/value/amount/ package_1/part_50/*.py && rm -r package_2/part_100 && date > notes.txt"


def prepare(onefold: Onefold, size: int) -> None:
    make_repository(onefold, size)


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    with interface(onefold) as program:
        for run in range(runs + 1):
            turn = program.turn(bash(COMMAND))
            which = "A later turn" if run else "The first turn"
            yield f"{which} that changes 41 files, from its request", turn.steps[0] + turn.to_end
            if program.undo:
                yield "`/undo` of that turn", program.undo()
            else:
                onefold.git("restore", "package_1/part_50", "package_2/part_100")
                (onefold.work / "notes.txt").unlink()
            assert not onefold.git("status", "--short")
