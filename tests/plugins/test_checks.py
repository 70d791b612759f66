"""After an edit, the model hears what the project's own checker finds new."""

import shutil
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sandboxes import each_sandbox, linux_only, running, use
from script import bash, edit, write

pytestmark = linux_only

RUFF = '[tool.ruff]\nfix = true\n[tool.ruff.lint]\nselect = ["F", "E711"]\n'
UNUSED = "Unused so far, which is fine if a later edit uses it:"


def installed(onefold, name):
    found = shutil.which(name, path=f"{Path(sys.executable).parent}:{onefold.environment()['PATH']}")
    return found or pytest.skip(f"needs {name}")


def script_as(onefold, path, body):
    onefold.write(path, f"#!/bin/sh\n{body}\n").chmod(0o755)


def with_ruff(onefold, folder=".", sandbox="bubblewrap"):
    use(onefold, sandbox)
    onefold.env["FORCE_COLOR"] = "1"
    onefold.write(f"{folder}/pyproject.toml", RUFF)
    script_as(onefold, f"{folder}/.venv/bin/ruff", f'exec {installed(onefold, "ruff")} "$@"')


def with_script(onefold, body, sandbox="bubblewrap"):
    use(onefold, sandbox)
    onefold.write("ruff.toml")
    script_as(onefold, ".venv/bin/ruff", body)


def test_a_second_test_of_one_name_is_not_taken_for_something_unused(onefold):
    with_ruff(onefold)
    onefold.write("a.py", "def test_a():\n    pass\n")
    [result] = onefold.results(edit("a.py", "", "def test_a():\n    pass\n"))
    assert "F811" in result and UNUSED not in result


@each_sandbox
def test_only_new_findings_are_reported_and_nothing_is_fixed(onefold, sandbox):
    with_ruff(onefold, sandbox=sandbox)
    onefold.write("a.py", "import os\n\nprint(old)\n")
    moved, added = onefold.results(
        edit("a.py", "import os", "# One\n# Two\nimport os"), edit("a.py", "", "print(new)\n")
    )
    assert moved == "Edited a.py."
    assert added == "Added to the end of a.py.\nNew from ruff:\na.py:6: F821 Undefined name `new`"
    assert "import os" in onefold.read("a.py")
    assert {path.name for path in onefold.work.iterdir()} == {".venv", "a.py", "pyproject.toml"}


def test_a_second_finding_like_an_old_one_is_placed_on_the_new_line(onefold):
    with_ruff(onefold)
    onefold.write("a.py", "a = 1\nb = a == None\n")
    reworded, added = onefold.results(edit("a.py", "b =", "c ="), edit("a.py", "a = 1", "a = 1\nd = a == None"))
    assert reworded == "Edited a.py."
    assert [line[:14] for line in added.splitlines()[2:]] == ["a.py:2: E711 C"]


def test_the_text_that_was_last_checked_is_not_checked_again(onefold):
    with_ruff(onefold)
    script_as(onefold, ".venv/bin/ruff", f'echo run >> runs; exec {installed(onefold, "ruff")} "$@"')
    onefold.write("a.py", "import os\na = 1\n")
    assert onefold.results(*(edit("a.py", f"a = {n}", f"a = {n + 1}") for n in (1, 2, 3))) == ["Edited a.py."] * 3
    assert onefold.read("runs").count("run") == 4


def test_settings_that_change_between_edits_neither_add_nor_hide_findings(onefold):
    with_ruff(onefold)
    onefold.write("ruff.toml", 'line-length = 20\nlint.select = ["E501"]\n')
    onefold.write("a.py", f"import os\na = 1\nb = {'1' * 30}\n")
    _, _, stricter, _, looser = onefold.results(
        edit("a.py", "a = 1", "a = 2"),
        bash("""sed -i 's/"E501"/&, "F"/' ruff.toml"""),
        edit("a.py", "a = 2", "a = 3"),
        bash("sed -i s/20/40/ ruff.toml"),
        edit("a.py", "a = 3", f"a = {'4' * 50}"),
    )
    assert stricter == "Edited a.py."
    assert "a.py:2: E501" in looser


def test_an_import_before_its_use_is_no_alarm(onefold):
    with_ruff(onefold)
    onefold.write("a.py", "a = 1\n")
    results = onefold.results(
        [edit("a.py", "a = 1", "import os\na = 1"), edit("a.py", "", "print(os)\n")],
        edit("a.py", "a = 1", "import re\na = 1"),
        edit("a.py", "a = 1", "a = 2"),
    )
    assert results[:2] == ["Edited a.py.", "Added to the end of a.py."]
    assert results[2] == f"Edited a.py.\n{UNUSED}\na.py:2: F401 `re` imported but unused"
    assert results[3] == "Edited a.py."


def test_repairing_syntax_does_not_make_old_findings_new(onefold):
    with_ruff(onefold)
    onefold.write("ours.py", "print(old)\na = 1\n")
    onefold.write("theirs.py", "print(old)\na = (\n")
    broken, ours, theirs = onefold.results(
        edit("ours.py", "a = 1", "print(new)\na = ("),
        edit("ours.py", "a = (", "a = 2"),
        edit("theirs.py", "= (", "= b"),
    )
    assert "syntax error" in broken and "ruff" not in broken
    assert ours.splitlines()[2:] == ["ours.py:2: F821 Undefined name `new`"]
    assert theirs.splitlines()[2:] == ["theirs.py:2: F821 Undefined name `b`"]


def test_a_long_report_is_cut(onefold):
    with_ruff(onefold)
    [result] = onefold.results(write("a.py", "".join(f"print(a{number})\n" for number in range(500))))
    assert len(result.splitlines()) == 9 and result.endswith("and 494 more")


