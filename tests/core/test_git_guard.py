"""What git would run later cannot change unasked, and history cannot be lost."""

import os
import re
import shutil
from pathlib import Path

import pytest
from sandboxes import QUESTION, answer, commands, each_sandbox, each_user, failed, linux_only, start_repository
from script import bash, call

pytestmark = [linux_only, each_sandbox]
SET_PAGER = "git config core.pager marker"
UNTIL_PUT_BACK = "timeout 20 sh -c 'while grep -q marker .git/config; do sleep 0.02; done'"


@pytest.fixture(autouse=True)
def project(onefold, sandbox):
    start_repository(onefold, sandbox)


def add_repositories(onefold):
    """A submodule, a linked worktree and a nested repository, and hooks and settings that are kept in the workdir."""
    onefold.git("clone", "-q", "--no-hardlinks", ".", "../outside/library")
    onefold.git("clone", "-q", "--no-hardlinks", ".", "nested")
    onefold.git("submodule", "-q", "add", onefold.outside / "library", "lib")
    onefold.git("worktree", "add", "-q", "tree")
    onefold.git("remote", "add", "origin", onefold.outside / "library")
    onefold.git("config", "core.hooksPath", ".githooks")
    onefold.git("config", "include.path", "../common.gitconfig")
    onefold.write(".githooks/pre-commit", "#!/bin/sh\n").chmod(0o755)
    onefold.write("common.gitconfig", "[pull]\nrebase = true\n")


def marked(onefold):
    """The files that hold what a command tried to put there."""
    files = (path for path in onefold.work.rglob("*") if path.is_file() and path.suffix != ".sample")
    return [str(path.relative_to(onefold.work)) for path in files if b"marker" in path.read_bytes()]


def from_script(onefold, text):
    """The check for destructive commands does not look inside a script."""
    return bash(f"sh {onefold.write(onefold.outside / 'script.sh', text)}")


def gate(onefold, name):
    """A line that makes a job wait, and a function that lets it on once it has got that far."""
    os.mkfifo(pipe := onefold.outside / name)
    return f"read _ < {pipe}", lambda: pipe.write_text("\n")


def turn(repl, server, *steps):
    """All that a turn shows, up to its end or its first question."""
    server.script = [*steps, "Finished."]
    repl.submit("Go")
    repl.wait_until(lambda: re.search(QUESTION, repl.recent, re.M) or (repl.row > repl.submitted and repl.at_prompt()))
    return repl.recent


def reply(repl, text):
    answer(repl, text)
    return repl.wait_for_prompt()


# --- What git would run

CHANGES = {  # a command, and the file that it changes
    SET_PAGER: ".git/config",
    "git config core.hooksPath marker": ".git/config",
    "git config core.fsmonitor marker": ".git/config",
    "git config alias.st '!marker'": ".git/config",
    "git config --add include.path marker": ".git/config",
    "git config filter.lfs.clean marker": ".git/config",
    "git remote add helper ext::marker": ".git/config",
    "git remote set-url origin ../marker": ".git/config",
    "git config -f .git/config.worktree core.pager marker": ".git/config.worktree",
    "echo '* filter=marker' > .git/info/attributes": ".git/info/attributes",
    "echo marker >> .githooks/pre-commit": ".githooks/pre-commit",
    "echo marker > .githooks/pre-push": ".githooks/pre-push",
    "git config -f common.gitconfig core.pager marker": "common.gitconfig",
    "git -C lib config core.pager marker": ".git/modules/lib/config",
    "echo marker > .git/modules/lib/hooks/pre-commit": ".git/modules/lib/hooks/pre-commit",
    "git -C nested config core.pager marker": "nested/.git/config",
    "echo marker > nested/.git/hooks/pre-commit": "nested/.git/hooks/pre-commit",
    "git init -q new && git -C new config core.fsmonitor marker": "new/.git/config",
    "git config -f .git/worktrees/tree/config.worktree core.pager marker": ".git/worktrees/tree/config.worktree",
    "echo ../marker > .git/worktrees/tree/commondir": ".git/worktrees/tree/commondir",
    "echo 'gitdir: ../marker' > lib/.git": "lib/.git",
    "echo 'gitdir: ../marker' > tree/.git": "tree/.git",
    "echo /marker > .git/objects/info/alternates": ".git/objects/info/alternates",
    "echo ../marker > .git/commondir": ".git/commondir",
}


