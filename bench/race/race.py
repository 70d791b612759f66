"""Measure the overhead of Onefold beside other agents, against the tests' scripted model. Linux only.

    bench/race/install.sh
    ~/.cache/onefold-peers/tools/bin/python bench/race/race.py [AGENT...] [--runs 5]

Prints medians, and Onefold's ratios to the best peer. The agents take turns in every round, in a shuffled order, so
that they share any drift in the machine's load. Only ratios from one run mean anything.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import trial
from peers import PEERS

# name: (the trial's arguments, its figures)
STAGES = {
    "prompt": ({"interactive": True}, lambda result: result),
    "start": ({}, lambda result: {"first": result["first"], "bytes": result["bytes"]}),
    "steps": ({"steps": 50}, lambda result: {"step": median(result["gaps"]) * 1000, "memory": result["memory"]}),
    "long": (
        {"steps": 200, "padded": True},
        lambda result: {"late": median(result["gaps"][-20:]) * 1000, "late_memory": result["memory"]},
    ),
}
FIGURES = {
    "prompt": ("To prompt, s", ".3f"),
    "editor": ("To line editor, s", ".3f"),
    "first": ("To first request, s", ".3f"),
    "step": ("ms a step, 1-50", ".1f"),
    "late": ("ms a step, 181-200", ".1f"),
    "memory": ("Peak MB, 50 steps", ".0f"),
    "late_memory": ("Peak MB, 200 steps", ".0f"),
    "bytes": ("First request, bytes", ",.0f"),
}
SETTLING_SECONDS = 0.3  # the kernel clears up after a trial, which would slow the next
RIVALS = ("pi", "claude", "codex")


def measure(names, stages, runs, scratch):
    """Every sample by agent and figure, and the number of invalid trials. Those are reported, never counted in."""
    samples, invalid = {name: defaultdict(list) for name in names}, 0
    for name in names:
        trial.prepare(name, scratch / name)
        trial.run(name, scratch / name, steps=1)  # first-run set-up and compile caches are not timed
    for stage in stages:
        arguments, figures = STAGES[stage]
        for number in range(runs):
            print(f"{stage}: round {number + 1} of {runs}", file=sys.stderr)
            for name in random.Random(number).sample(names, len(names)):
                if stage == "prompt" and not PEERS[name].ready:
                    continue
                os.sync()
                time.sleep(SETTLING_SECONDS)
                result = trial.run(name, scratch / name, **arguments)
                if "invalid" in result:
                    print(f"{name}: invalid trial: {result['invalid']}", file=sys.stderr)
                    invalid += 1
                    continue
                for figure, value in figures(result).items():
                    samples[name][figure].append(value)
    return samples, invalid


def table(headings, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, ["---"] * len(headings), *rows]) + "\n"


def figure_rows(medians):
    for name, row in medians.items():
        yield [name, *(format(row[figure], form) if figure in row else "-" for figure, (_, form) in FIGURES.items())]


def ratio_rows(medians):
    """Onefold against the best peer, for each figure that it and all the peers have."""
    for figure, (heading, _) in FIGURES.items():
        if all(figure in medians.get(name, {}) for name in ("onefold", *RIVALS)):
            best = min(RIVALS, key=lambda name: medians[name][figure])
            yield [heading, f"{medians['onefold'][figure] / medians[best][figure]:.2f} x", best]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("agents", nargs="*", metavar="AGENT", help=f"default: {' '.join(PEERS)}")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    options = parser.parse_args()
    names = options.agents or list(PEERS)
    for name in names:
        if name not in PEERS or not Path(PEERS[name].command[0]).exists():
            parser.error(f"{name} is not installed: see bench/race/install.sh")

    # Not under /tmp, which sandboxes treat specially.
    with tempfile.TemporaryDirectory(prefix="onefold-race-", dir="/var/tmp") as scratch:
        samples, invalid = measure(names, options.only, options.runs, Path(scratch))
    medians = {name: {figure: median(values) for figure, values in row.items()} for name, row in samples.items()}
    print(table(["Agent", *(heading for heading, _ in FIGURES.values())], figure_rows(medians)))
    if rows := list(ratio_rows(medians)):
        print(table(["Figure", "Onefold against the best", "The best"], rows))
    print(f"Medians of {options.runs} on {os.cpu_count()} cores. Load average at the end: {os.getloadavg()[0]:.1f}.")
    if options.json:
        options.json.write_text(json.dumps(samples, indent=1))
    return f"{invalid} trials were invalid." if invalid else 0


if __name__ == "__main__":
    sys.exit(main())
