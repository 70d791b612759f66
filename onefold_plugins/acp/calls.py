"""How an editor is shown a tool call, its result, and a question about it."""

import itertools
import os
from collections.abc import Iterator
from typing import NamedTuple

from acp import schema

from agent import Context, Json, Question, Write, fenced

KINDS: frozendict[str, schema.ToolKind] = frozendict(
    bash="execute",
    check="execute",
    read_file="read",
    write_file="edit",
    edit_file="edit",
    web_search="search",
    web_fetch="fetch",
)
MAX_WHOLE_FILE = 500_000  # characters; a change in a larger file is shown as a patch

type Content = (
    schema.ContentToolCallContent
    | schema.FileEditToolCallContent
    | schema.TerminalToolCallContent
    | schema.ToolCallContentSession
)


class Change(NamedTuple):
    diff: schema.FileEditToolCallContent
    line: int  # the first that differs


class Changes(dict[str, Change]):
    """What each open call is about to write, by its id."""


def code_block(text: str, language: str = "") -> str:
    """Editors render Markdown, and in here text stays text."""
    fence, _, rest = fenced("", text).removeprefix(":\n").partition("\n")
    return f"{fence}{language}\n{rest}"


def verbatim(text: str, language: str = "") -> schema.ContentToolCallContent:
    block = schema.TextContentBlock(text=code_block(text, language))
    return schema.ContentToolCallContent(content=block)


def note_write(context: Context, write: Write) -> None:
    if not context.call or max(len(write.before), len(write.after)) > MAX_WHOLE_FILE:
        return
    before, after = (
        context.mask(text).removeprefix("\ufeff").replace("\r\n", "\n")  # as in an editor's buffer
        for text in (write.before, write.after)
    )
    pairs = zip(before.split("\n"), after.split("\n"), strict=False)
    same = itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)
    diff = schema.FileEditToolCallContent(
        path=str(write.path),
        old_text=before if write.path.exists() else None,
        new_text=after,
    )
    context.state(Changes)[context.call.id] = Change(diff, len(list(same)) + 1)


def kind_of(name: str) -> schema.ToolKind:
    return KINDS.get(name, "other")


def locations_of(context: Context, call: Json) -> list[schema.ToolCallLocation]:
    path = call["arguments"].get("path")
    if not isinstance(path, str) or kind_of(call["name"]) not in ("read", "edit") or "\0" in path:
        return []
    offset = call["arguments"].get("offset")
    line = offset if type(offset) is int and 0 < offset < 2**32 else None
    whole = os.path.normpath(context.workdir / os.path.expanduser(path))
    return [schema.ToolCallLocation(path=whole, line=line)]


def call_started(context: Context, call: Json) -> schema.ToolCallStart:
    return schema.ToolCallStart(
        tool_call_id=call["id"],
        name=call["name"],
        title=call["words"].removeprefix("bash "),  # editors show it as the command line
        kind=kind_of(call["name"]),
        status="in_progress",
        locations=locations_of(context, call),
        raw_input=call["arguments"],
    )


def image_block(url: str) -> schema.ImageContentBlock:
    kind, _, data = url.removeprefix("data:").partition(";base64,")
    return schema.ImageContentBlock(data=data, mime_type=kind)


def result_content(result: Json, change: Change | None) -> Iterator[Content]:
    text = result["text"]
    if change or result["diff"]:
        yield change.diff if change else verbatim(result["diff"], "diff")
        text = text.partition("\n")[2]  # the first line says only what the diff shows
    if text.strip():
        yield verbatim(text)
    if result["image"]:
        yield schema.ContentToolCallContent(content=image_block(result["image"]))


def call_ended(context: Context, result: Json) -> schema.ToolCallProgress:
    wanted = context.state(Changes).pop(result["id"], None)
    change = None if result["error"] else wanted
    ended = schema.ToolCallProgress(
        tool_call_id=result["id"],
        status="failed" if result["error"] else "completed",
        content=list(result_content(result, change)),
    )
    if change:
        ended.locations = [schema.ToolCallLocation(path=change.diff.path, line=change.line)]
    return ended


def question_shown(context: Context, question: Question, call: schema.ToolCallStart) -> schema.ToolCallUpdate:
    """Some editors show only the title, and others cut it, so both it and the content say all."""
    change = context.state(Changes).get(call.tool_call_id)
    return schema.ToolCallUpdate(
        tool_call_id=call.tool_call_id,
        title=f"Allow {question.title}?\n{question.subject}",
        kind="other" if call.kind in ("read", "search") else call.kind,  # clients allow those unasked
        status="pending",
        content=[*([change.diff] if change else []), verbatim(question.subject)],
    )


def choices(question: Question) -> Iterator[schema.PermissionOption]:
    """Each one's id is its kind."""
    yes = "Allow until this session ends" if question.lasts else "Allow once"
    yield schema.PermissionOption(option_id="allow_once", kind="allow_once", name=yes)
    if question.rule:
        always = f"Always in this project: {question.rule.partition(': ')[2]}"
        yield schema.PermissionOption(option_id="allow_always", kind="allow_always", name=always)
    yield schema.PermissionOption(option_id="reject_once", kind="reject_once", name="Reject")
