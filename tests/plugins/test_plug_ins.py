"""A decorated function is a tool like any other."""

import re
import signal

import pytest
from extending import answer, plug_in
from isolation import WINDOWS
from loopback import wait_until
from script import bash, call
from terminal import CTRL_C

ADD = '''
    @tool
    def add(a: int, b: int = 1) -> int:
        """Add two numbers."""
        print("adding")
        return a + b
'''


@pytest.mark.parametrize("script", [False, True])
def test_one_function_is_offered_validated_logged_and_traced(onefold, server, sink, script):
    plug_in(onefold, "sums", ADD)
    steps = [call("add", a=40, b="2"), call("add", a=1, b=None), call("add", a="x"), call("add", a=1, c=2), call("add")]
    total, default, *bad = onefold.results(*steps, script=script)
    assert (total, default) == ("42", "2")
    assert all("Bad arguments" in result and "add(a, b)" in result for result in bad)
    offered = server.requests[0].tools["add"]
    assert offered["description"] == "Add two numbers."
    properties = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    assert offered["input_schema"] == {"type": "object", "properties": properties, "required": ["a"]}
    assert [span.name for span in sink.of_type("tool")] == ["add"] * 5
    [log] = onefold.data.glob("conversations/*/*.jsonl")
    assert '"name": "add", "text": "42"' in log.read_text("utf-8")


def test_rich_signatures_work_on_every_wire(onefold, server, wire):
    source = '''
        import dataclasses, datetime
        from typing import Annotated, Literal
        from pydantic import Field

        @dataclasses.dataclass
        class Point:
            x: int

        @tool
        async def plot(
            points: "list[Point]", title: Annotated[str, Field(description="Shown on top")], day: datetime.date,
            schema: Literal["a", "b"] = "a", size: int = Field(3, gt=0),
        ):
            """Plot points."""
            return {"x": points[0].x, "title": title, "day": day, "schema": schema, "size": size}

        @tool
        def nothing():
            """Do nothing."""
    '''
    plug_in(onefold, "plots", source)
    plotted, empty = onefold.results(call("plot", points=[{"x": 1}], title="图", day="2024-02-29"), call("nothing"))
    assert plotted == '{"x": 1, "title": "图", "day": "2024-02-29", "schema": "a", "size": 3}'
    assert empty == "(no output)" and "Shown on top" in str(server.requests[0].tools["plot"])


def test_whatever_a_tool_does_wrong_becomes_a_result(onefold):
    source = '''
        import sys, time
        from agent import ToolError

        @tool(timeout=2)
        def misbehave(how: str):
            """Go wrong."""
            if how == "advise":
                raise ToolError("Use another key.") from KeyError("k")
            while how == "spin":
                pass
            return {"divide": lambda: 1 / 0, "exit": lambda: sys.exit(3), "sleep": lambda: time.sleep(600),
                    "flood": lambda: "head" + "x" * 10**7 + "tail", "leak": lambda: "dummy-0123456789"}[how]()
    '''
    plug_in(onefold, "bad", source)
    expected = {
        "advise": "^Use another key.$",
        "divide": "ZeroDivisionError",
        "exit": "exited with 3",
        "spin": "timed out after 2 s",
        "flood": "(?s)^head.{,15000}left out.{,15000}tail$",
        "leak": r"^\[hidden:OWN_TOKEN\]$",
    } | ({} if WINDOWS else {"sleep": "timed out after 2 s"})
    results = onefold.results(*(call("misbehave", how=how) for how in expected), env={"OWN_TOKEN": "dummy-0123456789"})
    for pattern, result in zip(expected.values(), results, strict=True):
        assert re.search(pattern, result)


