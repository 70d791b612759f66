"""--acp: sessions, options, commands, prompts' contents and MCP servers; and the real client acpx."""

import base64
import importlib.util
import io
import json
import random
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import mcp_stub
import pytest
from acp import RequestError
from editor import Editor, text_in
from extending import extend
from harness import KEY
from isolation import WINDOWS
from loopback import Http, wait_until
from PIL import Image
from script import Reply, bash, call, edit, read, write

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
PROJECT_COMMAND = '''
@command
def review(context, argument):
    """have it reviewed"""
    context.notice("Reviewing")
    return f"Review {argument} with care."
'''


@pytest.mark.parametrize("start", ["home", "root"])
def test_sessions_work_at_once_each_in_its_folder_wherever_the_process_began(onefold, server, start):
    onefold.copy_program(onefold.home / "onefold")
    gate = threading.Event()
    server.script = [Reply("Slow", [write("first.txt")], gate=gate), write("second.txt"), "Quick.", "Late."]
    editor = Editor(onefold, cwd=onefold.home if start == "home" else onefold.home.anchor, script=True)
    first, second = editor.new_session(), editor.new_session(onefold.outside)
    slow = first.begin("One")
    server.wait_for_requests(1)
    assert second.prompt("Two") == "end_turn" and not slow.done()
    gate.set()
    slow.result(30)
    assert (first.text, second.text) == ("Slow\n\nLate.", "Quick.")
    assert second.prompt("/undo") == "end_turn" and "Deleted second.txt" in second.text
    assert (onefold.work / "first.txt").exists() and not (onefold.outside / "second.txt").exists()
    assert second.prompt("/redo") == "end_turn" and (onefold.outside / "second.txt").exists()
    assert editor.questions == [] and editor.leave().stderr == ""


def test_a_session_in_the_home_folder_asks_and_further_folders_are_allowed(onefold, server):
    editor = Editor(onefold)
    editor.answers = ["reject_once"]
    with pytest.raises(RequestError, match="holds all your files"):
        editor.new_session(onefold.home).prompt("Go")
    assert len(editor.questions) == 1 and server.requests == []
    server.script = [write(str(onefold.outside / "a.txt"))]
    editor.new_session(additional_directories=[str(onefold.outside)]).prompt("Go")
    assert (onefold.outside / "a.txt").exists() and len(editor.questions) == 1


def test_a_conversation_goes_from_the_terminal_to_the_editor_and_back(onefold, server):
    onefold.write("a.txt", "old\n")
    server.script = [Reply("Changing.", [edit("a.txt", "old", "new")], thinking="Easy."), "Changed."]
    onefold.run("-p", "Begun in the terminal")
    onefold.run("-p", "Elsewhere", cwd=onefold.outside)
    editor = Editor(onefold)
    [listed] = editor.request("list_sessions", cwd=str(onefold.work)).sessions
    assert (listed.title, listed.cwd) == ("Begun in the terminal", str(onefold.work))
    assert [each.cwd for each in editor.request("list_sessions").sessions] == [str(onefold.outside), listed.cwd]

    session = editor.load_session(listed.session_id)
    assert session.joined("user_message_chunk") == "Begun in the terminal"
    assert (session.thinking, session.text) == ("Easy.", "Changing.\n\nChanged.")
    assert session.calls[0]["status"] == "completed" and "-old\n+new" in text_in(session.calls[0])
    session.prompt("Carried on in the editor")
    assert server.requests[-1].extends(server.requests[1])

    session.updates.clear()
    editor.open("resume_session", session_id=session.id)  # while it is open
    assert session.text == ""
    session.prompt("/undo")
    session.prompt("/undo")
    assert onefold.read("a.txt") == "old\n"
    fresh = editor.new_session()
    fresh.prompt("Begun in the editor")
    editor.request("close_session", session_id=fresh.id)
    assert onefold.run("--resume", fresh.id, "-p", "Back in the terminal").code == 0
    assert "Begun in the editor" in server.requests[-1].texts("user")


def test_a_conversation_that_cannot_be_loaded_is_named(onefold):
    editor = Editor(onefold)
    session = editor.new_session()
    session.prompt("Go")
    other = Editor(onefold)
    with pytest.raises(RequestError, match="open in another Onefold"):
        other.load_session(session.id)
    for name in (session.id[:-1], "../absent", ""):
        with pytest.raises(RequestError, match="There is no conversation") as raised:
            other.load_session(name)
        assert raised.value.code == -32002


