"""Commands, flags, settings and hooks do what docs/plug-in-api.md says."""

import json

import pytest
from extending import answer, extend, plug_in
from harness import KEY
from loopback import wait_until
from script import Error, call, edit, read, write
from terminal import TAB

TRUST = ["--allow", "project-tools"]


def hooked(onefold, name, body, file="extra"):
    """Write a plug-in with one hook, whose body is one line."""
    return extend(onefold, f'@hook("{name}")\ndef hooked(context, *given):\n    {body}', file)


def notices(run):
    return [event["text"] for event in run.of_type("Notice")]


def compacted(onefold, server):
    """Hold a conversation and compact it. Returns the terminal, and what the compaction showed."""
    server.script = ["word " * 3000, "Second."]
    repl = onefold.repl(columns=300)
    repl.ask("Talk about pelicans")
    repl.ask("Go on")
    return repl, repl.ask("/compact")


# --- Commands


def test_a_command_is_listed_completed_and_run(onefold, server):
    source = '''
        @command
        def ask_about(context, argument):
            """put a question"""
            return f"Tell me about {argument}."

        @command
        def shout(context, argument):
            """say it louder"""
            context.safe_path("shouted.txt", write=True).write_text(argument)
            context.notice(argument.upper())

        @command
        def stumble(context, argument):
            """go wrong"""
            return 1 / 0
    '''
    extend(onefold, source)
    repl = onefold.repl()
    assert ["/ask-about", "put a question"] in [line.split(maxsplit=1) for line in repl.ask("/help").splitlines()]
    assert "ZeroDivisionError" in repl.ask("/stumble") and "Traceback" not in repl.text
    assert "TWO WORDS" in repl.ask("/shout  two words ") and server.requests == []

    repl.send("/ask-a")
    repl.wait_for("/ask-about +put a question")
    repl.send(TAB)
    repl.wait_until(lambda: repl.cursor_line.endswith("/ask-about"), "the completion")
    assert "Done." in repl.ask(" sea birds")
    assert server.requests[0].texts("user")[-1] == "Tell me about sea birds."
    repl.ask("/undo")
    assert onefold.read("shouted.txt") == "two words"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ('@command\ndef undo(context, argument):\n    "ours"', "/undo is already taken (built in)"),
        ('@command\ndef quit(context, argument):\n    "ours"', "/quit is already taken (built in)"),
        ('@command\ndef first(context, argument):\n    "ours"', "/first is already taken"),
        ('@command\ndef Loud(context, argument):\n    "ours"', "must be lower-case"),
        ("@command\ndef bare(context, argument): ...", "needs a docstring"),
        ('flag("-d")', "must look like --some-name"),
        ('@hook("before_lunch")\ndef early(context): ...', "one of: project_files"),
        ("@hook\ndef start(context): ...", '@hook("NAME")'),
    ],
)
def test_a_bad_registration_skips_its_whole_plug_in(onefold, source, reason):
    extend(onefold, '@command\ndef first(context, argument):\n    "theirs"', "earlier")
    others = '@tool\ndef own():\n    "Ours."\n@hook("start")\ndef greet(context):\n    tell("Greetings")\n'
    path = extend(onefold, others + source)
    run = onefold.run("--tool", "own")
    assert f"Skipped the plug-in {path}" in run.stderr and reason in run.stderr
    assert "Unknown tool own" in run.stderr and "Greetings" not in run.stderr


# --- Flags and settings

DEPTH = '''
    flag("--max-depth", type=int, default=1, help="how far to dig")

    @tool
    def depth(context: Context):
        """Give the flag's value."""
        return context.settings.flags.max_depth
'''


def test_a_flag_has_a_value_a_default_and_a_line_in_the_help(onefold):
    extend(onefold, DEPTH)
    assert onefold.run("--tool", "depth").stdout == "1\n"
    assert onefold.run("--max-depth", "7", "--tool", "depth").stdout == "7\n"
    assert "how far to dig" in onefold.run("--help").stdout
    wrong = onefold.run("--max-depth", "far", "--tool", "depth")
    assert wrong.code == 2 and "invalid int value" in wrong.stderr


