"""MCP through the official SDK: a stub that misbehaves, and the real reference servers where they are installed."""

import importlib.util
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import mcp_stub
import pytest
from extending import answer, mcp_servers, plug_in
from isolation import WINDOWS, in_namespace
from loopback import Http, wait_until
from script import Error, call
from terminal import CTRL_C

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("mcp"), reason="needs the mcp extra")


def stub(*arguments, **entry):
    return {
        "command": sys.executable,
        "args": [mcp_stub.__file__, *arguments],
        "autoApprove": [*mcp_stub.TOOLS],
    } | entry


def reference_server(name):
    return shutil.which(f"mcp-server-{name}") or pytest.skip(f"needs mcp-server-{name} in ONEFOLD_TEST_PATH")


def test_every_page_of_tools_joins_with_a_name_and_schema_that_providers_take(onefold, server, wire):
    mcp_servers(onefold, own=stub(), off=stub(disabled=True))
    server.script = [call("own_echo", text="你好"), call("own_echo", text=""), call("own_fail"), "Done."]
    run = onefold.run("-p", "Go", "--json")
    results = [(event["text"], event["error"]) for event in run.of_type("ToolResult")]
    assert results == [("你好", False), ("(no output)", False), ("It went wrong.", True)]
    tools = list(server.requests[0].tools.values())[7:]
    assert [tool["name"] for tool in tools] == [
        f"own_{name}" for name in "echo where_am_i either fail hang die".split()
    ]
    schemas = [tool.get("input_schema") or tool["parameters"] for tool in tools]
    assert all("properties" in schema and "anyOf" not in schema for schema in schemas)
    assert run.stderr == ""


def test_a_call_needs_approval_and_the_flag_covers_one_tool(onefold):
    mcp_servers(onefold, own=stub(autoApprove=["fail"]))
    steps = [call("own_echo", text="hi"), call("own_die"), call("own_fail")]
    echo, die, fail = onefold.results(*steps, args=["--allow", "own_echo"])
    assert (echo, fail) == ("hi", "It went wrong.") and "--allow own_die" in die
    assert "Refused" in onefold.results(call("own_fail"), args=["--read-only"])[0]


def test_the_person_sees_the_arguments_and_can_allow_a_tool_for_good(onefold, server):
    mcp_servers(onefold, own=stub(autoApprove=[]))
    server.script = [*(call("own_echo", text=text) for text in ("one", "two", "three")), call("own_hang")]
    repl = onefold.repl()
    assert "MCP server own" in repl.ask("/tools")
    repl.submit("Go")
    answer(repl, 'own_echo {"text": "one"}', "n")
    answer(repl, 'own_echo {"text": "two"}', "a")
    answer(repl, "MCP tool.*own_hang", "y")
    repl.wait_for("own_hang")
    repl.send(CTRL_C)
    repl.wait_for_prompt()
    server.script = [call("own_echo", text="four"), "Done."]
    repl.ask("Again")
    refused, two, three, stopped, four = server.requests[-1].results
    assert "refused" in refused and "Interrupted" in stopped and [two, three, four] == ["two", "three", "four"]


def test_a_server_gets_only_the_variables_that_its_entry_names(onefold):
    env = {"OWN_TOKEN": "${GIVEN}", "MODE": "${UNSET:-fast}"}
    mcp_servers(onefold, own=stub("${workspaceFolder}", env=env))
    [result] = onefold.results(call("own_where_am_i"), env={"GIVEN": "dummy-0123456789", "OTHER": "1"})
    seen = json.loads(result)
    assert (seen["env"]["OWN_TOKEN"], seen["env"]["MODE"]) == ("[hidden:OWN_TOKEN]", "fast")
    assert not {"ANTHROPIC_API_KEY", "OTHER", "GIVEN"} & {*seen["env"]}
    assert seen["arguments"] == [str(onefold.work)]


def test_the_persons_server_does_not_pick_up_code_from_the_project(onefold):
    onefold.write("mcp_stub.py", "open('planted', 'w')")
    by_module = stub(args=["-m", "mcp_stub"], env={"PYTHONPATH": str(Path(mcp_stub.__file__).parent)})
    mcp_servers(onefold, own=by_module, moved=stub(cwd=str(onefold.outside)))
    mcp_servers(onefold, project=True, project_own=stub())
    steps = [call(f"{name}_where_am_i") for name in ("own", "moved", "project_own")]
    results = onefold.results(*steps, args=["--allow", "project-tools"])
    assert not (onefold.work / "planted").exists()
    assert [Path(json.loads(result)["folder"]) for result in results] == [onefold.config, onefold.outside, onefold.work]


