"""Time what a person waits for, at a usual size and at ten times that. Linux only; needs git and the tests' libraries.

    python bench/waits.py [GROUP...] [--runs 3]

It runs the real program, with the sandbox, log and tracing on, against the tests' scripted model, which answers at
once. So each figure is Onefold's own time. Prints medians as a Markdown table.
"""

import argparse
import contextlib
import json
import os
import platform
import re
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))

from harness import MODELS, SOURCE, Onefold, install
from isolation import isolate, remove, scratch_folder
from loopback import Http
from script import Reply, bash, call
from server import ScriptedModel
from terminal import CTRL_C, CTRL_D, EDITOR_READY, ENTER, Terminal
from traces import TraceSink

PROMPT, SUMMARY = "❯", "tokens in"
PLUG_IN = '''from agent import tool


@tool
def look_up_{0}(name: str, limit: int = 10) -> str:
    """Look a name up in table {0}."""
    return name[:limit]
'''
MARKDOWN = """## Part {0}

The **parser** reads `config_{0}.toml` once, and keeps the result. A *missing* key falls back to its default, so
older files still load.

- `load()` opens the file, and reports the line of any error.
- `merge()` applies the flags on top.

```python
def load_{0}(path: str) -> dict:
    with open(path, "rb") as file:  # bytes, as tomllib wants
        return tomllib.load(file)
```

"""
LINES = {
    "ASCII": "total = price * count  # the sum of this order\n",
    "Chinese": "total = price * count  # 这个订单的总价\n",
}


class Repl(Terminal):
    """The program in a terminal that only searches the bytes. An emulator would take longer than the program."""

    def __init__(self, onefold, *args):
        env = onefold.environment({"TERM": "xterm-256color"})
        super().__init__(onefold.command(args), env, str(onefold.work))
        self.launched, self.server = time.monotonic(), onefold.server
        onefold.terminals.append(self)
        self.to_prompt = self.see(PROMPT) - self.launched
        self.to_editor = self.see(EDITOR_READY.decode(), PROMPT) - self.launched

    def show(self, data):
        self.send("\x1b[1;1R" * data.count(b"\x1b[6n"))  # where the cursor is

    @property
    def text(self):
        return self.raw[-2000:].decode(errors="replace")

    def see(self, *texts):
        """Wait for these in order, after all that was seen before. Returns the time."""
        for text in map(str.encode, texts):
            self.mark = self.wait_until(lambda text=text: self.raw.find(text, self.mark) + 1, repr(text), 120)
        return time.monotonic()

    def loaded(self):
        wait_until_idle(self.pid)
        return self

    def press(self, keys):
        self.mark, now = len(self.raw), time.monotonic()
        self.send(keys)
        return now

    def enter(self, *steps):
        """Type a task for which the model takes these steps. Returns the time of Enter."""
        self.server.script = steps
        self.server.requests.clear()
        return self.type_line("Go on ~")

    def type_line(self, line):
        """Returns the time of Enter."""
        self.press(line)
        self.see(line[-1])
        time.sleep(0.1)  # Enter hard behind other keys is part of a paste
        return self.press(ENTER)

    def turn(self, *steps):
        """The waits of a turn: from Enter to the request, for each step, and from the last reply to the prompt."""
        pressed = self.enter(*steps, "Done.")
        ended = self.see(SUMMARY, PROMPT)
        assert len(self.server.requests) == len(steps) + 1 and "×" not in self.text, self.text
        return waits_between(pressed, self.server.requests, ended)

    def leave(self):
        pressed = self.press(CTRL_D)
        self.wait_until(lambda: self.ended, "the exit")
        return time.monotonic() - pressed


def cpu_ticks(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]


def wait_until_idle(pid):
    """Until the program has finished loading behind the prompt, as it does while a person types."""
    time.sleep(0.3)
    used = None
    while used != (used := cpu_ticks(pid)):
        time.sleep(0.2)


def waits_between(began, requests, ended):
    """The parts of a turn in which the model was not at work."""
    starts = [began, *(request.replied for request in requests)]
    ends = [*(request.received for request in requests), ended]
    return [end - start for start, end in zip(starts, ends, strict=True)]


def commit_files(onefold):
    """Make the workdir a repository that has been at rest."""
    time.sleep(2)  # a file younger than this is read again by the next snapshot
    onefold.git("init", "-q")
    onefold.git("-c", "core.bigFileThreshold=1", "add", ".")  # into one pack, which is quicker than a file for each
    onefold.git("-c", "gc.auto=0", "commit", "-q", "-m", "Start")


