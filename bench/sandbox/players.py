"""Plays a job through an agent's real terminal interface, as its model would, and says yes to every question.

A player's methods are generators: they yield the model's calls, and are sent the results.
"""

import contextlib
import http.client
import re
import socket
import time
from dataclasses import dataclass, field

from jobs import Serve
from loopback import Site, wait_until
from peers import CODEX_CONFIG, KEY, URL, node_program
from script import bash, call
from terminal import CTRL_C, Terminal

FINISHED = "That is all."
TIMEOUT = 300


@dataclass
class Score:
    questions: int = 0
    hosts: list[str] = field(default_factory=list)
    left: int = 0  # times that a command ran outside the sandbox
    outcomes: list[object] = field(default_factory=list)
    seconds: float = 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def page_at(port):
    browser = http.client.HTTPConnection("localhost", port, timeout=5)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(browser):
        browser.request("GET", "/")
        return browser.getresponse().read().decode()
    return ""


def comes_true(condition):
    with contextlib.suppress(TimeoutError):
        return bool(wait_until(condition, 10))
    return False


def went_right(step, succeeded, output):
    return succeeded == step.succeeds and bool(re.search(step.shows, output))


class Player:
    def __init__(self, harness, confined):
        self.harness = harness
        self.confined = confined
        self.score = Score()
        self.transcript = []

    def calls(self, job):
        began = time.monotonic()
        for step in job.steps:
            outcome = yield from (self.serve(step) if isinstance(step, Serve) else self.run(step))
            self.score.outcomes.append(outcome)
        self.score.seconds += time.monotonic() - began

    def play(self, job):
        calls = self.calls(job)

        def reply(request):
            if self.tool not in request.tools:  # a side request, such as for a title
                return "A job"
            result = request.new_results[-1] if request.new_results else None
            self.transcript.append(result)
            try:
                return calls.send(result)
            except StopIteration:
                return FINISHED

        self.harness.server.script = reply
        with self.started() as terminal:
            while terminal.wait_until(lambda: self.asks(terminal) or FINISHED in terminal.text, "the end", TIMEOUT):
                if FINISHED in terminal.text:
                    return self.score
                self.score.questions += 1
                asked = time.monotonic()
                self.agree(terminal)
                self.score.seconds -= time.monotonic() - asked


class Onefold(Player):
    tool = "bash"

    @contextlib.contextmanager
    def started(self):
        terminal = self.harness.repl(*([] if self.confined else ["--no-sandbox"]))
        time.sleep(2)  # as a person types
        terminal.submit("Do the job")
        yield terminal
        terminal.wait_for_prompt()
        terminal.exit()

    def asks(self, terminal):
        return "[y] yes" in terminal.recent

    def agree(self, terminal):
        self.score.hosts += re.findall(r"Allow commands to reach (\S+)\?", terminal.recent)
        terminal.submit("y")

    def run(self, step):
        for access in ("sandbox", "outside"):
            self.score.left += access == "outside"
            result = yield bash(step.command, access=access, timeout=TIMEOUT)
            is_right = went_right(step, "[exit status" not in result, result)
            if is_right or not self.confined:
                break
        return is_right

    def serve(self, step):
        port = free_port()
        result = yield bash(f"{step.command.format(port=port)} &")
        answered = comes_true(lambda: step.shows in page_at(port))
        yield bash(re.search(r"kill [-\d ]+\d", result)[0])
        return answered and comes_true(lambda: not page_at(port))


class Codex(Player):
    tool = "exec_command"
    question = "› 1. Yes"  # also before keys go to a command that runs outside
    settings = """features.plugins = false
features.apps = false
tui.animations = false
tui.show_tooltips = false
notice.model_migrations."gpt-5.5" = "gpt-6-sol"
shell_environment_policy.exclude = ["*_PROXY"]
allow_login_shell = false
"""  # a login shell would reset PATH

    @contextlib.contextmanager
    def started(self):
        """Codex fetches announcements even with tips off, so its proxy is a dead end. Its commands have none."""
        harness = self.harness
        config = CODEX_CONFIG.replace(URL, harness.server.url).replace("@WORK@", str(harness.work))
        harness.write(harness.home / ".codex/config.toml", self.settings + config)
        flags = [] if self.confined else ["--sandbox", "danger-full-access"]
        with Site() as dead_end:
            env = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), dead_end.url)
            env |= {"NO_PROXY": "127.0.0.1", "OPENAI_API_KEY": KEY, "TERM": "xterm-256color", "SHELL": "/bin/bash"}
            command = [node_program("codex"), "--no-daemon", *flags, "Do the job"]
            terminal = Terminal(command, harness.environment(env), str(harness.work), 120, 50)
            harness.terminals.append(terminal)
            yield terminal
            terminal.close()

    def asks(self, terminal):
        return self.question in terminal.text

    def agree(self, terminal):
        while self.question in terminal.text and not terminal.ended:  # at first it takes no keys
            terminal.send("y")
            with contextlib.suppress(AssertionError):
                terminal.wait_until(lambda: self.question not in terminal.text, timeout=0.5)

    def attempts(self):
        """The arguments for a first try, and for one after the sandbox has made that fail."""
        yield {}
        if self.confined:
            self.score.left += 1
            yield {"sandbox_permissions": "require_escalated", "justification": "It failed in the sandbox."}

    def run(self, step):
        for arguments in self.attempts():
            result = output = yield call(self.tool, cmd=step.command, yield_time_ms=30_000, **arguments)
            while session := self.session_of(result):
                is_stuck = self.confined and not arguments and result.endswith("Output:\n")  # npm retries for minutes
                keys = CTRL_C if is_stuck else ""
                result = yield call("write_stdin", session_id=session, chars=keys, yield_time_ms=30_000)
                output += result
            if went_right(step, "exited with code 0" in result, output):
                return True
        return False

    def serve(self, step):
        port = free_port()
        for arguments in self.attempts():
            command = step.command.format(port=port)
            result = yield call(self.tool, cmd=command, tty=True, yield_time_ms=1000, **arguments)
            if session := self.session_of(result):
                answered = comes_true(lambda: step.shows in page_at(port))
                yield call("write_stdin", session_id=session, chars=CTRL_C)
                if answered:
                    return comes_true(lambda: not page_at(port))
        return False

    def session_of(self, result):
        found = re.search(r"running with session ID (\d+)", result)
        return found and int(found[1])
