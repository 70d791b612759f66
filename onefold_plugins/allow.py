"""/allow: what this project may do without asking."""

import contextlib
import os
import re
from pathlib import Path

from agent import WHOLE_NETWORK, Context, UsageError, command
lazy from onefold_plugins.network.hosts import HOST_FORMS, Gate, host_pattern

FORMS = "/allow host NAME | env NAME | folder DIR | network | command PROGRAM SUBCOMMAND | remove N"
NO_FILTER = "This sandbox cannot filter by host, so only /allow network takes effect in it."
TITLES = {"outside": "command", "trust": "this project's tools"}


def in_words(rule: str) -> str:
    kind, _, what = rule.partition(": ")
    return "network" if rule == WHOLE_NETWORK else f"{TITLES.get(kind, kind)} {what}"


def by_flags(context: Context) -> list[str]:
    """These hold until exit, whatever is removed here."""
    flags = context.settings.flags
    found = [f"host {host_pattern(host)}" for host in flags.allow_host]
    found += [f"folder {folder.resolve()}" for folder in flags.add_dir]
    found += ["network"] * flags.allow_network
    found += ["every command, outside the sandbox"] * flags.no_sandbox
    return [*found, *flags.allow]


def removable(context: Context) -> dict[str, bool]:
    """Each rule, and whether it lasts."""
    flagged = by_flags(context)
    rules = context.allowances().items()
    return {rule: lasts for rule, lasts in rules if lasts or in_words(rule) not in flagged}


def listing(context: Context) -> list[str]:
    lines = []
    for number, (rule, lasts) in enumerate(removable(context).items(), 1):
        lines.append(f"{number:>3}  {in_words(rule)}{'' if lasts else '  (until you exit)'}")
    lines += [f"     {words}  (by a flag)" for words in by_flags(context)]
    return lines or ["Nothing is allowed beyond the sandbox."]


def folder_rule(context: Context, written: str) -> str:
    folder = Path(os.path.realpath(context.workdir / os.path.expanduser(written)))
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is not a folder.")
    if Path.home().resolve().is_relative_to(folder):
        raise UsageError(f"{folder} holds all your files. Name a narrower folder.")
    ours = context.settings.config_folder, context.settings.data_folder
    if any(folder.is_relative_to(own.resolve()) for own in ours):
        raise UsageError(f"{folder} is Onefold's own, and stays hidden from commands.")
    return f"folder: {folder}"


def host_rule(written: str) -> str:
    if not (pattern := host_pattern(written)):
        raise UsageError(f"/allow host takes {HOST_FORMS}, not {written!r}.")
    return f"host: {pattern}"


def rule_for(context: Context, words: str) -> str:
    kind, what = first_word(words)
    if kind == "network" and not what:
        return WHOLE_NETWORK
    if kind == "host" and what:
        return host_rule(what)
    if kind == "env" and (what.removeprefix("$").isidentifier() or what.startswith("~/")):
        return f"env: {what.removeprefix('$')}"
    if kind == "folder" and what:
        return folder_rule(context, what)
    program = " ".join(what.split())
    if kind == "command" and re.fullmatch(r"[\w.-]+( -m \w+)? [a-z][a-z-]*", program):
        return f"outside: {program}"
    raise UsageError(f"Write one of: {FORMS}")


def first_word(words: str) -> tuple[str, str]:
    first, _, rest = words.partition(" ")
    return first, rest.strip().strip("\"'")


def remove(context: Context, what: str) -> None:
    """By its number in the list, as the list shows it, or as it was added."""
    if not what:
        raise UsageError("/allow remove takes a number from the list that /allow shows.")
    with contextlib.suppress(UsageError):
        what = in_words(rule_for(context, what))
    flagged = by_flags(context)
    for number, rule in enumerate(removable(context), 1):
        name = rule.partition(": ")[2]
        if what in (str(number), name, in_words(rule)):
            context.allow(rule, allowed=False)
            still = ", once you exit: a flag allows it too" if in_words(rule) in flagged else ""
            return context.notice(f"No longer allowed: {name}{still}")
    if what in flagged:
        raise UsageError(f"A flag allows {what} until you exit.")
    raise UsageError(f"{what} is not in the list that /allow shows.")


@command
def allow(context: Context, argument: str) -> None:
    """show or change what is allowed here"""
    kind, what = first_word(argument)
    if not kind:
        context.notice("\n".join([*listing(context), FORMS]))
    elif kind == "remove":
        remove(context, what)
    else:
        rule = rule_for(context, argument)
        context.allow(rule)
        context.notice(f"Allowed in this project from now on: {rule.partition(': ')[2]}")
        if kind == "host" and not context.state(Gate).can_filter:
            context.notice(NO_FILTER, warning=True)
