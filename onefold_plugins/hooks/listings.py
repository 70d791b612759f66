"""A file that lists hooks: what it has that can run here, and what it has that cannot."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from agent import MB, Json, cause, one_line, parse_json

EVENTS = frozendict(  # with the seconds that a hook gets unless it names its own
    SessionStart=600,
    UserPromptSubmit=30,
    PreToolUse=600,
    PostToolUse=600,
    Stop=600,
    SessionEnd=2,
)
TOOLS = frozendict(
    bash="Bash",
    read_file="Read",
    write_file="Write",
    edit_file="Edit",
    web_fetch="WebFetch",
    web_search="WebSearch",
)
MAX_HOOKS = 500
MAX_SECONDS = 86400
MAX_EXIT_SECONDS = 60
KNOWN_FIELDS = frozenset(
    "type command commandWindows command_windows args shell timeout if async onFailure sandbox "
    "statusMessage description name once".split()
)
KNOWN_SETTINGS = frozenset({"hooks", "disableAllHooks", "permissions", "description", "$schema"})


class Handler(NamedTuple):
    """One command, for one event."""

    listing: Listing
    event: str
    matcher: re.Pattern[str]
    condition: str  # such as Bash(git *)
    command: str
    arguments: tuple[str, ...] | None  # if given, the command is a program and no shell reads it
    seconds: float
    in_background: bool
    blocks_on_failure: bool
    sandbox: bool | None  # None leaves it to what the hook uses

    @property
    def moment(self) -> str:
        matcher = re.sub(r"^\^\(([^()]*)\)\$$", r"\1", self.matcher.pattern)
        place = '("sandbox": false)' if self.sandbox is False else ""
        return " ".join(filter(None, [self.event, matcher, self.condition, place]))

    @property
    def line(self) -> str:
        if self.arguments is None:
            return self.command
        return shlex.join([self.command, *self.arguments])


def pattern_of(matcher: str) -> re.Pattern[str]:
    """Plain names match whole, and anything else is a regular expression that matches anywhere."""
    if matcher.strip() in ("", "*"):
        return re.compile("")
    if re.fullmatch(r"[\w\- ,|]+", matcher):
        # With our own name for a tool, or in lower case, a guard must not silently match nothing.
        names = (TOOLS.get(name.strip(), name.strip()) for name in re.split("[,|]", matcher))
        return re.compile(f"^({'|'.join(names)})$", re.IGNORECASE)
    try:
        return re.compile(re.sub(r"\(\?<(?=\w)", "(?P<", matcher))  # JavaScript's named group
    except (re.PatternError, OverflowError) as error:
        raise ValueError(f"the matcher {matcher!r} is no regular expression ({error})") from None


def field(entry: Any, name: str, kind: type, default: Any = None) -> Any:
    if not isinstance(entry, dict):
        raise ValueError(f"an object with {name!r} belongs where {one_line(repr(entry), 40)} is")
    value = default if entry.get(name) is None else entry[name]
    if not isinstance(value, kind):
        words = {str: "text", list: "a list", dict: "an object", bool: "true or false"}
        raise ValueError(f"{name!r} must be {words[kind]}")
    return value


def seconds_of(event: str, entry: Json) -> float:
    seconds = entry.get("timeout") or EVENTS[event]
    if isinstance(seconds, str) and seconds.isdecimal():
        seconds = int(seconds)
    if not (isinstance(seconds, int | float) and seconds > 0):
        raise ValueError("'timeout' must be a number of seconds")
    return min(seconds, MAX_EXIT_SECONDS if event == "SessionEnd" else MAX_SECONDS)


class Listing:
    def __init__(self, path: Path, agent: str, folder: Path, is_projects: bool) -> None:
        self.path = path
        self.agent = agent  # whose format it has, such as "codex"
        self.folder = folder  # where its hooks run
        self.is_projects = is_projects
        self.data = b""
        self.handlers: list[Handler] = []
        self.faults: list[str] = []
        self.unused: list[str] = []  # what the person may be counting on
        self.other_settings: list[str] = []
        self.turns_off = False
        try:
            self.read()
        except (OSError, ValueError, RecursionError) as error:
            self.faults.append(str(error) if isinstance(error, ValueError) else cause(error))

    def read(self) -> None:
        with self.path.open("rb") as file:
            self.data = file.read(MB + 1)
        if len(self.data) > MB:
            raise ValueError("it is over 1 MB")
        if self.path.suffix == ".toml":
            if re.search(rb"(?m)^\W*\[\[hooks\.", self.data):
                self.unused.append("hooks in config.toml")
        elif self.data.strip():
            settings = parse_json(self.data)
            self.take_hooks(field(settings, "hooks", dict, {}))
            self.take_settings(settings)

    def take_settings(self, settings: Json) -> None:
        self.turns_off = settings.get("disableAllHooks") is True
        permissions = field(settings, "permissions", dict, {})
        for kind in filter(permissions.get, permissions):
            if kind not in ("deny", "ask"):
                self.other_settings.append(f"permissions.{kind}")
            elif self.agent != "claude":  # the `denials` plug-in reads those
                self.unused.append(f"permissions.{kind}")
        for name in filter(settings.get, settings):
            if name in EVENTS:
                self.faults.append(f'{name} must be inside "hooks"')
            elif name not in KNOWN_SETTINGS:
                matters = name in ("enabledPlugins", "sandbox") or (name == "env" and self.handlers)
                (self.unused if matters else self.other_settings).append(name)

    def take_hooks(self, events: Json) -> None:
        """One faulty entry costs no other."""
        for event in filter(events.get, events):
            if event not in EVENTS:
                self.unused.append(f"{event} hooks")
                continue
            groups = events[event]
            for group in groups if isinstance(groups, list) else [groups]:
                try:
                    entries = field(group, "hooks", list)
                    has_matcher = event not in ("UserPromptSubmit", "Stop")
                    matcher = pattern_of(field(group, "matcher", str, "") if has_matcher else "")
                except ValueError as error:
                    self.faults.append(f"in {event}, {error}")
                    continue
                for entry in entries:
                    try:
                        self.take_hook(event, matcher, entry)
                    except ValueError as error:
                        self.faults.append(f"in {event}, {error}")

    def take_hook(self, event: str, matcher: re.Pattern[str], entry: Any) -> None:
        kind = field(entry, "type", str, "command")
        if kind == "command" and entry.get("shell") == "powershell" and "args" not in entry:
            kind = "PowerShell"
        if kind != "command":
            self.unused.append(f"{kind} hooks")
            return
        if len(self.handlers) >= MAX_HOOKS:
            raise ValueError(f"a file may list {MAX_HOOKS} hooks at most")
        command = field(entry, "command", str)
        if sys.platform == "win32":
            command = field(entry, "commandWindows", str, entry.get("command_windows", command))
        arguments = tuple(map(str, field(entry, "args", list, []))) if "args" in entry else None
        handler = Handler(
            listing=self,
            event=event,
            matcher=matcher,
            condition=field(entry, "if", str, ""),
            command=command,
            arguments=arguments,
            seconds=seconds_of(event, entry),
            in_background=field(entry, "async", bool, False) or bool(entry.get("asyncRewake")),
            blocks_on_failure=entry.get("onFailure") == "block",
            sandbox=field(entry, "sandbox", bool) if "sandbox" in entry else None,
        )
        if not command.strip() or re.search("[\0\ud800-\udfff]", handler.line):
            raise ValueError("'command' is empty, or is not text")
        if handler.condition and not event.endswith("ToolUse"):
            raise ValueError("'if' works only for a tool's events")
        self.handlers.append(handler)
        self.unused += [f"a hook's {name}" for name in entry if name not in KNOWN_FIELDS]
