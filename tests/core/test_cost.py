"""Prompt caching, and what a conversation is shown to cost."""

import itertools
import re

import pytest
from harness import KEY, MODELS
from script import Reply, Usage, bash, call
from terminal import CTRL_C

USAGE = Usage(input=1000, output=2000, cache_read=9000)


def marked(request):
    return [index for index, part in enumerate(request.parts) if "cache_control" in part.raw]


def test_nine_tenths_of_a_fifty_step_task_repeat_the_request_before(onefold, server, wire):
    for number in range(50):
        onefold.write(f"{number}.py", f"value = {number}\n" * 60)
    onefold.results(*(call("read_file", path=f"{number}.py") for number in range(50)))
    pairs = list(itertools.pairwise(server.requests))
    assert all(later.extends(earlier) for earlier, later in pairs)
    share = sum(earlier.tokens for earlier, _ in pairs) / sum(request.tokens for request in server.requests)
    print(f"cacheable: {share:.1%}")
    assert share >= 0.9
    for earlier, later in pairs if wire == "messages" else ():
        assert marked(later) == [0, len(earlier.parts) - 1, len(later.parts) - 1]


def test_claude_through_openrouter_is_marked_for_caching(onefold, server):
    onefold.wire, onefold.env = None, {"OPENROUTER_API_KEY": KEY, "OPENROUTER_BASE_URL": f"{server.url}/v1"}
    onefold.results(bash("true"), args=["--model", "anthropic/claude-sonnet-4.6"])
    messages = server.requests[1].body["messages"]
    assert "cache_control" in messages[0]["content"][0] and "cache_control" in messages[-1]["content"][0]


def test_a_turn_shows_tokens_cache_share_context_and_cost_which_also_reaches_langfuse(onefold, server, sink, wire):
    server.script = [Reply("Hi", usage=USAGE)]
    env = {"MODEL_PRICES": f"{MODELS[wire]}=2/10/0.5", "MODEL_WINDOWS": f"{MODELS[wire]}=100000"}
    run = onefold.run("-p", "Hi", env=env)
    assert "10.0k tokens in (90% cached), 2.0k out · context 10.0k (10%) · $0.0265" in run.stderr
    assert sink.of_type("generation")[0].cost["total"] == pytest.approx(0.0265)


def test_cost_totals_by_model_and_says_which_prices_are_unknown(onefold, server):
    server.fallback = Reply("Hi", usage=USAGE)
    repl = onefold.repl()
    repl.ask("One")
    repl.ask("Two")
    repl.ask("/model house-model")
    assert "cost unknown" in repl.ask("Three")
    known, unknown, total = filter(None, repl.ask("/cost").split("\n"))
    assert known == "anthropic/claude-sonnet-4-6: 2 requests, 20.0k tokens in (90% cached), 4.0k out, $0.0714"
    assert unknown.startswith("anthropic/house-model: 1 request") and unknown.endswith("cost unknown")
    assert total == "Total: $0.0714 + unknown. MODEL_PRICES sets a price."


def test_max_cost_stops_a_turn_between_steps(onefold, server):
    server.script = [Reply(calls=[bash(f"echo {number}")], usage=USAGE) for number in range(9)]
    run = onefold.run("-p", "Spend", "--max-cost", "0.1")
    assert run.code == 3 and "cost limit: $0.1071 of $0.1" in run.stderr and len(server.requests) == 3


def test_max_cost_is_refused_without_a_price_and_holds_without_reported_usage(onefold, server):
    server.script = [Reply(calls=[bash(f"echo {number}")], usage=None) for number in range(9)]
    arguments = ("-p", "Spend", "--max-cost", "0.1", "--model", "house-model")
    run = onefold.run(*arguments)
    assert run.code == 2 and "MODEL_PRICES" in run.stderr and not server.requests
    assert onefold.run(*arguments, env={"MODEL_PRICES": "house-model=100/100"}).code == 3


def test_an_interrupted_reply_counts_in_the_cost(onefold, server, wire):
    half = "word " * 700 + "last "  # which is as much as comes before a stall
    server.script = [Reply("Hi", usage=USAGE), Reply(half * 2, usage=USAGE, fault="stall")]
    repl = onefold.repl(env={"MODEL_PRICES": f"{MODELS[wire]}=2/10/0.5"})
    assert "$0.0265" in repl.ask("Hi")
    repl.submit("Go on")
    repl.wait_for("last")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    total = float(re.search(r"Total: \$([\d.]+\d)", repl.ask("/cost"))[1])
    usage = {"messages": 1000 * 2 + 9000 * 0.5}.get(wire, 10_000 * 0.5)  # the others report theirs only at the end
    assert total == pytest.approx(0.0265 + (usage + 1000 * 10) / 1e6, abs=0.0002)
