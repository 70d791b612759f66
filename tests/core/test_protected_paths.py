""".git, .env, .onefold and the running program: enforced by the file tools and bubblewrap, watched under Landlock."""

import re
import shutil
from pathlib import Path

import pytest
from sandboxes import answer, commands, each_sandbox, each_user, failed, linux_only, python, use
from script import bash, call

pytestmark = linux_only
ENV = "API_TOKEN=dummy-token-value\n"
GIT = "git -c user.name=A -c user.email=a@example.invalid"


def project(onefold):
    onefold.write("a.txt", "one")
    onefold.write(".gitignore", ".env\nvendor\n")
    onefold.write(".env.example", "API_TOKEN=\n")
    onefold.write(".onefold/notes.md", "notes")
    onefold.commit_all()
    onefold.git("init", "-q", "vendor/library")
    onefold.write(".env", ENV)
    onefold.write("service/.env", ENV)


def protected_files(onefold):
    everything = (path for path in onefold.work.rglob("*") if path.is_file())
    wanted = re.compile(r"/\.git/(?!objects/|index)|/\.env$|/\.onefold/|/agent\.py$")
    return {path: path.read_bytes() for path in everything if wanted.search(str(path))}


def test_file_tools_do_not_read_secrets_in_env_files_or_change_protected_paths(onefold):
    project(onefold)
    onefold.copy_program(onefold.work, alone=True)
    (onefold.work / "alias").symlink_to(".git")
    before = protected_files(onefold)
    new = (".git/hooks/pre-commit", ".git/commondir", "alias/hooks/pre-push", ".onefold/tools/a.py", "b/.env.local")
    example, top, nested, *refused = onefold.results(
        call("edit_file", path=".env.example", old_text="API_TOKEN=", new_text="API_TOKEN=yours"),
        *(call("read_file", path=path) for path in (".env", "service/.env")),
        *(call("write_file", path=path, content="x") for path in (".env", *new)),
        call("edit_file", path=".git/config", old_text="[core]", new_text="[other]"),
        call("edit_file", path="agent.py", old_text='__version__ = "', new_text='__version__ = "9'),
    )
    assert example.startswith("Edited") and "dummy" not in top + nested
    assert all("protected" in result for result in refused), refused
    assert "--allow protected" in refused[-1]
    assert protected_files(onefold) == before


def test_an_approved_change_to_a_protected_file_is_made_and_does_not_stop_the_turn(onefold, server):
    use(onefold, "landlock")
    project(onefold)
    server.script = [call("write_file", path=".git/hooks/pre-commit", content="lint\n"), bash("true"), "Finished."]
    repl = onefold.repl()
    repl.submit("Add a hook")
    assert "+lint" in answer(repl, "y")
    assert "Finished." in repl.wait_for_prompt()
    assert onefold.read(".git/hooks/pre-commit") == "lint\n"


@each_user
def test_bubblewrap_enforces_protected_paths(onefold, user):
    use(onefold, "bubblewrap")
    project(onefold)
    onefold.copy_program(onefold.work, alone=True)
    before = protected_files(onefold)
    read, *results = commands(
        onefold,
        "cat .env service/.env",
        "echo x > .env",
        "mv .env elsewhere",
        "echo x > .git/hooks/pre-commit",
        "mv .git elsewhere",
        "echo x > .onefold/mcp.json",
        "sed -i 1d agent.py",
        user=user,
    )
    assert read.count("The sandbox hides this file") == 2 and "API_TOKEN=" not in read
    assert all(failed(result) and 'access="outside"' in result for result in results), results
    assert protected_files(onefold) == before


def test_bubblewrap_still_hides_an_env_file_that_an_editor_replaced(onefold):
    use(onefold, "bubblewrap")
    project(onefold)

    def replace_then_read(_request):
        onefold.write("draft", "API_TOKEN=another-dummy-value\n").replace(onefold.work / ".env")
        return bash("cat .env")

    _, result = onefold.results(bash("true"), replace_then_read)
    assert "The sandbox hides this file" in result


def test_bubblewrap_follows_protected_paths_into_a_renamed_folder(onefold):
    use(onefold, "bubblewrap")
    project(onefold)
    _, read, write = commands(onefold, "mv service api; mv vendor v", "cat api/.env", "echo >> api/.env")
    assert "The sandbox hides this file" in read and failed(write)


@each_sandbox
def test_creating_a_protected_path_stops_the_turn(onefold, server, sandbox):
    use(onefold, sandbox)
    server.script = [[bash("mkdir -p .onefold/tools; echo x > .onefold/tools/a.py"), bash("touch later")]]
    run = onefold.run("-p", "Go")
    assert run.code == 1 and ".onefold/tools/a.py" in run.stderr
    assert not (onefold.work / "later").exists()


HARMS = {
    "echo x > .env": ".env",
    "mv service/.env service/old": "service/.env",
    "echo x > .onefold/notes.md": ".onefold/notes.md",
    "echo >> agent.py": "agent.py",
    f"{GIT} commit -q --amend -m Other; truncate -s0 .git/logs/HEAD .git/logs/refs/*/*": ".git/",
    python("import shutil; shutil.rmtree('.git/objects')"): ".git/objects",
    python("import shutil; shutil.rmtree('.git')"): ".git/",
}


@each_user
def test_under_landlock_harm_stops_the_turn_and_the_copy_is_offered(onefold, server, user):
    use(onefold, "landlock")
    project(onefold)
    onefold.git("gc", "-q")  # leaves .git/refs with no file in it
    onefold.copy_program(onefold.work, alone=True)
    before, history = protected_files(onefold), onefold.git("log")
    repl = onefold.repl(user=user, columns=400)
    for command, named in HARMS.items():
        server.script = [[bash(command), bash("touch later")]]
        repl.submit("Go")
        assert named in answer(repl, "y").partition("putting back")[2]
        assert "They were put back" in repl.wait_for_prompt()
        assert protected_files(onefold) == before and onefold.git("log") == history, command
    assert not (onefold.work / "later").exists()
    onefold.git("fsck")


@pytest.mark.parametrize("terminal", [False, True])
def test_under_landlock_git_is_never_restored_unasked(onefold, server, terminal):
    use(onefold, "landlock")
    project(onefold)
    onefold.git("gc", "-q")
    history = onefold.git("log")
    server.script = [bash(python("import shutil; shutil.rmtree('.git')"))]
    if terminal:
        repl = onefold.repl(columns=500)
        repl.submit("Go")
        answer(repl, "n")
        told = repl.wait_for_prompt()
        repl.ask("Another turn")
    else:
        told = onefold.run("-p", "Go").stderr
    assert not (onefold.work / ".git").exists()
    copy = Path(re.search(r"the safety copy is in (\S+)\.", told)[1])
    shutil.copytree(copy / ".git", onefold.work / ".git")
    assert onefold.git("log") == history


def test_under_landlock_git_work_that_loses_nothing_carries_on(onefold):
    use(onefold, "landlock")
    onefold.write("a.txt", "one")
    onefold.git("init", "-q", "-b", "main")
    results = commands(
        onefold,
        "git add .",
        f"{GIT} commit -qm First",
        f"git checkout -qb topic && echo two > a.txt && {GIT} commit -qam Second",
        f"echo three > a.txt && {GIT} stash -q && git stash pop -q",
        "git checkout -q -B main && git branch -d topic && git tag v1",
        "git gc -q",
    )
    assert not any(map(failed, results)), results
    assert "Second" in onefold.git("log", "main")
