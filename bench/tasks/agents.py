"""How to launch each agent against an OpenAI-compatible server, as its own manual says to."""

import hashlib
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from sandbox import PATH, SUPPORT

PEERS = Path(os.environ.get("PEERS") or Path.home() / ".cache/onefold-peers").absolute()
PORT = 18080  # every sandbox has a network of its own
URL = f"http://127.0.0.1:{PORT}/v1"
KEY = "sk-dummy-0123456789abcdefghij"


@dataclass(frozen=True)
class Agent:
    name: str
    version: str
    command: list[str]  # the task comes last
    env: dict[str, str]
    readable: list[Path]  # where it is installed
    home_files: dict[str, str] = field(default_factory=dict)
    support_files: dict[str, str] = field(default_factory=dict)
    answers_on_stdout: bool = True  # otherwise everything that its model said counts as the answer


def ask_python(python: Path, code: str) -> str:
    return subprocess.run([python, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def python_folders(python: Path) -> list[Path]:
    """An interpreter's virtual environment, and the installation under it."""
    prefixes = ask_python(python, "import sys; print(sys.prefix); print(sys.base_prefix)").splitlines()
    return sorted({*map(Path, prefixes), python.resolve().parents[1]})


def onefold(model: str, python: Path, script: Path) -> Agent:
    paths = [script, *sorted(script.parent.glob("onefold_plugins/**/*.py"))]
    # Read once, so that the files may be edited during a run.
    files = {f"onefold/{path.relative_to(script.parent)}": path.read_text(encoding="utf-8") for path in paths}
    python = Path(ask_python(python, "import sys; print(sys.executable)"))
    return Agent(
        name="onefold",
        version=hashlib.sha256("".join(files.values()).encode()).hexdigest()[:8],
        command=[str(python), f"{SUPPORT}/onefold/agent.py", "-p"],
        env={"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": URL, "MODEL_ID": model},
        readable=python_folders(python),
        support_files=files,
    )


def pi(model: str) -> Agent:
    modules = PEERS / "pi/node_modules"
    provider = {"baseUrl": URL, "api": "openai-completions", "apiKey": KEY, "models": [{"id": model}]}
    return Agent(
        name="pi",
        version=json.loads((modules / "@earendil-works/pi-coding-agent/package.json").read_bytes())["version"],
        command=[f"{modules}/.bin/pi", "--model", f"bench/{model}", "-p"],
        env={"PATH": f"{PEERS}/node/bin:{PATH}", "PI_OFFLINE": "1", "PI_TELEMETRY": "0"},
        readable=[PEERS / "pi", PEERS / "node"],
        home_files={".pi/agent/models.json": json.dumps({"providers": {"bench": provider}})},
    )


def mini(model: str) -> Agent:
    python = PEERS / "mini/bin/python"
    return Agent(
        name="mini",
        version=ask_python(python, "from importlib.metadata import version; print(version('mini-swe-agent'))"),
        command=[f"{PEERS}/mini/bin/mini", "-m", f"openai/{model}", "-y", "-l", "0", "--exit-immediately", "-t"],
        env={
            "OPENAI_API_KEY": KEY,
            "OPENAI_API_BASE": URL,
            "MSWEA_CONFIGURED": "true",
            "MSWEA_COST_TRACKING": "ignore_errors",  # its setting for a model with no listed price
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        },
        readable=python_folders(python),
        answers_on_stdout=False,  # its stdout also holds the output of every command
    )
