"""Commands that hang, print too much or leave processes behind."""

import os
import re
import signal
from pathlib import Path

import pytest
from harness import finish
from loopback import wait_until
from sandboxes import commands, each_shell, failed, flags_for, linux_only, python, running, use
from script import bash, call
from terminal import CTRL_C

pytestmark = linux_only
# A child, one in a session of its own, an orphan, and one that ignores polite signals.
TREE = "sleep 901 & setsid sleep 902 & (setsid sleep 903 &); (trap '' TERM INT HUP; sleep 904) & echo par''tial; wait"


def sleepers(onefold):
    return sorted(line for line in running(onefold) if line.startswith("sleep 9"))


def test_the_result_has_both_streams_and_the_exit_status(onefold):
    results = onefold.results(
        bash("echo out; echo err >&2; exit 7"),
        bash("cd /; export A=1"),
        bash('echo "$PWD [$A]"'),
        bash("yes | head -1"),
        bash("echo 'unclosed"),
        bash("true", timeout=0),
        bash("#" * 100_001),
        args=["--no-sandbox"],
    )
    assert results[:4] == ["out\nerr\n[exit status 7]", "(no output)", f"{onefold.work} []", "y"]
    assert "[exit status 2]" in results[4] and "timeout is in seconds" in results[5] and "100,000" in results[6]


def test_the_default_timeout_is_two_minutes(agent):
    assert agent.TOOL_HANDLERS["bash"].bind({"command": "true"})["timeout"] == 120