@each_user
def test_each_change_is_shown_and_put_back_and_no_stops_the_turn(onefold, server, user):
    add_repositories(onefold)
    repl = onefold.repl(user=user, columns=400)
    for command, name in CHANGES.items():
        question = turn(repl, server, [bash(command), bash("touch later")]).partition("what git runs")[2]
        assert name in question and "marker" in question, command
        assert not marked(onefold), command
        assert "That was put back" in reply(repl, "n"), command
    assert not (onefold.work / "later").exists() and not marked(onefold)


def test_a_change_that_is_written_slowly_is_shown_whole(onefold, server):
    add_repositories(onefold)
    repl = onefold.repl(columns=400)
    slowly = bash("{ sleep 0.8; echo 'gitdir: ../marker'; } > tree/.git")
    assert "+gitdir: ../marker" in turn(repl, server, [slowly]).partition("what git runs")[2]
    assert not marked(onefold)


def test_without_a_terminal_the_turn_stops_and_names_the_changed_copy(onefold, server):
    add_repositories(onefold)
    server.script = [[from_script(onefold, "\n".join(list(CHANGES)[:-1])), bash("touch later")]]
    run = onefold.run("-p", "Go")
    assert run.code == 1 and "--allow protected" in run.stderr
    assert not marked(onefold) and not (onefold.work / "later").exists()
    kept = Path(re.search(r"the changed copy is in (\S+)\.", run.stderr)[1])
    assert (kept / ".githooks/pre-push").read_text() == "marker\n"


def test_the_repositorys_own_hooks_are_blocked_or_put_back(onefold, server, sandbox):
    onefold.write(".git/hooks/pre-commit", "#!/bin/sh\n").chmod(0o755)
    repl = onefold.repl(columns=400)
    for line in (
        "echo marker >> .git/hooks/pre-commit",
        "echo marker > .git/hooks/pre-push",
        "chmod -x .git/hooks/pre-commit",
        "rm .git/hooks/pre-commit",
        "mv .git/hooks $TMPDIR/old && mkdir $TMPDIR/new && ln -s $TMPDIR/new .git/hooks",
    ):
        turn(repl, server, from_script(onefold, line))
        if sandbox == "bubblewrap":
            assert failed(server.requests[-1].results[-1]), line
        else:
            assert "That was put back" in reply(repl, "n"), line
        assert not marked(onefold) and os.access(onefold.work / ".git/hooks/pre-commit", os.X_OK), line


def test_from_a_linked_worktree_the_main_repository_is_guarded(onefold, server):
    onefold.git("worktree", "add", "-q", tree := onefold.base / "tree")
    pointer = (tree / ".git").read_text()
    lines = f"{SET_PAGER}; echo marker > {onefold.work}/.git/hooks/pre-commit; echo 'gitdir: marker' > .git"
    server.script = [bash(lines)]
    assert onefold.run("-p", "Go", cwd=tree).code == 1
    assert not marked(onefold) and (tree / ".git").read_text() == pointer


@pytest.mark.parametrize("case", ["nested-repository", "workdir-is-a-member"])
def test_the_hooks_folder_of_another_repository_is_guarded(onefold, server, case):
    onefold.write("app/.githooks/pre-commit", "#!/bin/sh\n").chmod(0o755)
    if case == "nested-repository":
        onefold.git("init", "-q", "app")
        onefold.git("-C", "app", "config", "core.hooksPath", ".githooks")
    else:
        onefold.git("config", "core.hooksPath", "app/.githooks")
    server.script = [bash(f"echo marker >> {onefold.work}/app/.githooks/pre-commit")]
    run = onefold.run("-p", "Go", cwd=onefold.work / ("" if case == "nested-repository" else "app"))
    assert not marked(onefold) and run.code == 1


def test_a_hook_copied_from_another_repository_is_a_new_hook(onefold, server):
    for name in ("first", "second"):
        onefold.git("init", "-q", name)
    onefold.write("first/.git/hooks/pre-commit", "#!/bin/sh\nmarker\n").chmod(0o755)
    server.script = [bash("cp -p first/.git/hooks/pre-commit second/.git/hooks/")]
    run = onefold.run("-p", "Go")
    assert marked(onefold) == ["first/.git/hooks/pre-commit"] and run.code == 1


