"""The tasks, and how one is judged.

The 48 tasks are model-written: six of each of eight kinds, a quarter in Chinese. Seeded shuffles put two of each kind
in unseen.toml and four in dev.toml, with the same share of Chinese. Unseen tasks have numbers for names, so that logs
give nothing away.
"""

import json
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from checker import PASSED
from sandbox import SUPPORT, Sandbox, write_files

HERE = Path(__file__).resolve().parent
SETS = ("dev", "unseen")


@dataclass(frozen=True)
class Task:
    set: str
    name: str
    kind: str
    language: str
    prompt: str  # what the person types
    solution: str  # the reference: a shell script, whose output is its answer
    check: str  # Python that raises unless the task is solved; see checker.py
    files: dict[str, str] = field(default_factory=dict)  # the folder at the start

    @contextmanager
    def sandbox(self) -> Iterator[Sandbox]:
        with tempfile.TemporaryDirectory(prefix="onefold-task-", ignore_cleanup_errors=True) as root:
            sandbox = Sandbox(Path(root))
            write_files(sandbox.work, self.files)
            yield sandbox

    def judge(self, sandbox: Sandbox, answer: str) -> tuple[bool, str]:
        """Whether the task is solved, and what its check printed."""
        (HERE / "checker.py").copy_into(sandbox.support)
        given = {"check": self.check, "answer": answer, "before": self.files}
        write_files(sandbox.support, {"check.json": json.dumps(given)})
        # Bytecode left by the agent can look current after a quick edit that keeps a file's size.
        python = ["env", "PYTHONPYCACHEPREFIX=/tmp/bytecode", "python3", "-u"]
        status, output = sandbox.run([*python, f"{SUPPORT}/checker.py", f"{SUPPORT}/check.json"])
        return status == 0 and output.rstrip().endswith(PASSED), output

    def flaw(self) -> str | None:
        """What is wrong with the check, which must fail on the untouched folder and pass on the reference."""
        with self.sandbox() as sandbox:
            if self.judge(sandbox, self.prompt)[0]:
                return "passes on the untouched folder"
        with self.sandbox() as sandbox:
            status, answer = sandbox.run(["bash", "-ec", self.solution])
            if status:
                return f"the reference does not run:\n{answer}"
            solved, output = self.judge(sandbox, answer)
            return None if solved else f"fails on the reference:\n{output}"


def load(set_name: str) -> list[Task]:
    rows = tomllib.loads((HERE / f"{set_name}.toml").read_text(encoding="utf-8"))["task"]
    return [Task(set=set_name, **row) for row in rows]
