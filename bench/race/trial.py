"""One launch of one agent, in fresh network and PID namespaces with an empty environment.

run() starts this file inside the namespaces. There the tests' scripted model, the agent and its children are the
only processes, and loopback is the only network. A result holds figures, or else "invalid" with the reason.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import time
from itertools import count, pairwise
from pathlib import Path

from peers import HERE, MODEL_PORT, PEERS, ROOT, TRACE_PORT

sys.path.append(str(HERE.parents[1] / "tests/support"))
from loopback import Http
from script import Call
from server import ScriptedModel
from terminal import EDITOR_READY, Terminal
from traces import TraceSink

PATH = f"{ROOT}/node/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SHELL_TOOLS = {"bash": "command", "Bash": "command", "exec_command": "cmd"}  # name: its argument
TIMEOUT = 240
TYPED = "zqz"


def prepare(name, base):
    """Make an agent's home folder, and a git repository to work in."""
    home, work = base / "home", base / "work"
    work.mkdir(parents=True)
    (work / "pad.txt").write_text("".join(f"line {n:02} {'lorem ipsum ' * 4}dolor s\n" for n in range(32)))
    for path, text in {".gitconfig": "[user]\nname = t\nemail = t@example.invalid\n", **PEERS[name].files}.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text.replace("@WORK@", str(work)))
    commit = "git init -q -b main && git add . && git commit -qm start"
    subprocess.run(commit, shell=True, check=True, cwd=work, env={"PATH": PATH, "HOME": str(home)})


def run(name, base, steps=0, padded=False, interactive=False):
    """`padded` makes each command print 2 KB, so that the history grows as in real work."""
    namespaces = ["unshare", *(["-r"] if os.geteuid() else []), "-n", "-p", "-f", "--mount-proc", "--kill-child"]
    shell = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]
    spec = json.dumps([name, str(base), steps, padded, interactive])
    command = [*namespaces, *shell, sys.executable, __file__, spec]
    return json.loads(subprocess.check_output(command, env={"PATH": PATH, "PEERS": str(ROOT)}))


def shell_tool(request):
    """The name of the agent's shell tool. A request without one is a side request, such as for a title."""
    return next((name for name in SHELL_TOOLS if name in request.tools), None)


def echo_script(steps, padded):
    numbers = count(1)

    def reply(request):
        if not (tool := shell_tool(request)) or (number := next(numbers)) > steps:
            return "All done."
        return Call(tool, {SHELL_TOOLS[tool]: f"echo step-{number}" + "; cat pad.txt" * padded})

    return reply


def resident_megabytes():
    """The memory of everything in this PID namespace but the harness."""
    pages = {}  # by command line, because a forked child mirrors its parent until it execs
    for pid in os.listdir("/proc"):
        if pid.isdigit() and int(pid) not in (1, os.getpid()):
            with contextlib.suppress(OSError):
                command = Path(f"/proc/{pid}/cmdline").read_bytes()
                pages[command] = max(pages.get(command, 0), int(Path(f"/proc/{pid}/statm").read_text().split()[1]))
    return sum(pages.values()) * os.sysconf("SC_PAGE_SIZE") / 2**20


def launch(command, env, base):
    """Run to the end. Returns the start time, exit status and peak memory."""
    samples, exited = [0], threading.Event()

    def sample():
        while not exited.wait(0.02):
            samples.append(resident_megabytes())

    with open(base / "output.txt", "w") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        start = time.monotonic()
        child = subprocess.Popen(command, env=env, cwd=base / "work", start_new_session=True, **streams)
    threading.Thread(target=sample, daemon=True).start()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(TIMEOUT)
    exited.set()
    return start, child.returncode, max(samples)


def time_turn(peer, env, base, steps, model, sink):
    start, code, memory = launch([*peer.command, *peer.headless, "Run the scripted steps."], env, base)
    requests = [request for request in model.requests if shell_tool(request)]
    ran = sum(
        any(re.search(rf"(?<!echo )step-{number}\b", result) for result in request.new_results)
        for number, request in enumerate(requests)
    )
    if code != 0 or len(requests) != steps + 1 or ran != steps or (peer.traces and not sink.exports):
        facts = f"exit {code}, {len(requests)} requests, {ran} of {steps} steps ran, {len(sink.exports)} trace exports"
        return {"invalid": "\n".join([facts, *model.crashes, (base / "output.txt").read_text(errors="replace")[-800:]])}
    return {
        "first": requests[0].received - start,
        "bytes": len(requests[0].raw),
        "gaps": [after.received - before.replied for before, after in pairwise(requests)],
        "memory": memory,
    }


def time_prompt(peer, env, base):
    """Seconds until the prompt is drawn and letters typed at it show; and until it is a line editor that shows them."""
    start = time.monotonic()
    terminal = Terminal(peer.command, env, str(base / "work"), columns=120, rows=40)
    with contextlib.suppress(AssertionError):
        terminal.wait_for(peer.ready)
        for _ in range(40):  # some agents draw the prompt before they take keys
            terminal.send(TYPED)
            with contextlib.suppress(AssertionError):
                terminal.wait_for(TYPED, timeout=0.25)
                typing = time.monotonic() - start
                if peer.has_early_prompt:
                    terminal.wait_until(lambda: TYPED.encode() in terminal.raw.partition(EDITOR_READY)[2])
                return {"prompt": typing, "editor": time.monotonic() - start}
    return {"invalid": f"no prompt that takes typing\n{terminal.text}"}


def main():
    name, folder, steps, padded, interactive = json.loads(sys.argv[1])
    peer, base = PEERS[name], Path(folder)
    model, sink = ScriptedModel(echo_script(steps, padded), MODEL_PORT, strict=False), TraceSink(port=TRACE_PORT)
    model.routes["/v1/messages/count_tokens"] = lambda request: Http(200, {"input_tokens": request.tokens})
    env = {"PATH": PATH, "HOME": str(base / "home"), "LANG": "C.UTF-8", "TERM": "xterm-256color", "SHELL": "/bin/bash"}
    env |= peer.env | (sink.env if peer.traces else {})
    result = time_prompt(peer, env, base) if interactive else time_turn(peer, env, base, steps, model, sink)
    print(json.dumps(result), flush=True)
    os._exit(0)  # the namespace ends here, and with it whatever the agent left running


if __name__ == "__main__":
    main()
