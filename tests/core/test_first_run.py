"""The first minute with nothing configured, and --doctor."""

import re

import pytest
from harness import KEY
from isolation import in_namespace
from keys import type_until
from script import Error, call
from terminal import CTRL_C, ENTER

TASK = [call("write_file", path="hello.txt", content="hello"), "Written."]
PORTS = {"ollama": 11434, "llamacpp": 8080}
pytestmark = pytest.mark.skipif(not in_namespace(), reason="would meet a real Ollama or llama.cpp on this machine")


def menu(onefold, **launch):
    onefold.wire = None
    repl = onefold.repl(wait=False, **launch)
    repl.wait_for("Number, filter or id")
    return repl


def reply_to(repl, question, text):
    repl.wait_until(lambda: repl.cursor_line.endswith(question) and repl.row > repl.submitted, repr(question))
    repl.submitted = repl.mark = repl.row if question != "> " else repl.submitted + 1
    repl.send(text + ENTER)


@pytest.mark.parametrize("name", PORTS)
def test_a_running_local_server_is_offered_first_and_remembered(onefold, serve, name):
    local = serve(TASK, port=PORTS[name], models=["nomic-embed-text", "qwen3.5:4b"])
    repl = menu(onefold, env={"MODEL_ID": "claude-sonnet-4-6"})
    assert re.search(rf"1  {name}/qwen3.5:4b +running on this machine", repl.text)
    assert "nomic" not in repl.text
    repl.send(ENTER)
    repl.wait_for_prompt()
    assert "Written." in repl.ask("Write hello.txt")
    assert onefold.read("hello.txt") == "hello"
    assert local.requests[0].model == "qwen3.5:4b"
    assert onefold.repl().cursor_line == "qwen3.5:4b ❯ "


def test_one_task_with_nothing_configured_uses_a_running_ollama(onefold, serve):
    onefold.wire = None
    run = onefold.run("-p", "Write hello.txt")
    assert run.code == 2
    assert str(onefold.config / ".env") in run.stderr and "--local" in run.stderr
    serve(TASK, port=PORTS["ollama"], models=["qwen3.5:4b"])
    assert onefold.run("-p", "Write hello.txt").stdout == "Written.\n"


