"""The prompt in a real terminal: editing, pasting, history, completion and commands."""

import re
import shlex
import threading

import pytest
from keys import CTRL_A, CTRL_E, CTRL_J, CTRL_O, CTRL_R, CTRL_U, CTRL_Z, pause, type_until
from loopback import Http, wait_until
from script import bash, call
from terminal import BACKSPACE, CTRL_C, CTRL_D, DOWN, ENTER, ESCAPE, LEFT, TAB, UP, Terminal


def send_draft(repl, server):
    """Press Enter, as a person would after a paste, and return the message that the model gets."""
    pause()
    repl.ask("")
    return server.requests[-1].texts("user")[-1]


def hold_up_trace(sink):
    """Keep /trace busy. Gives an event that is set once it waits, and one that lets it go on."""
    asked, gate, projects = threading.Event(), threading.Event(), sink.routes["/api/public/projects"]
    sink.routes["/api/public/projects"] = lambda request: asked.set() or (gate.wait() and projects)
    return asked, gate


def test_an_empty_line_and_a_mistyped_command_reach_no_model(onefold, server):
    repl = onefold.repl()
    repl.send(ENTER)
    pause()
    assert "Did you mean /model?" in repl.ask("/modle")
    assert "/help lists them" in repl.ask("/zzz")
    assert repl.text.count("❯") == 3
    assert not server.requests
    repl.ask("/etc/hosts is a path, so this is a task")
    assert len(server.requests) == 1


def test_what_is_typed_before_the_line_editor_has_loaded_is_kept(onefold, server):
    repl = onefold.repl(wait=False)
    repl.wait_for("❯")
    repl.send(f"你好 therx{BACKSPACE}e{ENTER}")
    repl.wait_for("Done")
    assert server.requests[0].texts("user")[-1] == "你好 there"
    assert repl.text.count("你好 ther") == 1


@pytest.mark.parametrize("silent", [False, True])
def test_the_provider_is_reached_before_the_first_task_and_its_answer_does_not_matter(onefold, server, silent):
    server.routes["/v1/models"] = lambda request: (not silent or server.closed.wait()) and Http(500, "It is down")
    repl = onefold.repl()
    assert wait_until(lambda: server.log)[0].path == "/v1/models"
    assert "Done." in repl.ask("Hi")
    assert "It is down" not in repl.text and len(server.requests) == 1


def test_a_task_typed_while_a_command_is_busy_is_sent_and_shown_once(onefold, server, sink):
    asked, gate = hold_up_trace(sink)
    repl = onefold.repl()
    repl.ask("First")
    repl.submit("/trace")
    assert asked.wait(30)
    repl.send(f"你好 therx{BACKSPACE}e{ENTER}")
    gate.set()
    repl.wait_for("Done")
    assert server.requests[1].texts("user")[-1] == "你好 there"
    assert repl.text.count("你好 ther") == 1


def test_ctrl_c_stops_a_command_that_is_busy(onefold, sink):
    asked, _ = hold_up_trace(sink)
    repl = onefold.repl()
    repl.ask("First")
    repl.submit("/trace")
    assert asked.wait(30)
    repl.send(CTRL_C)
    assert re.fullmatch(r"Log: \S+\s*\S*\nInterrupted\n", repl.wait_for_prompt())


def test_ctrl_z_suspends_at_the_prompt_but_not_in_a_command(onefold, server, sink):
    asked, gate = hold_up_trace(sink)
    shell = Terminal(["/bin/sh", "-i"], onefold.environment({"TERM": "xterm", "PS1": "shell$ "}), str(onefold.work))
    onefold.terminals.append(shell)
    shell.wait_for(r"shell\$")
    shell.ask(shlex.join(onefold.command([])))
    shell.ask("First")
    shell.submit("/trace")
    assert asked.wait(30)
    shell.send(CTRL_Z)
    gate.set()
    shell.wait_for(r"/traces/(?s:.*)shell\$")  # the prompt gets the key
    assert shell.child.getecho()
    shell.ask("fg")
    assert "Done." in shell.ask("Second")
    type_until(shell, CTRL_D, "shell$ ")