def to_request(onefold, *args):
    """Seconds from a headless launch to its first request."""
    onefold.server.requests.clear()
    launched = time.monotonic()
    assert onefold.run("-p", "Go on", *args).code == 0
    return onefold.server.requests[0].received - launched


def start(onefold, scale, runs):
    for number in range(50 if scale > 1 else 0):
        onefold.write(onefold.config / f"tools/table_{number}.py", PLUG_IN.format(number))
    to_request(onefold)  # fills the system's caches
    for _ in range(runs):
        repl = Repl(onefold)
        yield "Launch to prompt", "0 / 50 plug-ins", repl.to_prompt
        yield "Launch to line editor", "0 / 50 plug-ins", repl.to_editor
        yield "Enter to request, first turn", "0 / 50 plug-ins", repl.loaded().turn()[0]
        repl.leave()
        yield "Launch to request, headless", "0 / 50 plug-ins", to_request(onefold)


def conversation(onefold, scale, runs):
    sizes = "200 / 2,000 steps"
    onefold.env["MODEL_WINDOWS"] = f"{MODELS[onefold.wire]}=2000000"  # so that all of it is sent, not compacted
    onefold.results(*(bash(f"seq {number} {number + 100}") for number in range(20)))
    [log] = onefold.data.glob("conversations/*/*.jsonl")
    first, turn = log.read_text().split("\n", 1)
    ids = "|".join(event["id"] for event in map(json.loads, turn.splitlines()) if event["type"] == "ToolResult")
    log.write_text(first + "\n" + "".join(re.sub(f'"({ids})"', rf'"\1_{n}"', turn) for n in range(10 * scale)))
    for _ in range(runs):
        repl = Repl(onefold, "--continue")
        yield "Resume, to prompt", sizes, repl.to_prompt
        repl.loaded().turn(bash("true"))
        entered, *steps, _ = repl.turn(*(bash(f"echo {number}") for number in range(5)))
        yield "Enter to request", sizes, entered
        yield "A step, for comparison", sizes, median(steps)
        repl.leave()
        yield "Resume, to request, headless", sizes, to_request(onefold, "--continue")


