"""What is not copied still comes back exactly: files that git holds, and large files."""

import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from isolation import remove
from sandboxes import answer, each_sandbox, linux_only, python, use
from script import bash, call

pytestmark = linux_only
MB = 1024 * 1024
LARGE = random.Random(1).randbytes(MB) * 40
SOURCE = "".join(f"line {number}\n" for number in range(30_000))  # enough to make git worth asking


def stored(onefold):
    """The bytes that the store takes beyond hard links."""
    files = [path.stat() for path in (onefold.data / "snapshots").rglob("*") if path.is_file()]
    return sum(status.st_size for status in files if status.st_nlink == 1)


def sources(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts}


def fill(onefold):
    for number in range(20):
        onefold.write(f"src/{number}.txt", f"{number}\n{SOURCE}")


def settle(onefold):
    """Git vouches only for files that are older than its index."""
    time.sleep(0.05)
    onefold.git("update-index", "-q", "--really-refresh", "--force-write-index")


def test_what_git_holds_is_not_copied_nor_is_a_builds_output(onefold):
    fill(onefold)
    onefold.write(".gitignore", "dist/\n")
    onefold.commit_all()
    settle(onefold)
    for name in ("env/pyvenv.cfg", "env/lib/a", "out/CACHEDIR.TAG", "out/a", "dist/a"):
        onefold.write(name, name + SOURCE * 4)
    onefold.results(bash("echo more >> src/1.txt"))
    assert stored(onefold) < 1.5 * MB < sum(map(len, sources(onefold.work / "src").values())) / 4


def checked_out(onefold, kind):
    """A repository whose files differ from their blobs in that way."""
    fill(onefold)
    onefold.write("src/mixed.txt", "a\r\nb\nc\r\n")
    onefold.git("init", "-q", "-b", "main")
    if kind == "autocrlf":
        onefold.git("config", "core.autocrlf", "true")
    elif kind == "filter":
        onefold.git("config", "filter.case.clean", "tr A-Z a-z")
        onefold.git("config", "filter.case.smudge", "tr a-z A-Z")
    elif kind == "lfs":
        if not shutil.which("git-lfs"):
            pytest.skip("needs git-lfs")
        onefold.git("lfs", "install", "--local")
    attributes = {"eol": "text eol=crlf", "filter": "filter=case", "lfs": "filter=lfs", "ident": "ident"}
    onefold.write(".gitattributes", f"*.txt {attributes.get(kind, '')}\n")
    onefold.write("src/id.txt", "$Id$\n")
    onefold.commit_all()
    for path in (onefold.work / "src").glob("[1i]*"):  # the others stay as they were written
        path.unlink()
    onefold.git("checkout", "--", "src")
    settle(onefold)


@pytest.mark.parametrize("kind", ["plain", "autocrlf", "eol", "filter", "lfs", "ident"])
def test_bytes_come_back_exactly_even_once_git_has_dropped_their_blobs(onefold, server, kind):
    checked_out(onefold, kind)
    before = sources(onefold.work)
    onefold.results(bash("rm -r src"))
    onefold.git("checkout", "-q", "--orphan", "fresh")
    onefold.git("rm", "-rq", "--cached", "src")
    onefold.git("commit", "-qm", "Rewritten")
    onefold.git("branch", "-qD", "main")
    onefold.git("reflog", "expire", "--expire=now", "--all")
    onefold.git("gc", "-q", "--prune=now")
    onefold.repl("--continue").ask("/undo")
    assert sources(onefold.work) == before


def test_a_file_whose_blob_went_between_turns_is_copied(onefold, server):
    checked_out(onefold, "plain")
    before = sources(onefold.work)
    server.script = [bash("true"), "Done.", bash("echo > src/1.txt"), "Done."]
    repl = onefold.repl()
    repl.ask("Look")
    remove(onefold.work / ".git")
    onefold.git("init", "-q")
    repl.ask("Empty it")
    repl.ask("/undo")
    assert sources(onefold.work) == before


@pytest.mark.parametrize("place", ["subfolder", "worktree"])
def test_a_subfolder_and_a_worktree_rely_on_git_too(onefold, server, place):
    checked_out(onefold, "plain")
    folder = onefold.work / "src"
    if place == "worktree":
        onefold.git("worktree", "add", "-q", str(onefold.outside / "tree"))
        onefold.work = folder = onefold.outside / "tree"
        settle(onefold)
    before = sources(folder)
    server.script = [bash("find . -name 7.txt | xargs truncate -s 0"), "Done."]
    repl = onefold.repl(cwd=folder)
    repl.ask("Empty it")
    assert "7.txt" in repl.ask("/undo") and sources(folder) == before and stored(onefold) < 1.5 * MB


def test_an_approved_removal_of_git_itself_leaves_the_files_undoable(onefold, server):
    checked_out(onefold, "plain")
    before = sources(onefold.work)
    server.script = [bash("rm -rf .git src"), "Done."]
    repl = onefold.repl("--no-sandbox")
    repl.submit("Start over")
    answer(repl, "y")
    repl.wait_for_prompt()
    repl.ask("/undo")
    assert sources(onefold.work) == before


LOSSES = {
    "to-temporary": 'mv data/app.db "$TMPDIR"',
    "moved-and-removed": "mv data old; rm -rf old",
    "emptied": "echo > data/app.db",
    "replaced": "echo new > b; mv b data/app.db",
    "written-by-a-program": python("f = open('data/app.db', 'r+b'); f.write(b'damage')"),
}


@each_sandbox
@pytest.mark.parametrize("loss", LOSSES)
def test_a_large_file_comes_back_after_a_restart(onefold, sandbox, loss):
    use(onefold, sandbox)
    path = onefold.write("data/app.db", LARGE)
    [result] = onefold.results(bash(LOSSES[loss]))
    assert result == "(no output)" and not (path.exists() and path.read_bytes() == LARGE)
    assert "Restored data/app.db" in onefold.repl("--continue").ask("/undo") and path.read_bytes() == LARGE


def test_a_large_file_costs_nothing_until_it_is_written(onefold):
    path = onefold.write("big.txt", original := b"first\n" + b"line\n" * 8 * MB)
    onefold.results(bash("wc -c big.txt"))
    assert stored(onefold) < MB
    onefold.results(call("edit_file", path="big.txt", old_text="first", new_text="1st"))
    assert "Restored big.txt" in onefold.repl("--continue").ask("/undo") and path.read_bytes() == original


def test_a_large_file_comes_back_when_the_store_is_on_another_disk(onefold):
    data = Path(f"/dev/shm/onefold-test-{os.getpid()}")
    if not os.access(data.parent, os.W_OK) or shutil.disk_usage(data.parent).free < 2.1 * len(LARGE):
        pytest.skip("needs room in /dev/shm")
    onefold.env["XDG_DATA_HOME"] = data
    try:
        path = onefold.write("app.db", LARGE)
        onefold.results(bash(python("import os; os.remove('app.db')")))
        assert "Restored app.db" in onefold.repl("--continue").ask("/undo") and path.read_bytes() == LARGE
    finally:
        remove(data)


def test_an_overwrite_too_large_to_undo_asks_first(onefold):
    subprocess.run(["truncate", "-s", "3G", onefold.work / "disk.img"], check=True)
    [result] = onefold.results(bash("echo > disk.img"))
    assert "too large for undo to copy" in result and (onefold.work / "disk.img").stat().st_size == 3 * 1024 * MB
