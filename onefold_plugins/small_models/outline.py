"""What a text defines and sets, judged by indentation and a few patterns, in any language."""

import re
from collections import Counter
from typing import NamedTuple

from agent import indent_of
from onefold_plugins.small_models.words import DEFINITION

METHOD = re.compile(  # the functions that DEFINITION does not see, in Go and JavaScript
    r"(?m)^[ \t]*+(?:func \([^)\n]*\) |(?:\w+ ){0,2})"  # a receiver or modifiers
    r"(?!(?:if|for|while|switch|catch|func|function)\b)(\w+)"
    r"(?:\(.*\{$| = .*=>)"
)
SETTING = re.compile(
    r"(?m)^[ \t]*+(?:export |const )?(?!(?:else|try|except|finally)\b|\d)([\w.-]++) ?[=:](?!//)"
    r'|"([\w.-]++)" ?:'  # a key in JSON
    r"|^[ \t]*+(?:@|\[++|if (?=__name__))([\w.-]+)"  # a decorator, a section or the main guard
    r"|^(?:from \S+ )?(#!|package |import )"  # a line of the file's opening
)
RESULT = re.compile(r"\b(return|yield) ")


class Contents(NamedTuple):
    definitions: Counter[str]
    settings: Counter[str]  # outside any function
    returning: set[str]  # the functions that give a result


def depth_of(line: str) -> int:
    return len(indent_of(line))


def can_end_definition(line: str) -> bool:
    """A signature's `)` or a body's `{` is as shallow as its definition, but is part of it."""
    code = line.strip()
    return bool(code) and not code.startswith((")", "{"))


def enclosing(lines: list[str]) -> list[list[str]]:
    """For each line, its heads: the lines that open the definitions around it, outermost first."""
    found: list[list[str]] = []
    heads: list[str] = []
    for line in lines:
        if can_end_definition(line):
            heads = [head for head in heads if depth_of(head) < depth_of(line)]
        found.append(heads)
        if DEFINITION.match(line.strip()):
            heads = [*heads, line]
    return found


def is_outer(line: str, heads: list[str]) -> bool:
    """Whether a line is no part of a function, and does not open a class."""
    is_in_function = heads and "class " not in heads[-1]
    return not is_in_function and not DEFINITION.match(line.strip())


def contents_of(text: str) -> Contents:
    lines = text.split("\n")
    definitions: Counter[str] = Counter()
    outer_lines: list[str] = []
    returning: set[str] = set()
    for line, heads in zip(lines, enclosing(lines), strict=True):
        definitions.update(DEFINITION.findall(line.strip()) or METHOD.findall(line))
        if is_outer(line, heads):
            outer_lines.append(line)
        if heads and RESULT.search(line):
            returning.update(DEFINITION.findall(heads[-1].strip()))
    matches = SETTING.findall("\n".join(outer_lines))
    settings = Counter("".join(groups) for groups in matches)
    return Contents(definitions, settings, returning)