def edit(onefold, scale, runs):
    repl = Repl(onefold).loaded()
    for kind, encoding in (("ASCII", "utf-8"), ("Chinese", "utf-8"), ("Chinese", "gbk")):
        half = LINES[kind].encode(encoding) * (scale * 1_000_000 // len(LINES[kind].encode(encoding)))
        onefold.write("big.txt", half + b"version = 0\n" + half)
        edits = [
            call("edit_file", path="big.txt", old_text=f"version = {n}", new_text=f"version = {n + 1}")
            for n in range(runs)
        ]
        for seconds in repl.turn(bash("true"), *edits)[2:-1]:  # the command waits for the snapshot
            yield f"An edit, {kind} in {encoding.upper()}", "2 / 20 MB", seconds


def repetitive(onefold, scale, runs):
    repl = Repl(onefold).loaded()
    cases = {
        ("one line of JSON", "0.2 / 2 MB"): json.dumps([{"id": n, "old": "x"} for n in range(8000 * scale)]),
        ("a repetitive CSV", "600 / 6,000 lines"): "".join(f"{n % 7},old,b\n" for n in range(600 * scale)),
    }
    for (kind, sizes), text in cases.items():
        for _ in range(runs):
            onefold.write("data.txt", text)
            replace_all = call("edit_file", path="data.txt", old_text="old", new_text="new", replace_all=True)
            yield f"`replace_all` and its diff, {kind}", sizes, repl.turn(bash("true"), replace_all)[2]


def make_repository(onefold, count):
    for n in range(count):
        onefold.write(f"package_{n // 1000}/part_{n // 20}/module_{n}.py", f"value_{n} = {n}\n" * 100)
    commit_files(onefold)


def tree(onefold, scale, runs):
    sizes = "5,000 / 50,000 files"
    make_repository(onefold, 5000 * scale)
    repl = Repl(onefold).loaded()
    yield "First snapshot in a folder, holding up the first tool", sizes, repl.turn(bash("touch first"))[1]
    for run in range(runs):
        entered, before, after = repl.turn(bash(f"touch later_{run}"))
        yield "Enter to request, in a repository", sizes, entered
        yield "Later snapshot, holding up the first tool", sizes, before
        yield "Later snapshot, holding up the prompt", sizes, after
        began = time.monotonic()
        onefold.git("status", "--short")
        yield "`git status`, for comparison", sizes, time.monotonic() - began
        for wait, typed, offered in (("a folder", "@package_3/", "part_150"), ("any name", "@le_4321.", "part_216")):
            pressed = repl.press(typed)
            yield f"`@path` completion, {wait}", sizes, repl.see(offered) - pressed
            repl.press(CTRL_C)
            repl.see("To leave", PROMPT)


def reply(onefold, scale, runs):
    text = "".join(MARKDOWN.format(number) for number in range(20_000 * scale // len(MARKDOWN)))
    repl = Repl(onefold).loaded()
    for _ in range(runs):
        repl.enter(Reply(text, piece=16))
        ended = repl.see(SUMMARY, PROMPT)
        yield "A reply in pieces of 16 characters, shown", "20 / 200 KB", ended - onefold.server.requests[0].received


def page(onefold, scale, runs):
    row = '<tr><td><a href="/item/{0}">Item {0}</a></td><td><b>{0}</b></td><td><span>in stock</span></td></tr>\n'
    rows = "".join(row.format(number) for number in range(4600 * scale))
    onefold.server.routes["/page"] = Http(200, f"<html><body><h1>Stock</h1><table>{rows}</table></body></html>")
    url = f"{onefold.server.url}/page"
    repl = Repl(onefold, "--allow-network").loaded()
    yield "`web_fetch`, a page dense with tags", "0.5 / 5 MB", repl.turn(call("web_fetch", url=url))[1]


def stop(onefold, scale, runs):
    sizes, steps = "20 / 200 steps", [bash(f"echo {number}") for number in range(20 * scale)]
    for _ in range(runs):
        repl = Repl(onefold, "--max-steps", 1000).loaded()
        repl.turn(*steps)
        for doing, step in (
            ("a reply", Reply("ready\n" * 9, fault="stall")),
            ("a command", bash("echo rea''dy; sleep 60")),
        ):
            repl.enter(step)
            repl.see("ready")
            pressed = repl.press(CTRL_C)
            yield f"Ctrl-C to prompt, during {doing}", sizes, repl.see("Interrupted", PROMPT) - pressed
        yield "Exit straight after a turn, Langfuse healthy", sizes, repl.leave()
    with TraceSink("silent") as sink:
        onefold.env |= sink.env
        repl = Repl(onefold, "--max-steps", 1000).loaded()
        repl.turn(*steps)
        yield "Exit straight after a turn, Langfuse silent", sizes, repl.leave()


GROUPS = {group.__name__: group for group in (start, conversation, edit, repetitive, tree, reply, page, stop)}


@contextlib.contextmanager
def fresh(program):
    """The program with new folders and servers."""
    with ScriptedModel(strict=False) as server, TraceSink() as sink, contextlib.redirect_stdout(None):
        onefold = Onefold(program, scratch_folder(), server)
        onefold.env |= sink.env
        try:
            yield onefold
        finally:
            onefold.close()
            remove(onefold.base)


def measure(group, program, scale, runs):
    with fresh(program) as onefold:
        yield from group(onefold, scale, runs)


def in_milliseconds(samples):
    """The median of these seconds."""
    middle = median(samples) * 1000
    return f"{middle:,.{int(middle < 10)}f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=", ".join(GROUPS))
    parser.add_argument("--runs", type=int, default=3, help="samples of each wait that can be repeated cheaply (3)")
    parser.add_argument("--usual", action="store_true", help="leave out the larger size")
    flags = parser.parse_args()
    if unknown := set(flags.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(sorted(unknown))}")
    isolate()
    program = install(SOURCE, Path.home() / "program")
    print(f"Python {platform.python_version()}, {os.cpu_count()} cores\n")
    print("| Wait | Sizes | Usual, ms | Larger, ms |\n|---|---|--:|--:|")
    for name in flags.groups or GROUPS:
        rows = defaultdict(lambda: {1: [], 10: []})
        for scale in (1,) if flags.usual else (1, 10):
            for wait, sizes, seconds in measure(GROUPS[name], program, scale, flags.runs):
                rows[wait, sizes][scale].append(seconds)
        for labels, samples in rows.items():
            figures = (in_milliseconds(times) if times else "" for times in samples.values())
            print(f"| {' | '.join([*labels, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