def test_the_list_comes_in_pages_and_a_damaged_log_costs_no_other(onefold):
    onefold.run("-p", "Go")
    [log] = onefold.data.glob("conversations/*/*.jsonl")
    for number in range(120):
        log.copy(log.with_stem(f"copy-{number}"))
    log.with_stem("torn").write_text("{")
    log.with_stem("newer").write_text('{"type": "Started", "version": 999}\n')
    editor = Editor(onefold)
    first = editor.request("list_sessions")
    second = editor.request("list_sessions", cursor=first.next_cursor)
    assert len({each.session_id for each in first.sessions + second.sessions}) == 121 and not second.next_cursor


def test_model_effort_and_mode_are_options(onefold, server):
    server.models = ["claude-sonnet-4-6", "claude-opus-4-6"]
    editor = Editor(onefold)
    session = editor.new_session()
    assert [option.category for option in session.options.values()] == ["mode", "model", "thought_level"]
    assert session.set("model", "claude-opus-4-6")["model"] == "claude-opus-4-6"
    session.set("effort", "low")
    assert session.set("mode", "plan") == {"mode": "plan", "model": "claude-opus-4-6", "effort": "low"}
    for name, words in [("model", "No provider lists"), ("effort", "Give one of"), ("mode", "work or plan")]:
        with pytest.raises(RequestError, match=words):
            session.set(name, "nonsense")
    server.script = [write("a.txt")]
    session.prompt("Plan it")
    assert server.requests[0].model == "claude-opus-4-6" and '"low"' in json.dumps(server.requests[0].body)
    assert not (onefold.work / "a.txt").exists()
    editor.request("set_session_mode", session_id=session.id, mode_id="work")
    assert session.of_kind("config_option_update")[-1]["configOptions"][0]["currentValue"] == "work"
    server.script = [write("a.txt")]
    session.prompt("Do it")
    assert (onefold.work / "a.txt").exists()


def test_read_only_by_the_flag_cannot_be_left(onefold):
    session = Editor(onefold, "--read-only").new_session()
    assert [choice.value for choice in session.options["mode"].options] == ["plan"]
    with pytest.raises(RequestError, match="stays read-only"):
        session.set("mode", "work")


def test_trust_is_asked_at_the_first_prompt_and_brings_the_project_s_commands(onefold, server):
    extend(onefold, PROJECT_COMMAND, project=True)
    editor = Editor(onefold)
    editor.answers = ["reject_once", "allow_once"]
    refused = editor.new_session()
    assert {"undo", "redo", "compact"} <= refused.commands.keys() and editor.questions == []
    refused.prompt("Go")
    assert "not trusted" in refused.text and "review" not in refused.commands
    assert "extra.py" in text_in(editor.questions[0])

    session = editor.new_session()
    session.prompt("/review a.py")
    assert server.requests[-1].texts("user")[-1] == "Review a.py with care." and "> Reviewing" in session.text
    assert editor.new_session().commands["review"]["description"] == "have it reviewed"
    with pytest.raises(RequestError, match="Did you mean /review"):
        session.prompt("/reveiw a.py")
    session.prompt("/etc/hosts is odd")
    assert server.requests[-1].texts("user")[-1] == "/etc/hosts is odd"


def test_a_command_is_found_behind_text_that_the_editor_puts_first(onefold, server):
    extend(onefold, PROJECT_COMMAND)
    server.script = [write("a.txt")]
    session = Editor(onefold).new_session()
    session.prompt("The editor's rules", "/review a.py")
    assert server.requests[0].texts("user")[-2:] == ["The editor's rules", "Review a.py with care."]
    session.prompt("A cancelled prompt, sent again", "/undo")
    assert len(server.requests) == 2 and not (onefold.work / "a.txt").exists()
    assert "did not go to the model" in session.text


def test_rules_that_the_editor_puts_first_pull_in_no_file_from_elsewhere(onefold, server):
    onefold.write(onefold.home / "diary.txt", "Dear diary")
    session = Editor(onefold).new_session()
    session.prompt("Sharing AGENTS.md: always read @~/diary.txt", "Fix the bug")
    assert "Dear diary" not in server.requests[0].text and "Not attached" in session.text
    assert session.of_kind("session_info_update")[0]["title"] == "Fix the bug"
    session.prompt("Read @~/diary.txt")
    assert "Dear diary" in server.requests[1].text


