"""Where in a file a block goes, and whether it would erase too much there."""

import collections
import difflib
import itertools
import re
import textwrap
from collections.abc import Iterator
from typing import NamedTuple

from agent import indent_of
from onefold_plugins.small_models.words import (
    ADDITION,
    CHANGE_REQUEST,
    COMMENT,
    DEFINITION,
    MAX_COMPARED,
    REMOVAL,
    RENAMING,
    SURROUNDINGS,
    likeness,
    mentions,
    words_of,
)

ELISION = re.compile(
    r"(?im)^[^\w\n]{0,99}(\.\.\.|…|(the )?rest of|existing|other (code|settings)|其[他余])"
    r"|(#|//) .{0,40}(unchanged|same as before|remains? the same|rest of the (code|file)|不变|省略)"
)
METHOD = re.compile(  # the functions that DEFINITION does not see, in Go and JavaScript
    r"(?m)^[ \t]*+(?:func \([^)\n]*\) |(?:\w+ ){0,2})(?!(?:if|for|while|switch|catch|func|function)\b)(\w+)"
    r"(?:\(.*\{$| = .*=>)"
)
SETTING = re.compile(  # or a section, a decorator, the main guard or a line of the file's opening
    r"(?m)^[ \t]*+(?:export |const )?(?!(?:else|try|except|finally)\b|\d)([\w.-]++) ?[=:](?!//)"
    r'|"([\w.-]++)" ?:|^[ \t]*+(?:@|\[++|if (?=__name__))([\w.-]+)'
    r"|^(?:from \S+ )?(#!|package |import )"
)


def definition_end(lines: list[str], end: int) -> int:
    """Where the definition that opens these lines ends, or the later one that holds line `end`."""
    depth = len(indent_of(lines[0]))
    for index, line in enumerate(lines[end:], end):
        if line.strip() and len(indent_of(line)) <= depth and line.strip()[0] not in "){":
            return index + 1 if len(indent_of(line)) == depth and line.strip() in ("}", "};", "end") else end
        end = index + 1 if line.strip() else end
    return end


def enclosing(lines: list[str]) -> list[list[str]]:
    """For each line, the lines of the definitions that it is inside."""
    found: list[list[str]] = []
    inside: list[str] = []
    for line in lines:
        if line.strip() and line.strip()[0] not in "){":
            inside = [head for head in inside if len(indent_of(head)) < len(indent_of(line))]
        found.append(inside)
        inside = [*inside, line] if DEFINITION.match(line.strip()) else inside
    return found


def is_outer(line: str, heads: list[str]) -> bool:
    """Whether a line is no part of a function, and does not open a class."""
    return (not heads or "class " in heads[-1]) and not DEFINITION.match(line.strip())


def drops_lines(old: str, new: str, request: str) -> bool:
    """Whether lines go that the task did not ask to remove. A function's body may shrink, if no comment stands in."""
    sides = [[line for line in text.split("\n") if line.strip()] for text in (old, new)]
    before, after = ([line.strip(" \t,") for line in lines] for lines in sides)
    outer = [list(map(is_outer, lines, enclosing(lines), strict=True)) for lines in sides]
    asked = words_of(request) if REMOVAL.search(request) else set()
    for _, start, end, first, last in difflib.SequenceMatcher(None, before, after).get_opcodes():
        given = after[first:last]
        stand_in = any(map(COMMENT.match, given)) or (len(given) == 1 and given[0].startswith('"""'))
        elided = (stand_in or "pass" in given) and end - start > len(given) - given.count("pass")
        if elided or sum(outer[0][start:end]) > sum(outer[1][first:last]):
            opening, *rest = sides[0][start:end]
            heads = [line for line in rest if len(indent_of(line)) <= len(indent_of(opening))]
            heads = [line for line in heads if line[0] == "[" or opening[0] != "["]  # keys go with their section
            if any(re.search(r"\w", line) and not words_of(line) & asked for line in (opening, *heads)):
                return True
    return False


class Contents(NamedTuple):
    definitions: collections.Counter[str]
    settings: collections.Counter[str]  # outside any function
    returning: set[str]  # the functions that give a result


def contents_of(text: str) -> Contents:
    lines = list(zip(text.split("\n"), enclosing(text.split("\n")), strict=True))
    outer = "\n".join(line for line, heads in lines if is_outer(line, heads))
    functions = (*(DEFINITION.findall(line.strip()) or METHOD.findall(line)) for line, _ in lines)
    giving = "\n".join(heads[-1].strip() for line, heads in lines if heads and re.search(r"\b(return|yield) ", line))
    settings = map("".join, SETTING.findall(outer))
    return Contents(collections.Counter(functions), collections.Counter(settings), set(DEFINITION.findall(giving)))


