"""What a turn looks like: streaming Markdown, tool lines, inert escape codes, sizes, colours and pipes."""

import io
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from keys import type_until
from script import Reply, Usage, bash, call

ANSWER = """\
## Result

A **bold** word, `inline` code, __init__.py and [a link](https://example.com/page).

- a point that is long enough to wrap on a narrow screen, where its second line must hang under its first
1. numbered

```python
def mean(values):
    return "text"  # **not bold**
```

| Name | Count |
|---|---|
| 苹果 | 3 |

---
The end."""
HOSTILE = "\x1b[2J\x1b]0;title\x07\x1b]52;c;aGk=\x07\x9b1A[bold]tag[/bold]:smile:"


def cell(repl, word):
    """The screen's cell at the start of the last place that shows `word`."""
    with repl.changed:
        row = max(row for row in range(repl.screen.lines) if word in repl.screen.line(row))
        return repl.screen.buffer[row][repl.screen.line(row).index(word)]


def sgr_codes(repl):
    return {int(code) for codes in re.findall(rb"\x1b\[([\d;]+)m", repl.raw) for code in codes.split(b";") if code}


def busy_turn(onefold):
    onefold.write("stats.py", "total = 1\n")
    edit = call("edit_file", path="stats.py", old_text="1", new_text="2")
    steps = [call("read_file", path="stats.py"), edit, bash("seq 100; echo " + "wide" * 80), bash("exit 3")]
    return [Reply("Looking.", steps, thinking="Let me ponder."), Reply(ANSWER, piece=7)]


@pytest.mark.parametrize("columns", [60, 200])
def test_a_turn_is_laid_out_for_the_width(onefold, server, columns):
    server.script = busy_turn(onefold)
    repl = onefold.repl(columns=columns, rows=70)
    shown = re.sub(r"  \d+\.\d s$", "", repl.ask("Go"), flags=re.MULTILINE)
    assert "● read_file stats.py\n" in shown
    assert re.search(r"● edit_file stats.py\n  @@.*\n  -total = 1\n  \+total = 2\n", shown)
    assert re.search(r"● bash seq 100; echo wide\w+…\n  ... 97 more lines\n  98\n  99\n  100\n  wide\w+…\n", shown)
    assert "× bash exit 3\n  [exit status 3]\n\nResult\n\nA bold word, inline code, __init__.py and a link" in shown
    assert "(https://example.com/page)" in shown
    assert re.search(r"• a point .*\n  \w.* first\n1\. " if columns == 60 else r"• a point .* first\n1\. ", shown)
    assert '    return "text"  # **not bold**' in shown
    assert re.search(r" Name +Count\n─+\n 苹果 +3\n\n─+\nThe end\.", shown), shown
    assert cell(repl, "bold word").bold and cell(repl, "Result").bold and not cell(repl, "word,").bold
    assert (cell(repl, "-total").fg, cell(repl, "+total").fg) == ("red", "green")
    assert len({cell(repl, word).fg for word in ("def mean", "values", '"text"')}) == 3
    assert b"\x1b[2;3mLet me ponder." in repl.raw
    # Only the terminal's own red, green, yellow, magenta and cyan, and no background, so that any theme suits.
    assert {code for code in sgr_codes(repl) if code >= 30} <= {31, 32, 33, 35, 36, 39, 49}


def test_no_color_leaves_no_colour(onefold, server):
    server.script = busy_turn(onefold)
    repl = onefold.repl(env={"NO_COLOR": "1"})
    assert "× bash exit 3" in repl.ask("Go")
    type_until(repl, "/he", "/he")
    repl.wait_for("this list")
    assert {code for code in sgr_codes(repl) if code >= 30} <= {39, 49}


def test_a_dumb_terminal_gets_plain_lines(onefold, server):
    server.script = busy_turn(onefold)
    repl = onefold.repl(env={"TERM": "dumb"})
    repl.child.waitnoecho()
    assert "The end." in repl.ask("Go")
    assert not re.search(rb"\x1b\[[\d;]*[A-Km]", repl.raw)  # no cursor movement, erasing or style


def test_a_dumb_terminal_shows_a_draft_that_was_typed_during_the_turn(onefold, server):
    server.script = [Reply("Late", delay=600)]
    repl = onefold.repl(env={"TERM": "dumb"})
    repl.child.waitnoecho()
    repl.submit("Go")
    server.wait_for_requests(1)
    type_until(repl, "next task\x03", "sonnet-4-6 ❯ next task")


def test_in_a_pipe_the_answer_is_plain_markdown_and_progress_goes_to_stderr(onefold, server):
    server.script = busy_turn(onefold)
    run = onefold.run(stdin="/help", env={"PYTHONIOENCODING": "utf-8"})
    assert server.requests[0].texts("user")[-1] == "/help"
    assert run.stdout == ANSWER + "\n"
    assert "> edit_file stats.py" in run.stderr and "+total = 2" in run.stderr
    assert "\x1b" not in run.stderr


def test_text_shows_while_it_streams(onefold, server):
    gate = threading.Event()
    server.script = [Reply("A **first** line\nand an unfinished" + " one" * 9, gate=gate)]
    repl = onefold.repl()
    repl.submit("Go")
    repl.wait_for(r"^A first line\nand an unfinished.*\n. Answering \(\d+ s\)\nclaude-sonnet-4-6 · context")
    gate.set()
    shown = repl.wait_for_prompt()
    assert shown.count("unfinished") == 1
    assert "Answering" not in shown


