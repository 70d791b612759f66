"""A draft's code blocks, and the file that each is meant for."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from agent import file_names
from onefold_plugins.small_models.words import COMMENT, DEFINITION, likeness, mentions

SUFFIXES = (
    "py|[jt]sx?|json|md|txt|[ct]sv|sh|bat|ps1|ya?ml|toml|ini|cfg|conf|html|css|xml|sql|go|rs|rb|java|php|[ch]|cpp"
)
NEW_FILE = re.compile(  # Chinese has no spaces, so it is part of a name only if that stands apart and has no such word
    r"(?:(?<=[\s`“《*])(?![^\s.]{0,99}[建写改个的到在把为成])[\w./\u4e00-\u9fff-]{1,99}|(?<![\w./-])[\w./-]{1,99})"
    rf"(?<!Node|Next)(?<!Vue)\.(?:{SUFFIXES})(?![\w/(])|Makefile|Dockerfile|\.gitignore",
    re.ASCII,
)
ILLUSTRATION = re.compile(  # the label of a block that shows how things were, or what a run looks like
    r"(?i)^\W*(\w+ ){0,2}(output|usage|before|original)( (code|example|was|is|\w+ be))?\W*$"
    r"|^\W*\w{0,4}(输出|输出结果|运行结果|用法|使用示例|修改前|原代码)(如下)?\W*$"
)
SHELL_LANGUAGES, SCRIPTS = ("bash", "sh", "shell", "console", "cmd", "bat", "powershell"), (".sh", ".bat", ".ps1")
COMMAND = re.compile(r"(\$ )?(mv|cp|rm|mkdir|touch|ls|cat|echo|grep|sed|awk|find|git|python3?|pytest|node) [^\s=<>~]")


class Block(NamedTuple):
    label: str  # the line before it, or its own first line if that only names a file
    language: str
    text: str


def code_blocks(text: str) -> Iterator[Block]:
    """Only blocks that are closed. A fence that names a language opens one, also inside another."""
    fences: list[re.Match[str]] = []
    for fence in re.finditer(r"(?m)^( {0,8})(`{3,}+) ?(\w*+)[^`\n]*+$", text[:100_000]):
        if fence[3] or not fences:
            fences.append(fence)
        elif len(fence[2]) >= len(fences[-1][2]) and (opening := fences.pop()) and not fences:
            body = re.sub(f"(?m)^{opening[1]}", "", text[opening.end() + 1 : fence.start()])
            title = re.match(rf"(?:#|//) ?(?:File:? )?(?:{NEW_FILE.pattern}):?\n+", body)
            before = text[: opening.start()].rstrip().rpartition("\n")[2][-300:]
            if (body := body[title.end() :] if title else body).strip():
                language = opening[3].lower() or ("sh" if COMMAND.match(body) else "")
                yield Block(title[0] if title else before, language, body)


def shows_code(text: str) -> bool:
    """Whether its blocks hold more than comments."""
    lines = (*block.text.splitlines() for block in code_blocks(text))
    return not all(map(COMMENT.match, lines))


def new_file_for(block: Block, request: str, existing: Collection[str], exists: Callable[[str], bool]) -> str:
    """A file that the block's label or else the task names, and that is not there yet."""

    def is_new(name: str, text: str) -> bool:
        longer = any(path.endswith(name) and (path.endswith(f"/{name}") or path in text) for path in existing)
        return not (longer or name in existing or exists(name))

    asked = [name for name in NEW_FILE.findall(request) if is_new(name, request)]
    if not (labels := NEW_FILE.findall(block.label)):
        return next(iter(asked), "")
    label = labels[-1]
    known = any(Path(path).name == Path(label).name for path in existing)  # as in path/to/app.py
    fresh = label if is_new(label, block.label) and not known else ""
    return next((name for name in asked if f"/{name}".endswith(f"/{label}")), fresh)


def destination(
    block: Block, request: str, texts: dict[str, str], existing: Collection[str], exists: Callable[[str], bool]
) -> str:
    """The file that a block is meant for: a new one that is named, or the one that it resembles or is named for."""

    def score(name: str) -> float:
        labelled, asked = (mentions(text, Path(name).name) for text in (block.label, request))
        holds = not set(DEFINITION.findall(block.text)).isdisjoint(DEFINITION.findall(texts[name]))
        signs = 1.3 if asked and holds else 0.3 * sum([labelled or holds, asked])
        signs += 2 if block.label.strip("#/*`:： \n") == name else 0
        return likeness(texts[name], block.text) + signs + (0.3 if "/" in name and name in block.label else 0)

    named = texts.keys() & file_names(f"{request} {block.label}" if "/" in block.label else request)
    names = [name for name in texts if name in named or all(Path(name).name != Path(other).name for other in named)]
    best, fit = max(((name, score(name)) for name in names), key=lambda pair: pair[1], default=("", 0))
    if new := new_file_for(block, request, existing, exists):
        tested_code = re.search(r"\btest_\w+\.py", new) and not re.search("test|assert", block.text)
        if Path(new).name in block.label or fit < 0.9 or (Path(new).suffix == Path(best).suffix and not tested_code):
            return new
    return best if fit >= 0.3 and ("def test" not in block.text or "test" in best) else ""


def command_in(block: Block, path: str) -> str:
    """A shell block without its comments, unless it is the text of the script that it is meant for."""
    command = re.sub(r"(?m)^ *#.*\n", "", block.text).strip()
    script = path.endswith(SCRIPTS) and Path(path).name not in command
    return command if block.language in SHELL_LANGUAGES and not (script or block.text.startswith("#!")) else ""


def is_for(block: Block, path: str) -> bool:
    if block.language in SHELL_LANGUAGES and not re.match(r"#!.*(python|node)", block.text):
        return path.endswith(SCRIPTS)
    if block.language == "diff" or re.search(r"(?m)^-.*\n\+", block.text) or ILLUSTRATION.search(block.label):
        return False
    if path.endswith(".py"):
        return block.language in ("", "python", "python3", "py", *SHELL_LANGUAGES)
    return not (Path(path).suffix in (".md", ".txt", ".csv", ".json") and re.match(r"(def|import) \w", block.text))