@each_shell
def test_nothing_waits_for_input_a_pager_or_an_editor(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.commit_all()
    onefold.write(
        onefold.home / ".gitconfig", "[core]\npager = sleep 900\neditor = sleep 900;\n[user]\nname=A\nemail=a"
    )
    lines = ("cat", "read -r line </dev/tty", "git -p log", "git commit --allow-empty", python("input()"))
    server.script = [*map(bash, lines), "Finished."]
    repl = onefold.repl(*flags_for(sandbox), env={"EDITOR": "sleep 900;", "PAGER": "sleep 900"})
    assert "Finished." in repl.ask("Go")
    cat, terminal, log, commit, prompt = server.requests[-1].results
    assert cat == "(no output)" and "Start" in log and "EOFError" in prompt and failed(terminal) and failed(commit)


@each_shell
def test_a_timeout_ends_the_whole_tree_but_spares_earlier_background_work(onefold, sandbox):
    use(onefold, sandbox)
    left = []

    def look(_request):
        left.extend(sleepers(onefold))
        return bash("echo next")

    started, timed_out, following = onefold.results(
        bash("sleep 900 & echo up"), bash(TREE, timeout=2), look, args=flags_for(sandbox)
    )
    assert started.startswith("up\n[A background process is still running")
    assert timed_out.startswith("partial\n[Timed out after 2 s")
    assert left == ["sleep 900"] and following == "next"
    wait_until(lambda: not running(onefold))


@each_shell
def test_output_streams_and_ctrl_c_ends_the_tree_and_keeps_the_output(onefold, server, sandbox):
    use(onefold, sandbox)
    server.script = [bash(TREE), bash("echo next")]
    repl = onefold.repl(*flags_for(sandbox))
    repl.submit("Go")
    repl.wait_for("partial")
    wait_until(lambda: len(sleepers(onefold)) == 4)
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    assert not sleepers(onefold)
    repl.ask("Carry on")
    assert server.requests[-1].results == ["partial\n[Interrupted by the user.]", "next"]


@pytest.mark.parametrize(
    ("sandbox", "number"),
    [
        *((name, "SIGKILL") for name in ("bubblewrap", "landlock", "none")),
        ("bubblewrap", "SIGTERM"),
        ("none", "SIGHUP"),
    ],
)
def test_nothing_outlives_the_agent(onefold, server, sandbox, number):
    use(onefold, sandbox)
    server.script = [bash("nohup setsid sleep 900 >/dev/null 2>&1 &"), bash(TREE)]
    process = onefold.start("-p", "Go", *flags_for(sandbox))
    wait_until(lambda: len(sleepers(onefold)) == 5)
    process.send_signal(getattr(signal, number))
    assert finish(process).code != 0
    wait_until(lambda: not running(onefold))
    assert number == "SIGKILL" or not os.listdir(onefold.env["TMPDIR"])


@each_shell
def test_a_command_may_signal_its_own_process_group(onefold, sandbox):
    use(onefold, sandbox)
    first, following = commands(onefold, "trap 'kill 0' EXIT; sleep 900 & echo a", "echo b", args=flags_for(sandbox))
    assert first.startswith("a") and "Timed out" not in first and following == "b"


@pytest.mark.parametrize("busy", [False, True], ids=["at-the-prompt", "in-a-command"])
def test_closing_the_terminal_ends_everything(onefold, server, busy):
    use(onefold, "landlock")
    server.script = [bash(TREE if busy else "sleep 900 &")]
    repl = onefold.repl()
    repl.submit("Go") if busy else repl.ask("Go")
    wait_until(lambda: sleepers(onefold))
    repl.closing = True
    repl.reader.join()
    repl.child.ptyproc.fileobj.close()
    wait_until(lambda: not repl.child.isalive() and not running(onefold))
    assert not os.listdir(onefold.env["TMPDIR"])


@each_shell
def test_a_server_is_started_used_by_the_next_command_and_stopped(onefold, sandbox):
    use(onefold, sandbox)
    onefold.write("page.txt", "served")
    get = python("import http.client as h; c = h.HTTPConnection('127.0.0.1', int(open('port').read())); "
                 "c.request('GET', '/page.txt'); print(c.getresponse().read())")  # fmt: skip
    serve = python("import http.server as h, socketserver as s; d = s.TCPServer(('127.0.0.1', 0), "
                   "h.SimpleHTTPRequestHandler); print(d.server_address[1], file=open('port', 'w'), flush=True); "
                   "d.serve_forever()")  # fmt: skip
    _, page, log, _, after = onefold.results(
        bash(f"{serve} & echo $! > pid"),
        bash(f"until [ -s port ]; do sleep 0.05; done; {get}"),
        lambda request: call("read_file", path=re.search(r"goes to (\S+)\]", request.results[0])[1]),
        bash("kill $(cat pid); while kill -0 $(cat pid); do sleep 0.05; done"),
        bash(get),
        args=flags_for(sandbox) + ["--allow-network"] * (sandbox == "landlock"),
    )
    assert "served" in page and "GET /page.txt" in log and failed(after)


def test_a_background_child_that_keeps_printing_does_not_hold_the_result(onefold):
    [result] = commands(onefold, "echo up; while :; do echo tick; sleep 0.01; done &", args=["--no-sandbox"])
    assert result.startswith("up\n") and "still running" in result


def test_long_output_gives_head_and_tail_and_the_rest_can_be_read(onefold):
    use(onefold, "bubblewrap")

    def spill(request):
        return re.search(r"is in (\S+):", request.results[0])[1]

    long, paged, searched = onefold.results(
        bash("seq 100000"),
        lambda request: call("read_file", path=spill(request), offset=50000, limit=1),
        lambda request: bash(f"grep -x 60000 {spill(request)}"),
    )
    assert long.startswith("1\n2\n") and "\n100000\n" in long and "588,895 bytes" in long and len(long) < 30_000
    assert paged.startswith("50000\n") and searched == "60000"


def test_a_gigabyte_of_output_leaves_memory_flat_and_disk_bounded(onefold):
    use(onefold, "none")
    peaks, disk = [], []

    def measured(step):
        def measure(_request):
            status = Path(f"/proc/{onefold.processes[-1].pid}/status").read_text()
            peaks.append(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024)
            disk.append(sum(path.stat().st_size for path in onefold.env["TMPDIR"].rglob("*")))
            return step

        return measure

    _, *results = onefold.results(
        bash("echo warm"),
        measured(bash("echo first; yes a line of output | head -c 1G; echo; echo last", timeout=600)),
        bash("printf first; head -c 1G /dev/zero | tr '\\0' x; echo last", timeout=600),
        measured("Done."),
        args=["--no-sandbox"],
        timeout=300,
    )
    for result in results:
        assert result.startswith("first") and "last\n[The output was 1,073,741,8" in result and len(result) < 30_000
        assert re.findall(r"\[\.\.\. (?:about )?([\d,]{5})", result) == ["1,073"]
    assert peaks[1] - peaks[0] < 30e6 and disk[1] < 35e6


@each_shell
def test_a_search_among_processes_does_not_find_its_own_shell(onefold, sandbox):
    use(onefold, sandbox)
    name = f"no-such-program-{os.urandom(4).hex()}"
    lines = (
        f"pgrep -f {name} || echo none; true",
        "sleep 0.31 & while pgrep -f 'sleep 0.31' >/dev/null; do :; done; env",
    )
    absent, listing = commands(onefold, *lines, args=flags_for(sandbox))
    assert absent == "none" and not failed(listing) and "ONEFOLD_SCRIPT" not in listing


SETS_WORK_ASIDE = """
import os, time
try:
    os.rename("mine.txt", "aside")
    while True:
        time.sleep(0.05)
except KeyboardInterrupt:
    time.sleep(0.2)
    os.rename("aside", "mine.txt")
"""


@each_shell
@pytest.mark.parametrize(
    ("end", "form"),
    [
        ("timeout", "(timeout 60 {}; touch next) | tail"),
        (signal.SIGINT, "{}; touch next"),
        (signal.SIGTERM, "sh <<'EOF'\n{}; touch next\nEOF"),
    ],
)
def test_a_stopped_command_can_give_back_what_it_set_aside_and_goes_no_further(onefold, server, sandbox, end, form):
    use(onefold, sandbox)
    onefold.write("mine.txt", "unstaged work")
    server.script = [bash(form.format(python(SETS_WORK_ASIDE)), timeout=2 if end == "timeout" else 100)]
    process = onefold.start("-p", "Go", *flags_for(sandbox))
    wait_until((onefold.work / "aside").exists)
    if end != "timeout":
        process.send_signal(end)
    finish(process)
    assert [path.name for path in onefold.work.iterdir()] == ["mine.txt"]


@each_shell
def test_commands_and_undo_follow_a_workdir_that_is_replaced(onefold, server, sandbox):
    use(onefold, sandbox)
    onefold.write("src/a.txt", "old")
    server.script = [bash("true"), "Done.", bash("cat src/a.txt; rm src/a.txt"), "Done."]
    repl = onefold.repl(*flags_for(sandbox))
    repl.ask("Start")
    backup = onefold.work.rename(onefold.base / "backup")
    onefold.write("src/a.txt", "new")
    repl.ask("Go on")
    assert server.requests[-1].results[-1] == "new" and (backup / "src/a.txt").exists()
    repl.ask("/undo")
    assert onefold.read("src/a.txt") == "new"


def test_a_command_can_make_the_workdir_again(onefold):
    lines = ("cd .. && mv work backup", f"mkdir {onefold.work}", "pwd -P")
    assert commands(onefold, *lines, args=["--no-sandbox"])[-1] == str(onefold.work)
