"""A Chat Completions proxy that holds every agent to the same model and budget, and records what passes.

It listens on a Unix socket, the sandbox's only way out, and it alone knows the real key.
"""

import contextlib
import json
import os
import socketserver
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass, field
from http.client import HTTPException
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import urlsplit

MAX_CALLS = 10
MAX_TOKENS = 400
# Statuses that an agent's own conversation can cause: a full context, or a call that llama.cpp cannot parse.
AGENT_ERRORS = (400, 413, 422, 500)


@dataclass(frozen=True)
class Upstream:
    base_url: str
    model: str
    key: str = field(repr=False)

    def constrain(self, body: dict) -> dict:
        """`body` with the benchmark's model, output limit and temperature in place of the agent's."""
        kept = {name: value for name, value in body.items() if name not in ("max_tokens", "max_completion_tokens", "n")}
        newer = "max_completion_tokens" in body or urlsplit(self.base_url).hostname == "api.openai.com"
        limit = "max_completion_tokens" if newer else "max_tokens"
        return {**kept, "model": self.model, "temperature": 0, limit: MAX_TOKENS}

    def post(self, body: dict):
        """The response, whatever its status."""
        headers = {"Content-Type": "application/json", "User-Agent": "onefold-bench"}
        url = f"{self.base_url.rstrip('/')}/chat/completions"
        request = urllib.request.Request(url, json.dumps(body).encode(), headers)
        request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            return urllib.request.urlopen(request)
        except urllib.error.HTTPError as error:
            return error


@dataclass
class Exchange:
    request: dict
    response: str = ""  # JSON, or server-sent events


class Proxy(socketserver.ThreadingUnixStreamServer):
    """Serves one agent on one task."""

    daemon_threads = True

    def __init__(self, path: Path, upstream: Upstream) -> None:
        super().__init__(str(path), Handler)
        os.chmod(path, 0o666)  # the sandbox may run as another user; the folder above is private
        self.upstream = upstream
        self.exchanges: list[Exchange] = []
        self.one_at_a_time = threading.Lock()
        self.over_budget = False
        self.failure: str | None = None  # the model's server failed, so the run says nothing about the agent

    @contextlib.contextmanager
    def serving(self) -> Iterator[Proxy]:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield self
        finally:
            self.shutdown()
            self.server_close()


class Handler(BaseHTTPRequestHandler):
    server: Proxy

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/chat/completions":
            self.send_error(404)
            return
        with self.server.one_at_a_time:
            if len(self.server.exchanges) == MAX_CALLS:
                self.server.over_budget = True
                return
            exchange = Exchange(self.server.upstream.constrain(json.loads(body)))
            self.server.exchanges.append(exchange)
            try:
                self.forward(exchange)
            except (OSError, HTTPException) as error:
                self.server.failure = f"the connection to the model broke: {error}"

    def do_GET(self) -> None:
        self.send_error(404)

    def forward(self, exchange: Exchange) -> None:
        upstream = self.server.upstream
        with upstream.post(exchange.request) as response:
            content_type = response.headers.get("Content-Type", "application/json")
            self.send(f"HTTP/1.0 {response.status} {response.reason}\r\nContent-Type: {content_type}\r\n\r\n")
            for raw in response:
                line = raw.decode(errors="replace")
                if response.status != 200:
                    line = line.replace(upstream.key, "KEY")  # some servers quote the key that they refuse
                exchange.response += line
                self.send(line)
        refused_at_once = response.status != 500 and len(self.server.exchanges) == 1
        if response.status != 200 and (refused_at_once or response.status not in AGENT_ERRORS):
            self.server.failure = f"the model's server answered {response.status}: {exchange.response[:500]}"

    def send(self, text: str) -> None:
        with contextlib.suppress(ConnectionError):  # an agent may hang up as soon as it has what it needs
            self.wfile.write(text.encode())

    def log_message(self, *args: object) -> None:
        pass
