"""Whatever part of a file a small model gives, only the definition or setting that it was asked to change may go."""

import textwrap
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from onefold_plugins.small_models.placement import edit_for

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)

FORMS = {  # the opening of a file, an entry, and the end
    "python": ("import os\n\n", "def {name}(x):\n    log(x)\n    return {value}\n\n", ""),
    "decorated": ("", "@route\n@{name}_guard\ndef {name}(x):\n    return {value}\n\n", ""),
    "methods": ("class Shop:\n", "    def {name}(self):\n        return {value}\n\n", ""),
    "nested": ("class Shop:\n  class Inner:\n", "    def {name}(self):\n      return {value}\n", ""),
    "functions": ("", "function {name}(x) {{\n  return {value};\n}}\n\n", "module.exports = all;\n"),
    "arrows": ("", "const {name} = (x) => {{\n  return {value};\n}};\n", ""),
    "members": ("class Shop {\n", "  {name}(x) {{\n    return {value};\n  }}\n", "}\n"),
    "go": ("package shop\n\n", "func (s *Shop) {name}() int {{\n\treturn {value}\n}}\n\n", ""),
    "json": ("{\n", '  "{name}": {value},\n', '  "last": 0\n}\n'),
    "ini": ("[shop]\n", "{name} = {value}\n", "\n[other]\nport = 1\n"),
    "toml": ("", "[{name}]\nsize = {value}\n\n", ""),
    "yaml": ("services:\n", "  {name}:\n    size: {value}\n", ""),
    "shell": ("#!/bin/sh\n", "export {name}={value}\n", ""),
}
NAMES = st.permutations(["port", "ports", "host", "load", "load_all", "total", "debug"])
TASKS = ["Change {} so that it is 7", "Add {}", "It needs {}", "把 {} 改成 7", "加一个 {}"]


@st.composite
def drafts(draw):
    """A file, a task, a block that leaves out any of the other entries, and the entry that is to change."""
    opening, form, end = FORMS[draw(st.sampled_from(list(FORMS)))]
    names = draw(NAMES)[: draw(st.integers(2, 6))]
    target = draw(st.sampled_from(names))
    entries = {name: form.format(name=name, value=draw(st.integers(1, 2))) for name in names}
    changed = entries[target] if draw(st.booleans()) else ""  # or else the target is new
    text = opening + "".join(changed if name == target else entries[name] for name in names) + end
    entries[target] = form.format(name=target, value=7)
    block = "".join(entries[name] for name in names if name == target or draw(st.booleans()))
    block = opening + block + end if draw(st.booleans()) else textwrap.dedent(block)
    return text, draw(st.sampled_from(TASKS)).format(target), block, changed


@seeded
@given(draft=drafts())
def test_no_line_outside_the_changed_entry_is_lost(draft):
    text, task, block, changed = draft
    if edit := edit_for(block, text, task):
        had, may_go, has = (Counter(filter(None, part.split("\n"))) for part in (text, changed, applied(text, *edit)))
        assert not had - may_go - has


@seeded
@given(form=st.sampled_from(list(FORMS.values())), names=NAMES, number=st.integers(0, 6), task=st.sampled_from(TASKS))
def test_a_whole_file_with_one_more_entry_is_saved_as_it_is(form, names, number, task):
    def file(names):
        return form[0] + "".join(form[1].format(name=name, value=1) for name in names) + form[2]

    text, block = file(names[:number] + names[number + 1 :]), file(names)
    assert applied(text, *edit_for(block, text, task.format(names[number]))) == block


def applied(text, old, new):
    return text.replace(old, new, 1) if old else text + new
