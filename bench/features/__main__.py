"""Time features through the REPL, -p and --acp. Linux only; needs git, curl, ruff and the tests' libraries.

    python bench/features [CASE...] [--runs 3]

It runs the real program, with the sandbox, log, tracing and bundled plug-ins on, against the tests' scripted model,
which answers at once. In the REPL and the editor, a task is sent once the program is idle, as it is while a person
types. Prints medians as a Markdown table. cases/__init__.py says how to add a case.
"""

import argparse
import os
import platform
import sys
from collections import defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests/support"))

from features.cases import NAMES, Case, case_named
from features.interfaces import INTERFACES
from harness import SOURCE, install
from isolation import isolate, remove
from waits import fresh, in_milliseconds

type Row = dict[str, list[float]]  # seconds, by interface


def measure(case: Case, program: Path, size: int, runs: int) -> dict[str, Row]:
    rows: dict[str, Row] = defaultdict(lambda: defaultdict(list))
    with fresh(program) as onefold:
        case.prepare(onefold, size)
        for interface in INTERFACES:
            remove(onefold.data)  # so that none gains from another's snapshots
            for wait, seconds in case.measure(onefold, interface, runs):
                rows[wait][interface.name].append(seconds)
    return rows


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def print_case(case: Case, program: Path, runs: int) -> None:
    by_size = {size: measure(case, program, size, runs) for size in case.SIZES}
    for wait in dict.fromkeys(*rows for rows in by_size.values()):
        for size, rows in by_size.items():
            if row := rows.get(wait):
                samples = (row[interface.name] for interface in INTERFACES)
                figures = (in_milliseconds(seconds) if seconds else "n/a" for seconds in samples)
                print_row(wait, f"{size:,} {case.UNIT}", *figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=NAMES, metavar="CASE", help=", ".join(NAMES))
    parser.add_argument("--runs", type=int, default=3, help="samples of each wait (3)")
    parser.add_argument("--source", type=Path, default=SOURCE, help="another agent.py, with its plug-ins beside it")
    flags = parser.parse_args()
    isolate()
    program = install(flags.source.resolve(), Path.home() / "program")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores. n/a: the interface has no such thing.\n")
    print_row("Wait", "Size", *(f"{interface.name}, ms" for interface in INTERFACES))
    print_row("---", "--:", *["--:"] * len(INTERFACES))
    for name in flags.cases or NAMES:
        print_case(case_named(name), program, flags.runs)


if __name__ == "__main__":
    main()
