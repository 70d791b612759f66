"""--local: the download from a stand-in for Hugging Face, and a real model if ONEFOLD_TEST_MODEL names a GGUF file."""

import hashlib
import importlib.util
import os
import re
import socket
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from keys import type_until
from loopback import Http, wait_until
from terminal import CTRL_C, ENTER

REPOSITORY, COMMIT = "maker/tiny-GGUF", "c0ffee" * 6 + "c0de"
FILES = ["README.md", "mmproj-F16.gguf", "tiny-BF16.gguf", "tiny-F16.gguf", "tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"]
needs_extra = pytest.mark.skipif(not importlib.util.find_spec("xllamacpp"), reason="needs the local extra")


def content(name):
    """Passes for a model until llama.cpp reads it."""
    return b"GGUF" + name.encode() * 1000


@pytest.fixture
def hub(onefold, site):
    listing = [{"rfilename": name, "size": 2_740_000_000} for name in FILES]
    routes = {f"/api/models/{REPOSITORY}": Http(200, {"id": REPOSITORY, "sha": COMMIT, "siblings": listing})}
    for name in FILES:
        headers = {"x-repo-commit": COMMIT, "etag": f'"{hashlib.sha256(content(name)).hexdigest()}"'}
        for revision in ("main", COMMIT):
            routes[f"/{REPOSITORY}/resolve/{revision}/{name}"] = Http(200, content(name), headers)
    hub = site(routes)
    onefold.wire, onefold.env["HF_ENDPOINT"] = None, hub.url
    return hub


def downloaded(onefold):
    return {path.name: path.read_bytes() for path in onefold.home.rglob("*.gguf") if path.exists()}


@needs_extra
def test_a_download_says_its_size_shows_progress_and_is_made_once(onefold, hub):
    repl = onefold.repl("--local", REPOSITORY, wait=False)
    assert repl.wait(90) == 2
    assert re.search(r"(?s)Downloading tiny-Q4_K_M.gguf \(2.74 GB\).*100%.*llama.cpp cannot load", repl.text)
    assert downloaded(onefold) == {"tiny-Q4_K_M.gguf": content("tiny-Q4_K_M.gguf")}
    hub.log.clear()
    assert "Loading tiny-Q4_K_M.gguf" in onefold.run("--local", REPOSITORY, "-p", "Hi").stderr
    assert not hub.log


@needs_extra
def test_a_quantisation_can_be_named(onefold, hub):
    onefold.run("--local", f"{REPOSITORY}:f16", "-p", "Hi")
    assert list(downloaded(onefold)) == ["tiny-F16.gguf"]


@needs_extra
def test_ctrl_c_stops_a_download(onefold, hub):
    whole = hub.routes[f"/{REPOSITORY}/resolve/main/tiny-Q4_K_M.gguf"]
    for path in [path for path in hub.routes if "Q4_K_M" in path]:
        hub.routes[path] = lambda request: (request.method == "HEAD" or hub.closed.wait()) and whole
    repl = onefold.repl("--local", REPOSITORY, wait=False)
    wait_until(lambda: any(request.method == "GET" and "Q4_K_M" in request.path for request in hub.log))
    repl.send(CTRL_C)
    assert repl.wait() == 130
    assert not downloaded(onefold)


@needs_extra
@pytest.mark.parametrize(
    ("name", "advice"),
    [
        (f"{REPOSITORY}:Q2_K", "tiny-Q8_0.gguf"),
        ("maker/absent", "HF_ENDPOINT"),
        ("models/absent.gguf", "neither a file nor a Hugging Face name"),
        ("notes.txt", "not a GGUF model file"),
    ],
)
def test_a_wrong_name_is_explained_in_one_line(onefold, hub, name, advice):
    onefold.write("notes.txt", "text")
    run = onefold.run("--local", name, "-p", "Hi")
    assert run.code == 2
    assert advice in run.stderr and run.stderr.count("\n") == 1
    assert not downloaded(onefold)


def test_without_the_extra_it_says_how_to_get_it(onefold):
    onefold.write(onefold.outside / "xllamacpp.py", "raise ImportError")
    run = onefold.run("--local", "-p", "Hi", env={"PYTHONPATH": onefold.outside})
    assert run.code == 2
    assert "[local]" in run.stderr


def listening(pid):
    """The TCP addresses on which a process listens, as /proc writes them."""
    sockets = {os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir() if path.exists()}
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/{pid}/net", name).read_text().splitlines()
    ]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


@needs_extra
@pytest.mark.skipif(not os.environ.get("ONEFOLD_TEST_MODEL"), reason="set ONEFOLD_TEST_MODEL to a GGUF file")
@pytest.mark.skipif(not Path("/proc/net").exists(), reason="needs /proc")
@pytest.mark.timeout(1200)
def test_a_real_model_answers_on_loopback_for_us_alone_and_ends_with_us(onefold):
    onefold.wire = None
    repl = onefold.repl("--local", os.environ["ONEFOLD_TEST_MODEL"], "--read-only", wait=False)
    repl.wait_for_prompt(300)
    [(host, port)] = [address.split(":") for address in listening(repl.pid)]
    assert host == "0100007F"
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:{int(port, 16)}/v1/chat/completions", b"{}")

    repl.submit("/model")
    repl.wait_for(r"^ +1  \S+ +local")
    type_until(repl, ENTER, "❯ ")
    repl.submit("What is 2 + 2? Answer with the number only.")
    repl.wait_for(r"\b4\b(?s:.*)tokens in.*\$0\.0000", 800)
    repl.wait_for_prompt()
    assert repl.exit() == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(port, 16)))
