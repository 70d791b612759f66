"""The copy that tests/wine.sh makes for Python 3.14. These run anywhere, so new syntax cannot break it unseen."""

import ast
from pathlib import Path

from harness import SOURCE
from script import call
from wine import bridge


def is_new(node):
    """`ast.parse` accepts these whatever its `feature_version`."""
    match node:
        case ast.Import() | ast.ImportFrom():
            return node.is_lazy
        case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
            return isinstance(node.elt, ast.Starred)
        case ast.DictComp():
            return node.value is None
    return False


def new_syntax(path):
    module = ast.parse(path.read_bytes(), path.name, feature_version=(3, 14))
    return [ast.unparse(node) for node in ast.walk(module) if is_new(node)]


def test_new_syntax_is_noticed(tmp_path):
    lines = ["lazy import a", "lazy from a import b", "[*a for a in b]", "{**a for a in b}"]
    sample = tmp_path / "sample.py"
    sample.write_text("\n".join(lines))
    assert new_syntax(sample) == lines


def test_no_syntax_of_3_15_is_left(tmp_path):
    for source in (SOURCE, *Path(__file__).parents[1].glob("*/*.py")):
        copy = source.copy_into(tmp_path)
        bridge.rewrite(copy)
        assert new_syntax(copy) == [], source.name


def test_the_rewritten_program_does_a_task_without_importing_what_it_does_not_use(onefold):
    bridge.rewrite(onefold.copy_program())
    assert "lazy import ast" not in onefold.program.read_text()
    Path(bridge.__file__).with_name("stand_ins.py").copy_into(onefold.program.parent)
    onefold.write(onefold.program.with_name("xllamacpp.py"), "raise ImportError")
    results = onefold.results(call("write_file", path="a.txt", content="树"), call("read_file", path="a.txt"))
    assert results == ["Created a.txt.", "树"]
