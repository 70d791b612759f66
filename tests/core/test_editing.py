"""edit_file and write_file, as the model meets them."""

import os
import stat

import pytest
from isolation import WINDOWS
from script import Reply, call, edit, read, write

CODE = "def f(x):\n    return x + 1\n"
posix_only = pytest.mark.skipif(WINDOWS, reason="needs POSIX links, modes and locales")


def edit_all(onefold, cases):
    """Each case is a file, old text and new text. Returns each result with the file's bytes afterwards."""
    paths = [onefold.write(f"{number}.txt", case[0]) for number, case in enumerate(cases)]
    results = onefold.results([edit(path.name, *case[1:3]) for path, case in zip(paths, cases, strict=True)])
    return [(result, path.read_bytes()) for result, path in zip(results, paths, strict=True)]


def test_one_comment_in_much_code_decides_the_encoding(onefold):
    comments = {"gbk": ("计算总和", "返回结果"), "big5": ("計算總和", "傳回結果"), "cp1252": ("größer", "déjà vu")}
    comments["shift_jis"] = ("日本語のコメント", "設定を読み込む")

    def source(codec, which):
        return f"{CODE * 100}# {comments[codec][which]}\n{CODE}".encode(codec)

    outcomes = edit_all(onefold, [(source(codec, 0), *comments[codec]) for codec in comments])
    assert [data for _, data in outcomes] == [source(codec, 1) for codec in comments]


def test_a_character_that_the_encoding_lacks_is_refused(onefold):
    gbk, western = f"# 计算总和\n{CODE}".encode("gbk"), f"# café\n{CODE}".encode("cp1252")
    [emoji, chinese] = edit_all(onefold, [(gbk, "总和", "🎄"), (western, "café", "中")])
    assert "gbk, which cannot hold '🎄'" in emoji[0] and emoji[1] == gbk
    assert "cp1252, which cannot hold '中'" in chinese[0] and chinese[1] == western


def test_bytes_outside_the_match_stay(onefold):
    filler, bom = b"line\n" * 48, b"\xef\xbb\xbf"
    cases = [
        (b"caf\xe9\n" + filler + b"old\n", "old", "new", b"caf\xe9\n" + filler + b"new\n"),
        (b"\xff\xff\x81 \n" + filler + b"old\n", "old", "new", b"\xff\xff\x81 \n" + filler + b"new\n"),
        (bom + b"first\nsecond\n", "first", "1st", bom + b"1st\nsecond\n"),
        (bom + b"\tfirst\n", "    first", "    1st", bom + b"\t1st\n"),
        (b"a\r\nb\r\nc\r\n", "a\nb", "a\nx\nb", b"a\r\nx\r\nb\r\nc\r\n"),
        (b"a\nb\nc\n", "a\r\nb", "a\r\nx\r\nb", b"a\nx\nb\nc\n"),
        (b"a\rb\rc\r", "a\nb", "a\nx\nb", b"a\rx\rb\rc\r"),
        (b"a\nb\r\nc\r\nd\n", "b\nc", "b\nx\nc", b"a\nb\r\nx\r\nc\r\nd\n"),
        (b"a\r\nlast", "last", "last\nmore", b"a\r\nlast\r\nmore"),
        (b"a\n", "a", r"\1 \g<0> $& \n", b"\\1 \\g<0> $& \\n\n"),
    ]
    assert [data for _, data in edit_all(onefold, cases)] == [case[3] for case in cases]


def test_a_match_that_differs_in_indentation_or_quotes_is_applied(onefold):
    go = "func f() {\n\tif a {\n\t\tb()\n\t}\n}\n"
    nested = "class A:\n    def f(self):\n        return 1\n"
    cases = [
        (
            go,
            "    if a {\n        b()\n    }",
            "    if a {\n        if c {\n            b()\n        }\n    }",
            "func f() {\n\tif a {\n\t\tif c {\n\t\t\tb()\n\t\t}\n\t}\n}\n",
        ),
        (nested, "def f(self):\n    return 1\n", "def f(self):\n    x = 2\n    return x\n",
         "class A:\n    def f(self):\n        x = 2\n        return x\n"),
        ("if a:\n  b\nc\n", "if a:\n    b", "if a:\n    if d:\n        b", "if a:\n  if d:\n    b\nc\n"),
        ("甲，乙  \n他说“好”，走了。 \n", '说"好"', "说“行”", "甲，乙  \n他说“行”，走了。 \n"),
        ("x = 'a'\n", 'x = "a"', 'x = "b"', 'x = "b"\n'),
        ("a  \r\n\r\nb\r\n", "a\n\nb\n", "c\n\nd\n", "c\r\n\r\nd\r\n"),
        ("a\n\tgone\nb\n", "    gone\n", "", "a\nb\n"),
        (nested.replace("1", "'a'"), 'def f(self):\n        return "a"', "def f(self):\n        pass\n    x = 1",
         "class A:\n    def f(self):\n        pass\n    x = 1\n"),
        ("a\nx = 1", "x = 1\n", "x = 2\n", "a\nx = 2"),
    ]  # fmt: skip
    assert [data.decode() for _, data in edit_all(onefold, cases)] == [case[3] for case in cases]


