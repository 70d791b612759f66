"""A server that a command starts under bubblewrap answers on the same port of the machine's loopback."""

import contextlib
import os
import random
import resource
import socket

import pytest
from loopback import wait_until
from sandboxes import each_user, linux_only, use
from script import bash

pytestmark = linux_only
SERVER = """
import os, socket, sys, threading
host, port, word = sys.argv[1:]
family = socket.AF_INET6 if ":" in host else socket.AF_INET
server = socket.create_server((host, int(port)), family=family, backlog=999, dualstack_ipv6=host == "::")
if child := os.fork():  # so that the command ends once the port is open
    sys.exit(print(child, file=open(f"{port}.pid", "w")))
def serve(client):
    with client:
        while data := client.recv(99):
            client.sendall(word.encode() + data)
while True:
    threading.Thread(target=serve, args=server.accept()[:1]).start()
"""


def is_free(port, host="127.0.0.1"):
    with contextlib.suppress(OSError), socket.create_server((host, port)):
        return True
    return False


def free_ports(count):
    """Below the range from which the system hands ports to other tests."""
    return list(filter(is_free, random.sample(range(10_000, 31_000), count + 5)))[:count]


def reply_on(connection):
    connection.sendall(b"!")
    return connection.recv(99).decode()


def reply_from(host, port):
    with contextlib.suppress(ConnectionError), socket.create_connection((host, port), 30) as connection:
        return reply_on(connection)
    return None


def start(host, port, word="hello"):
    return f"python server.py {host} {port} {word} >/dev/null"


def kill(port):
    return f"kill $(<{port}.pid); while kill -0 $(<{port}.pid); do sleep 0.01; done 2>/dev/null"


@pytest.fixture
def run(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write("server.py", SERVER)

    def in_one_turn(repl, *lines):
        server.script = list(map(bash, lines))
        repl.ask("Go")
        return server.requests[-1].results[-len(lines) :]

    return in_one_turn


@each_user
def test_a_server_answers_on_loopback_only_for_as_long_as_it_runs(onefold, run, user):
    four, any_four = ports = free_ports(2)
    repl = onefold.repl(user=user)
    run(repl, start("127.0.0.1", four), start("0.0.0.0", any_four))
    assert [reply_from("127.0.0.1", port) for port in ports] == ["hello!"] * 2
    assert [reply_from("127.0.0.2", port) for port in ports] == [None] * 2

    run(repl, f"{kill(four)}; {start('127.0.0.1', four, 'again')}", kill(any_four))
    assert reply_from("127.0.0.1", four) == "again!" and is_free(any_four)
    run(repl, start("0.0.0.0", any_four, "later"))
    assert reply_from("127.0.0.1", any_four) == "later!"
    assert repl.exit() == 0
    assert all(map(is_free, ports))


def test_ipv6_servers_answer_outside_and_through_the_proxy(onefold, run):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    six, both, web = free_ports(3)
    onefold.write("page", "a page")
    fetch = f"curl -fs --noproxy '' http://localhost:{web}/page"
    serve = f"python -m http.server -b ::1 {web} &>/dev/null &"
    wait = f"until curl -so /dev/null 'http://[::1]:{web}'; do sleep 0.05; done"
    *_, page = run(onefold.repl(), start("::1", six), start("::", both), serve, f"{wait}; {fetch}")
    assert page == "a page"
    assert [reply_from("::1", six), reply_from("::1", both), reply_from("127.0.0.1", both)] == ["hello!"] * 3
    assert reply_from("127.0.0.1", six) is None and reply_from("127.0.0.2", both) is None


def test_hundreds_of_connections_at_once_and_more_than_there_are_descriptors(onefold, run):
    [port] = free_ports(1)
    repl = onefold.repl()
    run(repl, start("127.0.0.1", port))

    def connections(count):
        return [stack.enter_context(socket.create_connection(("127.0.0.1", port), 30)) for _ in range(count)]

    with contextlib.ExitStack() as stack:
        assert list(map(reply_on, connections(300))) == ["hello!"] * 300

    resource.prlimit(repl.pid, resource.RLIMIT_NOFILE, (256, 256))
    wait_until(lambda: len(os.listdir(f"/proc/{repl.pid}/fd")) < 200)
    with contextlib.ExitStack() as stack:
        assert len(connections(400)) == 400
    assert wait_until(lambda: reply_from("127.0.0.1", port)) == "hello!"


def test_a_port_that_was_taken_is_served_once_it_is_free(onefold, run):
    [port] = free_ports(1)
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", port))
        run(onefold.repl(), start("127.0.0.1", port))
        assert reply_from("127.0.0.1", port) is None
    assert wait_until(lambda: reply_from("127.0.0.1", port)) == "hello!"
