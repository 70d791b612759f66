"""What stands for the arguments in a template. Each agent has its own convention."""

import re
import shlex

from agent import UsageError

# Not the shell's rules: "don't" and C:\Users are words too.
WORD = r"""((?:\w+=)?)(?:"([^"]*)"|'([^']*)'|“([^”]*)”)(?!\S)|(\S+)"""
POSITION = r"\$(?P<position>\d{1,2})(?!\d)"
EVERYTHING = r"\$ARGUMENTS(?![A-Za-z\d_])"
ESCAPED = r"(?<!\\)\\(?P<literal>\$)(?=\d|ARGUMENTS)"
INDEXED = r"\$ARGUMENTS\[(?P<index>\d{1,2})\]"
NAMED = r"\$(?P<name>[A-Za-z_]\w*)"
DEFAULT = r":-(?P<default>[^{}]*)"
SLICE = r":(?P<start>\d{1,2})(?::(?P<length>\d{1,2}))?"
BRACED = rf"\$\{{(?P<subject>\d{{1,2}}|@|ARGUMENTS)(?:{DEFAULT}|{SLICE})?\}}"
PLACEHOLDERS = frozendict(
    claude=[ESCAPED, INDEXED, EVERYTHING, POSITION, NAMED],
    codex=[r"\$(?P<literal>\$)", EVERYTHING, POSITION, NAMED],
    pi=[BRACED, r"\$@", EVERYTHING, POSITION],
    opencode=[EVERYTHING, POSITION],
    agents=[EVERYTHING],
)
CONSTANT = r"\$\{(?P<constant>CLAUDE_(?:SKILL|PROJECT)_DIR)\}"
AWK_PROGRAM = r"""\b[gm]?awk(?: +-[Fv] *+(?:'[^']*'|"[^"]*"|[^\s'"])++)*+ +'[^']*\Z"""
QUOTED = r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\""""


def is_awks(position: re.Match[str]) -> bool:
    """In its program, $1 is a field."""
    return bool(re.search(AWK_PROGRAM, position.string[max(position.start() - 500, 0) : position.start()]))


class Arguments:
    """What was typed after a command's name, and which of it the template has used."""

    def __init__(self, typed: str, agent: str, template: str, names: list[str], constants: dict[str, str]) -> None:
        self.typed = typed
        self.agent = agent
        self.constants = constants
        self.words = ["".join(parts) for parts in re.findall(WORD, typed)]
        self.unused = set(range(len(self.words)))
        self.pattern = re.compile("|".join([*PLACEHOLDERS[agent], CONSTANT]))
        self.positions = {int(found[1]) for found in re.finditer(POSITION, template) if not is_awks(found)}
        self.names = {name: index for index, name in enumerate(names)}
        if agent == "codex":
            pairs = (re.match(r"([A-Z][A-Z\d_]*)=", word) for word in self.words)
            self.names = {pair[1]: index for index, pair in enumerate(pairs) if pair}

    def take(self, start: int, length: int | None = None) -> list[str]:
        indexes = range(len(self.words))[max(start, 0) :][:length]
        self.unused.difference_update(indexes)
        return [self.words[index] for index in indexes]

    def at_position(self, position: int) -> list[str] | None:
        if self.agent == "claude":
            return self.take(position, 1) or None
        if not position:
            return None
        takes_the_rest = self.agent == "opencode" and position == max(self.positions)
        return self.take(position - 1, None if takes_the_rest else 1)

    def by_name(self, name: str) -> list[str] | None:
        if name not in self.names:
            return None
        words = self.take(self.names[name], 1)
        return [words[0].partition("=")[2]] if self.agent == "codex" else words

    def words_for(self, placeholder: re.Match[str]) -> list[str] | None:
        """None leaves it as it is written."""
        part = {name: text for name, text in placeholder.groupdict().items() if text is not None}
        match part:
            case {"literal": _}:
                return ["$"]
            case {"constant": name}:
                return [self.constants[name]]
            case {"position": _} if is_awks(placeholder):
                return None
            case {"position": number} | {"index": number}:
                return self.at_position(int(number))
            case {"name": name}:
                return self.by_name(name)
            case {"start": number}:
                return self.take(int(number) - 1, int(part["length"]) if "length" in part else None)
            case {"subject": subject}:
                words = self.at_position(int(subject)) if subject.isdigit() else self.take(0)
                return words or [part.get("default", "")]
        return self.take(0)

    def in_text(self, text: str) -> str:
        def fill(placeholder: re.Match[str]) -> str:
            words = self.words_for(placeholder)
            if placeholder[0] == "$ARGUMENTS":
                return self.typed
            return placeholder[0] if words is None else " ".join(words)

        return self.pattern.sub(fill, text)

    def in_command(self, command: str, shell: str) -> str:
        """A word that the shell could take for code goes in through a variable, so it stays text."""
        assignments: list[str] = []

        def as_text(word: str, quote: str) -> str:
            if re.fullmatch(r"[\w./:=@+-]+", word):
                return word
            if shell == "cmd.exe":
                raise UsageError(f"cmd.exe cannot take {word!r} as plain text. Install Git Bash.")
            variable = f"ARGUMENT_{len(assignments)}"
            assignments.append(f"{variable}={shlex.quote(word)}; ")
            return {'"': f"${{{variable}}}", "'": f"'\"${variable}\"'"}.get(quote, f'"${variable}"')

        def fill(placeholder: re.Match[str]) -> str:
            if placeholder.groupdict().get("literal"):
                return "$"
            if (words := self.words_for(placeholder)) is None:
                return placeholder[0]
            around = (span for span in re.finditer(QUOTED, command) if span.start() < placeholder.start() < span.end())
            quote = next((span[0][0] for span in around), "")
            return " ".join(as_text(word, quote) for word in words)

        filled = self.pattern.sub(fill, command)
        return "".join(assignments) + filled