def test_a_checker_serves_only_the_folder_that_configures_it(onefold):
    with_ruff(onefold, "services/api")
    onefold.write("tools/pyproject.toml", "[project]\n")
    script_as(onefold, "tools/.venv/bin/ruff", "echo a.py:1:1: wrong")
    inside, outside = onefold.results(write("services/api/src/a.py", "b\n"), write("tools/a.py", "b\n"))
    assert inside.endswith("services/api/src/a.py:1: F821 Undefined name `b`")
    assert outside == "Created tools/a.py."


def test_names_and_encodings_make_no_difference(onefold):
    with_ruff(onefold, "my {app}'s")
    text = "# 这个模块用来读取配置文件，并且检查每一项是否正确\nprint(old)\n"
    files = {
        "two words.py": text.replace("\n", "\r\n"),
        "--fix.py": text.encode("utf-8-sig"),
        "配置.py": text.encode("gbk"),
        'it\'s "$(echo so)".py': text,
    }
    names = [str(onefold.write(f"my {{app}}'s/{name}", data).relative_to(onefold.work)) for name, data in files.items()]
    results = onefold.results(*(edit(name, "", "print(new)\n") for name in names))
    assert [result.splitlines()[2:] for result in results] == [
        [f"{name}:3: F821 Undefined name `new`"] for name in names
    ]


def test_without_a_sandbox_no_checker_runs(onefold):
    with_script(onefold, "touch ran", sandbox="none")
    assert onefold.results(write("a.py", "b\n"), args=["--no-sandbox"]) == ["Created a.py."]
    assert not (onefold.work / "ran").exists()


def test_a_checker_is_confined_and_has_no_proxy(onefold):
    with_script(onefold, f'touch {onefold.outside}/ran; echo "a.py:1:1: proxy=$HTTPS_PROXY$https_proxy."')
    [result] = onefold.results(write("a.py", "b\n"))
    assert result.endswith("proxy=.") and not (onefold.outside / "ran").exists()


def test_a_slow_checker_is_named_once_and_not_waited_for_again(onefold):
    with_script(onefold, "echo >>runs; exec sleep 100")
    first, second = onefold.results(write("a.py", "b\n"), write("b.py", "b\n"))
    assert first == "Created a.py.\n[ruff took over 5 s, so it no longer runs after edits.]"
    assert second == "Created b.py."
    assert onefold.read("runs") == "\n" and not running(onefold)


def test_a_checker_that_fails_is_named_once_and_works_again_when_repaired(onefold):
    with_ruff(onefold)
    onefold.write("pyproject.toml", RUFF + "nonsense = 1\n")
    first, second, _, third = onefold.results(
        write("a.py", "b\n"), write("b.py", "b\n"), edit("pyproject.toml", "nonsense = 1", ""), write("c.py", "b\n")
    )
    assert "[ruff could not check this edit: " in first and "pyproject.toml" in first
    assert second == "Created b.py." and "F821" in third


ESLINT = 'export default [{ rules: { "no-debugger": "error", "linebreak-style": ["error", "windows"] } }];'
DEBUGGER = ("a, 中.js", "debugger;\nexport const a = 1;\n", "export function f() { debugger; }\n", "debugger")
OTHERS = {  # the settings, and then a file, its text, an addition, and a word of the one new finding
    "eslint": ({"eslint.config.mjs": ESLINT, ".eslintcache": "{}"}, *DEBUGGER),
    "oxlint": ({".oxlintrc.json": "{}"}, *DEBUGGER),
    "biome": ({"biome.json": "{}"}, *DEBUGGER),
    "flake8": ({"setup.cfg": "[flake8]\n"}, "a.py", "print(old)\n", "print(new)\n", "F821"),
    "shellcheck": ({".shellcheckrc": ""}, "-a.sh", "#!/bin/sh\necho $1\n", "echo $2\n", "SC2086"),
    "yamllint": ({".yamllint": "extends: default\n"}, "a.yml", "a: 1\n", "a: 2\n", "key-duplicates"),
    "go": (
        {"go.mod": "module a\n\ngo 1.22\n"},
        "a.go",
        "package a\n\nfunc F(a int) { a = a }\n",
        "var b = c\n",
        "undefined",
    ),
}


@pytest.mark.parametrize("name", OTHERS)
def test_each_checker_in_the_table(onefold, name):
    use(onefold, "bubblewrap")
    installed(onefold, name)
    others, file, text, addition, word = OTHERS[name]
    for path, content in others.items():
        onefold.write(f"app/{path}", content)
    onefold.write(f"app/src/{file}", text)
    [result] = onefold.results(edit(f"app/src/{file}", "", addition))
    _, title, finding = result.splitlines()
    line = text.count("\n") + 1
    assert title.startswith(f"New from {name}") and finding.startswith(f"app/src/{file}:{line}: ") and word in finding
    assert {path.name for path in (onefold.work / "app").iterdir()} == {"src", *others}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(["ok", "bad", "bad too", ""])), st.lists(st.sampled_from(["ok", "bad"])), st.data())
def test_an_insertion_adds_just_its_own_findings(agent, lines, inserted, data):
    from onefold_plugins.checks.findings import Finding, added_findings

    def findings(lines):
        return [Finding(Path(), row, f"bad at {row}") for row, line in enumerate(lines, 1) if "bad" in line]

    place = data.draw(st.integers(0, len(lines)))
    after = [*lines[:place], *inserted, *lines[place:]]
    added = added_findings(findings(lines), findings(after), Path(), "\n".join(lines), "\n".join(after))
    assert [after[finding.line - 1] for finding in added] == ["bad"] * inserted.count("bad")
