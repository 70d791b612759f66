"""Kept tasks in projects as they really are: below a repository's root, with links, and with tests of their own."""

import os
import sys
from pathlib import Path

from harness import finish
from sandboxes import linux_only, use
from script import bash, edit, write

pytestmark = linux_only
CHECK = "grep -qx right a.txt"
FIX = edit("a.txt", "wrong", "right")


def keep(onefold, server, *steps, check=CHECK, request="Put it right", stdin=None, args=(), **launch):
    server.script = [*(steps or [FIX]), "Done."]
    assert onefold.run("-p", request, "--check", check, *args, stdin=stdin, **launch).code == 0
    run = onefold.run("-p", "/keep fix", "--continue", "--check", check, *args, **launch)
    assert run.code == 0
    server.requests.clear()
    return run.stdout + run.stderr


def evaluate(onefold, server, *steps, args=(), **launch):
    server.script = [*steps, "Done."]
    return onefold.run("--json", "--eval", "good", *args, **launch).events[0]


def test_eval_below_the_root_hides_the_repositorys_env_files(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write(".gitignore", ".env\n")
    onefold.write(".env", "DB_PASSWORD=hunter2hunter2\n")
    onefold.write("other/.env", "OTHER_PASSWORD=hunter3hunter3\n")
    app = onefold.write("app/a.txt", "wrong\n").parent
    onefold.commit_all()
    look = bash(f"cat {onefold.work}/other/.env; rev {onefold.work}/.env")
    [usual] = onefold.results(look, cwd=app)
    assert "retnuh" not in usual
    keep(onefold, server, cwd=app)
    evaluate(onefold, server, look, cwd=app)
    [shown] = server.requests[1].results
    assert "hunter3" not in shown and "retnuh" not in shown


def test_eval_does_not_attach_a_file_that_piped_text_names(onefold, server):
    onefold.write("a.txt", "wrong\n")
    private = onefold.write(onefold.outside / "diary.txt", "my private words")
    server.script = [FIX, "Done."]
    onefold.run("-p", "Fix this report", stdin=f"It fails, see @{private} please")
    assert "my private words" not in server.requests[0].text
    onefold.run("-p", "/keep fix", "--continue", "--check", CHECK)
    evaluate(onefold, server, FIX)
    assert "my private words" not in server.requests[-1].text


def test_eval_in_a_workspace_package_finds_hoisted_node_modules(onefold, server):
    onefold.write(".gitignore", "node_modules\n")
    onefold.write("package.json", '{"workspaces":["app"]}')
    onefold.write("node_modules/lib/index.js", "module.exports = 2")
    app = onefold.write("app/index.js", "module.exports = 1").parent
    onefold.commit_all()
    fix = edit("index.js", "1", "2")
    keep(onefold, server, fix, check="grep -q 2 index.js && test -f ../node_modules/lib/index.js", cwd=app)
    assert evaluate(onefold, server, fix, cwd=app)["passed"]


def test_node_modules_are_not_stored_below_the_root(onefold, server):
    onefold.write(".gitignore", "node_modules\n")
    onefold.write("app/node_modules/lib/index.js", "module.exports = 2")
    app = onefold.write("app/a.txt", "wrong\n").parent
    onefold.commit_all()
    keep(onefold, server, cwd=app)
    [files] = onefold.data.glob("tasks/*/fix/files")
    assert "node_modules" not in onefold.git("-C", str(files), "ls-files")


def test_a_check_that_keep_approves_runs_in_eval(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write("a.txt", "wrong\n")
    onefold.commit_all()
    assert "passes after it" in keep(
        onefold, server, check=f"git clean -fdq -- out && {CHECK}", args=["--allow", "destructive"]
    )
    assert evaluate(onefold, server, FIX)["passed"]


def test_a_new_top_level_module_is_seen_at_the_projects_path(onefold, server):
    use(onefold, "bubblewrap")
    packages = ".venv/lib/python{}.{}/site-packages".format(*sys.version_info)
    python = Path(sys.executable).resolve()
    onefold.write(".venv/pyvenv.cfg", f"home = {python.parent}\n")
    onefold.write(f"{packages}/ours.pth", f"{onefold.work}\n")
    (onefold.work / ".venv/bin").mkdir()
    (onefold.work / ".venv/bin/python").symlink_to(python)
    onefold.write("tests/check.py", "import slug\n")
    assert "passes after it" in keep(
        onefold, server, write("slug.py", "A = 1\n"), check=".venv/bin/python -B tests/check.py"
    )
    assert evaluate(onefold, server, bash("ls"), write("slug.py", "A = 1\n"))["passed"]


def test_many_runs_leak_nothing(onefold, server):
    onefold.write("a.txt", "wrong\n")
    keep(onefold, server)
    seen = []

    def reply(request):
        if request.of_kind("call"):
            pid = process.pid
            seen.append((len(os.listdir(f"/proc/{pid}/fd")), len(os.listdir(f"/proc/{pid}/task"))))
            return "Done."
        return bash("echo right > a.txt")

    server.script = reply
    process = onefold.start("--eval", *[f"m{n}" for n in range(15)])
    finish(process)
    assert seen[-1][0] - seen[1][0] < 5 and seen[-1][1] - seen[1][1] < 5


def test_a_check_whose_test_the_turn_wrote_cannot_be_passed_by_an_empty_test(onefold, server):
    onefold.write("a.txt", "wrong\n")
    said = keep(onefold, server, FIX, write("tests/new.sh", CHECK), check="sh tests/new.sh")
    assert "tests/new.sh will judge each run" in said
    assert not evaluate(onefold, server, write("tests/new.sh", "true"))["passed"]
    assert evaluate(onefold, server, FIX, write("tests/new.sh", "true"))["passed"]


def test_eval_does_not_write_to_the_project_through_an_absolute_link(onefold, server):
    use(onefold, "none")
    onefold.write("a.txt", "wrong\n")
    onefold.write("src/x.txt", "real")
    (onefold.work / "current").symlink_to(onefold.work / "src")
    keep(onefold, server, args=["--no-sandbox"])
    evaluate(onefold, server, bash("echo changed > current/x.txt"), args=["--no-sandbox"])
    assert onefold.read("src/x.txt") == "real"


def test_eval_below_the_root_has_the_repositorys_instructions(onefold, server):
    use(onefold, "bubblewrap")
    app = onefold.write("app/a.txt", "wrong\n").parent
    onefold.write("AGENTS.md", "Always use tabs.")
    onefold.commit_all()
    keep(onefold, server, cwd=app)
    evaluate(onefold, server, FIX, cwd=app)
    assert "Always use tabs." in server.requests[0].text


def test_an_unpriced_model_is_named_before_anything_is_spent(onefold, server):
    onefold.write("a.txt", "wrong\n")
    keep(onefold, server)
    run = onefold.run("--eval", "good", "other", "--max-cost", "1", env={"MODEL_PRICES": "good=1/1"})
    assert run.code == 2 and not server.requests


def test_what_the_person_attached_from_outside_is_kept_with_the_task(onefold, server):
    onefold.write("a.txt", "wrong\n")
    notes = onefold.write(onefold.outside / "notes.txt", "the ticket's words")
    keep(onefold, server, request=f"Do as @{notes} says")
    notes.unlink()
    evaluate(onefold, server, FIX)
    assert server.requests[0].text.count("the ticket's words") == 1


def test_an_earlier_runs_copy_is_gone_before_the_next_starts_and_at_exit(onefold, server):
    onefold.write("a.txt", "wrong\n")
    keep(onefold, server)
    copies = []
    left = []

    def reply(request):
        if request.of_kind("call"):
            return "Done."
        left.extend(filter(Path.exists, copies))
        workdir = request.system.partition("Workdir: ")[2].partition(" (")[0]
        copies.append(Path(workdir).parents[1])
        return bash("echo right > a.txt; mkdir -p slow/to/delete/{1..5000}")

    server.script = reply
    assert onefold.run("--eval", "first", "second", "third").code == 0
    assert len(copies) == 3 and not left and not any(map(Path.exists, copies))


def test_a_run_gets_true_copies_also_of_a_task_whose_files_were_moved(onefold, server):
    onefold.write("a.txt", "wrong\n")
    script = onefold.write(".hidden/run me.sh")
    script.chmod(0o750)
    os.utime(script, (1000, 1000))
    (onefold.work / "link").symlink_to("a.txt")
    keep(onefold, server)
    [files] = onefold.data.glob("tasks/*/fix/files")
    moved = files.rename(onefold.outside / "files")
    files.symlink_to(moved)
    assert evaluate(onefold, server, bash("stat -c '%a %Y %h' .hidden/*; readlink link"), FIX)["passed"]
    assert server.requests[1].results[0].split() == ["750", "1000", "1", "a.txt"]
    assert (moved / "a.txt").read_text() == "wrong\n"


def test_a_copy_that_is_not_whole_is_not_run(onefold, server):
    onefold.write("a.txt", "wrong\n")
    keep(onefold, server, user=True)
    [kept] = onefold.data.glob("tasks/*/fix/files/a.txt")
    kept.chmod(0)
    run = onefold.run("--eval", "good", user=True)
    assert run.code == 2 and "a.txt" in run.stderr and "Permission denied" in run.stderr
    assert not server.requests


def test_the_first_commit_is_one_whole_pack_also_where_git_converts_text(onefold, server):
    onefold.write(".gitattributes", "*.bat text eol=crlf\n")
    onefold.write("a.txt", "wrong\n")
    onefold.write("same.txt", "wrong\n")
    onefold.write("empty.txt")
    onefold.write("run.bat", "echo\r\n")
    onefold.commit_all()
    tree = onefold.git("rev-parse", "HEAD:").strip()
    keep(onefold, server)
    look = bash(
        "git rev-parse HEAD:; git status -s; git fsck --no-progress; git count-objects -v | grep -e ^count -e ^packs"
    )
    evaluate(onefold, server, look, bash("echo right > a.txt; git diff"))
    state, difference = server.requests[2].results
    assert state.splitlines() == [tree, "count: 0", "packs: 1"] and "+right" in difference