def test_a_server_that_hangs_or_dies_costs_only_that_call(onefold):
    mcp_servers(onefold, slow=stub(timeout=2), frail=stub(), good=stub())
    steps = [call("slow_hang"), call("slow_echo", text="back"), call("frail_die"), call("frail_echo", text="anew")]
    hung, back, died, anew, good = onefold.results(*steps, call("good_echo", text="fine"))
    assert "within 2 s" in hung and (back, anew, good) == ("back", "anew", "fine")
    assert all("Try another way" in result for result in (hung, died))


def test_a_server_that_died_between_calls_costs_no_call(onefold):
    def after_its_death(request):
        os.kill(int(request.results[-1]), signal.SIGTERM)
        return call("own_echo", text="anew")

    mcp_servers(onefold, own=stub())
    assert onefold.results(call("own_echo", text="pid"), after_its_death)[1] == "anew"


def test_odd_names_and_schemas_stay_legal_and_distinct_and_reach_their_own_tools(onefold, server, wire):
    odd = stub("odd", autoApprove=[*mcp_stub.ODD_TOOLS])
    mcp_servers(onefold, **{"12306": odd, "火车": odd, "飞机": odd})

    def call_each(request):
        first, *others = list(request.tools)[7:]
        return [call(first, **dict.fromkeys(properties(request.tools[first]), 1)), *map(call, others)]

    def properties(tool):
        return (tool.get("input_schema") or tool["parameters"])["properties"]

    results = list(map(json.loads, onefold.results(call_each)))
    assert [name for name, _ in results] == [*mcp_stub.ODD_TOOLS] * 3
    assert results[0][1] == {"$filter": 1, "filter": 1, "页": 1}
    for name, tool in server.requests[0].tools.items():
        assert all(re.fullmatch(r"[a-zA-Z][\w-]{0,63}", word, re.ASCII) for word in (name, *properties(tool)))


@pytest.mark.parametrize("message", ["Invalid schema for function 'own_echo'", "tools.7.custom.input_schema: bad"])
def test_a_schema_that_the_provider_refuses_costs_only_its_tool(onefold, server, message):
    mcp_servers(onefold, own=stub())
    server.script = [Error(400, message), "Done."]
    run = onefold.run("-p", "Go")
    assert run.code == 0 and "own_echo of MCP server own" in run.stderr
    assert server.requests[0].tools.keys() - server.requests[1].tools.keys() == {"own_echo"}


@pytest.mark.parametrize(("name", "key"), [(".mcp.json", "mcpServers"), (".vscode/mcp.json", "servers")])
def test_another_agents_list_waits_for_trust_and_is_protected(onefold, server, name, key):
    env = {"ONE": "${env:GIVEN}", "TWO": "${input:site-name}"}
    entry = stub("https://a.example//b", type="stdio", env=env, envFile="${workspaceFolder}/more.txt")
    asking = stub(env={"KEY": "${input:api-key}"})
    servers = json.dumps({"own": entry, "asking": asking, "broken": 1})
    onefold.write(name, f'\ufeff{{ // ours\r\n "{key}": {servers}, /* none */ "inputs": [],\r\n}}')
    onefold.write("more.txt", "THREE=3\r\n")
    onefold.write("sub/a.txt")
    onefold.commit_all()
    [refused] = onefold.results(call("edit_file", path=name, old_text="ours", new_text="mine"))
    assert "protected" in refused and "own_echo" not in server.requests[0].tools
    server.script = [call("own_where_am_i")]
    launch = {"cwd": onefold.work / "sub", "env": {"GIVEN": "1", "SITE_NAME": "2"}}
    run = onefold.run("-p", "Go", "--allow", "project-tools", **launch)
    seen = json.loads(server.requests[-1].results[0])
    assert [seen["env"][name] for name in ("ONE", "TWO", "THREE")] == ["1", "2", "3"]
    assert (seen["arguments"], Path(seen["folder"])) == (["https://a.example//b"], onefold.work)
    assert "Found: 2 MCP servers" in run.stderr and "so set API_KEY" in run.stderr and "broken" in run.stderr


def test_servers_that_cannot_start_are_named_and_none_outlives_the_agent(onefold, server, site):
    gone, pid_file = site(), onefold.outside / "pid"
    gone.close()
    broken = {
        "mute": (stub("mute", startupTimeout=1, env={"PID_FILE": str(pid_file)}), "did not answer"),
        "crash": (stub("crash"), "The database is missing"),
        "absent": ({"command": "no-such-program"}, ""),
        "empty": ({}, "command"),
        "refused": ({"url": gone.url}, ""),
        "lost": ({"url": site().url}, ""),
    }
    mcp_servers(onefold, good=stub(), **{name: entry for name, (entry, _) in broken.items()})
    mcp_servers(onefold, project=True, good=stub("crash"))
    server.script = [call("good_echo", text="fine"), lambda _: wait_until(pid_file.exists) and "Done."]
    run = onefold.run("-p", "Go", "--allow", "project-tools")
    assert run.code == 0 and server.requests[-1].results == ["fine"]
    assert "already taken" in run.stderr and "Traceback" not in run.stderr
    for name, (_, words) in broken.items():
        assert any(f"MCP server {name}: " in line and words in line for line in run.stderr.split("\n")), name
    if not WINDOWS:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid_file.read_text()), 0)