def test_a_flag_cannot_replace_a_built_in_one(onefold):
    extend(onefold, 'flag("--read-only", action="store_false")')
    run = onefold.run("--read-only", "--tool", "write_file", "path=a", "content=x")
    assert run.stderr.count("Skipped a plug-in's flag --read-only") == 1
    assert "This is read-only mode" in run.stderr and not (onefold.work / "a").exists()


def test_a_project_s_flag_exists_only_once_the_project_is_trusted(onefold):
    extend(onefold, DEPTH, project=True)
    assert onefold.run("--max-depth=7", *TRUST, "--tool", "depth").stdout == "7\n"
    run = onefold.run("--max-depth=7", "--tool", "depth")
    assert run.code == 2 and "not trusted" in run.stderr and "unrecognized arguments: --max-depth" in run.stderr


@pytest.mark.parametrize("project", [False, True], ids=["own", "project"])
def test_a_declared_pair_of_settings_is_listed_and_is_no_gateway(onefold, serve, project):
    tracker = serve()
    onefold.env |= {"TRACKER_BASE_URL": tracker.url, "TRACKER_API_KEY": KEY[::-1]}
    assert "Provider tracker" in onefold.run("--doctor").stdout
    tracker.log.clear()

    extend(onefold, 'setting("TRACKER_BASE_URL", "TRACKER_API_KEY")', project=project)
    report = onefold.run("--doctor", *TRUST).stdout
    assert f"TRACKER_BASE_URL: {tracker.url}, from the environment" in report
    assert f"TRACKER_API_KEY: (set, {len(KEY)} characters)" in report
    assert "Provider tracker" not in report and not tracker.log


# --- Hooks


def test_the_hooks_of_a_run_come_in_order(onefold, server):
    source = """
        @hook("settings")
        def choose(context):
            return context.settings.adding("the plug-in", {"COLOUR": "teal"}).with_model("claude-haiku-5-5")

        @hook("start")
        def start(context):
            tell(f"> start {context.settings.get('COLOUR')}")

        @hook("attach")
        def attach(context, task):
            yield UserMessage(f"A note on {task}, with {context.settings.get('ANTHROPIC_API_KEY')}")

        @hook("event")
        def event(context, event):
            if isinstance(event, Reply):
                tell(f"> reply {event.text}")

        @hook("close")
        def close(context):
            tell("> close")
    """
    extend(onefold, source)
    server.script = ["One.", "Two."]
    onefold.run("-p", "pelicans")
    assert server.requests[0].model == "claude-haiku-5-5"
    assert server.requests[0].texts("user")[-2:] == ["A note on pelicans, with [hidden:ANTHROPIC_API_KEY]", "pelicans"]
    told = [line for line in onefold.run("--continue", "-p", "More").stderr.splitlines() if line.startswith("> ")]
    assert told == ["> start teal", "> reply One.", "> reply Two.", "> close"]


def test_before_call_changes_or_refuses_a_call_in_the_order_of_loading(onefold):
    hooked(onefold, "before_call", 'return given[1] | {"path": "b"} if given[1]["path"] == "a" else None', "first")
    source = """
        @hook("before_call")
        def guard(context, name, arguments):
            if name == "write_file":
                raise Refusal(f"Leave {arguments['path']} alone.")
    """
    extend(onefold, source, "second")
    onefold.write("b", "bee")
    onefold.write("c", "sea")
    assert onefold.results(read("a"), read("c"), write("a")) == ["bee", "sea", "Leave b alone."]


