"""Use from a script: -p, piped input, --json and exit statuses."""

import os
import signal
import subprocess
import sys

import pytest
from harness import finish
from script import Error, Reply, Usage, call

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals and descriptors")
NOTE = call("write_file", path="note.txt", content="hi")


def test_only_the_answer_goes_to_stdout(onefold, server):
    server.script = [Reply("I need a note.", [NOTE], thinking="Hmm."), "Wrote it.\n\n\tIndented **text**"]
    run = onefold.run("-p", "Write a note", script=True)
    assert (run.code, run.stdout) == (0, "Wrote it.\n\n\tIndented **text**\n")
    assert all(text in run.stderr for text in ("I need a note.", "> write_file note.txt", "tokens in"))
    assert b"\x1b" not in run.raw_stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_piped_input_is_added_to_the_task(onefold, server, encoding):
    run = onefold.run("-p", "Explain", stdin="错误：找不到文件\r\n第二行\r\n".encode(encoding))
    assert ("gbk, which is a guess" in run.stderr) == (encoding == "gbk")
    assert server.requests[0].texts("user")[-1] == "Explain\n\n错误：找不到文件\n第二行"


@posix
def test_an_ascii_locale_carries_chinese_tasks_names_and_answers(onefold, server):
    server.script = [call("write_file", path="树.txt", content="🎄"), "写好了"]
    run = onefold.run("-p", "写", stdin="一棵树", env={"LC_ALL": "C", "PYTHONUTF8": "0"}, script=True)
    assert (run.stdout, onefold.read("树.txt"), server.requests[0].texts("user")[-1]) == (
        "写好了\n",
        "🎄",
        "写\n\n一棵树",
    )


def test_piped_input_alone_is_one_task_and_never_commands(onefold, server):
    text = "!echo x > made.txt\n/model other\nexit"
    assert onefold.run(stdin=text).code == 0
    assert [request.texts("user")[-1] for request in server.requests] == [text]
    assert not (onefold.work / "made.txt").exists()


@posix
def test_a_closed_stdin_is_no_input(onefold):
    run = finish(onefold.start("-p", "Hi", preexec_fn=lambda: os.close(0)))
    assert (run.code, run.stdout) == (0, "Done.\n")


@posix
def test_a_reader_that_has_gone_does_not_break_the_turn(onefold, server):
    server.script = [NOTE]
    reader, writer = os.pipe()
    os.close(reader)
    process = onefold.start("-p", "Write a note", "--json", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    run = finish(process)
    assert (run.code, run.stderr, onefold.read("note.txt")) == (0, "", "hi")


def test_json_gives_each_event_as_a_line(onefold, server):
    server.script = [Reply(calls=[NOTE], usage=Usage(7, 3, 90, 5)), "写好了\u2028🎄"]
    run = onefold.run("-p", "Write a note", "--json")
    kinds = [event["type"] for event in run.events if event["type"] not in ("Notice", "UserMessage", "Delta")]
    assert kinds == [
        "Started", "TurnStarted", "RequestStarted", "Reply", "ToolStarted", "ToolResult", "RequestStarted", "Reply",
        "TurnEnded",
    ]  # fmt: skip
    assert (run.code, run.stderr, run.raw_stdout.isascii()) == (0, "", True)
    [started], [result], [ended] = map(run.of_type, ("ToolStarted", "ToolResult", "TurnEnded"))
    assert (started["arguments"], started["id"], result["error"]) == (NOTE.arguments, result["id"], False)
    assert run.of_type("Reply")[0]["usage"] == {"input": 7, "output": 3, "cache_read": 90, "cache_write": 5}
    assert (ended["outcome"], ended["answer"], list(ended["changes"])) == ("done", "写好了\u2028🎄", ["note.txt"])
    assert "".join(event["text"] for event in run.of_type("Delta") if event["kind"] == "text") == ended["answer"]


@pytest.mark.parametrize(
    ("step", "outcome", "code"),
    [
        (Error(400, "No."), "failed", 1),
        (Reply("No.", stop="refusal"), "failed", 1),
        (Error(401, "Who?"), "misconfigured", 2),
        (NOTE, "limit", 3),
    ],
)
def test_the_exit_status_follows_the_outcome(onefold, server, step, outcome, code):
    server.script = [step]
    run = onefold.run("-p", "Try", "--json", "--max-steps", "1")
    assert (run.code, run.events[-1]["type"], run.events[-1]["outcome"]) == (code, "TurnEnded", outcome)
    assert run.events[-1]["detail"]


@posix
def test_ctrl_c_exits_with_130(onefold, server):
    server.script = [Reply("Never finished", fault="stall")]
    process = onefold.start("-p", "Wait")
    server.wait_for_requests(1)
    process.send_signal(signal.SIGINT)
    run = finish(process)
    assert (run.code, run.stdout) == (130, "")
    assert "Interrupted" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "There is no task"),
        (["-p", "  "], "There is no task"),
        (["-p", "Hi", "--jsno"], "--jsno"),
        (["-p", "Hi", "--max-steps", "0"], "above 0"),
        (["-p", "Hi", "-C", "nowhere"], "nowhere is not a folder"),
        (["-p", "Hi", "--env-file", "missing.env"], "missing.env"),
        (["-p", "Hi", "--env-file", "."], "."),
        (["-p", "Hi", "--continue"], "no earlier conversation"),
    ],
)
def test_a_usage_error_exits_with_2_before_any_request(onefold, server, arguments, words):
    run = onefold.run(*arguments)
    assert (run.code, run.stdout, server.requests) == (2, "", [])
    assert words in run.stderr and "Traceback" not in run.stderr


def test_an_oversized_task_is_refused_whole(onefold, server):
    run = onefold.run(stdin="word " * 1_000_000)
    assert (run.code, server.requests) == (2, [])
    assert "Save it in a file" in run.stderr


def test_version_needs_no_settings(onefold, agent):
    onefold.wire = None
    run = onefold.run("--version")
    assert (run.code, run.stdout) == (0, f"onefold {agent.__version__}\n")
