"""Joins a sandbox's network to the machine's: by the proxy for hosts, and by port on loopback."""

import contextlib
import errno
import functools
import re
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path

from agent import Context, PosixShell, Sandbox, cause, in_background
from onefold_plugins.network.hosts import Gate
from onefold_plugins.network.proxy import Proxy
from onefold_plugins.network.sockets import SOCK_DIAG, Address, Inside, Network, join, stop

PROXY_ADDRESS = PROXY_HOST, PROXY_PORT = "127.0.0.1", 31287
MATCH_SECONDS = 0.2
MAX_PORTS = 200
PROXY_URL = f"http://{PROXY_HOST}:{PROXY_PORT}"
# These override a proxy in a tool's own settings, which the sandbox cannot reach.
TOOL_VARIABLES = ("npm_config_proxy", "npm_config_https_proxy", "CARGO_HTTP_PROXY")


def place_of(url: str) -> str:
    return re.sub(r"^\w+://(.*@)?|^.*@|/$", "", url)


def other_names(environment: dict[str, str]) -> list[str]:
    """The variables that name the person's proxy, such as PIP_PROXY, perhaps with its password."""
    names = [name for name in environment if name.lower().endswith("_proxy") and environment[name]]
    theirs = {place_of(environment[name]) for name in names if re.fullmatch("(?i)(https?|all)_proxy", name)}
    return [name for name in names if place_of(environment[name]) in theirs]


def java_options(given: str) -> str:
    options = [re.sub(r"-Dhttps?\.(proxy\w+|nonProxyHosts)=(\"[^\"]*\"|'[^']*'|\S)*", "", given)]
    options.append("-Daether.connector.http.useSystemProperties=true")
    for scheme in ("http", "https"):
        options += [f"-D{scheme}.proxyHost={PROXY_HOST}", f"-D{scheme}.proxyPort={PROXY_PORT}"]
    return " ".join(options).strip()


def proxy_variables(environment: dict[str, str]) -> dict[str, str]:
    variables = dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"), PROXY_URL)
    variables["NO_PROXY"] = "localhost,127.0.0.1,::1"
    variables |= {name.lower(): value for name, value in variables.items()}
    variables["NODE_USE_ENV_PROXY"] = "1"
    for name in ("MAVEN_OPTS", "GRADLE_OPTS"):  # JAVA_TOOL_OPTIONS makes every JVM print a line
        variables[name] = java_options(environment.get(name, ""))
    return dict.fromkeys([*TOOL_VARIABLES, *other_names(environment)], PROXY_URL) | variables


class Side:
    """One network, and the listeners of ours that stand in it for the other one's servers."""

    def __init__(self, network: Network, handle: Callable[[Address, socket.socket], None]) -> None:
        self.network = network
        self.handle = handle
        self.stand_ins: dict[Address, socket.socket | None] = {}  # None where none can be

    def servers(self) -> set[Address]:
        ours = {address for address, listener in self.stand_ins.items() if listener}
        return self.network.listening() - ours - {PROXY_ADDRESS}

    def stand_in_for(self, servers: set[Address]) -> None:
        for address in self.stand_ins.keys() - servers:
            if listener := self.stand_ins.pop(address):
                stop(listener)
        for address in sorted(servers - self.stand_ins.keys())[: MAX_PORTS - len(self.stand_ins)]:
            try:
                handle = functools.partial(self.handle, address)
                self.stand_ins[address] = self.network.serve(address, handle)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:  # a port that is taken may be free next time
                    self.stand_ins[address] = None


class Bridge:
    """A server inside answers on the same port outside. One outside is reached after a question."""

    def __init__(self, context: Context, shell: PosixShell) -> None:
        self.context = context
        self.shell = shell
        self.gate = context.state(Gate)
        self.lock = threading.Lock()
        self.closed = threading.Event()
        cleanup = shell.sandbox.cleanup
        supply = cleanup.enter_context(contextlib.closing(Inside(shell)))
        diagnosis = cleanup.enter_context(socket.socket(*SOCK_DIAG))
        self.inside = Side(Network(supply.new_socket, supply.diagnosis), self.lead_out)
        self.outside = Side(Network(socket.socket, diagnosis), self.lead_in)
        proxy = Proxy(context, self.inside.network)
        cleanup.callback(stop, self.inside.network.serve(PROXY_ADDRESS, proxy.handle))
        cleanup.callback(self.close)
        self.gate.bridges.append(self)
        self.match_ports()
        in_background(self.keep_matching)

    def lead_in(self, address: Address, client: socket.socket) -> None:
        with self.inside.network.dial(address) as server:
            join(client, server)

    def lead_out(self, address: Address, client: socket.socket) -> None:
        self.gate.admit(self.context, f"localhost:{address[1]}")
        with self.outside.network.dial(address) as server:
            join(client, server)

    @property
    def may_serve(self) -> bool:
        """Where nothing runs, nothing listens."""
        return bool(self.outside.stand_ins or self.shell.processes())

    def match_ports(self, inside_too: bool = True) -> None:
        with self.lock, contextlib.suppress(OSError):
            if not self.closed.is_set():
                inside = self.inside.servers() if inside_too else set()
                outside = self.outside.servers()
                self.outside.stand_in_for(inside - outside)
                self.inside.stand_in_for(outside - inside)

    def keep_matching(self) -> None:
        while not self.closed.wait(MATCH_SECONDS):
            self.match_ports()

    def close(self) -> None:
        self.closed.set()
        self.gate.bridges.remove(self)
        with self.lock:
            self.inside.stand_in_for(set())
            self.outside.stand_in_for(set())


def connect(context: Context, sandbox: Sandbox) -> None:
    def start(shell: PosixShell) -> None:
        try:
            Bridge(context, shell)
        except OSError as error:
            sandbox.filters_hosts = False
            context.state(Gate).note(f"No host can be reached from the sandbox: {cause(error)}.")

    sandbox.filters_hosts = True
    sandbox.environment |= proxy_variables(sandbox.environment)
    if (python := Path(sys.base_prefix).resolve()).is_relative_to("/tmp"):
        sandbox.readable.append(python)
    sandbox.on_start.append(start)
