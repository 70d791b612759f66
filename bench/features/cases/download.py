"""curl through the host filter, and with the whole network allowed. Nothing is written, so the disk hides no cost."""

import contextlib
import os
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from features.cases import Samples
from features.interfaces import Interface
from harness import Onefold
from script import bash

SIZES = (10, 100)
UNIT = "MB"
HOST = "127.0.0.2"  # loopback, but not the address that a sandbox has for itself
CURL = "curl -sSf -o /dev/null -w %{size_download}"
ROUTES = {
    f"--allow-host={HOST}": {"through the filter, tunnelled as HTTPS is": "-p", "through the filter, plain HTTP": ""},
    "--allow-network": {"direct": ""},
}


@contextlib.contextmanager
def serving(path: Path) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % path.stat().st_size)
            with path.open("rb") as file:
                self.connection.sendfile(file)

    with HTTPServer((HOST, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://{HOST}:{server.server_port}/archive"
        server.shutdown()


def prepare(onefold: Onefold, size: int) -> None:
    onefold.write(onefold.outside / "archive", os.urandom(size * 1_000_000))


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    archive = onefold.outside / "archive"
    with serving(archive) as url:
        for flag, ways in ROUTES.items():
            with interface(onefold, flag) as program:
                for way, option in ways.items():
                    downloads = [bash(f"{CURL} {option} {url}?{run}") for run in range(runs)]
                    turn = program.turn(bash("true"), *downloads)  # the first waits for the sandbox
                    assert set(turn.results[1:]) == {str(archive.stat().st_size)}, turn.results
                    yield from ((f"A download, {way}", seconds) for seconds in turn.steps[1:])
