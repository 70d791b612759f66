"""A model too small for tools drafts in prose, and then makes one short call. Only that call does anything."""

import json

import pytest
from loopback import Http, wait_until
from script import Error, Reply

FIX = "Fix the typo in greet.py"
OLD, NEW = "def greet():\n    return 'helo'\n", "def greet():\n    return 'hello'\n"
CANCEL = json.dumps({"name": "cancel", "arguments": {}})


def fenced(text, language="python"):
    return f"```{language}\n{text.rstrip()}\n```"


def save(*paths):
    return json.dumps({"name": "save", "arguments": {"paths": paths}})


def save_one(path):
    return json.dumps({"name": "save", "arguments": {"paths": path}})


def run(command):
    return json.dumps({"name": "bash", "arguments": {"command": command}})


def offered(request):
    choices = request.body["response_format"]["json_schema"]["schema"]["anyOf"]
    return [choice["properties"]["name"]["const"] for choice in choices]


@pytest.fixture
def tiny(onefold):
    onefold.wire, onefold.env["MODEL_ID"] = "chat", "tiny-3b"
    onefold.write("greet.py", OLD)
    return onefold


@pytest.mark.parametrize("way", ["chat", "messages"])
def test_a_draft_is_saved_by_a_call_and_a_hosted_model_can_carry_on(tiny, server, way, wire):
    server.script = [fenced(NEW), save("greet.py"), f"Done:\n{fenced(NEW)}", "Carried on."]
    first = tiny.run("-p", FIX, "--json", wire=way)
    assert tiny.read("greet.py") == NEW and len(server.requests) == 3
    assert [event["name"] for event in first.of_type("ToolStarted")] == ["edit_file"]
    assert not any("tools" in request.body or b"edit_file" in request.raw for request in server.requests)
    later = tiny.run("-p", "Go on", "--continue", "--model", "glm-4.5", wire=wire)
    assert later.stdout == "Carried on.\n" and b"edit_file" in server.requests[3].raw


@pytest.mark.parametrize(
    "reply",
    [
        CANCEL,
        "Yes, do that.",
        save("other.py"),
        run("touch made"),
        save_one("test_greet.py"),
        "[]",
        '{"name": "save", "arguments": 1}',
    ],
)
def test_without_the_offered_call_nothing_in_a_draft_happens(tiny, server, reply):
    server.script = [draft := f"{fenced(NEW)}\n{fenced('touch made', 'bash')}", reply]
    assert tiny.run("-p", FIX).stdout == f"{draft}\n"
    assert offered(server.requests[1]) == ["save", "cancel"]
    assert tiny.read("greet.py") == OLD and [path.name for path in tiny.work.iterdir()] == ["greet.py"]


@pytest.mark.parametrize("encoding", ["gbk", "utf-8-sig", "utf-16"])
def test_a_file_keeps_its_encoding_and_line_ends(tiny, server, encoding):
    def saved(code):
        return f"# 这是用来问候用户的函数\n{code}".replace("\n", "\r\n").encode(encoding)

    (tiny.work / "greet.py").write_bytes(saved(OLD))
    server.script = [fenced(NEW), save("greet.py")]
    tiny.run("-p", FIX)
    assert (tiny.work / "greet.py").read_bytes() == saved(NEW)


def test_each_block_goes_to_its_own_file(tiny, server):
    script, note = '#!/bin/sh\necho "$1"\n', "# 说明\n"
    draft = f"{fenced(NEW)}\nThen `say.sh`:\n{fenced(script, 'bash')}\n还有 `说明.md`：\n{fenced(note, 'markdown')}"
    server.script = [draft, save("greet.py", "bin/say.sh", "说明.md")]
    tiny.run("-p", f"{FIX}, and add bin/say.sh and a note")
    assert [tiny.read(name) for name in ("greet.py", "bin/say.sh", "说明.md")] == [NEW, script, note]


def test_a_file_that_the_model_has_not_seen_is_read_and_not_overwritten(tiny, server):
    tiny.write("big.py", text := OLD + "".join(f"\n\ndef f{number}():\n    pass\n" for number in range(300)))
    server.script = [fenced("def greet():\n    return 'guess'"), save("big.py"), fenced(NEW), save("big.py")]
    events = tiny.run("-p", "Repair big.py", "--json").of_type("ToolStarted")
    assert [event["name"] for event in events] == ["read_file", "edit_file"]
    assert tiny.read("big.py") == text.replace("helo", "hello")


