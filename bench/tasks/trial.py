"""One agent's attempt at one task."""

import subprocess
import tempfile
import time
from pathlib import Path

from agents import PORT, Agent
from proxy import Proxy, Upstream
from results import Result
from sandbox import SUPPORT, Sandbox, write_files
from suite import Task
from transcript import read_reply, render, section

# Only for a command that never ends. Time spent waiting for the model does not count.
STALL_SECONDS = 600


class Unmeasured(Exception):
    """The attempt says nothing about the agent, and is not recorded."""


def watch(process: subprocess.Popen, proxy: Proxy) -> str:
    """Wait until the attempt is over, and say how it ended."""
    active, calls = time.monotonic(), 0
    while not proxy.over_budget and not proxy.failure:
        if process.poll() is not None:
            return f"exit {process.returncode}"
        if proxy.one_at_a_time.locked() or len(proxy.exchanges) > calls:
            active, calls = time.monotonic(), len(proxy.exchanges)
        if time.monotonic() - active > STALL_SECONDS:
            return "stalled"
        time.sleep(0.1)
    return "budget" if proxy.over_budget else "server failed"


def launch(agent: Agent, task: Task, sandbox: Sandbox, proxy: Proxy) -> tuple[str, str, str]:
    """How the agent ended, its stdout and its stderr."""
    write_files(sandbox.home, agent.home_files)
    write_files(sandbox.support, agent.support_files)
    Path(__file__).with_name("relay.py").copy_into(sandbox.support)
    command = ["python3", f"{SUPPORT}/relay.py", f"{SUPPORT}/proxy.sock", str(PORT), *agent.command, task.prompt]
    with tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
        with sandbox.start(command, env=agent.env, readable=agent.readable, stdout=stdout, stderr=stderr) as process:
            try:
                ended = watch(process, proxy)
            finally:
                process.kill()
        stdout.seek(0)
        stderr.seek(0)
        return ended, stdout.read().decode(errors="replace"), stderr.read().decode(errors="replace")


def attempt(agent: Agent, task: Task, upstream: Upstream) -> tuple[Result, str]:
    """The result and its transcript."""
    with task.sandbox() as sandbox:
        started = time.monotonic()
        with Proxy(sandbox.support / "proxy.sock", upstream).serving() as proxy:
            ended, stdout, stderr = launch(agent, task, sandbox, proxy)
        seconds = time.monotonic() - started
        if proxy.failure:
            raise Unmeasured(proxy.failure)
        if not proxy.exchanges:
            raise Unmeasured(f"{agent.name} never called the model ({ended}):\n{stdout[-2000:]}{stderr[-2000:]}")
        replies = [read_reply(exchange) for exchange in proxy.exchanges]
        answer = stdout if agent.answers_on_stdout else "\n".join(reply.text for reply in replies)
        _, files = sandbox.run(["sh", "-c", "find . -type f ! -path '*/.*/*' ! -name '*.pyc' -exec head -vc 2000 {} +"])
        solved, check_output = task.judge(sandbox, answer)
    result = Result(
        model=upstream.model,
        agent=agent.name,
        version=agent.version,
        set=task.set,
        task=task.name,
        solved=solved,
        ended=ended,
        calls=len(replies),
        tool_calls=sum(len(reply.calls) for reply in replies),
        seconds=round(seconds, 1),
    )
    ending = {"stdout": stdout, "stderr": stderr, "files": files, "check": check_output, "result": result.summary()}
    return result, render(proxy.exchanges) + "".join(section(title, text) for title, text in ending.items())
