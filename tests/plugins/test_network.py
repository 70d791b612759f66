"""Under bubblewrap, commands reach the hosts that the person allows, and no others."""

import base64
import contextlib
import hashlib
import os
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import pytest
from loopback import Connection, Http, Site, wait_until
from sandboxes import QUESTION, answer, commands, each_user, failed, linux_only, python, use
from script import bash
from terminal import CTRL_C

pytestmark = linux_only
PASSWORD = "Zq81/vXk2@pL0w"
LOGIN = "ann:Zq81%2FvXk2%40pL0w"


class Host(Site):
    """A site on an address that is not the sandbox's own. By default it says where it is."""

    def __init__(self, address, routes=None):
        self.address = address
        super().__init__({"/": Http(200, f"at {address}\n"), **(routes or {})})
        self.url = f"http://{address}:{self.port}"

    def server_bind(self):
        self.server_address = (self.address, 0)
        super().server_bind()


def splice(one, other):
    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    back = threading.Thread(target=copy, args=(other, one), daemon=True)
    back.start()
    copy(one, other)
    back.join()


class CompanyConnection(Connection):
    """Speaks SOCKS5 or HTTP. Every name leads to the server's one `origin`."""

    def handle(self):
        if self.rfile.peek(1)[:1] != b"\5":
            return super().handle()
        take = self.rfile.read
        take(take(2)[1])
        self.wfile.write(b"\5\2")
        name, password = take(take(2)[1]), take(take(1)[0])
        self.wfile.write(b"\1\0")
        host, port = take(take(5)[4]).decode(), int.from_bytes(take(2))
        self.lead_on(f"SOCKS {host}:{port}", name + b":" + password, b"\5\0\0\1" + bytes(6))

    def login(self):
        return base64.b64decode(self.headers.get("Proxy-Authorization", "").removeprefix("Basic "))

    def lead_on(self, what, login, greeting=b"", request=b""):
        self.server.seen.append((what, login.decode()))
        self.close_connection = True
        with socket.create_connection(self.server.origin.server_address) as origin:
            self.wfile.write(greeting)
            origin.sendall(request)
            splice(self.connection, origin)

    def do_CONNECT(self):
        self.lead_on(f"CONNECT {self.path}", self.login(), b"HTTP/1.1 200 OK\r\n\r\n")

    def do_GET(self):
        request = f"GET {urlsplit(self.path).path} HTTP/1.0\r\n\r\n"
        self.lead_on(f"GET {self.path}", self.login(), request=request.encode())


class Echo(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"greeting " + self.rfile.read())


@pytest.fixture(autouse=True)
def bubblewrap(onefold):
    use(onefold, "bubblewrap")


@pytest.fixture
def host(watch):
    return lambda last=2, routes=None: watch(Host(f"127.0.0.{last}", routes))


@pytest.fixture
def company(site, host):
    proxy = site()
    proxy.RequestHandlerClass, proxy.origin, proxy.seen = CompanyConnection, host(9), []
    return proxy


def curl(*words):
    return " ".join(["curl -sS --fail-with-body", *words])


def allowing(*hosts):
    return [f"--allow-host={host}" for host in hosts]


def turn(repl, server, *steps, replies=()):
    """The results of one turn, in which the person is asked exactly so often."""
    server.script = steps
    repl.submit("Go")
    for reply in replies:
        answer(repl, reply)
    repl.wait_for_prompt()
    return server.requests[-1].results[-len(steps) :]


@each_user
def test_a_new_host_asks_once_and_yes_holds_for_the_run_and_always_lasts(onefold, server, host, user):
    first, second = host(2), host(3)
    many = curl("-Z --parallel-immediate", f"'{first.url}/?[1-30]'")
    server.script = [bash(many), bash(curl(second.url))]
    repl = onefold.repl(user=user, columns=200)
    repl.submit("Go")
    repl.wait_for(QUESTION)
    assert not first.sockets
    assert f"Allow commands to reach 127.0.0.2?\n  │ {many}\n" in answer(repl, "y")
    assert "[a] always: 127.0.0.3" in answer(repl, "a")
    repl.wait_for_prompt()
    assert [result.count("at 127") for result in server.requests[-1].results] == [30, 1]
    assert turn(repl, server, bash(curl(first.url))) == ["at 127.0.0.2"]
    assert repl.exit() == 0

    refused, kept = commands(onefold, curl(first.url), curl(second.url), user=user)
    assert "403" in refused and "blocked 127.0.0.2" in refused and "--allow-host 127.0.0.2" in refused
    assert kept == "at 127.0.0.3"


def test_a_refusal_reaches_the_model_and_holds_until_the_next_message(onefold, server, host):
    far = host()
    repl = onefold.repl()
    steps = bash(curl(far.url)), bash(curl("-p", far.url))
    for result in turn(repl, server, *steps, replies=["use the mirror"]):
        assert "[The sandbox blocked 127.0.0.2. The user refused: use the mirror]" in result
    assert not far.sockets
    assert turn(repl, server, steps[0], replies=["y"]) == ["at 127.0.0.2"]


