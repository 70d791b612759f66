"""Where in a file a block goes."""

import re
import textwrap
from collections.abc import Iterator

from agent import indent_of
from onefold_plugins.small_models.losses import does_harm
from onefold_plugins.small_models.outline import can_end_definition, depth_of, enclosing
from onefold_plugins.small_models.words import COMMENT, DEFINITION, MAX_COMPARED, likeness, mentions

LEAST_LIKENESS = 0.5
SPARE_LINES = 10  # a block stands for at most twice its own lines and this many more
MAX_ENDS_TRIED = 50
CLOSING_LINES = ("}", "};", "end")
BRACKETS = {"{": "}", "[": "]", "(": ")"}
KEY = re.compile(r'(?m)^[ \t]*"?[\w.-]+"? ?[=:,]')  # of a setting or a row
TAB_INDENT = re.compile(r"(?m)^\t")
SPACE_INDENT = re.compile(r"(?m)^ +(?=[^\s*])")  # the space before a comment's star is no indent
ELISION = re.compile(
    r"(?im)^[^\w\n]{0,99}(\.\.\.|…|(the )?rest of|existing\b|other (code|settings)|其[他余])"
    r"|(#|//) .{0,40}(unchanged|same as before|remains? the same|rest of the (code|file)|不变|省略)"
)


def definition_end(lines: list[str], end: int) -> int:
    """Where the definition that opens these lines ends, or the later one that holds line `end`."""
    depth = depth_of(lines[0])
    for number, line in enumerate(lines[end:], end + 1):
        if can_end_definition(line) and depth_of(line) <= depth:
            closes_it = depth_of(line) == depth and line.strip() in CLOSING_LINES
            return number if closes_it else end
        if line.strip():
            end = number
    return end


def lines_of(block: str) -> list[str]:
    return block.strip("\n").split("\n")


def is_method(line: str) -> bool:
    return "(self" in line


def starts_for(opening: str, lines: list[str]) -> list[int]:
    """The lines that equal a block's first, or else those that define the same name."""
    equal = [index for index, line in enumerate(lines) if line.strip() == opening.strip()]
    defined = DEFINITION.findall(opening)
    if equal or not defined:
        return equal
    return [index for index, line in enumerate(lines) if DEFINITION.findall(line) == defined]


def could_be_whole_file(block: str, lines: list[str], starts: list[int]) -> bool:
    starts_further_down = starts and starts[0] > 0
    if starts_further_down or len(lines) > MAX_COMPARED:
        return False
    is_alike = likeness("".join(lines), block) >= LEAST_LIKENESS
    return is_alike or all(line.strip() in block for line in lines)


def starts_in_scope(starts: list[int], opening: str, lines: list[str], request: str) -> list[int]:
    """A namesake in another class, or in none, is not the one that is meant."""
    heads = enclosing(lines)
    classes = re.findall(r"\bclass (\w+)", "".join(lines))
    asked = [name for name in classes if mentions(request, name)]

    def is_in_scope(start: int) -> bool:
        if is_method(lines[start]) and not is_method(opening):
            return False
        if not heads[start]:
            return not is_method(opening)
        outermost = heads[start][0]
        return not asked or any(mentions(outermost, name) for name in asked)

    return [start for start in starts if is_in_scope(start)]


def likeliest_end(block: str, lines: list[str]) -> int:
    """How many of these lines are most like the block."""
    longest = min(2 * len(lines_of(block)) + SPARE_LINES, len(lines))
    step = longest // MAX_ENDS_TRIED + 1
    ends = range(1, longest + 1, step)
    return max(ends, key=lambda end: likeness("".join(lines[:end]), block))


def ends_section(line: str, block: str) -> bool:
    """A `[section]` runs to the next one, and other settings to an empty line."""
    return line[0] == "[" if block[0] == "[" else not line.strip()


def settings_end(block: str, lines: list[str]) -> int:
    """The likeliest end, or past the section's last key that would otherwise be there twice."""
    keys = tuple(KEY.findall(block))
    end = likeliest_end(block, lines)
    for number, line in enumerate(lines[end:], end + 1):
        if ends_section(line, block):
            break
        if line.startswith(keys):
            end = number
    return end


def part_end(block: str, lines: list[str]) -> int:
    """How many of these lines a block stands for, if it starts at the first."""
    given = lines_of(block)
    if not DEFINITION.search(given[0]):
        return settings_end(block, lines)
    is_one_definition = definition_end(given, 1) == len(given)
    return definition_end(lines, 1 if is_one_definition else likeliest_end(block, lines))


def goes_on_after(lines: list[str], end: int) -> bool:
    """Whether the next code from line `end` on is deeper than the first line."""
    code = (line for line in lines[end:] if line.strip() and not COMMENT.match(line))
    return depth_of(next(code, "")) > depth_of(lines[0])


def open_brackets(text: str) -> list[int]:
    return [text.count(opening) - text.count(closing) for opening, closing in BRACKETS.items()]


def can_stand_for(block: str, part: str) -> bool:
    opening = lines_of(block)[0]
    is_balanced = open_brackets(part) == open_brackets(block)
    if DEFINITION.search(opening):
        return is_balanced or opening.endswith(":")  # in Python, no bracket ends a definition
    return is_balanced and likeness(part, block) >= LEAST_LIKENESS


def places_for(block: str, text: str, request: str) -> Iterator[str]:
    """What a block could stand for: a model does not say if it gives a whole file or a part."""
    lines = re.findall(r".*\n|.+", text)  # unlike splitlines, this breaks only at "\n"
    opening = lines_of(block)[0]
    starts = starts_for(opening, lines)
    if could_be_whole_file(block, lines, starts):
        yield text
    starts = starts_in_scope(starts, opening, lines, request)
    if len(starts) != 1:
        return
    rest = lines[starts[0] :]
    end = part_end(block, rest)
    if DEFINITION.search(block) and goes_on_after(rest, end):
        return  # the end of the old function would stay behind the new one
    part = "".join(rest[:end])
    if can_stand_for(block, part):
        yield part


def with_tabs(block: str) -> str:
    block = textwrap.dedent(block)
    level = min(SPACE_INDENT.findall(block), default="")
    if not level:
        return block
    return re.sub(f"(?m)^(?:{level})+", lambda indent: indent[0].replace(level, "\t"), block)


def first_indent(text: str) -> str:
    return indent_of(text.lstrip("\n"))


def indented_like(old: str, block: str) -> str:
    if TAB_INDENT.search(old) and not TAB_INDENT.search(block):
        block = with_tabs(block)
    if first_indent(old) == first_indent(block):
        return block
    indents = re.findall(r"(?m)^[ \t]*(?=\S)", old)
    margin = min(indents, key=len, default="")
    return textwrap.indent(textwrap.dedent(block), margin)


def can_be_appended(block: str, text: str) -> bool:
    """Whether a block defines only new names, and needs no class around it."""
    first_line = block.partition("\n")[0]
    if not DEFINITION.match(block) or is_method(first_line):
        return False
    return set(DEFINITION.findall(block)).isdisjoint(DEFINITION.findall(text))


def edit_for(block: str, text: str, request: str) -> tuple[str, str] | None:
    """The old and new text that put a block into a file, if it has a clear and harmless place."""
    if len(ELISION.findall(block)) > len(ELISION.findall(text)):
        return None
    for old in places_for(block, text, request):
        if not does_harm(old, block, request):
            return old.strip("\n"), indented_like(old, block).strip("\n")
    if can_be_appended(block, text):
        return "", f"\n\n{block}"
    return None
