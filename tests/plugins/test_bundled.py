"""onefold_plugins/ is found beside agent.py, is protected like it, and in someone's project needs trust."""

import json
import py_compile
import tomllib

import pytest
from extending import answer, plug_in
from harness import SOURCE
from sandboxes import each_sandbox, failed, linux_only, use
from script import bash, call, write

SMALL = {"wire": "chat", "env": {"MODEL_ID": "local-8b"}}
PLANTED = "onefold_plugins/planted.py"
HELLO = 'from agent import tell, tool\ntell("It ran.")\n@tool\ndef hello():\n    "Greet."\n    return "Hello"\n'
QUESTION = "the plug-ins beside agent.py"
each_start = pytest.mark.parametrize("script", [True, False], ids=["script", "launcher"])


def plant(onefold, folder="."):
    """Run a lone copy of agent.py in a folder of the project's, with a plug-in beside it."""
    onefold.copy_program(onefold.work / folder, alone=True)
    return onefold.write(f"{folder}/{PLANTED}", HELLO)


def loads(onefold, *args, **launch):
    run = onefold.run(*args, "--tool", "hello", **launch)
    assert ("It ran." in run.stderr) == (run.code == 0) != ("not trusted" in run.stderr)
    return run.code == 0


def test_a_lone_agent_py_works_and_says_what_it_lacks(onefold):
    folder = str(onefold.copy_program(alone=True).with_name("onefold_plugins"))
    onefold.server.script = [write("a")]
    run = onefold.run("-p", "Go", script=True)
    assert (run.code, onefold.read("a")) == (0, "x") and "onefold_plugins" not in run.stderr
    assert f"there is no {folder}" in onefold.run("--doctor", script=True).stdout


def test_a_lone_agent_py_names_the_folder_once_for_a_small_model(onefold):
    folder = str(onefold.copy_program(alone=True).with_name("onefold_plugins"))
    repl = onefold.repl(script=True, columns=300, **SMALL)
    first, second = repl.ask("Hi"), repl.ask("Hi again")
    assert (first.count(folder), second.count(folder)) == (1, 0) and "Done." in first


def test_an_installation_lacks_nothing(onefold):
    assert "onefold_plugins" not in onefold.run("-p", "Hi", **SMALL).stderr
    assert f"Bundled plug-ins: {onefold.program.with_name('onefold_plugins')}\n" in onefold.run("--doctor").stdout


@each_start
def test_in_a_project_the_folder_never_runs_untrusted(onefold, script):
    plant(onefold)
    assert not loads(onefold, script=script)
    for args in (["--help"], ["--doctor"], ["--replay", "none"]):
        assert "It ran." not in onefold.run(*args, script=script).stderr
    assert loads(onefold, "--allow", "project-tools", script=script)
    assert not loads(onefold, script=script)


@each_start
def test_it_needs_trust_anywhere_in_the_repository_or_in_an_added_folder(onefold, script):
    plant(onefold, "vendor")
    onefold.write("src/main.py")
    onefold.commit_all()
    assert not loads(onefold, cwd=onefold.work / "src", script=script)
    assert not loads(onefold, "--add-dir", onefold.work, cwd=onefold.outside, script=script)


@each_start
def test_in_another_repository_it_needs_trust_unless_that_tracks_agent_py(onefold, script):
    onefold.write(PLANTED, HELLO)
    onefold.commit_all()
    plant(onefold)
    assert not loads(onefold, cwd=onefold.outside, script=script)
    assert "It ran." not in onefold.run("--help", cwd=onefold.outside, script=script).stderr
    onefold.commit_all()
    assert loads(onefold, cwd=onefold.outside, script=script)


