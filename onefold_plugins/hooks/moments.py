"""The six events: when each comes, what its hooks are given, and what their verdicts do."""

import contextlib
import json
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from agent import Context, Event, Json, Question, Refusal, Stop, ToolError, ToolResult, UserMessage, cause, one_line
from onefold_plugins.hooks.calls import (
    ToolUse,
    applies,
    check_patch_is_kept,
    fields_for,
    response_for,
    text_of,
    updated,
    use_of,
)
from onefold_plugins.hooks.catalogue import Catalogue
from onefold_plugins.hooks.listings import Handler
from onefold_plugins.hooks.running import Run, title_of
from onefold_plugins.hooks.scripts import Scripts
from onefold_plugins.hooks.verdicts import Verdict

MAX_RETURNS = 8  # how often Stop hooks may send the model back in one turn
MAX_BACKGROUND = 16
EXIT_SECONDS = 2  # for hooks in the background to finish


def note(event: str, text: str) -> str:
    return f"[From the user's {event} hook]\n{text}" if text else ""


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(None, texts))


def version_of(path: Path | None) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes() if path else b""
    return b""


def ask_to_go_unguarded(context: Context, handler: Handler, verdict: Verdict, tool: str) -> None:
    """One yes holds until exit. The hook is still tried, so it guards again once it is put right."""
    subject = f"The {title_of(context, handler)} {verdict.failure}"
    rule = f"without hook: {context.mask(handler.line)}"
    context.approve(Question("calls without a guard that cannot start", subject, f"--allow {tool}", rule, lasts=True))


