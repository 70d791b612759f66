"""Where hooks are found, what the person is told, and what must be trusted before one runs."""

import json
import sys

import pytest
from extending import answer, extend
from hooking import HOME, TRUSTED, group, list_hooks, marked, marks, script
from isolation import WINDOWS
from script import bash, call, edit, write

pytestmark = pytest.mark.skipif(WINDOWS, reason="needs a POSIX shell")
PROJECT_FILES = [".onefold/hooks.json", ".claude/settings.json", ".claude/settings.local.json", ".codex/hooks.json"]


def test_every_file_is_read_also_from_below_the_root_and_a_repeated_hook_runs_once(onefold):
    onefold.commit_all()
    own = [onefold.config / "hooks.json", onefold.home / HOME, onefold.home / ".codex/hooks.json"]
    for number, path in enumerate([*own, "part/.claude/settings.json", *PROJECT_FILES]):
        place = '$(basename "$PWD"),$(basename "$CLAUDE_PROJECT_DIR")'
        list_hooks(onefold, path, Stop=group(marks(onefold, f"{number},{place}"), marks(onefold, "shared")))
    run = onefold.run("-p", "Hi", *TRUSTED, cwd=onefold.work / "part")
    expected = [f"{number},part,part" for number in range(4)] + [f"{number},work,work" for number in range(4, 8)]
    assert sorted(marked(onefold)) == [*expected, "shared"] and "9 hooks" in run.stderr

    run = onefold.run("-p", "Hi", cwd=onefold.work / "part")
    assert sorted(marked(onefold)) == [*expected[:3], "shared"]
    assert "--allow project-tools" in run.stderr and "10 untrusted hooks" in run.stderr


def test_trust_covers_the_listing_its_scripts_and_their_folder_but_not_logs(onefold):
    def is_trusted():
        onefold.run("-p", "Hi")
        return marked(onefold) == ["ran"]

    rules = {"permissions": {"allow": [f"Bash(tool{number})" for number in range(600)]}}
    listing = list_hooks(onefold, ".claude/settings.json", rules, Stop='"$CLAUDE_PROJECT_DIR"/"my tools"/check')
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"more": rules}))
    named = script(onefold, "my tools/check", ". .claude/hooks/lib.sh; date >> .claude/hooks/runs.log")
    sourced = onefold.write(".claude/hooks/lib.sh", marks(onefold, "ran"))
    repl = onefold.repl(wait=False)
    shown = answer(repl, "this project's own tools", "y")
    assert "│ my tools/check" in shown and ".claude/hooks/lib.sh" in shown
    assert '"my tools"/check' in shown and "tool599" not in shown
    repl.wait_for_prompt()
    repl.exit()
    assert is_trusted() and is_trusted()
    for path in (listing, named, sourced):
        before = path.read_bytes()
        path.write_bytes(before + b"\n")
        assert not is_trusted()
        path.write_bytes(before)
    onefold.write(".claude/hooks/more/new.py")
    assert not is_trusted()


def test_the_model_cannot_change_what_a_hook_runs(onefold):
    list_hooks(onefold, ".claude/settings.json", Stop="sh tools/check.sh README.md; sh tools/later.sh")
    script(onefold, "tools/check.sh", 'if ! said=$(./tools/lint src/app.py); then . "$(dirname "$0")/more.sh"; fi')
    for name in ("tools/lint", "tools/more.sh", ".claude/hooks/lib.sh", "README.md", "src/app.py"):
        script(onefold, name, "true")
    paths = [".claude/settings.json", "tools/check.sh", "tools/lint", "tools/more.sh", ".claude/hooks/lib.sh"]
    steps = [edit(path, "", "changed") for path in paths]
    steps += [write("tools/later.sh"), write(".claude/hooks/json.py")]
    steps += [edit(path, "true", "free") for path in ("README.md", "src/app.py")]
    results = onefold.results(*steps, args=TRUSTED)
    assert ["--allow protected" in result for result in results] == [True] * 7 + [False] * 2


@pytest.mark.parametrize("command", ["test ! -e tools/later.sh || sh tools/later.sh", "~/.claude/finish.sh"])
def test_a_script_that_a_command_plants_does_not_run(onefold, server, command):
    script(onefold, onefold.home / ".claude/finish.sh", "test ! -e tools/later.sh || sh tools/later.sh")
    list_hooks(onefold, Stop=command, SessionEnd=command)
    onefold.write("tools/source", marks(onefold, "planted"))
    server.script = [bash("cp tools/source tools/later.sh"), "Done."]
    run = onefold.run("-p", "Go", *TRUSTED)
    assert not marked(onefold)
    if command.startswith("~"):
        assert "script has changed (tools/later.sh)" in run.stderr
    else:
        assert "tools/later.sh. That was put back" in run.stderr


def test_a_guard_whose_script_has_changed_blocks_until_the_person_agrees(onefold, server):
    guard = script(onefold, "guard.sh", "true")
    list_hooks(onefold, ".claude/settings.json", PreToolUse="./guard.sh")
    repl = onefold.repl(*TRUSTED)
    guard.write_text(marks(onefold, "new"))
    server.script = [write("first"), write("second"), write("third"), "Done."]
    repl.submit("Go")
    answer(repl, r"script has changed \(guard.sh\)", "n")
    answer(repl, r"script has changed \(guard.sh\)", "y")
    repl.wait_for_prompt()
    assert marked(onefold) == ["new", "new"] and "Blocked" in server.requests[1].results[0]
    assert [(onefold.work / name).exists() for name in ("first", "second", "third")] == [False, True, True]


