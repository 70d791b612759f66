"""The hooks that people keep for Claude Code and Codex. The rest loads if a file could list some."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from agent import Context, Event, Json, ToolResult, UserMessage, Write, hook
from onefold_plugins._their_files import home_of
lazy from onefold_plugins.hooks.catalogue import Catalogue
lazy from onefold_plugins.hooks.moments import Moments

FILES = frozendict(claude=("settings.json", "settings.local.json"), codex=("hooks.json", "config.toml"))


class Hooks:
    def __init__(self) -> None:
        self.catalogue: Catalogue | None = None
        self.moments: Moments | None = None  # only if there is a hook to run


def places(context: Context) -> Iterator[tuple[Path, str, Path | None]]:
    """Each file, whose format it has, and the project's folder that it belongs to, if any."""
    yield context.settings.config_folder / "hooks.json", "onefold", None
    for agent, names in FILES.items():
        yield from ((home_of(context, agent) / name, agent, None) for name in names if ".local." not in name)
    for folder in dict.fromkeys([context.workdir, context.top]):
        yield folder / ".onefold" / "hooks.json", "onefold", folder
        for agent, names in FILES.items():
            yield from ((folder / f".{agent}" / name, agent, folder) for name in names)


@hook("project_files")
def read_listings(context: Context) -> dict[Path, str]:
    existing = [place for place in places(context) if os.path.isfile(place[0])]
    if not existing:
        return {}
    catalogue = context.state(Hooks).catalogue = Catalogue(context, existing)
    return catalogue.project_files(context)


@hook("start")
def keep_trusted(context: Context) -> None:
    state = context.state(Hooks)
    if state.catalogue:
        state.catalogue.keep_trusted(context)
    elif context.parent and context.parent.workdir == context.workdir:  # a guard holds for a helper's calls too
        state.catalogue = context.parent.state(Hooks).catalogue
    if state.catalogue and state.catalogue.handlers:
        state.moments = Moments(state.catalogue)


@hook("found")
def count_hooks(context: Context) -> list[str]:
    catalogue = context.state(Hooks).catalogue
    return catalogue.summary() if catalogue else []


@hook("doctor")
def list_hooks(context: Context) -> dict[str, Callable[[], str]]:
    catalogue = context.state(Hooks).catalogue
    return catalogue.checks(context) if catalogue else {}


@hook("event")
def follow_conversation(context: Context, event: Event) -> None:
    if moments := context.state(Hooks).moments:
        moments.follow(event)


@hook("attach")
def submit_prompt(context: Context, task: str) -> list[UserMessage]:
    moments = context.state(Hooks).moments
    return moments.submit_prompt(context, task) if moments else []


@hook("before_call")
def before_tool(context: Context, name: str, arguments: Json) -> Json | None:
    moments = context.state(Hooks).moments
    return moments.before_tool(context, name, arguments) if moments else None


@hook("read")
def before_reading(context: Context, path: Path, _offset: int, _limit: int) -> None:
    if moments := context.state(Hooks).moments:
        moments.check_same_file(context, path)


@hook("before_write")
def before_writing(context: Context, write: Write) -> None:
    if moments := context.state(Hooks).moments:
        moments.check_same_file(context, write.path)


@hook("after_call")
def after_tool(context: Context, result: ToolResult) -> str:
    moments = context.state(Hooks).moments
    return moments.after_tool(context, result) if moments else ""


@hook("before_end")
def before_stopping(context: Context, answer: str) -> str | None:
    moments = context.state(Hooks).moments
    return moments.before_stopping(context, answer) if moments else None


@hook("close")
def end_session(context: Context) -> None:
    if moments := context.state(Hooks).moments:
        moments.close(context)