class Moments:
    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.session: Json = {}  # the fields of the conversation that hooks last heard of
        self.opening = ""  # what the SessionStart hooks said
        self.compacted = False
        self.turn = ""
        self.returns = 0
        self.calls: dict[str, tuple[ToolUse, list[str]]] = {}  # under way, with notes for their results
        self.background: list[Run] = []
        self.told: set[str] = set()

    def follow(self, event: Event) -> None:
        kind = type(event).__name__
        self.compacted |= kind == "Compacted"
        if kind == "TurnStarted":
            self.turn = f"{event.at:.6f}"
            self.returns = 0
            self.calls.clear()
            self.told.clear()

    # --- Running an event's hooks

    def chosen(self, event: str, fits: Callable[[Handler], object]) -> Iterator[Handler]:
        """Each command once, however many files list it."""
        done = set()
        for handler in self.catalogue.handlers:
            if handler.event == event and fits(handler):
                if (identity := self.catalogue.identity(handler)) not in done:
                    done.add(identity)
                    yield handler

    def fire(self, context: Context, event: str, subject: str = "", **fields: object) -> Iterator[Verdict]:
        if context.parent:  # a helper's question and answer are no prompt, stop or session of the person's
            return
        for handler in self.chosen(event, lambda handler: handler.matcher.search(subject)):
            yield self.run(context, handler, fields)

    def run(self, context: Context, handler: Handler, fields: Json) -> Verdict:
        try:
            scripts = Scripts(context, handler)  # afresh, as the model may have added one
            self.catalogue.check_unchanged(context, handler, scripts)
            verdict = self.execute(context, handler, scripts, fields)
        except (Refusal, OSError) as error:
            # A guard must not go away because its script was changed.
            verdict = Verdict(failure=f"was not run: {cause(error)}")
            if handler.event == "PreToolUse":
                verdict.blocks = f"It {verdict.failure}. Tell the user."
        self.tell(context, handler, verdict)
        return verdict

    def execute(self, context: Context, handler: Handler, scripts: Scripts, fields: Json) -> Verdict:
        common = {
            "session_id": "",
            "transcript_path": "",
            **self.session,
            "turn_id": self.turn,
            "cwd": str(context.workdir),
            "permission_mode": "plan" if context.read_only else "default",
            "model": context.model.id if context.model else "",
            "hook_event_name": handler.event,
        }
        can_go_on = handler.event != "SessionEnd" and context.shell != "cmd.exe"
        leaves = handler.in_background and can_go_on and len(self.background) < MAX_BACKGROUND
        run = Run(context, handler, scripts)
        try:
            status = run.start(context, common | fields, leaves)
            if leaves:
                self.background.append(run)
                return Verdict()
            verdict = run.verdict(context, status)
            if handler.in_background:  # it had to be waited for, but it decides nothing
                return Verdict(message=verdict.message, failure=verdict.failure)
            return verdict
        finally:
            if run not in self.background:
                run.remove()

    def tell(self, context: Context, handler: Handler, verdict: Verdict) -> None:
        """The same fault is told once in a turn."""
        name = title_of(context, handler)
        if verdict.message:
            context.notice(f"{handler.event} hook: {verdict.message}")
        unused = f"gave {', '.join(verdict.unused)}, which is not used here" if verdict.unused else ""
        for fault in filter(None, [verdict.failure, unused]):
            if (text := f"The {name} {fault.rstrip('.')}.") not in self.told:
                self.told.add(text)
                context.notice(text, warning=True)

    def from_background(self, context: Context) -> Iterator[str]:
        for run in list(self.background):
            if (status := run.read("status")).isdecimal():
                self.background.remove(run)
                verdict = run.verdict(context, int(status))
                run.remove()
                self.tell(context, run.handler, verdict)
                yield note(run.handler.event, joined([verdict.blocks, verdict.context]))

    # --- The conversation

    def open_session(self, context: Context) -> bool:
        """Whether SessionStart has just come, for a new conversation or after a compaction."""
        started = context.conversation.started
        if not started:
            return False
        if started.id != self.session.get("session_id"):
            source = "resume" if context.conversation.replies else "clear" if self.session else "startup"
            self.end_session(context, "resume" if source == "resume" else "clear")
            self.session = {"session_id": started.id, "transcript_path": str(context.log or "")}
        elif self.compacted:
            source = "compact"
        else:
            return False
        self.compacted = False
        self.opening = ""
        for verdict in self.fire(context, "SessionStart", source, source=source):
            self.opening = joined([self.opening, note("SessionStart", verdict.context)])
            self.check_going_on("SessionStart", verdict)
        return True

    def end_session(self, context: Context, reason: str) -> None:
        if self.session:
            list(self.fire(context, "SessionEnd", reason, reason=reason))

    def close(self, context: Context) -> None:
        self.end_session(context, "other")
        deadline = time.monotonic() + EXIT_SECONDS
        while self.background and time.monotonic() < deadline:
            list(self.from_background(context))
            time.sleep(0.01)
        for run in self.background:
            self.tell(context, run.handler, Verdict(failure="had not finished at exit"))

    def check_going_on(self, event: str, verdict: Verdict, after: str = "") -> None:
        if verdict.stops:
            raise Stop("failed", f"A {event} hook stopped the turn{after}: {verdict.stops}")

    def submit_prompt(self, context: Context, task: str) -> list[UserMessage]:
        self.open_session(context)
        notes = []
        for verdict in self.fire(context, "UserPromptSubmit", prompt=task):
            self.check_going_on("UserPromptSubmit", verdict)
            if verdict.blocks:
                raise Stop("failed", f"A UserPromptSubmit hook blocked the task: {verdict.blocks}")
            notes.append(note("UserPromptSubmit", verdict.context))
        # /undo, or a task that was blocked, may have kept it from the model.
        is_said = any(self.opening in message.text for message in context.conversation.messages)
        text = joined(["" if is_said else self.opening, *self.from_background(context), *notes])
        return [UserMessage(text)] if text else []

    def before_stopping(self, context: Context, answer: str) -> str | None:
        self.open_session(context)
        fields = {"stop_hook_active": self.returns > 0, "last_assistant_message": answer}
        verdicts = list(self.fire(context, "Stop", "", **fields))
        stops = joined(verdict.stops for verdict in verdicts)
        objection = joined(*(verdict.blocks, verdict.context) for verdict in verdicts)
        if stops:
            context.notice(f"A Stop hook ended the turn: {stops}")
        elif objection and self.returns == MAX_RETURNS:
            text = f"A Stop hook still objects after {MAX_RETURNS} more tries: {one_line(objection, 300)}"
            context.notice(text, warning=True)
        elif objection:
            self.returns += 1
            context.notice(f"A Stop hook sent the model back: {one_line(objection, 200)}")
            return note("Stop", objection)
        return None

    # --- Tools

    def before_tool(self, context: Context, name: str, arguments: Json) -> Json:
        """Each hook sees the call as the model made it, so that one's rewriting hides nothing from a guard."""
        call_id = context.call.id if context.call else ""
        asked = use_of(context, name, arguments)
        verdicts = []
        for handler in self.chosen("PreToolUse", lambda handler: applies(handler, asked)):
            verdict = self.run(context, handler, fields_for(handler, asked) | {"tool_use_id": call_id})
            self.check_going_on("PreToolUse", verdict, " before this call")
            if verdict.blocks:
                raise Refusal(f"Blocked by the user's PreToolUse hook: {joined([verdict.blocks, verdict.context])}")
            if verdict.cannot_start:
                ask_to_go_unguarded(context, handler, verdict, name)
            if verdict.input:
                check_patch_is_kept(handler, asked, verdict.input)
                arguments = updated(name, arguments, verdict.input)
            verdicts.append(verdict)

        use = use_of(context, name, arguments)
        notes = [note("PreToolUse", verdict.context) for verdict in verdicts]
        if use != asked:
            changes = {field: value for field, value in use.input.items() if value != asked.input.get(field)}
            shown = one_line(context.mask(json.dumps(changes, ensure_ascii=False)), 300)
            notes.append(f"[The user's hook changed this call: {shown}]")
            context.notice(f"A hook changed the call: {shown}")
        if reason := joined(verdict.asks for verdict in verdicts):
            shown = use.input["command"] if name == "bash" else json.dumps(use.input, ensure_ascii=False)
            subject = f"{reason}\n{name} {context.mask(shown)}"
            context.approve(Question("a call that a hook asks about", subject, f"--allow {name}"))
        self.calls[call_id] = use, notes
        return arguments

    def check_same_file(self, context: Context, path: Path) -> None:
        """The tools take a name that only looks like a file's, which hooks would not know it by."""
        is_watched = any(handler.event.endswith("ToolUse") for handler in self.catalogue.handlers)
        if is_watched and context.call and context.call.id in self.calls:
            named = self.calls[context.call.id][0].path
            if named and named != path and named.name != path.name and not named.exists():
                raise ToolError(f"{named.name} does not exist. Use the exact name, {path.name}.")

    def after_tool(self, context: Context, result: ToolResult) -> str:
        use, notes = self.calls.pop(result.id, (None, []))
        if use and not result.refused:
            notes += self.review(context, use, result)
        opening = self.opening if self.open_session(context) else ""
        return joined([*notes, *self.from_background(context), opening])

    def review(self, context: Context, use: ToolUse, result: ToolResult) -> Iterator[str]:
        def fits(handler: Handler) -> bool:
            hears_of_failure = handler.listing.agent == "codex" and use.name == "Bash"
            return (hears_of_failure or not result.error) and applies(handler, use)

        handlers = list(self.chosen("PostToolUse", fits))
        changed = use.path if handlers and use.changes_file else None
        written = version_of(changed)
        for handler in handlers:
            response = response_for(handler, use, context.mask(result.text))
            fields = fields_for(handler, use) | {"tool_use_id": result.id, "tool_response": response}
            verdict = self.run(context, handler, fields)
            self.check_going_on("PostToolUse", verdict, " after this call had run")
            if verdict.output is not None:
                result.text = text_of(verdict.output)
                result.image = ""
            if verdict.blocks:
                context.notice(f"PostToolUse hook: {one_line(verdict.blocks, 200)}")
            yield note("PostToolUse", joined([verdict.blocks, verdict.context]))
        if version_of(changed) != written:
            yield "[The user's hook then changed the file. Read it again before you edit those lines.]"
