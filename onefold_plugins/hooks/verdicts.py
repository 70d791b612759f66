"""What a hook's exit status and output come to."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from agent import MB, Context, Json, one_line
from onefold_plugins.hooks.listings import Handler

MAX_OUTPUT = 4 * MB
MAX_TEXT = 10_000  # characters of one hook's for the model
BLOCKING = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")
CANNOT_START = (126, 127)  # a shell's statuses for a program that is not executable, or is not there
UNUSED_OUTPUT = ("initialUserMessage", "watchPaths", "reloadSkills", "sessionTitle", "terminalSequence")


@dataclass
class Verdict:
    """Of one hook. Each text is masked."""

    blocks: str = ""  # the reason
    asks: str = ""
    stops: str = ""
    context: str = ""  # for the model
    message: str = ""  # for the person
    failure: str = ""
    cannot_start: bool = False
    unused: list[str] = field(default_factory=list)
    input: Json | None = None
    output: object = None


def failed(handler: Handler, failure: str) -> Verdict:
    blocks = handler.blocks_on_failure and handler.event != "Stop"
    return Verdict(failure=failure, blocks=f"It {failure}." if blocks else "")


def fit(context: Context, value: Any) -> str:
    """Masked first, as half of a secret matches no mask."""
    text = context.mask(str(value or "")).strip()
    limit = min(MAX_TEXT, context.output_tokens * 2)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}\n[{len(text) - limit:,} characters cut]\n{text[-limit // 2 :]}"


def read_answer(context: Context, event: str, answer: Json) -> Verdict:
    """Raises ValueError for a decision that cannot be understood."""
    specific = answer.get("hookSpecificOutput") or {}
    if not isinstance(specific, dict) or not isinstance(specific.get("updatedInput") or {}, dict):
        raise ValueError("hookSpecificOutput and updatedInput must be objects")
    decision = specific.get("permissionDecision") or answer.get("decision") or "allow"
    if decision not in ("allow", "approve", "ask", "deny", "block", "defer"):
        raise ValueError(f"{decision!r} is no decision")
    reason = fit(context, specific.get("permissionDecisionReason") or answer.get("reason"))
    verdict = Verdict(
        context=fit(context, specific.get("additionalContext") or answer.get("additionalContext")),
        message=fit(context, answer.get("systemMessage")),
        unused=[name for name in UNUSED_OUTPUT if specific.get(name) or answer.get(name)],
        input=specific.get("updatedInput") or None,
        output=specific.get("updatedToolOutput", specific.get("updatedMCPToolOutput")),
    )
    if event in BLOCKING and (decision in ("deny", "block") or answer.get("decision") == "block"):
        verdict.blocks = reason or "It gave no reason."
    elif decision in ("ask", "defer"):
        verdict.asks = reason or "It gave no reason."
    if answer.get("continue") is False:
        verdict.stops = fit(context, answer.get("stopReason")) or "It gave no reason."
    return verdict


def judge(context: Context, handler: Handler, status: int, output: str, errors: str) -> Verdict:
    event = handler.event
    verdict = Verdict()
    is_json = output.startswith("{") and (output.endswith("}") or len(output) > MAX_OUTPUT // 4)
    try:
        if is_json:
            verdict = read_answer(context, event, json.loads(output))
        elif status == 0 and event in ("SessionStart", "UserPromptSubmit"):
            verdict.context = fit(context, output)
    except (ValueError, RecursionError) as error:
        verdict = failed(handler, f"printed JSON that cannot be used ({fit(context, error)})")
    if status == 0:
        return verdict
    # Python exits with 2 when its script is missing, which the model cannot put right.
    is_missing = event == "Stop" and not output and re.search(r"(?i)can't open", errors)
    if status == 2 and event in BLOCKING and not is_missing:
        stated = "" if verdict.failure else verdict.blocks
        verdict.blocks = stated or fit(context, errors or output) or "It gave no reason."
        verdict.failure = ""
    elif not verdict.blocks:
        words = context.mask(errors or output).split()
        # A shell names the cause first, and Python last.
        said = one_line(" ".join(words if len(words) <= 40 else [*words[:20], "...", *words[-20:]]), 500)
        fault = failed(handler, f"failed with exit status {status}" + (f": {said}" if said else ""))
        verdict.failure = fault.failure
        verdict.blocks = fault.blocks
        verdict.cannot_start = status in CANNOT_START
    return verdict
