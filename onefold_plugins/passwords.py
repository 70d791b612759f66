"""Masks the passwords in a project's settings files, however plain.

By its shape alone, `password: sunshine` could be code. The file that it stands in tells.
"""

import contextlib
import functools
import itertools
import re
import stat
import threading
from collections.abc import Iterator
from pathlib import Path

from agent import MB, Context, Json, ToolError, decode, hook

SETTINGS_FILE = r"(?i)\.(ya?ml|toml|ini|cfg|conf|cnf|properties)\b(?!/)|(config|settings)[\w.-]{0,60}\.json\b"
HOLDS_NONE = (  # test data, templates, translations, descriptions of an API, and lists of packages
    r"(?i)(^|/)(tests?|__tests__|testdata|fixtures?|examples|docs?|locales?|i18n|lang|translations?|_data)/"
    r"|(example|sample|template|messages|language|openapi|swagger|schema|-lock\.)[^/]*$"
    r"|(^|/)(cargo|pyproject|pnpm-workspace)\.\w+$"
)
NAME = r"""(?<![\w.-])([\w.-]++)["']?"""
SIGN = r"([ \t]*+[=:][ \t]*+)"
SETTING_FORMS = (  # each gives a name, a sign and a value
    NAME + SIGN + r'(?="((?:[^"\\]|\\.){0,200}+)")',
    NAME + SIGN + r"(?='([^']{0,200}+)')",
    NAME + SIGN + r"""(?=([^\s"']\S{0,200}+)(?:\s*+$|\s++[#;]))""",
    r"""[;"'] ?(\w++)(=)(?=([^;"']{0,200}+)[;"'])""",  # in a connection string
    r"\$\{([\w.-]++)(:)([^{}?-][^{}]{0,200}+)\}",  # a variable's default, in Spring
    r"\brequire(pass)( )\"?([^\s\"]{0,200}+)",  # Redis
)
HINTS = ("passw", "passp", "pass ", "pass:", "pass=", 'pass"', "pass'", "pw", "secret")
PASSWORD_NAME = r"(?i)(password|passwd|passphrase|secret([_-]?key)?|(^|[_.-])(pass|pwd?))$"
ABOUT_ONE = (
    r"(?i)(proxy|cgi|wsgi|grpc|first|second|render)_pass$|(existing|pull|tls)[_-]?secret$"
    r"|(update|reset|forgot|change|hash|use|generate|confirm|show)[_-]?password$"
)
LOGIN_NAME = r"(?i)(user|user_?name|db|database)$"
MAY_BE_ONE = (  # but no label, such as "Mot de passe"
    r"[!-~]{4,200}|(?=.*\d)\S{4,200}|[a-z\d]+( [a-z\d]+){2,20}"
)
STANDS_FOR_ONE = (
    r"(?i)^([$%<{\[&*!~/|>`]|\.+/|@.*@$|__\w+__$|\w+\(.*\)$|(env|file|vault):)|\$\{|\{\{|\*\*\*|xxx|[,:]$"
    r"|://|::|^[\w.]+\.\w+:\w+$|^\^?\d+(\.\d+)+$"  # an address, a piece of code or a version
)
KNOWN_TO_ALL = (
    r"(?i)\D*(passw|pwd|hash|secret|example|change|test|dummy|your[_ -])\D*|1234\d*"
    r"|pass|root|admin|guest|user|postgres|mysql|redis|mongo|minioadmin|true|false|null|none|required|string"
)
NAME_OF_A_SECRET = r"(?!(.*[a-z]\d+[a-z]){2})[a-z\d]+(-[a-z\d]+)+"  # as Kubernetes refers to one
DIFF_HEADING = r"(?m)^diff --git a/.* b/(.*)"
MAX_NAMED = 1000


class Studied:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.files: dict[Path, int] = {}  # each with its time
        self.words: set[str] = set()  # that might have been passwords


def settings_in(text: str, hints: tuple[str, ...]) -> Iterator[tuple[str, str, str]]:
    """Of the lines that hold one of these words."""
    if any(map(text.lower().__contains__, hints)):
        for line in text.split("\n"):
            if any(map(line.lower().__contains__, hints)):
                for form in SETTING_FORMS:
                    yield from re.findall(form, line)


def is_password(name: str, value: str) -> bool:
    if not (re.search(PASSWORD_NAME, name) and re.fullmatch(MAY_BE_ONE, value)) or re.search(ABOUT_ONE, name):
        return False
    is_a_reference = "secret" in name.lower() and re.fullmatch(NAME_OF_A_SECRET, value)
    return not (is_a_reference or re.search(STANDS_FOR_ONE, value) or re.fullmatch(KNOWN_TO_ALL, value))


def passwords_in(text: str) -> list[tuple[str, str, str]]:
    return [(name, sign, value) for name, sign, value in settings_in(text, HINTS) if is_password(name, value)]


def learn_from(context: Context, text: str) -> None:
    """A password that is also a user's or a database's name hides nothing."""
    passwords = passwords_in(text)
    others = settings_in(text, ("user", "db", "database")) if passwords else ()
    logins = {value for name, _, value in others if re.search(LOGIN_NAME, name)}
    for name, sign, value in passwords:
        if value not in logins:
            context.learn_secrets({name.lstrip("-"): value}, sign)


def is_settings_file(name: str) -> bool:
    return bool(re.search(SETTINGS_FILE, name.rpartition("/")[2])) and not re.search(HOLDS_NONE, name)


def study(context: Context, path: Path) -> None:
    state = context.state(Studied)
    with state.lock, contextlib.suppress(OSError, ValueError):
        if is_settings_file(context.name_of(path)):
            status = path.stat()
            if stat.S_ISREG(status.st_mode) and status.st_size <= MB and state.files.get(path) != status.st_mtime_ns:
                learn_from(context, decode(path.read_bytes()))
                state.files[path] = status.st_mtime_ns


def before_masking(context: Context, text: str) -> None:
    """A text does not say which file it is from. So a new word that may be a password has all of them studied."""
    if not (words := {value for _, _, value in passwords_in(text)}):
        return
    _, *diffs = re.split(DIFF_HEADING, text)
    for name, diff in itertools.batched(diffs, 2, strict=True):  # the file may no longer have it
        if is_settings_file(name):
            learn_from(context, diff)
    state = context.state(Studied)
    with state.lock:
        for name, _ in context.files() if words - state.words else ():
            if is_settings_file(name):
                study(context, context.workdir / name)
        state.words |= words


@hook("start")
def watch_texts(context: Context) -> None:
    if not context.parent:  # whose masks a further agent shares
        context.before_masking(functools.partial(before_masking, context))


@hook("read")
def before_reading(context: Context, path: Path, _offset: int, _limit: int) -> None:
    """It may be outside the workdir, as may one that a command names."""
    study(context, path)


@hook("before_call")
def before_command(context: Context, name: str, arguments: Json) -> None:
    if name == "bash" and re.search(SETTINGS_FILE, arguments["command"]):
        with contextlib.suppress(ToolError, ValueError):
            for step in context.steps(arguments["command"]):
                for path in itertools.islice(step.matches(), MAX_NAMED):
                    study(context, path)
