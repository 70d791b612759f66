"""Where a small model's code block goes in a file, and what counts as a question."""

import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onefold_plugins.small_models.blocks import Block, destination, is_for
from onefold_plugins.small_models.placement import edit_for
from onefold_plugins.small_models.words import is_question

INI = "[app]\nname = shop\ndebug = true\n\n[cache]\nenabled = true\nttl = 300\n"
JSON = '{\n  "name": "shop",\n  "port": 80,\n  "workers": 4,\n  "host": "here"\n}\n'
JS = "function f(\n  a, b\n)\n{\n  return a - b;\n}\n"
CODE = "import os\n\n\ndef old_name():\n    return os.sep\n\n\ndef other():\n    return 2\n"
GO = "func (s *S) Start() error {\n\treturn nil\n}\n\nfunc (s *S) Stop() error {\n\treturn nil\n}\n"
PETS = "class Cat:\n  def say(self):\n    a\nclass Dog:\n  def say(self):\n    b\n"
LOAD = "def load(p):\n  f = open(p)\n  rows = list(f)\n  return rows\n"
SCRIPT = "total = 0\nfor n in range(9):\n  total += n\nprint(total)\n"


def applied(block, text, request):
    if not (edit := edit_for(block, text, request)):
        return None
    return text.replace(*edit) if edit[0] else text + edit[1]


