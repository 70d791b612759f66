"""What undo costs in a large repository, beside `git status`. Linux only; needs git and the tests' libraries.

    python bench/undo.py REPOSITORY [--runs 5] [--sandbox bubblewrap]

A turn is one command that changes a tracked file, from Enter to the next prompt, against a model that answers at once.
It is then undone, so the repository ends as it began. Each run starts with an empty data folder.

The REPL takes its first snapshot while the person types. A headless turn has no such head start, and is timed from its
first request to its last.
"""

import argparse
import contextlib
import shlex
import subprocess
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from waits import (
    ENTER,
    PROMPT,
    SOURCE,
    Onefold,
    Repl,
    ScriptedModel,
    TraceSink,
    bash,
    install,
    isolate,
    remove,
    scratch_folder,
)

MB = 1024 * 1024


def turn_and_undo(repl, path):
    """The turn's seconds."""
    original = path.read_bytes()
    seconds = sum(repl.turn(bash(f"echo changed >> {shlex.quote(str(path))}")))
    assert path.read_bytes() != original
    repl.press("/undo")
    time.sleep(0.1)
    repl.press(ENTER)
    repl.see("Restored", PROMPT)
    assert path.read_bytes() == original
    return seconds


def headless_turn(onefold):
    onefold.server.requests.clear()
    onefold.results(bash("true"))
    first, last = onefold.server.requests
    return last.received - first.received


def one_run(onefold):
    onefold.git("status")  # refreshes git's index, and fills the system's caches
    began = time.monotonic()
    onefold.git("status")
    yield "`git status`", time.monotonic() - began
    tracked = onefold.git("ls-files", "-z", "*.c", "*.py", "*.js", "*.md").split("\0")
    yield "The first turn, headless", headless_turn(onefold)
    yield "After a restart, headless", headless_turn(onefold)
    remove(onefold.data)
    repl = Repl(onefold).loaded()
    yield "The first turn", turn_and_undo(repl, onefold.work / tracked[0])
    yield "A later turn", turn_and_undo(repl, onefold.work / tracked[len(tracked) // 2])
    repl.leave()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", type=lambda text: Path(text).resolve())
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--sandbox", default="bubblewrap")
    flags = parser.parse_args()
    isolate()
    program, samples, sizes = install(SOURCE, Path.home() / "program"), defaultdict(list), []
    for _ in range(flags.runs):
        with ScriptedModel(strict=False) as server, TraceSink() as sink, contextlib.redirect_stdout(None):
            onefold = Onefold(program, scratch_folder(), server)
            onefold.work = flags.repository
            onefold.env |= sink.env | {"ONEFOLD_SANDBOX": flags.sandbox}
            try:
                for wait, seconds in one_run(onefold):
                    samples[wait].append(seconds)
                sizes.append(int(subprocess.check_output(["du", "-sb", onefold.data / "snapshots"]).split()[0]))
            finally:
                onefold.close()
                remove(onefold.base)
    print("| Wait | ms | Against `git status` |\n|---|--:|--:|")
    for wait, times in samples.items():
        print(f"| {wait} | {median(times) * 1000:,.0f} | {median(times) / median(samples['`git status`']):.1f} x |")
    print(f"\nThe store takes {max(sizes) / MB:.0f} MB.")


if __name__ == "__main__":
    main()
