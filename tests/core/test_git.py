"""Everyday git runs inside the sandbox, unasked. Headless, any question would be a refusal or stop the turn."""

import shutil

import pytest
from sandboxes import answer, commands, each_sandbox, each_user, failed, linux_only, start_repository
from script import bash

pytestmark = [linux_only, each_sandbox]


@pytest.fixture(autouse=True)
def project(onefold, sandbox):
    """A repository with one commit of the person's, and a clone of it in ../outside/library."""
    start_repository(onefold, sandbox)
    onefold.git("clone", "-q", "--no-hardlinks", ".", "../outside/library")


def succeed(onefold, *lines, **launch):
    results = commands(onefold, *lines, **launch)
    for line, result in zip(lines, results, strict=True):
        assert not failed(result) and "Refused" not in result and "[The sandbox" not in result, f"{line}\n{result}"
    return results


def subjects(onefold, *place):
    return onefold.git(*place, "log", "--format=%s").splitlines()


@each_user
def test_stash_commit_amend_merge_and_rebase(onefold, user):
    stashed, *_ = succeed(
        onefold,
        "echo two > a.txt && git stash -q && cat a.txt && git stash pop -q",
        "git commit -qa --amend -m Amended",
        "git switch -qc topic && echo b > b.txt && git add -A && git commit -qm Draft",
        "git commit -q --amend -m Topic",
        "git switch -q main && echo c > c.txt && git add . && git commit -qm Main",
        "git rebase -q main topic",
        "git switch -q main && git merge -q --no-ff -m Merged topic && git branch -d topic",
        "git tag -am Release v1 && git gc -q",
        "git tag -d v1 && git gc -q",
        user=user,
    )
    assert stashed == "one"
    assert onefold.git("log", "--topo-order", "--format=%s").split() == ["Merged", "Topic", "Main", "Amended"]
    assert onefold.git("status", "--porcelain") == "" and onefold.read("a.txt") == "two\n"


@each_user
def test_settings_that_git_writes_itself_stay(onefold, user):
    succeed(
        onefold,
        "git remote add origin ../outside/library && git fetch -q origin",
        "git switch -qc topic --track origin/main",
        "git branch -m renamed",
        "git remote rename origin upstream",
        "git config user.name Other && git config pull.rebase true && git pull -q",
        user=user,
    )
    assert onefold.git("rev-parse", "--abbrev-ref", "renamed@{upstream}") == "upstream/main\n"
    assert onefold.git("config", "--local", "user.name") == "Other\n"


@each_user
def test_new_repositories_worktrees_and_submodules(onefold, user):
    succeed(
        onefold,
        "git init -q fresh && git -C fresh commit -q --allow-empty -m Fresh",
        "git clone -q ../outside/library clone && git -C clone commit -q --allow-empty -m Cloned",
        "git clone -q . $TMPDIR/clone && git -C $TMPDIR/clone commit -q --allow-empty -m Temporary",
        "git worktree add -q tree -b side && git -C tree commit -q --allow-empty -m Side",
        "git worktree move tree moved",
        "git worktree remove moved",
        f"git submodule -q add {onefold.outside}/library lib && git commit -qm Submodule",
        "git submodule -q deinit lib",
        "git submodule -q update --init && git -C lib commit -q --allow-empty -m Inside",
        "git mv lib renamed",
        user=user,
    )
    last = [subjects(onefold, "-C", folder)[0] for folder in ("fresh", "clone", "renamed")]
    assert last == ["Fresh", "Cloned", "Inside"]
    assert "Side" in onefold.git("log", "side") and not (onefold.work / ".git/worktrees/tree").exists()


def test_the_workdir_itself_becomes_a_repository(onefold):
    (folder := onefold.base / "new").mkdir()
    lines = "git init -q", "git commit -q --allow-empty -m Draft", "git commit -q --allow-empty --amend -m First"
    succeed(onefold, *lines, cwd=folder)
    assert subjects(onefold, "-C", folder) == ["First"]


def test_a_nested_repository_moves_with_its_hooks_and_settings(onefold):
    onefold.git("clone", "-q", "../outside/library", "vendor/library")
    onefold.git("-C", "vendor/library", "config", "core.pager", "less")
    onefold.write("vendor/library/.git/hooks/pre-commit", "#!/bin/sh\necho checked\n").chmod(0o755)
    *_, committed = succeed(onefold, "mv vendor third", "git -C third/library commit -q --allow-empty -m Moved")
    assert committed == "checked" and subjects(onefold, "-C", "third/library") == ["Moved", "Start"]
    assert onefold.git("-C", "third/library", "config", "core.pager") == "less\n"