def test_before_write_sees_the_change_and_can_refuse_it(onefold):
    hooked(onefold, "before_write", "w, = given; raise Refusal([w.tool, w.path.name, *w[2:4], bool(w.syntax_error)])")
    onefold.write("old.py", "x = 1")
    assert onefold.results(write("new.py", "y = 2"), edit("old.py", "1", "(")) == [
        str(["write_file", "new.py", "", "y = 2", False]),
        str(["edit_file", "old.py", "x = 1", "x = (", True]),
    ]
    assert onefold.read("old.py") == "x = 1" and not (onefold.work / "new.py").exists()


@pytest.mark.parametrize(
    ("summary", "kept"), [("f'Birds: {\"pelicans\" in given[0]}'", "Birds: True"), ("''", "Go on")]
)
def test_summarise_stands_in_for_the_model(onefold, server, summary, kept):
    hooked(onefold, "summarise", f"return {summary}")
    repl, _ = compacted(onefold, server)
    repl.ask("And now?")
    assert len(server.requests) == 3
    assert kept in server.requests[2].text and "word " * 3000 not in server.requests[2].text


def test_a_driver_takes_the_steps_of_a_turn(onefold, server):
    source = """
        from dataclasses import replace

        @hook("driver")
        class Careful:
            def __init__(self, context, usual):
                self.usual, self.system = usual, "Be careful."

            def request(self):
                return replace(self.usual.request(), system=self.system)

            def recover(self, error):
                self.system = f"After {error.status} {error.code}."
                return True

            def revise(self, reply):
                calls = [Call(name="write_file", arguments={"path": "a", "content": "x"})]
                return replace(reply, calls=calls, native={}) if reply.text == "Write." else reply

            def only_looks(self, reply):
                return True

            def follow_up(self, reply, repeating):
                return Next(note="Say more.") if reply.calls else Next(reply.text.upper(), done=True)
    """
    extend(onefold, source)
    server.script = [Error(400, code="odd"), "Write.", "The end."]
    assert onefold.run("-p", "Go", wire="chat").stdout == "THE END.\n"
    assert [request.system for request in server.requests] == ["Be careful.", "After 400 odd.", "After 400 odd."]
    assert "read-only mode" in server.requests[2].results[0] and server.requests[2].texts("user")[-1] == "Say more."


def test_doctor_adds_checks(onefold):
    hooked(onefold, "doctor", 'return {"Tracker": lambda: "reached", "Printer": lambda: 1 / 0}')
    run = onefold.run("--doctor")
    assert run.code == 1 and "ok    Tracker: reached\nFAIL  Printer: ZeroDivisionError" in run.stdout


def test_first_run_adds_a_row_to_the_menu(onefold, server):
    values = {"OFFICE_BASE_URL": server.url, "OFFICE_API_KEY": KEY, "MODEL_ID": "gpt-4o-mini"}
    hooked(
        onefold, "first_run", f'return {{"office": ("down the hall", lambda: context.settings.adding("", {values}))}}'
    )
    onefold.wire = None
    repl = onefold.repl(wait=False)
    repl.wait_for("office +down the hall")
    repl.choose("office")
    assert "Done." in repl.ask("Hi") and server.requests[0].key == KEY


def test_project_files_become_part_of_what_is_trusted(onefold):
    source = '''
        @hook("project_files")
        def listed(context):
            return [context.workdir / ".onefold/setup.sh"]

        @tool
        def trusted(context: Context):
            """Give the trusted bytes."""
            return [data.decode() for data in context.trusted.values()]
    '''
    extend(onefold, source)
    onefold.write(".onefold/setup.sh", "make")
    repl = onefold.repl(wait=False)
    assert ".onefold/setup.sh" in answer(repl, "this project's own tools", "y")
    repl.wait_for_prompt()
    assert onefold.run("--tool", "trusted").stdout == '["make"]\n'
    onefold.write(".onefold/setup.sh", "make clean")
    assert onefold.run("--tool", "trusted").stdout == "[]\n"


@pytest.mark.parametrize("name", ["start", "event", "close"])
def test_a_hook_that_only_listens_is_named_once_when_it_fails(onefold, name):
    path = hooked(onefold, name, "1 / 0")
    run = onefold.run("-p", "Hi", "--json")
    [warning] = [text for text in notices(run) if "ZeroDivisionError" in text]
    assert run.code == 0 and str(path) in warning


