"""--check and /check: a turn that changed files ends only when the command passes."""

from editor import Editor
from sandboxes import answer, each_shell, flags_for, linux_only, use
from script import bash, write
from terminal import CTRL_C

pytestmark = linux_only
CHECK = "grep -x right a.txt || { echo 'a.txt is wrong'; exit 1; }"


def checks_in(run):
    return [not event["error"] for event in run.of_type("ToolResult") if event["name"] == "check"]


@each_shell
def test_a_failure_goes_back_until_the_check_passes(onefold, server, sandbox):
    use(onefold, sandbox)
    server.script = [write("a.txt", "wrong\n"), "Done.", bash("echo right > a.txt"), "Fixed."]
    run = onefold.run("-p", "Go", "--check", CHECK, "--json", *flags_for(sandbox))
    assert (run.code, checks_in(run), len(server.requests)) == (0, [False, True], 4)
    assert CHECK in server.requests[0].text
    assert "a.txt is wrong\n[exit status 1]" in server.requests[2].texts("user")[-1]


def test_the_history_is_whole_on_each_wire_and_after_a_resume(onefold, server, wire):
    server.script = [write("a.txt", "wrong\n"), "Done.", write("a.txt", "right\n"), "Fixed."]
    assert onefold.run("-p", "Go", "--check", CHECK).code == 0
    assert onefold.run("-p", "More", "--continue").code == 0
    assert len(server.requests[-1].results) == 2


def test_a_check_that_never_passes_ends_with_status_3(onefold, server):
    server.script = [*[bash(f"echo {number} > a.txt"), "Done."] for number in range(20)]
    run = onefold.run("-p", "Go", "--check", CHECK, "--json")
    [ended] = run.of_type("TurnEnded")
    assert (run.code, checks_in(run)) == (3, [False] * 6)
    assert "still fails after 6 tries" in ended["detail"]


def test_a_model_that_gives_up_is_not_asked_again_and_its_reason_is_shown(onefold, server):
    server.script = [write("a.txt", "wrong\n"), "Done.", "It cannot pass."]
    run = onefold.run("-p", "Go", "--check", CHECK)
    assert (run.code, run.stdout, len(server.requests)) == (3, "It cannot pass.\n", 3)
    assert "Not done" in run.stderr


def test_taking_the_change_back_does_not_escape_the_check(onefold, server):
    server.script = [write("a.txt", "wrong\n"), "Done.", bash("rm a.txt"), "Done."]
    assert onefold.run("-p", "Go", "--check", CHECK).code == 3


def test_a_turn_that_changed_nothing_is_not_checked(onefold, server):
    server.script = [bash("ls"), "Nothing to do."]
    run = onefold.run("-p", "Look", "--check", "false", "--json")
    assert (run.code, checks_in(run)) == (0, [])


def test_the_check_runs_in_the_sandbox(onefold, server):
    use(onefold, "bubblewrap")
    server.script = [write("a.txt"), "Done."]
    assert onefold.run("-p", "Go", "--check", f"touch {onefold.outside}/mark").code == 3
    assert not (onefold.outside / "mark").exists()


def test_without_a_sandbox_it_asks_and_a_no_is_not_a_pass(onefold, server):
    use(onefold, "none")
    server.script = [write("a.txt"), "Done."]
    run = onefold.run("-p", "Go", "--check", "true")
    assert run.code == 3 and "could not run" in run.stderr and "--no-sandbox" in run.stderr
    server.script = [write("b.txt"), "Done."]
    repl = onefold.repl("--check", "true")
    repl.submit("Go")
    answer(repl, "y")
    repl.wait_for("Passed")


def test_a_blank_check_is_refused(onefold):
    run = onefold.run("-p", "Go", "--check", " ")
    assert run.code == 2 and "--check needs a command" in run.stderr


def test_the_command_sets_shows_and_clears_it_and_retry_is_still_held_to_it(onefold, server):
    repl = onefold.repl()
    assert "No check is set" in repl.ask("/check")
    assert "passes: test -f b.txt" in repl.ask('/check "test -f b.txt"')
    server.script = [write("a.txt"), "Done.", "No."]
    assert "still fails" in repl.ask("Go")
    assert "check test" not in repl.ask("Why?")
    server.script = [write("c.txt"), "Done.", "No.", "Really no.", write("b.txt"), "Now."]
    assert "still fails" in repl.ask("Try")
    assert "Passed" in repl.ask("/retry")
    assert "No check is set" in repl.ask("/check off")


def test_ctrl_c_stops_a_check(onefold, server):
    server.script = [write("a.txt"), "Done."]
    repl = onefold.repl("--check", "echo be''gun; sleep 100")
    repl.submit("Go")
    repl.wait_for("begun")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    assert "Interrupted" in repl.recent and "Done." in repl.ask("Next")


def test_it_is_a_step_in_the_trace_and_in_an_editor(onefold, server, sink):
    server.script = [write("a.txt", "right\n"), "Done."]
    assert onefold.run("-p", "Go", "--check", CHECK).code == 0
    assert [span.name for span in sink.of_type("tool")] == ["write_file", "check"]
    server.script = [write("b.txt"), "Done."]
    session = Editor(onefold).new_session()
    session.prompt("/check true")
    assert session.prompt("Go") == "end_turn"
    assert [(call["kind"], call["status"]) for call in session.calls][-1] == ("execute", "completed")


def test_a_change_in_an_added_folder_is_checked(onefold, server):
    server.script = [bash(f"echo broken > {onefold.outside}/lib.py"), "Done."]
    run = onefold.run("-p", "Go", "--check", "false", "--add-dir", onefold.outside)
    assert (onefold.outside / "lib.py").exists() and run.code == 3
    server.script = [bash(f"cat {onefold.outside}/lib.py"), "Done."]
    assert onefold.run("-p", "Only look", "--check", "false", "--add-dir", onefold.outside).code == 0
