"""A whole task in Chinese, with an emoji in the program, where the locale is not UTF-8."""

import shutil
import subprocess
import sys

import pytest
from script import Reply, bash, call

TASK = "新建一个可以输出任意高度圣诞树的tree.py，结束后执行时指定当前小时数大小的圣诞树输出到nowTree.txt"
AGAIN = "再看一下结果"
PROGRAM = """\
# 输出任意高度的圣诞树
import sys

height = int(sys.argv[1])
for row in range(height):
    print(" " * (height - row - 1) + "🎄" * (row + 1))
print(" " * (height - 1) + "干")
"""
HOUR = 'python -c "import time; print(time.localtime().tm_hour)"'
ASCII_LOCALE = {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(scope="module")
def gbk_locale(tmp_path_factory):
    if sys.platform == "win32":
        return {"PYTHONUTF8": "0"}  # pipes then use the system's code page
    folder = tmp_path_factory.mktemp("locale")
    command = ["localedef", "-i", "C", "-f", "GBK", folder / "zh_CN.GBK"]
    if not shutil.which("localedef") or subprocess.run(command, capture_output=True, check=False).returncode > 1:
        pytest.skip("needs localedef and its GBK character map")
    return {"LOCPATH": folder, "LANG": "zh_CN.GBK"}


@pytest.fixture(autouse=True)
def story(server):
    server.script = [
        Reply("先写程序 🎄", [call("write_file", path="tree.py", content=PROGRAM)]),
        bash(HOUR),
        lambda request: bash(f"python tree.py {request.results[-1]} > nowTree.txt"),
        "圣诞树已写好 🎄",
        call("read_file", path="nowTree.txt"),
        "结果正确。",
    ]


def check_files_and_traces(onefold, server, sink):
    hour = int(server.requests[2].results[-1])
    tree = [*(" " * (hour - row - 1) + "🎄" * (row + 1) for row in range(hour)), " " * (hour - 1) + "干"]
    assert onefold.read("tree.py").splitlines() == PROGRAM.splitlines()
    assert onefold.read("nowTree.txt").splitlines() == tree
    assert [request.model for request in server.requests] == ["claude-sonnet-4-6"] * 4 + ["glm-4.5"] * 2
    assert {TASK, AGAIN} <= set(server.requests[-1].texts("user"))

    first, second = sink.roots
    assert (first.input, first.output, second.input, second.output) == (TASK, "圣诞树已写好 🎄", AGAIN, "结果正确。")
    assert first.attributes["session.id"] == second.attributes["session.id"]
    claude = "claude-sonnet-4-6"
    assert [s.name for s in sink.children(first)] == [claude, "write_file", claude, "bash", claude, "bash", claude]
    assert [s.name for s in sink.children(second)] == ["glm-4.5", "read_file", "glm-4.5"]
    tools = sink.of_type("tool")
    assert tools[0].input["content"] == PROGRAM and tools[-1].output.splitlines() == tree
    assert not any(span.level for span in sink.spans)


def tell_the_story(repl):
    shown = repl.ask(TASK)
    repl.ask("/model glm-4.5")
    shown += repl.ask(AGAIN)
    assert repl.exit() == 0
    return shown


def test_in_a_gbk_terminal(onefold, server, sink, gbk_locale):
    shown = tell_the_story(onefold.repl("--no-sandbox", env=gbk_locale, encoding="gbk", columns=160))
    assert "圣诞树已写好 ?" in shown and "结果正确。" in shown
    check_files_and_traces(onefold, server, sink)


def test_in_a_utf8_terminal_with_no_locale_set(onefold, server, sink):
    """As in a container, or over ssh to a host that lacks the person's locale."""
    shown = tell_the_story(onefold.repl("--no-sandbox", env=ASCII_LOCALE, columns=160))
    assert "圣诞树已写好 🎄" in shown
    check_files_and_traces(onefold, server, sink)


def test_headless(onefold, server, sink, gbk_locale):
    first = onefold.run("--no-sandbox", stdin=TASK.encode("gbk"), env=gbk_locale)
    again = AGAIN if sys.platform == "win32" else AGAIN.encode("gbk").decode("utf-8", "surrogateescape")
    second = onefold.run("--no-sandbox", "--continue", "--model", "glm-4.5", "-p", again, env=gbk_locale)
    assert (first.code, second.code) == (0, 0)
    if sys.platform != "win32":
        assert first.raw_stdout.decode("gbk") == "圣诞树已写好 ?\n"
    check_files_and_traces(onefold, server, sink)
