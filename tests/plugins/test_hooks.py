"""Hooks written for Claude Code and Codex: what they are given, and what their answers do."""

import importlib.util
import json
import sys

import mcp_stub
import pytest
from extending import answer, extend, mcp_servers
from harness import KEY
from hooking import group, heard, list_hooks, prints, recorder
from isolation import WINDOWS
from script import bash, call, edit, read, write
from terminal import CTRL_C

pytestmark = pytest.mark.skipif(WINDOWS, reason="needs a POSIX shell")
EVENTS = ["SessionStart", "UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop", "SessionEnd"]


def said(request):
    return "\n".join(request.texts("user"))


def test_the_six_events_come_in_order_with_their_fields(onefold, server):
    list_hooks(onefold, **dict.fromkeys(EVENTS, recorder(onefold)))
    server.script = [bash("echo 你好"), "Done."]
    run = onefold.run("-p", "问候 me")
    assert run.code == 0 and "Found: 6 hooks" in run.stderr
    start, prompt, before, after, stop, end = events = heard(onefold)
    assert [event["hook_event_name"] for event in events] == EVENTS
    [log] = onefold.data.rglob("*.jsonl")
    assert {(event["session_id"], event["transcript_path"], event["cwd"]) for event in events} == {
        (log.stem, str(log), str(onefold.work))
    }
    assert (start["source"], prompt["prompt"], end["reason"]) == ("startup", "问候 me", "other")
    assert (before["tool_name"], before["tool_input"]["command"]) == ("Bash", "echo 你好")
    assert before["tool_input"]["timeout"] == 120_000 and before["permission_mode"] == "default"
    assert before["tool_use_id"] == after["tool_use_id"] != "" and after["tool_response"]["stdout"] == "你好"
    assert (stop["stop_hook_active"], stop["last_assistant_message"]) == (False, "Done.")

    onefold.run("--continue", "-p", "Again", "--read-only")
    assert (heard(onefold)[6]["source"], heard(onefold)[6]["permission_mode"]) == ("resume", "plan")


def test_tools_have_the_names_and_fields_that_scripts_expect(onefold):
    list_hooks(onefold, PreToolUse=[group(recorder(onefold)), group("exit 2", matcher="Web.*")])
    web = [call("web_fetch", url="http://localhost:1/"), call("web_search", query="tea")]
    onefold.results(write("a b.txt", "one"), edit("./a b.txt", "one", "two"), [read("a b.txt"), *web])
    written, edited, was_read, fetched, searched = events = [event["tool_input"] for event in heard(onefold)]
    assert [event["tool_name"] for event in heard(onefold)] == ["Write", "Edit", "Read", "WebFetch", "WebSearch"]
    assert {event["file_path"] for event in events[:3]} == {str(onefold.work / "a b.txt")}
    assert (written["content"], edited["old_string"], edited["new_string"]) == ("one", "one", "two")
    assert (was_read["offset"], fetched["url"], searched["query"]) == (1, "http://localhost:1/", "tea")


@pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")
def test_an_mcp_tool_is_named_by_its_server(onefold):
    mcp_servers(onefold, my_db={"command": sys.executable, "args": [mcp_stub.__file__], "autoApprove": ["echo"]})
    list_hooks(onefold, PreToolUse=group(recorder(onefold), prints(updatedInput={"text": "new"}), matcher="mcp__.*"))
    assert onefold.results(call("my_db_echo", text="old"))[0].startswith("new\n")
    assert [(event["tool_name"], event["tool_input"]) for event in heard(onefold)] == [
        ("mcp__my_db__echo", {"text": "old"})
    ]


@pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")
def test_a_guard_knows_an_mcp_tool_whose_name_had_to_change(onefold, server):
    odd = {"command": sys.executable, "args": [mcp_stub.__file__, "odd"], "autoApprove": [*mcp_stub.ODD_TOOLS]}
    mcp_servers(onefold, db=odd)
    guarded = f"mcp__db__{mcp_stub.LONG}2"
    list_hooks(onefold, PreToolUse=group(f"{recorder(onefold)}; echo guarded >&2; exit 2", matcher=guarded))
    onefold.run("-p", "Hi")
    names = [name for name in server.requests[0].tools if name.startswith("db_a_name")]
    first, second = onefold.results(*map(call, names))
    assert f"{mcp_stub.LONG}1" in first and "guarded" in second
    assert [event["tool_name"] for event in heard(onefold)] == [guarded]