def test_a_loose_match_never_lands_in_part_of_another_line(onefold):
    cases = [
        ("x = 10\n", "x = 1\n", "x = 2\n"),
        ("x = 1 + y\n", "x = 1\n", "x = 2\n"),
        ("    max_count = 1\n", "    count = 1", "    count = 2"),
        ("# run()\n", "\nrun()", "\nstop()"),
        ("if a:\n    b\nc\n", "    b\n    c", "    d"),
    ]
    for case, (result, data) in zip(cases, edit_all(onefold, cases), strict=True):
        assert "old_text is not in" in result and data.decode() == case[0]


def test_old_text_must_match_once_unless_replace_all(onefold):
    onefold.write("a.txt", "x\ny\nx\n")
    onefold.write("b.txt", "x\ny\nx\n")
    onefold.write("c.txt", "\tf('a')\n\t\tf('a')\n")
    steps = [edit("a.txt", "x", "z"), edit("b.txt", "x", "z", replace_all=True), edit("c.txt", 'f("a")', "g()")]
    twice, every, loose, empty, same = onefold.results([*steps, edit("a.txt", "", "z"), edit("a.txt", "y", "y")])
    assert "2 times (lines 1, 3)" in twice and "2 places" in every and "2 times" in loose
    assert "Added to the end" in empty and "Nothing changed" in same
    assert (onefold.read("a.txt"), onefold.read("b.txt")) == ("x\ny\nx\nz", "z\ny\nz\n")


def test_a_miss_shows_the_nearest_lines_and_the_next_try_succeeds(onefold):
    onefold.write("big.py", "".join(f"def step_{n}(value):\n\treturn scale(value, {n})\n\n" for n in range(400)))

    def try_again(request):
        shown = request.results[-1]
        return edit("big.py", shown[shown.index("def step_217") :].partition("\n\n")[0], "found = 1")

    miss, hit = onefold.results(edit("big.py", "def step_217(val):\n    return scale(val)", "found = 1"), try_again)
    assert "\treturn scale(value, 217)" in miss and len(miss) < 500
    assert hit == "Edited big.py." and "216)\n\nfound = 1\n\ndef step_218" in onefold.read("big.py")


def test_a_file_is_replaced_only_after_all_of_it_was_read(onefold):
    onefold.write("a.txt", "1\n2\n3\n")
    onefold.write("empty.txt")
    unread, _, partly, _, written, again, empty = onefold.results(
        write("a.txt", "stub"),
        read("a.txt", limit=2),
        write("a.txt", "stub 2"),
        read("a.txt", offset=3),
        write("a.txt", "new\n"),
        write("a.txt", "newer\n"),
        write("empty.txt", "filled"),
    )
    assert "have not read" in unread and "have not read" in partly
    assert written == again == "Wrote a.txt." and empty == "Wrote empty.txt."
    assert onefold.read("a.txt") == "newer\n"


def test_what_the_person_saved_after_a_read_survives(onefold):
    onefold.write("a.txt", "one\ntwo\n")
    _, stale, edited, still_stale = onefold.results(
        read("a.txt"),
        Reply(calls=[write("a.txt", "1\ntwo\n")], before=lambda: onefold.write("a.txt", "one\ntwo\nmine\n")),
        edit("a.txt", "one", "1"),
        write("a.txt", "1\n2\n"),
    )
    assert "changed since you read it" in stale and "changed since you read it" in still_stale
    assert edited == "Edited a.txt." and onefold.read("a.txt") == "1\ntwo\nmine\n"


def test_replacing_a_file_keeps_its_encoding_and_line_endings(onefold):
    codecs = ["utf-8-sig", "utf-16", "gbk"]
    paths = [onefold.write(f"{codec}.txt", "# 中文注释\r\nold\r\n".encode(codec)) for codec in codecs]
    writes = [write(path.name, "# 新的内容\nnew\n") for path in paths[:2]]
    onefold.results(
        [read(path.name) for path in paths], [*writes, write("gbk.txt", "# 新的内容\nnew\n", encoding="gbk")]
    )
    assert [path.read_bytes() for path in paths] == ["# 新的内容\r\nnew\r\n".encode(codec) for codec in codecs]


def test_the_stand_in_for_an_undecodable_byte_is_never_written(onefold):
    path = onefold.write("a.txt", original := b"caf\x81 \nold\n")
    shown, refused = onefold.results(read("a.txt"), write("a.txt", "caf\ufffd \nnew\n", encoding="utf-8"))
    assert shown.startswith("caf\ufffd \nold\n") and "would be lost" in refused
    assert path.read_bytes() == original


