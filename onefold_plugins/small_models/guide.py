"""Takes a step in two requests: a draft in prose with no tools, then one short call that carries it out.

A small model writes good code in a code block, and spoils it when it must escape it for JSON. So its
`save` call names only the files, and becomes real edits here. Nothing in a draft happens unless the
model makes that call. A command in a draft is never run: it only gets the model a `bash` call, in
which it writes what it wants.
"""

import contextlib
import itertools
import json
import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from agent import (
    MB,
    Ask,
    Call,
    Context,
    Json,
    Message,
    Model,
    Reply,
    ToolError,
    ToolResult,
    UserMessage,
    file_names,
)
from onefold_plugins.small_models.blocks import code_blocks, command_in, destination, is_for
from onefold_plugins.small_models.placement import edit_for
from onefold_plugins.small_models.related import MAX_FILES, small_files
from onefold_plugins.small_models.words import (
    CHANGE_REQUEST,
    FOR_A_PERSON,
    ONLINE,
    RUN_REQUEST,
    asks_to_move,
    is_question,
)

DRAFT_RULES = (
    "You are an expert programmer. Be brief. To change or create a file, give its name and then the "
    "whole file in a code block, from its first line to its last. Change only what is asked.\n"
)
OTHER_TOOLS = "\n\nTo use one of these tools, say its name and wait for the result:\n{tools}"
FOR_A_QUESTION = (
    "Answer this last question briefly. Only if that takes running code or reading a file that you "
    "have not seen, give a shell command in a bash block, and you will get its output."
)
FOR_A_LONG_FILE = "The file is long, so give only the function or section that changes."
FOR_A_MOVE = "To rename or move {name}, give the shell command in a bash block."
FOR_THE_WEB = "First say only which words to look up with web_search, and wait for the result."
ASK_FOR_CALL = "Nothing has been done yet. Carry that out with a tool call:\n{tools}\nReply in JSON: {form}"
ANY_CALL = '{"name": "the tool", "arguments": {...}}'
GIVE_FILE = "Nothing has changed yet. Give the file's name, and then its new text in a code block."
GIVE_COMMAND = "Now give the shell command that runs it, in a bash block."
GIVE_ANSWER = "If that is enough, answer now."
CHECK_RESULT = "If the task is done, say so in one sentence. If the result is wrong, give the corrected file."
SAVED = "If the task is done, say so in one sentence, without code."
WRITTEN_CALL = re.compile(r"""(?m)^\{['"]name['"]: ['"]\w+['"], ['"]arguments""")
LONG_FILE = 2000  # characters; a small model cannot copy more without a slip
MAX_BLOCKS = 8


def written_call(text: str) -> bool:
    """Whether it holds a call as bare JSON, before any code block."""
    return bool(WRITTEN_CALL.search(text.partition("```")[0]))


def object_of(**properties: Json) -> Json:
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def simple_tool(name: str, description: str, **arguments: Json) -> Json:
    return {"name": name, "description": description, "parameters": object_of(**arguments)}


def signature_of(tool: Json) -> str:
    arguments = ", ".join(tool["parameters"].get("required", ()))
    return f"{tool['name']}({arguments}) {tool['description']}"


def signatures(tools: Iterable[Json]) -> str:
    return "\n".join(map(signature_of, tools))


def example_call(tool: Json) -> str:
    """For a server that cannot hold a reply to a schema."""
    arguments = {}
    for name in tool["parameters"].get("required", ()):
        kind = tool["parameters"]["properties"].get(name, {})
        arguments[name] = kind.get("items", {}).get("enum") or kind.get("enum", ["..."])[0]
    return json.dumps({"name": tool["name"], "arguments": arguments}, ensure_ascii=False)


def as_prose(messages: Iterable[Message]) -> list[Message]:
    """History without the form of a call, which a small model would go on imitating."""
    prose: list[Message] = []
    commands: Json = {}
    for message in messages:
        if isinstance(message, Reply):
            commands = {call.id: call.arguments.get("command") for call in message.calls}
            prose.append(Reply(message.model, WRITTEN_CALL.split(message.text)[0]))
        elif isinstance(message, ToolResult):
            command = commands.get(message.id)
            prompt = f"$ {command}\n" if command else ""
            prose.append(UserMessage(prompt + message.text, image=message.image))
        else:
            prose.append(message)
    return prose


