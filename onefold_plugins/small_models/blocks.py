"""A draft's code blocks, and the file that each is meant for."""

import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from agent import file_names
from onefold_plugins.small_models.words import COMMENT, DEFINITION, likeness, mentions

type Exists = Callable[[str], bool]

MAX_DRAFT_CHARACTERS = 100_000
MAX_LABEL_CHARACTERS = 300
FENCE = re.compile(r"(?m)^(?P<indent> {0,8})(?P<ticks>`{3,}+) ?(?P<language>\w*+)[^`\n]*+$")

SUFFIXES = (
    r"py|[jt]sx?|json|md|txt|[ct]sv|sh|bat|ps1|ya?ml|toml|ini|cfg|conf"
    r"|html|css|xml|sql|go|rs|rb|java|php|[ch]|cpp"
)
# Chinese has no spaces, so it is part of a name only if that stands apart and has no common word.
CHINESE_STEM = r"(?<=[\s`“《*])(?![^\s.]{0,99}[建写改个的到在把为成])[\w./\u4e00-\u9fff-]{1,99}"
ASCII_STEM = r"(?<![\w./-])[\w./-]{1,99}"
NEW_FILE = re.compile(
    rf"(?:{CHINESE_STEM}|{ASCII_STEM})(?<!Node|Next)(?<!Vue)\.(?:{SUFFIXES})(?![\w/(])"
    r"|Makefile|Dockerfile|\.gitignore",
    re.ASCII,
)
TITLE = re.compile(rf"(?:#|//) ?(?:File:? )?(?:{NEW_FILE.pattern}):?\n+")
LABEL_MARKUP = "#/*`:： \n"
ILLUSTRATION = re.compile(  # the label of a block that shows how things were, or a run
    r"(?i)^\W*(\w+ ){0,2}(output|usage|before|original)( (code|example|was|is|\w+ be))?\W*$"
    r"|^\W*\w{0,4}(输出|输出结果|运行结果|用法|使用示例|修改前|原代码)(如下)?\W*$"
)

SHELL_LANGUAGES = ("bash", "sh", "shell", "console", "cmd", "bat", "powershell")
PYTHON_LANGUAGES = ("", "python", "python3", "py")
SCRIPT_SUFFIXES = (".sh", ".bat", ".ps1")
DATA_SUFFIXES = (".md", ".txt", ".csv", ".json")
PROGRAMS = "mv|cp|rm|mkdir|touch|ls|cat|echo|grep|sed|awk|find|git|python3?|pytest|node"
COMMAND = re.compile(rf"(\$ )?({PROGRAMS}) [^\s=<>~]")

# A block's fit to a file is their likeness, from 0 to 1, plus these signs.
WEAK_SIGN = 0.3
STRONG_SIGN = 1.3  # outweighs any likeness
DECISIVE_SIGN = 2
LEAST_FIT = 0.3
GOOD_FIT = 0.9


class Block(NamedTuple):
    label: str  # the line before it, or its own first line if that only names a file
    language: str
    text: str


