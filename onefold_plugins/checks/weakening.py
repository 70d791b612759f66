"""Finds what a turn has taken out of the tests, which is the easiest way to make a check pass."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from agent import Context, ToolError, decode
from onefold_plugins._requests import count_turns

TEST_FILE = re.compile(
    r"(^|/)(tests?|specs?|__tests__)/.*\.(py|[cm]?[jt]sx?|rb|java|kt|cs|php|swift)$"
    r"|(^|/)test_[^/]*\.py$|_(test|spec)\.(py|go|rb)$|\.(test|spec)\.[cm]?[jt]sx?$|Tests?\.(java|kt|cs|php|swift)$"
    r"|\.rs$"  # Rust's are among the code
)
TEST_NAME = re.compile(
    r"""(?m)^[ \t]*(?:async |public )?(?:def|func|function) (?P<named>[tT]est\w*)"""
    r"""|^[ \t]*[xf]?(?:it|test)(?:\.\w+)*[( ]\s*["'`](?P<described>[^\n"'`]+)"""
    r"""|^[ \t]*(?:#\[(?:\w+::)?test\b|@Test\b|\[(?:Fact|Test)\b)[^{]{0,300}?\b(?:fn|fun|void|Task) (?P<marked>\w+)"""
)
ASSERTION = re.compile(r"\b(?:[aA]ssert|expect\(|require\.|raises\(|t\.(?:Error|Fatal))")
SKIP = re.compile(
    r"\bmark\.(?:skip|xfail)|\bpytest\.(?:skip|xfail)\(|@(?:unittest\.)?(?:skip|expectedFailure)|\bskipTest\("
    r"|\b(?:it|test|describe)\.(?:skip|todo|only|failing|fixme)\b|\bx(?:it|describe)\b|\bt\.Skip"
    r"|#\[ignore|@(?:Disabled|Ignore)\b"
)
COMMENT_LINE = re.compile(r"(?m)^[ \t]*(?://|#(?!\[)).*")


class Strength(NamedTuple):
    tests: Counter[str]
    assertions: int
    skips: int


def strength_of(text: str) -> Strength:
    code = COMMENT_LINE.sub("", text)
    tests = Counter("".join(names) for names in TEST_NAME.findall(code))
    return Strength(tests, len(ASSERTION.findall(code)), len(SKIP.findall(code)))


def present_text(context: Context, name: str) -> str:
    with contextlib.suppress(ToolError, OSError):
        return context.read_text(name)
    return ""


def losses(context: Context) -> Iterator[str]:
    """Each in words. A test that has only moved to another file is no loss."""
    originals = context.originals(TEST_FILE.search, count_turns(context))
    before = {name: strength_of(decode(data)) for name, data in originals.items()}
    after = {name: strength_of(present_text(context, name)) for name in originals}
    arrived = sum((after[name].tests - before[name].tests for name in originals), Counter[str]())
    for name, old in before.items():
        new = after[name]
        left = old.tests - new.tests
        if gone := left - arrived:
            yield f"{name} no longer has {', '.join(gone)}"
        elif old.tests and not left and new.assertions < old.assertions:
            yield f"{name} has fewer assertions"
        if old.tests and new.skips > old.skips:
            yield f"{name} skips more tests"
