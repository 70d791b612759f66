"""Reaching a gateway: its model ids, the forms of its base URL, and what is said when it cannot be used."""

import pytest
from harness import KEY, MODELS
from script import HTML_PAGE, call, raw_stream

GATEWAY_IDS = (
    "claude-sonnet-4-6 gemini-2.5-flash gpt-3.5-turbo gpt-4o-mini deepseek-chat deepseek-r1 glm-4.5 qwen-plus "
    "kimi-k2.5 MiniMax-M2.1"
).split()
PREFIXES = {"messages": "ANTHROPIC", "chat": "OPENAI", "responses": "GW"}
HELLO = b'data: {"choices": [{"delta": {"content": "Hello"}, "finish_reason": "stop"}]}\n\n'
both_wires = pytest.mark.parametrize("wire", ["messages", "chat"])


@both_wires
def test_one_conversation_passes_through_every_gateway_model(onefold, server, wire):
    server.models = GATEWAY_IDS
    repl = onefold.repl()
    for name in GATEWAY_IDS:
        server.script = [call("write_file", path=f"{name}.txt", content=name), f"{name} is done."]
        repl.ask(f"/model {name}")
        assert f"{name} is done." in repl.ask("Write your file")
        assert repl.cursor_line.startswith(name) and onefold.read(f"{name}.txt") == name
    assert [(r.model, r.wire, r.status) for r in server.requests[1::2]] == [(name, wire, 200) for name in GATEWAY_IDS]
    assert len(server.requests[-1].results) == len(GATEWAY_IDS)


def test_the_picker_opens_without_a_model_and_takes_a_number_enter_or_an_id(onefold, server):
    server.listing = False
    repl = onefold.repl(env={"MODEL_ID": None}, wait=False)
    repl.wait_for("Number, filter or id")
    assert all(f"{number}  {name}" in repl.text for number, name in enumerate(GATEWAY_IDS, 1))
    repl.choose("5")
    repl.ask("One")
    for answer in ("", "my-own-model"):
        repl.submit("/model")
        repl.choose(answer)
        repl.ask("Again")
    assert [request.model for request in server.requests] == ["deepseek-chat", "deepseek-chat", "my-own-model"]


@both_wires
@pytest.mark.parametrize(
    ("given", "served"), [("/", "/v1"), ("", ""), ("/v1/", "/v1"), ("/v1", ""), ("/api", "/api/v1"), ("/api/", "/api")]
)
def test_a_base_url_works_with_or_without_v1_and_the_right_form_is_kept(onefold, server, wire, given, served):
    server.prefix = served
    onefold.results(call("read_file", path="."), env={f"{PREFIXES[wire]}_BASE_URL": server.url + given})
    assert server.statuses in ([200, 200], [404, 200, 200])


def test_a_home_page_at_one_form_of_the_url_leads_to_the_other(onefold, site):
    gateway = site({"/v1/chat/completions": HTML_PAGE, "/chat/completions": raw_stream(HELLO)})
    run = onefold.run("-p", "Hi", wire="chat", env={"OPENAI_BASE_URL": gateway.url})
    assert (run.code, run.stdout) == (0, "Hello\n")


def wrong_key(server):
    server.key = "another"
    return "rejected the API key", "{prefix}_API_KEY"


def unknown_model(server):
    server.models = ["another"]
    return "does not serve the model {model}", "/model"


def html_reply(server):
    server.script = lambda request: HTML_PAGE
    return "HTML page", "{prefix}_BASE_URL"


def wrong_path(server):
    server.prefix = "/elsewhere"
    return "404", "{prefix}_BASE_URL"


def refused_connection(server):
    server.close()
    return f"Cannot reach {server.url}", "{prefix}_BASE_URL"


FAULTS = [wrong_key, unknown_model, html_reply, wrong_path, refused_connection]


@both_wires
def test_each_fault_gives_one_sentence_with_cause_and_fix_and_the_repl_stays_open(onefold, server, wire):
    repl = onefold.repl(columns=400, env={"ONEFOLD_BACKOFF_SECONDS": "0.01"})
    for fault in FAULTS:
        assert "Done." in repl.ask("Works")
        cause, fix = (text.format(prefix=PREFIXES[wire], model=MODELS[wire]) for text in fault(server))
        [line] = [line for line in repl.ask("Fails").split("\n") if line and not line.startswith("Retrying")]
        assert cause in line and fix in line and line.endswith(".") and ". " not in line
        server.key, server.models, server.prefix, server.script = None, None, "/v1", []
    assert KEY not in repl.text
    assert repl.exit() == 0


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_a_script_with_its_status_after_two_tries_at_most(onefold, server, fault):
    fault(server)
    run = onefold.run("-p", "Hi", env={"ONEFOLD_BACKOFF_SECONDS": "0.01"})
    assert (run.code, run.stdout) == (1 if fault is refused_connection else 2, "")
    assert len(server.requests) <= 2


def test_a_model_whose_key_is_missing_leaves_the_repl_open(onefold, server):
    onefold.wire = None
    env = {"DEEPSEEK_API_KEY": KEY, "DEEPSEEK_BASE_URL": server.url, "MODEL_ID": "claude-sonnet-4-6"}
    repl = onefold.repl(env=env, columns=200, wait=False)
    repl.wait_for("Number, filter or id")
    assert "No API key is set: put ANTHROPIC_API_KEY in" in repl.text
    repl.choose("1")
    assert "put GEMINI_API_KEY in" in repl.ask("/model gemini-2.5-flash")
    assert "Done." in repl.ask("Hi")
    assert server.requests[0].model.startswith("deepseek")
