"""Play four real jobs with and without the sandbox, beside Codex. Linux only; needs the tests' libraries and cargo.

    bench/race/install.sh tools node codex && bench/sandbox/install.sh
    python bench/sandbox/measure.py [JOB...] [--runs 5]

uv and npm use their usual registries, and cargo and Go one on loopback. A first, unconfined run warms the caches of a
scratch home folder. Each later run has a new project and no memory of earlier ones: no answers, and no layers. Time
runs from the model's first call to its last result, less the time that questions are open. Prints a Markdown table.
"""

import argparse
import contextlib
import os
import subprocess
import sys
from pathlib import Path
from statistics import median

CHECKOUT = Path(__file__).resolve().parents[2]
sys.path += [str(CHECKOUT / "tests/support"), str(CHECKOUT / "bench/race")]

import harness  # noqa: E402
from isolation import DEAD_PROXY, remove, scratch_folder  # noqa: E402
from jobs import JOBS  # noqa: E402
from peers import ROOT  # noqa: E402
from players import Codex, Onefold  # noqa: E402
from registry import Registry  # noqa: E402
from server import ScriptedModel  # noqa: E402

PLAYERS = {"Onefold": Onefold, "Codex": Codex}
CERTIFICATES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "NODE_EXTRA_CA_CERTS")
IDENTITY = "[user]\nname = Test\nemail = test@example.invalid\n"


def variables():
    """All that is passed on. Rust's own folder comes first, because rustup finds no toolchain in a new home."""
    rust = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    folders = [Path(sys.executable).parent, f"{rust}/bin", *(ROOT / name / "bin" for name in ("go", "node", "tools"))]
    path = os.pathsep.join([*map(str, folders), "/usr/local/bin", os.defpath])
    certificates = {name: os.environ.get(name) for name in CERTIFICATES}
    return {"PATH": path, **certificates, **dict.fromkeys(DEAD_PROXY)}


def set_up(bench, job, registry, cold):
    for folder in (bench.work, bench.data, bench.home / ".codex", *([bench.home] if cold else [])):
        remove(folder)
    for path, text in (registry.settings | {".gitconfig": IDENTITY}).items():
        bench.write(bench.home / path, text)
    for path, text in job.files.items():
        bench.write(path, text)
    bench.commit_all()


def play(bench, job, name, confined, verbose):
    player = PLAYERS[name](bench, confined)
    try:
        score = player.play(job)
    finally:
        if verbose or sys.exception():
            print(f"--- {name}, confined: {confined}", *player.transcript, *bench.server.crashes, sep="\n")
    seen = subprocess.run(job.check, shell=True, cwd=bench.work, env=bench.environment(), capture_output=True)
    score.outcomes.append((seen.returncode, seen.stdout))
    return score


def span(numbers):
    low, high = min(numbers), max(numbers)
    return f"{low} to {high}" if low < high else str(low)


def row(job, name, scores, unconfined, reference):
    hosts = sorted({host for score in scores for host in score.hosts})
    differences = [sum(a != b for a, b in zip(s.outcomes, reference.outcomes, strict=True)) for s in scores]
    seconds = median(score.seconds for score in scores)
    without = median(score.seconds for score in unconfined)
    cells = [
        job.title,
        name,
        span([score.questions for score in scores]),
        ", ".join(hosts),
        span([score.left for score in scores]),
        span(differences),
        f"{seconds:.2f}",
        f"{without:.2f}",
        f"{seconds / without:.2f}",
    ]
    return f"| {' | '.join(cells)} |"


def measure(bench, job, registry, flags):
    def once(name, confined):
        set_up(bench, job, registry, flags.cold)
        return play(bench, job, name, confined, flags.verbose)

    reference = once("Onefold", False)
    *steps, (status, _) = reference.outcomes
    if status or not all(steps):
        sys.exit(f"{job.title} fails without a sandbox: {reference.outcomes}. See why with --verbose.")
    scores = {(name, confined): [] for name in flags.agents for confined in (True, False)}
    for _ in range(flags.runs):
        for kind, found in scores.items():
            found.append(once(*kind))
    for name in flags.agents:
        if any(score.outcomes != reference.outcomes for score in scores[name, False]):
            print(f"{job.title}: {name}'s outcomes vary even without a sandbox.")
        print(row(job, name, scores[name, True], scores[name, False], reference), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", choices=JOBS, metavar="JOB", help=", ".join(JOBS))
    parser.add_argument("--agents", nargs="+", choices=PLAYERS, default=list(PLAYERS))
    parser.add_argument("--runs", type=int, default=5, help="of each kind, interleaved (5)")
    parser.add_argument("--cold", action="store_true", help="start each run with no caches")
    parser.add_argument("--verbose", action="store_true", help="print every command's result")
    flags = parser.parse_args()
    with contextlib.ExitStack() as cleanup:
        base = scratch_folder()
        cleanup.callback(remove, base)
        server = cleanup.enter_context(ScriptedModel(strict=False))
        registry = cleanup.enter_context(Registry())
        bench = harness.Onefold(harness.install(harness.SOURCE, base / "program"), base, server)
        cleanup.callback(lambda: [terminal.close() for terminal in bench.terminals])
        bench.env = variables()
        print("| Job | Agent | Questions | Hosts | Left the sandbox | Other outcomes | Seconds | No sandbox | Ratio |")
        print("|---|---|--:|---|--:|--:|--:|--:|--:|")
        for name in flags.jobs or JOBS:
            measure(bench, JOBS[name], registry, flags)
    print(f"\n{os.cpu_count()} cores, load {os.getloadavg()[1]:.1f} over the last 5 minutes")


if __name__ == "__main__":
    main()
