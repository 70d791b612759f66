"""What the agent tells a model that talks instead of acting, and the extra care that a local model gets."""

import json

import pytest
from script import Error, bash, call

FIX = "Fix the typo in greet.py"
EDIT = {"name": "edit_file", "arguments": {"path": "greet.py", "old_text": "helo", "new_text": "hello"}}


@pytest.fixture
def local(onefold):
    onefold.wire, onefold.env["MODEL_ID"] = "chat", "local-8b"
    onefold.write("greet.py", "def greet():\n    return 'helo'\n")
    return onefold


def test_a_model_that_announces_an_action_is_nudged_once(local, server):
    server.script = ["Let me run the tests.", "I'll run them now.", "Never asked for."]
    assert local.run("-p", "Check the project").stdout == "I'll run them now.\n"
    assert "You called no tool" in server.requests[1].texts("user")[-1]


@pytest.mark.parametrize("model", ["claude-sonnet-4-6", "glm-4.5", "qwen-plus"])
@pytest.mark.parametrize("answer", ["Use this:\n```python\nx = 1\n```", "It is right already. Let me know if not."])
def test_an_ordinary_answer_costs_a_hosted_model_one_request(onefold, server, model, answer):
    server.script = [answer]
    assert onefold.run("-p", FIX, env={"MODEL_ID": model}).code == 0
    assert [request.texts("user")[-1] for request in server.requests] == [FIX]


def test_a_local_model_may_answer_a_question_with_code(local, server):
    server.script = ["Like this:\n```sh\nsed -i s/helo/hello/ greet.py\n```"]
    assert local.run("-p", "How do I fix the typo in greet.py?").code == 0
    assert len(server.requests) == 1 and "helo" in local.read("greet.py")


@pytest.mark.parametrize(
    ("text", "runs"),
    [
        ("Here goes.\n<tool_call>\nCALL\n</tool_call>", True),
        ("<tools>CALL</tool_call>", True),
        ("```\n<tool_call>CALL</tool_call>\n```", False),
        ("You could send `<tool_call>CALL</tool_call>`.", False),
        ("The call would be CALL", False),
        ("CALL", False),
    ],
)
def test_a_call_written_as_text_runs_only_from_the_model_s_own_tags(local, server, text, runs):
    server.script = [text.replace("CALL", json.dumps(EDIT))]
    local.run("-p", FIX)
    assert ("hello" in local.read("greet.py")) == runs


def test_a_hosted_model_s_tags_are_only_text(local, server):
    server.script = [f"<tool_call>{json.dumps(EDIT)}</tool_call>"]
    local.run("-p", FIX, env={"MODEL_ID": "qwen-plus"})
    assert "helo" in local.read("greet.py")


def test_a_local_model_cannot_erase_a_function_or_break_a_file_by_accident(local):
    _, erased, broken = local.results(
        call("read_file", path="greet.py"),
        call("write_file", path="greet.py", content="def other():\n    pass\n"),
        call("edit_file", path="greet.py", old_text="'helo'", new_text="'hello"),
    )
    assert "would erase greet" in erased and "syntax error" in broken
    assert local.read("greet.py") == "def greet():\n    return 'helo'\n"


def test_a_file_read_in_the_same_reply_is_still_unseen(onefold):
    onefold.write("notes", "precious\n")
    write = call("write_file", path="notes", content="new\n")
    _, refused, kept, written = onefold.results([call("read_file", path="notes"), write], bash("cat notes"), write)
    assert "not yet seen" in refused and kept == "precious" and written == "Wrote notes."


def test_a_tool_s_name_is_not_run_as_a_command(onefold):
    onefold.write("notes", "precious\n")
    [result] = onefold.results(bash("read_file notes | sed s/a/b/ > notes"))
    assert "read_file is a tool" in result and onefold.read("notes") == "precious\n"


def test_an_editor_that_would_wait_for_keys_is_not_started(onefold):
    assert "vi needs a terminal" in onefold.results(bash("cd . && vi notes"))[0]


@pytest.mark.parametrize(
    "astray",
    [
        ["I have fixed it."],
        [json.dumps(EDIT)],
        [bash("sed s/helo/hello/ greet.py"), "It has been fixed."],
        [call("read_file", path="greet.py")] * 2,
        [Error(400, "local-8b does not support tools")],
    ],
)
def test_a_local_model_that_cannot_work_with_tools_is_guided_instead(local, server, astray):
    save = json.dumps({"name": "save", "arguments": {"paths": ["greet.py"]}})
    server.script = [*astray, "```python\ndef greet():\n    return 'hello'\n```", save, "Fixed."]
    assert local.run("-p", FIX).stdout == "Fixed.\n"
    assert ["tools" in request.body for request in server.requests] == [True] * len(astray) + [False] * 3
    assert local.read("greet.py") == "def greet():\n    return 'hello'\n"


def test_a_local_model_that_works_with_tools_makes_no_further_request(local, server):
    server.script = [call(EDIT["name"], **EDIT["arguments"]), "It has been fixed:\n```python\nreturn 'hello'\n```"]
    assert local.run("-p", FIX).code == 0
    assert ["tools" in request.body for request in server.requests] == [True, True]


def test_only_a_local_model_is_shown_related_files_and_never_secret_ones(local, server):
    local.write("main.py", "import tax\n")
    local.write("lib/tax.py", "RATE = 19\n")
    local.write("lib/other.py", "UNRELATED = 1\n")
    local.write("pins.txt", "jinja2==3.0\n")
    local.write("secrets.yaml", "jinja2: hunter\n")
    local.write("db.yaml", "name: jinja2\npassword: hunter\n")
    for model in ("local-8b", "qwen-plus"):
        local.run("-p", "Why does main.py need jinja2?", env={"MODEL_ID": model})
    own, hosted = ("".join(request.texts("user")) for request in server.requests)
    assert "RATE = 19" in own and "jinja2==3.0" in own and "UNRELATED" not in own and "hunter" not in own
    assert "lib/tax.py" in hosted and "RATE = 19" not in hosted and "import tax" in hosted


def test_code_in_an_answer_does_not_cost_a_local_model_its_tools(local, server):
    server.script = [answer := "It looks odd:\n```python\nreturn 'helo'\n```"]
    assert local.run("-p", "Look over greet.py").stdout == f"{answer}\n" and len(server.requests) == 1


def test_a_related_file_that_git_ignores_is_not_shown(local, server):
    local.git("init", "-q")
    local.write(".gitignore", "own.txt\n")
    local.write("own.txt", "jinja2 is my own business\n")
    local.write("pins.txt", "jinja2==3.0\n")
    local.run("-p", "Why do we need jinja2?")
    assert b"jinja2==3.0" in server.requests[0].raw and b"my own business" not in server.requests[0].raw
