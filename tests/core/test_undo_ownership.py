"""Undo takes back the agent's work and nobody else's, says what it left, and is never itself a loss."""

import json
import os
import re
import signal
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest
from loopback import wait_until
from sandboxes import QUESTION, answer, each_sandbox, linux_only, use
from script import Reply, bash, edit

pytestmark = linux_only
LOGS = Path(__file__).parents[1] / "support/logs"
WAIT_FOR_GO = "touch began; until [ -e ../outside/go ]; do sleep 0.05; done"


def while_thinking(action, *calls):
    return Reply("" if calls else "Done.", calls, before=lambda: [time.sleep(0.1), action(), time.sleep(0.1)])


def start_long_command(onefold, repl):
    repl.submit("Take a while")
    wait_until((onefold.work / "began").exists)


def end_long_command(onefold, repl):
    time.sleep(2.1)
    (onefold.outside / "go").touch()
    return repl.wait_for_prompt()


def undo_answering(repl, reply):
    """The question, and then the outcome."""
    repl.submit("/undo")
    return answer(repl, reply), unwrapped(repl.wait_for_prompt())


def unwrapped(shown):
    return " ".join(shown.split())


@pytest.mark.parametrize("reply", ["y", "n"])
def test_saves_during_a_long_command_are_asked_about_and_never_lost(onefold, server, reply):
    for name in ("ours.txt", "mine.txt"):
        onefold.write(name, "old")
    server.script = [edit("ours.txt", "old", "new"), bash(WAIT_FOR_GO), "Done."]
    repl = onefold.repl(columns=200)
    start_long_command(onefold, repl)
    onefold.write("mine.txt", "saved")
    onefold.write("created.txt", "created")
    end_long_command(onefold, repl)

    question, outcome = undo_answering(repl, reply)
    assert "mine.txt" in question and "created.txt (new)" in question and "ours.txt" not in question
    assert onefold.read("ours.txt") == "old"
    if reply == "n":
        assert "mine.txt (as you chose)" in outcome
        assert (onefold.read("mine.txt"), onefold.read("created.txt")) == ("saved", "created")
        return
    assert "Deleted began, created.txt." in outcome and onefold.read("mine.txt") == "old"
    repl.ask("Another task")
    kept = Path(re.search(r"took away is in (\S+)", unwrapped(repl.ask("/redo")))[1])
    assert [(kept / name).read_text() for name in ("mine.txt", "created.txt")] == ["saved", "created"]


def test_a_second_agents_work_stays(onefold, server):
    onefold.write("theirs.txt", "old")
    server.script = [bash(WAIT_FOR_GO)]
    repl = onefold.repl()
    start_long_command(onefold, repl)
    onefold.results(edit("theirs.txt", "old", "new"), bash("echo new > also.txt"))
    end_long_command(onefold, repl)
    question, outcome = undo_answering(repl, "y")
    assert "theirs.txt" not in question and "theirs.txt (another agent changed it)" in outcome
    assert (onefold.read("theirs.txt"), onefold.read("also.txt")) == ("new", "new\n")


@pytest.mark.parametrize("signal_name", ["SIGKILL", "SIGHUP"])
def test_what_the_person_does_after_a_crash_stays(onefold, server, signal_name):
    for name in ("ours.txt", "mine.txt"):
        onefold.write(name, "old")
    server.script = [bash(f"echo new > ours.txt; {WAIT_FOR_GO}")]
    process = onefold.start("-p", "Take a while")
    wait_until((onefold.work / "began").exists)
    process.send_signal(getattr(signal, signal_name))
    process.wait()
    time.sleep(1)
    onefold.write("mine.txt", "saved")
    repl = onefold.repl("--continue")
    repl.submit("/undo")
    if repl.wait_for(f"{QUESTION}|Restored")[0] != "Restored":  # on a slow machine, the command was a long one
        assert "mine.txt" not in answer(repl, "y")
    repl.wait_for_prompt()
    assert (onefold.read("ours.txt"), onefold.read("mine.txt")) == ("old", "saved")


def test_a_file_saved_while_the_model_thinks_and_then_deleted_comes_back(onefold, server):
    onefold.write("d/old.txt", "old")
    server.script = [while_thinking(lambda: onefold.write("d/new.txt", "mine"), bash("rm -rf d")), "Done."]
    repl = onefold.repl()
    repl.ask("Clean up")
    assert "Restored d/new.txt, d/old.txt." in repl.ask("/undo") and onefold.read("d/new.txt") == "mine"


def test_the_persons_move_and_deletion_are_left_alone(onefold, server):
    for name in ("old/a.txt", "unwanted.txt"):
        onefold.write(name, "text")

    def tidy():
        (onefold.work / "old").rename(onefold.work / "new")
        (onefold.work / "unwanted.txt").unlink()

    server.script = [while_thinking(tidy, bash("ls")), "Done."]
    repl = onefold.repl()
    repl.ask("Look around")
    assert "new/a.txt (changed while no tool was running)" in unwrapped(repl.ask("/undo"))
    assert os.listdir(onefold.work) == ["new"]


