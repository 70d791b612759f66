"""Which hosts commands may reach."""

import re
import threading
lazy import ipaddress

from agent import WHOLE_NETWORK, Context, Question, Refusal, one_line
lazy from onefold_plugins.network.bridge import Bridge

HOST_FORMS = "name, *.name or localhost:PORT"
NAME = r"[a-z0-9_-]+(\.[a-z0-9_-]+)*"
LOCAL_NAMES = ("localhost", "127.0.0.1", "::1", "0.0.0.0", "::")  # as servers print their address
MAX_NOTES = 10


def is_local(host: str) -> bool:
    return host in LOCAL_NAMES or host.endswith(".localhost")


def is_host(host: str) -> bool:
    if ":" not in host:
        return bool(re.fullmatch(NAME, host))
    try:
        return not ipaddress.IPv6Address(host).scope_id
    except ValueError:
        return False


def host_pattern(written: str) -> str:
    """Of a host in any case, perhaps as a URL or with a port. "" if it could never match."""
    host = written.strip().lower()
    if re.fullmatch(r"[\d.:a-f]+/\d+", host):  # a range of addresses
        return ""
    host = re.sub(r"^\w+://|/.*", "", host)
    port = 0
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})", host):
        host, port = with_port[1], int(with_port[2])
    host = host.strip("[]").removesuffix(".")
    if is_local(host):
        return f"localhost:{port}" if 0 < port < 65536 else ""
    return host if is_host(host.removeprefix("*.")) else ""


def covers(pattern: str, host: str) -> bool:
    return host.endswith(pattern[1:]) if pattern.startswith("*.") else host == pattern


class Gate:
    """One agent's answers about hosts, and what the model has yet to hear of them."""

    def __init__(self) -> None:
        self.refused: dict[str, str] = {}
        self.notes: dict[str, str] = {}  # each with the host that it says was blocked, if any
        self.noting = threading.Lock()
        self.asking = threading.Lock()  # an installer opens many connections at once
        self.latest_command = ""
        self.can_filter = True  # until a sandbox starts that cannot
        self.bridges: list[Bridge] = []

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
                self.note(f"The sandbox blocked {host}. {refusal}", blocked=host)
                raise

    def note(self, text: str, blocked: str = "") -> None:
        with self.noting:
            if len(self.notes) < MAX_NOTES:
                self.notes[text] = blocked

    def take_notes(self, context: Context) -> list[str]:
        """Not those of a host that has been allowed since."""
        with self.noting:
            notes, self.notes = self.notes, {}
        stale = {host for host in notes.values() if host and self.is_allowed(context, host)}
        return [text for text, host in notes.items() if host not in stale]
