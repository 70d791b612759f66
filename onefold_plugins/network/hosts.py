"""Which hosts commands may reach."""

import re
import threading
from collections.abc import Callable

from agent import WHOLE_NETWORK, Context, Question, Refusal, one_line

HOST_PATTERN = r"(?!localhost$)(\*\.)?[a-z\d_-]+(\.[a-z\d_-]+)*|[a-f\d:]*:[a-f\d]*:[a-f\d:]*|localhost:\d{1,5}"
MAX_NOTES = 10


def host_pattern(written: str) -> str:
    """As people write a host: in any case, perhaps as a URL or with a port."""
    host = re.sub(r"^\w+://|/.*", "", written.strip().lower())
    if local := re.fullmatch(r"(?:localhost|127\.0\.0\.1|\[::1\]):(\d+)", host):
        return f"localhost:{local[1]}"
    if host.startswith("[") or host.count(":") == 1:
        host = re.sub(r":\d+$", "", host)
    return host.strip("[]").removesuffix(".")


def covers(pattern: str, host: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern


class Gate:
    """One agent's answers about hosts, and what the model has yet to hear of them."""

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}
        self.notes: dict[str, None] = {}
        self.asking = threading.Lock()  # an installer opens many connections at once
        self.latest_command = ""
        self.port_matchers: list[Callable[[], None]] = []

    def is_allowed(self, context: Context, host: str) -> bool:
        rules = context.allowances()
        if WHOLE_NETWORK in rules:
            return True
        patterns = [rule.removeprefix("host: ") for rule in rules if rule.startswith("host: ")]
        patterns += context.settings.flags.allow_host
        return any(covers(host_pattern(pattern), host) for pattern in patterns)

    def admit(self, context: Context, host: str) -> None:
        """Return if the host is allowed, if need be after a question. Raise Refusal if not."""
        if self.is_allowed(context, host):
            return
        question = Question(
            title=f"commands to reach {host}",
            subject=one_line(self.latest_command, 300) or host,
            flag=f"--allow-host {host}",
            rule=f"host: {host}",
            lasts=True,
        )
        with self.asking:
            try:
                if host in self.refused:
                    raise Refusal(self.refused[host])
                context.approve(question, meanwhile=True)
            except Refusal as refusal:
                self.refused[host] = str(refusal)
                self.note(f"The sandbox blocked {host}. {refusal}")
                raise

    def note(self, text: str) -> None:
        if len(self.notes) < MAX_NOTES:
            self.notes[text] = None

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, {}
        return list(notes)

    def match_ports(self) -> None:
        for match in list(self.port_matchers):
            match()
