"""The delegate tool, and subagent files."""

import os
import signal
import threading
lazy import resource

import pytest
from editor import Editor
from harness import KEY, finish
from hooking import list_hooks, marked, marks
from loopback import Http, wait_until
from sandboxes import answer, each_sandbox, linux_only, running, use
from script import Error, Reply, Usage, bash, call, read, write
from terminal import CTRL_C

pytestmark = linux_only
REVIEWER = (
    "---\nname: reviewer\ndescription: Use when: code is to be reviewed\ntools: Read, Edit\nmodel: {}\n---\nBe harsh.\n"
)


def delegate(task="Look", **more):
    return call("delegate", task=task, **more)


def is_helpers(request):
    return "You are a helper" in request.system


def play(server, own, helpers):
    """Each helper takes the same steps."""
    steps = iter(own)

    def reply(request):
        if not is_helpers(request):
            return next(steps, "Done.")
        return helpers[len({part.position for part in request.of_kind("call")})]

    server.script = reply


def test_only_the_answer_returns_from_a_fresh_context(onefold, server, wire):
    onefold.write("a.txt", "the details")
    play(server, [delegate("What is in it?")], [read("a.txt"), "It is fine."])
    assert onefold.run("-p", "The person's words").code == 0
    _, first, second, last = server.requests
    assert "The person's words" not in first.text and first.texts("user")[-1].endswith("What is in it?")
    assert set(first.tools) == {"bash", "read_file", "web_search", "web_fetch"}
    assert (second.results, last.results) == (["the details"], ["It is fine."])
    assert "the details" not in last.text


@each_sandbox
def test_a_helper_changes_nothing_and_cannot_delegate(onefold, server, sandbox):
    use(onefold, sandbox)
    tries = [bash("echo x > a.txt"), write("b.txt"), delegate(), bash("touch c.txt", access="outside"), bash("echo ok")]
    play(server, [delegate(), write("own.txt")], [tries, "No luck."])
    assert onefold.run("-p", "Go").code == 0
    _, written, nested, outside, echoed = server.requests[2].results
    assert "Unknown tool" in written and "Unknown tool" in nested and "read-only" in outside and echoed == "ok"
    assert [path.name for path in onefold.work.iterdir()] == ["own.txt"]


def test_secrets_deep_in_the_project_are_hidden_from_it_too(onefold, server):
    use(onefold, "bubblewrap")
    onefold.write("services/api/.env", "DB_PASSWORD=hunter2hunter2\n")
    play(server, [delegate()], [bash("rev services/api/.env"), "Seen."])
    onefold.run("-p", "Go")
    [shown] = server.requests[2].results
    assert "The sandbox hides"[::-1] in shown and "2retnuh" not in shown


def test_eight_work_side_by_side_and_their_cost_counts(onefold, server):
    together = threading.Barrier(8, timeout=30)
    paid = Usage(1000, 0)
    own = [Reply(calls=[delegate(f"Part {number}") for number in range(8)], usage=paid), Reply("Done.", usage=paid)]
    echo = lambda request: Reply(request.texts("user")[-1], before=together.wait, usage=paid)  # noqa: E731
    play(server, own, [bash("true"), echo])
    run = onefold.run("-p", "Go", "--json", env={"MODEL_PRICES": "claude-sonnet-4-6=1/0"})
    assert server.requests[-1].results == [f"Part {number}" for number in range(8)]
    replies = run.of_type("Reply")
    assert sum(reply["aside"] for reply in replies) == 16
    assert f"${sum(reply['cost'] for reply in replies):.4f}" in run.of_type("TurnEnded")[0]["summary"]


def test_helpers_share_the_turns_cost_limit(onefold, server):
    steps = [Reply(calls=[bash(f"echo {number}")], usage=Usage(100_000, 0)) for number in range(50)]
    play(server, [[delegate("One"), delegate("Two")]], steps)
    run = onefold.run("-p", "Go", "--max-cost", "1", env={"MODEL_PRICES": "claude-sonnet-4-6=1/0"})
    assert run.code == 3 and 10 <= len(server.requests) - 1 <= 11


def test_another_provider_can_answer_and_its_failure_is_only_a_result(onefold, server, serve):
    other = serve(["From the other.", Error(402, "No money")])
    env = {"OTHER_API_KEY": KEY, "OTHER_BASE_URL": f"{other.url}/v1"}
    answered, failed = onefold.results(delegate(model="other/b"), delegate("Again", model="other/b"), env=env)
    assert (answered, other.requests[0].model) == ("From the other.", "b")
    assert failed.startswith("The helper gave no answer: other reports no credit")
    assert onefold.run("-p", "Hi", env={"MODEL_ID": None}).code == 0 and len(other.requests) == 2


def test_its_steps_nest_in_the_trace(onefold, server, sink):
    play(server, [[delegate("One"), delegate("Two")]], [bash("echo hi"), "Found."])
    onefold.run("-p", "Go")
    [root] = sink.roots
    assert [span.type for span in sink.children(root)] == ["generation", "tool", "tool", "generation"]
    for tool in sink.children(root)[1:3]:
        [helper] = sink.children(tool)
        assert (helper.type, helper.input, helper.output) == ("agent", tool.input["task"], "Found.")
        assert [span.type for span in sink.children(helper)] == ["generation", "tool", "generation"]
    assert len({(span.trace_id, span.attributes["session.id"]) for span in sink.spans}) == 1
    assert [message["role"] for message in sink.children(root)[-1].input] == ["tool", "tool"]