def test_help_lists_every_command_and_key_within_60_columns(onefold, agent):
    lines = onefold.repl(columns=60).ask("/help").strip().split("\n")
    names = [*agent.COMMANDS, *"/again /back /allow /check /fork /export /keep /rate /jobs".split(), *agent.KEYS]
    assert [line[: len(name)] for line, name in zip(lines, names, strict=True)] == names


def test_there_are_three_ways_to_a_new_line(onefold, server):
    repl = onefold.repl()
    type_until(repl, f"one{CTRL_J}two{ESCAPE}{ENTER}three \\", "three \\")
    pause()
    type_until(repl, ENTER, "  ")
    type_until(repl, "four", "four")
    assert send_draft(repl, server) == "one\ntwo\nthree\nfour"


@pytest.mark.parametrize("bracketed", [True, False])
def test_a_paste_stays_one_editable_message(onefold, server, bracketed):
    repl = onefold.repl()
    for pasted in ("first line\r\tindented\r\rlast\r", "![picture](a.png)\rlast\r"):
        before = len(server.requests)
        (repl.paste if bracketed else repl.send)(pasted)
        repl.wait_for("last")
        type_until(repl, f"{BACKSPACE}, edited", "last, edited")
        assert len(server.requests) == before
        ups = pasted.count("\r") - 1
        type_until(repl, f"{UP * ups}{CTRL_A}See: ", "❯ See: ")
        type_until(repl, f"{DOWN * ups}{CTRL_E}", "edited")
        assert send_draft(repl, server) == "See: " + pasted.replace("\r", "\n").rstrip() + ", edited"


def test_chinese_is_edited_by_character_with_the_real_cursor_in_place(onefold, server):
    repl = onefold.repl()
    start = repl.screen.cursor.x
    for keys, before in [
        ("你好世界", "你好世界"),
        (LEFT * 2, "你好"),
        ("新", "你好新"),
        (BACKSPACE, "你好"),
        ("啊", "你好啊"),
    ]:
        type_until(repl, keys, f"❯ {before}")
        assert repl.screen.cursor.x == start + 2 * len(before)
    assert send_draft(repl, server) == "你好啊世界"


def test_history_outlives_the_program_and_can_be_searched(onefold, server):
    repl = onefold.repl()
    repl.ask("rename the widget")
    repl.ask(f"my key is {onefold.environment()['ANTHROPIC_API_KEY']}")
    repl.ask("something else")
    assert repl.exit() == 0
    assert "sk-dummy" not in (onefold.data / "history").read_text()
    assert (onefold.data / "history").stat().st_mode & 0o077 == 0

    repl = onefold.repl()
    pause()
    type_until(repl, UP, "something else")
    repl.send(f"{CTRL_R}widg")
    repl.wait_for("❯ rename the widget")
    repl.send(ENTER)
    repl.wait_until(lambda: "search" not in repl.text, "the end of the search")
    assert send_draft(repl, server) == "rename the widget"


def test_tab_completes_commands_models_and_paths(onefold, server):
    server.models = ["claude-sonnet-4-6", "claude-opus-5-6"]
    onefold.write("src/deep/报告 2026.md", "the contents of the report")
    repl = onefold.repl()
    for typed, offered, completed in [
        ("/comp", "/compact", "/compact"),
        ("/model opu", "claude-opus-5-6", "/model claude-opus-5-6"),
        ("Read @sr", "src/", "Read @src/"),
        ("Read @报告", "2026.md", 'Read @"src/deep/报告 2026.md"'),
    ]:
        type_until(repl, CTRL_U, "❯ ")
        type_until(repl, typed, f"❯ {typed}")
        repl.wait_for(offered)
        pause()
        type_until(repl, TAB, f"❯ {completed}")
    type_until(repl, " please", "please")
    send_draft(repl, server)
    assert "the contents of the report" in server.requests[0].text


