"""Error bodies as providers and gateways really send them, and what each is taken for."""

import json

import pytest
from extending import plug_in
from loopback import Http
from noise import noise
from script import Reply, raw_stream, read, write
from streams import encode

WINDOW = 1_000_000
QUOTA = "You exceeded your current quota, please check your plan and billing details."


@pytest.fixture(autouse=True)
def large_model(onefold):
    onefold.wire = "chat"
    onefold.env |= {"MODEL_WINDOWS": f"gpt-4o-mini={WINDOW}", "ONEFOLD_BACKOFF_SECONDS": 0.001}


def error(status, message, /, **fields):
    return Http(status, {"error": {"message": message, **fields}})


def from_openrouter(inner):
    metadata = {"raw": json.dumps(inner.body), "provider_name": "Upstream"}
    return error(inner.status, "Provider returned error", code=inner.status, metadata=metadata)


def from_litellm(inner, status=None):
    status = status or inner.status
    message = (
        f"litellm.BadRequestError: AnthropicException - {json.dumps(inner.body)}\n\n"
        "LiteLLM: model group 'claude-haiku-4-5-20251001' failed with the error above. "
        "No fallback was attempted."
    )
    return error(status, message, type="invalid_request_error", param=None, code=str(status))


def in_the_stream(response):
    return raw_stream(encode(response.body))


def cases(name, table):
    return pytest.mark.parametrize(name, table.values(), ids=table)


def window_after(run):
    assert run.code == 0
    return run.of_type("Reply")[-1]["window"]


# --- Too many tokens

STATED = [
    "prompt is too long: 213462 tokens > 131072 maximum",
    "Requested token count exceeds the model's maximum context length of 131072 tokens",
    "Input length (265330) exceeds model's maximum context length (131072).",
    "The input token count (1196265) exceeds the maximum number of tokens allowed (131072)",
    "This model's maximum prompt length is 131072 but the request contains 537812 tokens",
    "Input length 140000 exceeds the maximum allowed input length of 131072 tokens.",
    "The input (140000 tokens) is longer than the model's context length (131072 tokens).",
    "prompt token count of 140000 exceeds the limit of 131072",
    "Your request exceeded model token limit: 131072 (requested: 140000)",
    "Prompt has 140,000 tokens, but the configured context size is 131,072 tokens",
    "Prompt contains 140000 tokens and 0 draft tokens, too large for model with 131072 maximum context length",
]
UNSTATED = {
    "z.ai": error(400, "Prompt too long", code="1261"),
    "z.ai, unwrapped": Http(400, {"code": "1261", "message": "Prompt exceeds max length"}),
    "z.ai, older": error(400, "tokens in request more than max tokens allowed"),
    "minimax": error(400, "invalid params, context window exceeds limit (2013)"),
    "ollama": error(400, "prompt too long; exceeded max context length by 1200 tokens"),
    "bedrock": error(400, "Input is too long for requested model."),
    "groq": error(400, "Please reduce the length of the messages or completion."),
    "generic": error(400, "Token limit exceeded"),
    "generic, too": error(400, "Too many tokens (request id: 2027010)"),
    "litellm": from_litellm(error(400, "Prompt too long", code="1261")),
    "openrouter": from_openrouter(error(400, "Prompt exceeds max length", code="1261")),
}


@pytest.mark.parametrize("message", STATED)
def test_a_window_that_the_error_states_is_learned(onefold, server, message):
    server.script = [error(400, message)]
    assert window_after(onefold.run("-p", "Hi", "--json")) == 131072


def test_a_window_need_not_be_a_round_number(onefold, server):
    message = "This model's maximum context length is 16385 tokens. However, your messages resulted in 17000 tokens."
    server.script = [error(400, message, code="context_length_exceeded")]
    assert window_after(onefold.run("-p", "Hi", "--json")) == 16385


@cases("overflow", UNSTATED)
def test_an_overflow_makes_room_and_no_other_number_becomes_the_window(onefold, server, overflow):
    for number in range(6):
        onefold.write(f"{number}.log", f"a line of the file number {number}\n" * 300)
    steps = iter([*(read(f"{number}.log") for number in range(6)), overflow])
    server.script = lambda request: next(steps, "Done.") if request.tools else "A summary."
    window = window_after(onefold.run("-p", "Read them", "--json"))
    refused = server.requests[6]
    assert server.requests[-1].tokens < refused.tokens * 0.7
    assert refused.tokens / 2 < window < refused.tokens * 2


OTHER_LENGTHS = {
    "an id": error(
        400,
        "Invalid 'messages[2].tool_calls[0].id': string too long. Expected a string with maximum length 40.",
        code="string_above_max_length",
        param="messages[2].tool_calls[0].id",
    ),
    "an id, with no code": error(400, "tool call id is too long, the maximum length is 40"),
    "the reply": error(400, "max_tokens: 16384 exceeds the output token limit of 8192"),
}


