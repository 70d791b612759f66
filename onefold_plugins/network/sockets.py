"""Sockets inside a sandbox's network, held from outside it, and copying between two sockets.

A socket stays in the network in which it was made. So a brief helper makes some in there and hands
them over, and no relay has to keep running inside.
"""

import contextlib
import errno
import os
import shlex
import socket
import struct
import sys
import threading
import time
from collections.abc import Callable

from agent import PosixShell, in_background

type Address = tuple[str, int]
type SocketMaker = Callable[[int], socket.socket]  # from an address family
SOCK_DIAG = (socket.AF_NETLINK, socket.SOCK_DGRAM, 4)  # asks the kernel about sockets
BATCH = 48
CHUNK = 256 * 1024
CLOSED = (errno.EINVAL, errno.EBADF)  # what `accept` says after `stop`
HELPER = """
import _socket, os, sys
folder, name, *kinds = sys.argv[1:]
os.chdir(folder)
made = [_socket.socket(*map(int, kind.split(","))) for kind in kinds]
numbers = b"".join(each.fileno().to_bytes(4, sys.byteorder) for each in made)
door = _socket.socket(_socket.AF_UNIX)
door.connect(name)
door.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)])
"""


def family_of(address: Address) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address[0] else socket.AF_INET


class Network:
    """The machine's own, or a sandbox's."""

    def __init__(self, new_socket: SocketMaker, diagnosis: socket.socket) -> None:
        self.new_socket = new_socket
        self.diagnosis = diagnosis

    def dial(self, address: Address) -> socket.socket:
        connection = self.new_socket(family_of(address))
        try:
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        return connection

    def serve(self, address: Address, handle: Callable[[socket.socket], None]) -> socket.socket:
        """Handle each connection on a thread of its own, until `stop`."""
        listener = self.new_socket(family_of(address))
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
            listener.listen(1024)
        except OSError:
            listener.close()
            raise
        in_background(lambda: accept_all(listener, handle))
        return listener

    def listening(self) -> set[Address]:
        """The loopback addresses on which something takes TCP connections."""
        found = set()
        for family in (socket.AF_INET, socket.AF_INET6):
            for host, port in listeners(self.diagnosis, family):
                hosts = {"0.0.0.0": ["127.0.0.1"], "::": ["127.0.0.1", "::1"]}.get(host)
                hosts = hosts or [host.removeprefix("::ffff:")]
                found |= {(host, port) for host in hosts if host in ("127.0.0.1", "::1")}
        return found


def listeners(diagnosis: socket.socket, family: int) -> list[Address]:
    """By inet_diag, which is fifty times quicker than /proc/net/tcp."""
    by_family, dump, listen_state = 20, 0x301, 1 << 10
    request = struct.pack("BBBBI48x", family, socket.IPPROTO_TCP, 0, 0, listen_state)
    diagnosis.send(struct.pack("IHHII", 16 + len(request), by_family, dump, 0, 0) + request)
    found: list[Address] = []
    while True:
        messages = diagnosis.recv(65536)
        while messages:
            length, kind = struct.unpack_from("IH", messages)
            if kind != by_family:  # the end, or an error
                return found
            packed = messages[24 : 28 if family == socket.AF_INET else 40]
            found.append((socket.inet_ntop(family, packed), int.from_bytes(messages[20:22])))
            messages = messages[length:]


class Inside:
    """A supply of new sockets in a shell's network."""

    def __init__(self, shell: PosixShell) -> None:
        self.shell = shell
        self.lock = threading.Lock()
        first_batch = 4 if shell.plan.read_only else BATCH  # many helpers must fit the limit of open files
        self.diagnosis, *spare = self.fetch([SOCK_DIAG, *[(socket.AF_INET,)] * first_batch])
        self.spare: dict[int, list[socket.socket]] = {socket.AF_INET: spare, socket.AF_INET6: []}

    def fetch(self, kinds: list[tuple[int, ...]]) -> list[socket.socket]:
        folder = self.shell.plan.scratch / "pipes"
        name = os.urandom(6).hex()
        wanted = [",".join(str(int(number)) for number in kind) for kind in kinds]
        python = os.path.realpath(sys.executable)
        line = [python, "-I", "-S", "-c", HELPER, str(folder), name, *wanted]
        with contextlib.ExitStack() as cleanup:
            descriptor = os.open(folder, os.O_PATH)  # as a socket's path may not be long
            cleanup.callback(os.close, descriptor)
            door = cleanup.enter_context(socket.socket(socket.AF_UNIX))
            door.bind(f"/proc/self/fd/{descriptor}/{name}")
            cleanup.callback((folder / name).unlink)
            door.listen()
            door.setblocking(False)  # what the helper sent is there by the time that it has ended
            if self.shell.aside(shlex.join(line)).result(10):
                raise OSError("Python cannot make sockets in the sandbox")
            helper = cleanup.enter_context(door.accept()[0])
            helper.settimeout(1)
            _, numbers, _, _ = socket.recv_fds(helper, 1, len(kinds))
        if not numbers:
            raise OSError("too many files are open")
        for number in numbers:
            os.set_inheritable(number, False)
        return [socket.socket(fileno=number) for number in numbers]

    def new_socket(self, family: int) -> socket.socket:
        with self.lock:
            if not self.spare[family]:
                self.spare[family] = self.fetch([(family,)] * BATCH)
            return self.spare[family].pop()

    def close(self) -> None:
        for spare in (self.diagnosis, *self.spare[socket.AF_INET], *self.spare[socket.AF_INET6]):
            spare.close()


def accept_all(listener: socket.socket, handle: Callable[[socket.socket], None]) -> None:
    def handle_one(connection: socket.socket) -> None:
        with connection:
            handle(connection)

    with listener:
        while True:
            try:
                connection, _ = listener.accept()
            except OSError as error:
                if error.errno in CLOSED:
                    return
                time.sleep(0.05)  # out of descriptors, until some connection ends
                continue
            threading.Thread(target=quietly, args=(handle_one, connection), daemon=True).start()


def quietly(handle: Callable[[socket.socket], None], connection: socket.socket) -> None:
    """Either end may hang up at any time."""
    with contextlib.suppress(Exception):
        handle(connection)


def stop(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RDWR)


def send_at_once(connection: socket.socket) -> None:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def copy(source: socket.socket, target: socket.socket) -> None:
    """Until the source ends. After a fault both are shut, so that the other direction ends too."""
    try:
        send_at_once(target)
        while data := source.recv(CHUNK):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)
    except OSError:
        stop(source)
        stop(target)


def join(one: socket.socket, other: socket.socket) -> None:
    back = in_background(lambda: copy(other, one))
    copy(one, other)
    back.result()
