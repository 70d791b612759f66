"""/undo, /redo and /diff, in a real terminal."""

import os
import threading
import time

import pytest
from loopback import wait_until
from sandboxes import answer, linux_only
from script import Reply, bash, call, edit, write
from terminal import CTRL_C


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def person_saves(onefold, files, *calls):
    """A reply during which the person saves these files, clearly between two tools."""

    def save():
        time.sleep(0.1)
        for name, content in files.items():
            onefold.write(name, content)

    return Reply("" if calls else "Done.", calls, before=lambda: [save(), time.sleep(0.1)])


def test_undo_goes_back_turn_by_turn_and_redo_forward_without_a_repository(onefold, server):
    for name in ("a.txt", "gone.txt", "moved/b.txt"):
        onefold.write(name, "one\n")
    server.script = [
        [edit("a.txt", "one", "two"), write("new/c.txt", "new\n")],
        "First done.",
        bash("echo three > a.txt; rm gone.txt; mv moved there; chmod +x new/c.txt"),
        "Second done.",
    ]
    repl, states = onefold.repl(), [files_in(onefold.work)]
    assert "nothing to undo" in repl.ask("/undo")
    for task in ("First task", "Second task"):
        repl.ask(task)
        states.append(files_in(onefold.work))

    assert "Restored a.txt, gone.txt, moved/b.txt, new/c.txt. Deleted there/b.txt." in repl.ask("/undo")
    assert files_in(onefold.work) == states[1] and not os.access(onefold.work / "new/c.txt", os.X_OK)
    assert "Restored a.txt. Deleted new/c.txt." in repl.ask("/undo")
    assert files_in(onefold.work) == states[0] and sorted(os.listdir(onefold.work)) == ["a.txt", "gone.txt", "moved"]
    for state in states[1:]:
        assert "The turn is back" in repl.ask("/redo")
        assert files_in(onefold.work) == state
    assert "nothing to redo" in repl.ask("/redo")

    repl.ask("/undo")
    repl.ask("Third task")
    history = server.requests[-1].text
    assert "First done." in history and "Second task" not in history and "Second done." not in history
    assert "nothing to redo" in repl.ask("/redo")


def test_undo_leaves_git_and_later_work_alone_and_covers_ignored_files(onefold, server):
    for name, content in {"a.txt": "old", "both.txt": "old", "local.db": "old", ".gitignore": "*.db\n"}.items():
        onefold.write(name, content)
    onefold.commit_all()
    server.script = [bash("for f in a.txt both.txt local.db; do echo new > $f; done"), "Done."]
    repl = onefold.repl()
    repl.ask("Change them")
    later = {".gitignore": "*.db\ndata/\n", "data/results.csv": "mine", "both.txt": "new\nmine"}
    for name, content in later.items():
        onefold.write(name, content)
    onefold.git("add", "a.txt")
    repository = files_in(onefold.work / ".git")

    shown = repl.ask("/undo")
    assert "Restored a.txt, local.db." in shown and "Left alone: both.txt (changed since)" in shown
    assert onefold.read("a.txt") == onefold.read("local.db") == "old"
    repl.ask("/redo")
    assert onefold.read("a.txt") == onefold.read("local.db") == "new\n"
    assert {name: onefold.read(name) for name in later} == later
    assert files_in(onefold.work / ".git") == repository


def test_undo_never_changes_git_even_where_a_command_did(onefold, server):
    onefold.write("module/.git", "gitdir: old")
    server.script = [bash("git init -q; echo 'gitdir: new' > module/.git; touch a.txt"), "Done."]
    repl = onefold.repl("--no-sandbox")
    repl.ask("Start a repository")
    shown = repl.ask("/undo")
    assert "Deleted a.txt." in shown and ".git" not in shown
    assert onefold.read("module/.git") == "gitdir: new\n" and (onefold.work / ".git/HEAD").exists()


def test_what_the_person_saves_during_a_turn_survives(onefold, server):
    for name in ("theirs.txt", "shared.txt", "ours.txt"):
        onefold.write(name, "1\n")
    mine = {"theirs.txt": "mine\n", "created.txt": "mine\n", "shared.txt": "2\nmine\n"}
    server.script = [
        [edit("ours.txt", "1", "2"), edit("shared.txt", "1", "2")],
        person_saves(onefold, mine, edit("shared.txt", "2", "3"), bash("ls")),
        person_saves(onefold, {"last.txt": "mine\n"}),
    ]
    repl = onefold.repl()
    repl.ask("Count up")
    assert "Restored ours.txt, shared.txt." in repl.ask("/undo")
    expected = mine | {"ours.txt": "1\n", "last.txt": "mine\n"}
    assert files_in(onefold.work) == {name: content.encode() for name, content in expected.items()}


