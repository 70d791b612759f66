"""Runs the real program in scratch folders, with an empty environment, against the scripted model.

    def test_something(onefold, server, wire):        # asking for `wire` runs the test on each of the three
        onefold.write("notes.txt", "old")
        [listing, _] = onefold.results(bash("ls"), call("read_file", path="notes.txt"))   # as the model got them

        server.script = [bash("ls"), "There is one file."]
        run = onefold.run("-p", "Look around", "--json", env={"MODEL_ID": "other"})
        assert run.code == 0 and run.of_type("ToolResult")

        process = onefold.start("-p", "Take a while")     # a Popen
        server.wait_for_requests(1)
        process.send_signal(signal.SIGINT)
        assert finish(process).code == 130

        repl = onefold.repl()                             # see terminal.py

run, results, start and repl all take:

    env={...}      more variables for this launch; None removes one. `onefold.env` applies to every launch.
    wire="chat"    instead of `onefold.wire`; set that to None for a program with no provider or model at all
    cwd=path       instead of `onefold.work`
    user=True      as an ordinary user, even when the tests run as root
    script=True    as `python agent.py`, not as the installed command
"""

import functools
import json
import os
import py_compile
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from isolation import WINDOWS, clean_environment
from terminal import Terminal

SOURCE = Path(__file__).resolve().parents[2] / "agent.py"
KEY = "sk-dummy-0123456789abcdefghij"
MODELS = {"messages": "claude-sonnet-4-6", "chat": "gpt-4o-mini", "responses": "gpt-6.2-sol"}
NOBODY = 65534
AS_NOBODY = {"user": NOBODY, "group": NOBODY, "extra_groups": []}
LAUNCHER = "import sys\n\nimport agent\n\nsys.exit(agent.main())\n"


def wire_env(wire, server):
    """The settings that point the program at `server` on one wire."""
    provider = {
        "messages": {"ANTHROPIC_API_KEY": KEY, "ANTHROPIC_BASE_URL": server.url},
        "chat": {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}/v1"},
        "responses": {"GW_API_KEY": KEY, "GW_BASE_URL": f"{server.url}/v1", "GW_WIRE": "responses"},
    }
    return {**provider[wire], "MODEL_ID": MODELS[wire]}


def install(source, folder, alone=False):
    """Copy the program away from any .env in the checkout, compiled and with a launcher, as an installer would."""
    folder.mkdir(parents=True, exist_ok=True)
    program = source.copy(folder / "agent.py", preserve_metadata=True)
    if (bundled := source.with_name("onefold_plugins")).is_dir() and not alone:
        shutil.copytree(bundled, folder / bundled.name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in (program, *folder.glob("onefold_plugins/**/*.py")):
        py_compile.compile(str(path), doraise=True)
    (folder / "launcher.py").write_text(LAUNCHER)
    return program


@functools.cache
def nobody_can_run_python():
    try:
        command = [sys.executable, "-c", "import anthropic"]
        return subprocess.run(command, cwd="/", capture_output=True, check=False, **AS_NOBODY).returncode == 0
    except OSError:
        return False


def become_nobody():
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)


@dataclass
class Run:
    code: int
    raw_stdout: bytes
    raw_stderr: bytes

    stdout = property(lambda self: self.raw_stdout.decode(errors="replace").replace("\r\n", "\n"))
    stderr = property(lambda self: self.raw_stderr.decode(errors="replace").replace("\r\n", "\n"))

    @property
    def events(self):
        """The output of --json."""
        return [json.loads(line) for line in self.raw_stdout.split(b"\n") if line.strip()]

    def of_type(self, kind):
        return [event for event in self.events if event["type"] == kind]


def finish(process, stdin=None, timeout=60):
    """Wait for a process from start(). Its output is also printed, so that a failed test shows it."""
    try:
        output = process.communicate(stdin, timeout)
    except subprocess.TimeoutExpired as expired:
        raise AssertionError(f"Still running after {timeout} s. Its stderr: {expired.stderr!r}") from None
    run = Run(process.returncode, *(stream or b"" for stream in output))
    report = f"exit {run.code}\n--- stdout\n{run.stdout[-4000:]}\n--- stderr\n{run.stderr[-4000:]}"
    print(report.encode("ascii", "backslashreplace").decode() if WINDOWS else report)
    return run


