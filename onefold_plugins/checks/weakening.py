"""Finds what a turn has taken out of the tests, which is the easiest way to make a check pass."""

import bisect
import contextlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from agent import Context, ToolError, decode
from onefold_plugins._requests import count_turns

TEST_FILE = re.compile(
    r"(^|/)(tests?|specs?|__tests__)/.*\.(py|[cm]?[jt]sx?|rb|java|kt|cs|php|swift)$"
    r"|(^|/)test_[^/]*\.py$|_(test|spec)\.(py|go|rb)$|\.(test|spec)\.[cm]?[jt]sx?$|Tests?\.(java|kt|cs|php|swift)$"
    r"|\.rs$"  # Rust's are among the code
)
TEST_NAME = re.compile(
    r"""(?m)^[ \t]*(?:async |public )?(?:def|func|function) ([tT]est\w*)"""
    r"""|^[ \t]*[xf]?(?:it|test)(?:\.\w+)*[( ]\s*(["'`])((?:\\.|(?!\2)[^\n\\])*+)"""
    r"""|^[ \t]*(?:#\[(?:\w+::)?test\b|@Test\b|\[(?:Fact|Test)\b)[^{]{0,300}?\b(?:fn|fun|void|Task) (\w+)"""
)
ASSERTION = re.compile(r"\b(?:[aA]ssert|(?<!\.)expect\(|require\.|raises\(|t\.(?:Error|Fatal)).*")
SKIP = re.compile(
    r"\bmark\.(?:skip|xfail)|\bpytest\.(?:skip|xfail)\(|@(?:unittest\.)?(?:skip|expectedFailure)|\bskipTest\("
    r"|\b(?:it|test|describe)\.(?:skip|todo|only|failing|fixme)\b|\bx(?:it|describe)\b|\bt\.Skip"
    r"|#\[ignore|@(?:Disabled|Ignore)\b"
)
RUNNER_FILE = re.compile(
    r"(^|/)(pytest\.ini|tox\.ini|setup\.cfg|pyproject\.toml|conftest\.py|package\.json|Makefile|pom\.xml"
    r"|build\.gradle(\.kts)?|(jest|vitest|vite)\.config\.\w+|\.mocharc\.\w+)$"
)
LEAVES_OUT = re.compile(
    r"--(?:deselect|ignore(?:-glob)?(?![\w-])|passWithNoTests|collect-only)|-[km] [\\\"']*not\b|collect_ignore"
    r"|norecursedirs|testPathIgnorePatterns|passWithNoTests|skipTests>true|testFailureIgnore>true|ignoreFailures"
    r"|excludeTestsMatching|mark\.(?:skip|xfail)\b|(?:test|jest)\b.*\|\| *(?:true|exit 0)"
    r'|"test": *"(?:true|echo|exit 0)(?!.*&&)'
)
IDLE_LINE = re.compile(r"(?m)^[ \t]*(?://|#(?!\[)|(?:import|from|use|using) ).*")


class Strength:
    """Of some files together, so that what only moves between them is no loss."""

    def __init__(self, texts: Iterable[str]) -> None:
        self.tests = Counter[str]()
        self.assertions = Counter[str]()
        self.owners: dict[str, str] = {}  # by assertion, its test
        self.skipped: set[str] = set()
        for text in texts:
            self.add(IDLE_LINE.sub("", text))

    def add(self, code: str) -> None:
        if not (names := {test.end(): name_of(test) for test in TEST_NAME.finditer(code)}):
            return
        self.tests.update(names.values())
        places = list(names)
        for assertion in ASSERTION.finditer(code, places[0]):
            essence = re.sub(r"""[\s"'`(),;]""", "", assertion[0])
            self.assertions[essence] += 1
            self.owners[essence] = names[places[bisect.bisect(places, assertion.start()) - 1]]
        for skip in SKIP.finditer(code):
            following = bisect.bisect(places, skip.start())
            around = places[max(following - 1, 0) : following + 1]
            self.skipped.add(names[min(around, key=lambda place: code.count("\n", *sorted((place, skip.start()))))])


def name_of(test: re.Match[str]) -> str:
    return (test[1] or test[3] or test[4] or "").replace("\\", "")


def versions_of(context: Context, kind: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    """Before and after, for each changed file that may be read."""
    for name, original in context.originals(kind.search, count_turns(context)).items():
        with contextlib.suppress(ToolError, OSError):
            yield decode(original), context.read_text(name) if (context.workdir / name).exists() else ""


def strengths(context: Context) -> tuple[Strength, Strength]:
    versions = list(versions_of(context, TEST_FILE))
    return Strength(before for before, _ in versions), Strength(after for _, after in versions)


def changed_expectations(context: Context) -> Iterator[str]:
    """Often the task calls for them."""
    old, new = strengths(context)
    if tests := dict.fromkeys(old.owners[assertion] for assertion in old.assertions - new.assertions):
        yield f"assertions changed in {', '.join(tests)}"


def losses(context: Context) -> Iterator[str]:
    for before, after in versions_of(context, RUNNER_FILE):
        if added := Counter(LEAVES_OUT.findall(after)) - Counter(LEAVES_OUT.findall(before)):
            yield f"the runner now has {', '.join(added)}"
    old, new = strengths(context)
    are_only_renamed = new.tests.total() >= old.tests.total() and new.assertions >= old.assertions
    if (gone := old.tests - new.tests) and not are_only_renamed:
        yield f"gone: {', '.join(gone)}"
    elif new.assertions.total() < old.assertions.total():
        yield f"assertions went from {old.assertions.total()} to {new.assertions.total()}"
    if skipped := sorted(old.tests.keys() & new.skipped - old.skipped):
        yield f"skipped: {', '.join(skipped)}"