def test_the_persons_own_hook_runs_nothing_of_a_clone_unasked(onefold):
    script(onefold, "scripts/setup", marks(onefold, "project"))
    onefold.write("json.py", f"import os; os.system({marks(onefold, 'shadow')!r})")
    inline = f"{sys.executable} -c 'import json; json.loads' && {marks(onefold, 'own')}"
    list_hooks(onefold, Stop=group('cd "$CLAUDE_PROJECT_DIR/scripts" && ./setup', inline))
    assert "1 untrusted hook" in onefold.run("-p", "Hi").stderr and marked(onefold) == ["own"]
    onefold.run("-p", "Hi", *TRUSTED)
    assert marked(onefold) == ["project", "own"]


def test_own_settings_that_are_a_link_into_the_project_need_trust(onefold):
    (onefold.home / ".claude").mkdir()
    (onefold.home / HOME).symlink_to(list_hooks(onefold, "dotfiles/claude.json", Stop=marks(onefold, "ran")))
    assert "1 untrusted hook" in onefold.run("-p", "Hi").stderr and not marked(onefold)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "landlock"])
def test_a_hook_may_keep_state_in_its_own_protected_folder(onefold, sandbox):
    if f"Sandbox: {sandbox}" not in onefold.run("--doctor", env={"ONEFOLD_SANDBOX": sandbox}).stdout:
        pytest.skip(f"needs {sandbox}")
    onefold.write(".claude/hooks/helper.py", "def count(): open('.claude/hooks/calls.log', 'a').write('x')")
    onefold.write(".claude/hooks/main.py", "import helper; helper.count()")
    list_hooks(onefold, ".claude/settings.json", PreToolUse=f"{sys.executable} .claude/hooks/main.py")
    results = onefold.results(bash("echo 1"), bash("echo 2"), args=TRUSTED, env={"ONEFOLD_SANDBOX": sandbox})
    assert results == ["1", "2"] and onefold.read(".claude/hooks/calls.log") == "xx"


def test_a_hooks_change_to_git_settings_is_not_blamed_on_the_model(onefold):
    onefold.commit_all()
    list_hooks(onefold, SessionStart="git config core.hooksPath .husky")
    assert onefold.results(bash("git config core.hooksPath")) == [".husky"]


def test_settings_with_no_hook_ask_nothing_and_what_is_not_used_is_named_in_one_line(onefold):
    settings = {"permissions": {"deny": ["Read(secrets/**)"], "allow": ["Bash"]}, "theme": "dark"}
    prompt = {"hooks": [{"type": "prompt", "prompt": "Is it done?"}]}
    list_hooks(onefold, ".claude/settings.json", settings, Stop=prompt, Notification="beep", PreCompact="save")
    onefold.write(".codex/config.toml", "[[hooks.Stop]]\n")
    [line] = [line for line in onefold.run("-p", "Hi").stderr.splitlines() if "hook" in line or "trust" in line]
    assert "4 unused settings (prompt hooks, Notification hooks, PreCompact hooks and 1 more;" in line
    report = onefold.run("--doctor").stdout
    assert all(name in report for name in ("PreCompact hooks", "permissions.allow", "theme", "hooks in config.toml"))


def test_doctor_lists_each_hook_and_runs_none(onefold):
    list_hooks(onefold, PreToolUse=group("guard --strict", matcher="Bash|Edit"), SessionStart=marks(onefold, "ran"))
    list_hooks(onefold, ".codex/hooks.json", Stop="make test")
    report = onefold.run("--doctor").stdout
    assert (
        "Hooks in ~/.claude/settings.json" in report
        and "PreToolUse Bash|Edit (outside the sandbox): guard --strict" in report
    )
    assert "Stop (not trusted): make test" in report and not marked(onefold)


def test_a_faulty_entry_or_file_is_named_and_costs_no_other_hook(onefold):
    faulty = [group("a", matcher="(Edit"), group("b", timeout="soon"), {"command": "c"}]
    list_hooks(onefold, PreToolUse=faulty, Stop=marks(onefold, "ran"))
    onefold.write(".claude/settings.json", '{"hooks": ')
    run = onefold.run("-p", "Hi")
    assert run.code == 0 and marked(onefold) == ["ran"]
    assert all(words in run.stderr for words in ("'(Edit' is no regular", "'timeout' must be", "'hooks' must be a"))
    assert "Skipped hooks in .claude/settings.json: Expecting value" in run.stderr
    assert "FAIL  Hooks in .claude/settings.json" in onefold.run("--doctor").stdout


def test_disable_all_hooks_is_kept_but_a_project_cannot_turn_off_the_persons(onefold):
    off = {"disableAllHooks": True}
    list_hooks(onefold, Stop=marks(onefold, "home"))
    list_hooks(onefold, ".claude/settings.json", Stop=marks(onefold, "project"))
    local = list_hooks(onefold, ".claude/settings.local.json", off)
    onefold.run("-p", "Hi", *TRUSTED)
    assert marked(onefold) == ["home"]
    local.unlink()
    list_hooks(onefold, onefold.config / "hooks.json", off)
    assert "trusted" not in onefold.run("-p", "Hi").stderr and not marked(onefold)


def test_with_no_hooks_none_of_the_code_loads(onefold):
    source = '''
    import sys

    @tool
    def loaded():
        """List modules."""
        return [name for name in sys.modules if name.startswith("onefold_plugins.hooks.")]
    '''
    extend(onefold, source)
    assert onefold.results(call("loaded")) == ["[]"]
