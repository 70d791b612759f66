"""A report of full pages. Each word is placed by itself, as many programs do it."""

import re

from features.cases import Samples
from features.interfaces import Interface
from features.material import prose
from harness import Onefold
from pdfs import pdf
from script import read

SIZES = (50, 500)
UNIT = "pages"
WORDS_IN_A_LINE = 10


def page(number: int) -> str:
    placed = []
    for index, word in enumerate(re.findall(r"[A-Za-z]{1,11}", prose(number, 3000))):
        row, column = divmod(index, WORDS_IN_A_LINE)
        placed.append(f"BT /Latin 9 Tf {30 + 55 * column} {770 - 13 * row} Td ({word}) Tj ET")
    return "\n".join(placed)


def prepare(onefold: Onefold, size: int) -> None:
    onefold.write("report.pdf", pdf(*map(page, range(size))))


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    pages = onefold.read("report.pdf").count("/MediaBox")
    steps = {
        "the first read": read("report.pdf"),
        "the last 20 pages": read("report.pdf", offset=pages - 19),
        "one page as an image": read("report.pdf", offset=pages // 2, limit=1),
    }
    for _ in range(runs):
        with interface(onefold) as program:
            turn = program.turn(*steps.values())
        assert all(f"a PDF of {pages} pages" in result for result in turn.results)
        yield from zip((f"A PDF, {what}" for what in steps), turn.steps, strict=True)
