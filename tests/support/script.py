"""The words in which a test writes what the model does. They are the same for every wire.

server.script = [
    bash("ls"),                                                   # one call
    [call("read_file", path="a"), call("read_file", path="b")],   # two calls in one reply
    Reply("Let me see.", [bash("pwd")], thinking="Where am I?"),
    Call("write_file", '{"path": "a", "cont', id="odd:id"),       # raw arguments and a chosen id
    Error(429, "Slow down", {"Retry-After": "1"}),
    Reply("Half of this arrives", fault="reset"),
    capture("ollama-0.24.0.openai.tool_call.200.sse"),
    lambda request: f"You said {request.results[-1]}",            # computed from the request
    "All done.",
]
"""

import json
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from loopback import Http

CAPTURES = Path(__file__).with_name("captures")
HTML_PAGE = Http(200, "<!doctype html><html><head><title>Gateway</title></head><body>Sign in</body></html>")


@dataclass
class Call:
    name: str
    arguments: dict | str = field(default_factory=dict)  # text is sent as it is, so it can be broken JSON
    id: str | None = None  # None: a fresh legal id. "": no id at all.

    @property
    def json(self):
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments)


@dataclass
class Usage:
    """Counts that do not overlap. Each wire reports them in its own way."""

    input: int | None = None  # uncached input; None: estimated from the request
    output: int = 20
    cache_read: int = 0
    cache_write: int = 0


@dataclass
class Reply:
    """One streamed reply.

    `stop` is "end", "tools", "length" or "refusal" in the wire's own word, or any other word as it is.

    `fault` strikes after `after` events, by default halfway through the last text or call:
    "reset" drops the socket, "eof" ends the body cleanly, "error" sends an error event, "stall" goes silent and
    "keepalive" sends only pings. `gate` holds the stream at that same point until it is set.
    """

    text: str = ""
    calls: Sequence[Call] = ()
    thinking: str | None = None
    stop: str | None = None
    usage: Usage | None = field(default_factory=Usage)  # None: no usage is reported
    before: Callable[[], object] | None = None  # runs before the reply, as a person beside the agent would
    delay: float = 0  # seconds before the first byte
    pace: float = 0  # seconds between events
    piece: int | None = None  # characters in each delta; None: two halves
    fault: str | None = None
    gate: threading.Event | None = None
    after: int | None = None
    error: tuple[str, str] = ("overloaded_error", "Overloaded")  # type and message for fault="error"
    signed: bool = True  # False: thinking comes without a signature, as from local servers
    thinking_field: str = "reasoning_content"  # Chat Completions; Ollama and OpenRouter use "reasoning"
    indexes: Sequence[int | None] | None = None  # Chat Completions: each call's index, None to leave it out


@dataclass
class Error:
    """An HTTP error in the shape of the wire that was asked. For any other body, use Http."""

    status: int
    message: str = "Scripted error"
    headers: dict = field(default_factory=dict)
    code: str | None = None


def call(name, /, **arguments):
    return Call(name, arguments)


def bash(command, **arguments):
    return call("bash", command=command, **arguments)


def read(path, **options):
    return call("read_file", path=path, **options)


def write(path, content="x", **options):
    return call("write_file", path=path, content=content, **options)


def edit(path, old, new, **options):
    return call("edit_file", path=path, old_text=old, new_text=new, **options)


def raw_stream(data):
    """These exact bytes as an event stream."""
    return Http(200, data, {"content-type": "text/event-stream"})


def capture(name):
    """Replay a file of tests/captures, whose name ends in the status and the format."""
    status, suffix = name.split(".")[-2:]
    kind = "text/event-stream" if suffix == "sse" else "application/json"
    return Http(int(status), (CAPTURES / name).read_bytes(), {"content-type": kind})


def resolve(step, request):
    """One step of a script as a Reply, an Error or an Http."""
    if callable(step):
        return resolve(step(request), request)
    if isinstance(step, str):
        return Reply(step)
    if isinstance(step, Call):
        return Reply(calls=[step])
    if isinstance(step, list | tuple):
        return Reply(calls=step)
    if not isinstance(step, Reply | Error | Http):
        raise TypeError(f"Not a step of a script: {step!r}")
    return step
