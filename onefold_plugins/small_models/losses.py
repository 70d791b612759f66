"""Whether a block would erase something that the task did not ask to be rid of."""

import difflib
import re

from onefold_plugins.small_models.outline import (
    Contents,
    contents_of,
    depth_of,
    enclosing,
    is_outer,
)
from onefold_plugins.small_models.words import (
    ADDITION,
    CHANGE_REQUEST,
    COMMENT,
    REMOVAL,
    RENAMING,
    RETURNING,
    SURROUNDINGS,
    mentions,
    words_of,
)

MAX_SEARCHED_CHARACTERS = 20_000  # VARIABLE looks through the rest of the text at each assignment
VARIABLE = re.compile(  # unlike a setting, it is read again
    r"(?ms)^[ \t]*+(?:const )?([a-z]\w*) :?= (?=.*?[(\[{ ]\1\b(?! =))"
)


def filled_lines(text: str) -> list[str]:
    return [line for line in text.split("\n") if line.strip()]


def bare(lines: list[str]) -> list[str]:
    """Without indentation and commas, which change when a line's neighbours do."""
    return [line.strip(" \t,") for line in lines]


def outer_flags(lines: list[str]) -> list[bool]:
    return list(map(is_outer, lines, enclosing(lines), strict=True))


def stands_in(given: list[str], replaced: list[str]) -> bool:
    """Whether a comment, a lone docstring or `pass` takes the place of more lines than itself."""
    has_comment = any(map(COMMENT.match, given))
    is_docstring = len(given) == 1 and given[0].startswith('"""')
    if not (has_comment or is_docstring or "pass" in given):
        return False
    return len(replaced) > len(given) - given.count("pass")


def leading_lines(lines: list[str]) -> list[str]:
    """The lines that a task must name to remove all of these. The others go with one of them."""
    opening = lines[0]
    leading = [line for line in lines if depth_of(line) <= depth_of(opening)]
    if opening.startswith("["):  # keys go with their section, though they are no deeper
        return [line for line in leading if line.startswith("[")]
    return leading


def asks_to_remove(request: str, lines: list[str]) -> bool:
    asked = words_of(request) if REMOVAL.search(request) else set()
    worded = [line for line in leading_lines(lines) if re.search(r"\w", line)]
    return all(words_of(line) & asked for line in worded)


def drops_lines(old: str, new: str, request: str) -> bool:
    """Whether lines go unasked. A function's body may shrink, if nothing stands in for the rest."""
    old_lines = filled_lines(old)
    new_lines = filled_lines(new)
    old_outer = outer_flags(old_lines)
    new_outer = outer_flags(new_lines)
    matcher = difflib.SequenceMatcher(None, bare(old_lines), bare(new_lines))
    for _, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        replaced = old_lines[old_start:old_end]
        given = bare(new_lines[new_start:new_end])
        has_fewer_outer = sum(new_outer[new_start:new_end]) < sum(old_outer[old_start:old_end])
        if has_fewer_outer or stands_in(given, replaced):
            if not asks_to_remove(request, replaced):
                return True
    return False


def only_adds(request: str) -> bool:
    rest, additions = ADDITION.subn("", request)
    return bool(additions) and not (CHANGE_REQUEST.search(rest) or REMOVAL.search(rest))


def displaces_a_row(old: str, block: str, request: str) -> bool:
    """Whether a task that only adds has put its new row in the place of an old one."""
    is_code = "import " in old
    if is_code or not only_adds(request):
        return False
    kept = set(re.findall(r"\w+", block))
    rows = (set(re.findall(r"\w+", line)) for line in old.split("\n"))
    return any(len(row - kept) >= len(row & kept) for row in rows if row)


def cuts_a_function_short(had: Contents, has: Contents, request: str) -> bool:
    """Whether a function has lost its result, a sign that only its opening is given."""
    should_return = had.returning & has.definitions.keys()
    return bool(should_return - has.returning) and not RETURNING.search(request)


def loses_a_name(old: str, had: Contents, has: Contents, request: str) -> bool:
    """Whether a definition or setting goes that the task did not ask to remove or rename."""
    lost = set(had.definitions - has.definitions)
    if REMOVAL.search(request):  # then `drops_lines` alone judges the settings
        return not all(mentions(request, name) for name in lost)
    # A variable's name is the model's to choose.
    variables = VARIABLE.findall(old[:MAX_SEARCHED_CHARACTERS])
    lost |= set(had.settings - has.settings).difference(variables)
    gained = has.definitions - had.definitions or has.settings - had.settings
    if gained and RENAMING.search(request):
        return not all(mentions(request, name) for name in lost)
    return bool(lost)


def does_harm(old: str, block: str, request: str) -> bool:
    """Whether a block in the place of this text would lose something unasked."""
    request = SURROUNDINGS.sub("", request)
    had = contents_of(old)
    has = contents_of(block)
    return (
        (not had.definitions and displaces_a_row(old, block, request))
        or cuts_a_function_short(had, has, request)
        or loses_a_name(old, had, has, request)
        or drops_lines(old, block, request)
    )