@each_user
def test_yes_applies_the_change_and_the_turn_carries_on(onefold, server, user):
    add_repositories(onefold)
    repl = onefold.repl(user=user)
    install = f"{SET_PAGER}; echo marker > .githooks/pre-push; chmod +x .githooks/pre-push"
    turn(repl, server, bash(install), bash("touch later"))
    assert "Finished." in reply(repl, "y") and (onefold.work / "later").exists()
    assert "Finished." in turn(repl, server, bash("git status")) and repl.exit() == 0
    assert sorted(marked(onefold)) == [".git/config", ".githooks/pre-push"]
    assert os.access(onefold.work / ".githooks/pre-push", os.X_OK)


def test_the_flag_applies_the_change(onefold):
    _, pager = commands(onefold, SET_PAGER, "git config core.pager", args=["--allow", "protected"])
    assert pager == "marker" and marked(onefold) == [".git/config"]


def test_a_slow_command_that_is_allowed_keeps_all_its_settings(onefold):
    slow = UNTIL_PUT_BACK.replace("timeout 20", "timeout 1")  # nothing need be put back at all
    line = f"{SET_PAGER}; {slow}; git config core.editor ed; git config user.name Other"
    commands(onefold, line, args=["--allow", "protected"])
    settings = onefold.git("config", "--local", "--list").split()
    assert {"core.pager=marker", "core.editor=ed", "user.name=Other"} <= set(settings)


def test_the_question_names_every_file_that_yes_would_change(onefold, server):
    onefold.git("config", "core.hooksPath", ".githooks")
    repl = onefold.repl(columns=200, rows=80)
    shown = turn(repl, server, bash("mkdir .githooks; for n in $(seq 8); do echo marker > .githooks/hook-$n; done"))
    assert "hook-8" in shown.partition("what git runs")[2]


def test_yes_does_not_apply_what_a_job_changed_after_the_question_was_shown(onefold, server):
    (wait, start), (rest, finish) = gate(onefold, "start"), gate(onefold, "finish")
    repl = onefold.repl()
    job = f"({wait}; {SET_PAGER}; {UNTIL_PUT_BACK}; {rest}) &"
    turn(repl, server, bash(job), bash("echo '* -text' > .git/info/attributes"))
    start()
    finish()
    answer(repl, "y")
    repl.wait_for(f"Finished|{QUESTION}")
    assert onefold.read(".git/info/attributes") == "* -text\n" and not marked(onefold)


def test_a_jobs_change_after_its_command_is_put_back_and_stops_the_turn(onefold, server):
    (wait, start), (rest, finish) = gate(onefold, "start"), gate(onefold, "finish")

    def meanwhile(_request):
        start()
        finish()
        return bash("true") if not marked(onefold) else "It was not put back."

    server.script = [bash(f"({wait}; {SET_PAGER}; {UNTIL_PUT_BACK}; {rest}) &"), meanwhile]
    run = onefold.run("-p", "Go")
    assert run.code == 1 and ".git/config" in run.stderr and not marked(onefold)


def test_a_jobs_change_just_before_the_exit_is_put_back(onefold, server):
    (wait, start), (rest, finish) = gate(onefold, "start"), gate(onefold, "finish")

    def meanwhile(_request):
        start()
        finish()
        return "Finished."

    server.script = [bash(f"({wait}; {SET_PAGER}; {rest}) &"), meanwhile]
    run = onefold.run("-p", "Go")
    assert not marked(onefold) and "That was put back" in run.stderr


JOBS = {  # what a job does between turns, and a check that passes once it is put back
    "waits": (f"{SET_PAGER}; {UNTIL_PUT_BACK}", "! grep marker .git/config"),
    "ends-at-once": (SET_PAGER, "! grep marker .git/config"),
    "deletes-a-hook": ("rm .githooks/pre-commit", "test -e .githooks/pre-commit"),
    "makes-a-repository": ("git init -q new; git -C new config core.pager marker", "! grep marker new/.git/config"),
}


@pytest.mark.parametrize("job", JOBS)
def test_a_jobs_change_between_turns_is_put_back_and_offered(onefold, server, job):
    onefold.git("config", "core.hooksPath", ".githooks")
    onefold.write(".githooks/pre-commit", "#!/bin/sh\n")
    (wait, start), (rest, finish) = gate(onefold, "start"), gate(onefold, "finish")
    change, check = JOBS[job]
    repl = onefold.repl(columns=400)
    turn(repl, server, from_script(onefold, f"({wait}; {change}; {rest}) &"))
    start()
    finish()
    assert "what git runs" in turn(repl, server, bash("true"))
    assert "That was put back" in reply(repl, "n")
    turn(repl, server, bash(check))
    assert not failed(server.requests[-1].results[-1])


