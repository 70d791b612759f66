"""One run of a hook, in the sandbox or outside it."""

import json
import os
import re
import shlex
import subprocess
import sys
import threading
from contextlib import suppress

from agent import Context, Json, Question, Refusal, decode, one_line
from onefold_plugins.hooks.confining import outside_variables, reason_to_confine, without_links
from onefold_plugins.hooks.listings import Handler
from onefold_plugins.hooks.scripts import Scripts
from onefold_plugins.hooks.verdicts import MAX_OUTPUT, Verdict, failed, judge

PATIENCE_SECONDS = 10  # before the person is told what holds the turn up
PROJECT = re.compile(r"\$\{CLAUDE_PROJECT_DIR\}|\$CLAUDE_PROJECT_DIR\b")
DENIED = r"(?im)^.*(read-only file system|permission denied|operation not permitted|no such file).*"


def title_of(context: Context, handler: Handler) -> str:
    return f"{handler.event} hook `{one_line(context.mask(PROJECT.sub('.', handler.line)), 70)}`"


def ask_to_run_unconfined(context: Context, handler: Handler, reason: str) -> None:
    """Where there is no sandbox, the model's code waits for a yes, as its commands do."""
    command = context.mask(handler.line)
    title = f"a hook that may run the model's code with no sandbox (it uses {reason})"
    try:
        context.approve(Question(title, command, "--no-sandbox", f"hook: {command}", lasts=True))
    except Refusal:
        raise Refusal(f"it uses {reason}, and there is no sandbox (see --no-sandbox)") from None


def open_plainly(path: str, flags: int) -> int:
    """Code in the sandbox may have left a link or a pipe in the file's place."""
    if sys.platform != "win32":
        flags |= os.O_NOFOLLOW | os.O_NONBLOCK
    return os.open(path, flags)


class Run:
    """Its input and output are files, so that no text of the model's is in the command."""

    def __init__(self, context: Context, handler: Handler, scripts: Scripts) -> None:
        self.handler = handler
        self.scripts = scripts
        self.reason = reason_to_confine(context, handler, scripts)
        self.confined = bool(self.reason and context.sandbox)
        # Only in tmp can the sandbox write. So there are no folders, which it could swap for links.
        answers = context.scratch / "tmp" if self.confined else context.scratch
        name = f"hook-{os.urandom(8).hex()}"
        self.files = {kind: answers / f"{name}.{kind}" for kind in ("out", "err", "status", "env")}
        self.files["in"] = context.scratch / f"{name}.in"

    def program(self) -> list[str]:
        words = [self.handler.command, *(self.handler.arguments or ())]
        return [PROJECT.sub(lambda _: self.handler.listing.folder.as_posix(), word) for word in words]

    def for_cmd(self) -> str:
        command = subprocess.list2cmdline(self.program())
        if self.handler.arguments is None:
            command = PROJECT.sub("%CLAUDE_PROJECT_DIR%", self.handler.command)
        files = '<"{in}" >"{out}" 2>"{err}"'.format_map(self.files)
        return f'cd /d "{self.handler.listing.folder}" && ({command}) {files}'

    def for_bash(self, in_background: bool) -> str:
        command = self.handler.command if self.handler.arguments is None else shlex.join(self.program())
        if self.confined:
            command = without_links(command, self.scripts)
        files = {kind: shlex.quote(path.as_posix()) for kind, path in self.files.items()}
        start = "exec <{in} >{out} 2>{err}".format_map(files)
        start += f"; cd {shlex.quote(self.handler.listing.folder.as_posix())} || exit 1"
        if in_background:
            return f"{start}; ( (eval {shlex.quote(command)}); echo $? >{files['status']} ) &"
        return f"{start}\n{command}"

    def variables(self, context: Context) -> dict[str, str]:
        variables = {
            "CLAUDE_PROJECT_DIR": self.handler.listing.folder.as_posix(),
            "CLAUDE_ENV_FILE": self.files["env"].as_posix(),
        }
        if self.scripts.hook_folders:  # its own __pycache__ would count as a change
            variables["PYTHONDONTWRITEBYTECODE"] = "1"
        if not self.confined and sys.platform != "win32":  # commands' own is open to the sandbox
            variables["TMPDIR"] = context.settings.environment.get("TMPDIR") or "/tmp"
        if not self.reason and self.handler.sandbox is None:
            variables |= outside_variables(context, self.scripts)
        return variables

    def start(self, context: Context, fields: Json, in_background: bool) -> int | None:
        if self.reason and not (self.confined or context.settings.flags.no_sandbox):
            ask_to_run_unconfined(context, self.handler, self.reason)
        text = json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=str)
        self.files["in"].write_bytes(f"{text}\n".encode(errors="backslashreplace"))
        command = self.for_cmd() if context.shell == "cmd.exe" else self.for_bash(in_background)
        waiting = f"Waiting for the {title_of(context, self.handler)}."
        reminder = threading.Timer(PATIENCE_SECONDS, context.notice, [waiting])
        reminder.daemon = True
        reminder.start()
        try:
            variables = self.variables(context)
            return context.run_quietly(command, self.handler.seconds, not self.confined, variables).status
        finally:
            reminder.cancel()

    def read(self, kind: str) -> str:
        with suppress(OSError), open(self.files[kind], "rb", opener=open_plainly) as file:
            return decode(file.read(MAX_OUTPUT) or b"").removeprefix("\ufeff").replace("\r\n", "\n").strip()
        return ""

    def remove(self) -> None:
        for path in self.files.values():
            with suppress(OSError):
                path.unlink()

    def verdict(self, context: Context, status: int | None) -> Verdict:
        if status is None:
            verdict = failed(self.handler, f"timed out after {self.handler.seconds:g} s")
        else:
            verdict = judge(context, self.handler, status, self.read("out"), self.read("err"))
        if self.read("env"):
            verdict.unused.append("CLAUDE_ENV_FILE")
        if self.confined:
            self.name_the_sandbox(context, verdict)
        return verdict

    def name_the_sandbox(self, context: Context, verdict: Verdict) -> None:
        where = f"It ran in the sandbox, as it uses {self.reason}."
        denied = re.search(DENIED, context.mask(self.read("err")))
        if verdict.blocks and self.handler.event != "PreToolUse":
            verdict.blocks += f"\n({where})"
        if denied and verdict.failure:  # a guard must not go away because we confined it
            verdict.asks = "" if verdict.cannot_start else f"The guard could not do its work. {where}"
        elif denied and not verdict.blocks:
            verdict.failure = f"said: {one_line(denied[0], 200)}"
        if verdict.failure:
            verdict.failure = f"{verdict.failure.rstrip('.')}. {where}"