class Onefold:
    def __init__(self, program, base, server):
        self.program, self.base, self.server = program, base, server
        self.home, self.work, self.outside = base / "home", base / "work", base / "outside"
        self.config = self.home / ("AppData/Local/onefold" if WINDOWS else ".config/onefold")
        self.data = self.home / ("AppData/Local/onefold" if WINDOWS else ".local/share/onefold")
        if sys.platform == "darwin":
            self.config = self.data = self.home / "Library/Application Support/onefold"
        for folder in (self.home, self.work, self.outside):
            folder.mkdir()
        self.wire = "messages"
        self.env = {}
        self.processes, self.terminals = [], []

    def write(self, path, content=""):
        """Write text (as UTF-8, line endings untouched) or bytes. A relative path is in the workdir."""
        path = self.work / path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def read(self, path):
        return (self.work / path).read_bytes().decode()

    def git(self, *args):
        """Run git in the workdir, as the person would, and return its output."""
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "safe.directory=*"]
        if not shutil.which("git"):
            pytest.skip("needs git")
        env = clean_environment(self.home)
        return subprocess.check_output(["git", *identity, *args], cwd=self.work, env=env, encoding="utf-8")

    def commit_all(self):
        """Make the workdir a repository, with all that it holds committed."""
        self.git("init", "-q", "-b", "main")
        self.git("add", ".")
        self.git("commit", "-q", "--allow-empty", "-m", "Start")

    def copy_program(self, folder=None, alone=False):
        """From now on run a copy of this test's own, for a test that puts files beside agent.py. Returns its path."""
        self.program = install(self.program, folder or self.base / "program", alone)
        return self.program

    def environment(self, env=None, wire=None):
        wire = wire or self.wire
        merged = clean_environment(self.home) | (wire_env(wire, self.server) if wire else {}) | self.env | (env or {})
        return {name: str(value) for name, value in merged.items() if value is not None}

    def command(self, args, script=False):
        return [sys.executable, str(self.program if script else self.program.with_name("launcher.py")), *map(str, args)]

    def hand_over(self):
        """Give the scratch folders to an ordinary user. False if the tests run as one already."""
        if WINDOWS or os.geteuid():
            return False
        if not nobody_can_run_python():
            pytest.skip("an ordinary user cannot run this Python")
        for parent, folders, files in self.base.walk():
            for name in folders + files:
                os.lchown(parent / name, NOBODY, NOBODY)
        return True

    def start(self, *args, env=None, wire=None, cwd=None, user=False, script=False, **popen):
        """A Popen with binary pipes for its output and no input. Further keywords go to Popen."""
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        options |= {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP} if WINDOWS else {"start_new_session": True}
        options |= AS_NOBODY if user and self.hand_over() else {}
        options |= {"env": self.environment(env, wire), "cwd": cwd or self.work}
        self.processes.append(subprocess.Popen(self.command(args, script), **options | popen))
        return self.processes[-1]

    def run(self, *args, stdin=None, timeout=60, **launch):
        """Run to the end. `stdin` is text or bytes to pipe in."""
        process = self.start(*args, stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE, **launch)
        return finish(process, stdin.encode() if isinstance(stdin, str) else stdin, timeout)

    def results(self, *steps, args=(), code=0, **launch):
        """Play `steps` in one headless turn that must exit with `code`, and return the results sent to the model."""
        self.server.script = steps
        earlier = len(self.server.requests)
        run = self.run("-p", "Run the scripted steps.", *args, **launch)
        assert run.code == code, f"exit {run.code}: {run.stderr}"
        requests = self.server.requests[earlier:]
        old = {part.id for part in requests[0].of_kind("result")}
        texts = {}
        for part in (part for request in requests for part in request.of_kind("result") if part.id not in old):
            texts.setdefault(part.id, part.text)
        return list(texts.values())

    def repl(self, *args, env=None, wire=None, cwd=None, user=False, script=False, wait=True, **screen):
        """The program in a pseudo-terminal, at its first prompt unless `wait` is False.

        Further keywords go to Terminal: columns, rows, encoding.
        """
        if WINDOWS:
            pytest.skip("needs a pseudo-terminal")
        env = self.environment({"TERM": "xterm-256color", **self.env, **(env or {})}, wire)
        preexec = become_nobody if user and self.hand_over() else None
        terminal = Terminal(self.command(args, script), env, str(cwd or self.work), preexec=preexec, **screen)
        self.terminals.append(terminal)
        if wait:
            terminal.wait_for_prompt()
        return terminal

    def close(self):
        for terminal in self.terminals:
            terminal.close()
            print(f"--- terminal\n{terminal.text[-6000:]}")
        for process in self.processes:
            with process:
                if process.poll() is None:
                    process.kill() if WINDOWS else os.killpg(process.pid, signal.SIGKILL)
