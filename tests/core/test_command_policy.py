"""Which commands ask first, and which approvals can be remembered. Nothing here is run: it is only judged."""

import os

import pytest
from isolation import WINDOWS

pytestmark = pytest.mark.skipif(WINDOWS, reason="the commands are written for a POSIX system")

ASKS = {
    "another user": [
        "sudo make install", "/usr/bin/sudo ls", "\\sudo ls", "'su'do ls", "A=1 sudo ls", "ls && sudo ls",
        "echo $(sudo ls)", 'echo "`sudo ls`"', "if true; then sudo ls; fi", "ls | sudo tee x", "env A=1 sudo ls",
        "env -u NAME sudo ls", "timeout -s KILL 5 sudo ls", "nice -n 5 nohup sudo ls", "bash -c 'sudo ls'",
        "bash -euo pipefail -c 'sudo ls'", "sh -c \"bash -lc 'sudo ls'\"", "eval sudo ls", "find . -exec sudo ls {} +",
        "ls | xargs -I % sudo ls %", "bash <<EOF\nsudo ls\nEOF",
    ],
    "shuts the machine down": ["shutdown -h now", "reboot", "systemctl poweroff"],
    "erases a disk": ["mkfs.ext4 /dev/none", "dd if=/dev/zero of=/dev/sdz", "format Z: /q"],
    "by process id": [
        "pkill python", "pkill -f server", "killall node", "kill $(pgrep python)", "kill -9 -1",
        "taskkill /F /IM python.exe", "pgrep python | xargs kill", "ps ax | grep py | cut -c-7 | xargs -r kill -9",
        "kill $(ps ax | grep python | cut -c-7)",
    ],
    "discards work or history": [
        "git reset --hard", "git -C . reset -q --hard HEAD~1", "git clean -fdx", "git push --force", "git push -uf o m",
        "git push origin +main", "git push origin :main", "git push --force-with-lease", "git checkout -- a.py",
        "git checkout a.py",
        "git checkout .", "git restore a.py", "git stash drop", "git branch -D topic", "git switch -f main",
        "git switch --discard-changes main", "git reflog expire --all", "git push 2>&1 --force",
    ],
    "git ignores": ["rm -rf data", "rm data/*.csv", "cd data && rm rows.csv", "rm -rf ./*a", 'rm -r "$PWD/data"'],
    "history or the whole workdir": [
        "rm -rf .git", "rm -rf ../work", "rm -rf ..", "rm -rf /", "rm -rf /*", "rm -rf vendor", "cd .. && rm -rf *",
        'rm -rf "$PWD"', "rm -rf ${HOME}/..",
    ],
    "Windows shell": [
        'cmd /c rd /s /q "C:\\data"', "powershell -c Remove-Item -Recurse x",
        'powershell -Command "cmd /c \\"rd /s /q \\\\\\"C:\\my work\\\\\\"\\""',
    ],
}  # fmt: skip
RUNS = [
    "grep -rn sudo .", "echo 'git reset --hard'", "git commit -m 'push --force; sudo rm -rf /'", "command -v sudo",
    "man shutdown", "cat > a.sh <<'EOF'\nsudo reboot\nEOF", "ls # sudo", "./format.sh", "sh scripts/shutdown.sh",
    "scripts/format src", "time grep sudo a.py", "xargs -n 1 grep sudo", "timeout 5 grep -r pkill .", "kill 1234",
    "kill -9 $!", "kill $(cat pid)", "kill -1 1234", "kill -l", "git clean -n", "git reset HEAD a.py",
    "git push -u origin a-f", "git checkout -b fix", "git switch -c fix", "git restore --staged a.py", "git stash",
    "git branch -d topic", "rm a.py", "rm -rf build node_modules __pycache__", "rm -f run.log absent",
    "find . -name '*.pyc' -delete", 'for f in *.py; do rm "$f"; done', "dd if=a.py of=/dev/null",
]  # fmt: skip


@pytest.fixture
def workspace(agent, onefold, monkeypatch):
    monkeypatch.setenv("HOME", str(onefold.home))
    for name in ("a.py", "data/rows.csv", "run.log", "build/a.o"):
        onefold.write(name, "x")
    onefold.write(".gitignore", "data\nbuild\n*.log\nvendor\n")
    onefold.commit_all()
    onefold.write("a.py", "the person's")
    onefold.git("init", "-q", "vendor/library")
    flags = agent.parse_flags(["-C", str(onefold.work), "--no-sandbox"])
    workspace = agent.Workspace(agent.load_settings(flags, os.environ), print)
    workspace.turn.begin(0)
    workspace.turn.ready.result()
    yield workspace
    workspace.close()


@pytest.fixture
def confined(workspace, monkeypatch):
    monkeypatch.setattr(type(workspace.shells), "sandbox", "bubblewrap")
    return workspace


def test_destructive_commands_ask_however_they_are_wrapped(agent, confined):
    verdicts = [
        (command, reason, agent.danger_of_command(confined, command)) for reason in ASKS for command in ASKS[reason]
    ]
    assert [(command, verdict) for command, reason, verdict in verdicts if reason not in verdict] == []


def test_harmless_commands_do_not_ask(agent, confined):
    assert [command for command in RUNS if agent.danger_of_command(confined, command)] == []


def test_deleting_a_large_file_does_not_ask_as_undo_has_it(agent, onefold, confined):
    os.truncate(onefold.write("model.bin"), agent.MAX_FILE + 1)
    for command in ("rm model.bin", "find . -name '*.bin' -delete", 'rm "$file"'):
        assert agent.danger_of_command(confined, command) == ""


def test_overwriting_a_file_too_large_to_copy_asks(agent, onefold, confined):
    os.truncate(onefold.write("models/a.bin"), agent.MAX_STORE + 1)
    if (onefold.work / "models/a.bin").stat().st_nlink == 1 and confined.turn.protect([onefold.work / "models/a.bin"]):
        pytest.skip("this disk has reflinks")
    overwrites = ("echo > models/a.bin", "cd models; truncate -s0 *.bin", "cp x/a.bin models", "dd of=models/a.bin")
    assert [command for command in overwrites if "too large" not in agent.danger_of_command(confined, command)] == []
    assert agent.danger_of_command(confined, "cp models/a.bin b.bin; dd if=models/a.bin; wc -c < models/a.bin") == ""


def test_without_a_sandbox_deleting_outside_the_workdir_asks(agent, onefold, workspace):
    onefold.write(onefold.home / "notes/a.txt")
    onefold.write(onefold.outside / "a.txt")
    lines = ("rm -r ../outside", "rm -r $HOME/notes", "find ../outside -delete", "cd ../home && rm -r notes")
    assert [
        command for command in lines if "outside the workdir" not in agent.danger_of_command(workspace, command)
    ] == []


def test_only_a_single_plain_command_can_be_remembered(agent):
    rules = {"git commit -m 'a; b && c'": "git commit", "python -m pip install x": "python -m pip install"}
    assert {command: agent.rule_for(command) for command in rules} == rules
    endings = ("; ls", " && ls", " | sh", "\nls", " &", " > x", " $(ls)", ' "`ls`"', " <(ls)", " $NAME", " <<< x")
    open_ended = ("bash script", "env ls", "sudo ls", "A=1 git commit", "git -c a=b commit", "python -c x", "./a b")
    for command in (*(f"git commit{ending}" for ending in endings), *open_ended):
        assert agent.rule_for(command) == "", command
