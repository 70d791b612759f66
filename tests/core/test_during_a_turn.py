"""The keyboard while the agent works: further messages, approvals and Ctrl-C."""

import threading

import pytest
from keys import CTRL_J, type_until
from script import Error, Reply, bash, call
from terminal import BACKSPACE, CTRL_C, CTRL_D, ENTER

QUESTION = "Allow? "


def outside(name):
    """A command that always needs approval, and leaves a file if it runs."""
    return bash(f"touch {name}", access="outside")


def wait_for_question(repl):
    repl.wait_until(lambda: repl.cursor_line == QUESTION and repl.row > repl.submitted, "a question")


def answer(repl, text):
    wait_for_question(repl)
    repl.submit(text)


def test_a_line_typed_during_a_turn_joins_at_the_next_step_and_the_rest_is_the_draft(onefold, server):
    gate = threading.Event()
    onefold.write("a.txt", "a")
    server.script = [Reply("Reading it.", [call("read_file", path="a.txt")], gate=gate), "Finished."]
    repl = onefold.repl()
    repl.submit("Begin")
    server.wait_for_requests(1)
    repl.send(f"也改测试x{BACKSPACE}{CTRL_J}")
    repl.wait_for("❯ 也改测试↵")
    repl.send("too")
    repl.wait_for("↵too")
    repl.send(ENTER)
    repl.wait_for("^too$")
    repl.paste("half\r\tdone")
    repl.wait_for("half↵.*done")
    gate.set()
    repl.wait_for("sonnet-4-6 ❯ half\n +done")
    assert server.requests[1].texts("user")[-1] == "也改测试\ntoo"
    assert len(server.requests) == 2


def test_a_command_typed_during_a_turn_runs_after_it(onefold, server):
    gate = threading.Event()
    server.script = [Reply("The answer.", gate=gate)]
    repl = onefold.repl()
    repl.submit("Begin")
    server.wait_for_requests(1)
    repl.send("/cost\r")
    repl.wait_for("❯ /cost")
    gate.set()
    repl.wait_for(r"The answer\.(?s:.*)Total: \$")
    assert len(server.requests) == 1


@pytest.mark.parametrize("keys", ["y\r", "y\ry\ry\r", "\x1b[200~y\ry\r\x1b[201~"], ids=["typed", "pasted", "bracketed"])
def test_keys_from_before_a_question_never_answer_it(onefold, server, keys):
    gate = threading.Event()
    server.script = [Reply(calls=[outside("ran")], gate=gate)]
    repl = onefold.repl()
    repl.submit("Begin")
    server.wait_for_requests(1)
    repl.send(keys)
    gate.set()
    answer(repl, "n")
    assert server.wait_for_requests(2).results == ["The user refused this."]
    assert not (onefold.work / "ran").exists()


def test_lines_pasted_behind_one_answer_do_not_answer_the_next_question(onefold, server):
    server.script = [[outside("first"), outside("second")]]
    repl = onefold.repl()
    repl.submit("Begin")
    wait_for_question(repl)
    repl.send("y\ry\ry\r")
    repl.wait_for("│ touch second")
    answer(repl, "n")
    server.wait_for_requests(2)
    assert [path.name for path in onefold.work.iterdir()] == ["first"]


def test_only_yes_allows_and_a_reason_reaches_the_model_word_for_word(onefold, server):
    replies = ["y", "", "no need, use the cache", "yes but elsewhere", "a better way exists"]
    server.script = [[outside(f"file{number}") for number in range(len(replies) + 1)]]
    repl = onefold.repl()
    repl.submit("Begin")
    for reply in replies:
        answer(repl, reply)
    wait_for_question(repl)
    repl.send(CTRL_D)
    results = server.wait_for_requests(2).results
    assert results[1] == results[5] == "The user refused this."
    assert results[2:5] == [f"The user refused: {reason}" for reason in replies[2:]]
    assert [path.name for path in onefold.work.iterdir()] == ["file0"]


def test_an_approval_shows_the_whole_command_with_its_escape_codes_inert(onefold, server):
    command = "echo harmless \x1b[2K\x1b[1A\r\u202e [red]x[/red] " + "long " * 40 + "\ntouch hidden"
    server.script = [bash(command, access="outside")]
    repl = onefold.repl(columns=60)
    repl.submit("Begin")
    wait_for_question(repl)
    shown = "".join(repl.recent.split())
    assert r"│echoharmless\x1b[2K\x1b[1A\r\u202e[red]x[/red]" + "long" * 40 + "│touchhidden[y]" in shown


