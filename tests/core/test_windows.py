"""What differs on Windows. tests/wine.sh runs these on Linux, with code page 936."""

import ctypes
import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from isolation import WINDOWS
from loopback import wait_until
from script import Reply, bash, call

on_windows = pytest.mark.skipif(not WINDOWS, reason="needs Windows; see tests/wine.sh")
FREE = ["--no-sandbox"]
TREE_TASK = "新建一个可以输出任意高度圣诞树的tree.py，结束后执行时指定当前小时数大小的圣诞树输出到nowTree.txt"
TREE = """import sys

height = int(sys.argv[1])
for row in range(height):
    print(" " * (height - row) + "🎄" * (row + 1))  # 树枝
"""
# Starts a grandchild that holds a file open, which Windows then refuses to delete for as long as it lives.
FAMILY = """import os, subprocess, sys, time
hold = f"import time; file = open('{sys.argv[1]}', 'w'); time.sleep(200)"
subprocess.Popen([sys.executable, "-c", hold])
while not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
print("started")
time.sleep(int(sys.argv[2]))
"""


@pytest.fixture
def cmd(onefold):
    """The program on a machine without Git Bash."""
    folders = onefold.environment()["PATH"].split(os.pathsep)
    path = [folder for folder in folders if not shutil.which("git", path=folder)]
    onefold.env |= {"PATH": os.pathsep.join(path), "PROGRAMFILES": onefold.outside}
    return onefold


@pytest.fixture
def chinese_console():
    if ctypes.windll.kernel32.GetOEMCP() != 936:
        pytest.skip("needs code page 936")


def released(path):
    try:
        path.unlink()
    except PermissionError:
        return False
    return True


@on_windows
def test_the_christmas_tree_task_with_a_model_switch(cmd, server, sink):
    hour = time.localtime().tm_hour + 1
    server.script = [call("write_file", path="tree.py", content=TREE), "写好了 🎄"]
    first = cmd.run("-p", TREE_TASK, *FREE)
    server.script = [bash(f"python tree.py {hour} > nowTree.txt"), call("read_file", path="nowTree.txt"), "完成"]
    second = cmd.run("--continue", "--model", "claude-haiku-4-5", "-p", "执行", *FREE)

    rows = [" " * (hour - row) + "🎄" * (row + 1) for row in range(hour)]
    assert (first.code, second.code) == (0, 0) and cmd.read("tree.py") == TREE
    assert cmd.read("nowTree.txt").splitlines() == server.requests[-1].results[-1].splitlines() == rows
    assert TREE_TASK in server.requests[-1].text and server.requests[-1].model == "claude-haiku-4-5"
    assert "System: Windows. Shell: cmd.exe." in server.requests[0].system
    assert [span.name for span in sink.of_type("tool")] == ["write_file", "bash", "read_file"]
    assert len(sink.of_type("generation")) == 5


@on_windows
def test_gbk_and_utf8_output_are_both_readable(cmd, sink, chinese_console):
    cmd.write("年度报告.txt")
    lines = ["中文输出".encode(), "找不到文件".encode("gbk"), "你好".encode() + b"\xff", b"\x81 \xff"]
    cmd.write("mixed.py", "import sys; sys.stdout.buffer.write(" + repr(b"\r\n".join(lines)) + ")")
    steps = [bash("dir"), bash("python mixed.py"), bash("echo 你好，世界"), bash("echo 目录")]
    listing, mixed, greeting, echoed = cmd.results(steps, args=FREE)
    assert "年度报告.txt" in listing and "年度报告.txt".encode() in sink.raw
    *shown, note = mixed.split("\n")
    assert shown == ["中文输出", "找不到文件", "你好\ufffd", "\ufffd \ufffd"] and "which is a guess" in note
    assert greeting.split("\n")[0] == "你好，世界"
    assert echoed.split("\n")[0] == "目录"  # in GBK, this is valid UTF-8 too


def test_a_symbol_that_the_output_cannot_encode_becomes_a_substitute(onefold, server):
    server.script = [Reply("先看看 🎄", [call("read_file", path="缺少🎄.txt")]), "完成 🎄"]
    run = onefold.run("-p", "Go", env={"PYTHONIOENCODING": "gbk"})
    assert run.code == 0 and run.raw_stdout.decode("gbk").strip() == "完成 ?"
    assert "缺少?.txt does not exist" in run.raw_stderr.decode("gbk")


@on_windows
def test_cmd_runs_every_line_or_none(cmd):
    python, lines, quoted, status, refused = cmd.results(
        [
            bash("python -c \"print('one')\nif 1 < 2:\n    print('two & 100%')\""),
            bash("echo one\r\nrem a remark\n\necho two"),
            bash('python -c "import sys; print(sys.argv[1:])" "a b" c!'),
            bash("echo one\nexit 3"),
            bash("echo ran > ran.txt\nif exist nothing echo one\necho two"),
        ],
        args=FREE,
    )
    assert (python, lines, quoted) == ("one\ntwo & 100%", "one\ntwo", "['a b', 'c!']")
    assert status == "one\n[exit status 3]"
    assert "Send one at a time" in refused and not (cmd.work / "ran.txt").exists()


