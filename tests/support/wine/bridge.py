"""Rewrites a scratch copy of the project so that Python 3.14 can run it: bridge.py FILE_OR_FOLDER

It is for a Wine rig with no Windows build of 3.15, and itself runs on 3.15. The new code needs stand_ins.py.
"""

import ast
import sys
from pathlib import Path

NEW_BUILT_INS = ("frozendict", "sentinel")
ITEM = "_unpacked_item"


class Bridge(ast.NodeTransformer):
    def __init__(self):
        self.needed = False

    def visit_Name(self, node):
        self.needed |= node.id in NEW_BUILT_INS
        return node

    def visit_Assign(self, node):
        """3.14 ignores `__lazy_modules__`, and Wine takes 20 s to import a whole SDK. So more of it is a catalogue."""
        self.generic_visit(node)
        if ast.unparse(node.targets[0]) == "CATALOGUES":
            node.value = ast.Call(ast.Name("WithTypePackages"), [node.value])
        return node

    def defer(self, node):
        """`lazy import a, b` becomes one call of `defer_import` for each name."""
        if not node.is_lazy:
            return node
        self.needed = True
        calls = []
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            statement = ast.unparse(node.__replace__(names=[alias], is_lazy=0))
            calls += ast.parse(f"defer_import(globals(), {name!r}, {statement!r})").body
        return calls

    def flatten(self, node):
        """`[*items for ...]` becomes `[item for ... for item in items]`."""
        self.generic_visit(node)
        if isinstance(node.elt, ast.Starred):
            self.needed = True
            node.generators.append(ast.comprehension(ast.Name(ITEM, ast.Store()), node.elt.value, is_async=0))
            node.elt = ast.Name(ITEM)
        return node

    visit_Import = visit_ImportFrom = defer
    visit_ListComp = visit_SetComp = visit_GeneratorExp = flatten


def rewrite(path):
    """A file that uses nothing new stays as it is."""
    bridge = Bridge()
    module = bridge.visit(ast.parse(path.read_bytes()))
    if bridge.needed:
        [stand_ins] = ast.parse("from stand_ins import *").body
        module.body.insert(1 if ast.get_docstring(module) else 0, stand_ins)
        path.write_text(ast.unparse(module), "utf-8")


if __name__ == "__main__":
    target = Path(sys.argv[1])
    for file in target.rglob("*.py") if target.is_dir() else [target]:
        rewrite(file)
