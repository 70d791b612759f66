"""Time each way to start Onefold, up to its first request. Needs git, uv, and a package index for the set-up.

    python bench/ways_in.py [--runs 9]

It sets up a clone of the last commit with bootstrap.py, and a lone agent.py with uv. The ways take turns.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests/support"))

from harness import SOURCE, wire_env
from server import ScriptedModel

FOR_INSTALLERS = ("PATH", "PIP_", "UV_", "SSL_CERT_", "REQUESTS_CA_")


def set_up(base: Path) -> dict[str, list[str | Path]]:
    clone = base / "clone"
    subprocess.run(["git", "clone", "-q", SOURCE.parent, clone], check=True)
    (base / "lone").mkdir()
    lone = (clone / "agent.py").copy_into(base / "lone")
    uv = shutil.which("uv", path=Path(sys.executable).parent) or "uv"
    ways: dict[str, list[str | Path]] = {
        "python3 bootstrap.py": [sys.executable, clone / "bootstrap.py"],
        "onefold": [clone / ".venv/bin/onefold"],
        "uv run agent.py": [uv, "run", "-q", "--cache-dir", base / "uv", "--python", sys.executable, lone],
    }
    env = {name: value for name, value in os.environ.items() if name.startswith(FOR_INSTALLERS)}
    for command in ways.values():
        subprocess.run([*command, "--version"], env=env | {"HOME": str(Path.home())}, check=True, stdout=sys.stderr)
    return ways


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=9)
    runs = parser.parse_args().runs
    server = ScriptedModel()
    samples = defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="onefold-ways-", dir="/var/tmp") as folder:
        base = Path(folder)
        ways = set_up(base)
        for name in ("home", "work"):
            (base / name).mkdir()
        env = {"PATH": os.defpath, "HOME": str(base / "home"), "UV_OFFLINE": "1", **wire_env("messages", server)}
        options = {"env": env, "cwd": base / "work", "stdin": subprocess.DEVNULL, "capture_output": True}
        for number in range(runs + 1):
            for name in random.Random(number).sample(list(ways), len(ways)):  # each run slows the next a little
                began = time.monotonic()
                subprocess.run([*ways[name], "-p", "Hi"], check=True, **options)
                samples[name].append(server.requests[-1].received - began)
            began = time.monotonic()
            subprocess.run([sys.executable, "-c", "pass"], check=True, **options)
            samples["Python's own start, for comparison"].append(time.monotonic() - began)
    print("| Way in | To first request: median, ms | Fastest, ms |\n|---|--:|--:|")
    for name, (_, *seconds) in samples.items():  # the first run compiles the libraries
        print(f"| {name} | {median(seconds) * 1000:.0f} | {min(seconds) * 1000:.0f} |")


if __name__ == "__main__":
    main()