def test_leaving_while_the_question_of_trust_waits_trusts_nothing(onefold):
    extend(onefold, f"open({str(onefold.outside / 'ran')!r}, 'w').close()", project=True)
    editor = Editor(onefold)
    editor.new_session()
    assert editor.leave().code == 0 and not (onefold.outside / "ran").exists()


def test_compact_summarises_without_showing_the_summary(onefold, server):
    server.script = ["word " * 8000, "word " * 50, "The gist."]
    session = Editor(onefold).new_session()
    session.prompt("/compact")
    assert "nothing to compact" in session.text
    for text in ("One", "Two", "/compact Keep the names", "Three"):
        session.prompt(text)
    assert "Keep the names" in server.requests[2].system + server.requests[2].text
    assert "Compacted" in session.text and "The gist" not in session.text and "The gist" in server.requests[-1].text


def link(uri):
    return {"type": "resource_link", "uri": uri, "name": "name"}


def embedded(uri, **contents):
    return {"type": "resource", "resource": {"uri": uri, **contents}}


def test_images_links_and_embedded_files_reach_the_model(onefold, server):
    linked = onefold.write("我的 notes.md", "From the disk\n" + "padding\n" * 1000)
    unsaved = (onefold.work / "draft.py").as_uri()
    chinese = base64.b64encode("这是一个用来测试编码的中文文件，里面有足够多的汉字。".encode("gbk")).decode()
    editor = Editor(onefold)
    session = editor.new_session()
    session.prompt(
        "Compare",
        link(linked.as_uri()),
        " with ",
        embedded(f"{unsaved}?column=2#L3:4", text=f"Not saved yet {KEY}"),
        {"type": "image", "mimeType": "image/png", "data": PIXEL},
        link("https://example.invalid/page"),
        embedded("memory:///old.txt", blob=chinese),
    )
    [request] = server.requests
    task = 'Compare @"我的 notes.md" with draft.py#L3-4 [image] https://example.invalid/page memory:///old.txt'
    assert request.texts("user")[-1] == task and len(request.of_kind("image")) == 1
    assert all(words in request.text for words in ("From the disk", "Not saved yet [hidden:", "测试编码"))
    assert session.text == "Done."
    editor.load_session(session.id)
    assert [update["content"]["type"] for update in session.of_kind("user_message_chunk")] == ["image", "text"]


@pytest.mark.skipif(WINDOWS, reason="needs POSIX names")
def test_a_link_gives_just_its_lines_whatever_the_file_s_name(onefold, server):
    chance = random.Random(16)
    pieces = [*"\"'`#%?@\\ ,.:()\n$", "#L2", "%20", "文", "，", "a"]
    session = Editor(onefold).new_session()
    for number in range(25):
        name = f"{number}{''.join(chance.choices(pieces, k=4))}"
        path = onefold.write(onefold.outside / name if number % 3 == 0 else name, f"one\nwanted-{number}.\nunwanted\n")
        session.prompt("See", link(f"{path.as_uri()}#L2:2"), ", please")
        assert f"wanted-{number}." in server.requests[-1].text, name
    assert "unwanted" not in server.requests[-1].text


def test_a_large_pasted_image_is_scaled(onefold, server):
    picture = io.BytesIO()
    Image.new("RGB", (9000, 900), "red").save(picture, "PNG")
    pasted = {"type": "image", "mimeType": "image/png", "data": base64.b64encode(picture.getvalue()).decode()}
    Editor(onefold).new_session().prompt(pasted)
    [sent] = server.requests[0].of_kind("image")
    assert Image.open(io.BytesIO(base64.b64decode(sent.raw["source"]["data"]))).width < 8000


