"""What the tests of the sandbox and the shell share.

@each_sandbox                                   # or each_shell, which adds "none"; `each_user` adds root or not
def test_something(onefold, sandbox):
    use(onefold, sandbox)
    [listing] = commands(onefold, "ls")
"""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from script import bash

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
each_sandbox = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
each_shell = pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock", "none"])
each_user = pytest.mark.parametrize("user", [False, True], ids=["as-started", "ordinary-user"])
HOW_TO_GET_NETWORK = {"bubblewrap": "--allow-host localhost:", "landlock": 'access="network"'}
GIT_SETTINGS = '[user]\nname = A\nemail = a@example.invalid\n[protocol "file"]\nallow = always\n'
QUESTION = r"^Allow\?$"


def landlock_version():
    return ctypes.CDLL(None).syscall(444, 0, 0, 1)


@functools.cache
def available(sandbox):
    """Asks the system and not the program, so that a broken backend fails its tests instead of skipping them."""
    if sandbox == "landlock":
        return landlock_version() >= 3
    probe = "bwrap --ro-bind / / --proc /proc --unshare-pid --unshare-net true"
    return subprocess.run(probe, shell=True, capture_output=True, check=False).returncode == 0


def use(onefold, sandbox):
    if sandbox != "none" and not available(sandbox):
        pytest.skip(f"needs {sandbox}")
    (temporary := onefold.base / "temporary").mkdir(exist_ok=True)
    onefold.env |= {"ONEFOLD_SANDBOX": sandbox, "TMPDIR": temporary}


def start_repository(onefold, sandbox):
    """One commit of the person's, and the settings with which commands can make more."""
    use(onefold, sandbox)
    onefold.write(onefold.home / ".gitconfig", GIT_SETTINGS)
    onefold.write("a.txt", "one\n")
    onefold.commit_all()


def flags_for(sandbox):
    """What lets commands run unasked."""
    return ["--no-sandbox"] * (sandbox == "none")


def commands(onefold, *lines, **launch):
    return onefold.results(*map(bash, lines), **launch)


def python(code):
    return f"python -c {shlex.quote(code)}"


def failed(result):
    return "[exit status" in result


def answer(repl, reply):
    """Answer the next question, and return what was shown up to it."""
    repl.wait_for(QUESTION)
    shown = repl.recent
    repl.submit(reply)
    return shown


def running(onefold):
    """The command lines of the live processes that this test's program started, known by their current folder."""
    found, agents = [], {process.pid for process in [*onefold.processes, *onefold.terminals]}
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(folder / "cwd").startswith(str(onefold.base)) and int(folder.name) not in agents:
                found.append((folder / "cmdline").read_text().replace("\0", " ").strip())
        except OSError:
            continue
    return found
