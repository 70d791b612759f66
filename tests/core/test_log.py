"""The conversation's file: what it holds, and resuming from it after kills, torn lines and a full disk.

ONEFOLD_TEST_KILLS=200 sets how often the agent is killed.
"""

import json
import os
import random
import stat
import sys
import threading
import time
from pathlib import Path
lazy import resource

import pytest
from extending import extend
from harness import MODELS, finish
from isolation import WINDOWS
from script import Reply, bash, call
from transcript import WIRES

VERSION_1 = Path(__file__).parents[1] / "support/logs/version-1.jsonl"
KILLS = int(os.environ.get("ONEFOLD_TEST_KILLS", 20))

posix = pytest.mark.skipif(WINDOWS, reason="runs POSIX commands in a sandbox")


def logs(onefold):
    return sorted(onefold.data.glob("conversations/*/*.jsonl"), key=os.path.getmtime)


def records(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n") if line]


@posix
def test_thought_action_and_observation_are_written_privately_as_they_happen(onefold, server):
    so_far = []
    last = Reply("It said hi.", before=lambda: so_far.extend(records(logs(onefold)[0])))
    onefold.results(Reply("I look.", [bash("echo hi")], thinking="Where?"), last)
    [log] = logs(onefold)
    by_type = {record["type"]: record for record in so_far}
    assert so_far[0]["version"] == 1 and by_type["Reply"]["thinking"] == "Where?"
    assert by_type["ToolStarted"]["arguments"] == {"command": "echo hi"} and by_type["ToolResult"]["text"] == "hi"
    assert [record["type"] for record in records(log)[len(so_far) :]] == ["Reply", "TurnEnded"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (log, log.parent)] == [0o600, 0o700]

    shown = onefold.run("--replay", log.stem, wire=None).stdout
    assert all(text in shown for text in ("Run the scripted steps.", "Where?", "echo hi", "It said hi."))
    assert len(server.requests) == 2


def test_a_resumed_conversation_sends_the_same_prefix_although_its_instructions_changed(onefold, server, wire):
    onefold.write("AGENTS.md", "The old rule.")
    onefold.results(Reply(calls=[bash("true")], thinking=None if wire == "chat" else "Signed"))
    onefold.write("AGENTS.md", "The new rule.")
    assert onefold.run("-p", "More", "--continue").code == 0
    assert server.requests[2].extends(server.requests[1])


def test_a_conversation_is_chosen_by_id_or_from_a_list(onefold, server):
    for task in ("About apples", "About pears"):
        onefold.run("-p", task)
    apples, pears = logs(onefold)
    assert onefold.run("-p", "By id", "--resume", apples.stem[-6:]).code == 0
    assert "apples" in server.requests[-1].text and "pears" not in server.requests[-1].text
    assert onefold.run("-p", "Elsewhere", "--resume", pears.stem, cwd=onefold.outside).code == 2
    repl = onefold.repl()
    repl.submit("/resume")
    repl.wait_for("Number, filter or id")
    repl.send("pears")
    repl.wait_for(f"Enter: {pears.stem}")
    repl.send("\r")
    assert f"Resumed {pears.stem}" in repl.wait_for_prompt()
    repl.ask("From the list")
    assert "pears" in server.requests[-1].text and "apples" not in server.requests[-1].text


def test_a_version_1_log_opens_whole(onefold, server, agent, wire):
    written = records(VERSION_1)
    events = [agent.to_json(event) for event in agent.read_log(VERSION_1)]
    assert [{key: event[key] for key in record} for event, record in zip(events, written, strict=True)] == written
    onefold.run("-p", "Make the folder")
    VERSION_1.copy(logs(onefold)[0])
    assert onefold.run("-p", "And now?", "--continue").code == 0
    text = server.requests[-1].text
    assert "the port is 8123" in text and "你好" in text and "A turn to undo" not in text


def test_a_newer_log_is_refused_and_left_alone(onefold):
    onefold.run("-p", "Hi")
    [log] = logs(onefold)
    log.write_bytes(newer := log.read_bytes().replace(b'"version": 1', b'"version": 2'))
    run = onefold.run("-p", "More", "--continue")
    assert run.code == 2 and "newer Onefold" in run.stderr and log.read_bytes() == newer


def test_a_torn_line_costs_only_itself(onefold, server):
    server.script = ["One\u2028line\x85still", "A reply that is torn 中文"]
    onefold.run("-p", "First")
    onefold.run("-p", "Second", "--continue")
    [log] = logs(onefold)
    log.write_bytes(log.read_bytes()[: log.read_bytes().index("中".encode()) + 1])
    for task in ("Third", "Fourth"):
        assert onefold.run("-p", task, "--continue").code == 0
    assert server.requests[-1].texts("assistant") == ["One\u2028line\x85still", "Done."]
    first, second, stopped, *later = server.requests[-1].texts("user")[1:]
    assert [first, second, *later] == ["First", "Second", "Third", "Fourth"] and "was stopped" in stopped


def test_a_log_folds_with_any_one_line_missing(agent):
    events = list(agent.read_log(VERSION_1))
    for gap in range(len(events)):
        conversation = agent.Conversation()
        for event in events[:gap] + events[gap + 1 :]:
            conversation.apply(event)
        made = [made.id for reply in conversation.messages for made in getattr(reply, "calls", [])]
        answered = [result.id for result in conversation.messages if isinstance(result, agent.ToolResult)]
        assert sorted(answered) == sorted(made)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_full_disk_gives_one_warning_and_the_log_catches_up(onefold, server):
    def leave_room(room):
        limit = logs(onefold)[0].stat().st_size + room
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    look = [call("read_file", path=".", limit=number) for number in (1, 2, 3)]
    server.script = [Reply(calls=look[:1], before=lambda: leave_room(10)), look[1], look[2]]
    server.fallback = Reply("Done.", before=lambda: leave_room(10**9))
    process = onefold.start("-p", "Look")
    run = finish(process)
    assert run.code == 0 and run.stderr.count("The log cannot be written") == 1
    assert sum(record["type"] == "ToolResult" for record in records(logs(onefold)[0])) == 3


def test_continue_passes_over_a_log_that_a_full_disk_left_empty(onefold, server):
    onefold.run("-p", "The real one")
    logs(onefold)[0].with_name("empty.jsonl").touch()
    assert onefold.run("-p", "More", "--continue").code == 0 and "The real one" in server.requests[-1].text


def test_two_agents_in_one_folder_keep_separate_logs_and_cannot_share_one(onefold, server):
    gate = threading.Event()
    server.script = [Reply("Slow answer", gate=gate)]
    first = onefold.start("-p", "The first")
    server.wait_for_requests(1)
    sharing = onefold.run("-p", "Mine too", "--continue")
    assert sharing.code == 2 and "open in another Onefold" in sharing.stderr
    assert onefold.run("-p", "The second").code == 0
    gate.set()
    assert finish(first).code == 0
    tasks = [[record["text"] for record in records(log) if record["type"] == "TurnStarted"] for log in logs(onefold)]
    assert sorted(tasks) == [["The first"], ["The second"]]


NOTICES_FROM_THREADS = '''
from concurrent.futures import ThreadPoolExecutor

@tool
def chatter(context: Context):
    """Give notices from several threads."""
    with ThreadPoolExecutor(8) as threads:
        return len(list(threads.map(context.notice, map(str, range(2000)))))
'''


def test_events_from_several_threads_are_each_logged_once(onefold, server):
    extend(onefold, NOTICES_FROM_THREADS)
    server.script = [call("chatter"), "Done."]
    assert onefold.run("-p", "Chatter").code == 0
    (log,) = logs(onefold)
    noticed = [record["text"] for record in records(log) if record["type"] == "Notice"]
    assert sorted(filter(str.isdigit, noticed)) == sorted(map(str, range(2000)))


@pytest.mark.timeout(120 + 20 * KILLS)
@posix
def test_kills_at_random_points_lose_nothing_that_was_shown_and_run_nothing_twice(onefold, server):
    """Each launch resumes the conversation, and dies a random moment after a random one of its events."""
    chance, shown = random.Random(9), {}

    def script(request):
        if "Finish now" in request.text:
            return "Done."
        return Reply(calls=[bash(f"echo {len(server.requests)}{side} | tee -a ran.txt") for side in "ab"])

    onefold.run("-p", "Start")
    server.script = script
    for number in range(KILLS):
        api = WIRES[number % 3]
        process = onefold.start("-p", f"Task {number}", "--continue", "--json", "--model", MODELS[api], wire=api)
        lines = [process.stdout.readline() for _ in range(chance.randrange(1, 22))]
        time.sleep(chance.random() ** 3 / 100)
        assert process.poll() is None, process.stderr.read()
        process.kill()
        process.wait()
        events = [json.loads(line) for line in [*lines, *process.stdout] if line.endswith(b"\n")]
        shown |= {event["id"]: event["text"] for event in events if event["type"] == "ToolResult"}
    assert onefold.run("-p", "Finish now", "--continue").code == 0
    sent = {part.id: part.text for part in server.requests[-1].of_kind("result")}
    assert shown and shown.items() <= sent.items()
    ran = onefold.read("ran.txt").split()
    called = {part.arguments["command"].split()[1]: sent[part.id] for part in server.requests[-1].calls}
    assert len(ran) == len(set(ran))
    assert all(called[name] == name or "may have taken effect" in called[name] for name in ran)
