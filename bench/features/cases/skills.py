"""Start-up with skills. A quarter are the project's, and their front matter is in each usual style."""

import json
import re
import textwrap

from features.cases import Samples
from features.interfaces import Interface
from features.material import prose
from harness import Onefold

SIZES = (0, 20, 200)
UNIT = "skills"


def skill_file(number: int) -> str:
    words = " ".join(re.findall(r"\w+", prose(number, 200 + number % 7 * 80)))
    folded = textwrap.indent(textwrap.fill(words), "  ")
    description = (words, json.dumps(words), f">\n{folded}")[number % 3]
    fields = f"name: skill-{number}\ndescription: {description}\nlicense: MIT\nallowed-tools: Read, Bash"
    return f"---\n{fields}\n---\n\n{prose(number, 8000)}"


def prepare(onefold: Onefold, size: int) -> None:
    for number in range(size):
        owner = onefold.home if number % 4 else onefold.work
        folder = owner / f".claude/skills/skill-{number}"
        onefold.write(folder / "SKILL.md", skill_file(number))
        onefold.write(folder / "references/details.md", prose(number + 1, 4000))
        onefold.write(folder / "scripts/run.py", "print('done')\n")


def measure(onefold: Onefold, interface: type[Interface], runs: int) -> Samples:
    for _ in range(runs):
        with interface(onefold) as program:
            if program.to_ready:
                yield "Launch to ready for a task", program.to_ready
            yield "First task to request (`-p`: from launch)", program.turn().to_request
        has_skills = (onefold.home / ".claude").exists()
        assert ("skill-1 " in onefold.server.requests[0].system) == has_skills
