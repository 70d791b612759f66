"""The files that go with a task, for a model that is poor at finding its way."""

import contextlib
import itertools
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from agent import (
    MB,
    Context,
    ToolError,
    UserMessage,
    estimate_tokens,
    fenced,
    file_names,
    ignored_by_git,
    is_secret_file,
)
from onefold_plugins.small_models.placement import definition_end
from onefold_plugins.small_models.words import DEFINITION, words_of

MAX_FILES = 4
MAX_FILE_BYTES = 4000
MAX_SEARCHED_FILES = 1000
RARE = 4  # a word that more files than this have says nothing about any of them
UNSHOWN = re.compile(  # in a file's name or text; such a file is attached only if the task names it
    r"(?i)secret|credential|passw(or)?d|(private|api|access).?key|token\W{0,2}[:=]|://[^/\s]{1,99}@"
)


def small_files(context: Context, names: Iterable[str]) -> Iterator[UserMessage]:
    """As many as fit in a fifth of the model's window, but for those that it has seen as they are."""
    tokens = context.model.window // 5 if context.model else 0
    for name in names:
        with contextlib.suppress(ToolError, OSError):
            real = context.resolve(name)
            if real.stat().st_size <= min(MAX_FILE_BYTES, 3 * tokens) and not context.has_seen(real):
                message = context.attach(name)
                tokens -= estimate_tokens(message.text)
                yield message


def small_texts(context: Context) -> dict[str, str]:
    texts = {}
    for name, status in itertools.islice(context.files(), MAX_SEARCHED_FILES):
        is_hidden = "/." in f"/{name}"
        if stat.S_ISREG(status.st_mode) and 0 < status.st_size <= MAX_FILE_BYTES and not is_hidden:
            with contextlib.suppress(ToolError, OSError):
                texts[name] = context.read_text(name)
    return texts


def relevance(task: str, texts: dict[str, str]) -> dict[str, float]:
    """A file scores for each rare word that it shares with the task, and if a named file refers to it."""
    asked = words_of(task)
    referred = words_of(" ".join(text for name, text in texts.items() if Path(name).name in task))
    hits = {}
    for name, text in texts.items():
        hits[name] = (asked & words_of(f"{name} {text}")) | (referred & {Path(name).stem})
    spread = Counter(itertools.chain(*hits.values()))
    return {name: sum(1 / spread[word] for word in hits[name] if spread[word] <= RARE) for name in hits}


def related_files(context: Context, task: str) -> Iterator[UserMessage]:
    """The likeliest first. Those that the task names are attached for every model."""
    texts = small_texts(context)
    scores = relevance(task, texts)
    private = {name for name in texts if is_secret_file(name) or UNSHOWN.search(f"{name} {texts[name]}")}
    private |= ignored_by_git(context.workdir, texts)
    others = texts.keys() - private - set(file_names(task))
    ranked = sorted(filter(scores.get, others), key=lambda name: (-scores[name], name))
    return small_files(context, ranked[:MAX_FILES])


def definitions_in(text: str, names: set[str]) -> Iterator[str]:
    lines = text.splitlines()
    for start, line in enumerate(lines):
        if names.intersection(DEFINITION.findall(line)):
            yield "\n".join(lines[start : start + definition_end(lines[start:], 1)])


def named_definitions(context: Context, task: str) -> Iterator[UserMessage]:
    """From files too long to attach, the functions and classes that the task names."""
    words = set(re.findall(r"\w+", task, re.ASCII))
    for name in file_names(task)[:MAX_FILES]:
        with contextlib.suppress(ToolError, OSError):
            real = context.resolve(name)
            if not MAX_FILE_BYTES < real.stat().st_size <= MB:
                continue
            for part in itertools.islice(definitions_in(context.read_text(name), words), 2):
                if len(part) <= MAX_FILE_BYTES:
                    context.note_seen(real)
                    yield UserMessage(fenced(f"Part of {name}", part))
