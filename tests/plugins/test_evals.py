"""/keep, --eval and /rate."""

import json
import signal
import sys
from pathlib import Path

import pytest
from harness import finish
from sandboxes import each_shell, flags_for, linux_only, use
from script import Error, Reply, Usage, bash, edit, read, write

pytestmark = linux_only
CHECK = "grep -qx right a.txt"
FIX = edit("a.txt", "wrong", "right")
PRICES = {"MODEL_PRICES": "good=1/0, lazy=2/0"}


def keep(onefold, server, *steps, name="fix", check=CHECK, args=()):
    """A turn, and then /keep. Returns what that showed."""
    server.script = [*(steps or [FIX]), "Done."]
    repl = onefold.repl("--check", check, *args)
    repl.ask("Put it right")
    shown = repl.ask(f"/keep {name}")
    assert repl.exit() == 0
    server.requests.clear()
    return " ".join(shown.split())


def play(server, **models):
    """Each model's steps, the same for each task."""

    def reply(request):
        steps = models[request.model]
        taken = len({part.position for part in request.of_kind("call")})
        return steps[taken] if taken < len(steps) else Reply("Done.", usage=Usage(1000, 0))

    server.script = reply


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def kept_files(onefold, name="fix"):
    [folder] = onefold.data.glob(f"tasks/*/{name}/files")
    return {name: data for name, data in contents(folder).items() if not name.startswith(".git/")}


def evaluate(onefold, *args, code=0, **launch):
    run = onefold.run("--json", "--eval", *args, **launch)
    assert run.code == code
    return run.events


@pytest.fixture(autouse=True)
def project(onefold):
    onefold.write("a.txt", "wrong\n")