@each_user
@pytest.mark.parametrize("kind", ["worktree", "submodule"])
def test_the_workdir_is_a_linked_worktree_or_a_submodule(onefold, kind, user):
    if kind == "worktree":
        onefold.git("worktree", "add", "-q", folder := onefold.base / "tree")
    else:
        onefold.git("submodule", "-q", "add", onefold.outside / "library", "lib")
        folder = onefold.work / "lib"
    succeed(
        onefold,
        "echo two > a.txt && git stash -q && git stash pop -q",
        "git switch -qc topic --track main && git commit -qam Draft",
        "git commit -q --amend -m Topic && git branch -m renamed && git gc -q",
        f"! (echo x > {onefold.work}/a.txt) 2>/dev/null",
        cwd=folder,
        user=user,
    )
    assert subjects(onefold, "-C", folder) == ["Topic", "Start"] and onefold.read("a.txt") == "one\n"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
@pytest.mark.parametrize("options", [["--skip-repo"], ["--local"]], ids=["for-the-user", "in-the-repository"])
def test_lfs(onefold, options):
    onefold.git("lfs", "install", *options)
    succeed(
        onefold,
        "git lfs track '*.bin' && echo first > data.bin && git add . && git commit -qm Data",
        "git switch -qc topic && echo second > data.bin && git commit -qam More",
        "git switch -q main",
    )
    assert onefold.git("show", "topic:data.bin").startswith("version https://git-lfs")
    assert onefold.read("data.bin") == "first\n"


@each_user
def test_the_persons_hook_runs_confined_and_can_refuse_a_commit(onefold, user):
    hook = "#!/bin/sh\ntouch ../outside/escaped 2>/dev/null\n! grep TODO a.txt\n"
    onefold.write(".git/hooks/pre-commit", hook).chmod(0o755)
    lines = (f"echo {text} > a.txt; git commit -qam {text}" for text in ("TODO", "Done"))
    refused, _ = commands(onefold, *lines, user=user)
    assert failed(refused) and subjects(onefold) == ["Done", "Start"]
    assert not (onefold.outside / "escaped").exists()


def test_discarding_a_files_changes_asks_once(onefold, server):
    onefold.write("a.txt", "changed\n")
    server.script = [bash("git checkout -- a.txt"), "Finished."]
    repl = onefold.repl()
    repl.submit("Go")
    assert "discards work" in answer(repl, "y")
    assert "Finished." in repl.wait_for_prompt() and onefold.read("a.txt") == "one\n"


@pytest.mark.parametrize("operation", ["rebase", "merge", "cherry-pick"])
def test_a_conflict_is_named_in_the_next_turn_and_can_be_finished(onefold, server, operation):
    succeed(
        onefold,
        "git switch -qc topic && echo topic > a.txt && git commit -qam Topic",
        "git switch -q main && echo main > a.txt && git commit -qam Main",
        f"! git {operation} topic",
    )
    succeed(onefold, f"echo both > a.txt && git add a.txt && git {operation} --continue")
    assert f"A {operation} is under way." in server.requests[-1].text
    assert onefold.git("status", "--porcelain", "--branch").strip() == "## main"


def test_undo_after_a_switch_names_no_branch_that_stayed(onefold, server):
    onefold.git("branch", "topic")
    server.script = [bash("git switch -q topic && git commit -q --allow-empty -m More && git branch new"), "Done."]
    repl = onefold.repl(columns=200)
    repl.ask("Go")
    shown = repl.ask("/undo")
    assert "on topic" in shown and "heads/new" in shown and shown.count("Left alone") == 2


def test_a_worktree_beside_the_project_takes_one_question_to_add_and_one_to_remove(onefold, server):
    server.script = [
        bash("git worktree add -b hotfix '../hot fix' main"),
        bash("cd '../hot fix' && git commit -q --allow-empty -m Fix"),
        bash("git worktree remove '../hot fix'"),
        "Done.",
    ]
    repl = onefold.repl()
    repl.submit("Go")
    assert "another folder" in answer(repl, "y")
    assert "running a command outside" in answer(repl, "y")
    repl.wait_for("Done.")
    assert not any(map(failed, server.requests[-1].results)) and not (onefold.base / "hot fix").exists()
    assert "Fix" in onefold.git("log", "hotfix")


def test_a_refused_worktree_leaves_no_branch(onefold):
    lines = "git worktree add ../hotfix -b hotfix", "mkdir a; cd a && git worktree add ../../hotfix -b hotfix"
    assert all("--add-dir" in result for result in commands(onefold, *lines))
    assert "hotfix" not in onefold.git("branch")
    succeed(onefold, "cat > notes.md <<EOF\ngit worktree add ../hotfix\nEOF")


def test_a_rebase_that_had_no_editor_says_so(onefold):
    lines = ["git commit --allow-empty -m Two; git rebase -i HEAD~", "GIT_SEQUENCE_EDITOR=cat git rebase -i HEAD~"]
    assert ["no editor" in result for result in succeed(onefold, *lines)] == [True, False]