def outer_fences(text: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """Opening and closing fences. One that names a language opens a block, also inside another."""
    unclosed: list[re.Match[str]] = []
    for fence in FENCE.finditer(text[:MAX_DRAFT_CHARACTERS]):
        if fence["language"] or not unclosed:
            unclosed.append(fence)
        elif len(fence["ticks"]) >= len(unclosed[-1]["ticks"]):
            opening = unclosed.pop()
            if not unclosed:
                yield opening, fence


def label_before(text: str, position: int) -> str:
    last_line = text[:position].rstrip().rpartition("\n")[2]
    return last_line[-MAX_LABEL_CHARACTERS:]


def code_blocks(text: str) -> Iterator[Block]:
    """Only blocks that are closed and not empty."""
    for opening, closing in outer_fences(text):
        indented = text[opening.end() + 1 : closing.start()]
        body = re.sub(f"(?m)^{opening['indent']}", "", indented)
        if title := TITLE.match(body):
            label = title[0]
            body = body[title.end() :]
        else:
            label = label_before(text, opening.start())
        language = opening["language"].lower()
        if not language and COMMAND.match(body):
            language = "sh"
        if body.strip():
            yield Block(label, language, body)


def shows_code(text: str) -> bool:
    """Whether its blocks hold more than comments."""
    lines = (*block.text.splitlines() for block in code_blocks(text))
    return not all(map(COMMENT.match, lines))


def is_short_for(name: str, path: str, text: str) -> bool:
    """Whether a name found in a text is only the end of this path."""
    return path.endswith(f"/{name}") or (path.endswith(name) and path in text)


def has_namesake(name: str, paths: Collection[str]) -> bool:
    return any(Path(path).name == Path(name).name for path in paths)


def new_file_for(block: Block, request: str, existing: Collection[str], exists: Exists) -> str:
    """A file that the block's label or else the task names, and that is not there yet."""

    def is_new(name: str, text: str) -> bool:
        is_shortened = any(is_short_for(name, path, text) for path in existing)
        return not (is_shortened or name in existing or exists(name))

    in_request: list[str] = NEW_FILE.findall(request)
    asked = [name for name in in_request if is_new(name, request)]
    in_label: list[str] = NEW_FILE.findall(block.label)
    if not in_label:
        return asked[0] if asked else ""
    labelled = in_label[-1]
    for name in asked:
        if name == labelled or name.endswith(f"/{labelled}"):
            return name
    # A model may make up the folders of a file that is there, as in path/to/app.py.
    if is_new(labelled, block.label) and not has_namesake(labelled, existing):
        return labelled
    return ""


def fit_of(block: Block, request: str, path: str, text: str) -> float:
    """How much speaks for a block being meant for the file with this path and text."""
    is_labelled = mentions(block.label, Path(path).name)
    is_asked = mentions(request, Path(path).name)
    defined = set(DEFINITION.findall(block.text))
    shares_definition = not defined.isdisjoint(DEFINITION.findall(text))
    if is_asked and shares_definition:
        signs = STRONG_SIGN
    else:
        signs = WEAK_SIGN * sum([is_labelled or shares_definition, is_asked])
    if block.label.strip(LABEL_MARKUP) == path:
        signs += DECISIVE_SIGN
    fit = likeness(text, block.text) + signs
    if "/" in path and path in block.label:
        fit += WEAK_SIGN
    return fit


def candidates(block: Block, request: str, paths: Collection[str]) -> list[str]:
    """These paths, less the namesakes of one that is named in full."""
    naming = f"{request} {block.label}" if "/" in block.label else request
    named = set(file_names(naming)).intersection(paths)
    return [path for path in paths if path in named or not has_namesake(path, named)]


def prefers_new_file(block: Block, new: str, best: str, fit: float) -> bool:
    """Whether a block goes to a new file, and not to the old one that it fits best."""
    if Path(new).name in block.label or fit < GOOD_FIT:
        return True
    is_test_file = re.search(r"\btest_\w+\.py", new)
    if is_test_file and not re.search("test|assert", block.text):
        return False  # the block is the code under test
    return Path(new).suffix == Path(best).suffix


def destination(
    block: Block,
    request: str,
    texts: dict[str, str],
    existing: Collection[str],
    exists: Exists,
) -> str:
    """The file that a block is meant for: a new one that is named, or the one that it fits best."""
    paths = candidates(block, request, texts)
    fits = {path: fit_of(block, request, path, texts[path]) for path in paths}
    best = max(fits, key=lambda path: fits[path], default="")
    fit = fits.get(best, 0)
    new = new_file_for(block, request, existing, exists)
    if new and prefers_new_file(block, new, best, fit):
        return new
    is_stray_test = re.search(r"def test(\b|_)", block.text) and "test" not in best
    return best if fit >= LEAST_FIT and not is_stray_test else ""


def command_in(block: Block, path: str) -> str:
    """A shell block without its comments, unless it is the text of a script."""
    if block.language not in SHELL_LANGUAGES or block.text.startswith("#!"):
        return ""
    command = re.sub(r"(?m)^ *#.*\n", "", block.text).strip()
    is_script_text = path.endswith(SCRIPT_SUFFIXES) and Path(path).name not in command
    return "" if is_script_text else command


def is_for(block: Block, path: str) -> bool:
    """Whether a block is the kind of text that this file holds."""
    is_shell = block.language in SHELL_LANGUAGES
    if is_shell and not re.match(r"#!.*(python|node)", block.text):
        return path.endswith(SCRIPT_SUFFIXES)
    is_diff = block.language == "diff" or re.search(r"(?m)^-.*\n\+", block.text)
    if is_diff or ILLUSTRATION.search(block.label):
        return False
    if path.endswith(".py"):
        return is_shell or block.language in PYTHON_LANGUAGES
    is_code = re.match(r"(def|import) \w", block.text)
    return not (is_code and Path(path).suffix in DATA_SUFFIXES)
