"""The Windows program in Wine's console, driven from Linux. Set ONEFOLD_TEST_WINE to the folder that wine.sh made."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from harness import wire_env
from loopback import wait_until
from script import Reply, bash, call
from terminal import BACKSPACE, CTRL_C, ENTER, Terminal
from wine import bridge

RIG = Path(os.environ.get("ONEFOLD_TEST_WINE", ""))
pytestmark = pytest.mark.skipif(not RIG.name, reason="needs ONEFOLD_TEST_WINE; see docs/windows.md")

# Wine 8 claims to understand escape codes and then prints them, so the program gets the older console interface.
LAUNCHER = """
import prompt_toolkit.output.windows10
prompt_toolkit.output.windows10.is_win_vt100_enabled = lambda: False
import agent
agent.main()
"""


@pytest.fixture
def console(onefold, server):
    settings = "".join(f"{name}={value}\n" for name, value in wire_env("messages", server).items())
    settings_file = onefold.write(onefold.outside / "settings", settings)
    program = onefold.copy_program()
    if not (RIG / "ready-3.15").exists():
        bridge.rewrite(program)
    launcher = onefold.write(program.with_name("console.py"), LAUNCHER)
    command = [f"{RIG}/wine", f"{RIG}/py/python.exe", f"Z:{launcher}", "--env-file", f"Z:{settings_file}"]
    terminal = Terminal(command, onefold.environment(), str(onefold.work))
    onefold.terminals.append(terminal)
    terminal.announces_editor = False  # the older console has no bracketed paste
    terminal.wait_for(r"❯", timeout=120)
    yield terminal
    subprocess.run(["wineserver", "--kill"], env=os.environ | {"WINEPREFIX": f"{RIG}/prefix"}, check=False)


def test_typing_a_turn_an_approval_ctrl_c_and_undo(onefold, server, console):
    server.script = [
        call("write_file", path="tree.txt", content="🎄"),
        bash("echo 圣诞树> approved.txt"),
        "Both are written 🎄",
        Reply("Half of a long answer", fault="stall"),
        bash("python -c \"open('started', 'w'); import time; time.sleep(200)\""),
    ]
    assert "each command asks first" in console.text.replace("\n", "")
    console.send(f"新建树x{BACKSPACE}")
    console.submit("tree")
    console.wait_for(r"^Allow\?", timeout=120)
    assert "echo 圣诞树> approved.txt" in console.recent and not (onefold.work / "approved.txt").exists()
    console.submit("y")
    assert "Both are written" in console.wait_for_prompt(60)
    assert server.requests[0].texts("user")[-1] == "新建树tree" and (onefold.work / "approved.txt").exists()

    console.submit("Answer slowly")
    server.wait_for_requests(4)
    console.send(CTRL_C)
    assert "Interrupted" in console.wait_for_prompt()

    console.submit("Run slowly")
    console.wait_for(r"^Allow\?")
    console.submit("y")
    wait_until((onefold.work / "started").exists)
    console.send(CTRL_C)
    assert "Interrupted" in console.wait_for_prompt()

    for outcome in ("Restored started.", "No file was changed.", "Restored approved.txt, tree.txt."):
        console.send(f"/undo{ENTER}")  # not `ask`: Wine shows its cursor in the menu, which then passes for the echo
        console.wait_for(rf"(?s){re.escape(outcome)}.*❯")
    assert not os.listdir(onefold.work) and console.exit() == 0
