"""A real 3B model, on llama.cpp and on Ollama. Opt-in: tests/live.sh sets them up and runs this file.

The model is weak and samples its replies, so each test may take up to three tries. `-rP` shows how many it took.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from harness import finish
from isolation import clean_environment, remove, scratch_folder
from loopback import Http

FOLDER = Path(os.environ.get("ONEFOLD_TEST_LIVE", "."))
MODEL_FILES = Path(__file__).resolve().parents[2] / "bench/model"
NOTES = "The door code is 48213.\n" + " " * 4000  # too long to be attached, so the model must read it
pytestmark = [
    pytest.mark.skipif("ONEFOLD_TEST_LIVE" not in os.environ, reason="run tests/live.sh"),
    pytest.mark.timeout(1200),
]


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL, **options) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def llama():
    command = [FOLDER / "venv/bin/python", MODEL_FILES / "serve.py", FOLDER / "model.gguf"]
    with running(command, stdout=subprocess.PIPE, text=True) as process:
        yield next(line.strip() for line in process.stdout if line.startswith("http"))


@pytest.fixture(scope="module")
def ollama():
    home, program = scratch_folder(), FOLDER / "ollama/bin/ollama"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"http://127.0.0.1:{free.getsockname()[1]}"
    options = {"env": clean_environment(home) | {"OLLAMA_HOST": address}, "cwd": home}
    (MODEL_FILES / "Modelfile").copy_into(home)
    (home / "model.gguf").symlink_to((FOLDER / "model.gguf").resolve())
    with running([program, "serve"], stdout=subprocess.DEVNULL, **options):
        while subprocess.run([program, "list"], capture_output=True, check=False, **options).returncode:
            time.sleep(0.2)
        subprocess.run([program, "create", "smol"], capture_output=True, check=True, **options)
        yield address
    remove(home)


@pytest.fixture
def live(onefold):
    """A real model's commands may run only in a sandbox."""
    onefold.wire = None
    assert "ok    Sandbox: " in (report := onefold.run("--doctor").stdout) and "Sandbox: none" not in report
    onefold.work = Path("/var/tmp/onefold-live")  # the same in every test, so the server's prompt cache stays warm
    yield onefold
    remove(onefold.work)


def within_three_tries(test):
    @functools.wraps(test)
    def attempt(live, **fixtures):
        for number in (1, 2, 3):
            remove(live.work)
            live.work.mkdir()
            try:
                test(live, **fixtures)
            except AssertionError:
                if number == 3:
                    raise
            else:
                return print(f"passed on try {number}")

    return attempt


def on(provider, url, wire):
    return {f"{provider}_BASE_URL": url, f"{provider}_WIRE": wire, "MODEL_ID": f"{provider.lower()}/smol"}


def turn(live, task, env, *flags):
    run = live.run("-p", task, "--json", "--max-steps", "10", *flags, env=env, timeout=900)
    print([event for event in run.events if event["type"] in ("Reply", "ToolResult")])
    assert run.code == 0
    return run


def answer(run):
    return run.of_type("TurnEnded")[0]["answer"]


def worked(run):
    return {result["name"] for result in run.of_type("ToolResult") if not result["error"]}


@pytest.mark.parametrize("way", ["messages", "chat"])
@within_three_tries
def test_it_answers_from_a_file(live, llama, way):
    live.write("NOTES", NOTES)
    run = turn(live, "Read the file NOTES and tell me the door code.", on("LLAMACPP", llama, way))
    assert "48213" in answer(run) and worked(run)


@pytest.mark.parametrize("way", ["messages", "chat"])
@within_three_tries
def test_it_changes_a_file(live, llama, way):
    live.write("app.ini", "[server]\nworkers = 2\nhost = localhost\n")
    turn(live, "Change workers to 8 in app.ini.", on("LLAMACPP", llama, way))
    assert live.read("app.ini").strip() == "[server]\nworkers = 8\nhost = localhost"


@within_three_tries
def test_a_conversation_survives_two_switches_and_a_kill(live, llama):
    messages, chat = on("LLAMACPP", llama, "messages"), on("LLAMACPP", llama, "chat")
    turn(live, "My cat is called Biscotti. Just say OK.", messages)
    turn(live, "What is 2 + 3?", chat, "--continue")
    doomed = live.start("-p", "What is the capital of France?", "--json", "--continue", env=messages)
    next(line for line in doomed.stdout if json.loads(line)["type"] == "Delta")
    doomed.kill()
    assert finish(doomed).code == -signal.SIGKILL
    assert "Biscotti" in answer(turn(live, "What is my cat called?", messages, "--continue"))


@within_three_tries
def test_the_report_uses_the_file_and_the_search(live, llama, site):
    live.write("agent_files/sales.txt", "Bicycle sales\n2023: 400\n2024: 448 (up 12%)\n")
    hit = {"title": "Market review", "url": "http://news.test/2024", "content": "The industry grew 9% in 2024."}
    search = site({"/search": Http(200, {"results": [hit]})})
    task = "Read ./agent_files/sales.txt, look up the industry's growth for 2024 online, "
    task += "and write a report on whether we kept up."
    run = turn(live, task, on("LLAMACPP", llama, "chat") | {"SEARXNG_URL": search.url})
    report = answer(run) + "".join(path.read_text() for path in live.work.rglob("*report*"))
    assert "web_search" in worked(run) and "12%" in report and "9%" in report


@pytest.mark.parametrize("way", ["messages", "chat"])
@within_three_tries
def test_ollama_makes_a_tool_call(live, ollama, way):
    live.write("NOTES", NOTES)
    run = turn(live, "Read the file NOTES and tell me the door code.", on("OLLAMA", ollama, way))
    assert "48213" in answer(run) and worked(run)
    assert run.of_type("Reply")[0]["window"] == 8192
    assert not run.of_type("Reply")[0]["calls"]  # a draft comes first, as Ollama reports the model's size
