"""Read recorded exchanges, and write them out for a person."""

import contextlib
import json
from dataclasses import dataclass, field

from proxy import Exchange


@dataclass
class Reply:
    text: str = ""
    calls: dict[int, str] = field(default_factory=dict)  # name and arguments, by position
    finish: str = ""
    usage: dict = field(default_factory=dict)

    def tokens(self) -> str:
        if not self.usage:
            return "tokens not reported"
        cached = (self.usage.get("prompt_tokens_details") or {}).get("cached_tokens", "?")
        return f"{self.usage.get('prompt_tokens')} in, {cached} cached, {self.usage.get('completion_tokens')} out"


def json_parts(response: str) -> list[dict]:
    """The events of a streamed response, or the one object of a plain response."""
    events = [line.removeprefix("data:") for line in response.split("\n") if line.startswith("data:")]
    parts = []
    for text in events or [response]:
        with contextlib.suppress(ValueError):  # [DONE], or an error page
            parts.append(json.loads(text))
    return [part for part in parts if isinstance(part, dict)]


def read_reply(exchange: Exchange) -> Reply:
    reply = Reply()
    for part in json_parts(exchange.response):
        reply.usage = part.get("usage") or reply.usage
        if part.get("error"):
            reply.finish = f"error {part['error']}"
        for choice in part.get("choices") or []:
            message = choice.get("delta") or choice.get("message") or {}
            reply.text += message.get("content") or ""
            reply.finish = choice.get("finish_reason") or reply.finish
            for position, call in enumerate(message.get("tool_calls") or []):
                index, function = call.get("index", position), call.get("function") or {}
                piece = (function.get("name") or "") + (function.get("arguments") or "")
                reply.calls[index] = reply.calls.get(index, "") + piece
    if "response_format" in exchange.request and not reply.calls:  # the whole reply was held to the form of a call
        reply.text, reply.calls = "", {0: reply.text}
    return reply


def section(title: str, text: str) -> str:
    return f"===== {title}\n{text.rstrip()}\n\n"


def text_of(message: dict) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(block.get("text", str(block)) for block in content)


def render(exchanges: list[Exchange]) -> str:
    """Each call as what its request added to the one before, then the reply."""
    sections, tools, seen = [], None, []
    for number, exchange in enumerate(exchanges, 1):
        if exchange.request.get("tools") != tools:
            tools = exchange.request.get("tools")
            sections.append(section("tools", "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools or [])))
        messages = exchange.request.get("messages", [])
        same = next((index for index, old in enumerate(seen) if messages[index : index + 1] != [old]), len(seen))
        if same < len(seen):
            sections.append(section("history rewritten", f"The last {len(seen) - same} of its messages are replaced."))
        sections += [section(m["role"], text_of(m)) for m in messages[same:] if m["role"] != "assistant"]
        seen = messages
        reply = read_reply(exchange)
        lines = [reply.text, *(f"CALL {call}" for call in reply.calls.values())]
        sections.append(section(f"reply {number} ({reply.finish}; {reply.tokens()})", "\n".join(filter(None, lines))))
    return "".join(sections)