def displaces_a_row(old: str, block: str, request: str) -> bool:
    """Whether a task that only adds has put its new row in the place of an old one."""
    rest, additions = ADDITION.subn("", request)
    if not additions or "import " in old or CHANGE_REQUEST.search(rest) or REMOVAL.search(rest):
        return False
    kept, rows = set(re.findall(r"\w+", block)), (set(re.findall(r"\w+", line)) for line in old.split("\n"))
    return any(row and len(row - kept) >= len(row & kept) for row in rows)


def does_harm(old: str, block: str, request: str) -> bool:
    """Whether putting a block in place of this text would lose what the task did not ask to be rid of."""
    had, has, request = contents_of(old), contents_of(block), SURROUNDINGS.sub("", request)
    if not had.definitions and displaces_a_row(old, block, request):
        return True
    if (had.returning & has.definitions.keys()) - has.returning and not re.search("(?i)return|返回", request):
        return True  # only the function's opening is given
    removal, lost = REMOVAL.search(request), set(had.definitions - has.definitions)
    if not removal:  # unlike a setting, a script's variable is read again, and its name is the model's to choose
        variables = re.findall(r"(?ms)^[ \t]*+(?:const )?([a-z]\w*) :?= (?=.*?[(\[{ ]\1\b(?! =))", old[:20_000])
        lost |= (had.settings - has.settings).keys() - variables
    gained = has.definitions - had.definitions or has.settings - had.settings
    may_go = removal or (gained and RENAMING.search(request))
    return not all(may_go and mentions(request, name) for name in lost) or drops_lines(old, block, request)


def places_for(block: str, text: str, request: str) -> Iterator[str]:
    """The text that a block could stand for. A small model gives a whole file or a part, and does not say which."""
    lines, given = re.findall(r".*\n|.+", text), block.strip("\n").split("\n")
    defined = DEFINITION.findall(given[0])
    starts = [i for i, line in enumerate(lines) if line.strip() == given[0].strip()]
    starts = starts or [i for i, line in enumerate(lines) if defined and DEFINITION.findall(line) == defined]
    if starts[:1] in ([], [0]) and len(lines) <= MAX_COMPARED:
        if likeness(text, block) >= 0.5 or all(line.strip() in block for line in lines):
            yield text
    heads, method = enclosing(lines), "(self" in given[0]  # a namesake in another class, or in none, is not the one
    starts = [i for i in starts if (heads[i] if method else "(self" not in lines[i])]
    if classes := [name for name in re.findall(r"\bclass (\w+)", text) if mentions(request, name)]:
        starts = [i for i in starts if not heads[i] or any(mentions(heads[i][0], name) for name in classes)]
    if len(starts) != 1:
        return
    rest = lines[starts[0] :]
    ends = range(1, min(2 * len(given) + 10, len(rest)) + 1)
    end = max(ends[:: len(ends) // 50 + 1], key=lambda end: likeness("".join(rest[:end]), block))
    if defined:
        end = definition_end(rest, 1 if definition_end(given, 1) == len(given) else end)
    else:  # a setting must not end up there twice
        keys = tuple(re.findall(r'(?m)^[ \t]*"?[\w.-]+"? ?[=:,]', block))
        section = itertools.takewhile(lambda line: line[0] != "[" if block[0] == "[" else line.strip(), rest[end:])
        end = max([end, *(number for number, line in enumerate(section, end + 1) if line.startswith(keys))])
    following = next((line for line in rest[end:] if line.strip() and not COMMENT.match(line)), "")
    if DEFINITION.search(block) and len(indent_of(following)) > len(indent_of(rest[0])):
        return  # the end of the old function would stay behind the new one
    part = "".join(rest[:end])
    balanced = all(part.count(a) - part.count(b) == block.count(a) - block.count(b) for a, b in ("{}", "[]", "()"))
    if (defined or likeness(part, block) >= 0.5) and (balanced or (defined and given[0].endswith(":"))):
        yield part


def indented_like(old: str, block: str) -> str:
    if re.search(r"(?m)^\t", old) and not re.search(r"(?m)^\t", block):
        if unit := min(re.findall(r"(?m)^ +(?=[^\s*])", block := textwrap.dedent(block)), default=""):
            block = re.sub(f"(?m)^(?:{unit})+", lambda match: match[0].replace(unit, "\t"), block)
    if indent_of(old.lstrip("\n")) == indent_of(block.lstrip("\n")):
        return block
    return textwrap.indent(textwrap.dedent(block), min(re.findall(r"(?m)^[ \t]*(?=\S)", old), key=len, default=""))


def edit_for(block: str, text: str, request: str) -> tuple[str, str] | None:
    """The old and new text that put a block into a file. None if it has no clear place, or would erase too much."""
    if len(ELISION.findall(block)) > len(ELISION.findall(text)):
        return None
    for old in places_for(block, text, request):
        if not does_harm(old, block, request):
            return old.strip("\n"), indented_like(old, block).strip("\n")
    fresh = DEFINITION.match(block) and set(DEFINITION.findall(block)).isdisjoint(DEFINITION.findall(text))
    return ("", f"\n\n{block}") if fresh and "(self" not in block.partition("\n")[0] else None
