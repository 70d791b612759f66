"""Makes docs/screenshot.svg from a run of agent.py in a pseudo-terminal: python docs/screenshot.py

The model's replies are scripted below. The edits, the check and the screen are real. Needs the test extra.
"""

import itertools
import sys
from html import escape
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests/support"))

import pyte
from harness import SOURCE, Onefold, install
from isolation import isolate, remove, scratch_folder
from script import Reply, call
from server import ScriptedModel

COLUMNS, ROWS = 92, 36
CELL_WIDTH, CELL_HEIGHT, MARGIN = 8.4, 19, 18
BACKGROUND = "#16181d"
COLOURS = {
    "default": "#dcdfe4",
    "red": "#f07178",
    "green": "#98c379",
    "brown": "#e5c07b",
    "magenta": "#c678dd",
    "cyan": "#56b6c2",
}
FILES = {
    "AGENTS.md": "Keep functions short.\n",
    "stats.py": "def median(values):\n    values = sorted(values)\n    return values[len(values) // 2]\n",
    "test_stats.py": (
        "from stats import median\n\n\ndef test_even():\n    assert median([1, 2, 3, 4]) == 2.5\n\n\n"
        "def test_odd():\n    assert median([1, 2, 9]) == 2\n"
    ),
}
CHECK = "pytest -q --tb=no"
TASK = "median([1, 2, 3, 4]) should be 2.5. Fix stats.py."
FIRST_TRY = {
    "old_text": "    return values[len(values) // 2]",
    "new_text": "    middle = len(values) // 2\n    return (values[middle - 1] + values[middle]) / 2",
}
SCRIPT = [
    call("edit_file", path="stats.py", **FIRST_TRY),
    "It now averages the two middle values.",
    Reply(
        "That broke lists of odd length.",
        [call("edit_file", path="stats.py", old_text="[middle - 1]", new_text="[-middle - 1]")],
    ),
    "**Fixed.** `median` now handles both even and odd lengths.",
]


def picture(screen):
    """The cells of a pyte screen as SVG. Each run of text is fitted to its cells, whatever font the reader has."""
    rows = [row for row in range(screen.lines) if screen.line(row).strip()]
    width, height = round(COLUMNS * CELL_WIDTH + 2 * MARGIN), (rows[-1] + 1) * CELL_HEIGHT + 2 * MARGIN
    yield (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="14">'
    )
    yield f'<rect width="100%" height="100%" rx="8" fill="{BACKGROUND}"/>'
    for row in rows:
        cells, column = [screen.buffer[row][column] for column in range(len(screen.line(row).rstrip()))], 0
        for style, run in itertools.groupby(cells, lambda cell: cell._replace(data="")):
            text = "".join(cell.data for cell in run)
            looks = ' font-weight="bold"' * style.bold + ' opacity="0.6"' * style.blink
            yield (
                f'<text x="{MARGIN + column * CELL_WIDTH:.1f}" y="{MARGIN + row * CELL_HEIGHT + 14}" '
                f'textLength="{len(text) * CELL_WIDTH:.1f}" fill="{COLOURS[style.fg]}"{looks}>'
                f"{escape(text).replace(' ', '&#160;')}</text>"
            )
            column += len(text)
    x, y = MARGIN + screen.cursor.x * CELL_WIDTH, MARGIN + screen.cursor.y * CELL_HEIGHT
    yield f'<rect x="{x:.1f}" y="{y + 1}" width="{CELL_WIDTH}" height="{CELL_HEIGHT - 2}" fill="{COLOURS["default"]}"/>'
    yield "</svg>\n"


def main():
    isolate()
    pyte.graphics.TEXT[2] = "+blink"  # pyte does not record dim text, so its unused blink flag stands in
    base = scratch_folder()
    with ScriptedModel(SCRIPT) as server:
        onefold = Onefold(install(SOURCE, base / "program"), base, server)
        onefold.work = onefold.home / "stats"
        try:
            for name, content in FILES.items():
                onefold.write(name, content)
            repl = onefold.repl("--check", CHECK, columns=COLUMNS, rows=ROWS)
            shown = repl.ask(TASK)
            assert "1 failed" in shown and "Passed" in shown, shown
            repl.wait_for(r"❯\s+claude.* · context")
            assert not repl.screen.scrollback, "The run no longer fits: raise ROWS."
            with repl.changed:
                Path(__file__).with_suffix(".svg").write_text("\n".join(picture(repl.screen)), encoding="utf-8")
        finally:
            onefold.close()
            remove(base)


if __name__ == "__main__":
    main()