def test_a_command_s_effect_is_shown(tiny, server):
    server.script = [fenced(command := "echo $((6 * 7)) > total.txt", "bash"), run(command), "Done."]
    assert tiny.run("-p", "Write the total to total.txt").code == 0
    assert offered(server.requests[1]) == ["bash", "cancel"] and "```\n42\n```" in server.requests[2].texts("user")[-1]


@pytest.mark.parametrize("way", ["chat", "messages"])
def test_a_draft_s_command_is_neither_run_nor_put_into_the_model_s_mouth(tiny, server, way):
    server.script = [fenced("touch drafted", "bash"), run("touch called"), "Done."]
    assert tiny.run("-p", "Make a file", wire=way).code == 0
    assert server.requests[1].raw.count(b"touch drafted") == 1  # in the draft itself
    assert sorted(path.name for path in tiny.work.iterdir()) == ["called", "greet.py"]


def test_a_draft_s_second_command_can_follow_but_the_first_is_not_offered_again(tiny, server):
    draft = f"{fenced('touch one', 'bash')}\n{fenced('touch two', 'bash')}"
    server.script = [draft, run("touch one"), draft, run("touch two"), draft, "Never asked for."]
    assert tiny.run("-p", "Make two files").stdout == f"{draft}\n"
    assert (tiny.work / "two").exists() and len(server.requests) == 5


def test_a_question_changes_nothing_and_the_next_task_may(tiny, server):
    server.script = [fenced(command := "cat greet.py; rm greet.py", "bash"), run(command), fenced(NEW)]
    repl = tiny.repl()
    assert "return 'helo'" in repl.ask("How do I delete greet.py?")
    assert tiny.read("greet.py") == OLD and len(server.requests) == 3
    server.script = [fenced(NEW), save("greet.py")]
    repl.ask(FIX)
    assert tiny.read("greet.py") == NEW


@pytest.mark.parametrize("draft", ["I have fixed it.", fenced("vi greet.py", "bash"), fenced("def greet():\n    ...")])
def test_a_draft_with_nothing_to_carry_out_is_nudged_once(tiny, server, draft):
    server.script = [draft, draft, "Never asked for."]
    assert tiny.run("-p", FIX).stdout == f"{draft}\n"
    assert "Nothing has changed yet" in server.requests[1].texts("user")[-1] and tiny.read("greet.py") == OLD


def test_a_reply_that_goes_round_until_it_is_cut_off_is_not_carried_on(tiny, server):
    server.script = [Reply("It greets. " * 50, stop="length"), "Never asked for."]
    ended = tiny.run("-p", "What does greet.py do?")
    assert ended.stdout.startswith("It greets.") and "repeating itself" in ended.stderr and len(server.requests) == 1


def test_a_server_without_response_formats_is_asked_without(tiny, server):
    server.script = [fenced(NEW), Error(400, "response_format is not supported"), save("greet.py")]
    assert tiny.run("-p", FIX).code == 0
    assert "response_format" not in server.requests[2].body and tiny.read("greet.py") == NEW


def test_a_plug_in_is_offered_when_the_draft_names_it_and_the_web_only_when_the_task_does(tiny, server):
    tiny.write(tiny.config / "tools/sky.py", 'from agent import tool\n@tool\ndef weather():\n "Sky."\n return "rain"')
    server.script = ["I need weather, or web_search.", json.dumps({"name": "weather", "arguments": {}}), "It rains."]
    assert tiny.run("-p", "Is it dry?").stdout == "It rains.\n"
    assert offered(server.requests[1]) == ["weather", "cancel"] and "rain" in server.requests[2].texts("user")[-1]


@pytest.mark.parametrize(
    ("model", "guided"),
    [("smollm3-3b", True), ("qwen3:1.7b", True), ("SmolLM2-135M", True), ("x_3B_q4", True), ("qwen3.5:4b", False),
     ("qwen3-30b-a3b", False), ("llama-13b", False), ("model", False)],
)  # fmt: skip
def test_the_size_in_a_local_model_s_id_decides_how_it_starts(tiny, server, model, guided):
    tiny.run("-p", "Hi", env={"MODEL_ID": model})
    assert ("tools" not in server.requests[0].body) == guided


