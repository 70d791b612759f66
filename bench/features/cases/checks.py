"""An edit and its check. The Python is old code, in which ruff finds things before the edit too."""

import ast
import itertools
from collections.abc import Iterator

from features.cases import Samples
from features.interfaces import Interface
from features.material import LIBRARY, make_project
from harness import Onefold
from script import bash, edit

SIZES = (500, 5000)
UNIT = "lines"
FILES = {
    "plain/notes.txt": "text, which is not checked",
    "plain/orders.py": "Python, with no linter",
    "linted/orders.py": "Python, with ruff",
    "plain/orders.ts": "TypeScript, with no linter",
}
TYPESCRIPT = """export async function loadOrder#(id: string, options: Options = {}): Promise<Order | null> {
  const response = await fetch(`/orders/${id}?page=#`, { signal: options.signal });
  if (!response.ok) {
    return null;
  }
  const { items, ...rest } = (await response.json()) as Order;
  return { ...rest, items: items.filter((item) => item.count > #) };
}

"""


def python_lines(size: int) -> Iterator[str]:
    """Whole statements, so that it parses."""
    for name in ("shutil.py", "tarfile.py", "argparse.py"):
        text = (LIBRARY / name).read_text()
        lines = text.splitlines(keepends=True)
        ends = [0, *(statement.end_lineno for statement in ast.parse(text).body)]
        for start, end in itertools.pairwise(ends):
            if end - start <= size:
                size -= end - start
                yield from lines[start:end]


def prepare(onefold: Onefold, size: int) -> None:
    python = "".join(python_lines(size))
    functions = range(size // TYPESCRIPT.count("\n"))
    typescript = "".join(TYPESCRIPT.replace("#", str(number)) for number in functions)
    for name in FILES:
        onefold.write(name, (typescript if name.endswith(".ts") else python) + "REVISION = 0\n")
    onefold.write("linted/ruff.toml", 'lint.select = ["E", "F", "B", "UP"]\n')
    make_project(onefold)


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    edits = [edit(name, f"REVISION = {run}", f"REVISION = {run + 1}") for run in range(runs) for name in FILES]
    faulty = edit("linted/orders.py", f"REVISION = {runs}", "REVISION = missing")
    with interface(onefold) as program:
        turn = program.turn(bash("true"), *edits, faulty)  # the first waits for the snapshot
    assert "F821" in turn.results[-1], f"ruff did not run: {turn.results[-1]}"
    onefold.git("restore", ".")
    titles = (f"An edit of {kind}" for kind in FILES.values())
    yield from zip(itertools.cycle(titles), turn.steps[1:-1])
