"""A small HTTP/1.1 server on loopback: the base of the scripted model and the trace sink, and a stand-in web site.

site = Site({"/page": Http(200, "<h1>Hello</h1>"), "/search": lambda request: Http(200, {"results": []})})
...  # fetch site.url + "/page"
assert site.log[0].headers["user-agent"]
"""

import contextlib
import json
import socket
import socketserver
import struct
import sys
import threading
import time
import traceback
from dataclasses import dataclass, field
from functools import cached_property
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl


@dataclass
class Http:
    """A whole HTTP response. Bytes go out as they are, text as HTML and anything else as JSON."""

    status: int
    body: object = b""
    headers: dict = field(default_factory=dict)


@dataclass
class HttpRequest:
    """A recorded request. Header names are in lower case, and times come from time.monotonic()."""

    method: str
    path: str
    query: dict
    headers: dict
    raw: bytes = field(repr=False)
    received: float  # when the body was in
    replied: float = 0.0  # when the last byte of the response went out
    status: int = 0
    socket: object = None  # of the connection that it came on

    @cached_property
    def body(self):
        return json.loads(self.raw)


class Connection(BaseHTTPRequestHandler):
    """One client connection, with the ways to answer on it."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        pieces = []
        while size := int(self.rfile.readline() or b"0", 16):
            pieces.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(pieces)

    def do_GET(self):
        raw = self.read_body()
        if len(raw) < int(self.headers.get("Content-Length", 0)):  # the client died while sending
            self.close_connection = True
            return
        path, _, query = self.path.partition("?")
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = self.server.request_type(self.command, path, dict(parse_qsl(query)), headers, raw, time.monotonic())
        self.current, request.socket = request, self.connection
        self.server.log.append(request)
        self.server.answer(request, self)

    do_HEAD = do_POST = do_GET

    def head(self, status, headers):
        self.current.status = status
        lines = [f"HTTP/1.1 {status} {self.responses.get(status, ['Error'])[0]}"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, "", ""]).encode()

    def write(self, data):
        self.wfile.write(data)
        self.current.replied = time.monotonic()

    def send(self, response):
        body, kind = response.body, "application/octet-stream"
        if isinstance(body, str):
            body, kind = body.encode(), "text/html; charset=utf-8"
        elif not isinstance(body, bytes):
            body, kind = json.dumps(body).encode(), "application/json"
        given = {name.lower(): value for name, value in response.headers.items()}
        head = self.head(response.status, {"content-type": kind, "content-length": len(body), **given})
        self.write(head if self.command == "HEAD" else head + body)

    def hang(self):
        """Say nothing until the server closes."""
        self.server.closed.wait()
        self.close_connection = True

    def reset(self):
        time.sleep(0.05)  # a reset discards whatever the client has not read yet
        linger = struct.pack("hh" if sys.platform == "win32" else "ii", 1, 0)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        self.rfile.close()
        self.connection.close()
        self.close_connection = True


class Site(socketserver.ThreadingTCPServer):
    """Serves `routes` (path: an Http, or a function from the request to one) from its creation until close()."""

    allow_reuse_address = sys.platform != "win32"
    daemon_threads = True
    request_queue_size = 64
    request_type = HttpRequest

    def __init__(self, routes=None, port=0):
        super().__init__(("127.0.0.1", port), Connection)
        self.routes = routes or {}
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.log = []  # every request
        self.sockets = []  # every connection
        self.crashes = []  # tracebacks of routes, scripts and hooks
        self.closed = threading.Event()
        self.acceptor = threading.Thread(target=self.accept, daemon=True)
        self.acceptor.start()

    def accept(self):
        while not self.closed.is_set():
            self.handle_request()

    def process_request(self, request, client_address):
        self.sockets.append(request)
        super().process_request(request, client_address)

    def answer(self, request, connection):
        route = self.routes.get(request.path, Http(404, {"error": {"message": f"No route for {request.path}"}}))
        connection.send(route(request) if callable(route) else route)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError) and not self.closed.is_set():
            self.crashes.append(traceback.format_exc())

    def problems(self):
        """What should fail the test that used this server."""
        return list(self.crashes)

    def close(self):
        """Stop listening and drop every connection, so that the port refuses from now on."""
        if self.closed.is_set():
            return
        self.closed.set()
        socket.create_connection(self.server_address).close()  # wakes the acceptor
        self.acceptor.join()
        self.server_close()
        for connection in self.sockets:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *exception):
        self.close()


def wait_until(condition, timeout=30):
    """Poll `condition` and return its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Still false after {timeout} s: {condition}")
        time.sleep(0.01)
    return value