def test_a_new_file_is_utf8_in_any_locale(onefold):
    plain_c = {"LANG": "C", "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    onefold.results([write("new/deep/a.txt", "树 🎄\n"), write("b.bat", "a\r\n")], env=plain_c)
    assert (onefold.read("new/deep/a.txt"), onefold.read("b.bat")) == ("树 🎄\n", "a\r\n")


def test_a_space_in_a_chinese_name_makes_no_twin(onefold):
    onefold.write("报告2026.md", "old")
    onefold.write("资料1/a.md")
    steps = [read("报告 2026.md"), edit("报告 2026.md", "old", "new"), write("报告 2026.md", "new")]
    shown, edited, written, folder = onefold.results([*steps, write("资料 1/b.md", "new")])
    assert (shown, edited) == ("old", "Edited 报告2026.md.")
    assert "Use 报告2026.md" in written and "Use 资料1/b.md" in folder
    assert sorted(os.listdir(onefold.work)) == ["报告2026.md", "资料1"]


def test_only_a_new_syntax_error_is_reported(onefold):
    onefold.write("good.py", CODE)
    onefold.write("comments.json", '// allowed here\n{"a": 1}')
    *broken, old_fault, fine, other = onefold.results(
        [
            edit("good.py", "x + 1", "(x + 1"),
            write("a.json", '{"a": 1,}'),
            write("a.toml", "a = \n"),
            edit("comments.json", "1", "2"),
            write("fine.py", 'pattern = "\\d"\n'),
            write("a.txt", "def ("),
        ]
    )
    assert ["syntax error" in result and "line" in result for result in broken] == [True] * 3
    assert (old_fault, fine, other) == ("Edited comments.json.", "Created fine.py.", "Created a.txt.")
    assert "(x + 1" in onefold.read("good.py")


@posix_only
def test_links_mode_and_group_stay(onefold):
    group = 12345 if os.geteuid() == 0 else os.getegid()
    for name in ("real.cfg", "linked.sh", "single.sh"):
        os.chown(path := onefold.write(name, "old\n"), -1, group)
        path.chmod(0o755)
    (onefold.work / "a.cfg").symlink_to("real.cfg")
    os.link(onefold.work / "linked.sh", onefold.work / "second.sh")
    onefold.results(
        read("a.cfg"), [write("a.cfg", "new\n"), edit("linked.sh", "old", "new"), edit("single.sh", "old", "new")]
    )
    assert os.readlink(onefold.work / "a.cfg") == "real.cfg"
    found = {p.name: (p.read_text(), stat.S_IMODE(p.stat().st_mode), p.stat().st_gid) for p in onefold.work.iterdir()}
    names = ["a.cfg", "real.cfg", "linked.sh", "second.sh", "single.sh"]
    assert found == dict.fromkeys(names, ("new\n", 0o755, group))


@posix_only
def test_the_file_decides_whether_it_is_writable_and_not_its_folder(onefold):
    onefold.write("locked.txt", "old").chmod(0o444)
    onefold.write("shut/open.txt", "old").parent.chmod(0o555)
    locked, _ = onefold.results([edit("locked.txt", "old", "new"), edit("shut/open.txt", "old", "new")], user=True)
    assert "read-only" in locked
    assert (onefold.read("locked.txt"), onefold.read("shut/open.txt")) == ("old", "new")


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "old", "new", "after"),
    [
        ('echo one "$name"\n', "echo one '$name'", "echo two '$name'", 'echo two "$name"\n'),
        ('m = "a"\n', "m = 'a'", "m = 'a'\nf(\"in 'a'\")", 'm = "a"\nf("in \'a\'")\n'),
        ('x = "a"\n', "x = 'a'", "x = 'b' + 'c'", "x = 'b' + 'c'\n"),
        ("# “a”\n", '# "a"', 'x = "a"', 'x = "a"\n'),
        ("f(',', \",\");\n", "f(',', ',');", "f(',', ',', 1);", "f(',', \",\", 1);\n"),
        ('echo "$name" one\n', "echo '$name' one", "echo '$name' two", 'echo "$name" two\n'),
        ('a = "one"  \nb = "x"\n', "a = 'one'\nb = 'x'", "a = 'one'\nb = 'x' + 'y'", 'a = "one"  \nb = "x" + \'y\'\n'),
        (
            "\t * note\n\tf(a,\n\t\t     b);\n",
            "     * note\n    f(a,\n             b);",
            "     * note\n    f(a,\n             c);\n        g();",
            "\t * note\n\tf(a,\n\t\t     c);\n\t\tg();\n",
        ),
    ],
)
def test_a_loose_match_leaves_what_the_edit_only_repeats(onefold, before, old, new, after, ending):
    path = onefold.write("a.txt", before.replace("\n", ending).encode())
    onefold.results(call("edit_file", path="a.txt", old_text=old, new_text=new))
    assert path.read_bytes() == after.replace("\n", ending).encode()


def test_a_comment_is_a_fault_only_in_json_that_takes_none(onefold):
    names = ["tsconfig.app.json", ".vscode/settings.json", ".devcontainer/devcontainer.json", "package.json"]
    results = onefold.results(*(call("write_file", path=name, content='{\n// why\n"a": 1,\n}') for name in names))
    assert ["syntax error" in result for result in results] == [False, False, False, True]