def test_ctrl_c_stops_a_turn_wherever_it_is_and_the_next_turn_works(onefold, server):
    places = [
        (Reply("Late", delay=600), "Thinking"),
        (Reply("Half of this text and no more", fault="stall"), "Half of this"),
        (Reply(thinking="Deep in thought, and stuck there", fault="stall", after=4), "Deep in"),
        (Reply(calls=[call("write_file", path="a", content="b" * 500)], fault="stall"), "Writing a tool call"),
        (Error(429, "Slow down", {"Retry-After": "50"}), "s left"),
        ([bash("echo $((6 * 7)); sleep 600"), bash("touch later")], "^  42"),
        (outside("asked"), r"^Allow\?"),
    ]
    repl = onefold.repl()
    for step, sign in places:
        server.script, earlier = [step], len(server.requests)
        repl.submit("Take a while")
        server.wait_for_requests(earlier + 1)
        repl.wait_for(sign)
        repl.send(CTRL_C)
        assert repl.wait_for_prompt().count("Interrupted\n") == 1
        server.script = ["Back again."]
        assert "Back again." in repl.ask("Are you there?")
    assert not list(onefold.work.iterdir())


def test_ctrl_c_stops_your_own_command_and_keeps_its_output(onefold, server):
    repl = onefold.repl()
    repl.submit("!echo $((6 * 7)); sleep 600")
    repl.wait_for("42")
    repl.send(CTRL_C)
    assert repl.wait_for_prompt().startswith("42\nInterrupted")


def test_ctrl_c_stops_compaction_and_the_picker(onefold, server):
    server.script = ["word " * 3000, "word " * 3000, Reply("A summary", delay=600)]
    repl = onefold.repl()
    repl.ask("One")
    repl.ask("Two")
    repl.submit("/compact")
    server.wait_for_requests(3)
    repl.wait_for(r"\(\d+ s\)")
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    repl.submit("/model")
    repl.wait_for("Number, filter or id")
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt()
    assert "Done." in repl.ask("Three")


def test_holding_ctrl_c_down_never_ends_the_program(onefold, server):
    server.script = lambda request: "Alive." if "Still" in request.texts("user")[-1] else bash("sleep 600")
    repl = onefold.repl()
    for _ in range(3):
        repl.submit("Take a while")
        for _ in range(60):
            repl.send(CTRL_C)
            server.closed.wait(0.004)
        type_until(repl, "x", "x")
        type_until(repl, BACKSPACE, "❯ ")
    assert "Alive." in repl.ask("Still there?")
    assert "Traceback" not in repl.text


def test_a_task_given_with_p_can_ask_and_be_stopped(onefold, server):
    server.script = [outside("ran"), Reply("Never", delay=600)]
    repl = onefold.repl("-p", "Begin", wait=False)
    answer(repl, "y")
    server.wait_for_requests(2)
    repl.send(CTRL_C)
    assert repl.wait() == 130
    assert (onefold.work / "ran").exists()
    assert repl.child.getecho()
    assert not repl.screen.cursor.hidden


@pytest.mark.parametrize(("line", "is_told"), [("What is this?", True), ("/retry", False)])
def test_a_stopped_request_does_not_pass_for_part_of_the_next(onefold, server, line, is_told):
    server.script = [Reply("Never finished", fault="stall"), "Done.", "Done."]
    repl = onefold.repl()
    repl.submit("Delete the tests")
    repl.wait_for("Never")
    repl.send(CTRL_C)
    repl.wait_for("Interrupted")
    repl.wait_for_prompt()
    repl.ask(line)
    repl.ask("More")
    assert server.requests[-1].text.count("The last request was stopped") == is_told


def test_a_yes_may_come_from_an_input_method_but_a_condition_refuses(onefold, server):
    replies = ["ｙ", "y。", "是", "好的。", "可以的", "不可以", "yes but not there"]
    server.script = [*(outside(number) for number in range(len(replies))), "Finished."]
    repl = onefold.repl()
    repl.submit("Go")
    for reply in replies:
        answer(repl, reply)
    repl.wait_for("Finished.")
    assert sorted(path.name for path in onefold.work.iterdir()) == list("01234")
