"""A command with hooks: shell scripts of the person's, which guard before it and log after it."""

import subprocess
import time
from statistics import median

from features.cases import Samples
from features.interfaces import Interface
from features.material import make_project
from harness import Onefold
from hooking import group, list_hooks, script
from script import bash

SIZES = (0, 1, 10)
UNIT = "hooks"
GUARD = """input=$(cat)
if echo "$input" | grep -qE 'rm -rf /|git reset --hard|DROP TABLE table_{0}'; then
    echo "That is not allowed here." >&2
    exit 2
fi"""
LOGGER = """mkdir -p "$HOME/logs"
echo "$(date +%FT%T) $(cat)" >> "$HOME/logs/commands_{0}.log\""""
KINDS = (("PreToolUse", GUARD), ("PostToolUse", LOGGER))
STEPS = 5


def prepare(onefold: Onefold, size: int) -> None:
    events = {event: [] for event, _ in KINDS}
    for number in range(size):
        event, text = KINDS[number % 2]
        name = f".claude/hooks/hook_{number}.sh"
        script(onefold, onefold.home / name, text.format(number))
        events[event].append(group(f"~/{name}", matcher="Bash"))
    if size:
        list_hooks(onefold, **events)
    make_project(onefold)


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    scripts = list(onefold.home.glob(".claude/hooks/*.sh"))
    with interface(onefold) as program:
        turn = program.turn(*(bash(f"echo {number}") for number in range(STEPS * runs)))
    yield "A step with hooks", median(turn.steps)
    assert (onefold.home / "logs").exists() == (len(scripts) > 1)
    for _ in range(runs if scripts else 0):
        began = time.monotonic()
        for path in scripts:
            subprocess.run(["bash", "-c", path], input=b"{}", env=onefold.environment(), check=True)
        yield "Those hooks by themselves, for comparison", time.monotonic() - began
