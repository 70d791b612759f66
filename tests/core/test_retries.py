"""Faults of the provider, and every way in which a reply can stop."""

import email.utils
import itertools
import random
import re
import threading
import time

import pytest
from harness import MODELS
from isolation import WINDOWS
from loopback import wait_until
from script import Error, Reply, bash, call
from strictness import refusal
from terminal import CTRL_C

TALLY = '''
from agent import tool

@tool
def tally(step: int) -> str:
    """Note a step."""
    with open("tally.txt", "a") as file:
        print(step, file=file)
    return f"Noted {step}"
'''

posix = pytest.mark.skipif(WINDOWS, reason="runs POSIX commands in a sandbox")


@pytest.fixture(autouse=True)
def short_waits(onefold):
    onefold.env["ONEFOLD_BACKOFF_SECONDS"] = 0.001


def count(name):
    return bash(f"echo {name} >> ran.txt")


@posix
def test_passing_faults_are_retried_and_no_partial_call_runs(onefold, server, wire):
    errors = [Error(status, "No provisioned capacity") for status in (408, 429, 500, 502, 503, 529)]
    broken = [Reply(calls=[count("whole"), count("half")], fault=fault) for fault in ("reset", "eof", "error")]
    onefold.results(*errors, count("one"), *broken, count("two"))
    assert onefold.read("ran.txt").split() == ["one", "two"]
    assert len({request.raw for request in server.requests}) == 3  # each retry is the same request


def test_silence_and_mere_keep_alives_count_as_a_stall(onefold, server, wire):
    server.script = [Reply("Half", fault="stall"), Reply("Half", fault="keepalive"), "Whole."]
    server.fallback = "Whole."
    run = onefold.run("-p", "Hi", env={"ONEFOLD_IDLE_SECONDS": 1})
    assert run.stdout == "Whole.\n" and run.stderr.count("stalled for 1 s") >= 2


@posix
def test_a_fault_that_lasts_fails_after_growing_waits_and_the_conversation_goes_on(onefold, server, wire):
    server.script = [count("one"), *[Reply(calls=[count("half")], fault="eof")] * 7]
    run = onefold.run("-p", "First task", "--json")
    waits = [event["seconds"] for event in run.of_type("Retrying")]
    assert run.code == 1 and len(waits) == 6 and waits == sorted(waits)
    assert onefold.run("-p", "Again", "--continue").code == 0
    assert server.requests[-1].extends(server.requests[1]) and onefold.read("ran.txt").split() == ["one"]


def test_retry_after_is_honoured_unless_it_is_too_long(onefold, server):
    later = email.utils.formatdate(time.time() + 3600, usegmt=True)
    server.script = [Error(429, headers={"Retry-After": "1"}), Error(429, headers={"Retry-After": later})]
    run = onefold.run("-p", "Hi")
    first, second = server.requests
    assert second.received - first.received >= 1
    assert run.code == 1 and re.search(r"asks to wait 3\d{3} s", run.stderr)


@pytest.mark.parametrize(
    ("error", "code", "advice"),
    [
        (Error(401, "Invalid key"), 2, "ANTHROPIC_API_KEY"),
        (Error(429, "You have reached your spend limit"), 1, "no credit left"),
        (Error(400, "Something new"), 1, "Something new"),
    ],
)
def test_a_fault_that_will_not_pass_is_not_retried(onefold, server, error, code, advice):
    server.fallback = error
    run = onefold.run("-p", "Hi")
    assert (run.code, len(server.requests)) == (code, 1) and advice in run.stderr


def test_the_wait_counts_down_ctrl_c_ends_it_and_retry_carries_on(onefold, server):
    server.script = [Error(429, "Slow down", {"Retry-After": "100"}), Reply("Stuck here", fault="stall"), "At last."]
    repl = onefold.repl()
    repl.submit("The task")
    first = int(repl.wait_for(r"(\d+) s left")[1])
    repl.wait_until(lambda: any(int(left) < first for left in re.findall(r"(\d+) s left", repl.recent)))
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    repl.submit("/retry")
    repl.wait_for("Stuck")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    assert "At last." in repl.ask("/retry")
    assert server.requests[-1].text.count("The task") == 1