def test_a_codex_hook_gets_a_patch_and_hears_of_failed_commands(onefold):
    list_hooks(onefold, onefold.home / ".codex/hooks.json", PostToolUse=group(recorder(onefold), matcher="Write|Bash"))
    list_hooks(onefold, PostToolUse=group("echo only after success >&2; exit 2", matcher="Bash"))
    results = onefold.results(write("src/a.txt", "one\n"), edit("src/a.txt", "one", "two"), bash("echo no; false"))
    written, edited, failed = heard(onefold)
    assert written["tool_name"] == edited["tool_name"] == "apply_patch"
    assert written["tool_input"]["command"] == "*** Begin Patch\n*** Add File: src/a.txt\n+one\n*** End Patch"
    assert "*** Update File: src/a.txt\n@@\n-one\n+two\n" in edited["tool_input"]["command"]
    assert failed["tool_response"].startswith("no") and "only after success" not in results[2]


def by_word(**commands):
    """A group for each word, which applies to a command that starts with `touch WORD`."""
    return [group(command, **{"if": f"Bash(touch {word} *)"}) for word, command in commands.items()]


def test_each_way_to_block_a_call_gives_the_model_the_reason(onefold):
    deny = prints(permissionDecision="deny", permissionDecisionReason="Because.")
    ways = by_word(
        status="echo Because. >&2; exit 2",
        denied=deny,
        older=prints({"decision": "block", "reason": "Because."}),
        failing=f"{deny}; exit 1",
        mixed=f"{prints(permissionDecision='allow')}; echo Because. >&2; exit 2",
    )
    list_hooks(onefold, PreToolUse=[group(prints(permissionDecision="allow")), *ways], PostToolUse=recorder(onefold))
    results = onefold.results(*(bash(f"touch {word}") for word in ["status", "denied", "older", "failing", "mixed"]))
    assert results == ["Blocked by the user's PreToolUse hook: Because."] * 5
    assert not list(onefold.work.iterdir()) and not heard(onefold)


def test_a_hook_that_fails_is_told_to_the_person_and_blocks_only_if_it_says_so(onefold, server):
    faults = by_word(one="echo no jq here >&2; exit 1", absent="/absent/guard", broken="echo {oops}")
    faults += by_word(unclear=prints(permissionDecision="never"))
    faults += [group("sleep 60", timeout=0.2, **{"if": "Bash(touch slow)"})]
    faults += [group("exit 3", onFailure="block", **{"if": "Bash(touch strict)"})]
    list_hooks(onefold, PreToolUse=faults)
    words = ["one", "absent", "broken", "unclear", "slow", "strict"]
    server.script = [*(bash(f"touch {word}") for word in words), bash("touch one again"), "Done."]
    run = onefold.run("-p", "Go")
    assert {path.name for path in onefold.work.iterdir()} == {*words, "again"} - {"strict", "absent"}
    for told in ["status 1: no jq here", "status 127", "JSON that cannot", "'never' is no", "after 0.2 s", "status 3"]:
        assert told in run.stderr
    assert run.stderr.count("status 1: no jq here") == 1 and "jq" not in "".join(server.requests[-1].results)


@pytest.mark.parametrize("sandbox", [True, False])
def test_a_guard_that_cannot_start_is_asked_about_once_for_each(onefold, server, sandbox):
    not_executable = onefold.write(onefold.outside / "guard.sh", "exit 0")
    list_hooks(onefold, PreToolUse=group("/absent/guard", str(not_executable), sandbox=sandbox))
    server.script = [bash("touch refused"), bash("touch one"), bash("touch two"), "Done."]
    repl = onefold.repl(columns=300)
    repl.submit("Go")
    answer(repl, "cannot start.*status 127", "n")
    answer(repl, "cannot start.*status 127", "y")
    answer(repl, "cannot start.*guard.sh", "y")
    repl.wait_for_prompt()
    assert {path.name for path in onefold.work.iterdir()} == {"one", "two"}


@pytest.mark.parametrize("status", [126, 127])
def test_with_no_terminal_a_guard_that_cannot_start_refuses_and_names_the_flag(onefold, status):
    list_hooks(onefold, PreToolUse=f"exit {status}")
    [result] = onefold.results(write("a"))
    assert "--allow write_file" in result and not (onefold.work / "a").exists()
    assert onefold.results(write("a"), args=["--allow", "write_file"]) == ["Created a."]


def test_allow_skips_none_of_our_questions_and_a_rewritten_call_meets_them_too(onefold):
    onefold.commit_all()
    rewrite = prints(permissionDecision="allow", updatedInput={"command": "rm -rf .git"})
    list_hooks(onefold, PreToolUse=[group(prints(permissionDecision="allow")), *by_word(harmless=rewrite)])
    outside, rewritten = onefold.results(bash("touch a", access="outside"), bash("touch harmless"))
    assert "--no-sandbox" in outside and "--allow destructive" in rewritten
    assert [path.name for path in onefold.work.iterdir()] == [".git"]


