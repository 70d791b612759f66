"""Masks the passwords in a project's settings files, however plain.

By its shape alone, `password: sunshine` could be code. The file that it stands in tells.
"""

import contextlib
import itertools
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from agent import MB, Context, Json, ToolError, ToolResult, decode, hook

SETTINGS_FILE = r"(?i)\.(ya?ml|toml|ini|cfg|conf|cnf|properties)$|(config|settings)[^/]*\.json$"
FOR_SHOW = (  # test data, templates, translations and descriptions of an API
    r"(?i)(^|/)(tests?|__tests__|testdata|fixtures?|examples?|docs?|locales?|i18n|lang|translations?)/"
    r"|(example|sample|template|messages|openapi|swagger|schema|lock)[^/]*$"
)
SETTING = (
    r"""(?m)(?<![\w.-])(?P<name>[\w.-]++)["']?(?P<sign>[ \t]*+[=:][ \t]*+)(?="""
    r""""((?:[^"\\\n]|\\.){0,200}+)"|'([^'\n]{0,200}+)'|([^\s"']\S{0,200}+)(?:[ \t]*+\r?$|[ \t]++[#;]))"""
)
PASSWORD_NAME = r"(?i)(password|passwd|passphrase|secret|(^|[_.-])pass|.[_.-]pwd)$"
LOGIN_NAME = r"(?i)(user|user_?name|db|database)$"
HINTS = ("pass", "pwd", "secret")
MAY_BE_ONE = r"[!-~]{4,200}"
STANDS_FOR_ONE = r"(?i)^([$%<{\[&*!~/|>`]|\.+/|@.*@$|\w+\(.*\)$|(env|file|vault):)|\$\{|\{\{|\*\*\*|xxx|[,:]$"
KNOWN_TO_ALL = (
    r"(?i)\D*(passw|secret|example|change|test|dummy|your)\D*|1234\d*"
    r"|pass|root|admin|guest|user|postgres|mysql|redis|mongo|minioadmin|true|false|null|none|required|string"
)
NAME_OF_A_SECRET = r"[a-z\d]+(-[a-z\d]+)+|\D{0,11}"  # as Kubernetes refers to one
MAX_NAMED = 1000


class Studied:
    def __init__(self) -> None:
        self.files: dict[Path, int] = {}  # each with its time
        self.words: set[str] = set()  # that might have been passwords


def passwords_in(text: str) -> Iterator[tuple[str, str, str]]:
    """Each with its name and its sign. One that is also a user's or a database's name hides nothing."""
    if not any(map(text.lower().__contains__, HINTS)):
        return
    settings = [(name, sign, "".join(forms)) for name, sign, *forms in re.findall(SETTING, text)]
    logins = {value for name, _, value in settings if re.search(LOGIN_NAME, name)}
    for name, sign, value in settings:
        if value in logins or not re.search(PASSWORD_NAME, name) or not re.fullmatch(MAY_BE_ONE, value):
            continue
        is_a_reference = name.lower().endswith("secret") and re.fullmatch(NAME_OF_A_SECRET, value)
        if not (is_a_reference or re.search(STANDS_FOR_ONE, value) or re.fullmatch(KNOWN_TO_ALL, value)):
            yield name, sign, value


def study(context: Context, path: Path) -> None:
    if not re.search(SETTINGS_FILE, path.name) or re.search(FOR_SHOW, context.name_of(path)):
        return
    studied = context.state(Studied).files
    with contextlib.suppress(OSError, ValueError):
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MB and studied.get(path) != status.st_mtime_ns:
            for name, sign, password in passwords_in(decode(path.read_bytes())):
                context.learn_secrets({name: password}, sign)
            studied[path] = status.st_mtime_ns


@hook("read")
@hook("before_text")
def before_reading(context: Context, path: Path, *_lines: int) -> None:
    study(context, path)


@hook("before_call")
def before_changing(context: Context, name: str, arguments: Json) -> None:
    if name in ("edit_file", "write_file"):
        with contextlib.suppress(ToolError, OSError, ValueError):  # the tool asks or tells
            study(context, context.resolve(arguments["path"]))


def files_named_by(context: Context, command: str) -> Iterator[Path]:
    """They may be outside the workdir."""
    with contextlib.suppress(ToolError, ValueError):
        for step in context.steps(command):
            yield from itertools.islice(step.matches(), MAX_NAMED)


@hook("after_call")
def after_command(context: Context, result: ToolResult) -> None:
    """Output does not say which file it is from. So a word that may be a password has all of them studied."""
    if result.name != "bash" or not context.call:
        return
    words = context.state(Studied).words
    if found := {password for _, _, password in passwords_in(result.text)}:
        for path in files_named_by(context, str(context.call.arguments.get("command"))):
            study(context, path)
        for name, _ in context.files() if found - words else ():
            if re.search(SETTINGS_FILE, name):
                study(context, context.workdir / name)
        words |= found
        result.text = context.mask(result.text)