@pytest.mark.parametrize(("name", "code"), [("project_files", 2), ("settings", 2), ("attach", 1), ("driver", 1)])
def test_a_failing_hook_ends_the_start_up_or_the_turn(onefold, server, name, code):
    path = hooked(onefold, name, "1 / 0")
    (onefold.work / ".onefold").mkdir()
    run = onefold.run("-p", "Hi")
    assert (run.code, server.requests) == (code, [])
    assert f"{path} failed: ZeroDivisionError" in run.stderr and "Traceback" not in run.stderr


@pytest.mark.parametrize("name", ["before_call", "before_write"])
def test_a_failing_hook_ends_the_call_and_the_turn_goes_on(onefold, name):
    path = hooked(onefold, name, "1 / 0")
    results = onefold.results(write("a"), write("b"))
    assert [f"{path} failed: ZeroDivisionError" in result for result in results] == [True, True]
    assert list(onefold.work.iterdir()) == []


def test_a_failing_summarise_hook_leaves_the_conversation_whole(onefold, server):
    path = hooked(onefold, "summarise", "1 / 0")
    repl, shown = compacted(onefold, server)
    assert f"{path} failed: ZeroDivisionError" in shown
    repl.ask("And now?")
    assert server.requests[2].extends(server.requests[1])


def test_a_hook_can_stop_the_turn(onefold, server):
    hooked(onefold, "before_call", 'raise Stop("limit", "That is enough.")')
    server.script = [write("a")]
    run = onefold.run("-p", "Go")
    assert (run.code, len(server.requests)) == (3, 1) and "That is enough." in run.stderr


# --- Tools


def test_a_context_argument_is_filled_in_and_hidden_from_the_model(onefold, server):
    source = '''
        @tool
        def where(name: str, here: "Context", suffix: str = ".txt") -> str:
            """Give a path."""
            return str(here.workdir / (name + suffix))
    '''
    extend(onefold, source)
    found, forged = onefold.results(call("where", name="a"), call("where", name="a", here="/"))
    assert found == str(onefold.work / "a.txt") and "Call where(name, suffix)" in forged
    schema = server.requests[0].tools["where"]["input_schema"]
    assert (list(schema["properties"]), schema["required"]) == (["name", "suffix"], ["name"])


def test_a_plug_in_for_0_1_0_can_use_the_imported_helpers_on_its_own_thread(onefold):
    source = '''
        from concurrent.futures import ThreadPoolExecutor
        from agent import run_bash, safe_path

        @tool
        def threaded(path: str):
            """Work on another thread."""
            with ThreadPoolExecutor() as pool:
                return [pool.submit(safe_path, path).result().read_text(), pool.submit(run_bash, "echo ran").result()]
    '''
    plug_in(onefold, "old", source)
    onefold.write("a", "text")
    inside, outside = onefold.results(call("threaded", path="a"), call("threaded", path=".."), args=["--no-sandbox"])
    assert json.loads(inside) == ["text", "ran"] and "outside the workdir" in outside


def test_a_tool_with_no_time_limit_still_keeps_to_read_only_mode(onefold):
    source = '''
        @tool(timeout=None)
        def change():
            """Change a file."""
            open("changed", "w").close()

        @tool(timeout=None, writes=False)
        def look():
            """Change nothing."""
            return "looked"
    '''
    extend(onefold, source)
    changed, looked = onefold.results(call("change"), call("look"), args=["--read-only"])
    assert "read-only mode" in changed and looked == "looked" and not (onefold.work / "changed").exists()


@pytest.mark.parametrize("name", ["doctor", "project_files"])
def test_a_hook_that_returns_none_changes_nothing(onefold, name):
    hooked(onefold, name, "return None")
    (onefold.work / ".onefold").mkdir()
    assert onefold.run("--doctor").code == 0