def test_the_model_picker_keeps_the_draft(onefold, server):
    server.models = ["claude-sonnet-4-6", "claude-opus-5-6"]
    repl = onefold.repl()
    type_until(repl, "half a thought", "thought")
    for keys, model in [(ESCAPE, "claude-sonnet-4-6"), (f"opus{ENTER}", "claude-opus-5-6")]:
        type_until(repl, CTRL_O, "> ")
        type_until(repl, keys, f"{model} ❯ half a thought")
    assert send_draft(repl, server) == "half a thought"
    assert server.requests[0].model == "claude-opus-5-6"


def test_your_own_command_runs_unconfined_and_is_shared(onefold, server):
    repl = onefold.repl()
    shown = repl.ask(f"!touch {onefold.outside}/mine; echo $((6 * 7)); exit 3")
    assert shown.split("\n")[:2] == ["42", "[exit status 3]"]
    assert (onefold.outside / "mine").exists()
    assert "Type a command" in repl.ask("!")
    assert "56" in repl.ask("！echo $((7 * 8))")
    assert not server.requests
    repl.ask("！它打印了什么？")
    assert "exit status 3.]\n42" in server.requests[0].text


def test_plan_mode_cannot_write_until_it_is_switched_off(onefold, server):
    repl = onefold.repl()
    if "no sandbox" in repl.text:
        pytest.skip("needs a sandbox")
    onefold.write("notes.txt", "readable")
    steps = [bash("cat notes.txt; touch by-shell"), call("write_file", path="by-tool", content="x"), "Over."]
    repl.ask("/plan")
    assert repl.cursor_line.endswith("(plan) ❯ ")
    server.script = steps
    repl.ask("Try")
    assert "readable" in server.requests[1].results[0]
    assert [path.name for path in onefold.work.iterdir()] == ["notes.txt"]
    assert "off" in repl.ask("/plan")
    server.script = steps
    repl.ask("Try again")
    assert sorted(path.name for path in onefold.work.iterdir()) == ["by-shell", "by-tool", "notes.txt"]


def test_new_forgets_the_conversation(onefold, server):
    repl = onefold.repl()
    repl.ask("Remember the walrus")
    repl.ask("/new")
    repl.ask("What do you remember?")
    assert "walrus" in server.requests[0].text
    assert "walrus" not in server.requests[1].text


def test_ctrl_c_clears_the_draft_and_exit_leaves_the_terminal_as_it_was(onefold, server):
    repl = onefold.repl()
    type_until(repl, "never mind", "mind")
    type_until(repl, CTRL_C, "❯ ")
    repl.submit("exit")
    assert repl.wait() == 0
    assert not server.requests
    assert repl.child.getecho()
    assert not repl.screen.cursor.hidden
    assert repl.raw.rfind(b"\x1b[?2004l") > repl.raw.rfind(b"\x1b[?2004h")


def test_keys_typed_while_a_plug_in_loads_are_kept_and_its_words_are_not_erased(onefold, server):
    waiting = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.01)\nprint('Plug-in ready')\n"
    onefold.write(onefold.config / "tools/slow.py", waiting)
    repl = onefold.repl(wait=False)
    repl.wait_for("❯")
    repl.send("early words\r")
    onefold.write("go")
    assert server.wait_for_requests(1).texts("user")[-1] == "early words"
    repl.wait_for("Done")
    assert repl.lines[0] == "Plug-in ready" and repl.text.count("Onefold ") == 1


def test_ctrl_c_ends_a_start_that_hangs(onefold):
    # In short sleeps, as Python holds back a signal that comes just as one begins until it is over.
    hanging = "import time\nopen('begun', 'w').close()\nwhile True:\n    time.sleep(0.05)\n"
    onefold.write(onefold.config / "tools/slow.py", hanging)
    repl = onefold.repl(wait=False)
    wait_until((onefold.work / "begun").exists)
    repl.send(CTRL_C)
    assert repl.wait() == 130 and "❯" not in repl.text


def test_another_agents_name_for_a_command_leads_to_ours(onefold):
    assert "Did you mean /undo?" in onefold.repl().ask("/rewind")
