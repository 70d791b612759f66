"""The fixtures. Each one's module, in support/, shows its use.

onefold   the real program in scratch folders (harness.py, terminal.py)
server    the scripted model that `onefold` talks to (server.py, script.py, transcript.py, strictness.py)
wire      runs the test once on each wire
sink      a stand-in for Langfuse, with tracing turned on in `onefold` (traces.py)
serve     more scripted models, as other providers: serve(script, key="other")
site      web servers: site({"/page": Http(200, "<p>Hello</p>")}) (loopback.py)
agent     the program as a module, for tests of pure functions
"""

import importlib.util
import sys

import pytest
from harness import SOURCE, Onefold, install
from isolation import in_namespace, isolate, remove, scratch_folder
from loopback import Site
from server import ScriptedModel
from skips import report_skips
from traces import TraceSink
from transcript import WIRES

SERVERS = pytest.StashKey[list]()

isolate()


def pytest_report_header():
    return "network: " + ("loopback only" if in_namespace() else "no namespace, so proxy variables lead to a dead port")


def pytest_terminal_summary(terminalreporter):
    report_skips(terminalreporter)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Fail a test whose servers refused a request or crashed, and name that as the cause if it failed anyway."""

    def problems():
        return "\n".join(problem for server in item.stash.get(SERVERS, []) for problem in server.problems())

    try:
        result = yield
    except Exception as error:
        if problems():
            error.add_note(problems())
        raise
    if problems():
        pytest.fail(problems(), pytrace=False)
    return result


@pytest.fixture
def watch(request):
    """Ties a server to the test: its problems fail the test, and it closes afterwards."""

    def add(server):
        request.node.stash.setdefault(SERVERS, []).append(server)
        request.addfinalizer(server.close)
        return server

    return add


@pytest.fixture
def server(watch):
    return watch(ScriptedModel())


@pytest.fixture
def serve(watch):
    def start(script=(), **settings):
        other = watch(ScriptedModel(script, **settings))
        other.account = settings.get("account", other.url)
        return other

    return start


@pytest.fixture
def site(watch):
    return lambda routes=None: watch(Site(routes))


@pytest.fixture
def sink(watch):
    return watch(TraceSink())


@pytest.fixture(params=WIRES)
def wire(request):
    return request.param


@pytest.fixture(scope="session")
def program():
    folder = scratch_folder()
    yield install(SOURCE, folder)
    remove(folder)


@pytest.fixture(scope="session")
def agent(program):
    if "agent" not in sys.modules:
        spec = importlib.util.spec_from_file_location("agent", program)
        sys.modules["agent"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["agent"])
    return sys.modules["agent"]


@pytest.fixture
def onefold(request, program, server):
    harness = Onefold(program, scratch_folder(), server)
    if "wire" in request.fixturenames:
        harness.wire = request.getfixturevalue("wire")
    if "sink" in request.fixturenames:
        harness.env |= request.getfixturevalue("sink").env
    yield harness
    harness.close()
    remove(harness.base)
