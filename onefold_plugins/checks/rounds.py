"""Runs the person's check when the model has answered, and sends a failure back."""

import os

from agent import Context, Refusal, Stop, ToolError, UserMessage, fenced, one_line
from onefold_plugins._requests import changed_files
from onefold_plugins.checks.weakening import changed_expectations, losses

MAX_RETURNS = 5
SECONDS = 1800
SHOWN_LINES = 4
FIX_IT = "[The user's check fails. Fix the cause, and do not weaken the check. If it cannot pass, say why.]"
RESTORE_IT = (
    "[The user's check passes, but with {kind} tests ({losses}). Unless the task called for that, put them back "
    "and fix the cause. If it did, say so in a line.]"
)


def announcement(context: Context) -> list[UserMessage]:
    """Once for each check. A small model would take it for the task."""
    if context.read_only or (context.model and context.model.small):
        return []
    command = context.settings.flags.check
    note = context.mask(f"[If you change files, the user's check runs after your answer, and must pass: {command}]")
    is_said = any(message.text == note for message in context.conversation.messages)
    return [] if is_said else [UserMessage(note)]


def failure_of(context: Context, command: str) -> str:
    """Run it as a step that is shown, logged and traced. Returns its output if it fails, and "" if it passes."""
    step = {"id": f"check_{os.urandom(6).hex()}", "name": "check"}
    context.emit({"type": "ToolStarted", **step, "arguments": {"command": context.mask(command)}})
    result = {"text": "Interrupted", "error": True}
    try:
        context.run_bash(command, SECONDS)
        result = {"text": "Passed"}
        return ""
    except ToolError as error:
        output = context.mask(str(error))
        lines = [line for line in output.split("\n") if line.strip()]
        result["text"] = "\n".join(lines[-SHOWN_LINES:])
        if isinstance(error, Refusal):
            raise
        return output
    finally:
        context.emit({"type": "ToolResult", **step, **result})


class Rounds:
    """How the check has gone in one turn."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, turn: object) -> None:
        self.turn = turn
        self.returns = 0
        self.calls = 0  # that the model had made when it was last sent back
        self.is_questioned = False  # about weaker tests
        self.has_passed = False  # at its last run

    def objection(self, context: Context, answer: str) -> str | None:
        if self.turn is not (turn := context.conversation.turns[-1]):
            self.begin(turn)
        was_sent_back = self.returns or self.is_questioned
        if context.read_only or not (context.has_changed or was_sent_back or changed_files(context)):
            return None
        calls = sum(len(reply.calls) for reply in context.conversation.latest_replies)
        has_only_answered = calls == self.calls
        self.calls = calls
        if self.has_passed and has_only_answered:
            return self.question_losses(context)
        command = context.settings.flags.check
        name = one_line(command, 200)
        try:
            failure = failure_of(context, command)
        except Refusal as refusal:
            raise Stop("stuck", f"Not done: the check `{name}` could not run. {refusal}", answer) from None
        self.has_passed = not failure
        if self.has_passed:
            return self.question_losses(context)
        has_given_up = self.returns and has_only_answered
        if has_given_up or self.returns == MAX_RETURNS:
            tries = self.returns + 1
            raise Stop("stuck", f"Not done: the check `{name}` still fails after {tries} tries.", answer)
        self.returns += 1
        return f"{FIX_IT}\n{fenced(f'Output of {name}', failure)}"

    def question_losses(self, context: Context) -> str | None:
        """The model is asked once. If it stands by them, the person is told."""
        lost = list(losses(context))
        if not (listed := one_line("; ".join(lost or changed_expectations(context)), 1000)):
            return None
        is_suspect = lost or self.returns  # a new expectation is ordinary work, unless it answers a failed check
        kind = "weaker" if lost else "changed"
        if self.is_questioned or not is_suspect:
            context.notice(f"The check passes, but with {kind} tests ({listed}). /diff shows them.", warning=True)
            return None
        self.is_questioned = True
        return RESTORE_IT.format(kind=kind, losses=listed)