def test_the_wait_for_an_answer_does_not_count_against_the_timeout(onefold, server, host):
    """The command itself tells when it has outlived its timeout."""
    far = host()
    line = f"{curl(far.url)} & sleep 3.5; touch overdue; wait; sleep 0.3"
    server.script = [bash("true"), bash(line, timeout=3)]
    repl = onefold.repl()
    repl.submit("Go")
    repl.wait_for(QUESTION)
    wait_until((onefold.work / "overdue").exists)
    answer(repl, "y")
    repl.wait_for_prompt()
    assert server.requests[-1].results[-1] == "at 127.0.0.2"


def test_ctrl_c_at_the_question_allows_nothing_and_the_next_turn_asks_afresh(onefold, server, host):
    far = host()
    server.script = [bash(curl("-Z --parallel-immediate", f"'{far.url}/?[1-8]'"))]
    repl = onefold.repl()
    repl.submit("Go")
    repl.wait_for(QUESTION)
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    assert not far.sockets
    assert turn(repl, server, bash(curl(far.url)), replies=["y"]) == ["at 127.0.0.2"]


def test_a_job_that_reaches_out_between_turns_is_refused_and_the_next_turn_asks(onefold, server, host):
    far = host()
    repl = onefold.repl()
    os.mkfifo(onefold.work / "go")
    turn(repl, server, bash(f"(read <go; {curl(far.url)} >got; touch done) &>/dev/null &"))
    onefold.write("go", "\n")
    wait_until((onefold.work / "done").exists)
    assert "No turn was running" in onefold.read("got") and not far.sockets
    assert turn(repl, server, bash(curl(far.url)), replies=["y"]) == ["at 127.0.0.2"]


def test_what_a_name_and_a_wildcard_cover(onefold, company):
    allowed = ["one.test", "one.test:8080", "ONE.test.", "a.many.test", "a.b.many.test", "url.test"]
    refused = ["a.one.test", "many.test", "toomany.test", "a.many.test.other.test", "one.test@two.test"]
    results = commands(
        onefold,
        *(curl(f"http://{name}/") for name in allowed + refused),
        args=allowing("One.Test", "*.many.test", "https://url.test:8443/simple/"),
        env={"http_proxy": company.url},
    )
    assert results[: len(allowed)] == ["at 127.0.0.9"] * len(allowed)
    for name, result in zip(refused, results[len(allowed) :], strict=True):
        assert f"--allow-host {name.rpartition('@')[2]}" in result
    assert len(company.seen) == len(allowed)


@pytest.mark.parametrize(
    "value", ["", "*", "a.test,b.test", "localhost", "127.0.0.1", "localhost:99999", "10.0.0.0/8", ":::"]
)
def test_a_host_that_could_never_match_is_a_usage_error(onefold, value):
    run = onefold.run("-p", "Go", *allowing(value))
    assert run.code == 2 and f"name, *.name or localhost:PORT, not {value!r}" in run.stderr


@each_user
def test_a_local_service_is_allowed_by_its_port_for_any_protocol(onefold, site, user):
    database, other = site(), site({"/": Http(200, "private")})
    database.RequestHandlerClass = Echo
    talk = f"import socket; s = socket.create_connection(('localhost', {database.port}))\n"
    talk += "s.sendall(b'raw'); s.shutdown(1); print(s.makefile().read())"
    names = ("localhost", "0.0.0.0", "app.localhost")
    proxied = [curl("--noproxy ''", f"http://{name}:{other.port}/") for name in names]
    args = allowing(f"localhost:{database.port}")
    raw, *refused = commands(onefold, python(talk), curl(other.url), *proxied, args=args, user=user)
    assert raw == "greeting raw" and not other.sockets
    assert all(failed(result) and f"--allow-host localhost:{other.port}" in result for result in refused)


def test_without_the_proxy_not_even_an_allowed_host_is_reachable(onefold, host):
    far = host()
    raw = python(f"import socket; socket.create_connection({far.server_address})")
    results = commands(onefold, curl("--noproxy '*'", far.url), raw, args=allowing("127.0.0.2"))
    assert all(map(failed, results)) and not far.sockets


