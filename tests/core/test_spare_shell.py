"""The next command's bash starts ahead of time. A command must not be able to tell."""

import os
import signal
from pathlib import Path

import pytest
from loopback import wait_until
from sandboxes import commands, each_shell, flags_for, linux_only, running, use
from script import bash, call

pytestmark = linux_only
SPARE = r'e\val "$ONEFOLD_SCRIPT"; ex\port'
PROBES = [
    "ls /proc/self/fd; env | grep -v ^_= | sort | md5sum; echo $0 $# $SHLVL $- $?; trap; umask",
    "set -x; true",
    "echo 'unclosed",
    "no-such-program",
    "cat; printf '%s|' '  a\\\\b ' \"中\n文\"\n\n",
]


def spares(onefold):
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if SPARE in (folder / "cmdline").read_text() and os.readlink(folder / "cwd") == str(onefold.work):
                found.append(int(folder.name))
        except OSError:
            continue
    return found


def idle_after_a_command(onefold, server, sandbox):
    use(onefold, sandbox)
    repl = onefold.repl(*flags_for(sandbox))
    server.script = [bash("true"), "Done."]
    repl.ask("Start")
    return repl, wait_until(lambda: spares(onefold))[0]


@each_shell
def test_it_runs_a_command_as_a_new_bash_does(onefold, sandbox):
    use(onefold, sandbox)
    too_long = f" #{'x' * 5000}"  # for a spare
    lines = [*(f"{start}{probe}" for start in ("\n", f"{too_long}\n")) for probe in PROBES]
    _, *results = commands(onefold, "true", *lines, args=flags_for(sandbox))
    assert results[::2] == results[1::2]
    assert results[0].startswith("0\n1\n2\n3\n") and results[-1] == "  a\\\\b |中\n文|"


@each_shell
def test_it_is_used_and_is_no_job_and_ends_with_the_agent(onefold, server, sandbox):
    repl, _ = idle_after_a_command(onefold, server, sandbox)
    assert "No job is running." in repl.ask("/jobs")
    server.script = [bash("tr '\\0' ' ' < /proc/$$/cmdline; true"), "Done."]
    repl.ask("Go on")
    assert SPARE in server.requests[-1].results[-1]
    wait_until(lambda: spares(onefold))
    os.kill(repl.pid, signal.SIGKILL)
    wait_until(lambda: not running(onefold))


@each_shell
@pytest.mark.parametrize("victims", [{"spare"}, {"parent"}, {"spare", "parent"}], ids=["it", "its-parent", "both"])
def test_after_it_is_killed_each_command_runs_once(onefold, server, sandbox, victims):
    repl, spare = idle_after_a_command(onefold, server, sandbox)
    parent = int(Path(f"/proc/{spare}/stat").read_text().rpartition(") ")[2].split()[1])
    for name, process in {"parent": parent, "spare": spare}.items():
        if name in victims:
            os.kill(process, signal.SIGKILL)
    wait_until(lambda: not os.path.exists(f"/proc/{parent}"))
    wait_until(lambda: "spare" not in victims or not os.path.exists(f"/proc/{spare}"))
    server.script = [*(bash(f"echo {number} >> ran") for number in range(3)), "Done."]
    repl.ask("Go on")
    assert (onefold.work / "ran").read_text() == "0\n1\n2\n"
    if "parent" not in victims:
        wait_until(lambda: spares(onefold))


@each_shell
def test_a_command_sees_the_latest_start_up_file(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("start.sh", "WORD=old\n")
    edit = call("edit_file", path="start.sh", old_text="old", new_text="new")
    steps = bash("echo $WORD"), edit, bash("echo $WORD; true")
    first, _, second = onefold.results(*steps, args=flags_for(sandbox), env={"BASH_ENV": "./start.sh"})
    assert (first, second) == ("old", "new")
