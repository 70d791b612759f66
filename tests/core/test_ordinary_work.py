"""Everyday commands run in the sandbox unasked, and what it stops comes with advice."""

import os
import shutil

import pytest
from sandboxes import (
    HOW_TO_GET_NETWORK,
    commands,
    each_sandbox,
    each_user,
    failed,
    linux_only,
    python,
    start_repository,
    use,
)
from script import bash, call

pytestmark = linux_only


@each_sandbox
@each_user
def test_everyday_commands_just_run(onefold, sandbox, user):
    use(onefold, sandbox)
    onefold.write("test_it.py", "def test_it(tmp_path):\n    (tmp_path / 'a').write_text('sudo')\n")
    onefold.write("format.sh", "#!/bin/sh\necho formatted\n").chmod(0o755)
    onefold.commit_all()
    onefold.write(".env", "API_TOKEN=dummy-token-value\n")
    expected = {
        "echo '# more' >> test_it.py; git status --short": "M test_it.py",
        "git diff": "+# more",
        "git log": "Start",
        "python -m venv --without-pip .venv && .venv/bin/python -c 'print(6 * 7)'": "42",
        "python -m pytest -q": "1 passed",
        "echo gone > /dev/null; echo shown > /dev/stderr; head -c 3 /dev/urandom | wc -c": "shown\n3",
        "grep -rn sudo --exclude-dir=.venv .": "test_it.py:2:",
        'cp -r . "$TMPDIR/copy" && echo copied': "copied",
        "./format.sh": "formatted",
        "cat <(echo substituted) - <<EOF\nhere\nEOF": "substituted\nhere",
        python("import asyncio, multiprocessing as m; m.Lock(); print(asyncio.run(asyncio.sleep(0, 'ran')))"): "ran",
        "rm -rf .venv __pycache__ .pytest_cache && echo cleaned": "cleaned",
    }
    for result, wanted in zip(commands(onefold, *expected, user=user), expected.values(), strict=True):
        if wanted == "copied":  # the copy's .env is a stand-in, and the result says so
            result = result.partition("\n[The sandbox hides secrets")[0]
        assert wanted in result and not failed(result) and "sandbox" not in result


@each_sandbox
def test_a_compiler_builds_and_its_program_runs(onefold, sandbox):
    use(onefold, sandbox)
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    onefold.write("a.c", '#include <stdio.h>\nint main(void) { puts("built"); }\n')
    assert commands(onefold, "gcc a.c -o a && ./a") == ["built"]


def test_git_settings_from_the_environment_are_not_taken_for_secrets(onefold):
    use(onefold, "landlock")
    env = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "user.name", "GIT_CONFIG_VALUE_0": "Someone"}
    assert commands(onefold, "git config --list | grep Someone", env=env) == ["user.name=Someone"]


@each_sandbox
def test_a_block_is_explained_even_when_a_later_command_hides_the_status(onefold, site, sandbox):
    use(onefold, sandbox)
    connect = python(f"import socket; socket.create_connection(('127.0.0.1', {site().url.rpartition(':')[2]}))")
    onefold.write("old.log", "Permission denied")
    piped, listed, write, quoted = commands(
        onefold, f"{connect} 2>&1 | tail -1", f"{connect}; echo over", "touch ~/x\necho over", "cat old.log"
    )
    assert HOW_TO_GET_NETWORK[sandbox] in piped and HOW_TO_GET_NETWORK[sandbox] in listed
    assert 'access="outside"' in write and "$TMPDIR" in write
    assert quoted == "Permission denied"


@each_sandbox
def test_file_tools_reach_what_a_command_left_in_its_temporary_folder(onefold, sandbox):
    use(onefold, sandbox)
    folder = "/tmp" if sandbox == "bubblewrap" else "$TMPDIR"
    results = onefold.results(
        bash(f"echo noted > {folder}/note.txt; echo {folder}/note.txt"),
        lambda request: call("read_file", path=request.results[-1]),
    )
    assert results[1].strip() == "noted"


