"""Replies as real servers and odd gateways send them, read through the real SDKs."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from isolation import WINDOWS
from script import CAPTURES, Call, Error, Reply, bash, call, capture, raw_stream

APIS = {"anthropic": "messages", "openai": "chat"}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(40)

posix = pytest.mark.skipif(WINDOWS, reason="runs POSIX commands in a sandbox")


def captured(api, case):
    names = sorted(path.name for path in CAPTURES.glob(f"*.{api}.{case}.*"))
    assert names
    return [capture(name) for name in names]


def chat_stream(*pieces):
    choices = [*({"delta": {"tool_calls": [piece]}} for piece in pieces), {"delta": {}, "finish_reason": "stop"}]
    lines = [": a comment", *(f"data: {json.dumps({'choices': [choice]})}" for choice in choices), "data: [DONE]", ""]
    return raw_stream("\n\n".join(lines).encode())


@pytest.mark.parametrize("api", APIS)
@posix
def test_captured_calls_run(onefold, server, api):
    onefold.write("config.ini", "port = 8123")
    steps = [step for reply in captured(api, "tool_call") for step in (reply, bash("echo $RANDOM"))]
    results = onefold.results(*steps, wire=APIS[api])
    assert len(results) == 6 and all("port = 8123" in result for result in results[::2])


@pytest.mark.parametrize("api", APIS)
def test_captured_calls_that_were_cut_off_do_not_run(onefold, server, api):
    llamacpp, ollama, embedded = captured(api, "tool_call_truncated")
    results = onefold.results(llamacpp, ollama, bash("echo between"), embedded, wire=APIS[api])
    assert ["cut off" in result for result in results] == [True, False, True]
    assert "cut off by the output limit" in server.requests[2].texts("user")[-1]  # Ollama drops the call itself


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize(
    ("case", "code", "advice"),
    [
        ("tools_unsupported.400", 2, "cannot call tools"),
        ("unknown_model.404", 2, "does not serve the model"),
        ("context_overflow.400", 1, "does not fit"),
    ],
)
def test_captured_errors_are_explained(onefold, server, api, case, code, advice):
    server.fallback = captured(api, case)[0]
    run = onefold.run("-p", "Hi", wire=APIS[api])
    assert run.code == code and advice in run.stderr and len(server.requests) <= 2


@pytest.mark.parametrize("api", APIS)
def test_captured_replies_that_are_empty_and_cut_off_are_carried_on(onefold, server, api):
    server.script = [*captured(api, "unknown_model.200"), "The answer."]
    assert onefold.run("-p", "Hi", wire=APIS[api]).stdout == "The answer.\n"


@posix
def test_parallel_calls_stay_apart_whatever_their_indexes_and_ids(onefold):
    cases = [(indexes, ids) for indexes in ([0, 0], [None, None], [1, 2], [0, 1]) for ids in (None, "", "same")]
    steps = [
        Reply(calls=[Call("bash", {"command": f"echo {number}{side}"}, ids) for side in "ab"], indexes=indexes)
        for number, (indexes, ids) in enumerate(cases)
    ]
    assert onefold.results(*steps, wire="chat") == [f"{number}{side}" for number in range(len(cases)) for side in "ab"]


@posix
def test_a_gateway_that_repeats_the_name_in_every_piece_makes_one_call(onefold):
    pieces = ["", '{"command": "echo {a}', '{b}"}', ""]
    stream = chat_stream(*({"index": 0, "function": {"name": "bash", "arguments": piece}} for piece in pieces))
    assert onefold.results(stream, wire="chat") == ["{a}{b}"]


@posix
def test_interleaved_calls_are_put_together_by_index(onefold):
    start = {"name": "bash", "arguments": '{"command": "echo '}
    starts = [{"index": index, "id": f"id{index}", "function": start} for index in (0, 1)]
    ends = [{"index": index, "id": "", "function": {"arguments": f'{index}"}}'}} for index in (0, 1)]
    assert onefold.results(chat_stream(*starts, *ends), wire="chat") == ["0", "1"]


def test_a_call_cut_by_the_output_limit_writes_nothing_even_when_mislabelled(onefold, server, wire):
    half = Call("write_file", '{"path": "big.txt", "content": "one\\ntw')
    cut, _, mislabelled = onefold.results(
        Reply(calls=[half], stop="length"), bash("true"), Reply(calls=[half], stop="end")
    )
    assert "first part" in cut and "split" in mislabelled
    assert not (onefold.work / "big.txt").exists()
    assert server.requests[-1].calls[0].arguments == {}


@posix
def test_odd_ids_become_legal_and_then_stay_the_same(onefold, server, wire):
    ids = ["functions.bash:0", "functions.bash:0", "x" * 80, "", "twice", "twice"]
    results = onefold.results(*(Call("bash", {"command": f"echo {n}"}, name) for n, name in enumerate(ids)))
    assert results == list("012345")
    assert all(len(part.id) <= 40 for part in server.requests[-1].calls)
    assert server.requests[-1].extends(server.requests[-2])


@posix
def test_blank_text_and_silent_commands_leave_no_empty_block(onefold, server, wire):
    steps = [Reply(" \n", [bash("true")], thinking=""), Reply("", [bash("echo ' '")]), Reply("\n", thinking="Hmm")]
    assert onefold.results(*steps) == ["(no output)"] * 2
    assert server.requests[-1].texts("assistant") == []


def test_values_that_json_cannot_carry_reach_no_request_log_or_screen(onefold, server, wire):
    server.script = [
        Reply("half \ud83d", [Call("bash", '{"command": "echo \\ud83d"}')], thinking="\udc00"),
        Call("bash", '{"command": "true", "timeout": 1e999}'),
        "end \ud83d",
    ]
    server.strict = False  # its signature would be of the text before it was cleaned
    run = onefold.run("-p", "Go")
    assert run.code == 0 and run.stdout == "end \ufffd\n"
    [log] = onefold.data.glob("conversations/*/*.jsonl")
    for data in (log.read_bytes(), server.requests[-1].raw):
        assert "\ufffd" in data.decode() and not re.search(rb"[^\\]\\ud", data) and b"Infinity" not in data


def test_an_image_is_known_by_its_bytes_and_a_refused_one_becomes_a_note(onefold, server, wire):
    onefold.copy_program(alone=True)  # the documents plug-in would not send it
    onefold.write("page.png", "<html>Not found</html>")
    onefold.write("real.png", PNG)
    reads = [call("read_file", path=name) for name in ("page.png", "real.png")]
    onefold.results(*reads, Error(400, "Could not process image"), bash("true"))
    assert [len(request.of_kind("image")) for request in server.requests] == [0, 0, 1, 0, 0]
    assert "Not found" in server.requests[-1].results[0] and "refused this image" in server.requests[-1].results[1]


def test_refused_thinking_is_dropped_once_and_the_turn_goes_on(onefold, server, wire):
    refused = Error(400, "The `thinking` block's signature is bound to a different conversation")
    model = {"MODEL_ID": "glm-5.4"} if wire == "chat" else {}
    onefold.results(Reply(calls=[bash("true")], thinking="Mine"), refused, bash("echo on"), env=model)
    assert [len(request.of_kind("thinking")) for request in server.requests] == [0, 1, 0, 0]


def test_thinking_is_turned_off_when_a_model_cannot_think_in_the_middle_of_anothers_turn(onefold, server):
    refused = Error(400, "When `thinking` is enabled, a final `assistant` message must start with a thinking block")
    onefold.results(bash("true"), refused, args=["--model", "claude-haiku-4-5", "--effort", "low"])
    assert ["thinking" in request.body for request in server.requests] == [True, True, False]


MESSAGES = st.lists(st.dictionaries(st.sampled_from(["role", "content"]), st.sampled_from(["", "a", '"]}', "中\n"])))


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.sampled_from(["messages", "input"]), MESSAGES), max_size=5))
def test_a_request_is_encoded_the_same_whatever_came_before_it(agent, requests):
    encoder = agent.BodyEncoder()
    for name, messages in requests:
        body = {"model": "any", name: messages, "response_format": {"of": []}}
        assert json.loads(encoder.encode(body)) == body


def test_a_lone_surrogate_is_replaced_in_a_request(agent):
    body = {"system": "\udc80", "messages": [{"content": "a\ud83d"}]}
    assert json.loads(agent.BodyEncoder().encode(body)) == {"system": "\ufffd", "messages": [{"content": "a\ufffd"}]}
