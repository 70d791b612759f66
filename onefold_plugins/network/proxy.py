"""The HTTP proxy by which commands reach allowed hosts. It opens no TLS."""

import base64
import re
import socket
from collections.abc import Iterator
from urllib.parse import unquote, urlsplit
lazy import urllib.request

lazy import h11
lazy from python_socks.sync import Proxy as Tunnel

from agent import Context, Refusal, cause
from onefold_plugins.network.hosts import HOST_PATTERN, Gate
from onefold_plugins.network.sockets import Network, copy, join

CONNECT_SECONDS = 20
LOOPBACK = ("localhost", "127.0.0.1", "::1")
HOP_HEADERS = (b"connection", b"proxy-connection", b"proxy-authorization", b"keep-alive", b"host")


def events_from(client: socket.socket, parser: h11.Connection) -> Iterator[object]:
    """Those of one request."""
    while True:
        event = parser.next_event()
        if event is h11.NEED_DATA:
            parser.receive_data(client.recv(65536))
            continue
        yield event
        if not isinstance(event, h11.Request | h11.Data):
            return


def answer(client: socket.socket, status: str, reason: str) -> None:
    body = f"{reason}\n".encode()
    head = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n"
    client.sendall(head.encode() + body)


class Proxy:
    def __init__(self, context: Context, inside: Network) -> None:
        self.context = context
        self.inside = inside
        self.gate = context.state(Gate)
        given = context.settings.environment
        names = sorted(name for name in given if name.lower().endswith("_proxy") and given[name])
        self.theirs = {name.lower().removesuffix("_proxy"): given[name] for name in names}

    def upstream(self, scheme: str, host: str, port: int) -> str:
        """The person's own proxy for this host, or "" if there is none."""
        url = self.theirs.get(scheme) or self.theirs.get("all")
        if not url or host in LOOPBACK:
            return ""
        if urllib.request.proxy_bypass_environment(f"{host}:{port}", self.theirs):  # type: ignore[attr-defined]
            return ""
        return re.sub(r"^socks(5h)?://", "socks5://", url if "://" in url else f"http://{url}")

    def dial(self, host: str, port: int, upstream: str) -> socket.socket:
        if host in LOOPBACK:  # a server in the sandbox, or else the person's, which asks there
            return self.inside.dial((host.replace("localhost", "127.0.0.1"), port))
        if upstream:
            connection: socket.socket = Tunnel.from_url(upstream, rdns=True).connect(host, port, CONNECT_SECONDS)
        else:
            connection = socket.create_connection((host, port), CONNECT_SECONDS)
        connection.settimeout(None)
        return connection

    def handle(self, client: socket.socket) -> None:
        parser = h11.Connection(h11.SERVER)
        events = events_from(client, parser)
        request = next(events)
        if not isinstance(request, h11.Request):
            return
        is_tunnel = request.method == b"CONNECT"
        url = urlsplit(("https://" if is_tunnel else "") + request.target.decode())
        host = (url.hostname or "").removesuffix(".")
        is_host = host in LOOPBACK or (re.fullmatch(HOST_PATTERN, host) and "*" not in host)
        if not is_host or url.scheme != ("https" if is_tunnel else "http"):
            return answer(client, "400 Bad Request", "This is the sandbox's proxy.")
        port = url.port or (443 if is_tunnel else 80)
        try:
            if host not in LOOPBACK:
                self.gate.admit(self.context, host)
            upstream = self.upstream(url.scheme, host, port)
            forwarder = urlsplit(upstream) if upstream.startswith("http:") and not is_tunnel else None
            if forwarder:
                server = self.dial_forwarder(forwarder.hostname or "", forwarder.port or 80)
            else:
                server = self.dial(host, port, upstream)
        except Refusal as refusal:
            return answer(client, "403 Forbidden", str(refusal))
        except Exception as error:
            self.gate.note(f"{host}:{port} is allowed, but cannot be reached: {cause(error)}")
            return answer(client, "502 Bad Gateway", cause(error))
        with server:
            if is_tunnel:
                next(events)
                client.sendall(b"HTTP/1.1 200 Connected\r\n\r\n")
                server.sendall(parser.trailing_data[0])
                return join(client, server)
            if parser.they_are_waiting_for_100_continue:
                client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
            send_request(server, onward(request, upstream if forwarder else ""), events)
            copy(server, client)

    def dial_forwarder(self, host: str, port: int) -> socket.socket:
        connection = socket.create_connection((host, port), CONNECT_SECONDS)
        connection.settimeout(None)
        return connection


def onward(request: h11.Request, forwarder: str) -> h11.Request:
    """The request for its server, or for the person's proxy. It names only the host that was allowed."""
    url = urlsplit(request.target.decode())
    place = url.netloc.rpartition("@")[2]
    target = (url.path or "/") + (f"?{url.query}" if url.query else "")
    headers = [(b"Host", place.encode()), (b"Connection", b"close")]
    headers += [pair for pair in request.headers.raw_items() if pair[0].lower() not in HOP_HEADERS]
    if forwarder:
        target = f"http://{place}{target}"
        if login := urlsplit(forwarder).netloc.rpartition("@")[0]:
            headers.append((b"Proxy-Authorization", b"Basic " + base64.b64encode(unquote(login).encode())))
    return h11.Request(method=request.method, target=target, headers=headers)


def send_request(server: socket.socket, request: h11.Request, body: Iterator[object]) -> None:
    """One alone, as a second on the same connection could be for another host."""
    writer = h11.Connection(h11.CLIENT)
    server.sendall(writer.send(request))
    for event in body:
        if isinstance(event, h11.Data | h11.EndOfMessage):
            server.sendall(writer.send(event))