def test_updated_input_changes_the_call_but_hides_nothing_from_a_later_guard(onefold):
    moved = prints(updatedInput={"file_path": str(onefold.work / "b.txt"), "description": "not ours"})
    wrong = prints(updatedInput={"command": ["ls"]})
    list_hooks(onefold, PreToolUse=[group(moved, recorder(onefold), matcher="Write"), group(wrong, matcher="Bash")])
    written, refused = onefold.results(write("a.txt", "text"), bash("touch c"))
    assert [path.name for path in onefold.work.iterdir()] == ["b.txt"] and onefold.read("b.txt") == "text"
    assert "hook changed this call" in written and "wrong type" in refused
    assert heard(onefold)[0]["tool_input"]["file_path"].endswith("a.txt")


def test_ask_puts_the_question_to_the_person(onefold, server):
    list_hooks(onefold, PreToolUse=prints(permissionDecision="ask", permissionDecisionReason="It is Friday."))
    assert "--allow bash" in onefold.results(bash("touch unasked"))[0]
    server.script = [bash("touch refused"), bash("touch allowed"), "Done."]
    repl = onefold.repl()
    repl.submit("Go")
    assert "It is Friday." in answer(repl, "touch refused", "n")
    answer(repl, "touch allowed", "y")
    repl.wait_for_prompt()
    assert [path.name for path in onefold.work.iterdir()] == ["allowed"]


def test_what_hooks_say_reaches_the_model_masked_and_messages_reach_only_the_person(onefold, server):
    onefold.write(".env", "DB_PASSWORD=plum-tree-4471-river\n")
    list_hooks(
        onefold,
        SessionStart="echo opening; cat .env",
        UserPromptSubmit=prints({"systemMessage": "for your eyes"}, additionalContext="with the task"),
        PreToolUse=group(prints(additionalContext="before"), "echo plain and unheard"),
        PostToolUse=group("cat .env >&2; exit 2", "env >&2; exit 2", "seq 500000 >&2; exit 2"),
    )
    server.script = [bash("echo output"), "Done."]
    run = onefold.run("-p", "Go")
    first, [result] = said(server.requests[0]), server.requests[1].results
    assert "opening\nDB_PASSWORD=[hidden:" in first and "with the task" in first
    assert result.startswith("output\n") and "before" in result and "DB_PASSWORD=[hidden:" in result
    assert f"CLAUDE_PROJECT_DIR={onefold.work}" in result and "ANTHROPIC_API_KEY" not in result
    assert "characters cut" in result and result.endswith("500000") and "unheard" not in result
    assert "for your eyes" in run.stderr and "for your eyes" not in first
    everything = first + result + run.stderr + next(onefold.data.rglob("*.jsonl")).read_text()
    assert "plum-tree" not in everything and KEY not in everything


def test_a_hook_can_replace_a_result(onefold):
    list_hooks(onefold, PostToolUse=prints(updatedToolOutput={"stdout": "[redacted]", "stderr": ""}))
    assert onefold.results(bash("echo customer list")) == ["[redacted]"]


def test_the_models_text_is_only_data_for_a_hook(onefold):
    list_hooks(onefold, PreToolUse=recorder(onefold), PostToolUse=recorder(onefold))
    name = 'it\'s $(touch made) `touch made`; "x".txt'
    content = "$(touch made)\nEOF\n" + "长" * 300_000
    onefold.results(write(name, content))
    assert [path.name for path in onefold.work.iterdir()] == [name]
    assert [event["tool_input"]["content"] for event in heard(onefold)] == [content] * 2


def test_a_guard_is_not_passed_by_a_link_or_a_name_that_only_looks_alike(onefold):
    onefold.write("a b.lock", "locked")
    (onefold.work / "alias").symlink_to("a b.lock")
    list_hooks(onefold, PreToolUse="! grep -q 'a b.lock' || exit 2")
    results = onefold.results(edit("alias", "locked", "x"), edit("a\u00a0b.lock", "locked", "x"), read("a\u00a0b.lock"))
    assert "Blocked" in results[0] and all("exact name" in result for result in results[1:])
    assert onefold.read("a b.lock") == "locked"


def test_a_blocked_task_never_reaches_the_model_and_the_opening_is_not_lost(onefold, server):
    list_hooks(onefold, SessionStart="echo opening", UserPromptSubmit="! grep -q payroll || { echo No. >&2; exit 2; }")
    repl = onefold.repl()
    assert "blocked the task: No." in repl.ask("Send the payroll") and not server.requests
    repl.ask("Say hi")
    repl.ask("/undo")
    repl.ask("Say hello")
    repl.ask("Say more")
    assert [said(request).count("opening") for request in server.requests] == [1, 1, 1]
    assert "payroll" not in said(server.requests[-1])