@pytest.mark.parametrize(
    ("task", "name"),
    [("Repair greet in {}", "big.py"), ("修复{}里的greet", "big.py"), ("修复 {}里的greet", "问候.py")],
)
def test_of_a_long_file_only_the_named_function_is_shown_and_asked_for(tiny, server, task, name):
    tiny.write(name, text := "".join(f"def f{number}():\n    pass\n\n\n" for number in range(300)) + OLD)
    server.script = [fenced(NEW), save(name)]
    tiny.run("-p", task.format(name))
    assert b"only the function" in server.requests[0].raw and b"f299" not in server.requests[0].raw
    assert tiny.read(name) == text.replace("helo", "hello")


def test_after_saving_it_is_asked_for_the_command_that_the_task_wants_run(tiny, server):
    server.script = [
        fenced(NEW),
        save("greet.py"),
        fenced("grep -c hello greet.py", "sh"),
        run("grep -c hello greet.py"),
    ]
    assert tiny.run("-p", f"{FIX} and run it", "--json").of_type("ToolResult")[1]["text"] == "1"
    assert "give the shell command" in server.requests[2].texts("user")[-1]


@pytest.mark.parametrize(
    ("task", "label", "path"),
    [
        ("Create b/greet.py like greet.py", "`b/greet.py`:", "b/greet.py"),
        ("Fix greet.py", "In path/to/greet.py:", "greet.py"),
        ("Fix greet.py, which Node.js calls", "", "greet.py"),
        ("Fix my notes.py", "", "my notes.py"),
        ("新建 文档/问候v2.py", "", "文档/问候v2.py"),
        ("新建一个hi.py", "", "hi.py"),
    ],
)
def test_a_block_goes_to_the_file_that_is_meant(tiny, server, task, label, path):
    tiny.write("my notes.py", OLD)
    server.script = [f"{label}\n{fenced(NEW)}", save(path)]
    tiny.run("-p", task)
    changed = [file for file in tiny.work.rglob("*.*") if file.read_text() != OLD]
    assert changed == [tiny.work / path] and tiny.read(path) == NEW


def test_blocks_apply_in_order_and_may_hold_blocks_or_be_cut_in_two(tiny, server):
    wrong, page = OLD.replace("'helo'", "'helo'  # wrong"), f"# Usage\n\n{fenced('greet', 'bash')}\n\nThat is all.\n"
    draft = f"The bug:\n{fenced(wrong)}\nFixed:\n{fenced(NEW)}\nusage.md:\n{fenced(page, 'markdown')}"
    server.script = [Reply(draft[:20], stop="length"), draft[20:], save("greet.py", "usage.md")]
    tiny.run("-p", "greet.py has a typo and lacks docs")
    assert (tiny.read("greet.py"), tiny.read("usage.md")) == (NEW, page)


def test_a_question_leaves_a_background_command_running(tiny, server):
    repl, start, look = tiny.repl(), "(while :; do touch alive; sleep 0.05; done) &>/dev/null &", "ls"
    for task, command in (("Start it", start), ("Is it up?", look)):
        server.script = [fenced(command, "bash"), run(command)]
        repl.ask(task)
    (alive := tiny.work / "alive").unlink()
    wait_until(alive.exists)


@pytest.mark.parametrize(("size", "guided"), [("3.1B", True), ("134.52M", True), ("8.0B", False)])
def test_without_a_size_in_the_id_ollama_is_asked(tiny, server, size, guided):
    running = {"models": [{"name": "own:latest", "context_length": 8192, "details": {"parameter_size": size}}]}
    server.routes = {"/api/ps": Http(200, running), "/api/generate": Http(200, {})}
    tiny.run("-p", "Hi", env={"MODEL_ID": "own"})
    assert ("tools" not in server.requests[0].body) == guided


def test_without_a_size_in_the_id_llama_cpp_is_asked(tiny, server):
    listing = {"data": [{"id": "own", "meta": {"n_params": 3_075_098_624}}]}
    server.routes = {
        "/props": Http(200, {"default_generation_settings": {"n_ctx": 8192}}),
        "/v1/models": Http(200, listing),
    }
    tiny.run("-p", "Hi", env={"MODEL_ID": "own"})
    assert "tools" not in server.requests[0].body


