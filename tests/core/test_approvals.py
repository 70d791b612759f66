"""Whatever would leave the sandbox asks first at a terminal, and is refused without one."""

import ensurepip
import zipfile
from pathlib import Path

import pytest
from loopback import Http
from sandboxes import QUESTION, answer, each_sandbox, failed, linux_only, use
from script import bash
from terminal import CTRL_C

pytestmark = linux_only


def repository(onefold):
    onefold.write("a.txt", "one")
    onefold.commit_all()
    onefold.write(onefold.home / ".gitconfig", "[user]\nname = A\nemail = a@example.invalid\n")


def commit(message, rest=""):
    return bash(f'git commit --allow-empty -m "{message}"{rest}', access="outside")


@each_sandbox
def test_without_a_terminal_a_refusal_names_the_flag(onefold, sandbox):
    use(onefold, sandbox)
    network, outside, destructive = onefold.results(
        bash("touch a", access="network"), bash("touch b", access="outside"), bash("touch c; git stash clear")
    )
    assert "--allow-network" in network and "--no-sandbox" in outside and "--allow destructive" in destructive
    assert not list(onefold.work.iterdir())


@each_sandbox
def test_pip_install_works_after_one_question(onefold, server, site, sandbox):
    if not (pip := next(Path(ensurepip.__file__).parent.glob("_bundled/pip-*.whl"), None)):
        pytest.skip("needs the pip that comes with Python")
    use(onefold, sandbox)
    with zipfile.ZipFile(wheel := onefold.outside / "tiny-1-py3-none-any.whl", "w") as archive:
        archive.writestr("tiny.py", "")
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    page = Http(200, f'<a href="/{wheel.name}">{wheel.name}</a>')
    index = site({"/tiny/": page, f"/{wheel.name}": Http(200, wheel.read_bytes())})
    install = f"python -m pip install --disable-pip-version-check --retries 0 -t lib -i {index.url} tiny"
    attempts = [bash(install)] if sandbox == "bubblewrap" else [bash(install), bash(install, access="network")]
    server.script = [*attempts, bash(f"{install} --upgrade"), bash("touch ~/x")]
    repl = onefold.repl(columns=200, env={"PYTHONPATH": pip})
    assert f"sandbox: {sandbox}" in repl.text
    repl.submit("Install it")
    repl.wait_for(QUESTION, 90)
    shown = answer(repl, "y")
    wanted = "to reach localhost:" if sandbox == "bubblewrap" else "the whole network"
    assert wanted in shown and f"?\n  │ {install}\n" in shown
    repl.wait_for_prompt()
    *stopped, installed, again, still_confined = server.requests[-1].results
    assert all('access="network"' in result for result in stopped)
    assert not failed(installed) and not failed(again) and failed(still_confined)
    assert (onefold.work / "lib/tiny.py").exists()


@each_sandbox
def test_yes_counts_once_and_always_lasts_but_never_covers_a_chain(onefold, server, sandbox):
    use(onefold, sandbox)
    repository(onefold)
    server.script = [commit("Once"), commit("Always"), commit("Unasked"), commit("Chained", " && touch ../outside/x")]
    repl = onefold.repl()
    repl.submit("Commit")
    assert '│ git commit --allow-empty -m "Once"' in answer(repl, "y")
    assert "[a] always: git commit" in answer(repl, "a")
    shown = answer(repl, "leave that folder alone")
    assert "&& touch ../outside/x" in shown and "[a]" not in shown
    repl.wait_for_prompt()
    assert server.requests[-1].results[-1] == "The user refused: leave that folder alone"
    assert repl.exit() == 0

    _, other, network = onefold.results(
        commit("Later"), bash("git tag v1", access="outside"), bash("git commit -m x", access="network")
    )
    assert other.startswith("Refused") and network.startswith("Refused")
    assert onefold.git("log", "--format=%s").split() == ["Later", "Unasked", "Always", "Once", "Start"]
    assert not onefold.git("status", "--porcelain", "--ignored") and not list(onefold.outside.iterdir())
    assert onefold.results(commit("Elsewhere"), cwd=onefold.outside)[0].startswith("Refused")


def test_an_empty_answer_an_unoffered_always_and_ctrl_c_all_refuse(onefold, server):
    use(onefold, "landlock")
    server.script = [bash(f"true; touch {name}", access="outside") for name in "abc"]
    repl = onefold.repl()
    repl.submit("Go")
    answer(repl, "")
    answer(repl, "a")
    repl.wait_for(QUESTION)
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    assert not list(onefold.work.iterdir())


@each_sandbox
def test_a_hard_reset_asks_first_and_can_be_undone(onefold, server, sandbox):
    use(onefold, sandbox)
    repository(onefold)
    onefold.write("a.txt", "uncommitted")
    server.script = [bash("git reset --hard", access="outside")]
    repl = onefold.repl()
    repl.submit("Reset")
    repl.wait_for(QUESTION)
    assert onefold.read("a.txt") == "uncommitted"
    shown = answer(repl, "y")
    assert "discards work" in shown and "[a]" not in shown
    repl.wait_for_prompt()
    assert onefold.read("a.txt") == "one"
    assert "Restored a.txt" in repl.ask("/undo")
    assert onefold.read("a.txt") == "uncommitted"


def test_with_no_sandbox_available_each_command_asks(onefold, server):
    use(onefold, "none")
    assert "--no-sandbox" in onefold.results(bash("touch a"))[0]
    server.script = [bash("touch b"), bash("touch c")]
    repl = onefold.repl(columns=200)
    assert "no sandbox: each command asks first" in repl.text
    repl.submit("Go")
    answer(repl, "n")
    answer(repl, "y")
    repl.wait_for_prompt()
    assert [path.name for path in onefold.work.iterdir()] == ["c"]


def test_an_unknown_sandbox_is_a_settings_error(onefold, server):
    run = onefold.run("-p", "Go", env={"ONEFOLD_SANDBOX": "jail"})
    assert run.code == 2 and "ONEFOLD_SANDBOX must be" in run.stderr and not server.requests


def test_the_home_folder_and_the_root_need_approval(onefold, server):
    for flags in (["-C", onefold.home], ["-C", "/"], ["--add-dir", onefold.home]):
        run = onefold.run("-p", "Go", *flags)
        assert run.code == 2 and "--allow wide-folder" in run.stderr
    assert not server.requests
    refused, allowed = (onefold.repl(cwd=onefold.home, wait=False) for _ in range(2))
    assert str(onefold.home) in answer(refused, "n")
    assert refused.wait() == 2
    answer(allowed, "y")
    allowed.wait_for_prompt()