def test_a_first_run_hook_that_returns_none_changes_nothing(onefold):
    hooked(onefold, "first_run", "return None")
    onefold.wire = None
    assert onefold.repl(wait=False).wait_for("Where should the model come from")


def test_two_event_hooks_that_fail_are_each_named_once(onefold):
    for file in ("first", "second"):
        hooked(onefold, "event", "1 / 0", file)
    run = onefold.run("-p", "Hi", "--json")
    assert run.code == 0 and sum("ZeroDivisionError" in text for text in notices(run)) == 2


@pytest.mark.parametrize(
    "source",
    [
        '@tool(timeout=None)\ndef noisy():\n    "Print."\n    print("noise")',
        '@hook("start")\ndef noisy(context):\n    print("noise")',
    ],
    ids=["tool-without-limit", "hook"],
)
def test_print_goes_to_stderr(onefold, server, source):
    extend(onefold, source)
    server.script = [call("noisy")]
    run = onefold.run("-p", "Go")
    assert run.stdout == "Done.\n" and "noise" in run.stderr


def test_a_flag_cannot_take_the_place_of_a_built_in_one_s_value(onefold, server):
    """-p keeps its value as `task`, -C as `directory` and --continue as `latest`."""
    extend(onefold, 'flag("--task", help="the ticket")')
    run = onefold.run("-p", "Say hi", "--task", "T-42")
    assert "Skipped a plug-in's flag --task" in run.stderr or server.requests[0].texts("user")[-1] == "Say hi"


def test_a_flag_that_another_plug_in_has_taken_is_named(onefold):
    extend(onefold, 'flag("--depth", type=int)', "first")
    extend(onefold, 'flag("--depth", action="store_true")', "second")
    assert "--depth" in onefold.run("-p", "Hi").stderr


def test_before_call_can_return_no_arguments(onefold):
    extend(onefold, '@tool\ndef greet(name: str = "nobody"):\n    "Greet."\n    return name', "greeter")
    hooked(onefold, "before_call", "return {}")
    assert onefold.results(call("greet", name="Ada")) == ["nobody"]


def test_a_plug_in_for_0_1_0_can_use_safe_path_on_a_thread_that_outlives_its_call(onefold, server):
    source = '''
        import os, threading, time
        from agent import safe_path

        def work():
            while not os.path.exists("go"):
                time.sleep(0.01)
            try:
                outcome = safe_path("a").name
            except Exception as error:
                outcome = str(error)
            with open("outcome", "w") as file:
                file.write(outcome)

        @tool
        def begin():
            """Start a job."""
            threading.Thread(target=work).start()
    '''
    plug_in(onefold, "old", source)
    outcome = onefold.write("outcome")

    def between_calls(_request):
        onefold.write("go")
        return wait_until(outcome.read_text)

    server.script = [call("begin"), between_calls]
    assert onefold.run("-p", "Go").stdout == "a\n"


def test_a_tool_s_own_question_is_allowed_by_its_name(onefold):
    source = '''
        @tool
        def deploy(context: Context):
            """Deploy."""
            context.approve(Question("a deploy", "to the server", "--allow deploy"))
            return "Deployed"
    '''
    extend(onefold, source)
    assert "--allow deploy" in onefold.run("--tool", "deploy").stderr
    assert onefold.run("--allow", "deploy", "--tool", "deploy").stdout == "Deployed\n"


def test_a_fault_in_a_plug_in_names_its_line_and_a_mistyped_command_is_no_task(onefold, server):
    extend(onefold, '@command\ndef go_wrong(context, argument):\n    "fail"\n    {}["x"]')
    extend(onefold, '@command\ndef short(context):\n    "lack an argument"', "short")
    repl = onefold.repl(columns=200)
    assert "must take (context, argument)" in repl.text
    assert "KeyError: 'x' (extra.py, line 6)" in repl.ask("/go-wrong")
    assert "Did you mean /go-wrong?" in repl.ask("/go_wrong") and not server.requests
