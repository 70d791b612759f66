"""Choosing a model and its effort, and watching it think, in a real terminal."""

import re
import threading

import pytest
from harness import KEY
from isolation import in_namespace
from loopback import Http
from script import Error, Reply
from terminal import DOWN, ENTER

SERVED = ["claude-haiku-4-5", "claude-sonnet-4-6", "house-model", "text-embedding-3-small"]

isolated = pytest.mark.skipif(not in_namespace(), reason="would meet a real Ollama or llama.cpp on this machine")


def open_picker(repl):
    repl.submit("/model")
    repl.wait_for("Number, filter or id")
    return rows(repl)


def rows(repl):
    return dict(re.findall(r"(?m)^ +(\d+)  (\S+)", repl.recent))


def choose(repl, keys, model):
    repl.send(keys)
    repl.wait_for(f"Enter: {model}$")
    repl.send(ENTER)
    repl.wait_for_prompt()
    assert repl.cursor_line == f"{model.rpartition('/')[2]} ❯ "


@isolated
def test_it_lists_what_is_served_with_prices_and_filters_without_renumbering(onefold, server, serve):
    server.models = SERVED
    other = serve(models=["kimi-k3"])
    repl = onefold.repl(env={"RELAY_BASE_URL": other.url, "RELAY_API_KEY": KEY})
    assert open_picker(repl) == {"1": SERVED[0], "2": SERVED[1], "3": SERVED[2], "4": "relay/kimi-k3"}
    assert re.search(r"claude-sonnet-4-6 +\$3 / \$15 +1\.0M context", repl.recent)
    assert re.search(r"(?m)house-model$", repl.recent)
    repl.send("kimi")
    repl.wait_until(lambda: rows(repl) == {"4": "relay/kimi-k3"})
    choose(repl, "", "relay/kimi-k3")
    repl.ask("Hi")
    assert other.requests[0].model == "kimi-k3" and not server.requests

    server.models = ["a-new-one", *SERVED]
    open_picker(repl)
    choose(repl, "3", "house-model")
    open_picker(repl)
    choose(repl, DOWN, "relay/kimi-k3")


@isolated
def test_without_a_list_it_offers_known_ids_takes_any_other_and_remembers(onefold, server):
    server.listing, onefold.env["MODEL_ID"] = False, None
    repl = onefold.repl(wait=False)
    repl.wait_for("Number, filter or id")
    assert "claude-sonnet-4-6" in rows(repl).values()
    choose(repl, "my-own-7b", "my-own-7b")
    assert repl.exit() == 0
    assert onefold.run("-p", "Hi").code == 0 and server.requests[0].model == "my-own-7b"


def test_thinking_shows_while_it_streams_and_effort_changes_between_turns(onefold, server, wire):
    gate = threading.Event()
    server.script = [Reply("The answer.", thinking="First I ponder.\n", gate=gate)]
    repl = onefold.repl(env={"MODEL_ID": "glm-5.4"} if wire == "chat" else {})
    repl.submit("Think")
    repl.wait_for("First I ponder")
    assert "The answer." not in repl.recent
    gate.set()
    repl.wait_for_prompt()
    assert "low, medium, high" in repl.ask("/effort extreme")
    for level in ("low", "default"):
        repl.ask(f"/effort {level}")
        repl.ask("Again")
    assert [b'effort":"low"' in request.raw for request in server.requests] == [False, True, False]


def test_a_refused_effort_is_left_out_until_another_is_set(onefold, server):
    server.script = [Error(400, "Invalid reasoning_effort: max")]
    repl = onefold.repl("--model", "glm-5.4", "--effort", "max", wire="chat")
    for line in ("One", "/effort low", "Two"):
        repl.ask(line)
    assert [request.body.get("reasoning_effort") for request in server.requests] == ["max", None, "low"]


@pytest.mark.parametrize("task", ["fix the failing test", "修复测试"])
def test_a_task_typed_into_the_picker_is_no_model_and_is_kept(onefold, server, task):
    server.models = SERVED
    repl = onefold.repl()
    open_picker(repl)
    repl.submit(task)
    repl.wait_until(lambda: re.search(f"(?s)is no model's id.*❯ {task}", repl.text))
    repl.submit("")
    server.wait_for_requests(1)
    assert (server.requests[0].model, server.requests[0].texts("user")[-1]) == ("claude-sonnet-4-6", task)


def test_what_is_typed_while_the_models_are_listed_is_the_next_draft(onefold, server):
    gate = threading.Event()
    server.routes["/v1/models"] = lambda request: gate.wait(30) and Http(200, {"data": [{"id": "house-model"}]})
    repl = onefold.repl()
    repl.submit("/model")
    repl.wait_for("Listing models")
    repl.send("fix the tests")
    repl.wait_for("❯ fix the tests")
    gate.set()
    repl.wait_for("Number, filter or id")
    repl.send(ENTER)
    repl.wait_for("sonnet-4-6 ❯ fix the tests")
