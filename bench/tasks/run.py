#!/usr/bin/env python3
"""Count the small coding tasks that agents solve on the same model and budget.

    run.py onefold pi mini --set all     on the test model (see bench/model/build.sh)
    run.py onefold pi mini --base-url https://HOST/v1 --model ID --key-env NAME
    run.py --report                      print the tables
    run.py --check                       prove that each check fails at first and passes on its reference

An attempt gets 10 model calls of at most 400 output tokens at temperature 0. Recorded attempts are skipped, so the
same command resumes a stopped run; a changed Onefold counts as a new agent. Needs Linux and bubblewrap, and for pi
and mini their installations under $PEERS (default ~/.cache/onefold-peers).
"""

import argparse
import os
import shutil
import signal
import sys
from contextlib import nullcontext
from pathlib import Path

import agents
import local_model
import results
import suite
from proxy import Upstream
from trial import Unmeasured, attempt

LAUNCHERS = {
    "onefold": lambda args: agents.onefold(args.model, args.python, args.agent_py),
    "pi": lambda args: agents.pi(args.model),
    "mini": lambda args: agents.mini(args.model),
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("agents", nargs="*", metavar="AGENT", help=", ".join(LAUNCHERS))
    add("--set", choices=[*suite.SETS, "all"], help="default: dev for a run, otherwise all")
    add("--only", nargs="+", metavar="NAME", help="only these tasks of the set")
    add("--again", action="store_true", help="repeat recorded attempts; the latest counts")
    add("--out", type=Path, default=Path.home() / ".cache/onefold-tasks", help="default: ~/.cache/onefold-tasks")
    add("--python", type=Path, default=sys.executable, help="an interpreter with Onefold's libraries (default: this)")
    add("--agent-py", type=Path, default=suite.HERE.parents[1] / "agent.py", help="default: this checkout's")
    add("--base-url", help="a Chat Completions server, in place of the test model")
    add("--model", help="the model's id on that server")
    add("--key-env", metavar="NAME", help="the environment variable that holds its key")
    add("--report", action="store_true")
    add("--check", action="store_true")
    args = parser.parse_args()
    if bool(args.agents) + args.report + args.check != 1:
        parser.error("give one of: agents to run, --report, --check")
    if unknown := set(args.agents) - set(LAUNCHERS):
        parser.error(f"unknown agent: {', '.join(sorted(unknown))}")
    if bool(args.base_url) != bool(args.model) or (args.key_env and not args.base_url):
        parser.error("--base-url and --model go together, and --key-env needs both")
    if args.key_env and not os.environ.get(args.key_env):
        parser.error("the variable named by --key-env is not set")
    args.model = args.model or local_model.NAME
    args.set = args.set or ("dev" if args.agents else "all")
    return args


def select_tasks(set_name: str, only: list[str] | None) -> list[suite.Task]:
    tasks = [task for name in suite.SETS if set_name in (name, "all") for task in suite.load(name)]
    if unknown := set(only or ()) - {task.name for task in tasks}:
        raise SystemExit(f"Not in the set '{set_name}': {', '.join(sorted(unknown))}")
    return [task for task in tasks if not only or task.name in only]


def check(tasks: list[suite.Task]) -> None:
    flaws = [f"{task.name}: {flaw}" for task in tasks if (flaw := task.flaw())]
    if flaws:
        raise SystemExit("\n".join(flaws))
    print(f"All {len(tasks)} checks fail on the untouched folder and pass on the reference.")


def run(args: argparse.Namespace, tasks: list[suite.Task]) -> None:
    try:
        chosen = [LAUNCHERS[name](args) for name in dict.fromkeys(args.agents)]
    except FileNotFoundError as error:
        raise SystemExit(f"An agent is not installed: {error.filename} is missing.") from None
    done = {} if args.again else results.load(args.out)
    # Agent by agent, so that the server's cache keeps one system prompt.
    pending = [(a, task) for a in chosen for task in tasks if (args.model, a.name, a.version, task.name) not in done]
    if not pending:
        print("Every attempt is already recorded; --again repeats them.")
        return
    args.out.mkdir(parents=True, exist_ok=True)
    with nullcontext(args.base_url) if args.base_url else local_model.serving(args.out / "server.log") as base_url:
        upstream = Upstream(base_url, args.model, os.environ[args.key_env] if args.key_env else "sk-no-key")
        for agent, task in pending:
            try:
                result, transcript = attempt(agent, task, upstream)
            except Unmeasured as error:
                raise SystemExit(f"Stopped at {task.name}, which is not recorded: {error}") from None
            results.save(args.out, result, transcript)
            print(result.summary(), flush=True)


def main() -> None:
    args = parse_arguments()
    tasks = select_tasks(args.set, args.only)
    if args.report:
        names = {task.name for task in tasks}
        print(results.report([result for result in results.load(args.out).values() if result.task in names]))
    elif not shutil.which("bwrap"):
        raise SystemExit("bubblewrap (bwrap) is not installed, and nothing here runs outside it.")
    elif args.check:
        check(tasks)
    else:
        run(args, tasks)


if __name__ == "__main__":
    os.umask(0o022)  # the sandbox may run as another user
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))  # unwinding stops the server and the sandbox
    main()
