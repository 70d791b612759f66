"""Libraries load when they are first used, and a plug-in's imports keep their meaning."""

import ast
import json

import pytest
from extending import plug_in
from harness import SOURCE
from script import call

MODULES = '''
    import sys

    @tool
    def modules() -> list:
        """List the loaded modules."""
        return [name for name in sys.modules if name.startswith(PREFIXES)]
'''


@pytest.fixture
def library(onefold):
    """Writes a module where plug-ins can import it."""
    onefold.env["PYTHONPATH"] = onefold.outside
    return lambda name, source="VALUE = 42": onefold.write(onefold.outside / f"{name}.py", source)


def test_all_imports_stand_at_the_top_of_agent_py():
    module = ast.parse(SOURCE.read_bytes())
    imports = [node for node in ast.walk(module) if isinstance(node, ast.Import | ast.ImportFrom)]
    assert imports and [node.lineno for node in imports if node not in module.body] == []


def test_a_plug_in_keeps_its_plain_imports_eager_and_its_lazy_ones_lazy(onefold, library):
    library("own_eager")
    library("own_lazy")
    source = '''
    import own_eager
    lazy import own_lazy

    PREFIXES = "own_"

    @tool
    def use() -> int:
        """Use the library."""
        return own_lazy.VALUE
    '''
    plug_in(onefold, "imports", source + MODULES)
    before, value, after = onefold.results(call("modules"), call("use"), call("modules"))
    assert (json.loads(before), value, json.loads(after)) == (["own_eager"], "42", ["own_eager", "own_lazy"])


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import absent", "ModuleNotFoundError: No module named 'absent'"),
        ("from os import absent", "ImportError: cannot import name 'absent' from 'os'"),
        ("raise RuntimeError('no licence file')", "RuntimeError: no licence file"),
        ("raise RuntimeError('see above') from ImportError('DLL load failed')", "ImportError: DLL load failed"),
    ],
)
def test_a_lazy_import_that_fails_names_the_real_cause(onefold, library, source, reason):
    library("broken", source)
    plug_in(onefold, "late", 'lazy import broken\n@tool\ndef use():\n    "Use it."\n    return broken.VALUE')
    [result] = onefold.results(call("use"))
    assert result.startswith(reason)


def test_a_turn_loads_one_sdk_and_few_of_its_thousands_of_modules(onefold, wire):
    plug_in(onefold, "count", '    PREFIXES = ("anthropic", "openai", "mcp", "ddgs", "chardet")' + MODULES)
    loaded = json.loads(onefold.results(call("modules"))[0])
    assert {name.partition(".")[0] for name in loaded} == {"anthropic" if wire == "messages" else "openai"}
    assert len(loaded) < 60


def test_a_plug_in_can_use_the_rest_of_each_sdk(onefold, server, wire):
    source = f'''
        import anthropic, langfuse, openai
        from anthropic import AnthropicBedrock
        from openai.types.chat import ChatCompletionChunk

        @tool
        def ask() -> list:
            """Ask both SDKs, through their usual calls."""
            question = dict(max_tokens=100, messages=[dict(role="user", content="Hi")])
            claude = anthropic.Anthropic(api_key="{server.key}", base_url="{server.url}")
            with claude.messages.stream(model="claude-sonnet-4-6", **question) as stream:
                first = stream.get_final_message().content[0].text
            gpt = openai.OpenAI(api_key="{server.key}", base_url="{server.url}/v1")
            chunks = list(gpt.chat.completions.create(model="gpt-4o-mini", stream=True, **question))
            assert isinstance(chunks[0], ChatCompletionChunk)
            second = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
            return [first, second, AnthropicBedrock.__name__, langfuse.observe(lambda: 1)()]
    '''
    plug_in(onefold, "sdks", source)
    [result] = onefold.results(call("ask"), "One.", "Two.")
    assert json.loads(result) == ["One.", "Two.", "AnthropicBedrock", 1]


def test_a_tracing_library_that_cannot_load_is_named_and_does_not_hold_up_the_exit(onefold, server, sink, library):
    library("langfuse", "raise RuntimeError('half installed')")
    server.script = [*(call("read_file", path=".", limit=number) for number in range(1, 20)), "Done."]
    run = onefold.run("-p", "Look around")
    assert (run.code, run.stdout) == (0, "Done.\n")
    assert run.stderr.count("Tracing failed: RuntimeError: half installed") == 1


def test_the_tools_schemas_are_the_same_when_they_are_recalled_or_their_file_is_damaged(onefold, server):
    for _ in range(2):
        onefold.run("-p", "Hi")
    onefold.write(onefold.data / "choices/schemas.json", '{"cut')
    onefold.run("-p", "Hi")
    made, recalled, made_again = (request.tools for request in server.requests)
    assert made == recalled == made_again and "command" in made["bash"]["input_schema"]["properties"]