def test_output_and_added_folders_are_covered_for_file_tools_only(onefold, server):
    for name in ("package.json", "node_modules/p/index.js", "build/CACHEDIR.TAG", onefold.outside / "notes.txt"):
        onefold.write(name, "old")
    edits = [edit("node_modules/p/index.js", "old", "new"), edit(str(onefold.outside / "notes.txt"), "old", "new")]
    server.script = [[*edits, bash("echo new > build/out.txt")], "Done."]
    repl = onefold.repl("--add-dir", onefold.outside)
    repl.ask("Patch them")
    repl.ask("Thanks")
    assert "No file was changed" in repl.ask("/undo")
    repl.ask("/undo")
    assert onefold.read("node_modules/p/index.js") == onefold.read(onefold.outside / "notes.txt") == "old"
    assert onefold.read("build/out.txt") == "new\n"


def test_an_interrupted_turn_can_be_undone(onefold, server):
    onefold.write("a.txt", "old")
    server.script = [bash("echo half > a.txt; sleep 100")]
    repl = onefold.repl()
    repl.submit("Take a while")
    wait_until(lambda: onefold.read("a.txt") == "half\n")
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    assert "Restored a.txt" in repl.ask("/undo") and onefold.read("a.txt") == "old"


def test_undo_works_after_a_restart_and_after_a_crash(onefold, server):
    onefold.write("a.txt", "one\n")
    onefold.results(edit("a.txt", "one", "two"))
    server.script = [bash("echo three > a.txt"), Reply("Never finished", gate=threading.Event())]
    process = onefold.start("--continue", "-p", "Again")
    server.wait_for_requests(4)
    process.kill()
    process.wait()
    repl = onefold.repl("--continue")
    for content in ("two\n", "one\n"):
        assert "Restored a.txt" in repl.ask("/undo") and onefold.read("a.txt") == content


def test_diff_shows_the_last_changes_or_all(onefold, server):
    onefold.write("gbk.txt", "# 中文注释\none\n".encode("gbk"))
    onefold.write("gone.txt", "bye\n")
    server.script = [
        edit("gbk.txt", "one", "two"),
        "Done.",
        bash(r"sed -i s/two/three/ gbk.txt; rm gone.txt; printf 'a\0b' > blob"),
        "Done.",
    ]
    repl = onefold.repl()
    assert "No changes." in repl.ask("/diff")
    for task in ("First", "Second", "A turn that changes nothing"):
        repl.ask(task)
    last, everything = repl.ask("/diff"), repl.ask("/diff all")
    for part in ("# 中文注释", "-two", "+three", "gone.txt (deleted)", "-bye", "blob (new)", "binary", "3 changed."):
        assert part in last
    assert "-one" in everything and "+three" in everything and "two" not in everything


def test_diff_reads_both_versions_of_a_file_in_one_encoding(onefold, server):
    onefold.write("a.c", "// 登录\nint x;\n".encode("gbk"))
    server.script = [edit("a.c", "int x;", "// 新增功能，请勿修改", encoding="gbk"), "Done."]
    repl = onefold.repl()
    repl.ask("Comment it")
    shown = repl.ask("/diff")
    assert "   // 登录" in shown and "gbk, which is a guess" in shown


def test_a_damaged_store_stops_changes_and_is_named(onefold, server):
    onefold.results(write("a.txt", "one"))
    for path in (onefold.data / "snapshots").iterdir():
        path.write_bytes(b"not a database" * 100)
    server.script = [write("b.txt", "two")]
    run = onefold.run("-p", "Again")
    assert run.code == 1 and "no snapshot could be kept" in run.stderr and ".sqlite" in run.stderr
    assert not (onefold.work / "b.txt").exists()


@linux_only
def test_undoing_a_new_hard_link_leaves_its_source_as_it_was(onefold, server):
    onefold.write("a.txt", "A")
    onefold.write("b.txt", "B")
    server.script = [bash("ln -f a.txt b.txt"), "Done."]
    repl = onefold.repl()
    repl.ask("Link them")
    assert "Restored b.txt" in repl.ask("/undo")
    assert (onefold.read("a.txt"), onefold.read("b.txt")) == ("A", "B")


REWRITE = """\
cd "$1" && echo changed > kept.txt && mv gone.txt moved.txt && mkdir new && echo new > new/file.txt
"""


@pytest.mark.parametrize("added", ["by a flag", "by a question"])
def test_what_a_script_changes_in_an_added_folder_is_undone_and_redone(onefold, server, added):
    onefold.write("rewrite.sh", REWRITE)
    for name in ("kept.txt", "gone.txt", "untouched.txt"):
        onefold.write(onefold.outside / name, name)
    before = files_in(onefold.outside)
    rewrite = call("bash", command=f"sh rewrite.sh {onefold.outside}", ask_for=str(onefold.outside))
    server.script = [rewrite, person_saves(onefold, {onefold.outside / "mine.txt": "mine"})]
    repl = onefold.repl(*["--add-dir", onefold.outside] * (added == "by a flag"), columns=200)
    repl.submit("Go")
    if added == "by a question":
        answer(repl, "y")
    repl.wait_for_prompt()
    after = files_in(onefold.outside)
    assert after["kept.txt"] == b"changed\n" and "+changed" in repl.ask("/diff")
    assert "mine.txt (changed while no tool was running)" in repl.ask("/undo")
    assert files_in(onefold.outside) == before | {"mine.txt": b"mine"}
    repl.ask("/redo")
    assert files_in(onefold.outside) == after