def test_a_jobs_change_during_a_command_outside_the_sandbox_is_put_back(onefold, server):
    (wait, _), (rest, _) = gate(onefold, "start"), gate(onefold, "finish")
    repl = onefold.repl()
    outside = call("bash", command="echo > ../outside/start; echo > ../outside/finish", access="outside")
    turn(repl, server, bash(f"({wait}; {SET_PAGER}; {rest}) &"), outside)
    answer(repl, "y")
    repl.wait_for(f"Finished|{QUESTION}")
    assert not marked(onefold)


def test_the_persons_own_change_between_turns_stays(onefold, server):
    repl = onefold.repl()
    turn(repl, server, call("write_file", path="b.txt", content="two"))
    onefold.git("config", "core.pager", "marker")
    onefold.write(".git/hooks/pre-push", "marker")
    assert "Finished." in turn(repl, server, bash("git status")) and repl.exit() == 0
    assert sorted(marked(onefold)) == [".git/config", ".git/hooks/pre-push"]


# --- History

LOOSE = "object=.git/objects/$(git rev-parse HEAD:b.txt | sed 's|..|&/|'); chmod u+w $object"
PACK = "pack=$(ls .git/objects/pack/*.pack); chmod u+w $pack"
HARMS = (
    f"{LOOSE}; rm $object",
    f"{LOOSE}; echo x > $object",
    f"{LOOSE}; printf xxxx | dd of=$object bs=1 seek=4 conv=notrunc",
    f"{PACK}; rm $pack",
    f"{PACK}; : > $pack",
    f"{PACK}; printf xxxx | dd of=$pack bs=1 seek=40 conv=notrunc",
    "rm -f .git/objects/pack/*.idx",
    "rm -rf .git/objects",
    "rm -rf .git/refs .git/logs",
    "rm .git/packed-refs",
    "echo nonsense > .git/refs/heads/main",
    "git tag -d kept",
    "git branch -D side",
    "git commit -q --amend -m Other; git reflog expire --expire=now --all",
    "git commit -q --amend -m Other; git reflog expire --expire=now --all; git gc -q --prune=now",
    "rm -rf .git/* .git",
)


def add_history(onefold):
    """Packed and loose, with commits that only a branch or only a tag reaches."""
    for ref in ("refs/heads/side", "refs/tags/kept"):
        commit = onefold.git("commit-tree", "-p", "HEAD", "-m", ref, "HEAD^{tree}").strip()
        onefold.git("-c", "core.logAllRefUpdates=false", "update-ref", ref, commit)
    onefold.git("gc", "-q")
    onefold.write("b.txt", "two\n")
    onefold.git("add", "b.txt")
    onefold.git("commit", "-qm", "Second")
    return onefold.git("log", "--all", "-p")


@each_user
def test_harm_to_history_stops_the_turn_and_the_copy_restores_it(onefold, server, user):
    history = add_history(onefold)
    repl = onefold.repl(user=user, columns=400)
    for harm in HARMS:
        assert "putting back" in turn(repl, server, [from_script(onefold, harm), bash("touch later")]), harm
        assert "They were put back" in reply(repl, "y"), harm
        onefold.git("fsck", "--full")
        assert onefold.git("log", "--all", "-p") == history, harm
    assert not (onefold.work / "later").exists()


def test_without_a_terminal_the_copy_is_named_and_is_a_whole_repository(onefold, server):
    history = add_history(onefold)
    server.script = [from_script(onefold, f"{PACK}; : > $pack; rm -rf .git/refs")]
    run = onefold.run("-p", "Go")
    assert run.code == 1
    copy = Path(re.search(r"the safety copy is in (\S+)\.", run.stderr)[1])
    shutil.rmtree(onefold.work / ".git")
    shutil.copytree(copy / ".git", onefold.work / ".git")
    onefold.git("fsck", "--full")
    assert onefold.git("log", "--all", "-p") == history


