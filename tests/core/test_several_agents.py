"""Agents share a process, each in its own folder, and a call from another thread cancels a turn."""

import json
import subprocess
import threading
from pathlib import Path

import pytest
from extending import extend, plug_in
from loopback import wait_until
from sandboxes import each_shell, flags_for, linux_only, running, use
from script import Error, Reply, bash, call, read, write

LAUNCHER = """
import json, os, sys, threading
from agent import Agent, Model, load_plug_ins, load_settings, parse_flags, run_turn, to_json

agents, printing = {}, threading.Lock()

def report(name, record):
    with printing:
        print(json.dumps([name, record]), file=sys.__stdout__, flush=True)

def create(name, url):
    flags = parse_flags(["-C", name, "--allow", "project-tools", *sys.argv[1:]])
    agent = agents[name] = Agent(load_settings(flags, {**os.environ, "ANTHROPIC_BASE_URL": url}))
    agent.listeners.append(lambda event: report(name, to_json(event)))
    load_plug_ins(agent.context)
    agent.start_plug_ins()
    agent.model = Model(agent.settings, agent.settings.get("MODEL_ID"))

def turn(name, text):
    ended = run_turn(agents[name], text)
    report(name, {"type": "Returned", "outcome": ended.outcome, "answer": ended.answer})

for order, name, text in map(json.loads, sys.stdin):
    if order == "create":
        create(name, text)
    elif order == "turn":
        threading.Thread(target=turn, args=(name, text), daemon=True).start()
    else:
        getattr(agents[name], order)()
    report(name, {"type": order})
for agent in agents.values():
    agent.close()
os._exit(0)
"""
TOOLS = '''
    import threading
    from agent import Context, run_bash, safe_path

    BOTH = threading.Barrier(2, timeout=30)

    class Visits(list):
        pass

    @tool
    def meet(context: Context, word: str) -> list:
        """Wait until the other agent is in this tool too."""
        context.state(Visits).append(word)
        BOTH.wait()
        found = [safe_path("note.txt").read_text(), run_bash("cat note.txt"), *context.state(Visits)]
        BOTH.wait()
        return found

    @tool
    def shell(command: str) -> str:
        """Run a command."""
        return run_bash(command)

    @tool(timeout=2)
    def hurried(command: str = "") -> str:
        """Run a command, or else block for good."""
        return run_bash(command) if command else threading.Event().wait()
'''
SLEEP = "sleep 654"


class Remote:
    """One agent of the launcher's, with a folder and a model server of its own."""

    def __init__(self, process, heard, folder, server):
        self.process, self.heard, self.folder, self.server = process, heard, folder, server
        folder.mkdir(exist_ok=True)
        self.order("create", server.url)

    def events(self, kind):
        assert self.process.poll() is None, "the launcher has ended"
        return [event for name, event in list(self.heard) if (name, event["type"]) == (self.folder.name, kind)]

    def order(self, order, text=""):
        earlier = len(self.events(order))
        self.process.stdin.write(json.dumps([order, self.folder.name, text]).encode() + b"\n")
        self.process.stdin.flush()
        wait_until(lambda: self.events(order)[earlier:])

    def begin(self, *steps):
        self.server.script = steps
        self.order("turn", "Run the scripted steps.")

    def end(self):
        """The outcome and answer of the latest turn."""
        [returned] = wait_until(lambda: self.events("Returned")[len(self.events("turn")) - 1 :], 60)
        return returned["outcome"], returned["answer"]

    @property
    def results(self):
        return [event["text"] for event in self.events("ToolResult")]


@pytest.fixture
def launch(onefold, serve):
    """Starts the launcher, and gives the agents in the folders `a` and `b`."""
    plug_in(onefold, "shared", TOOLS)
    onefold.env["PYTHONPATH"] = onefold.program.parent
    onefold.program = onefold.write(onefold.outside / "launcher.py", LAUNCHER)

    def start(flags=("--no-sandbox",)):
        process, heard = onefold.start(*flags, stdin=subprocess.PIPE, stderr=None), []

        def listen():
            for line in process.stdout:
                heard.append(json.loads(line))

        threading.Thread(target=listen, daemon=True).start()
        return [Remote(process, heard, onefold.work / name, serve()) for name in "ab"]

    yield start
    for process in onefold.processes:
        process.stdin.close()
        process.wait(30)


def test_two_agents_work_at_once_each_in_its_own_folder(onefold, launch):
    onefold.write("a/.onefold/tools/own.py", 'from agent import tool\n@tool\ndef own():\n    "Ours."\n    return "yes"')
    a, b = launch()
    for agent, word in ((a, "apple"), (b, "banana")):
        files = [write("note.txt", word), bash("cp note.txt copy.txt"), read("copy.txt")]
        agent.begin([*files, call("meet", word=word), call("own"), read("../a/note.txt")], word)
    for agent, word in ((a, "apple"), (b, "banana")):
        assert agent.end() == ("done", word)
        assert agent.results[2:4] == [word, json.dumps([word] * 3)]
    assert a.results[4:] == ["yes", "apple"]
    assert "Unknown tool own" in b.results[4] and "outside the workdir" in b.results[5]
    assert a.server.requests[0].tools.keys() - b.server.requests[0].tools.keys() == {"own"}

    a.order("undo")
    assert [path.name for path in a.folder.iterdir()] == [".onefold"]
    assert onefold.read("b/note.txt") == onefold.read("b/copy.txt") == "banana"


