"""What commands leave running: /jobs for the person, and a note for the model. Linux only."""

import contextlib
import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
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
USAGE = "/jobs lists the jobs, and /jobs stop N stops one."


class Job(NamedTuple):
    shell: PosixShell
    processes: list[int]  # as we know them, the eldest first


def read(process: int, name: str) -> str:
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/{name}").read_text(errors="replace")
    return ""


def is_alive(process: int) -> bool:
    return read(process, "stat").rpartition(") ")[2][:1] not in ("", "Z", "X")


def command_line(process: int) -> str:
    """Empty once it has ended. Linux also has none for a moment while a program starts."""
    for _ in range(50):
        line = read(process, "cmdline")
        if line or not is_alive(process):
            break
        time.sleep(0.002)
    return line.replace("\0", " ")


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


def is_a_hook(process: int) -> bool:
    """One in the background is known by the file that takes its output."""
    with contextlib.suppress(OSError):
        return bool(re.search(r"/hook-[\da-f]{16}\.out", os.readlink(f"/proc/{process}/fd/1")))
    return False


def title_of(job: Job) -> str:
    """A subshell has the arguments of our own shell, which say nothing."""
    return next((line for line in map(command_line, job.processes) if "ONEFOLD_SCRIPT" not in line), "bash")


def left_running(shell: PosixShell) -> Iterator[int]:
    pipes = str(shell.plan.scratch / "pipes")  # which the shell's own processes all name
    for process in shell.processes():
        line = command_line(process)
        if line and pipes not in line and not is_a_hook(process):
            yield process


class Jobs:
    def __init__(self) -> None:
        self.shells: list[PosixShell] = []
        self.numbers: dict[int, int] = {}  # by process group, so that each keeps its number
        self.first_seen: dict[int, float] = {}  # by number

    def running(self) -> dict[int, Job]:
        found: dict[int, Job] = {}
        self.shells = [shell for shell in self.shells if shell.alive]
        for shell in self.shells:
            for process in left_running(shell):
                for group in groups_of(process)[:1]:
                    number = self.numbers.setdefault(group, len(self.numbers) + 1)
                    self.first_seen.setdefault(number, time.time())
                    found.setdefault(number, Job(shell, [])).processes.extend(tree_of(process))
        return found


@hook("sandbox")
def note_shell(context: Context, sandbox: Sandbox) -> None:
    sandbox.on_start.append(lambda shell: context.state(Jobs).shells.append(shell))


def how_to_stop(context: Context, job: Job) -> str:
    """A command sees, and may signal, only the processes of its own sandbox."""
    groups = sorted({*groups_of(process)[-1:] for process in job.processes})
    flags, sandbox = context.settings.flags, job.shell.sandbox
    place = ""
    if not sandbox.backend and not flags.no_sandbox:
        place = ', with access="outside"'
    elif sandbox.backend and sandbox.plan.network and not flags.allow_network:
        place = ', with access="network"'
    return f"To stop it{place}: kill -- {' '.join(f'-{group}' for group in groups)}"


@hook("after_call")
def name_new_jobs(context: Context, result: ToolResult) -> str:
    if result.name != "bash":
        return ""
    state = context.state(Jobs)
    known = len(state.numbers)
    new = [job for number, job in state.running().items() if number > known]
    notes = [f"[A job goes on in the background. {how_to_stop(context, job)}]" for job in new]
    return "\n".join(notes)


def listing(context: Context, running: dict[int, Job]) -> Iterator[str]:
    for number, job in sorted(running.items()):
        line = one_line(context.mask(title_of(job)), 70)  # a cut secret shows
        ports = "".join(f"  http://localhost:{port}" for port in ports_of(job))
        yield f"{number:>3}  {line}{ports}"
    yield "/jobs stop N stops one." if running else "No job is running."


def send(kind: signal.Signals, processes: Iterable[int]) -> None:
    for process in processes:
        with contextlib.suppress(OSError):
            os.kill(process, kind)


def stop(state: Jobs, number: int) -> bool:
    """Politely, and then by force. Returns whether all of it has ended."""
    assert sys.platform != "win32"

    def remaining(known: set[int]) -> set[int]:
        """With what it has started since."""
        job = state.running().get(number)
        tops = known.union(job.processes if job else ())
        return set(filter(is_alive, {*tree_of(process) for process in tops}))

    left = remaining(set())
    send(signal.SIGTERM, left)
    patience = time.monotonic() + GRACE_SECONDS
    while (left := remaining(left)) and time.monotonic() < patience + GRACE_SECONDS:
        if time.monotonic() > patience:
            send(signal.SIGKILL, left)
        time.sleep(0.02)
    return not left


def stop_jobs_since(context: Context, moment: float) -> None:
    state = context.state(Jobs)
    for number in state.running():
        if state.first_seen[number] >= moment:
            context.notice(f"Stopped job {number}." if stop(state, number) else f"Job {number} is still running.")


@command
def jobs(context: Context, argument: str) -> None:
    """list background jobs; stop N ends one"""
    if sys.platform != "linux":
        raise UsageError("/jobs works only on Linux. /new ends all background jobs.")
    state = context.state(Jobs)
    running = state.running()
    if not argument:
        return context.notice("\n".join(listing(context, running)))
    if not (wanted := re.fullmatch(r"(?:stop|kill) +(\d{1,9})", argument)):
        raise UsageError(USAGE)
    if (number := int(wanted[1])) not in running:
        raise UsageError(f"There is no job {number}. {USAGE}")
    if not stop(state, number):
        raise UsageError(f"Job {number} could not be stopped. It may run as another user.")
    context.notice(f"Stopped job {number}.")