@pytest.mark.parametrize("count", [1, 4])
def test_ctrl_c_stops_them_all(onefold, server, count):
    play(server, [[delegate(f"Part {number}") for number in range(count)]], [bash("sleep 1000; true"), "Never."])
    repl = onefold.repl()
    repl.submit("Go")
    wait_until(lambda: running(onefold).count("sleep 1000") == count)
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    assert "sleep 1000" not in running(onefold) and len(server.requests) == 1 + count
    assert "Done." in repl.ask("Next")


def test_a_signal_and_an_editor_stop_it_too(onefold, server):
    play(server, [delegate(), delegate()], [Reply("Never finished", fault="stall")])
    process = onefold.start("-p", "Go")
    server.wait_for_requests(2)
    process.send_signal(signal.SIGINT)
    assert finish(process).code == 130
    session = Editor(onefold).new_session()
    prompting = session.begin("Go")
    server.wait_for_requests(4)
    session.cancel()
    assert prompting.result(30).stop_reason == "cancelled"


@pytest.mark.parametrize("count", [1, 2])
def test_its_questions_reach_the_person(onefold, server, site, count):
    page = site({"/": Http(200, "<p>Hello</p>")})
    play(server, [[delegate(f"Part {n}") for n in range(count)]], [call("web_fetch", url=page.url), "Read."])
    repl = onefold.repl()
    repl.submit("Go")
    for _ in range(count):
        assert "for a helper?" in answer(repl, "y")
    repl.wait_for_prompt()
    assert [request.results for request in server.requests].count(["Hello"]) == count


def test_without_a_terminal_the_refusal_names_the_flag(onefold, server, site):
    play(server, [delegate()], [call("web_fetch", url=site().url), "Refused."])
    onefold.run("-p", "Go")
    assert "--allow-network" in server.requests[2].results[0]


def test_the_persons_guard_holds_but_a_helper_is_no_session_of_theirs(onefold, server):
    guard = "if grep -q forbidden; then echo 'Not that' >&2; exit 2; fi"
    moments = {event: marks(onefold, event) for event in ("SessionStart", "UserPromptSubmit", "Stop", "SessionEnd")}
    list_hooks(onefold, PreToolUse=guard, **moments)
    play(server, [delegate()], [bash("echo forbidden"), "Blocked."])
    onefold.run("-p", "Go")
    assert "Not that" in server.requests[2].results[0]
    assert marked(onefold) == list(moments)


def test_continue_resumes_the_persons_conversation_and_undo_is_whole(onefold, server):
    play(server, [write("a.txt"), delegate(), write("b.txt")], [bash("cat a.txt"), "Seen."])
    onefold.run("-p", "Go")
    assert "Deleted a.txt, b.txt" in onefold.repl("--continue").ask("/undo")


@pytest.mark.parametrize(
    ("named", "used"),
    [("inherit", "claude-sonnet-4-6"), ("haiku", "claude-sonnet-4-6"), ("claude-opus-4-6", "claude-opus-4-6")],
)
def test_a_subagent_file_gives_its_words_tools_and_model(onefold, server, named, used):
    onefold.write(".claude/agents/review.md", REVIEWER.format(named))
    play(server, [delegate(agent="reviewer"), delegate(agent="nobody")], ["Harsh."])
    run = onefold.run("-p", "Go")
    own, helpers, _, last = server.requests
    assert "- reviewer: Use when: code is to be reviewed" in own.system and "Be harsh" not in own.system
    assert (helpers.model, list(helpers.tools)) == (used, ["read_file"]) and helpers.system.endswith("Be harsh.")
    assert "Use one of: reviewer" in last.results[-1] and "1 subagent" in run.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
def test_the_persons_own_file_in_any_form(onefold, server, encoding):
    text = REVIEWER.format("haiku").replace("Be harsh.", "请严格审查代码，并且指出所有的问题。").replace("\n", "\r\n")
    onefold.write(onefold.home / ".claude/agents/review.md", text.encode(encoding))
    play(server, [delegate(model="reviewer")], ["Harsh."])
    onefold.run("-p", "Go", env={"ANTHROPIC_DEFAULT_HAIKU_MODEL": "small-one"})
    assert server.requests[1].model == "small-one" and "请严格审查代码" in server.requests[1].system


def usual_limit():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def test_sixteen_helpers_fit_the_usual_limit_of_open_files(onefold, server):
    rounds = iter(range(3))

    def reply(request):
        if "You are a helper" in request.system:
            return Reply(request.results[-1], delay=2) if request.of_kind("call") else bash("echo fine")
        number = next(rounds)
        return [call("delegate", task=f"Part {number}.{part}") for part in range(16)] if number < 2 else "Done."

    server.script = reply
    run = onefold.run("-p", "Go", preexec_fn=usual_limit)
    results = [part.text for part in server.requests[-1].of_kind("result")]
    assert (run.code, results) == (0, ["fine"] * 32)


def test_finished_helpers_leave_no_descriptors(onefold, server):
    seen = []

    def reply(request):
        if "You are a helper" in request.system:
            return "Seen." if request.of_kind("call") else bash("true")
        seen.append(len(os.listdir(f"/proc/{process.pid}/fd")))
        return call("delegate", task=f"Part {len(seen)}") if len(seen) < 12 else "Done."

    server.script = reply
    process = onefold.start("-p", "Go")
    finish(process)
    assert seen[-1] - seen[2] < 5


def test_it_can_read_the_parents_temporary_files(onefold, server):
    play(server, [bash("echo the-diff > $TMPDIR/x.diff"), delegate()], [read("$TMPDIR/x.diff"), "Read."])
    onefold.run("-p", "Go")
    assert server.requests[3].results == ["the-diff\n"]


def test_a_helper_is_not_asked_for_a_plan(onefold, server):
    play(server, [delegate()], ["Found."])
    assert onefold.run("-p", "Go").code == 0
    [request] = filter(is_helpers, server.requests)
    assert "propose a plan" not in request.text