@cases("refusal", OTHER_LENGTHS)
def test_a_limit_on_something_else_costs_neither_window_nor_history(onefold, server, refusal):
    onefold.write("long.txt", "a line of the long file\n" * 300)
    server.script = [read("long.txt"), refusal]
    run = onefold.run("-p", "Read it", "--json")
    assert {reply["window"] for reply in run.of_type("Reply")} == {WINDOW}
    assert onefold.run("-p", "Go on", "--continue").code == 0
    assert server.requests[-1].results == server.requests[1].results


# --- Too many requests

THROTTLES = {
    "bedrock": error(429, "Too many tokens, please wait before trying again."),
    "bedrock, as 400": error(400, "ThrottlingException: Too many tokens, please wait before trying again."),
    "per minute": error(429, "Rate limit reached: token limit exceeded, 30000 tokens per min"),
    "qwen": error(
        429,
        f"{QUOTA} For details, see: https://help.aliyun.com/zh/model-studio/error-code#token-limit",
        type="insufficient_quota",
        code="insufficient_quota",
    ),
    "qwen, abroad": error(
        429,
        "Allocated quota exceeded, please increase your quota limit. For details, see: "
        "https://www.alibabacloud.com/help/en/model-studio/error-code#token-limit",
        code="insufficient_quota",
    ),
    "openrouter": in_the_stream(from_openrouter(error(429, "Temporarily rate-limited upstream"))),
}
RETRY_INFO = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "38s"}
WAITS = {
    "gemini": Http(429, [error(429, f"{QUOTA}\n{'* Quota exceeded. ' * 30}\nPlease retry in 38.06s.").body]),
    "gemini, in details": error(429, QUOTA, code=429, status="RESOURCE_EXHAUSTED", details=[RETRY_INFO]),
    "openai": error(429, "Limit 30000, Used 29000. Please try again in 38.2s.", code="rate_limit_exceeded"),
    "azure": error(429, "You have exceeded the token rate limit. Please retry after 38 seconds."),
    "milliseconds": error(429, "Please try again in 38200ms."),
    "litellm": from_litellm(error(429, "Please retry in 38.06s.")),
}


def first_wait(onefold):
    """In seconds, without sitting through it."""
    process = onefold.start("-p", "Hi", "--json")
    events = map(json.loads, process.stdout)
    return next(event["seconds"] for event in events if event["type"] == "Retrying")


@cases("throttle", THROTTLES)
def test_a_throttle_is_waited_out_and_changes_nothing(onefold, server, throttle):
    server.script = [throttle]
    assert window_after(onefold.run("-p", "Hi", "--json")) == WINDOW
    assert server.requests[0].raw == server.requests[1].raw


def test_an_empty_account_is_not_retried(onefold, server):
    message = f"{QUOTA} For more information on this error, read the docs."
    server.fallback = error(429, message, type="insufficient_quota", code="insufficient_quota")
    run = onefold.run("-p", "Hi")
    assert run.code == 1 and "no credit left" in run.stderr and len(server.requests) == 1


@cases("throttle", WAITS)
def test_a_wait_named_in_the_body_is_kept(onefold, server, throttle):
    server.script = [throttle]
    assert 38 <= first_wait(onefold) < 42


def test_a_wait_in_minutes_and_seconds_is_added_up(onefold, server):
    server.script = [error(429, "Rate limit reached. Please try again in 1m3.5s.")]
    assert 63.5 <= first_wait(onefold) < 68


# --- Too many bytes

TOO_LARGE = error(413, "Request exceeds the maximum size", type="request_too_large")
BYTE_LIMITS = {
    "anthropic": TOO_LARGE,
    "nginx": Http(413, "<html><title>413 Request Entity Too Large</title></html>"),
    "as 400": error(400, "Upstream request failed: decoded body exceeds 1048576 bytes"),
    "litellm": from_litellm(TOO_LARGE, status=400),
}


def pictures(onefold, count, size):
    for number in range(count):
        onefold.write(f"{number}.png", noise(size, number))
    return [read(f"{number}.png") for number in range(count)]


def play_within(server, limit, refusal, steps):
    steps = iter(steps)
    server.script = lambda request: refusal if len(request.raw) > limit else next(steps, "Done.")


@cases("refusal", BYTE_LIMITS)
def test_at_a_byte_limit_old_images_go_and_the_window_stays(onefold, server, refusal):
    play_within(server, 2**20, refusal, pictures(onefold, 4, 220_000))
    assert window_after(onefold.run("-p", "Look", "--json")) == WINDOW
    assert refusal.status in server.statuses
    assert 1 <= len(server.requests[-1].of_kind("image")) < 4


def test_one_result_over_a_byte_limit_does_not_end_the_conversation(onefold, server):
    onefold.write("long.txt", "a line of the long file\n" * 1000)
    play_within(server, 20_000, TOO_LARGE, [read("long.txt")])
    assert window_after(onefold.run("-p", "Read it", "--json")) == WINDOW
    assert 413 in server.statuses
    assert onefold.run("-p", "Go on", "--continue").stdout == "Done.\n"


