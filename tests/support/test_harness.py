"""The harness and its isolation, checked on a small stand-in for the program."""

import json
import os
import socket
import sys
from pathlib import Path

import pytest
from harness import KEY, install
from isolation import in_namespace, remove, scratch_folder
from script import bash

STAND_IN = """
import json, os, sys

def main():
    if sys.stdout.isatty():
        return repl()
    if "-p" in sys.argv:
        return turn()
    import platformdirs
    facts = {"env": dict(os.environ), "cwd": os.getcwd(), "stdin": sys.stdin.read(), "name": __name__}
    facts |= {"config": platformdirs.user_config_dir("onefold", False), "uid": getattr(os, "getuid", lambda: 1)()}
    print(json.dumps({"type": "Facts", **facts}))
    return 3

def repl():
    from prompt_toolkit import prompt
    try:
        while text := prompt("model \\u276f "):
            print(*(f"line {n} of {os.get_terminal_size().columns}" for n in range(int(text))), sep="\\n")
    except EOFError:
        return 0

def turn():
    import anthropic
    messages = [{"role": "user", "content": "Go"}]
    while True:
        with anthropic.Anthropic().messages.stream(model="m", max_tokens=9, messages=messages) as stream:
            content = stream.get_final_message().content
        if content[0].type == "text":
            return 0
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": c.input["command"]} for c in content]
        messages += [{"role": "assistant", "content": content}, {"role": "user", "content": results}]

if __name__ == "__main__":
    sys.exit(main())
"""


@pytest.fixture
def program():
    folder = scratch_folder()
    (folder / "stand_in.py").write_text(STAND_IN)
    yield install(folder / "stand_in.py", folder / "installed")
    remove(folder)


def test_the_test_process_has_no_keys_and_a_scratch_home():
    assert [name for name in os.environ if name.endswith(("_KEY", "_TOKEN")) and "ONEFOLD_TEST_" not in name] == []
    assert Path.home().name.startswith("onefold-test-")


def test_there_is_no_way_out():
    if not in_namespace():
        assert os.environ["HTTPS_PROXY"].startswith("http://127.0.0.1:")
        return
    assert "lo" in dict(socket.if_nameindex()).values()
    assert Path("/proc/thread-self/net/route").read_text().splitlines()[1:] == []


def test_a_run_sees_only_its_scratch_world(onefold, server, monkeypatch):
    monkeypatch.setenv("STRAY", "1")
    run = onefold.run(stdin="piped", wire="chat", env={"EXTRA": "1", "MODEL_ID": None})
    [facts] = run.of_type("Facts")
    assert (run.code, facts["stdin"], facts["name"]) == (3, "piped", "agent")
    assert (Path(facts["cwd"]), Path(facts["config"])) == (onefold.work, onefold.config)
    assert (facts["env"]["OPENAI_API_KEY"], facts["env"]["OPENAI_BASE_URL"]) == (KEY, f"{server.url}/v1")
    assert {"EXTRA", "STRAY", "MODEL_ID", "ANTHROPIC_API_KEY"} & set(facts["env"]) == {"EXTRA"}


def test_a_run_as_a_script_by_an_ordinary_user(onefold):
    facts = json.loads(onefold.run(script=True, user=True).stdout)
    assert facts["name"] == "__main__" and facts["uid"] != 0
    assert sys.platform == "win32" or onefold.work.stat().st_uid == facts["uid"]


def test_results_are_what_the_model_received(onefold):
    assert onefold.results(bash("a"), [bash("b"), bash("c")]) == ["a", "b", "c"]


def test_the_terminal_keeps_scrollback_and_resizes(onefold):
    repl = onefold.repl(rows=10)
    assert repl.ask("25").splitlines() == [f"line {n} of 100" for n in range(25)]
    repl.resize(60, 8)
    assert repl.ask("1") == "line 0 of 60"
    assert repl.lines[0] == "model ❯ 25" and b"\x1b[6n" in repl.raw
    assert repl.exit() == 0


def test_the_terminal_serves_an_ordinary_user(onefold):
    assert onefold.repl(user=True, columns=60).ask("1") == "line 0 of 60"
