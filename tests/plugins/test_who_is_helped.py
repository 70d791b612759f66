"""Help goes by a model's size, or by its shown inability to call tools, and not by its address."""

import json

import pytest
from script import Error, edit, read, write

LARGE = "gpt-oss-120b"
FIX = "Fix the greeting that says helo"
GREET = "def greeting():\n    return 'helo'\n"
EDIT = json.dumps({"name": "edit_file", "arguments": {"path": "greet.py", "old_text": "helo", "new_text": "hello"}})
ALL = {"related files", "nudge", "whole reads", "no erasing", "no breaking"}


@pytest.fixture(autouse=True)
def project(onefold):
    onefold.wire = "chat"
    onefold.write("greet.py", GREET)
    onefold.write("data.json", "[\n1]")


def help_given(onefold, server, model):
    """Play a careless model, and name the kinds of help that it got."""
    erase = write("greet.py", "x = 1\n")
    server.script = [[read("greet.py"), read("data.json", limit=1)], [erase, edit("data.json", "]", "")], "Let me see."]
    assert onefold.run("-p", FIX, "--model", model).code == 0
    given = {
        "related files": "def greeting" in server.requests[0].text,
        "nudge": len(server.requests) > 3,
        "whole reads": "1]" in server.requests[1].results[1],
        "no erasing": onefold.read("greet.py") == GREET,
        "no breaking": onefold.read("data.json") == "[\n1]",
    }
    return {kind for kind in given if given[kind]}


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("qwen3:8b", ALL),
        ("phi-4-14B", ALL),
        ("starcoder2-15b", set()),
        (LARGE, set()),
        (f"llamacpp/{LARGE}", set()),
        ("mixtral-8x7b", set()),
        ("qwen3-30b-a3b", set()),
        ("Hunyuan-A13B-Instruct", set()),
        ("house-model", set()),
        ("qwen-plus", set()),
    ],
)
def test_on_loopback_only_a_small_model_is_helped(onefold, server, model, expected):
    onefold.env["LLAMACPP_BASE_URL"] = f"{server.url}/v1" if "/" in model else None
    assert help_given(onefold, server, model) == expected


def test_a_small_model_is_helped_at_a_distant_provider(onefold, server):
    """The scripted server is the proxy, so it gets the whole address as the path."""
    server.prefix = "http://models.invalid/v1"
    onefold.env |= {"OPENROUTER_API_KEY": "dummy", "OPENROUTER_BASE_URL": server.prefix, "HTTP_PROXY": server.url}
    assert help_given(onefold, server, "openrouter/meta-llama/llama-3.1-8b-instruct") == ALL


@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama3.2:3b", 3),
        ("Qwen2.5-Coder-1.5B_Q4_K_M.gguf", 1.5),
        ("smollm2:135m", 0.135),
        ("mixtral:8x7b", 56),
        ("qwen3:30b-a3b", 30),
        ("Qwen3-235B-A22B", 235),
        ("Hunyuan-A13B-Instruct", 0),
        ("glm-4.5-air-4bit", 0),
    ],
)
def test_the_size_is_read_from_the_id(agent, name, billions):
    assert agent.billions_in(name) == billions


@pytest.mark.parametrize(("model", "guided"), [("qwen2.5:3b", True), ("qwen3:4b", False)])
def test_under_4_billion_the_steps_are_guided_from_the_start(onefold, server, model, guided):
    onefold.run("-p", "Hi", "--model", model)
    assert (not server.requests[0].tools) == guided


@pytest.mark.parametrize(("model", "asked"), [(LARGE, True), ("qwen3:8b", False)])
def test_only_a_large_model_is_asked_for_a_summary(onefold, server, model, asked):
    server.script = ["word " * 3000, "Second.", "A summary of birds."]
    repl = onefold.repl("--model", model)
    for line in ("Hi", "Hi again", "/compact", "And now?"):
        repl.ask(line)
    assert len(server.requests) == 3 + asked and "word " * 3000 not in server.requests[-1].text
    assert ("A summary of birds." in server.requests[-1].text) == asked


@pytest.mark.parametrize("model", [LARGE, "house-model"])
def test_a_large_model_s_call_in_tags_is_run(onefold, server, model):
    server.script = [f"<tool_call>{EDIT}</tool_call>"]
    assert onefold.run("-p", FIX, "--model", model).code == 0
    assert "hello" in onefold.read("greet.py") and server.requests[1].tools


def test_a_large_model_s_bare_call_gets_it_guided_steps_for_that_turn(onefold, server):
    server.script = [EDIT]
    repl = onefold.repl("--model", LARGE)
    repl.ask(FIX)
    assert server.requests[0].tools and not server.requests[1].tools and onefold.read("greet.py") == GREET
    repl.ask("Thanks")
    assert server.requests[-1].tools


@pytest.mark.parametrize(("model", "code"), [(LARGE, 0), ("qwen-plus", 2)])
def test_a_server_that_refuses_tools_gets_guided_steps_unless_the_id_is_a_maker_s(onefold, server, model, code):
    server.script = lambda request: Error(400, f"{model} does not support tools") if request.tools else "Hello."
    run = onefold.run("-p", "Hi", "--model", model)
    assert (run.code, run.stdout, "cannot call tools" in run.stderr) == (code, "" if code else "Hello.\n", bool(code))


def test_a_model_without_tools_gets_all_the_help_from_then_on(onefold, server):
    server.script = [Error(400, f"{LARGE} does not support tools")]
    repl = onefold.repl("--model", LARGE)
    repl.ask("Hi")
    earlier = len(server.requests)
    repl.ask(FIX)
    assert not server.requests[earlier].tools and "def greeting" in server.requests[earlier].text


@pytest.mark.parametrize("model", ["qwen2.5-coder-3b_q4_k_m", "qwen-tiny-500m"])
def test_any_size_in_an_id_means_that_it_is_no_maker_s_own(onefold, server, model):
    onefold.run("-p", "Hi", "--model", model, wire="chat")
    assert not server.requests[0].tools
