"""The loop: history, streaming, dispatch, bad calls and the step limit."""

import sys
import threading

import pytest
from script import Call, Reply, Usage, bash, call, write

UNCONFINED = ["--no-sandbox"]  # so that commands run without asking where there is no sandbox


def test_a_task_is_done_with_the_four_tools(onefold, server, wire):
    results = onefold.results(
        write("greet.py", "print('hello')\n"),
        call("read_file", path="greet.py"),
        call("edit_file", path="greet.py", old_text="hello", new_text="goodbye"),
        bash("python greet.py"),
        args=UNCONFINED,
    )
    assert "print('hello')" in results[1]
    assert results[3] == "goodbye"
    assert onefold.read("greet.py").strip() == "print('goodbye')"
    assert server.statuses == [200] * 5
    assert all(later.extends(earlier) for earlier, later in zip(server.requests, server.requests[1:], strict=False))


def test_the_prompt_names_the_real_system_shell_and_workdir(onefold, server):
    onefold.run("-p", "Hi", "-C", onefold.outside)
    system = server.requests[0].system
    assert {"linux": "Linux", "darwin": "macOS", "win32": "Windows"}[sys.platform] in system
    assert f"Workdir: {onefold.outside}" in system
    assert any(name in system.lower() for name in ("bash", "powershell", "cmd"))


def test_each_call_of_a_reply_gets_its_result_in_order(onefold, server, wire):
    onefold.write("b.txt", "second")
    calls = [write("a.txt", "first"), call("no_such_tool"), *(call("read_file", path=p) for p in ("b.txt", "a.txt"))]
    results = onefold.results(calls)
    assert "Unknown tool" in results[1]
    assert results[2:] == ["second", "first"]
    last = server.requests[1]
    assert [part.id for part in last.of_kind("result")] == [part.id for part in last.calls]


BAD_CALLS = [
    (call("teleport", to="moon"), ["Unknown tool teleport", "read_file", "bash"]),
    (Call("write_file", '{"path": "made.txt", "content": "x",}'), ["not valid JSON", "nothing was run"]),
    (Call("write_file", '["made.txt", "x"]'), ["one JSON object"]),
    (call("write_file", path="made.txt"), ["content", "required", "write_file(path, content"]),
    (call("write_file", path="made.txt", content=None), ["content", "string"]),
    (call("write_file", path="made.txt", content={"a": 1}), ["content", "string"]),
    (call("write_file", file="made.txt", content="x"), ["path", "required", "file"]),
    (Call("read_file", ""), ["path", "required"]),
    (call("read_file", path="lines.txt", offset="soon"), ["offset", "integer"]),
    (call("read_file", path="lines.txt", limit=0), ["limit", "1 or more"]),
    (call("read_file", path="lines\0.txt"), ["does not exist" if sys.platform == "win32" else "nul"]),
    (call("read_file", path="../outside/private.txt"), ["outside"]),
    (bash("echo x > made.txt", timeout=-1), ["timeout", "seconds"]),
    (bash("echo x > made.txt", timeout="NaN"), ["timeout", "finite"]),
    (call("bash", command=["echo", "x"]), ["command", "string"]),
]


def test_a_bad_call_runs_nothing_and_tells_the_model_what_to_change(onefold, wire):
    onefold.write("lines.txt", "one\n")
    onefold.write(onefold.outside / "private.txt", "not for the model")
    results = onefold.results(*(bad for bad, _ in BAD_CALLS), args=UNCONFINED)
    for (bad, words), result in zip(BAD_CALLS, results, strict=True):
        assert all(word.lower() in result.lower() for word in words), (bad, result)
        assert "Traceback" not in result and "not for the model" not in result
    assert not (onefold.work / "made.txt").exists()


def test_a_failed_call_is_flagged_as_an_error(onefold, server):
    onefold.results([call("teleport"), write("a.txt")])
    assert [part.raw.get("is_error", False) for part in server.requests[1].of_kind("result")] == [True, False]


def test_arguments_in_a_usable_form_are_accepted(onefold):
    onefold.write("lines.txt", "one\ntwo\nthree\n")
    results = onefold.results(
        call("read_file", path="lines.txt", offset="2", limit="1"),
        call("read_file", path="lines.txt", offset=3.0, limit=None),
        bash("echo in time", timeout="30"),
        write("number.txt", 42),
        args=UNCONFINED,
    )
    assert results[0].startswith("two\n[") and results[1:3] == ["three\n", "in time"]
    assert onefold.read("number.txt") == "42"


def test_a_decorated_function_is_all_that_a_new_tool_takes(onefold, server):
    source = '''
from agent import tool

@tool
def add(left: int, right: int = 1) -> int:
    """Add two numbers."""
    return left + right
'''
    onefold.write(onefold.config / "tools/add.py", source)
    assert onefold.results(call("add", left="40", right=2), call("add", left=1)) == ["42", "2"]
    offered = server.requests[0].tools["add"]
    assert offered["description"] == "Add two numbers."
    assert offered["input_schema"]["required"] == ["left"]
    assert offered["input_schema"]["properties"]["right"]["type"] == "integer"


def test_the_tools_on_offer_are_those_of_the_registry(onefold, server, agent):
    onefold.run("-p", "Hi")
    built_in = [name for name, handler in agent.TOOL_HANDLERS.items() if handler.source == "built in"]
    assert list(server.requests[0].tools) == [*built_in, "delegate"]
    assert {"bash", "read_file", "write_file", "edit_file"} <= set(built_in)


def test_the_repl_streams_shows_calls_and_tokens_and_keeps_its_history(onefold, server):
    rest = threading.Event()
    server.script = [
        Reply(calls=[write("note.txt")], usage=Usage(100, 10)),
        Reply("The first half, then the final words.", gate=rest, usage=Usage(200, 15)),
        "Second answer.",
    ]
    repl = onefold.repl()
    repl.submit("First task")
    repl.wait_for("The first half")
    assert "final words" not in repl.text
    rest.set()
    shown = repl.wait_for_prompt()
    assert "write_file note.txt" in shown and "final words" in shown
    assert "300 tokens in (0% cached), 25 out" in shown
    assert "Second answer." in repl.ask("Second task")
    assert server.requests[2].texts("user")[-2:] == ["First task", "Second task"]
    assert server.requests[2].extends(server.requests[1])
    assert repl.exit() == 0


@pytest.mark.parametrize(("flags", "steps"), [([], 100), (["--max-steps", "3"], 3)])
def test_a_turn_stops_at_the_step_limit(onefold, server, flags, steps):
    server.script = lambda request: call("read_file", path=f"missing-{len(request.results)}")
    run = onefold.run("-p", "Never finish", *flags)
    assert (run.code, len(server.requests)) == (3, steps)
    assert f"step limit ({steps})" in run.stderr


def test_the_repl_offers_to_go_on_after_the_step_limit(onefold, server):
    server.script = [*(write(f"{number}.txt") for number in range(4)), "Fresh answer."]
    repl = onefold.repl("--max-steps", "2")
    repl.submit("Write the files")
    repl.wait_for(r"step limit \(2\)[\s\S]*Go on\?")
    assert len(server.requests) == 2
    repl.submit("y")
    repl.wait_for(r"step limit \(2\)[\s\S]*Go on\?")
    assert server.requests[2].new_results and server.requests[2].texts("user")[-1] == "Write the files"
    repl.ask("n")
    assert len(server.requests) == 4 and len(list(onefold.work.iterdir())) == 4
    assert "Fresh answer." in repl.ask("Something else")