@pytest.mark.parametrize(
    ("text", "task", "block", "expected"),
    [
        (INI, "Turn debug off", "[app]\nname = shop\ndebug = false\n", INI.replace("debug = true", "debug = false")),
        (INI, "Remove debug", "[app]\nname = shop\n", INI),
        (INI, "Remove debug", INI.replace("debug = true\n", ""), INI.replace("debug = true\n", "")),
        (INI, "Remove the cache section", "[app]\nname = shop\ndebug = true\n", INI.partition("\n[cache]")[0]),
        (JSON, "Set the port", '{\n  "port": 90\n}\n', None),
        (JSON, "Remove workers", '{\n  "name": "shop",\n  "host": "here"\n}\n', None),
        (JSON, "Set the port", JSON.replace("80", "90"), JSON.replace("80", "90")),
        (CODE, "Rename old_name", CODE.replace("old_name", "new_name"), CODE.replace("old_name", "new_name")),
        (CODE, "Add third", CODE.replace("other", "third"), None),
        (CODE, "Add third, like other", "def third():\n    return 3\n", f"{CODE}\n\ndef third():\n    return 3\n"),
        (CODE, "Delete other", CODE.partition("\n\ndef other")[0], CODE.partition("\n\ndef other")[0]),
        (CODE, "Fix other", "import os\n\n# ... rest of the file\n\ndef other():\n    return 3\n", None),
        (CODE, "Fix other", "import os\nprint(os.getcwd(), [number for number in range(9)])\n", None),
        (INI, "Turn ttl down", "[cache]\nttl = 60\n", None),
        ("def a():\n  x\nN = 5\ndef b():\n  y\n", "Fix a and b", "def a():\n  z\n  z\ndef b():\n  z\n", None),
        ("class A:\n  n = 1\n  def f(self):\n    x\n", "Fix f", "class A:\n  def f(self):\n    y\n", None),
        ("def go():\n  a\n  b\n  c\n", "Log in go", "def go():\n  log\n  # 原有代码不变\n", None),
        ("def get():\n  a\ndef get_name():\n  b\n", "Fix get_name", "def other():\n  a\ndef get_name():\n  c\n", None),
        ("class Cat:\n  def say(self):\n    a\nclass Dog:\n  pass\n", "Let Dog say", "def say(self):\n  b\n", None),
        (f"{JS}f()\n", "Fix f", JS.replace("-", "+"), JS.replace("-", "+") + "f()\n"),
        ("all:\n\tcc a.c\n", "Use gcc", "all:\n    gcc a.c\n", "all:\n\tgcc a.c\n"),
        ("  a: 1\nc: 3\n", "Set c", "  a: 1\nc: 4\n", "  a: 1\nc: 4\n"),
        (INI, "It needs a size", INI.replace("ttl", "size"), None),
        (INI, "Change ttl to expiry", INI.replace("ttl", "expiry"), INI.replace("ttl", "expiry")),
        ('{"a": 1, "port": 80, "b": 2}\n', "Set the port", '{"a": 1, "port": 90}\n', None),
        ('u = "http://a"\n', "Use TLS", 'u = "https://a"\n', 'u = "https://a"\n'),
        (SCRIPT, "Tidy up", SCRIPT.replace("total", "result"), SCRIPT.replace("total", "result")),
        (CODE, "Add third", CODE.replace("import os", "def third():\n    return 3"), None),
        (GO, "Add Restart", GO.replace("Stop", "Restart"), None),
        ("const add = (a, b) => a + b;\n", "Write sub", "const sub = (a, b) => a - b;\n", None),
        (f"{JS}module.exports = f;\n", "Fix f", f"{JS}console.log(f);\n", None),
        (PETS, "Let Dog run", PETS.replace("say(self):\n    b", "run(self):\n    b"), None),
        ("@get\n@login\ndef a():\n  x\n", "Cache a", "@get\n@cache\ndef a():\n  x\n", None),
        ("# Todo\n\n- buy milk\n", "Add pay rent", "# Todo\n\n- pay rent\n", None),
        ("# 待办\n\n- 买牛奶\n- 打电话\n", "加一条交房租", "# 待办\n\n- 交房租\n- 打电话\n", None),
        (LOAD, "Use UTF-8", "def load(p):\n  f = open(p, encoding='utf-8')\n", None),
        (LOAD, "Log it", "def load(p):\n  log(p)\n  log(1)\n  # same as before\n  return rows\n", None),
        ("def a():\n  x\ndef b():\n  y\n", "Fix b", "def a():\n  pass\ndef b():\n  z\n", None),
        ("def a():\n  x\n  y\n", "Document a", 'def a():\n  """Do it."""\n', None),
        (f"import os\n{LOAD}", "Remove the list from load", "import os\n", f"import os\n{LOAD}"),
        (INI, "把 cache 里的 ttl 删掉", "[app]\nname = shop\ndebug = true\n", INI),
        (
            "def f(x):\n  g(x)\n",
            "Let main call f",
            "def main(x):\n  f(x)\n",
            "def f(x):\n  g(x)\n\n\ndef main(x):\n  f(x)\n",
        ),
        ("def save(x):\n  a\nclass Dog:\n  pass\n", "Let Dog save", "def save(self):\n  b\n", None),
        ("class Dog:\n  def save(self):\n    a\n", "Write a function save", "def save(x):\n  b\n", None),
        ("def q():\n  a\n# b\n  launch()\ndef z():\n  c\n", "Fix q", "def q():\n  d\n", None),
        ("[a]\nx = 1\n\ny = 2\nz = 3\n[b]\nq = 1\nr = 2\ns = 4\n", "Set z", "[a]\nx = 1\nz = 9\n", None),
        ("name,age\nAnn,30\nBob,25\nCy,41\n", "Bob is 26", "name,age\nBob,26\n", None),
        (
            "/*\n * A\n */\nif a {\n\tb\n}\n",
            "Use c",
            "/*\n * A\n */\nif a {\n    c\n}\n",
            "/*\n * A\n */\nif a {\n\tc\n}\n",
        ),
        ("all:\n  db:\n    x: 1\n", "Add y", "  db:\n    x: 1\ny: 2\n", "all:\n  db:\n    x: 1\ny: 2\n"),
        ("one\n", "Add lines", "one\ntwo\nthree\nfour\nfive\n", "one\ntwo\nthree\nfour\nfive\n"),
    ],
)
def test_a_block_changes_its_own_part_or_nothing(text, task, block, expected):
    assert applied(block, text, task) == expected


