"""What commands leave running: /jobs for the person, and a note for the model. Linux only."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from agent import (
    Context,
    PosixShell,
    Sandbox,
    ToolResult,
    UsageError,
    children_of,
    command,
    hook,
    one_line,
)

GRACE_SECONDS = 2


class Job(NamedTuple):
    group: int  # as commands know it
    processes: list[int]  # as we know them, the eldest first


def read(process: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/{name}").read_text(errors="replace")
    return ""


def tree_of(process: int) -> list[int]:
    return [process, *(*tree_of(child) for child in children_of(process))]


def groups_of(process: int) -> list[int]:
    """Its process group in each namespace, ours first."""
    lines = [line for line in read(process, "status").split("\n") if line.startswith("NSpgid:")]
    return list(map(int, lines[0].split()[1:])) if lines else []


def ports_of(job: Job) -> list[int]:
    links = set()
    for process in job.processes:
        for descriptor in Path(f"/proc/{process}/fd").glob("*"):
            with contextlib.suppress(OSError):
                links.add(os.readlink(descriptor))
    tables = read(job.processes[0], "net/tcp") + read(job.processes[0], "net/tcp6")
    ports = set()
    for _, address, _, state, *rest in map(str.split, tables.splitlines()):
        if state == "0A" and f"socket:[{rest[5]}]" in links:  # it listens
            ports.add(int(address.rpartition(":")[2], 16))
    return sorted(ports)


class Jobs:
    def __init__(self) -> None:
        self.shells: list[PosixShell] = []
        self.numbers: dict[int, int] = {}  # by process group, so that each keeps its number

    def running(self) -> dict[int, Job]:
        found: dict[int, Job] = {}
        self.shells = [shell for shell in self.shells if shell.alive]
        for process in (*shell.processes() for shell in self.shells):
            groups = groups_of(process)
            line = read(process, "cmdline")
            is_ours = not line or line.endswith("/pipes\0") or "\0-I\0-S\0" in line  # the shell's own
            if groups and not is_ours:
                number = self.numbers.setdefault(groups[0], len(self.numbers) + 1)
                found.setdefault(number, Job(groups[-1], [])).processes.extend(tree_of(process))
        return found


@hook("sandbox")
def note_shell(context: Context, sandbox: Sandbox) -> None:
    sandbox.on_start.append(lambda shell: context.state(Jobs).shells.append(shell))


@hook("after_call")
def name_new_jobs(context: Context, result: ToolResult) -> str:
    if result.name != "bash":
        return ""
    state = context.state(Jobs)
    known = len(state.numbers)
    new = [job for number, job in state.running().items() if number > known]
    return "\n".join(f"[A job goes on in the background. To stop it: kill -- -{job.group}]" for job in new)


def listing(running: dict[int, Job]) -> Iterator[str]:
    for number, job in sorted(running.items()):
        line = one_line(read(job.processes[0], "cmdline").replace("\0", " "), 70)
        ports = "".join(f"  http://localhost:{port}" for port in ports_of(job))
        yield f"{number:>3}  {line}{ports}"
    yield "/jobs stop N stops one." if running else "No job is running."


def stop(job: Job) -> None:
    assert sys.platform != "win32"
    for number in (signal.SIGTERM, signal.SIGKILL):
        deadline = time.monotonic() + GRACE_SECONDS
        for process in job.processes:
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        while time.monotonic() < deadline:
            if not any(read(process, "cmdline") for process in job.processes):
                return
            time.sleep(0.02)


@command
def jobs(context: Context, argument: str) -> None:
    """list background jobs; stop N ends one"""
    if sys.platform != "linux":
        raise UsageError("/jobs works only on Linux. /new ends all background jobs.")
    running = context.state(Jobs).running()
    if not argument:
        return context.notice("\n".join(listing(running)))
    number = argument.removeprefix("stop").removeprefix("kill").strip()
    if not number.isdecimal() or int(number) not in running:
        raise UsageError(f"There is no job {number}. /jobs lists them, and /jobs stop N stops one.")
    stop(running[int(number)])
    context.notice(f"Stopped job {number}.")
