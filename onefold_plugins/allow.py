"""/allow: what this project may do without asking."""

import re
from collections.abc import Iterator
from pathlib import Path

from agent import WHOLE_NETWORK, Context, UsageError, command
lazy from onefold_plugins.network.hosts import HOST_PATTERN, host_pattern

FORMS = "/allow host NAME | env NAME | folder DIR | network | command PROGRAM SUBCOMMAND | remove N"
TITLES = {"outside": "command", "env": "env", "trust": "this project's tools"}


def listing(context: Context) -> Iterator[str]:
    rules = context.allowances()
    for number, (rule, lasts) in enumerate(rules.items(), 1):
        kind, _, what = rule.partition(": ")
        yield f"{number:>3}  {TITLES.get(kind, kind)} {what}{'' if lasts else '  (until you exit)'}"
    flags = context.settings.flags
    for kind, names in (("host", flags.allow_host), ("folder", flags.add_dir)):
        yield from (f"     {kind} {name}  (by a flag)" for name in names)
    if not (rules or flags.allow_host or flags.add_dir):
        yield "Nothing is allowed beyond the sandbox."
    yield FORMS


def folder_rule(context: Context, written: str) -> str:
    folder = (context.workdir / Path(written).expanduser()).resolve()
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder.")
    if Path.home().resolve().is_relative_to(folder):
        raise UsageError(f"{folder} holds all your files. Name a narrower folder.")
    return f"folder: {folder}"


def rule_for(context: Context, kind: str, what: str) -> str:
    if kind == "network" and not what:
        return WHOLE_NETWORK
    if kind == "host" and re.fullmatch(HOST_PATTERN, host_pattern(what)):
        return f"host: {host_pattern(what)}"
    if kind == "env" and (what.isidentifier() or what.startswith("~/")):
        return f"env: {what}"
    if kind == "folder" and what:
        return folder_rule(context, what)
    if kind == "command" and re.fullmatch(r"[\w.-]+( -m \w+)? [a-z][a-z-]*", what):
        return f"outside: {what}"
    raise UsageError(f"Write one of: {FORMS}")


def remove(context: Context, what: str) -> None:
    """By its number in the list, or as the list shows it."""
    for number, rule in enumerate(context.allowances(), 1):
        kind, _, name = rule.partition(": ")
        if what in (str(number), name, f"{TITLES.get(kind, kind)} {name}") or (what, rule) == (
            "network",
            WHOLE_NETWORK,
        ):
            context.allow(rule, allowed=False)
            return context.notice(f"No longer allowed: {name}")
    raise UsageError(f"{what} is not in the list that /allow shows.")


@command
def allow(context: Context, argument: str) -> None:
    """show or change what is allowed here"""
    kind, _, what = argument.partition(" ")
    what = what.strip().strip("\"'")
    if not kind:
        context.notice("\n".join(listing(context)))
    elif kind == "remove":
        remove(context, what)
    else:
        rule = rule_for(context, kind, what)
        context.allow(rule)
        context.notice(f"Allowed in this project from now on: {rule.partition(': ')[2]}")
