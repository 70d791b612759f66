"""The plug-in API is small, is all on one page, and is all that our own plug-ins use."""

import ast
import re
import symtable

import pytest
from harness import SOURCE
from script import call, write

TEXT = SOURCE.read_text("utf-8")
PAGE = (SOURCE.parent / "docs/plug-in-api.md").read_text("utf-8")
CORE, REST = re.split(r"(?m)^# \d+\. Built-in plug-ins$", TEXT)
LAST_SECTION = REST.partition('\nif __name__ == "__main__":')[0]
BUNDLED = {
    path.relative_to(SOURCE.parent).as_posix(): path.read_text("utf-8")
    for path in sorted(SOURCE.parent.glob("onefold_plugins/**/*.py"))
}
PRIVATE = {"workspace", "plug_ins"}  # of a Context


def first_column(heading):
    """The names in the first column of the tables under one heading of the page."""
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    return {*re.findall(r"`(\w+)", cell) for cell in re.findall(r"(?m)^\| (.+?) \|", section)}


def globals_used(table):
    own = {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(globals_used, table.get_children()))


def reaches_past(source, public, in_scope=frozenset()):
    """What a plug-in takes from the core beyond the API. `in_scope` are the core's names that it need not import."""
    found = globals_used(symtable.symtable(source, "plug-in", "exec")) & in_scope - public
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.ImportFrom(module="agent", names=names):
                found |= {alias.name for alias in names} - public
            case ast.Import(names=names) if any(alias.name == "agent" for alias in names):
                found.add("import agent")
            case ast.Attribute(attr=name) if name in PRIVATE:
                found.add(f".{name}")
    return found


@pytest.fixture(scope="module")
def public(agent):
    return {*agent.__all__, "__version__"}


@pytest.fixture(scope="module")
def core_names():
    symbols = symtable.symtable(CORE, "core", "exec").get_symbols()
    return {symbol.get_name() for symbol in symbols if symbol.is_assigned()}


def test_the_api_has_at_most_60_names_and_the_page_has_each(agent):
    assert len(set(agent.__all__)) == len(agent.__all__) <= 60
    assert [name for name in agent.__all__ if not hasattr(agent, name)] == []
    assert [name for name in agent.__all__ if not re.search(rf"`@?{name}\b", PAGE)] == []


def test_the_page_lists_exactly_the_hooks_and_the_context(agent):
    assert first_column("Hooks") == {*agent.HOOKS, *(name for name in vars(agent.Driver) if name[0] != "_")}
    attributes = {*dir(agent.Context), *agent.Context.__annotations__}
    assert first_column("The context") - {"context"} == {name for name in attributes if name[0] != "_"} - PRIVATE


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_plug_in_uses_only_the_api(public, name):
    assert reaches_past(BUNDLED[name], public) == set()


def test_the_built_in_plug_ins_use_only_the_api(public, core_names):
    assert reaches_past(LAST_SECTION, public, core_names) == set()


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("from agent import tool, dispatch", "dispatch"),
        ("lazy from agent import Workspace as Folder", "Workspace"),
        ("from agent import *", "*"),
        ("def late():\n    import os, agent as core", "import agent"),
        ("def peek(context):\n    return context.workspace.seen", ".workspace"),
        ("def peek(self):\n    return self.context.plug_ins", ".plug_ins"),
        ("class Own:\n    def cut(self, git):\n        return clip(git, MB)", "clip"),
        ("def hinted(space: Workspace): ...", "Workspace"),
    ],
)
def test_the_check_notices_a_plug_in_that_reaches_past(public, core_names, source, found):
    assert reaches_past(source, public, core_names) == {found}


def test_every_hook_has_a_user(agent):
    used = re.findall(r'(?m)^@hook\("(\w+)"\)', "\n".join([LAST_SECTION, *BUNDLED.values()]))
    assert set(used) == set(agent.HOOKS)


def test_the_loop_fits_on_one_screen():
    [loop] = (node for node in ast.parse(CORE).body if getattr(node, "name", "") == "agent_loop")
    assert loop.end_lineno - loop.lineno + 1 < 40


def test_the_example_on_the_page_works(onefold, server):
    onefold.write(onefold.config / "tools/example.py", re.search(r"(?s)```python\n(.*?)```", PAGE)[1])
    onefold.write("notes.txt", "one two three")
    server.script = [[call("count_words", path="notes.txt"), write("uv.lock"), write("other.txt")]]
    onefold.repl().ask("/review-file notes.txt")
    assert server.requests[0].texts("user")[-1] == "Review notes.txt. Change nothing."
    count, locked, other = server.requests[1].results
    assert (count, other) == ("3", "Created other.txt.")
    assert locked.startswith("Lock files are generated") and not (onefold.work / "uv.lock").exists()