def test_undo_covers_the_rest_of_the_repository_after_a_restart(onefold, server):
    onefold.write("app/rewrite.sh", REWRITE)
    onefold.write("kept.txt", "committed\n" * 200_000)  # enough for git's blobs to stand in for copies
    onefold.write("gone.txt", "committed")
    onefold.commit_all()
    onefold.write("gone.txt", "uncommitted")
    app = onefold.work / "app"
    onefold.results(bash("sh rewrite.sh .. && echo own > own.txt"), args=["--add-dir", onefold.work], cwd=app)
    assert onefold.read("kept.txt") == "changed\n"
    onefold.repl("--continue", cwd=app).ask("/undo")
    assert onefold.git("status", "--porcelain") == " M gone.txt\n"
    assert onefold.read("gone.txt") == "uncommitted"


def test_undo_leaves_the_work_of_an_agent_in_an_added_folder(onefold, server, serve):
    server.script = [bash(f"touch started {onefold.outside}/ours.txt; until [ -e go ]; do sleep 0.02; done"), "Done."]
    repl = onefold.repl("--add-dir", onefold.outside, columns=200)
    repl.submit("Go")
    wait_until((onefold.outside / "ours.txt").exists)
    other = serve([write("theirs.txt", "theirs"), "Done."])
    onefold.run("-p", "Go", cwd=onefold.outside, env={"ANTHROPIC_BASE_URL": other.url})
    onefold.write("go")
    repl.wait_for_prompt()
    repl.submit("/undo")
    if "Allow" in repl.wait_for(r"^Allow\?|/redo reverses")[0]:  # if the other agent took two seconds
        repl.submit("y")
    repl.wait_for("theirs.txt .another agent changed it")
    assert files_in(onefold.outside) == {"theirs.txt": b"theirs"}


def test_undo_names_a_commit_in_an_added_repository_and_leaves_earlier_changes(onefold, server):
    commit = "git -c user.name=A -c user.email=a@example.invalid commit -q --allow-empty -m More"
    onefold.commit_all()
    onefold.git("clone", "-q", ".", onefold.outside)
    onefold.results(bash("true"), args=["--add-dir", onefold.outside])
    onefold.write(onefold.outside / "mine.txt", "mine")
    server.script = [call("bash", command=f"cd {onefold.outside} && {commit}", ask_for=str(onefold.outside)), "Done."]
    repl = onefold.repl(columns=200)
    repl.submit("Go")
    answer(repl, "y")
    repl.wait_for_prompt()
    assert f"Left alone: git's own state in {onefold.outside}" in repl.ask("/undo")
    assert onefold.read(onefold.outside / "mine.txt") == "mine"


@pytest.mark.parametrize("is_added_again", [True, False])
def test_undo_covers_an_added_folder_after_a_crash(onefold, server, is_added_again):
    onefold.write("rewrite.sh", REWRITE)
    for name in ("kept.txt", "gone.txt", "untouched.txt"):
        onefold.write(onefold.outside / name, name)
    before = files_in(onefold.outside)
    server.script = [bash(f"sh rewrite.sh {onefold.outside}; sleep 100")]
    process = onefold.start("-p", "Go", "--add-dir", onefold.outside)
    wait_until((onefold.outside / "new/file.txt").exists)
    time.sleep(0.3)
    process.kill()
    process.wait()
    repl = onefold.repl("--continue", *["--add-dir", onefold.outside] * is_added_again, columns=200)
    repl.submit("/undo")
    assert "untouched" not in answer(repl, "y")  # a deletion has no time, so it may be the person's
    repl.wait_for_prompt()
    assert files_in(onefold.outside) == before


def test_undo_names_an_added_folder_that_is_too_wide_to_cover(onefold, server):
    server.script = [bash("true"), "Done."]
    repl = onefold.repl("--add-dir", onefold.home, "--allow", "wide-folder")
    repl.ask("Go")
    assert "Left alone: whatever else commands changed in" in repl.ask("/undo")


@linux_only
def test_a_file_that_a_command_names_is_covered_in_a_builds_output_and_in_an_added_folder(onefold, server):
    onefold.write(".gitignore", "dist/\n")
    onefold.commit_all()
    paths = [onefold.write("dist/notes.txt", "mine"), onefold.write(onefold.outside / "lib.py", "mine")]
    server.script = [bash(f"echo other > dist/notes.txt; sed -i s/mine/other/ {onefold.outside}/*.py"), "Done."]
    repl = onefold.repl("--add-dir", onefold.outside)
    repl.ask("Go")
    assert [path.read_text().strip() for path in paths] == ["other", "other"]
    repl.ask("/undo")
    assert [path.read_text() for path in paths] == ["mine", "mine"]


def test_the_model_is_told_what_an_undo_had_to_leave(onefold, server):
    server.script = [bash("echo new | tee a.py b.py"), "Done.", "Done.", "Done."]
    repl = onefold.repl("--no-sandbox")
    repl.ask("Rename it")
    onefold.write("a.py", "new, with a comment")
    for line in ("/undo", "Next", "And next"):
        repl.ask(line)
    assert server.requests[-1].text.count("its changes remain in a.py.]") == 1
