"""A guessed encoding is named, and new text is written right or refused with the cause."""

import os

import pytest
from sandboxes import linux_only
from script import bash, edit, read, write

RUSSIAN = "# Этот файл содержит настройки программы и не должен изменяться вручную.\n" * 3
POLISH = "# Zażółć gęślą jaźń, a później sprawdź wszystkie ustawienia połączeń.\n" * 8
JAPANESE = "# このファイルにはプログラムの設定が含まれています。手で変更しないでください。\n" * 2
TRADITIONAL = "# 這個檔案包含程式的設定，請不要手動修改它的內容。\n" * 3


def test_one_stray_byte_leaves_a_file_utf8(onefold):
    original = "Für Müller\n".encode() + b"caf\xe9\nold\n"
    path = onefold.write("a.txt", original)
    shown, refused, edited = onefold.results(
        read("a.txt"), edit("a.txt", "old", "Größe"), edit("a.txt", "Müller", "Größe")
    )
    assert shown.startswith("Für Müller\ncaf\ufffd\n") and "utf-8, which is a guess" in shown
    assert "utf-8 is only a guess" in refused and edited == "Edited a.txt."
    assert path.read_bytes() == original.replace("Müller".encode(), "Größe".encode())


@pytest.mark.parametrize("comment", ["// 登录", "// 状态"], ids=["like-korean", "valid-utf-8"])
def test_a_little_gbk_is_refused_until_the_encoding_is_given(onefold, comment):
    path = onefold.write("a.c", f"{comment}\nint x;\n".encode("gbk"))
    refused, shown, edited = onefold.results(
        edit("a.c", "int x;", "// 新增功能"),
        read("a.c", encoding="GBK"),
        edit("a.c", "int x;", "// 新增功能", encoding="gbk"),
    )
    assert "encoding is not certain" in refused and shown == f"{comment}\nint x;\n" and edited == "Edited a.c."
    assert path.read_bytes() == f"{comment}\n// 新增功能\n".encode("gbk")


def test_chinese_goes_into_ordinary_utf8_with_no_question(onefold):
    for number, text in enumerate(["plain", "café © 5°", "中文", RUSSIAN]):
        onefold.write(f"{number}.txt", f"{text}\nold\n")
    results = onefold.results([edit(f"{number}.txt", "old", "新增功能") for number in range(4)])
    assert results == [f"Edited {number}.txt." for number in range(4)]


@pytest.mark.parametrize(
    ("codec", "text"), [("koi8_r", RUSSIAN), ("iso8859_2", POLISH), ("euc_jp", JAPANESE)], ids=["ru", "pl", "ja"]
)
def test_other_encodings_are_read_and_matching_old_text_confirms_them(onefold, codec, text):
    path = onefold.write("a.txt", text.encode(codec))
    word = text.split()[1]
    shown, _ = onefold.results(read("a.txt"), edit("a.txt", word, word * 2, replace_all=True))
    assert shown.startswith(text) and "which is a guess" in shown
    assert path.read_bytes() == text.replace(word, word * 2).encode(codec)


def test_a_wrong_guess_is_named_when_old_text_misses(onefold):
    path = onefold.write("a.txt", "# Привет\n".encode("koi8_r"))
    missed, _ = onefold.results(edit("a.txt", "Привет", "Мир"), edit("a.txt", "Привет", "Мир", encoding="koi8-r"))
    assert "which is a guess" in missed and path.read_bytes() == "# Мир\n".encode("koi8_r")


def test_a_file_may_be_rewritten_around_the_text_that_it_has(onefold):
    path = onefold.write("a.py", "# 计算总和\nx = 1\n".encode("gbk"))
    _, kept, new = onefold.results(read("a.py"), write("a.py", "# 计算总和\nx = 2\n"), write("a.py", "# 返回\nx = 3\n"))
    assert kept == "Wrote a.py." and "gbk is only a guess" in new
    assert path.read_bytes() == "# 计算总和\nx = 2\n".encode("gbk")


def test_an_ascii_file_that_declares_an_encoding_does_not_get_utf8(onefold):
    heads = ["#!/usr/bin/python\n# -*- coding: gbk -*-", '<?xml version="1.0" encoding="GBK"?>', '<meta charset="gbk">']
    for number, head in enumerate([*heads, "# coding: utf-8"]):
        onefold.write(f"{number}.txt", f"{head}\nold\n")
    *refused, edited = onefold.results([edit(f"{number}.txt", "old", "新") for number in range(4)])
    assert all("gbk is only a guess" in result for result in refused) and edited == "Edited 3.txt."


