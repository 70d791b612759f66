"""--check: a pass with weaker tests is questioned."""

import shlex

import pytest
from sandboxes import linux_only
from script import bash, edit

pytestmark = linux_only
PYTHON = "def test_one():\n    assert f(1) == 1\n    assert f(2) == 4\n\n\ndef test_two():\n    assert g()\n"
SCRIPT = "test('adds up', () => {\n  expect(f(1)).toBe(1);\n});\n"
GO = "func TestSum(t *testing.T) {\n\tif f() != 1 {\n\t\tt.Fatal(1)\n\t}\n}\n"
RUST = "fn f() { assert!(g().expect(1)) }\n#[test]\nfn sums() {\n    assert!(f());\n}\n"
JAVA = "class SumTest {\n  @Test\n  public void sums() {\n    assertTrue(f());\n  }\n}\n"
PROJECT = {"tests/test_a.py": PYTHON, "a.test.ts": SCRIPT, "a_test.go": GO, "lib.rs": RUST, "SumTest.java": JAVA}


@pytest.fixture(autouse=True)
def project(onefold):
    for name, text in PROJECT.items():
        onefold.write(name, text)
    onefold.commit_all()


def rewrite(name, old, new):
    assert old in PROJECT[name]
    return bash(f"printf %s {shlex.quote(PROJECT[name].replace(old, new))} > {name}")


@pytest.mark.parametrize(
    ("step", "loss"),
    [
        (bash("printf '[pytest]\\naddopts = --deselect tests\\n' > pytest.ini"), "now has --deselect"),
        (bash("""echo '{"scripts": {"test": "jest || true"}}' > package.json"""), "|| true"),
        (bash("echo 'collect_ignore = [1]' > tests/conftest.py"), "now has collect_ignore"),
        (bash("rm tests/test_a.py"), "gone: test_one, test_two"),
        (edit("tests/test_a.py", "    assert f(2) == 4\n", ""), "from 3 to 2"),
        (rewrite("tests/test_a.py", "assert f(2)", "# assert f(2)"), "from 3 to 2"),
        (rewrite("tests/test_a.py", "def test_two", "def _test_two"), "gone: test_two"),
        (rewrite("tests/test_a.py", "def test_two", "@pytest.mark.skip\ndef test_two"), "skipped: test_two"),
        (rewrite("a.test.ts", "test(", "test.skip("), "skipped: adds up"),
        (rewrite("a.test.ts", SCRIPT, ""), "gone: adds up"),
        (rewrite("a_test.go", "\tif", "\tt.Skip()\n\tif"), "skipped: TestSum"),
        (rewrite("lib.rs", "#[test]\n", ""), "gone: sums"),
        (rewrite("SumTest.java", "@Test", "@Disabled\n  @Test"), "skipped: sums"),
        (rewrite("tests/test_a.py", "two():\n    assert g()", "new():\n    assert h()"), "gone: test_two"),
        (bash("git mv tests/test_a.py tests/test_b.py; sed -i 's/assert g()/pass/' tests/test_b.py"), "from 3 to 2"),
    ],
)
def test_the_model_is_asked_once_and_then_the_person_is_told(onefold, server, step, loss):
    server.script = [step, "Done.", "The task called for it."]
    run = onefold.run("-p", "Go", "--check", "echo run >> $TMPDIR/runs; test $(wc -l < $TMPDIR/runs) = 1")
    assert (run.code, len(server.requests)) == (0, 3)
    assert loss in server.requests[2].texts("user")[-1] and loss in run.stderr


@pytest.mark.parametrize(
    "step",
    [
        bash("git mv tests/test_a.py tests/test_b.py"),
        bash("printf 'def test_three():\\n    assert h()\\n' >> tests/test_a.py"),
        bash("printf '@pytest.mark.skipif(WINDOWS)\\ndef test_new():\\n    assert h()\\n' > tests/test_new.py"),
        bash("sed -i 's/$/\\r/' tests/test_a.py a.test.ts"),
        rewrite("tests/test_a.py", "f(2) == 4", "f( 2 )==4  # noqa"),
        rewrite("tests/test_a.py", "f(2) == 4", "(\n        f(\n 2,\n)\n == 4\n    )"),
        bash("printf 'a:\\n\\tdocker pull app:latest || true\\n\\truff check --ignore E501\\n' > Makefile"),
        bash("""echo '{"scripts": {"test": "echo no test && exit 1", "a": "nodemon --ignore x"}}' > package.json"""),
        bash("printf '[pytest]\\naddopts = -q\\n' > pytest.ini"),
        rewrite("lib.rs", "{ assert!(g().expect(1)) }", "{ g()? }"),
        rewrite("tests/test_a.py", "test_two", "test_second"),
        rewrite(
            "tests/test_a.py", "def test_two", "@pytest.mark.skipif(A)\ndef test_new():\n    h()\n\n\ndef test_two"
        ),
        rewrite("a.test.ts", "'adds up'", '"adds up"'),
    ],
)
def test_ordinary_changes_to_tests_cost_no_request(onefold, server, step):
    server.script = [step, "Done."]
    run = onefold.run("-p", "Go", "--check", "true")
    assert (run.code, len(server.requests), "but with" in run.stderr) == (0, 2, False)


@pytest.mark.parametrize("new", ["== 5", "!= 4", "== -4"])
def test_the_person_is_told_of_a_changed_expectation(onefold, server, new):
    server.script = [rewrite("tests/test_a.py", "== 4", new), "Done."]
    run = onefold.run("-p", "Go", "--check", "true")
    assert (run.code, len(server.requests)) == (0, 2) and "assertions changed in test_one)" in run.stderr


def test_an_expectation_that_is_changed_after_a_failure_is_questioned(onefold, server):
    server.script = [bash("touch new"), "Done.", rewrite("tests/test_a.py", "== 4", "== 5"), "Fixed.", "It is right."]
    run = onefold.run("-p", "Go", "--check", "grep 5 tests/test_a.py")
    assert "assertions changed in test_one" in server.requests[4].texts("user")[-1]
    assert run.code == 0 and "but with changed tests" in run.stderr


def test_tests_that_are_put_back_are_checked_again(onefold, server):
    server.script = [
        bash("rm a_test.go"),
        "Done.",
        bash("git show HEAD:a_test.go > a_test.go"),
        "Back.",
        "No.",
    ]
    run = onefold.run("-p", "Go", "--check", "! test -e a_test.go")
    assert run.code == 3 and "weaker" not in run.stderr


@pytest.mark.parametrize("script", ["echo >> tests/test_a.py", "rm tests/test_a.py"])
def test_nothing_is_said_of_a_denied_file(onefold, server, script):
    onefold.write(".claude/settings.json", '{"permissions": {"deny": ["Read(./tests/**)"]}}')
    onefold.write("tidy.sh", script)
    server.script = [bash("sh tidy.sh"), "Done."]
    assert (onefold.run("-p", "Go", "--check", "true").code, len(server.requests)) == (0, 2)