def file_marks(context: Context) -> dict[str, int]:
    """For each file, a number that changes with it. A folder's is 0."""
    marks = {}
    for name, status in context.files():
        fields = (status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        marks[name] = 0 if stat.S_ISDIR(status.st_mode) else hash(fields)
    return marks


class Guide:
    """One turn's drafts, and the calls that they could become."""

    def __init__(self, context: Context, model: Model) -> None:
        self.context = context
        self.conversation = context.conversation
        self.model = model
        self.tree = file_marks(context)  # as the turn found it
        self.offered: list[Json] = []  # what the next reply may call; nothing while it is to draft
        self.saves: dict[str, list[Call]] = {}  # the real calls for each file of the latest draft
        self.tried: set[str] = set()  # blocks that were offered, and are not offered again
        self.acted = False  # whether any call has run in this turn

    @property
    def task(self) -> str:
        return " ".join(self.conversation.turns[-1].request)[:2000]

    @property
    def is_question(self) -> bool:
        return is_question(self.task)

    @property
    def may_save(self) -> bool:
        return not (self.context.read_only or self.is_question)

    @property
    def must_search(self) -> bool:
        without_urls = re.sub(r"https?://[!-~]+", "", self.task)
        return bool(ONLINE.search(without_urls)) and not self.acted

    def is_owed_a_change(self, implied: bool = False) -> bool:
        wanted = implied or bool(CHANGE_REQUEST.search(self.task))
        return wanted and self.may_save and file_marks(self.context) == self.tree

    def texts(self, draft: str) -> dict[str, str]:
        """The files that a draft could be meant for: those that the model has seen or names."""
        context = self.context
        seen = map(context.name_of, context.seen()[-20:])
        named = file_names(f"{self.task} {draft[:5000]}")[:20]
        texts = {}
        for name in [*seen, *named]:
            with contextlib.suppress(ToolError, OSError, ValueError):
                real = context.resolve(name)
                if real.stat().st_size <= MB:
                    text = context.read_text(name).removeprefix("\ufeff").replace("\r\n", "\n")
                    texts[context.name_of(real)] = context.mask(text)
        return texts

    # --- Asking

    def move_hint(self) -> str:
        """While a file that the task wants elsewhere is still there. A block can only copy it."""
        for name in file_names(self.task) if self.may_save else ():
            if asks_to_move(self.task, name) and os.path.isfile(self.context.workdir / name):
                return FOR_A_MOVE.format(name=name)
        return ""

    def hint(self) -> str:
        """Follows the task. In the system prompt, it would make the server read everything again."""
        if self.must_search:
            return FOR_THE_WEB
        if self.is_question:
            return FOR_A_QUESTION
        named = (text for name, text in self.texts("").items() if Path(name).name in self.task)
        return FOR_A_LONG_FILE if any(len(text) > LONG_FILE for text in named) else self.move_hint()

    def other_tools(self) -> list[Json]:
        """The web's and the helper's only if the task speaks of them, as they lead a small model astray."""
        hidden = ["bash", "read_file", "write_file", "edit_file"]
        if not ONLINE.search(self.task):
            hidden += ["web_search", "web_fetch"]
        if "delegate" not in self.task.lower():
            hidden.append("delegate")
        tools = self.conversation.started.tools if self.conversation.started else []
        return [tool for tool in tools if tool["name"] not in hidden]

    def system(self) -> str:
        assert self.conversation.started
        after_the_rules = self.conversation.started.system.partition("\n\n")[2]
        system = DRAFT_RULES + after_the_rules
        others = self.other_tools()
        return system + OTHER_TOOLS.format(tools=signatures(others)) if others else system

    def history(self) -> list[Message]:
        messages = as_prose(self.conversation.messages)
        for index, message in reversed(list(enumerate(messages))):
            if isinstance(message, UserMessage) and message.typed:
                if hint := self.hint():
                    messages.insert(index + 1, UserMessage(hint))
                break
        return messages

    def request(self) -> Ask:
        if not isinstance(self.conversation.messages[-1], Reply):
            self.offered = []  # the person has said something since the draft
        if not self.offered:
            return Ask(self.system(), [], self.history())
        form = ANY_CALL if self.model.takes_schema else example_call(self.offered[0])
        question = UserMessage(ASK_FOR_CALL.format(tools=signatures(self.offered), form=form))
        choices = [object_of(name={"const": tool["name"]}, arguments=tool["parameters"]) for tool in self.offered]
        return Ask(self.system(), [], [*self.history(), question], {"anyOf": choices}, shown=False)

    # --- From a draft to calls

    def has_been_shown(self, text: str) -> bool:
        messages = self.conversation.messages
        shown = {*map(str.strip, message.text.split("\n")) for message in messages}
        return all(line.strip() in shown for line in text.split("\n") if line.strip())

    def plan_save(self, path: str, block: str, texts: dict[str, str]) -> None:
        """Note the real call that puts a block into a file, and the text that the file then has."""
        text = texts.get(path, "")
        edit = edit_for(block, text, self.task) if text.strip() else ("", block)
        if not edit:
            return
        old, new = edit
        if not self.has_been_shown(old):  # so the block is a guess at what the file holds
            line = text.count("\n", 0, text.find(old)) + 1
            self.plan(path, "read_file", offset=line)
        elif old.strip() != new.strip():
            if text:
                self.plan(path, "edit_file", old_text=old, new_text=new)
            else:
                self.plan(path, "write_file", content=new)
            texts[path] = text.replace(old, new) if old else text + new
            self.tried.add(block)

    def plan(self, path: str, name: str, **arguments: object) -> None:
        call = Call(name=name, arguments={"path": path, **arguments})
        if call not in self.saves.setdefault(path, []):
            self.saves[path].append(call)

    def plan_blocks(self, draft: str, texts: dict[str, str]) -> bool:
        """Fill `saves`. Returns whether the draft also has a command that the model may mean to run."""

        def exists(name: str) -> bool:
            return os.path.lexists(self.context.workdir / name)

        self.saves = {}
        has_command = False
        for block in itertools.islice(code_blocks(draft), MAX_BLOCKS):
            path = ""
            if self.may_save:
                path = destination(block, self.task, texts, {*self.tree, *texts}, exists)
            if command := command_in(block, path):
                is_advice = FOR_A_PERSON.search(command) and not FOR_A_PERSON.search(self.task)
                has_command |= not (is_advice or command in self.tried)
            elif path and block.text not in self.tried and is_for(block, path):
                self.plan_save(path, block.text, texts)
        return has_command

    def offer(self, draft: str) -> bool:
        """Work out which calls could carry out a draft. False if none could."""
        context = self.context
        texts = self.texts(draft)
        unread = [name for name in texts if name in draft and not context.has_seen(context.resolve(name))]
        has_command = self.plan_blocks(draft, texts)
        wanted = "web_search" if self.must_search else draft
        offered = [tool for tool in self.other_tools() if tool["name"] in wanted]
        if self.must_search:  # until it has searched, what it writes is made up
            self.saves = {}
            self.tried = set()
        elif self.saves:
            names = list(self.saves)
            paths = {"type": "array", "items": {"enum": names}, "minItems": 1, "maxItems": len(names)}
            offered.append(simple_tool("save", f"saves your code as {' and '.join(names)}", paths=paths))
        elif has_command:
            offered.append(simple_tool("bash", "runs a shell command", command={"type": "string"}))
        elif unread:
            offered.append(simple_tool("read_file", "shows you a file", path={"enum": unread}))
        if offered:
            offered.append(simple_tool("cancel", "does nothing, if that was only an example"))
        self.offered = offered
        return bool(offered)

    def calls_in(self, text: str) -> list[Call]:
        """The real calls for a reply to `ASK_FOR_CALL`."""
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            call, _ = json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))
            name, arguments = call["name"], call["arguments"]
            if name == "save":
                paths = arguments["paths"]
                paths = [paths] if isinstance(paths, str) else paths
                return [*calls for path, calls in self.saves.items() if path in paths]
            if name != "cancel" and any(name == tool["name"] for tool in self.offered):
                self.tried.add(str(arguments.get("command")))
                return [Call(name=name, arguments=arguments)]
        return []

    def after_calls(self) -> str:
        """Show what a command did to the files, as a small model never looks."""
        last = self.conversation.messages[-1]
        assert isinstance(last, ToolResult)
        if hint := self.move_hint():
            return hint
        tree = file_marks(self.context)
        if tree == self.tree:
            wanted = self.may_save and (last.error or CHANGE_REQUEST.search(self.task))
            return GIVE_FILE if wanted else GIVE_ANSWER
        if last.diff:
            return GIVE_COMMAND if RUN_REQUEST.search(self.task) else SAVED
        written = [name for name, mark in tree.items() if mark != self.tree.get(name, 0)]
        shown = (message.text for message in small_files(self.context, written[:MAX_FILES]))
        return "\n\n".join([*shown, CHECK_RESULT])