def test_forty_images_are_not_all_sent_forty_times(onefold, server):
    """To send each in every later request would take 20 times their size."""
    size = 1_000_000
    server.strict = False  # checking requests this large is slow
    server.script = pictures(onefold, 40, size)
    run = onefold.run("-p", "Look", "--json", wire="messages", timeout=200)
    assert window_after(run) == WINDOW and server.requests[-1].of_kind("image")
    assert sum(len(request.raw) for request in server.requests) < 10 * 40 * size * 4 / 3


# --- Moderation

QWEN = error(400, "Input data may contain inappropriate content.", code="data_inspection_failed")
MODERATIONS = {
    "qwen": QWEN,
    "deepseek": error(400, "Content Exists Risk", code="invalid_request_error"),
    "kimi": error(
        400,
        "The request was rejected because it was considered high risk",
        code=400,
        param="prompt",
        type="content_filter",
    ),
    "glm": error(400, "系统检测到输入或生成内容可能包含不安全或敏感内容", code="1301"),
    "litellm": from_litellm(QWEN),
    "openrouter": from_openrouter(QWEN),
}


def moderate(server, refusal, steps):
    steps = iter(steps)
    server.script = lambda request: refusal if "touchy" in request.text else next(steps, "Done.")


@cases("refusal", MODERATIONS)
def test_a_moderated_result_is_left_out_for_good_with_a_notice(onefold, server, refusal):
    onefold.write("plain.txt", "plain words")
    onefold.write("news.txt", "touchy words")
    moderate(server, refusal, [read("plain.txt"), read("news.txt")])
    run = onefold.run("-p", "Read both")
    assert run.stdout == "Done.\n" and "left out" in run.stderr.lower()
    kept, _ = server.requests[-1].results
    assert "plain words" in kept
    assert onefold.run("-p", "Go on", "--continue").code == 0
    assert server.statuses == [200, 200, 400, 200, 200]


def test_leaving_a_result_out_keeps_signed_thinking_valid(onefold, server):
    onefold.write("news.txt", "touchy words")
    steps = [Reply(calls=[read(path)], thinking="Hmm") for path in (".", "news.txt", "other.txt")]
    moderate(server, QWEN, steps)
    assert onefold.run("-p", "Read", wire="messages").stdout == "Done.\n"


def test_a_moderated_task_fails_alone_and_costs_no_earlier_result(onefold, server):
    onefold.write("plain.txt", "plain words")
    moderate(server, QWEN, [read("plain.txt")])
    assert onefold.run("-p", "Read it").code == 0
    run = onefold.run("-p", "Something touchy", "--continue")
    assert run.code == 1 and "inappropriate content" in run.stderr
    assert onefold.run("-p", "Something else", "--continue").code == 0
    assert "plain words" in server.requests[-1].results[0]


# --- Fields before words


@pytest.mark.parametrize("name", ["resize_image", "verify_signature", "context_length", "set_max_tokens"])
def test_a_refused_schema_costs_that_tool_whatever_its_name_suggests(onefold, server, name):
    plug_in(onefold, name, f'@tool\ndef {name}() -> str:\n    "Do it."\n    return "Did it"')
    message = f"Invalid schema for function '{name}': array schema missing items."
    fields = {"code": "invalid_function_parameters", "param": "tools[7].function.parameters"}
    server.script = [Reply(calls=pictures(onefold, 1, 50), thinking="Hmm"), error(400, message, **fields)]
    run = onefold.run("-p", "Look", "--model", "kimi-k3")
    _, refused, repaired = server.requests
    assert run.code == 0 and name in run.stderr
    assert set(refused.tools) - set(repaired.tools) == {name}
    assert refused.body | {"tools": []} == repaired.body | {"tools": []}


@pytest.mark.parametrize("wrap", [from_openrouter, from_litellm])
@pytest.mark.parametrize("send", [lambda response: response, in_the_stream], ids=["status", "stream"])
def test_the_cause_inside_a_wrapper_is_shown_and_not_retried(onefold, server, wrap, send):
    server.fallback = send(wrap(error(400, "月相不对 is the real cause")))
    run = onefold.run("-p", "Hi", "--json")
    assert run.code == 1 and "月相不对 is the real cause" in run.of_type("TurnEnded")[0]["detail"]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "choice",
    [
        {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"},
        {"finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"},
        {"finish_reason": "stop", "provider_specific_fields": {"native_finish_reason": "MALFORMED_FUNCTION_CALL"}},
    ],
    ids=["gemini", "openrouter", "litellm"],
)
def test_a_malformed_call_is_a_failed_reply_and_no_answer(onefold, server, choice):
    failed = raw_stream(encode({"choices": [{"delta": {"content": "Here goes."}, **choice}]}))
    server.script = [failed, write("made.txt")]
    assert onefold.run("-p", "Make it", "--model", "gemini-3.8-flash").stdout == "Done.\n"
    assert onefold.read("made.txt") == "x"


def test_a_flagged_key_is_no_moderation_and_a_limit_on_the_reply_no_window(agent):
    assert agent.wire_error(403, "Your API key has been flagged as leaked").fault == "key"
    words = "This model's maximum context length is 131072 tokens. However, you requested 32000 output tokens"
    assert agent.stated_window(agent.wire_error(400, words)) == 131072