@pytest.mark.parametrize(
    "command",
    [
        "if exist a echo one\necho two",
        "for %f in (*) do echo %f\necho two",
        "echo one ^\ntwo",
        'echo "one\necho two',
        "set A=1\necho %A%",
        "cd src\necho %cd%",
        "python -c \"print('hi!')\nprint(2)\" & echo done!",
    ],
)
def test_lines_that_cmd_would_run_differently_when_joined_are_refused(agent, command):
    with pytest.raises(agent.ToolError, match="Send one at a time"):
        agent.for_cmd(command)


@on_windows
def test_a_process_tree_ends_at_a_timeout_and_when_the_agent_is_killed(cmd, server):
    cmd.write("family.py", FAMILY)
    server.script = [
        bash("python family.py timed 200", timeout=20),
        bash("python family.py left 0"),
        Reply("Never finished", fault="stall"),
    ]
    # NUL claims to be a terminal, and must not be taken for one.
    process = cmd.start("-p", "Go", *FREE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    timed, left = server.wait_for_requests(3, timeout=120).results
    assert timed.startswith("started\n[Timed out") and "still running" in left
    wait_until(lambda: released(cmd.work / "timed"))
    assert not released(cmd.work / "left")
    process.kill()
    wait_until(lambda: released(cmd.work / "left"))


@on_windows
def test_with_no_terminal_to_ask_in_commands_are_refused(cmd):
    [result] = cmd.results(bash("echo ran > ran.txt"))
    assert "--no-sandbox" in result and not (cmd.work / "ran.txt").exists()


@on_windows
def test_reserved_names_and_other_spellings_of_protected_paths_are_refused(cmd):
    cmd.write(".env", "A=1")
    cmd.write(".git/config", "")
    reserved = ["nul", "con.txt", "NUL .txt", "CONOUT$", "sub/COM1", "aux/a.txt", "a.txt:stream", ".env.", ".git /a"]
    others = [".ENV", ".GIT\\config", "..\\outside\\a.txt", "\\a.txt"]
    writes = [call("write_file", path=path, content="x") for path in [*reserved, *others, "console.txt", ".\\a\\b.txt"]]
    *results, _, _, _ = cmd.results([*writes, bash("echo x 2>nul")], args=FREE)
    assert ["Windows reserves" in result for result in results] == [True] * len(reserved) + [False] * len(others)
    assert sorted(os.listdir(cmd.work)) == [".env", ".git", "a", "console.txt"] and not os.listdir(cmd.outside)
    assert (cmd.read(".env"), cmd.read(".git/config")) == ("A=1", "")


@on_windows
def test_git_bash_is_found_beside_git_or_in_program_files(agent, tmp_path, monkeypatch):
    for name in ("Git/cmd/git.exe", "Git/mingw64/bin/git.exe", "Git/bin/bash.exe", "System32/bash.exe"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def found(on_path, program_files):
        monkeypatch.setenv("PATH", str(tmp_path / on_path))
        monkeypatch.setenv("PROGRAMFILES", str(tmp_path / program_files))
        return agent.git_bash(tmp_path / "work" / on_path)  # programs are remembered for each workdir

    places = [found("Git/cmd", "none"), found("Git/mingw64/bin", "none"), found("System32", ".")]
    assert places == [tmp_path / "Git/bin/bash.exe"] * 3
    assert found("System32", "none") is None  # that bash.exe would be WSL's


@on_windows
def test_under_git_bash_commands_are_bash_and_nul_is_no_file(onefold, server):
    program_files = os.environ.get("ONEFOLD_TEST_PROGRAM_FILES") or os.environ.get("PROGRAMFILES", "")
    if not Path(program_files, "Git/bin/bash.exe").is_file():
        pytest.skip("needs Git Bash")
    drive, folder = os.path.splitdrive(onefold.work.as_posix())
    script, nul, read = onefold.results(
        [
            bash("""for word in 'a "b"' '圣诞 🎄'; do\n  echo "$word" 2>/dev/null\ndone\necho hi > a.txt\nexit 3"""),
            bash("echo x 2>nul"),
            call("read_file", path=f"/{drive[0].lower()}{folder}/a.txt"),
        ],
        args=FREE,
        env={"PROGRAMFILES": program_files},
    )
    assert "Shell: Git Bash." in server.requests[0].system
    assert script.endswith('a "b"\n圣诞 🎄\n[exit status 3]') and read == "hi\n"
    assert "/dev/null" in nul and os.listdir(onefold.work) == ["a.txt"]