def test_without_a_schema_the_call_is_spelled_out(tiny, server):
    server.script = [fenced(NEW), f"Here:\n{fenced(save('greet.py'), 'json')}"]
    tiny.run("-p", FIX, wire="messages")
    assert server.requests[1].texts("user")[-1].endswith(save("greet.py")) and tiny.read("greet.py") == NEW


def test_a_task_that_needs_the_web_searches_before_it_saves(tiny, server, site):
    search = site(
        {"/search": Http(200, {"results": [{"title": "Spelling", "url": "http://a.test", "content": "hello"}]})}
    )
    look_up = json.dumps({"name": "web_search", "arguments": {"query": "helo"}})
    server.script = [fenced(NEW), look_up, fenced(NEW), save("greet.py")]
    tiny.run("-p", f"{FIX}; look the word up online", env={"SEARXNG_URL": search.url})
    assert [offered(server.requests[n]) for n in (1, 3)] == [["web_search", "cancel"], ["save", "cancel"]]
    assert tiny.read("greet.py") == NEW


def test_one_search_is_enough_when_compaction_has_shortened_the_history(tiny, server, site):
    search = site({"/search": Http(200, {"results": [{"title": "A", "url": "http://a.test", "content": "hello"}]})})
    tiny.env |= {"SEARXNG_URL": search.url, "MODEL_WINDOWS": "tiny-3b=4000"}
    server.script = ["One.", "Two.", " ".join(map(str, range(3000)))]
    for number in range(3):
        tiny.run("-p", f"What is {number}?", *["--continue"][:number])
    look_up = json.dumps({"name": "web_search", "arguments": {"query": "helo"}})
    server.script = ["helo", look_up, fenced(NEW), save("greet.py")]
    ended = tiny.run("-p", f"{FIX}; look the word up online", "--continue", "--json")
    assert ended.of_type("Compacted") and tiny.read("greet.py") == NEW


def test_a_reply_that_goes_round_is_not_waited_for(tiny, server):
    server.script = [Reply("It greets. " * 3000, piece=4, fault="stall")]
    assert tiny.run("-p", "What does greet.py do?").stdout.startswith("It greets.") and len(server.requests) == 1


@pytest.mark.parametrize(
    ("task", "moves"),
    [("Rename greet.py to hi.py", True), ("把greet.py改名为hi.py", True), ("Move the file `greet.py` into lib", True),
     ("Rename greet.py to hi.py in the README", False), ("Rename greet in greet.py to hi", False),
     ("How do I rename greet.py to hi.py?", False), ("在 greet.py 移除注释", False)],
)  # fmt: skip
def test_a_command_is_asked_for_only_when_the_file_itself_is_to_move(tiny, server, task, moves):
    tiny.run("-p", task)
    assert (b"To rename or move greet.py" in server.requests[0].raw) == moves


def test_a_copy_does_not_pass_for_a_move(tiny, server):
    server.script = [
        f"hi.py:\n{fenced(OLD)}",
        save("hi.py"),
        fenced("mv greet.py hi.py", "sh"),
        run("mv greet.py hi.py"),
    ]
    tiny.run("-p", "Rename greet.py to hi.py")
    assert "To rename or move" in server.requests[2].texts("user")[-1]
    assert "To rename or move" not in server.requests[4].texts("user")[-1]
    assert [path.name for path in tiny.work.iterdir()] == ["hi.py"]


@pytest.mark.parametrize(
    ("block", "tool"), [("mv greet.py hi.py", "bash"), ("$ git mv greet.py hi.py", "bash"), ("cat = 'Tom'", "save")]
)
def test_a_command_in_a_fence_without_a_language_is_not_taken_for_a_file_s_text(tiny, server, block, tool):
    server.script = [fenced(block, ""), CANCEL]
    tiny.run("-p", "Make hi.py from greet.py")
    assert offered(server.requests[1]) == [tool, "cancel"]


@pytest.mark.parametrize(("task", "tools"), [(FIX, []), ("Delegate a review of greet.py", ["delegate"])])
def test_a_tool_is_named_only_if_the_task_speaks_of_it(tiny, server, task, tools):
    tiny.run("-p", task)
    system = server.requests[0].system
    assert [name for name in ("delegate", "web_search", "web_fetch") if name in system] == tools