def test_write_file_creates_and_converts_in_any_encoding(onefold):
    onefold.write("old.txt", "旧的内容\r\n".encode("gbk"))
    *_, converted = onefold.results(
        [write("a.bat", "中文\n", encoding="gbk"), write("b.csv", "é\n", encoding="utf-8-sig"), read("old.txt")],
        write("old.txt", "旧的内容\n", encoding="utf-8"),
    )
    assert converted == "Wrote old.txt, converted from gbk to utf-8."
    found = {path.name: path.read_bytes() for path in onefold.work.iterdir()}
    assert found == {
        "a.bat": "中文\n".encode("gbk"),
        "b.csv": "é\n".encode("utf-8-sig"),
        "old.txt": "旧的内容\r\n".encode(),
    }


def test_an_encoding_that_is_unknown_or_does_not_fit_changes_nothing(onefold):
    path = onefold.write("a.txt", original := "# 计算总和\nold\n".encode("gbk"))
    names = ["klingon", "base64", "idna", "utf-8", "ascii"]
    *unknown, utf8, ascii_only = onefold.results([edit("a.txt", "old", "新", encoding=name) for name in names])
    assert all("is no encoding" in result for result in unknown)
    assert "not utf-8. It may be gbk" in utf8 and "not ascii" in ascii_only and path.read_bytes() == original


def test_utf16_with_no_mark_is_read_when_named(onefold):
    path = onefold.write("a.txt", "héllo\n".encode("utf-16-le"))
    binary, shown, _ = onefold.results(
        read("a.txt"), read("a.txt", encoding="utf-16"), edit("a.txt", "llo", "ja", encoding="utf-16-le")
    )
    assert "give that encoding" in binary and shown == "héllo\n" and path.read_bytes() == "héja\n".encode("utf-16-le")


def test_legacy_text_after_a_megabyte_of_ascii_is_read(onefold):
    onefold.write("big.log", b"plain line\n" * 200_000 + TRADITIONAL.encode("big5"))
    [shown] = onefold.results(read("big.log", offset=200_001))
    assert shown.startswith(TRADITIONAL) and "big5hkscs, which is a guess" in shown


@linux_only
def test_a_commands_legacy_output_is_readable_and_marked(onefold):
    texts = {
        "big5": TRADITIONAL,
        "cp1252": "Größe: déjà vu\n",
        "gbk": "// 登录\n",
        "koi8_r": RUSSIAN,
        "utf-8": "中文\n",
    }
    for codec, text in texts.items():
        onefold.write(codec, text.encode(codec))
    results = onefold.results([bash(f"cat {codec}") for codec in texts])
    for (codec, text), result in zip(texts.items(), results, strict=True):
        shown, _, guess = result.partition("\n[Read as ")
        assert shown == text.rstrip() and bool(guess) == (codec != "utf-8")


def test_a_damaged_line_of_output_does_not_garble_the_others(agent):
    lines = ["中文输出".encode(), "找不到文件".encode("gbk"), b"\x81 \xff"]
    assert agent.decode_output(b"\n".join(lines)).split("\n")[:2] == ["中文输出", "找不到文件"]


def test_an_invisible_difference_in_old_text_is_named(onefold):
    filler = "".join(f"line {number}\n" for number in range(300))
    cases = [
        ("total\u00a0= 1", "total = 1", "U+00A0 NO-BREAK SPACE"),
        ("tot\u200bal = 1", "total = 1", "U+200B ZERO WIDTH SPACE"),
        ("total = 1", "total\u3000= 1", "U+3000 IDEOGRAPHIC SPACE"),
        ("cafe\u0301 = 1", "café = 1", "U+0301 COMBINING ACUTE ACCENT"),
        ("f（total）", "f(total)", "U+FF08 FULLWIDTH LEFT PARENTHESIS"),
    ]
    for number, (line, _, _) in enumerate(cases):
        onefold.write(f"{number}.txt", f"{filler}{line}\n{filler}")
    results = onefold.results([edit(f"{number}.txt", old, "new") for number, (_, old, _) in enumerate(cases)])
    assert [name in result for (_, _, name), result in zip(cases, results, strict=True)] == [True] * len(cases)


def test_a_name_that_differs_invisibly_matches_or_is_explained(onefold):
    onefold.write("Screenshot 9.41\u202fAM.txt", "old")
    typed = "Screenshot 9.41 AM.txt"
    shown, edited, twin = onefold.results(read(typed), edit(typed, "old", "new"), write(typed, "other"))
    assert shown == "old" and edited.startswith("Edited") and "U+202F NARROW NO-BREAK SPACE" in twin
    assert os.listdir(onefold.work) == ["Screenshot 9.41\u202fAM.txt"]


def test_a_lookalike_name_does_not_open_a_protected_file(onefold):
    onefold.write(".env", "DB_PASSWORD=swordfish\n")
    [result] = onefold.results(read(".e\u200bnv"))
    assert "The sandbox hides" in result