def test_a_running_command_shows_its_time_and_its_latest_lines(onefold, server):
    server.script = [bash("seq 50; until test -e stop; do sleep 0.05; done")]
    repl = onefold.repl()
    repl.submit("Go")
    repl.wait_for(r"^. bash seq 50.* \([1-9]\d* s\)\n  45\n(.*\n){4}  50\n")
    onefold.write("stop")
    shown = repl.wait_for_prompt()
    assert re.search(r"^● bash seq 50.*  \d+\.\d s\n  ... 46 more lines\n  47\n", shown, re.MULTILINE)
    assert "  45" not in shown


def test_the_status_line_has_model_context_cost_and_sandbox(onefold, server):
    server.script = [Reply("Hello.", usage=Usage(input=50_000, output=0))]
    repl = onefold.repl(env={"MODEL_PRICES": "claude-sonnet-4-6=2/10", "MODEL_WINDOWS": "claude-sonnet-4-6=200000"})
    sandbox = re.search(r"sandbox: (\S+)|no sandbox", repl.text)
    repl.ask("Go")
    repl.wait_for(rf"^claude-sonnet-4-6 · context 50\.0k \(25%\) · \$0\.1000 · {sandbox[1] or sandbox[0]}$")


def test_a_long_reply_is_only_appended(onefold, server):
    lines = [f"line number {number}" for number in range(150)]
    server.script = [Reply("\n".join(lines), piece=9, pace=0.003)]
    repl = onefold.repl(rows=20)
    assert re.findall(r"line n.*", repl.ask("Go")) == lines
    assert not re.search(rb"\x1b\[([23]J|[\d;]*H|\?1049h)", repl.raw)  # no clearing, homing or other screen
    assert not re.search(rb"(\x1b\[1A\x1b\[2K){6}", repl.raw)  # the cursor climbs only over the few live lines


def test_output_follows_a_resize_in_the_middle_of_a_turn(onefold, server):
    gate = threading.Event()
    server.script = [Reply("before\n", [bash("true")], gate=gate), "word " * 60]
    repl = onefold.repl(columns=200)
    repl.submit("Go")
    repl.wait_for("Writing a tool call")
    repl.resize(62, 20)
    gate.set()
    shown = repl.wait_for_prompt()
    assert re.findall("^word.*", shown, re.MULTILINE) == [" ".join(["word"] * 12)] * 5
    assert shown.count("before") == 1
    type_until(repl, "a draft", "draft")
    repl.resize(120, 30)
    type_until(repl, " goes on", "❯ a draft goes on")
    assert repl.text.count("a draft") == 1


def test_escape_codes_and_markup_are_inert_wherever_they_come_from(onefold, server):
    onefold.write("file.txt", f"file{HOSTILE}\n")
    onefold.write("name\x1b[2J.txt")
    steps = [
        bash(f"cat file.txt; sleep 0.3; : 'command{HOSTILE}'"),
        call("write_file", path="new.txt", content=f"diff{HOSTILE}\n"),
        call("read_file", path=f"path{HOSTILE}"),
    ]
    text = f"text{HOSTILE} *&#27;[2J*\n```python\ncode{HOSTILE}\n```\n|a|\n|-|\n|cell{HOSTILE}|"
    server.script = [Reply(text, steps, thinking=f"thought{HOSTILE}", piece=3, pace=0.002)]
    repl = onefold.repl(columns=200)
    shown = repl.ask("Go") + repl.ask("/diff") + repl.ask("!cat file.txt; ls")
    type_until(repl, "@nam", "@nam")
    repl.wait_for(r"name\\x1b\[2J")
    for source in ("file", "command", "diff", "path", "text", "code", "cell", "thought"):
        assert source + r"\x1b[2J\x1b]0;title\x07\x1b]52;c;aGk=\x07\x9b1A[bold]tag[/bold]:smile:" in shown
    assert not re.search(rb"\x1b\[2J|\x1b\]|\x07|\xc2\x9b", repl.raw)


@pytest.mark.parametrize(
    "reply",
    [
        "Some **bold** prose with `code` in it.\n\n" * 5000,
        "```c\n/* never closed\n" + "int x = 1; /* a comment that ends on its line */\n" * 4000,
        "| a | b |\n|---|---|\n" + ("| " + "cell " * 20 + "| two |\n") * 2000,
        "word " * 40_000,
        "~" * 200_000 + "`",
        "[*_" * 70_000,
    ],
    ids=["prose", "code", "table", "one line", "tildes", "brackets"],
)
@pytest.mark.timeout(120)  # each takes a second or two, and would take many minutes if the cost were quadratic
def test_a_reply_of_200_kb_is_rendered_whole(agent, reply):
    terminal = agent.Terminal(screen := io.StringIO())
    for start in range(0, len(reply), 20):
        terminal(agent.Delta("text", reply[start : start + 20]))
    terminal(agent.Delta("text", "\nThe end."))
    terminal(agent.TurnEnded("done"))
    assert len(screen.getvalue()) > len(reply) * 0.7
    assert screen.getvalue().count("The end.") == 1


def test_a_turn_that_starts_while_the_screen_is_loading_draws_on_the_same_console(agent):
    class Slow(io.StringIO):
        def isatty(self):
            time.sleep(0.1)  # so that the second thread arrives meanwhile
            return True

    terminal = agent.Terminal(Slow())
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: terminal.markdown, range(2))
    assert first is second and first.console is terminal.console
