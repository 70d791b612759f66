"""Whatever the encoding and line endings, an edit changes only the bytes of its match."""

import re

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from workspaces import context_of, workspace_of

# In Shift-JIS and Big5 the second byte of 表, ソ, 功 and 許 is a backslash.
UNIVERSAL = ["配置文件，请勿修改", "déjà vu", "🎄", "\u2028"]
FORMS = {  # name: the codec, what starts the file, and phrases to write in it
    "utf-8": ("utf-8", b"", UNIVERSAL),
    "utf-8-bom": ("utf-8", b"\xef\xbb\xbf", UNIVERSAL),
    "utf-16-le": ("utf-16-le", b"\xff\xfe", UNIVERSAL),
    "utf-16-be": ("utf-16-be", b"\xfe\xff", UNIVERSAL),
    "gbk": ("gbk", b"", ["配置文件，请勿修改", "计算总和", "返回用户列表"]),
    "big5": ("big5", b"", ["設定檔，請勿修改", "成功", "許可使用者"]),
    "shift-jis": ("shift_jis", b"", ["設定を読み込む", "表示する", "ソースの説明"]),
    "koi8-r": ("koi8_r", b"", ["Привет, мир", "файл настроек"]),
    "euc-jp": ("euc_jp", b"", ["設定を読み込む", "表示する"]),
    "iso-2022-jp": ("iso2022_jp", b"", ["設定を読み込む", "表示する"]),
    "utf-32-be": ("utf-32-be", b"\0\0\xfe\xff", UNIVERSAL),
    "cp1252": ("cp1252", b"", ["déjà vu", "größer", "“café” – €5"]),
}
ENDINGS = {"lf": ["\n"], "crlf": ["\r\n"], "cr": ["\r"], "mixed": ["\n", "\r\n"]}
CODE = ["x = 1", "\t", "    ", "\\", "(.*)", "'", '"', "$1", "\\n", "\x0c"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=15)


@pytest.fixture(scope="module")
def context(agent):
    with workspace_of(agent) as workspace:
        yield context_of(agent, workspace)


@pytest.fixture(scope="module")
def path(context):
    return context.workdir / "file.txt"


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("form", FORMS)
@seeded
@given(data=st.data())
def test_an_edit_changes_only_its_match(agent, context, path, form, ending, data):
    codec, mark, phrases = FORMS[form]
    lines = st.lists(st.lists(st.sampled_from(CODE + phrases), max_size=4).map(" ".join), min_size=1, max_size=4)
    endings = st.sampled_from(ENDINGS[ending])

    def joined(parts):
        return parts[0] + "".join(data.draw(endings) + part for part in parts[1:])

    before, after = joined(data.draw(lines)), joined([*data.draw(lines), f"# {phrases[0]}", *data.draw(lines)])
    old, new = (f"{tag}<{chr(10).join(data.draw(lines))}>".split("\n") for tag in ("OLD", "NEW"))
    match = joined(old)
    local = re.search(r"\r\n|\r|\n", match + after)[0]
    path.write_bytes(mark + (before + match + after).encode(codec))

    agent.edit_file(context, path.name, "\n".join(old), "\n".join(new), encoding="" if "utf" in codec else codec)

    assert path.read_bytes() == mark + (before + local.join(new) + after).encode(codec)


@settings(seeded, max_examples=300)
@given(pieces=st.lists(st.binary(max_size=30).map(lambda data: data.replace(b"\0", b"\x81")), min_size=2, max_size=4))
def test_any_bytes_around_ascii_matches_stay(agent, context, path, pieces):
    path.write_bytes(b"#" + b"\n\n\n OLD_TEXT ".join(pieces))
    agent.edit_file(context, path.name, "OLD_TEXT", "new", replace_all=True)
    assert path.read_bytes() == b"#" + b"\n\n\n new ".join(pieces)


@settings(seeded, max_examples=150)
@given(
    units=st.permutations(["\t", "  ", "    "]),
    depths=st.lists(st.integers(0, 3), max_size=4),
    outer=st.integers(0, 2),
    ending=st.sampled_from(["\n", "\r\n"]),
)
def test_a_loose_match_takes_on_the_indentation_of_the_file(agent, context, path, units, depths, outer, ending):
    def block(unit, base, name, levels, end="\n"):
        return "".join(f"{unit * (base + level)}{name}{number}(){end}" for number, level in enumerate(levels))

    real, typed = units[:2]
    head, tail = f"甲，乙  {ending}", f"“end” \t{ending}"
    path.write_bytes((head + block(real, outer, "old", [0, 1], ending) + tail).encode())
    assume(block(typed, 0, "old", [0, 1]) not in path.read_text("utf-8"))  # an exact match is taken literally
    agent.edit_file(context, path.name, block(typed, 0, "old", [0, 1]), block(typed, 0, "new", [0, *depths]))
    assert path.read_bytes().decode() == head + block(real, outer, "new", [0, *depths], ending) + tail


def patched(lines, diff):
    """The lines after a unified diff, whose numbers and context must all be right."""
    result, position = [], 0
    for line in diff.split("\n") if diff else ():
        if header := re.fullmatch(r"@@ -(\d+)(,\d+)? \+(\d+)(,\d+)? @@", line):
            start = int(header[1]) - (header[2] != ",0")
            result, position = result + lines[position:start], start
            assert len(result) == int(header[3]) - (header[4] != ",0")
            continue
        if line[0] != "+":
            assert lines[position] == line[1:]
            position += 1
        if line[0] != "-":
            result.append(line[1:])
    return result + lines[position:]


LINES = st.lists(st.sampled_from(["}", "a", "return 1", "x = 1", "x = 2", "1,2,3", "one more line"]), max_size=25)


@settings(seeded, max_examples=400)
@given(old=LINES, new=LINES, margin=st.sampled_from([0, 3, 1500]))
def test_a_diff_leads_from_the_old_text_to_the_new(agent, old, new, margin):
    around = [f"line {number}" for number in range(margin)]
    old, new = ([*around, *lines, *around] for lines in (old, new))
    diff = agent.diff_of(*("".join(f"{line}\n" for line in lines) for lines in (old, new)))
    assert patched(old, diff) == new


@settings(seeded, max_examples=300)
@given(text=st.text("ab\r\n", max_size=30), old=st.text("ab\n", min_size=1, max_size=4))
def test_a_line_break_in_old_text_matches_each_kind(agent, text, old):
    expected = [match.span() for match in re.finditer(old.replace("\n", r"(?>\r\n|\r|\n)"), text)]
    assert [span[:2] for span in agent.exact_matches(text, old, "")] == expected
