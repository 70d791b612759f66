"""Our tools' calls and results, in the names that the other agents give them."""

import fnmatch
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from agent import Context, Json, Refusal, ToolError
from onefold_plugins.hooks.listings import TOOLS, Handler

FILE_TOOLS = ("Read", "Write", "Edit")
FILE_FIELDS = frozendict(path="file_path", old_text="old_string", new_text="new_string")
ASSIGNMENT = r"""\w+=("[^"]*"|'[^']*'|\S)*+"""
WRAPPER = r"(time|timeout|nice|nohup|stdbuf|xargs|env|exec|sudo)( -\S+| \d\S*)*"
LEADING = rf"({ASSIGNMENT}|{WRAPPER}|command|do|then|else|elif|if|while|until|[{{!]) "


class ToolUse(NamedTuple):
    name: str
    input: Json

    @property
    def path(self) -> Path | None:
        return Path(self.input["file_path"]) if self.name in FILE_TOOLS else None

    @property
    def changes_file(self) -> bool:
        return self.name in ("Write", "Edit")


def real_path(context: Context, path: str) -> str:
    try:
        return str(context.resolve(path))
    except ToolError:  # the tool may still read it, or ask for it
        return os.path.realpath(context.workdir / os.path.expanduser(path))


def use_of(context: Context, name: str, arguments: Json) -> ToolUse:
    if name not in TOOLS:
        return ToolUse(mcp_name(context, name), arguments)
    given = {FILE_FIELDS.get(field, field): value for field, value in arguments.items()}
    if "file_path" in given:
        given["file_path"] = real_path(context, given["file_path"])
    if "timeout" in given:
        given["timeout"] = round(given["timeout"] * 1000)
    return ToolUse(TOOLS[name], given)


def mcp_name(context: Context, name: str) -> str:
    tool = context.tools[name]
    before, is_mcp, server = tool.source.partition("MCP server ")
    if before or not is_mcp:
        return name
    return re.sub(r"[^\w-]", "_", f"mcp__{server}__{tool.own_name}")


def updated(name: str, arguments: Json, update: Json) -> Json:
    """Our arguments after a hook's updatedInput. Fields that only the others have are left out."""
    if name not in TOOLS:
        return update
    changed = dict(arguments)
    for ours, old in arguments.items():
        theirs = FILE_FIELDS.get(ours, ours)
        if (new := update.get(theirs)) is None:
            continue
        if not isinstance(new, int | float if ours == "timeout" else type(old)):
            raise Refusal(f"Not run: a hook gave {theirs} a value of the wrong type. Tell the user.")
        changed[ours] = new / 1000 if ours == "timeout" else new
    return changed


def takes_patch(handler: Handler, use: ToolUse) -> bool:
    """Codex has one tool for changing files, apply_patch, which Edit and Write also match."""
    if not use.changes_file:
        return False
    if handler.listing.agent == "codex":
        return any(map(handler.matcher.search, ("apply_patch", "Edit", "Write")))
    return bool(handler.matcher.search("apply_patch") and not handler.matcher.search(use.name))


def patch_of(use: ToolUse, folder: Path) -> str:
    def marked(mark: str, field: str) -> list[str]:
        text = use.input[field].removesuffix("\n")
        return [mark + line for line in text.split("\n")] if text else []

    path = Path(use.input["file_path"])
    name = (path.relative_to(folder) if path.is_relative_to(folder) else path).as_posix()
    if use.name == "Write":
        lines = [f"*** Add File: {name}", *marked("+", "content")]
    else:
        lines = [f"*** Update File: {name}", "@@", *marked("-", "old_string"), *marked("+", "new_string")]
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch"])


def check_patch_is_kept(handler: Handler, use: ToolUse, update: Json) -> None:
    if takes_patch(handler, use) and update.get("command") not in (None, patch_of(use, handler.listing.folder)):
        raise Refusal("Not run: a hook rewrote the patch, which cannot be applied here. Tell the user.")


def fields_for(handler: Handler, use: ToolUse) -> Json:
    if takes_patch(handler, use):
        patch = patch_of(use, handler.listing.folder)
        return {"tool_name": "apply_patch", "tool_input": {"command": patch, **use.input}}
    return {"tool_name": use.name, "tool_input": use.input}


def response_for(handler: Handler, use: ToolUse, text: str) -> object:
    if handler.listing.agent == "codex":
        return text
    if use.name == "Bash":
        return {"stdout": text, "stderr": "", "interrupted": False, "isImage": False}
    if use.name == "Read":
        return {"type": "text", "file": {"filePath": str(use.path), "content": text}}
    return {"filePath": str(use.path), "success": True} if use.changes_file else text


def text_of(response: Any) -> str:
    """A result that a hook gives in place of the tool's."""
    match response:
        case str(text) | {"file": {"content": str(text)}} | {"text": str(text)}:
            return text
        case {"stdout": str(text)}:
            return f"{text}\n{response.get('stderr') or ''}".strip()
        case list():
            return "\n".join(map(text_of, response))
    return json.dumps(response, ensure_ascii=False)


def simple_commands(command: str) -> Iterator[str]:
    """Each part of a compound command, and what is left as each wrapper comes off it."""
    for part in re.split(r"[;&|()`\n]", command.replace("\\\n", " ")):
        part = " ".join(part.split())
        yield part
        while leading := re.match(LEADING, part):
            part = part[leading.end() :]
            yield part


def command_fits(pattern: str, command: str) -> bool:
    pattern = re.sub(r":\*$", " *", pattern)
    pattern = re.sub(r"[\[?]", r"[\g<0>]", pattern)  # only * is special
    whole = re.sub(f"^({LEADING})+", "", " ".join(command.split()))
    parts = [whole, *simple_commands(command)]
    return any(fnmatch.fnmatchcase(part + end, pattern) for part in parts for end in ("", " "))


def may_hide(pattern: str, command: str) -> bool:
    """Whether a variable or a substitution could stand for the pattern's later words."""
    return " " in re.sub(r"[: ]\*$", "", pattern) and bool(re.search("[$`]", command))


def path_fits(pattern: str, path: Path, folder: Path, case_sensitive: bool | None = None) -> bool:
    """As in .gitignore, but that // starts at the root and ~ at home."""
    if pattern.startswith("//"):
        folder = Path(path.anchor)
    elif pattern.startswith("~/"):
        folder = Path.home().resolve()
    elif "/" not in pattern.rstrip("/"):
        pattern = f"**/{pattern}"
    pattern = re.sub(r"^[~.]?/+", "", pattern).rstrip("/")
    if not path.is_relative_to(folder):
        return False
    name = path.relative_to(folder)
    return any(name.full_match(each, case_sensitive=case_sensitive) for each in (pattern, f"{pattern}/**"))


def names_tool(tool: str, use: ToolUse) -> bool:
    is_named = fnmatch.fnmatchcase(use.name, tool) or use.name.startswith(f"{tool}__")
    return is_named or (tool == "Edit" and use.changes_file)


def meets_condition(handler: Handler, use: ToolUse) -> bool:
    tool, _, pattern = handler.condition.strip().removesuffix(")").partition("(")
    if not names_tool(tool, use):
        return False
    if pattern and use.name == "Bash":
        command = use.input["command"]
        return may_hide(pattern, command) or command_fits(pattern, command)  # in doubt, a guard gets to look
    if pattern and use.path:
        return path_fits(pattern, use.path, handler.listing.folder)
    return True


def applies(handler: Handler, use: ToolUse) -> bool:
    matches = handler.matcher.search(use.name) or takes_patch(handler, use)
    return bool(matches) and (not handler.condition or meets_condition(handler, use))