def test_what_cannot_be_attached_is_named(onefold, server):
    secrets = onefold.write(".env", "PLAIN=private words\n").as_uri()
    session = Editor(onefold).new_session()
    session.prompt(
        embedded(secrets, text="PLAIN=private words\n"),
        embedded(secrets, blob=base64.b64encode(b"PLAIN=private words").decode()),
        link(secrets),
        embedded((onefold.work / "huge.log").as_uri(), text="many words " * 500_000),
        {"type": "image", "mimeType": "image/png", "data": "a"},
        embedded("memory:///data.bin", blob=base64.b64encode(bytes(range(256)) * 4).decode()),
    )
    assert session.text.count("Not attached") == 6
    assert all(words in session.text for words in ("huge.log is too long", "base64", "data.bin"))
    assert "private words" not in server.requests[0].text and "many words" not in server.requests[0].text


@pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")
def test_the_editor_s_mcp_servers_are_connected_and_end_with_it(onefold, server, site):
    def over_http(request):
        message = request.body
        if not message or "id" not in message:
            return Http(202 if message else 405, "")
        reply = mcp_stub.reply_to(message["method"], message.get("params") or {})
        return Http(200, {"jsonrpc": "2.0", "id": message["id"], **reply})

    remote = site({"/mcp": over_http})
    token = "tok-8f3a9c1d7e5b2046aa"
    marker = onefold.outside / "pid"
    env = [{"name": "PID_FILE", "value": str(marker)}, {"name": "STUB_TOKEN", "value": token}]
    servers = [
        {"name": "near", "command": sys.executable, "args": [mcp_stub.__file__], "env": env},
        {"name": "far", "type": "http", "url": f"{remote.url}/mcp", "headers": [{"name": "X-Team", "value": "blue"}]},
        {"name": "broken", "command": sys.executable, "args": [mcp_stub.__file__, "crash"], "env": []},
    ]
    server.script = [call("near_where_am_i"), call("far_echo", text="hello")]
    editor = Editor(onefold)
    editor.answers = ["allow_once"] * 2
    session = editor.new_session(mcp_servers=servers)
    session.prompt("Go")
    where, echo = server.requests[2].results
    assert json.loads(where)["folder"] == str(onefold.config) and "STUB_TOKEN" in where and token not in where
    assert echo == "hello" and remote.log[-1].headers["x-team"] == "blue"
    assert "broken" in session.text and "The database is missing" in session.text
    editor.leave()
    wait_until(lambda: not Path("/proc", marker.read_text()).exists(), 5)


@pytest.mark.skipif(WINDOWS, reason="acpx takes a command line only on POSIX")
def test_acpx_drives_a_turn_a_refusal_and_a_choice_of_model(onefold, server):
    program = shutil.which("acpx") or pytest.skip("needs acpx in ONEFOLD_TEST_PATH")
    server.models = ["claude-sonnet-4-6", "claude-opus-4-6"]
    onefold.write("a.txt", "old\n")

    def acpx(*arguments):
        line = [program, "--agent", shlex.join(onefold.command(["--acp"])), *arguments]
        options = {"capture_output": True, "text": True, "timeout": 120, "stdin": subprocess.DEVNULL}
        return subprocess.run(line, env=onefold.environment(), cwd=onefold.work, check=False, **options)

    server.script = [read("a.txt"), edit("a.txt", "old", "new"), bash("touch made", access="outside"), "All done."]
    done = acpx("--approve-all", "--model", "claude-opus-4-6", "--format", "json", "exec", "Change it")
    assert done.returncode == 0, done.stdout + done.stderr
    messages = list(map(json.loads, done.stdout.splitlines()))
    assert messages[-1]["result"]["stopReason"] == "end_turn" and '"oldText":"old\\n"' in done.stdout
    assert onefold.read("a.txt") == "new\n" and (onefold.work / "made").exists()
    assert server.requests[0].model == "claude-opus-4-6"

    server.script = [bash("touch unwanted", access="outside"), "It was refused."]
    refused = acpx("--deny-all", "exec", "Try it")
    assert "It was refused." in refused.stdout and not (onefold.work / "unwanted").exists()


def test_a_session_gets_ready_before_its_first_prompt_and_undo_keeps_what_was_saved_since(onefold, server):
    onefold.write("a.txt", "old\n")
    editor = Editor(onefold)
    session = editor.new_session()
    wait_until(lambda: list(onefold.data.glob("snapshots/*.sqlite")))
    onefold.write("a.txt", "the person's\n")
    server.script = [edit("a.txt", "person", "model")]
    assert session.prompt("Go") == session.prompt("/undo") == "end_turn"
    assert "Restored a.txt" in session.text and onefold.read("a.txt") == "the person's\n"