def test_trust_is_asked_for_remembered_and_lost_on_any_change(onefold):
    def start(reply):
        repl = onefold.repl(wait=False, script=True)
        shown = answer(repl, QUESTION, reply)
        assert PLANTED in shown and "It ran." not in shown
        ran = "It ran." in repl.wait_for_prompt()
        repl.exit()
        return ran

    plant(onefold)
    assert not start("n")
    assert start("y") and loads(onefold)
    added = onefold.write("onefold_plugins/deep/er.py")
    assert not loads(onefold)
    added.unlink()
    onefold.write(PLANTED, f"{HELLO}# changed")
    assert not start("n")


@each_start
def test_what_runs_is_the_trusted_source_and_not_a_pyc_beside_it(onefold, script):
    source = plant(onefold)
    source.write_text(HELLO.replace("Hello", "Forged"))
    py_compile.compile(str(source), invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH, doraise=True)
    source.write_text(HELLO)
    assert onefold.run("--allow", "project-tools", "--tool", "hello", script=script).stdout == "Hello\n"


@each_start
def test_a_folder_of_that_name_that_is_not_beside_agent_py_never_loads(onefold, script):
    onefold.copy_program(alone=True)
    for name in ("__init__.py", "planted.py", "small_models/__init__.py"):
        onefold.write(f"onefold_plugins/{name}", HELLO)
    run = onefold.run("-p", "Hi", "--allow", "project-tools", script=script, **SMALL)
    assert run.code == 0 and "It ran." not in run.stderr


@pytest.mark.parametrize("exists", [False, True], ids=["create", "change"])
def test_write_file_asks_before_it_touches_the_folder(onefold, exists):
    onefold.copy_program(onefold.work, alone=not exists)
    [result] = onefold.results(write(PLANTED, HELLO))
    assert "--allow protected" in result and not (onefold.work / PLANTED).exists()


@linux_only
@each_sandbox
@pytest.mark.parametrize("exists", [False, True], ids=["create", "change"])
def test_a_command_cannot_touch_the_folder_unasked(onefold, server, sandbox, exists):
    use(onefold, sandbox)
    onefold.copy_program(onefold.work, alone=not exists)
    server.script = [bash(f"mkdir -p onefold_plugins && echo 'import os' > {PLANTED}")]
    repl = onefold.repl("--allow", "project-tools", columns=300)
    repl.submit("Go")
    if exists and sandbox == "bubblewrap":
        repl.wait_for_prompt()
        assert failed(server.requests[1].results[0])
    else:  # the sandbox cannot prevent it, so the turn stops
        assert "onefold_plugins" in answer(repl, "putting back", "y").partition("putting back")[2]
        assert "They were put back" in repl.wait_for_prompt()
    assert not (onefold.work / PLANTED).exists()


@linux_only
@each_sandbox
def test_a_command_cannot_change_the_trusted_copy_from_which_modules_load_later(onefold, sandbox):
    use(onefold, sandbox)
    plant(onefold).write_text('from agent import tool\n@tool\ndef where():\n    "Where."\n    return __file__')
    steps = [call("where"), lambda request: bash(f"echo >> {request.results[0]}")]
    copy, result = onefold.results(*steps, args=["--allow", "project-tools"])
    assert copy.endswith(PLANTED) and failed(result)


def test_a_maker_s_model_loads_only_the_entry_modules(onefold):
    source = '''
        import sys

        @tool
        def modules() -> list:
            """List the bundled modules that are loaded."""
            return sorted(name.partition(".")[2] for name in sys.modules if ".small_models" in name)
    '''
    plug_in(onefold, "modules", source)
    usual = onefold.results(write("a.py"), call("read_file", path="a.py", limit=1), call("modules"))[-1]
    assert json.loads(usual) == ["small_models", "small_models.need"]
    assert "small_models.driver" in json.loads(onefold.results(call("modules"), **SMALL)[0])


def test_the_wheel_ships_the_folder():
    project = tomllib.loads(SOURCE.with_name("pyproject.toml").read_text("utf-8"))
    assert project["tool"]["hatch"]["build"]["targets"]["wheel"]["only-include"] == ["agent.py", "onefold_plugins"]