@each_user
def test_plain_http_and_tunnels_carry_everything_intact(onefold, host, user):
    large = os.urandom(12_000_000)
    digest = hashlib.sha256(large).hexdigest()
    onefold.write("large", large)
    summed = {"/sum": lambda request: Http(200, hashlib.sha256(request.raw).hexdigest())}
    far = host(2, {"/large": Http(200, large), **summed})
    *sums, head, _ = commands(
        onefold,
        curl(f"{far.url}/large | sha256sum"),
        curl("-p", f"{far.url}/large | sha256sum"),
        curl("--data-binary @large", f"{far.url}/sum"),
        curl("--data-binary @large -H 'Transfer-Encoding: chunked'", f"{far.url}/sum"),
        curl("--data-binary @large -p", f"{far.url}/sum"),
        curl("-I", f"{far.url}/large"),
        curl("-H 'Host: other.test' -U me:mine", f"'{far.url}/?a=1'"),
        args=allowing("127.0.0.2"),
        user=user,
    )
    assert [result[:64] for result in sums] == [digest] * 5 and f"length: {len(large)}" in head
    last = far.log[-1]
    assert last.headers["host"] == f"127.0.0.2:{far.port}" and last.query == {"a": "1"}
    assert not [name for name in last.headers if name.startswith("proxy")]


KEEP_ALIVE = """
import http.client, os, sys
proxy = http.client.HTTPConnection(os.environ["http_proxy"].removeprefix("http://"))
for url in sys.argv[1:]:
    proxy.request("POST", url, b"x" * 3_000_000, {"Host": "any"})
    response = proxy.getresponse()
    print(response.status, response.read().decode()[:12].strip())
"""


def test_each_request_on_a_kept_connection_is_judged_by_itself(onefold, host):
    hosts = host(2), host(3), host(4)
    urls = [f"{far.url}/" for far in hosts] + ["/", "http://127.0.0.2:port/", "ftp://127.0.0.2/"]
    line = f"{python(KEEP_ALIVE)} {' '.join(urls)}"
    [result] = commands(onefold, line, args=allowing("127.0.0.2", "127.0.0.3"))
    expected = ["200 at 127.0.0.2", "200 at 127.0.0.3", "403 Refused: com", *["400 This is the"] * 3]
    assert result.split("\n")[:6] == expected
    assert [len(far.log) for far in hosts] == [1, 1, 0]


def test_an_allowed_host_that_is_down_is_not_blamed_on_the_sandbox(onefold, host):
    with socket.socket() as down:
        down.bind(("127.0.0.2", 0))
        place = f"127.0.0.2:{down.getsockname()[1]}"
        lines = curl(f"http://{place}/"), curl(f"https://{place}/")
        results = commands(onefold, *lines, args=allowing("127.0.0.2"))
    for result in results:
        assert "502" in result and f"{place} is allowed, but cannot be reached: Connection refused" in result
        assert "access=" not in result


@pytest.mark.parametrize(
    ("scheme", "seen"),
    [
        ("http", ["GET http://one.test/", "CONNECT one.test:81"]),
        ("socks5h", ["SOCKS one.test:80", "SOCKS one.test:81"]),
    ],
)
def test_a_company_proxy_is_used_and_its_password_stays_outside(onefold, server, company, host, scheme, seen):
    near = host(2), host(3), host(17)
    url = f"{scheme}://{LOGIN}@127.0.0.1:{company.port}"
    env = dict.fromkeys(("HTTP_PROXY", "https_proxy", "ftp_proxy", "PIP_PROXY"), url)
    env["NO_PROXY"] = f"localhost,127.0.0.1, 127.0.0.2,127.0.0.3:{near[1].port},127.0.0.16/28,ne.test"
    env["MAVEN_OPTS"] = f"-Xmx1g -Dhttps.proxyPassword={PASSWORD}"
    *results, _ = commands(
        onefold,
        curl("http://one.test/"),
        curl("-p http://one.test:81/"),
        *(curl(far.url) for far in near),
        "env >seen",
        args=allowing("one.test", *(far.address for far in near)),
        env=env,
    )
    assert results == [f"at 127.0.0.{last}" for last in (9, 9, 2, 3, 17)]
    assert company.seen == [(what, f"ann:{PASSWORD}") for what in seen]
    assert "vXk2" not in onefold.read("seen") and "-Xmx1g" in onefold.read("seen")
    assert not [request for request in server.requests if b"vXk2" in request.raw]


def test_under_landlock_an_install_fails_at_once_and_one_question_grants_all(onefold, server, host):
    use(onefold, "landlock")
    first, second = host(2), host(3)
    server.script = [
        bash(f"echo retries $PIP_RETRIES $npm_config_fetch_retries; {curl(first.url)}"),
        bash(curl(first.url), access="network"),
        bash(curl(second.url)),
    ]
    repl = onefold.repl(columns=200)
    repl.submit("Go")
    assert "Allow the whole network, local services too" in answer(repl, "y")
    repl.wait_for_prompt()
    blocked, *reached = server.requests[-1].results
    assert "retries 0 0" in blocked and 'access="network"' in blocked
    assert reached == ["at 127.0.0.2", "at 127.0.0.3"]


def test_a_lone_agent_names_the_missing_folder(onefold):
    folder = onefold.copy_program(alone=True).with_name("onefold_plugins")
    run = onefold.run("-p", "Go", "--allow-host", "one.test")
    assert run.code == 2 and f"there is no {folder}" in run.stderr
    assert f"there is no {folder}" in onefold.repl(columns=300).ask("/jobs")