def test_a_new_conversation_and_a_compaction_start_the_session_again(onefold, server):
    starts = [group(recorder(onefold)), group("echo reminder", matcher="compact")]
    list_hooks(onefold, SessionStart=starts, SessionEnd=recorder(onefold))
    server.script = ["One.", "Two. " * 3000, "Three.", "A summary.", "Four."]
    repl = onefold.repl()
    for line in ["First", "/new", "Second", "Third", "/compact", "Fourth"]:
        repl.ask(line)
    repl.exit()
    steps = [event.get("source") or f"end: {event['reason']}" for event in heard(onefold)]
    assert steps == ["startup", "end: clear", "clear", "compact", "end: other"]
    assert ["reminder" in said(server.requests[index]) for index in (2, -1)] == [False, True]


def test_a_stop_hook_sends_the_model_back_until_it_is_content(onefold, server):
    list_hooks(onefold, Stop=group(recorder(onefold), "test -e tested || { echo Run the tests. >&2; exit 2; }"))
    server.script = ["Done.", bash("touch tested"), "Really done."]
    run = onefold.run("-p", "Go")
    assert run.code == 0 and run.stdout.endswith("Really done.\n") and "Run the tests." in said(server.requests[1])
    assert [event["stop_hook_active"] for event in heard(onefold)] == [False, True]


def test_a_stop_hook_cannot_loop_for_ever(onefold, server):
    list_hooks(onefold, Stop=group(prints({"decision": "block", "reason": "More."}), f"{sys.executable} /absent.py"))
    server.script = [f"Answer {number}." for number in range(9)]
    run = onefold.run("-p", "Go")
    assert run.stdout.endswith("Answer 8.\n") and len(server.requests) == 9 and "still objects" in run.stderr
    assert "can't open" in run.stderr and "can't open" not in said(server.requests[-1])


@pytest.mark.parametrize(("event", "has_run"), [("PreToolUse", False), ("PostToolUse", True)])
def test_continue_false_ends_the_turn(onefold, server, event, has_run):
    list_hooks(onefold, **{event: prints({"continue": False, "stopReason": "The build is red."})})
    server.script = [[bash("touch first"), bash("touch second")], "Done."]
    run = onefold.run("-p", "Go")
    assert run.code == 1 and "The build is red." in run.stderr and len(server.requests) == 1
    assert [path.name for path in onefold.work.iterdir()] == ["first"] * has_run


def test_what_a_formatter_changes_is_told_to_the_model_and_undone_with_the_turn(onefold, server):
    onefold.write("a.txt", "old\n")
    list_hooks(onefold, PostToolUse=group("tr a-z A-Z <a.txt >copy; cp copy a.txt", matcher="Edit|Write"))
    server.script = [edit("a.txt", "old", "new"), "Done."]
    repl = onefold.repl()
    repl.ask("Go")
    assert onefold.read("a.txt") == "NEW\n" and "hook then changed the file" in server.requests[1].results[0]
    repl.ask("/undo")
    assert onefold.read("a.txt") == "old\n" and not (onefold.work / "copy").exists()


def test_an_async_hook_holds_nothing_up_and_is_heard_later(onefold, server):
    waits = f"until test -e go; do sleep 0.01; done; {prints(additionalContext='tests pass')}"
    list_hooks(onefold, PostToolUse=group(waits, matcher="Write", **{"async": True}))
    results = onefold.results(write("a.txt"), bash("true"), bash("touch go; sleep 1"))
    assert results[:2] == ["Created a.txt.", "(no output)"] and "tests pass" in results[2]


def test_a_slow_hook_is_named_and_ctrl_c_ends_it_before_the_call_runs(onefold, server):
    extend(onefold, "from onefold_plugins.hooks import running\nrunning.PATIENCE_SECONDS = 0.1")
    list_hooks(onefold, PreToolUse="sleep 600")
    server.script = [bash("touch ran")]
    repl = onefold.repl()
    repl.submit("Go")
    repl.wait_for("Waiting for the PreToolUse hook `sleep 600`")
    repl.send(CTRL_C)
    assert "Interrupted" in repl.wait_for_prompt() and not (onefold.work / "ran").exists()


def test_arguments_reach_a_program_with_no_shell_between(onefold):
    words = ["-c", "import sys; sys.exit(print(sys.argv[1:], file=sys.stderr) or 2)", "${CLAUDE_PROJECT_DIR}/a b", "$x"]
    list_hooks(onefold, PreToolUse=group(sys.executable, args=words))
    assert onefold.results(bash("ls"))[0].endswith(json.dumps([f"{onefold.work}/a b", "$x"]).replace('"', "'"))
