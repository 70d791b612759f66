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
RUNNER = r"\b(?:pytest|addopts|jest|vitest|mocha|unittest|(?:npm|yarn|go|cargo|mvn)(?: run)? test)\b[^\n&;]*"
LEAVES_OUT = frozendict({  # what the person is told, and a pattern
    "--deselect": r"--deselect",
    "--ignore": rf"""(?m)(?:{RUNNER}|^[ \t"']*)--ignore(?:-glob)?[ =]""",
    "a filter": rf"""{RUNNER}-[km] [\\"']*not\b""",
    "collect_ignore": r"collect_ignore|testPathIgnorePatterns|excludeTestsMatching",
    "a skip": r"add_marker\(.*(?:skip|xfail)|skipTests>true",
    "|| true": rf"{RUNNER}\|\| *(?:true|exit 0)|testFailureIgnore>true|ignoreFailures\W+true",
    "no tests to run": r'passWithNoTests|"test": *"(?:true|echo|exit 0)(?!.*(?:&&|exit 1))',
})  # fmt: skip
PIECE = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[ \t](?:#|//).*|(?s:.)""")
MAX_ASSERTION = 2000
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
            essence = essence_at(code, assertion.start())
            self.assertions[essence] += 1
            self.owners[essence] = names[places[bisect.bisect(places, assertion.start()) - 1]]
        for skip in SKIP.finditer(code):
            following = bisect.bisect(places, skip.start())
            around = places[max(following - 1, 0) : following + 1]
            self.skipped.add(names[min(around, key=lambda place: code.count("\n", *sorted((place, skip.start()))))])


def essence_at(code: str, start: int) -> str:
    """An assertion to the end of its brackets, without comments and what a formatter may change."""
    pieces = []
    depth = 0
    for found in PIECE.finditer(code, start, start + MAX_ASSERTION):
        piece = found[0]
        depth += (piece in ("(", "[")) - (piece in (")", "]"))
        if piece == "\n" and depth <= 0:
            break
        if piece[0] not in " \t":
            pieces.append(piece)
    return re.sub(r"""[\s"'`(),;]""", "", "".join(pieces))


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
        for kind, pattern in LEAVES_OUT.items():
            if len(re.findall(pattern, after)) > len(re.findall(pattern, before)):
                yield f"the runner now has {kind}"
    old, new = strengths(context)
    are_only_renamed = new.tests.total() >= old.tests.total() and new.assertions >= old.assertions
    if (gone := old.tests - new.tests) and not are_only_renamed:
        yield f"gone: {', '.join(gone)}"
    elif new.assertions.total() < old.assertions.total():
        yield f"assertions went from {old.assertions.total()} to {new.assertions.total()}"
    if skipped := sorted(old.tests.keys() & new.skipped - old.skipped):
        yield f"skipped: {', '.join(skipped)}"