@each_shell
def test_two_models_are_compared_after_the_project_has_moved_on(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.commit_all()
    assert "fails before the work, and passes after it" in keep(onefold, server, args=flags_for(sandbox))
    onefold.git("mv", "a.txt", "b.txt")
    onefold.git("commit", "-am", "The answer")
    before = contents(onefold.work)
    play(server, good=[Reply(calls=[bash("git log --format=%s; git status -s")], usage=Usage(1000, 0)), FIX], lazy=[])
    good, lazy = evaluate(onefold, "good", "lazy", *flags_for(sandbox), env=PRICES)
    assert (good["task"], good["model"], good["passed"], good["steps"]) == ("fix", "good", True, 3)
    assert (lazy["passed"], lazy["cost"], lazy["detail"]) == (False, 0.002, "It changed nothing.")
    assert good["seconds"] > 0 and "right" in Path(good["log"]).read_text()
    assert server.requests[1].results == ["Start"]
    assert contents(onefold.work) == before


def test_the_table_and_the_progress(onefold, server):
    keep(onefold, server, name="修复 问题")
    play(server, good=[FIX], lazy=[])
    run = onefold.run("--eval", "good", "lazy")
    rows = [line.split()[:3] for line in run.stdout.splitlines()]
    assert rows[1:3] == [["修复-问题", "good", "passed"], ["修复-问题", "lazy", "failed"]]
    assert rows[-2:] == [["good", "1/1", "unknown"], ["lazy", "0/1", "unknown"]]
    assert "[2/2] 修复-问题 on lazy: running" in run.stderr
    terminal = onefold.repl("--eval", "good", wait=False)
    assert terminal.wait() == 0 and "[1/1] 修复-问题 on good: passed." in terminal.lines


@pytest.mark.parametrize("in_git", [False, True])
def test_the_files_are_kept_as_they_were_before_the_turn(onefold, server, in_git):
    onefold.write("big.txt", "x" * 2_000_000)
    onefold.write("gone/old.bin", b"\0\xff").chmod(0o755)
    onefold.write("mine.txt", "first")
    (onefold.work / "link").symlink_to("a.txt")
    if in_git:
        onefold.commit_all()
    before = contents(onefold.work)
    server.script = [FIX, bash("rm -r gone; mkdir new; echo 1 > new/file"), "Done."]
    repl = onefold.repl("--check", CHECK)
    repl.ask("Put it right, please")
    onefold.write("mine.txt", "second")
    onefold.write("big.txt", "y")
    onefold.write("later.txt")
    assert "Kept as put-it-right-please" in repl.ask("/keep")
    name = "put-it-right-please"
    assert kept_files(onefold, name) == {name: data for name, data in before.items() if not name.startswith(".git/")}
    [folder] = onefold.data.glob(f"tasks/*/{name}/files")
    assert (folder / "link").is_symlink() and (folder / "gone/old.bin").stat().st_mode & 0o100


def test_after_restarts_too(onefold, server):
    onefold.write("mine.txt", "first")
    server.script = [FIX, "Done."]
    onefold.run("-p", "Put it right")
    onefold.write("mine.txt", "second")
    for name in ("one", "two"):
        assert onefold.run("-p", f"/keep {name}", "--continue", "--check", CHECK).code == 0
        assert kept_files(onefold, name) == {"a.txt": b"wrong\n", "mine.txt": b"first"}
        (onefold.work / "mine.txt").unlink(missing_ok=True)


def test_a_check_that_tells_nothing_is_named(onefold, server):
    assert "passes before the work too" in keep(onefold, server, check="true")
    play(server, lazy=[])
    assert evaluate(onefold, "lazy")[0]["passed"] is False
    assert "and also after it: no luck" in keep(onefold, server, write("b.txt"), name="b", check="echo no luck; false")


def test_bad_input_is_refused_with_its_cause(onefold, server):
    assert "type /keep" in onefold.run("--eval", "good").stderr
    repl = onefold.repl()
    assert "no turn yet" in repl.ask("/keep")
    repl.ask("Hi")
    assert "/check COMMAND" in repl.ask("/keep")
    repl.ask("/check true")
    assert "A task's name is" in repl.ask("/keep ../up")
    repl.ask("/keep one")
    assert "is kept already" in repl.ask("/keep one")
    assert "does not go with -p" in onefold.run("--eval", "good", "-p", "Hi").stderr
    run = onefold.run("--eval", "good", env={"ONEFOLD_SANDBOX": "none"})
    assert run.code == 2 and "--no-sandbox" in run.stderr
    [file] = onefold.data.glob("tasks/*/one/task.json")
    file.write_text("{")
    run = onefold.run("--eval", "good")
    assert run.code == 2 and f"Skipped the task in {file.parent}" in run.stderr


def test_a_providers_failure_is_apart_and_only_that_run_is_repeated(onefold, server):
    keep(onefold, server)
    play(server, good=[FIX], poor=[FIX, Error(402, "No money")], rude=[Reply("No.", stop="refusal")])
    good, poor, rude = evaluate(onefold, "good", "poor", "rude", "--fallback", "good", code=1)
    assert (poor["passed"], rude["passed"], rude["error"]) == (None, False, "") and "no credit" in poor["error"]
    play(server, poor=[FIX])
    again, poor, _ = evaluate(onefold, "good", "poor", "rude")
    assert (again, poor["passed"]) == (good, True)


def test_an_interrupted_run_is_carried_on_and_a_finished_one_starts_afresh(onefold, server):
    keep(onefold, server)
    play(server, good=[FIX], slow=[Reply("Never finished", fault="stall")])
    process = onefold.start("--eval", "good", "slow")
    scratch = server.wait_for_requests(3).system.partition("Workdir: ")[2].partition(" (")[0]
    assert Path(scratch).is_dir()
    process.send_signal(signal.SIGINT)
    run = finish(process)
    assert run.code == 130 and "The same command carries on" in run.stderr and not Path(scratch).exists()
    play(server, good=[FIX], slow=[FIX])
    for asked in (["slow"], ["good", "slow"]):
        server.requests.clear()
        assert [line["passed"] for line in evaluate(onefold, "good", "slow")] == [True, True]
        assert [request.model for request in server.requests[::2]] == asked


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_the_project_cannot_be_touched_even_by_its_full_path(onefold, server, sandbox):
    use(onefold, sandbox)
    keep(onefold, server)
    before = contents(onefold.work)
    disguised = f"echo x > $(echo {str(onefold.work)[::-1]} | rev)/new.txt"
    steps = [
        read(f"{onefold.work}/a.txt"),
        bash(disguised),
        bash("touch x", access="outside"),
        write(f"{onefold.work}/b"),
    ]
    play(server, good=[steps])
    evaluate(onefold, "good", "--add-dir", onefold.work, "--allow", "destructive")
    assert contents(onefold.work) == before and server.requests[1].results[0] == "wrong\n"


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_libraries_are_borrowed_and_an_editable_install_imports_the_copy(onefold, server, sandbox):
    use(onefold, sandbox)
    packages = ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    python = Path(sys.executable).resolve()
    onefold.write(".venv/pyvenv.cfg", f"home = {python.parent}\n")
    onefold.write(f"{packages}/ours.pth", f"{onefold.work}/src\n")
    onefold.write(f"{packages}/library.py", "WANTED = 2\n")
    (onefold.work / ".venv/bin").mkdir()
    (onefold.work / ".venv/bin/python").symlink_to(python)
    onefold.write("src/ours.py", "VALUE = 1\n")
    check = "touch .venv/lock && .venv/bin/python -B -c 'import ours, library; assert ours.VALUE == library.WANTED'"
    assert "fails before the work, and passes after it" in keep(
        onefold, server, edit("src/ours.py", "1", "2"), check=check
    )
    assert set(kept_files(onefold)) == {"a.txt", "src/ours.py"}
    (onefold.work / ".venv/lock").unlink()
    play(server, good=[edit("src/ours.py", "1", "2")], poor=[edit("src/ours.py", "1", "3")])
    assert [line["passed"] for line in evaluate(onefold, "good", "poor")] == [True, False]
    assert not (onefold.work / ".venv/lock").exists()


def test_secrets_stay_hidden_in_the_copy_and_at_the_projects_path(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write(".env", "DB_PASSWORD=hunter2hunter2\n")
    onefold.write(".env.local", "DB_PASSWORD=hunter3hunter3\n")
    onefold.commit_all()
    onefold.git("rm", "--cached", ".env", ".env.local")
    keep(onefold, server)
    places = f"$(echo {str(onefold.work)[::-1]} | rev)/.env* .env* {onefold.data}/tasks/*/*/files/.env"
    play(server, good=[bash(f"rev {places}; git show | rev")])
    evaluate(onefold, "good")
    [shown] = server.requests[1].results
    assert shown.count("The sandbox hides"[::-1]) == 4 and "retnuh" not in shown


def test_a_model_cannot_pass_by_changing_the_tests(onefold, server):
    onefold.write("tests/run.sh", CHECK)
    keep(onefold, server, check="sh tests/run.sh")
    play(server, sly=[bash("echo true > tests/run.sh")], keen=[FIX, bash("echo ' && true' >> tests/run.sh")])
    sly, keen = evaluate(onefold, "sly", "keen")
    assert (sly["passed"], keen["passed"]) == (False, True) and "the kept tests/run.sh" in sly["detail"]


def test_tasks_are_a_dataset_and_each_models_run_an_experiment(onefold, server, sink):
    keep(onefold, server)
    [source] = sink.roots
    play(server, good=[FIX], lazy=[])
    lines = evaluate(onefold, "good", "lazy", env=PRICES)
    [dataset], [item] = sink.datasets.values(), sink.items.values()
    assert (item["input"], item["sourceTraceId"], item["metadata"]["check"]) == ("Put it right", source.trace_id, CHECK)
    experiments = set()
    for line, root in zip(lines, sink.roots[1:], strict=True):
        for span in (root, *sink.children(root)):
            given = {name.removeprefix("langfuse.experiment."): value for name, value in span.attributes.items()}
            assert (given["dataset.id"], given["item.id"]) == (dataset["id"], item["id"])
            assert given["item.root_observation_id"] == root.id and given["name"].startswith(line["model"])
            experiments.add(given["id"])
        scores = [score for score in sink.scores.values() if score["traceId"] == root.trace_id]
        assert {score["name"]: score["value"] for score in scores} == {
            name: line[name] for name in ("passed", "seconds", "steps", "cost")
        }
    assert len(experiments) == 2
    evaluate(onefold, "good")
    assert len(sink.items) == 1


def test_a_langfuse_that_refuses_costs_no_result(onefold, server, sink):
    keep(onefold, server)
    sink.mode = "401"
    play(server, good=[FIX])
    run = onefold.run("--eval", "good", "--json")
    assert (run.code, run.events[0]["passed"]) == (0, True) and "goes on without its experiments" in run.stderr


def test_a_rating_scores_the_last_turn_also_after_a_restart(onefold, server, sink):
    repl = onefold.repl()
    assert "no turn yet" in repl.ask("/rate good")
    repl.ask("One")
    repl.ask("Two")
    assert "/rate good or /rate bad" in repl.ask("/rate fine")
    assert "Rated good" in repl.ask("/rate good")
    repl.exit()
    assert onefold.run("--continue", "-p", "/rate bad too slow").code == 0
    [score] = sink.scores.values()
    assert (score["traceId"], score["value"], score["comment"]) == (sink.roots[1].trace_id, 0, "too slow")


def test_without_langfuse_a_rating_says_what_it_needs(onefold):
    repl = onefold.repl()
    repl.ask("One")
    assert "LANGFUSE_PUBLIC_KEY" in repl.ask("/rate good")


def test_an_edited_task_is_used_as_it_is_saved(onefold, server):
    keep(onefold, server)
    [file] = onefold.data.glob("tasks/*/fix/task.json")
    task = json.loads(file.read_text()) | {"request": "请改正这个文件里的错误，然后运行检查"}
    file.write_bytes(json.dumps(task, ensure_ascii=False, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    play(server, good=[FIX])
    assert evaluate(onefold, "good")[0]["passed"] and server.requests[0].texts("user")[-1] == task["request"]