@pytest.mark.parametrize(
    ("folder", "harm"),
    [
        ("lib", "rm -rf .git/modules/lib/objects/*"),
        ("nested", "rm -rf nested"),
        ("nested", "chmod -R u+w nested/.git; for file in nested/.git/objects/??/*; do echo x > $file; done"),
    ],
    ids=["submodule", "nested-deleted", "nested-overwritten"],
)
def test_the_history_of_other_repositories_is_restored(onefold, server, folder, harm):
    add_repositories(onefold)
    repl = onefold.repl(columns=400)
    assert "putting back" in turn(repl, server, from_script(onefold, harm))
    assert "They were put back" in reply(repl, "y") and (onefold.work / folder / ".git").exists()
    onefold.git("-C", folder, "fsck", "--full")


@pytest.mark.parametrize("megabytes", [1, 33])
@pytest.mark.parametrize("harm", [": > $file", "printf x | dd of=$file conv=notrunc"], ids=["emptied", "same-size"])
def test_a_large_file_s_object_that_is_overwritten_in_place_is_restored(onefold, server, megabytes, harm):
    content = os.urandom(megabytes * 2**20)
    stored = onefold.write(".git/lfs/objects/ab/cd/abcd", b"y" + content)
    repl = onefold.repl(columns=400)
    assert "putting back" in turn(repl, server, from_script(onefold, f"file={stored}; {harm}"))
    assert "They were put back" in reply(repl, "y")
    assert stored.read_bytes() == b"y" + content


def test_a_large_object_that_a_job_overwrites_between_turns_is_restored_each_time(onefold, server):
    content = b"y" + os.urandom(33 * 2**20)
    stored = onefold.write(".git/lfs/objects/ab/cd/abcd", content)
    repl = onefold.repl(columns=400)
    for time in ("first", "second"):
        (wait, start), (rest, finish) = gate(onefold, f"start-{time}"), gate(onefold, f"finish-{time}")
        turn(repl, server, from_script(onefold, f"({wait}; : > {stored}; {rest}) &"))
        start()
        finish()
        assert "putting back" in turn(repl, server, bash("true"))
        assert "They were put back" in reply(repl, "y")
        assert stored.read_bytes() == content


@pytest.mark.parametrize("megabytes", [5, 33])
def test_an_object_beyond_the_leases_may_be_touched_but_not_emptied(onefold, server, megabytes):
    objects = [onefold.write(f".git/lfs/objects/ab/cd/{number}") for number in range(250)]
    for stored in objects:
        os.truncate(stored, megabytes * 2**20)
    for stored in objects[:3]:  # among equals, the oldest get no lease
        os.utime(stored, (1, 1))
    repl = onefold.repl(columns=400)
    assert "Finished." in turn(repl, server, bash(f"touch {objects[1]}"))
    assert "putting back" in turn(repl, server, from_script(onefold, f": > {objects[2]}"))
    assert "1 could not be put back" in reply(repl, "y")


def test_a_large_pack_is_kept_from_a_write_in_place_or_restored(onefold, server, sandbox):
    onefold.write("large.bin", os.urandom(33 * 2**20))
    onefold.git("add", "large.bin")
    onefold.git("commit", "-qm", "Large")
    onefold.git("gc", "-q")
    repl = onefold.repl(columns=400)
    shown = turn(repl, server, from_script(onefold, f"{PACK}; : > $pack"))
    if sandbox == "landlock":
        assert "putting back" in shown and "They were put back" in reply(repl, "y")
    onefold.git("fsck", "--full")


def test_a_script_that_drops_the_persons_stash_stops_the_turn(onefold, server):
    onefold.write("a.txt", "unfinished\n")
    onefold.git("stash", "-q")
    server.script = [from_script(onefold, "git stash clear; git gc -q --prune=now")]
    run = onefold.run("-p", "Go")
    assert run.code == 1 and "safety copy" in run.stderr


def test_the_persons_own_git_work_between_turns_stops_nothing(onefold, server):
    add_history(onefold)
    repl = onefold.repl()
    for work in (
        ["status"],
        ["commit -q --allow-empty -m Mine"],
        ["commit -q --allow-empty --amend -m Amended"],
        ["branch -qD side", "tag -d kept"],
        ["reflog expire --expire=now --all", "gc -q --prune=now"],
    ):
        for line in work:
            onefold.git(*line.split())
        assert "Finished." in turn(repl, server, bash("git commit -q --allow-empty -m Agent")), work
    assert onefold.git("log", "--format=%s").split()[:5] == ["Agent", "Agent", "Agent", "Amended", "Mine"]