def test_a_crashed_turn_is_undone_after_another_conversation_in_the_folder(onefold, server):
    for name in ("a.txt", "b.txt"):
        onefold.write(name, "old")
    server.script = [edit("a.txt", "old", "new"), bash("rm b.txt"), Reply("Never", gate=threading.Event())]
    process = onefold.start("-p", "Change them")
    server.wait_for_requests(3)
    process.kill()
    process.wait()
    [crashed] = onefold.data.rglob("*.jsonl")
    onefold.results(bash("echo other > c.txt"))
    assert "Restored a.txt, b.txt." in onefold.repl("--resume", crashed.stem).ask("/undo")
    assert [onefold.read(name) for name in ("a.txt", "b.txt", "c.txt")] == ["old", "old", "other\n"]


def test_a_background_write_between_tools_is_asked_about(onefold, server):
    onefold.write("a.txt", "old")

    def let_it_write():
        (onefold.outside / "go").touch()
        wait_until(lambda: onefold.read("a.txt") == "late\n")

    server.script = [bash(f"({WAIT_FOR_GO}; echo late > a.txt) &"), while_thinking(let_it_write)]
    repl = onefold.repl()
    repl.ask("Start it")
    question, _ = undo_answering(repl, "y")
    assert "a.txt" in question and onefold.read("a.txt") == "old"


def test_a_file_that_a_formatter_saved_after_the_edit_is_named(onefold, server):
    onefold.write("a.py", "x=1\n")
    server.script = [edit("a.py", "1", "2"), while_thinking(lambda: onefold.write("a.py", "x = 2\n"))]
    repl = onefold.repl()
    repl.ask("Count up")
    assert "Left alone: a.py (changed since)" in repl.ask("/undo") and onefold.read("a.py") == "x = 2\n"


def test_a_second_agent_does_not_refresh_the_safety_copy_of_the_first(onefold, server):
    use(onefold, "landlock")
    onefold.commit_all()
    server.script = [bash(f"git config core.hooksPath x; {WAIT_FOR_GO}")]
    repl = onefold.repl()
    start_long_command(onefold, repl)
    onefold.results(bash("true"))
    (onefold.outside / "go").touch()
    assert ".git/config" in answer(repl, "n")
    repl.wait_for_prompt()
    assert "hooksPath" not in onefold.read(".git/config")


def test_undo_says_what_stays_in_git(onefold, server):
    onefold.write("a.txt", "old")
    onefold.commit_all()
    commit = "git -c user.name=Test -c user.email=test@example.invalid commit -qam Change"
    server.script = [bash(f"echo new > a.txt; {commit}; git tag v1; git init -q module"), "Done."]
    repl = onefold.repl("--no-sandbox")
    repl.ask("Commit it")
    outcome = unwrapped(repl.ask("/undo"))
    head = onefold.git("rev-parse", "--short=7", "HEAD").strip()
    for words in ("Restored a.txt.", f"now at commit {head} on main", "git's tags/v1", "git's own state in module"):
        assert words in outcome


@each_sandbox
def test_a_folders_name_never_decides_that_it_can_be_rebuilt(onefold, server, sandbox):
    use(onefold, sandbox)
    names = ["src/build/rules.py", "src/target/a.py", "pkg/build/b.py", "dist/untracked.py"]
    for name in names[:3]:
        onefold.write(name, "committed")
    onefold.write(".gitignore", "/src/build/\n")
    onefold.commit_all()
    onefold.git("add", "-f", "src/build/rules.py")
    for name in names:
        onefold.write(name, "my edit")
    server.script = [bash("rm -rf src/build dist; sed -i s/my/its/ src/target/a.py; mv pkg lib"), "Done."]
    repl = onefold.repl()
    repl.ask("Clean up")
    repl.ask("/undo")
    assert [onefold.read(name) for name in names] == ["my edit"] * 4 and not (onefold.work / "lib").exists()


def test_a_store_and_log_of_the_first_release_undo_a_finished_and_a_crashed_turn(onefold):
    """0.1.0 wrote both files. Its first turn changed a.txt, deleted src and made 新.txt. Its second was killed."""
    onefold.results(bash("true"))
    [log], [store] = onefold.data.rglob("*.jsonl"), onefold.data.glob("snapshots/*.sqlite")
    for path in store.parent.iterdir():
        path.unlink()
    (LOGS / "store-version-1.sqlite").copy(store)
    for name, content in {"kept.txt": "kept\n", "新.txt": "new\n", "a.txt": "three\n"}.items():
        onefold.write(name, content).chmod(0o644)
    events = [json.loads(line) for line in (LOGS / "store-version-1.jsonl").read_text("utf-8").splitlines()]
    last_result = next(event for event in reversed(events) if event["type"] == "ToolResult")
    shift = (onefold.work / "a.txt").stat().st_ctime + 0.001 - last_result["at"]  # as if it had just run
    log.write_text("".join(json.dumps(event | {"at": event["at"] + shift}) + "\n" for event in events))

    repl = onefold.repl("--continue")
    assert "Restored a.txt." in repl.ask("/undo") and onefold.read("a.txt") == "two\n"
    assert "Restored a.txt, src/gone.txt. Deleted 新.txt." in repl.ask("/undo")
    assert [onefold.read(name) for name in ("a.txt", "src/gone.txt", "kept.txt")] == ["one\n", "bye\n", "kept\n"]
    with closing(sqlite3.connect(store)) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