@each_sandbox
def test_a_project_s_env_file_can_be_made_from_its_example(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write(".env.example", "PORT=3000\n")
    assert commands(onefold, "cp .env.example .env", "cat .env") == ["(no output)", "PORT=3000"]


@pytest.mark.skipif(not shutil.which("npm"), reason="needs npm")
def test_a_script_of_npm_wants_no_host_to_look_for_updates(onefold):
    use(onefold, "bubblewrap")
    onefold.write("package.json", '{"scripts": {"test": "sleep 1; echo passed"}}')
    [result] = onefold.results(bash("npm test"), env={"npm_config_registry": "http://registry.example.invalid"})
    assert result.endswith("passed")


@each_sandbox
def test_ordinary_failures_and_source_are_not_blamed_on_the_sandbox(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("a.js", "const numberOfSeats = RoleAccess;\n")
    onefold.write("b.js", "if (code === 'EACCES' || code === 'ENOTFOUND') throw 'Permission denied';\n")
    onefold.write("s.sh", "true")
    onefold.commit_all()
    lines = [python("import nope"), python("open('missing')"), "cat a.js; false", "grep -n code b.js | head"]
    lines += ["git grep code 2>&1 | sort", "sed -n 1p b.js; cat b.js", *["./s.sh"] * (sandbox == "bubblewrap")]
    assert [result for result in commands(onefold, *lines) if "sandbox" in result] == []


def test_the_folder_to_ask_for_may_come_from_a_later_line(onefold):
    use(onefold, "bubblewrap")
    [result] = commands(onefold, f"echo npm error code EROFS; mkdir {onefold.outside}/node_modules")
    assert f'ask_for="{onefold.outside}"' in result


def test_deleting_ignored_files_asks_unless_this_turn_made_them(onefold):
    use(onefold, "bubblewrap")
    onefold.write(".gitignore", "*.db\nout\n")
    onefold.commit_all()
    onefold.write("mine.db", "rows")
    lines = "mkdir out; echo x | tee -a test.db out/r.csv mine.db", "rm test.db", "rm -rf out", "rm mine.db"
    assert ["Refused" in result for result in commands(onefold, *lines)] == [False, False, False, True]
    assert "Refused" in commands(onefold, "mv mine.db moved.db", "rm moved.db")[1]


def test_killing_by_name_asks_only_where_other_programs_can_be_hit(onefold):
    use(onefold, "bubblewrap")
    steps = (
        bash("sleep 987 &"),
        bash("kill $(pgrep -f 'sleep 987') && echo ended"),
        bash("pkill -f x", access="outside"),
    )
    _, inside, outside = onefold.results(*steps)
    assert inside == "ended" and "kills by name" in outside
    spared, refused = commands(onefold, "pkill -9 -f 'eval|export'; echo alive", "pkill -9 bash")
    assert spared == "alive" and "kills by name" in refused


@each_sandbox
def test_git_may_take_back_this_turns_edit_but_not_the_persons(onefold, sandbox):
    use(onefold, sandbox)
    for name in "abc":
        onefold.write(name, "committed\n")
    onefold.commit_all()
    onefold.write("b", "the person's\n")
    lines = "echo more | tee -a a b c", "git checkout -- a", "git checkout b", "git restore c b", "true; git restore c"
    assert ["Refused" in result for result in commands(onefold, *lines)] == [False, False, True, True, True]
    assert [onefold.read(name) for name in "ab"] == ["committed\n", "the person's\nmore\n"]


@pytest.mark.parametrize(
    "lines",
    [
        ["(cd sub && ls); git checkout -- a"],
        ["git restore -S a -W"],
        ["git stash", "git stash pop", "git checkout -- a"],
    ],
)
def test_the_persons_work_is_not_reverted_by_a_roundabout_way(onefold, lines):
    start_repository(onefold, "bubblewrap")
    for name in ("a", "sub/a"):
        onefold.write(name, "committed\n")
    onefold.commit_all()
    onefold.write("a", "the person's\n")
    commands(onefold, *lines[:-2] or ["true"])
    assert "Refused" in commands(onefold, *lines[-2:])[-1] and onefold.read("a") == "the person's\n"


@each_sandbox
def test_a_file_that_is_written_anew_with_the_same_bytes_still_counts_as_read(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("a.txt", "one")
    steps = call("read_file", path="a.txt"), bash("cp a.txt b && mv b a.txt")
    assert onefold.results(*steps, call("write_file", path="a.txt", content="two"))[-1] == "Wrote a.txt."


@each_sandbox
@pytest.mark.parametrize("command", ["echo x >> formatted.py; false", "date +%N > coverage.xml"])
def test_a_command_that_failed_or_wrote_only_a_report_may_be_run_again(onefold, sandbox, command):
    use(onefold, sandbox)
    assert not any("was not run" in result for result in commands(onefold, command, command))


@each_sandbox
def test_chinese_names_can_be_used_as_commands_show_them(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("源码.py", "x")
    onefold.commit_all()
    onefold.write(os.fsdecode("旧文档.txt".encode("gbk")), "old")
    listed, shown, text = onefold.results(bash("git ls-files"), bash("ls *.txt"), call("read_file", path="旧文档.txt"))
    assert "源码.py" in listed and "旧文档.txt" in shown and text == "old"


@each_sandbox
def test_a_link_out_of_the_project_leads_to_a_request_for_its_folder(onefold, sandbox):
    use(onefold, sandbox)
    (onefold.work / "shared").symlink_to(onefold.outside)
    steps = call("write_file", path="shared/a", content="x"), bash("echo > shared/a"), bash("true", ask_for="shared")
    written, redirected, asked = onefold.results(*steps)
    assert f"link leads to {onefold.outside}" in written and f'ask_for="{onefold.outside}"' in redirected
    assert f"--add-dir {onefold.outside}" in asked