def cancel_one_of_two(a, b, step, is_waiting):
    """Cancel `a` while it waits in `step` and `b` is in the middle of a reply. Both must be able to go on."""
    gate = threading.Event()
    b.begin(Reply("Not disturbed.", gate=gate))
    a.begin(step)
    wait_until(lambda: is_waiting() and b.events("Delta"), 60)
    a.order("cancel")
    assert a.end()[0] == "interrupted"
    gate.set()
    assert b.end() == ("done", "Not disturbed.")
    a.begin(write("later.txt"), "Going on.")
    assert a.end() == ("done", "Going on.") and (a.folder / "later.txt").exists()


@pytest.mark.parametrize(
    ("step", "event"),
    [(Reply("Half of this", fault="stall"), "Delta"), (Error(429, "Slow down", {"Retry-After": "110"}), "Retrying")],
    ids=["stalled-stream", "retry-wait"],
)
def test_a_call_cancels_a_wait_for_the_model(launch, step, event):
    a, b = launch()
    cancel_one_of_two(a, b, step, lambda: a.events(event))


@linux_only
@each_shell
@pytest.mark.parametrize("tool", ["bash", "shell"], ids=["bash", "plug-in"])
def test_a_call_cancels_a_command_and_ends_its_processes(onefold, launch, sandbox, tool):
    use(onefold, sandbox)
    a, b = launch(flags_for(sandbox))
    calls = [call(tool, command=f"{SLEEP} & {SLEEP}"), write("never.txt")]
    cancel_one_of_two(a, b, calls, lambda: running(onefold).count(SLEEP) == 2)
    assert [result["interrupted"] for result in a.events("ToolResult")] == [True, True, False]
    assert not (a.folder / "never.txt").exists()
    wait_until(lambda: SLEEP not in running(onefold))


def test_a_cancel_outside_a_turn_does_not_reach_the_next(launch):
    a, _ = launch()
    for answer in ("First.", "Second."):
        a.order("cancel")
        a.begin(bash("echo ran"), answer)
        assert a.end() == ("done", answer)


@linux_only
def test_a_plug_in_s_time_limit_holds_off_the_main_thread(onefold, launch):
    a, b = launch()
    a.begin(call("hurried", command=f"touch began; {SLEEP}"), bash("echo next"))
    b.begin(call("hurried"), bash("echo next"))
    for agent in (a, b):
        assert agent.end()[0] == "done"
        assert agent.results == ["hurried timed out after 2 s.", "next"]
    assert (a.folder / "began").exists()
    wait_until(lambda: SLEEP not in running(onefold))


def test_a_thread_that_outlives_its_call_never_gets_another_agent_s_folder(onefold, launch):
    source = '''
        import threading
        from concurrent.futures import ThreadPoolExecutor
        from agent import safe_path

        GO, POOL, JOBS = threading.Event(), ThreadPoolExecutor(), []

        @tool
        def begin():
            """Start a job."""
            JOBS.append(POOL.submit(lambda: GO.wait() and safe_path("report.txt", write=True).write_text("a's")))

        @tool
        def linger():
            """Be in a call while the job runs."""
            GO.set()
            JOBS[0].exception()
    '''
    plug_in(onefold, "jobs", source)
    a, b = launch()
    for agent, name in ((a, "begin"), (b, "linger")):
        agent.begin(call(name))
        assert agent.end()[0] == "done"
    assert not (b.folder / "report.txt").exists()


def test_a_call_cancels_the_wait_for_expected_tools(onefold, launch):
    source = """
        from concurrent.futures import Future

        @hook("start")
        def expect(context):
            context.expect_tools("slow_", lambda: context.notice("Listing") or wait_for(Future()))
    """
    extend(onefold, source)
    a, _ = launch()
    a.begin()
    wait_until(lambda: a.events("Notice"))
    a.order("cancel")
    assert wait_until(lambda: a.events("Returned"), 10)[0]["outcome"] == "interrupted"


@linux_only
def test_a_cancel_ends_a_command_that_a_plug_in_runs_on_its_own_thread(onefold, launch):
    source = '''
        @tool
        def aside(context: Context, command: str):
            """Run a command on another thread."""
            return wait_for(in_background(lambda: context.run_bash(command)))
    '''
    extend(onefold, source)
    a, _ = launch()
    a.begin(call("aside", command=SLEEP))
    wait_until(lambda: SLEEP in running(onefold))
    a.order("cancel")
    assert a.end()[0] == "interrupted"
    wait_until(lambda: SLEEP not in running(onefold), 10)


def test_a_trusted_bundle_outlasts_the_agent_that_loaded_it(onefold, launch):
    late = "lazy from onefold_plugins._late import WORD\n"
    source = f'from agent import tool\n{late}@tool\ndef word():\n    "A word."\n    return WORD'
    program = Path(onefold.env.pop("PYTHONPATH")) / "agent.py"
    program.copy(onefold.outside / "agent.py")
    onefold.write(onefold.outside / "onefold_plugins/words.py", source)
    onefold.write(onefold.outside / "onefold_plugins/_late.py", "WORD = 'here'")
    a, b = launch(["--no-sandbox", "--add-dir", onefold.outside])
    a.order("close")
    b.begin(call("word"))
    assert b.end()[0] == "done" and b.results == ["here"]