def test_a_key_is_hidden_checked_and_saved_privately(onefold, server):
    server.key, server.models, server.script = KEY, ["a-first-model", "gpt-4o-mini"], TASK
    file = onefold.write(onefold.config / ".env", "# My settings")
    repl = menu(onefold)
    for key, outcome in [("sk-wrong-0123456789", "Invalid API key"), ("sk-has a-space", "space"), (KEY, "key works")]:
        assert file.read_text() == "# My settings"
        reply_to(repl, "> ", "gateway")
        reply_to(repl, "Base URL: ", server.url)
        reply_to(repl, "(hidden): ", key)
        repl.wait_for(outcome)
        assert key.encode() not in repl.raw
    repl.wait_for("Enter: gpt-4o-mini")
    repl.send(ENTER)
    type_until(repl, "", "gpt-4o-mini ❯ ")
    assert "Written." in repl.ask("Write hello.txt")
    assert file.stat().st_mode & 0o777 == 0o600
    assert file.read_text().startswith("# My settings\n")
    assert [path for path in onefold.home.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == [file]
    assert "Done." in onefold.repl().ask("No questions this time")


def test_a_gateway_is_saved_with_the_wire_that_it_serves(onefold, server, wire):
    rejection = server.rejection
    server.rejection = lambda request: rejection(request) if request.wire == wire else Error(404, "Not found")
    server.models, server.script = ["gpt-4o-mini"], TASK
    repl = menu(onefold)
    reply_to(repl, "> ", "gateway")
    reply_to(repl, "Base URL: ", server.url)
    reply_to(repl, "(hidden): ", KEY)
    repl.wait_for("Enter: gpt-4o-mini")
    assert 200 not in server.statuses
    assert onefold.run("-p", "Write hello.txt", "--model", "gpt-4o-mini").stdout == "Written.\n"


def test_a_gateway_that_words_its_refusals_oddly_stays_on_chat_completions(onefold, server):
    refusals = {"chat": Error(404, "No endpoints found.")}
    server.rejection = lambda request: refusals.get(request.wire, Error(403, "Forbidden"))
    repl = menu(onefold)
    reply_to(repl, "> ", "gateway")
    reply_to(repl, "Base URL: ", server.url)
    reply_to(repl, "(hidden): ", KEY)
    repl.wait_for("Saved in")
    assert 'GATEWAY_WIRE="chat"' in (onefold.config / ".env").read_text()


def test_a_maker_that_cannot_be_reached_saves_nothing_and_ctrl_c_leaves(onefold):
    repl = menu(onefold)
    reply_to(repl, "> ", "deepseek")
    reply_to(repl, "DEEPSEEK_API_KEY (hidden): ", KEY)
    repl.wait_for("(?s)api.deepseek.com.*Number, filter or id")
    repl.send(CTRL_C)
    assert repl.wait() == 130
    assert not (onefold.config / ".env").exists()


def test_an_embedded_model_that_cannot_be_had_returns_to_the_menu(onefold, site):
    repl = menu(onefold, env={"HF_ENDPOINT": site().url})
    reply_to(repl, "> ", "embedded")
    repl.wait_for("(?s)(Cannot download|needs an extra).*Number, filter or id")
    repl.send(ENTER)
    repl.wait_for("No API key is set")
    repl.wait_for_prompt()
    assert repl.exit() == 0


def test_doctor_checks_in_order_and_names_each_source_but_no_key(onefold, server, sink):
    server.key, server.models = KEY, ["claude-sonnet-4-6"]
    file = onefold.write(onefold.config / ".env", "MODEL_EFFORT=low")
    run = onefold.run("--doctor")
    titles = re.findall(r"^(?:ok|FAIL) +(.+?):", run.stdout, re.MULTILINE)
    assert titles[-5:] == ["Model", "Provider anthropic", "Sandbox", "Tools", "Langfuse"]
    assert f"MODEL_EFFORT: low, from {file}" in run.stdout
    assert f"ANTHROPIC_API_KEY: (set, {len(KEY)} characters), from the environment" in run.stdout
    assert not any(secret in run.stdout + run.stderr for secret in (KEY, sink.env["LANGFUSE_SECRET_KEY"]))
    failures = re.findall(r"^FAIL +(\w+)", run.stdout, re.MULTILINE)
    assert (run.code, failures) in [(0, []), (1, ["Sandbox"])]  # not every machine has a sandbox
    assert not server.requests


def test_doctor_goes_on_after_a_failure_and_gives_each_its_fix(onefold, server):
    server.key = "another"
    onefold.write(onefold.config / "tools/broken.py", "def (")
    run = onefold.run("--doctor", env={"MODEL_ID": "ollama/qwen3.5:4b", "LANGFUSE_PUBLIC_KEY": "pk-lf-only"})
    failures = dict(re.findall(r"^FAIL  (.+?): (.*)", run.stdout, re.MULTILINE))
    assert run.code == 1
    assert "ANTHROPIC_API_KEY" in failures["Provider anthropic"]
    assert "127.0.0.1:11434" in failures["Provider ollama"]
    assert "broken.py" in failures["Tools"]
    assert "LANGFUSE_SECRET_KEY" in failures["Langfuse"]


def test_doctor_with_nothing_configured_says_where_a_key_goes(onefold):
    onefold.wire = None
    run = onefold.run("--doctor")
    assert run.code == 1
    assert re.search(rf"FAIL  Model: .*{re.escape(str(onefold.config))}", run.stdout)


def test_doctor_accepts_a_sandbox_that_is_switched_off_and_notes_a_model_that_is_not_listed(onefold, server):
    server.models = ["claude-sonnet-4-6"]
    run = onefold.run("--doctor", env={"ONEFOLD_SANDBOX": "none", "MODEL_ID": "claude-sonet-4-6"})
    assert run.code == 0 and "Sandbox: none, so commands ask first" in run.stdout
    assert re.search(r"Model: .*does not list.*Did you mean claude-sonnet-4-6\?", run.stdout)


@pytest.mark.parametrize(
    ("flags", "env", "advice"),
    [
        (["--allow", "destrucive"], {}, "--allow takes destructive"),
        (["fix the bug"], {}, 'give a task as -p "TASK"'),
        ([], {"MODEL_WINDOWS": "a=1/2"}, "my-model=32768"),
        ([], {"ANTHROPIC_API_KEY": None}, "put ANTHROPIC_API_KEY beside its base URL"),
        (
            [],
            {"ANTHROPIC_API_KEY": None, "ANTHROPIC_BASE_URL": None, "GATEWAY_BASE_URL": "http://g.test"},
            "GATEWAY_API",
        ),
    ],
)
def test_a_slip_in_the_set_up_is_named(onefold, server, flags, env, advice):
    server.key = KEY
    run = onefold.run("-p", "Hi", *flags, env=env)
    assert run.code == 2 and advice in run.stderr
