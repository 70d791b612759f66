"""/fork and /export."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
lazy import json

from agent import Context, Json, UsageError, command, fenced, inert, one_line

FILES_STAY = "[This conversation was forked here. Later turns may have changed the files since.]"


def log_of(context: Context) -> Path:
    if not (context.log and context.conversation.turns):
        raise UsageError("This conversation has no turn yet.")
    return context.log


def records_in(log: Path) -> Iterator[Json]:
    with log.open("rb") as file:
        for line in file:
            try:
                yield json.loads(line)
            except ValueError:
                continue  # a crash tore it


def standing_turns(context: Context, records: list[Json]) -> list[range]:
    """Where each turn that is not undone stands in the log."""
    spans: dict[float, range] = {}  # by the turn's time
    latest = 0.0
    for place, record in enumerate(records):
        if record["type"] == "TurnStarted":
            latest = record["at"]
            spans[latest] = range(place, len(records))
        elif record["type"] == "TurnEnded" and spans:
            spans[latest] = range(spans[latest].start, place + 1)
    return [spans[turn.started.at] for turn in context.conversation.turns if turn.started.at in spans]


def list_turns(context: Context, records: list[Json], turns: list[range]) -> None:
    tasks = (records[turn.start]["text"] or "(carried on)" for turn in turns)
    rows = [f"{number:>4}  {one_line(task, 70)}" for number, task in enumerate(tasks, 1)]
    context.notice("\n".join([*rows, "/fork N starts a new conversation that has these turns up to N."]))


@command
def fork(context: Context, argument: str) -> None:
    """[N] list the turns, or branch off after one"""
    log = log_of(context)
    records = list(records_in(log))
    turns = standing_turns(context, records)
    if not argument:
        return list_turns(context, records, turns)
    if not (argument.isdecimal() and len(argument) < 9 and 0 < int(argument) <= len(turns)):
        raise UsageError(f"Give a turn's number, from 1 to {len(turns)}. /fork alone lists them.")
    kept = records[: turns[int(argument) - 1].stop]
    later = records[len(kept) :]
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}"
    kept = [record | {"id": name} if record["type"] == "Started" else record for record in kept]
    has_changed = any(record.get("changes") for record in later)
    if has_changed:
        kept.append({"type": "UserMessage", "text": FILES_STAY})
    copy = log.with_stem(name)
    copy.touch(0o600)
    copy.write_text("".join(f"{json.dumps(record)}\n" for record in kept))
    files = " The files stay as they are now." if has_changed else ""
    if context.resume(name):
        context.notice(f"Forked after turn {argument}. /resume {log.stem} goes back.{files}")
    else:
        context.notice(f"This conversation goes on as it was. onefold --resume {name} opens the fork.{files}")


def sections_of(record: Json) -> Iterator[str]:
    match record:
        case {"type": "UserMessage", "typed": True, "text": text}:
            yield f"## You\n\n{text}"
        case {"type": "Reply", "aside": False, "text": text} if text.strip():
            yield f"## {record['model']}\n\n{text.strip()}"
        case {"type": "ToolStarted", "name": "bash", "arguments": {"command": str(line)}}:
            yield fenced("**bash**", line)
        case {"type": "ToolStarted", "name": name, "arguments": {"path": path}}:
            yield fenced(f"**{name}**", str(path))
        case {"type": "ToolStarted", "name": name, "arguments": arguments}:
            yield fenced(f"**{name}**", json.dumps(arguments, ensure_ascii=False))
        case {"type": "ToolResult", "name": name, "text": text}:
            outcome = "Error" if record["error"] else "Result"
            yield fenced(f"{outcome} of {name}", "\n".join(filter(None, [text, record["diff"]])))
        case {"type": "TurnEnded", "detail": detail} if detail:
            yield f"*{detail}*"


def as_markdown(context: Context, name: str, records: list[Json]) -> str:
    places = (*turn for turn in standing_turns(context, records))
    sections = (*sections_of(records[place]) for place in places)
    return inert("\n\n".join([f"# Conversation {name}", *sections])) + "\n"


@command
def export(context: Context, argument: str) -> None:
    """[FILE] save this conversation as Markdown"""
    log = log_of(context)
    path = context.workdir / os.path.expanduser(argument.strip("\"'"))
    if path.is_dir():
        path /= f"onefold-{log.stem}.md"
    text = as_markdown(context, log.stem, list(records_in(log)))
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{path} exists already. Give another name.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    context.notice(f"Saved in {path}")