MAIN = "def main():\n    print(1)\n"


@pytest.mark.parametrize(
    ("texts", "task", "label", "path"),
    [
        ({"a.py": MAIN, "b.py": "import os\n"}, "Give b.py a main like that of a.py", "**b.py**:", "b.py"),
        ({"a/c.py": MAIN, "b/c.py": "def main():\n    pass\n"}, "Fix b/c.py", "", "b/c.py"),
        ({"c.py": MAIN, "b/c.py": MAIN}, "Fix b/c.py", "c.py", "b/c.py"),
        ({"a.py": MAIN}, "Fix a.py and write test_a.py", "", "a.py"),
    ],
)
def test_a_block_goes_to_the_named_file_and_not_to_one_like_it(texts, task, label, path):
    assert destination(Block(label, "python", MAIN.replace("1", "2")), task, texts, texts, texts.__contains__) == path


@pytest.mark.parametrize(
    ("label", "language", "text", "path", "saved"),
    [
        ("The original was:", "python", MAIN, "a.py", False),
        ("Example usage:", "python", "main()\n", "a.py", False),
        ("**Output:**", "", "name,age\n", "a.csv", False),
        ("运行结果：", "", "name,age\n", "a.csv", False),
        ("", "", "a: 1\n-b: 2\n+b: 5\n", "a.yml", False),
        ("# tool.py\n", "markdown", "A tool.\n", "tool.py", False),
        ("Here is a.py, which reads data.csv:", "python", MAIN, "data.csv", False),
        ("Here is the script with the corrected output:", "python", MAIN, "a.py", True),
    ],
)
def test_an_illustration_or_another_language_is_not_saved(label, language, text, path, saved):
    assert is_for(Block(label, language, text), path) == saved


LINES = st.lists(st.sampled_from(["x += 1", "print(x)", "x = [x, 2]", "log('step')"]), min_size=1, max_size=8)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(bodies=st.lists(LINES, min_size=1, max_size=6), new=LINES, data=st.data(), in_class=st.booleans())
def test_a_rewritten_function_replaces_itself_and_nothing_else(bodies, new, data, in_class):
    def function(number, body):
        return f"def step{number}(x):\n" + "".join(f"    {line}\n" for line in body)

    def file(bodies):
        text = "\n".join(function(*pair) for pair in enumerate(bodies))
        return f"class Steps:\n{textwrap.indent(text, '    ')}" if in_class else text

    number = data.draw(st.integers(0, len(bodies) - 1))
    expected = file([*bodies[:number], new, *bodies[number + 1 :]])
    assert applied(function(number, new), file(bodies), f"Fix step{number}") == expected


@pytest.mark.parametrize(
    ("text", "question"),
    [
        ("How do I fix the typo in greet.py?", True),
        ("one thing, which port do we use?", True),
        ("Read NOTES and tell me the code.", True),
        ("看一下日志，哪个请求最慢？", True),
        ("Why does it crash? Fix it.", False),
        ("When the list is empty, return 0.", False),
        ("It skips a row, which breaks the total.", False),
        ("Can you sort that out?", False),
        ("Explain and fix the bug in a.py", False),
        ("What is wrong with a.py, fix it", False),
        ("Review a.py", True),
        ("看看哪里错了，改一下。", False),
        ("写一个函数判断是否为质数", False),
        ("这个文件怎么改？", True),
        ("How many rows are there? Put the number in count.txt.", False),
    ],
)
def test_a_question_asks_for_no_change(text, question):
    assert is_question(text) == question


def test_a_name_that_only_begins_like_a_stand_in_or_a_test_is_ordinary_code():
    block = "def testimonials():\n    existing_ids = set()\n    return existing_ids\n"
    texts = {"app.py": CODE}
    assert destination(Block("app.py:", "python", block), "Add to app.py", texts, texts, texts.__contains__) == "app.py"
    assert applied(block, CODE, "Add testimonials") == f"{CODE}\n\n{block}"