@pytest.mark.skipif(WINDOWS, reason="needs POSIX signals")
def test_the_time_limit_holds_in_a_background_job(onefold):
    plug_in(onefold, "slow", 'import time\n@tool(timeout=0.2)\ndef nap():\n    """Sleep."""\n    time.sleep(600)')
    run = onefold.run("--tool", "nap", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "timed out" in run.stderr


WORKSPACE_TOOLS = '''
    from agent import run_bash, safe_path

    @tool
    def stamp(path: str):
        """Write a file."""
        safe_path(path, write=True).write_text("stamped")

    @tool(writes=False)
    def shell(command: str, access: str = "sandbox"):
        """Run a command."""
        return run_bash(command, access=access)
'''


@pytest.mark.skipif(WINDOWS, reason="needs a sandbox")
def test_safe_path_and_run_bash_keep_a_tool_inside(onefold):
    plug_in(onefold, "inside", WORKSPACE_TOOLS)
    onefold.write(".env", "A=1")
    target = onefold.outside / "file"
    paths = ["ok.txt", str(target), ".env", ".onefold/mcp.json"]
    steps = [*(call("stamp", path=path) for path in paths), call("shell", command=f"cat ok.txt; touch {target}")]
    _, outside, secret, ours, shell = onefold.results(*steps)
    assert "outside the workdir" in outside and "protected" in secret and "protected" in ours
    assert shell.startswith("stamped") and not target.exists()

    steps = [call("stamp", path="new.txt"), call("shell", command="cat ok.txt; touch new.txt")]
    refused, read = onefold.results(*steps, args=["--read-only"])
    assert "read-only" in refused and read.startswith("stamped") and not (onefold.work / "new.txt").exists()


def test_a_tool_can_ask_be_interrupted_and_be_undone(onefold, server):
    plug_in(onefold, "inside", WORKSPACE_TOOLS)
    onefold.write("note.txt", "mine")
    slow = call("shell", command="touch started; sleep 600", access="outside")
    server.script = [call("stamp", path="note.txt"), slow]
    repl = onefold.repl()
    repl.submit("Go")
    answer(repl, "outside the sandbox.*sleep 600", "y")
    wait_until((onefold.work / "started").exists)
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt() and onefold.read("note.txt") == "stamped"
    assert "Restored" in repl.ask("/undo") and onefold.read("note.txt") == "mine"


def test_broken_plug_ins_and_clashes_are_named_and_the_rest_load(onefold, server):
    half = '@tool\ndef half():\n    """Loads before the fault."""\n'
    broken = {
        "syntax": ("def (", "SyntaxError"),
        "missing": (f"{half}import no_such_library", "no_such_library"),
        "exits": ("raise SystemExit(1)", "SystemExit"),
        "silent": ("@tool\ndef silent(): ...", "needs a docstring"),
        "builtin": ('@tool\ndef bash():\n    """Mine."""', "already taken (built in)"),
        "twin": (ADD, "sums.py"),
        "chinese": ('@tool\ndef 加():\n    """Add."""', "ASCII"),
        "untyped": ('class Odd: ...\n@tool\ndef odd(x: Odd):\n    """Odd."""', "Odd"),
        "starred": ('@tool\ndef starred(*words):\n    """Any."""', "named"),
    }
    plug_in(onefold, "sums", ADD)
    for name, (source, _) in broken.items():
        plug_in(onefold, name, source)
    server.script = [call("add", a=1), "Done."]
    run = onefold.run("-p", "Add", "--json")
    notices = [event["text"] for event in run.of_type("Notice") if event["warning"]]
    for name, (_, words) in broken.items():
        assert any(f"{name}.py: " in notice and words in notice for notice in notices), name
    assert list(server.requests[0].tools)[7:] == ["add"] and server.requests[-1].results == ["2"]


@pytest.mark.skipif(WINDOWS, reason="needs file modes")
def test_an_unreadable_plug_in_is_skipped(onefold):
    plug_in(onefold, "locked", "").chmod(0)
    plug_in(onefold, "sums", ADD)
    run = onefold.run("--tool", "add", "a=1", user=True)
    assert run.stdout == "2\n" and "locked.py" in run.stderr


def test_tools_lists_each_tool_with_its_source(onefold):
    path = plug_in(onefold, "sums", ADD)
    listing = onefold.repl(columns=200).ask("/tools")
    assert re.search(r"web_fetch +built in", listing) and re.search(rf"add +{re.escape(str(path))}", listing)


def test_one_tool_runs_from_the_command_line_with_no_model(onefold):
    plug_in(onefold, "sums", ADD)
    onefold.wire = None
    cases = [
        (["add", "a=2", "b=3"], 0, "5\n", "adding"),
        (["add", '{"a": 2}'], 0, "3\n", ""),
        (["add", "a=x"], 1, "", "Bad arguments"),
        (["add", "2"], 2, "", "key=value"),
        (["sub"], 1, "", "Unknown tool"),
    ]
    for words, code, output, message in cases:
        run = onefold.run("--tool", *words)
        assert (run.code, run.stdout) == (code, output) and message in run.stderr


def test_fifty_tools_are_offered_unchanged_in_every_request(onefold, server):
    for number in range(50):
        plug_in(onefold, f"sum{number:02}", ADD.replace("def add", f"def add{number}"))
    assert onefold.results(call("add0", a=1), call("add49", a=2), bash("true"))[:2] == ["2", "3"]
    assert len(server.requests[0].tools) == 57 and server.requests[-1].extends(server.requests[0])