def test_ctrl_c_hangs_up_so_that_the_model_stops_writing(onefold, server, wire):
    server.script = [Reply("word " * 20_000, piece=5, pace=0.02)]
    repl = onefold.repl()
    repl.submit("Talk")
    repl.wait_for("word")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    assert wait_until(lambda: server.requests[0].socket.fileno() < 0)


def test_text_cut_by_the_output_limit_carries_on_but_not_for_ever(onefold, server, wire):
    server.script = [Reply("One, t", stop="length"), Reply("wo, th", stop="length"), "ree."]
    assert onefold.run("-p", "Count").stdout == "One, two, three.\n"
    server.fallback = Reply("More", stop="length")
    assert onefold.run("-p", "Count").code == 3 and len(server.requests) == 3 + 5


def test_a_refusal_runs_none_of_its_calls_and_leaves_a_valid_history(onefold, server, wire):
    server.script = [Reply("No", [count("refused")], stop="refusal")]
    run = onefold.run("-p", "Hi")
    assert run.code == 1 and "declined" in run.stderr
    assert onefold.run("-p", "Something else", "--continue").code == 0
    assert not (onefold.work / "ran.txt").exists()


def test_the_rarer_stop_reasons_of_messages(onefold, server):
    invalid = Reply(calls=[count("invalid")], stop="schema_enforcement_failed")
    server.script = [Reply("Wait.", stop="pause_turn"), invalid, Reply("The end.", stop="stop_sequence")]
    assert onefold.run("-p", "Hi").stdout == "The end.\n"
    assert server.requests[1].parts[-1].text == "Wait." and "schema" in server.requests[2].results[0]
    assert not (onefold.work / "ran.txt").exists()


@pytest.mark.parametrize("words", ["", "Now."])
def test_a_paused_reply_keeps_its_thinking_when_a_call_follows(onefold, server, words):
    server.script = [Reply("Wait.", thinking="Deep thought.", stop="pause_turn"), Reply(words, [count("next")])]
    assert onefold.run("-p", "Hi").code == 0
    blocks = server.requests[2].body["messages"][1]["content"]
    assert [block["type"] for block in blocks] == ["thinking", "text", *["text"][: len(words)], "tool_use"]


@posix
def test_the_rarer_stop_reasons_of_chat_completions(onefold, server):
    reasons = ["network_error", "error", "insufficient_system_resource", "stop", "function_call", "sensitive"]
    onefold.results(*(Reply(calls=[count(reason)], stop=reason) for reason in reasons), wire="chat", code=1)
    assert onefold.read("ran.txt").split() == ["stop", "function_call"]


@pytest.mark.timeout(900)
def test_a_thousand_steps_with_a_fault_in_every_fifth_request_run_each_call_once(onefold, server):
    """A third of the steps go over each wire, in one conversation."""
    onefold.write(onefold.config / "tools/tally.py", TALLY)
    chance, requests, steps = random.Random(1), itertools.count(1), itertools.count(1)
    server.strict = False  # checking each of these long requests is slow; the last on each wire is checked
    for wire, last in (("messages", 333), ("chat", 666), ("responses", 1000)):
        done = threading.Event()

        def script(request, last=last, done=done):
            if next(requests) % 5 == 0:
                partial = [Reply(calls=[call("tally", step=-1)], fault=fault) for fault in ("reset", "eof", "error")]
                return chance.choice([Error(429), Error(500), Error(529), *partial])
            if done.is_set():
                return "Done."
            if (step := next(steps)) == last:
                done.set()
            return call("tally", step=step)

        server.script, resume = script, ["--continue"] * (last > 333)
        run = onefold.run("-p", "Count", "--max-steps", 400, "--model", MODELS[wire], *resume, wire=wire, timeout=250)
        assert run.code == 0 and refusal(wire, server.requests[-1].body) is None
    assert onefold.read("tally.txt").split() == [str(step) for step in range(1, 1001)]
    assert len(server.requests[-1].results) == 1000 and len(server.requests) >= 1250