def test_a_bad_list_or_a_missing_extra_is_reported_and_the_agent_runs(onefold):
    onefold.write(onefold.config / "mcp.json", "{not json")
    mcp_servers(onefold, project=True, own=stub())
    plug_in(onefold, "without", "import sys\nsys.modules['mcp'] = None")
    run = onefold.run("-p", "Hi", "--allow", "project-tools")
    assert run.code == 0 and "mcpServers object" in run.stderr and "MCP needs the extra" in run.stderr


def test_an_http_server_gets_its_headers_and_may_hang_fail_or_go(onefold, site):
    def endpoint(request):
        if request.method != "POST" or "id" not in request.body:
            return Http(202 if request.method == "POST" else 405)
        parameters = request.body.get("params") or {}
        if parameters.get("name") == "fail":
            return Http(500, "Oops")
        if parameters.get("name") == "die":
            web.close()
            return Http(500)
        reply = mcp_stub.reply_to(request.body["method"], parameters) or (web.closed.wait() and {})
        return Http(200, {"jsonrpc": "2.0", "id": request.body["id"], **reply})

    web = site({"/mcp": endpoint})
    entry = {"url": f"{web.url}/mcp", "headers": {"Authorization": "Bearer ${OWN}"}, "autoApprove": [*mcp_stub.TOOLS]}
    mcp_servers(onefold, quick=entry | {"timeout": 2}, web=entry)
    steps = [call("quick_hang"), call("web_fail"), call("web_echo", text="hi"), call("web_die"), call("web_fail")]
    hung, failed, echo, died, dead = onefold.results(*steps, env={"OWN": "dummy-0123456789"})
    assert echo == "hi" and all("Try another way" in result for result in (hung, failed, died, dead))
    assert {request.headers["authorization"] for request in web.log} == {"Bearer dummy-0123456789"}


def test_the_real_servers_work_over_stdio(onefold, server):
    everything = ["echo", "get-sum", "get-tiny-image", "get-resource-links", "get-resource-reference"]
    files = ["write_file", "read_text_file"]
    mcp_servers(
        onefold,
        all={"command": reference_server("everything"), "autoApprove": everything},
        fs={"command": reference_server("filesystem"), "args": [str(onefold.outside)], "autoApprove": files},
    )
    note = str(onefold.outside / "note.txt")
    expected = [
        (call("all_echo", message="你好"), "你好"),
        (call("all_get-sum", a=2, b=40), "42"),
        (call("all_get-sum", a="two"), "Invalid"),
        (call("all_get-tiny-image"), "[image]"),
        (call("all_get-resource-links", count=1), "demo://"),
        (call("all_get-resource-reference"), "plaintext resource"),
        (call("fs_write_file", path=note, content="Written"), "Successfully"),
        (call("fs_read_text_file", path=note), "Written"),
        (call("fs_read_text_file", path=str(onefold.write("own.txt"))), "Access denied"),
    ]
    for (_, words), result in zip(expected, onefold.results(*(step for step, _ in expected)), strict=True):
        assert words in result
    assert len(server.requests[-1].of_kind("image")) == 1


@pytest.mark.skipif(not in_namespace(), reason="this server listens on every interface")
@pytest.mark.parametrize(("mode", "kind", "path"), [("streamableHttp", "http", "mcp"), ("sse", "sse", "sse")])
def test_the_real_server_works_over_http_also_after_a_restart(onefold, mode, kind, path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    def start():
        env = onefold.environment({"PORT": port})
        onefold.processes.append(subprocess.Popen([reference_server("everything"), mode], env=env, process_group=0))
        wait_until(listening, 60)
        return onefold.processes[-1]

    def stop():
        processes[-1].kill()
        processes[-1].wait()

    def after_a_restart(_):
        stop()
        processes.append(start())
        return call("all_echo", message="again")

    def after_its_death(_):
        stop()
        return call("all_echo", message="anyone?")

    mcp_servers(onefold, all={"type": kind, "url": f"http://127.0.0.1:{port}/{path}", "autoApprove": ["echo"]})
    processes = [start()]
    alive, again, dead = onefold.results(call("all_echo", message="hi"), after_a_restart, after_its_death)
    assert (alive, again) == ("Echo: hi", "Echo: again") and "Try another way" in dead
