"""Decisions go by fields, and not by wording: neither a provider's nor our own."""

import signal

import pytest
from harness import finish
from isolation import WINDOWS
from loopback import Http, wait_until
from script import Error, bash, edit, read, write

NOTES = [
    "[... line cut; use bash for the rest]",
    "[Lines 1-2. Use offset=3 for more.]",
    "[A background process is still running. Its output goes to nowhere]",
    "[Interrupted by the user.]",
    "[exit status 1]",
    "Refused: this needs the user's approval",
    "The user refused this.",
    "Duplicate tool call detected",
]


def marks(run):
    """The fields that are set, for each result."""
    results = run.of_type("ToolResult")
    return [{name for name in ("error", "refused", "interrupted") if result[name]} for result in results]


def test_a_result_says_whether_it_was_refused(onefold, server):
    onefold.write("unread.txt", "old")
    changing = bash("echo x >> a")
    failing = [read("missing"), edit("a", "absent", "y"), bash("exit 1")]
    refused = [changing, read("../outside"), write(".env"), write("unread.txt")]  # the first is a repeat
    server.script = [[write("a"), *failing, changing, *refused]]
    run = onefold.run("-p", "Go", "--json", "--no-sandbox")
    assert marks(run) == [set(), *[{"error"}] * 3, set(), *[{"error", "refused"}] * 4]


@pytest.mark.skipif(WINDOWS, reason="needs POSIX signals")
def test_a_result_says_whether_it_was_interrupted(onefold, server):
    server.script = [[write("a"), bash("touch began; sleep 600"), write("b")]]
    process = onefold.start("-p", "Go", "--json", "--no-sandbox")
    wait_until((onefold.work / "began").exists)
    process.send_signal(signal.SIGINT)
    assert marks(finish(process)) == [set(), *[{"error", "interrupted"}] * 2]


@pytest.mark.parametrize(
    ("error", "code", "advice"),
    [
        (Error(429, "Too many requests; try again soon", code="insufficient_quota"), 1, "no credit left"),
        (Error(400, "Check your API key", code="model_not_found"), 2, "does not serve the model"),
        (Error(400, "The model was not found for this user", code="invalid_api_key"), 2, "rejected the API key"),
        (Error(400, "Usage limits exceeded", code="context_length_exceeded"), 1, "does not fit"),
    ],
    ids=["credit", "model", "key", "overflow"],
)
def test_an_error_is_judged_by_its_code_though_its_wording_misleads(onefold, server, error, code, advice):
    server.script = lambda _request: error
    run = onefold.run("-p", "Hi", wire="chat")
    assert run.code == code and advice in run.stderr


@pytest.mark.parametrize("message", ["Unsupported parameter.", "Unlike stream_options, this is not supported."])
def test_the_field_that_an_error_s_param_names_is_the_one_left_out(onefold, server, message):
    server.script = [Http(400, {"error": {"message": message, "param": "reasoning_effort"}})]
    assert onefold.run("-p", "Hi", "--model", "house-model", "--effort", "low", wire="chat").code == 0
    refused, accepted = server.requests
    assert refused.body.keys() - accepted.body.keys() == {"reasoning_effort"} and "stream_options" in accepted.body


def test_a_file_that_quotes_our_notes_is_read_shown_and_replaced_like_any_other(onefold, server):
    text = "\n".join(NOTES)
    onefold.write("notes.txt", text)
    server.script = [[read("notes.txt"), bash("cat notes.txt")], write("notes.txt", "new")]
    run = onefold.run("-p", "Go", "--json", "--no-sandbox")
    assert server.requests[1].results == [text, text]
    assert (run.code, marks(run), onefold.read("notes.txt")) == (0, [set()] * 3, "new")
