"""What --eval shows: progress on stderr, and then a table."""

import shutil
import sys
from collections.abc import Iterator

from rich.cells import cell_len, set_cell_size

from agent import inert, one_line, tell
from onefold_plugins.evals.trial import Result


class Progress:
    """In a terminal, one line follows the steps. Elsewhere each run has a line at its start and at its end."""

    def __init__(self) -> None:
        self.is_live = sys.stderr.isatty()
        self.title = ""

    def begin(self) -> None:
        if not self.is_live:
            tell(f"{self.title}: running")

    def draw(self, text: str) -> None:
        if self.is_live:
            line = set_cell_size(inert(one_line(text, 300)), shutil.get_terminal_size().columns - 1)
            print(f"\r{line}\r", end="", file=sys.stderr, flush=True)

    def step(self, words: str) -> None:
        self.draw(f"{self.title}: {words}")

    def end(self, result: Result, note: str = "") -> None:
        self.draw("")
        reason = one_line(result.error or result.detail, 300)
        tell(f"{self.title}: {verdict(result)}{note}. {reason}".strip())


def verdict(result: Result) -> str:
    return "provider error" if result.passed is None else "passed" if result.passed else "failed"


def figures(results: list[Result]) -> list[str]:
    costs = [result.cost for result in results]
    cost = "unknown" if None in costs else f"${sum(filter(None, costs)):.4f}"
    return [cost, f"{sum(result.seconds for result in results):.1f}", str(sum(result.steps for result in results))]


def aligned(rows: list[list[str]], names: int) -> Iterator[str]:
    """The first few columns hold names, and the others numbers."""
    rows = [list(map(inert, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = (" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        cells = enumerate(zip(row, gaps, strict=True))
        yield "  ".join(cell + gap if column < names else gap + cell for column, (cell, gap) in cells).rstrip()


def table(results: list[Result]) -> str:
    """Each run, then each model. A run that the provider broke off counts neither for nor against its model."""
    runs = [["Task", "Model", "Result", "Cost", "Seconds", "Steps"]]
    runs += [[result.task, result.model, verdict(result), *figures([result])] for result in results]
    totals = [["Model", "Passed", "Cost", "Seconds", "Steps", "Provider errors"]]
    for model in dict.fromkeys(result.model for result in results):
        own = [result for result in results if result.model == model]
        judged = [result for result in own if result.passed is not None]
        passed = sum(bool(result.passed) for result in judged)
        totals.append([model, f"{passed}/{len(judged)}", *figures(judged), str(len(own) - len(judged))])
    return "\n".join([*aligned(runs, 3), "", *aligned(totals, 1)])
