"""--fallback: another model finishes the turn."""

import threading

import pytest
from editor import Editor
from harness import KEY
from script import Error, Reply, Usage, bash

FAULTS = {
    "overloaded": Error(529, "Overloaded"),
    "down": Error(503, "Service unavailable"),
    "credit": Error(400, "Your credit balance is too low"),
    "long wait": Error(429, "Slow down", {"Retry-After": "600"}),
    "cut": Reply("Half of this arrives", fault="reset"),
}


@pytest.fixture
def spare(onefold, serve):
    other = serve()
    onefold.env |= {"SPARE_API_KEY": KEY, "SPARE_BASE_URL": f"{other.url}/v1", "ONEFOLD_BACKOFF_SECONDS": "0.01"}
    return other


@pytest.mark.parametrize("fault", FAULTS)
def test_the_next_model_carries_on_and_no_tool_runs_twice(onefold, server, spare, fault):
    server.script = [Reply("", [bash("echo once >> log; echo ran")], thinking="Hmm."), *[FAULTS[fault]] * 9]
    spare.script = [bash("echo more"), "Finished."]
    run = onefold.run("-p", "Go", "--fallback", "spare/gpt-4o-mini", "--no-sandbox")
    assert (run.code, run.stdout, onefold.read("log").split()) == (0, "Finished.\n", ["once"])
    assert spare.requests[0].results == ["ran"]
    assert len(server.requests) == (2 if fault in ("credit", "long wait") else 4)
    assert "spare/gpt-4o-mini takes over from anthropic/claude-sonnet-4-6" in run.stderr


def test_the_log_the_cost_and_the_trace_show_the_change(onefold, server, spare, sink):
    usage = Usage(1000, 0)
    server.script = [Reply(calls=[bash("true")], usage=usage), FAULTS["credit"]]
    spare.script = [Reply("Finished.", usage=usage)]
    env = {"MODEL_FALLBACK": "spare/b", "MODEL_PRICES": "claude-sonnet-4-6=1/1, b=10/10"}
    run = onefold.run("-p", "Go", "--json", env=env)
    [changed] = run.of_type("ModelChanged")
    assert (changed["model"], changed["instead_of"]) == ("spare/b", "anthropic/claude-sonnet-4-6")
    assert "$0.0110" in run.of_type("TurnEnded")[0]["summary"]
    generations = [(span.model, span.level) for span in sink.of_type("generation")]
    assert generations == [("claude-sonnet-4-6", None), ("claude-sonnet-4-6", "ERROR"), ("b", None)]
    [started] = run.of_type("Started")
    assert "takes over" in onefold.run("--replay", started["id"]).stdout


def test_the_next_turn_starts_with_the_persons_own_model(onefold, server, spare):
    server.script = [FAULTS["credit"], "Back again."]
    repl = onefold.repl("--fallback", "spare/b")
    assert "takes over" in repl.ask("One")
    assert "Back again." in repl.ask("Two")
    server.script = [FAULTS["credit"], "Resumed."]
    repl.ask("Three")
    assert repl.exit() == 0
    assert onefold.run("-p", "Four", "--continue", env={"MODEL_ID": None}).stdout == "Resumed.\n"


def test_each_is_tried_in_order_and_the_last_failure_is_reported(onefold, server, spare):
    server.close()
    spare.script = [Error(402, "No money")] * 2
    run = onefold.run("-p", "Go", "--fallback", "spare/b， spare/c,claude-sonnet-4-6")
    assert (run.code, [request.model for request in spare.requests]) == (1, ["b", "c"])
    assert "spare reports no credit left" in run.stderr


@pytest.mark.parametrize(("fault", "code"), [(Error(401, "Invalid API key"), 2), (Reply("No", stop="refusal"), 1)])
def test_other_faults_are_not_handed_over(onefold, server, spare, fault, code):
    server.script = [fault]
    assert (onefold.run("-p", "Go", "--fallback", "spare/b").code, spare.requests) == (code, [])


def test_a_fallback_without_a_key_is_named_at_the_start(onefold, server):
    run = onefold.run("-p", "Go", "--fallback", "deepseek-flash", wire=None, env={"ANTHROPIC_BASE_URL": None})
    assert (run.code, server.requests) == (2, [])
    assert "The fallback deepseek-flash cannot be used" in run.stderr and "DEEPSEEK_API_KEY" in run.stderr


def test_a_cost_limit_is_not_lost_to_a_model_without_a_price(onefold, server, spare):
    server.script = [FAULTS["credit"]]
    run = onefold.run("-p", "Go", "--fallback", "spare/b", "--max-cost", "1")
    assert (run.code, spare.requests) == (2, []) and "needs a price for b" in run.stderr


def test_a_model_chosen_in_the_editor_during_a_turn_stays_chosen(onefold, server):
    gate = threading.Event()
    server.script = [Reply("Hello there", gate=gate), "Two"]
    session = Editor(onefold, "--model", "claude-opus-4-6").new_session()
    session.set("model", "claude-sonnet-4-6")
    prompting = session.begin("Go")
    server.wait_for_requests(1)
    session.set("model", "claude-opus-4-6")
    gate.set()
    prompting.result(20)
    session.prompt("Next")
    assert server.requests[-1].model == "claude-opus-4-6"
