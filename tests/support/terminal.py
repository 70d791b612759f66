"""A program in a real pseudo-terminal, seen through a terminal emulator.

repl = onefold.repl()                    # returns at the first prompt
assert "It said hi" in repl.ask("Say hi")     # type, Enter, and all that appears up to the next prompt
repl.submit("Take a while")              # type and Enter, without waiting for the turn
repl.wait_for(r"Allow\\?")                # searches what has appeared since the last submit
repl.send("y"); repl.send(CTRL_C); repl.paste("two\\nlines"); repl.resize(60, 20)
repl.wait_for_prompt()
repl.text, repl.lines, repl.cursor_line, repl.raw, repl.screen.buffer[row][column].fg
assert repl.exit() == 0
"""

import codecs
import contextlib
import os
import re
import select
import signal
import threading
import warnings

import pyte
lazy import pexpect  # its spawn does not exist on Windows

ENTER, TAB, ESCAPE, BACKSPACE, CTRL_C, CTRL_D = "\r", "\t", "\x1b", "\x7f", "\x03", "\x04"
UP, DOWN, RIGHT, LEFT = "\x1b[A", "\x1b[B", "\x1b[C", "\x1b[D"
PROMPT, PLAIN_PROMPT = r"❯ $", r"\S > $"
EDITOR_READY = b"\x1b[?2004h"  # until the line editor asks for bracketed paste, the terminal itself echoes keys
COLOUR_QUERIES = {b"\x1b]10;?": "\x1b]10;rgb:ffff/ffff/ffff\x1b\\", b"\x1b]11;?": "\x1b]11;rgb:0000/0000/0000\x1b\\"}
UNKNOWN_TO_PYTE = re.compile(rb"\x1b\[[<>=?][\d;]*[umqnc]|\x1b\[\?[\d;]*\$p|\x1b\[\d* q|\x1b[P_].*?\x1b\\")


class Screen(pyte.Screen):
    """Keeps the lines that scroll off the top. pyte's HistoryScreen does too, at several times the cost."""

    def __init__(self, columns, lines, answer):
        super().__init__(columns, lines)
        self.scrollback = []
        self.write_process_input = answer  # pyte replies to cursor position requests through this

    def line(self, row, end=None):
        return "".join(self.buffer[row][column].data for column in range(self.columns if end is None else end))

    def index(self):
        top, bottom = self.margins or (0, self.lines - 1)
        if self.cursor.y == bottom and top == 0:
            self.scrollback.append(self.line(0).rstrip())
        super().index()

    def resize(self, lines, columns):
        """Like a real terminal, scroll only as far as the cursor needs. Lines are not wrapped anew."""
        row = self.cursor.y
        for _ in range(row + 1 - lines):
            self.cursor.y = self.lines - 1
            self.index()
        self.cursor.y = min(row, lines - 1)
        for gone in range(lines, self.lines):
            self.buffer.pop(gone, None)
        self.lines = lines
        super().resize(lines, columns)
        self.ensure_hbounds()


class Terminal:
    def __init__(self, command, env, cwd, columns=100, rows=30, preexec=None, encoding="utf-8"):
        self.encoding = encoding  # of keys and output
        self.prompt = PROMPT if encoding == "utf-8" else PLAIN_PROMPT
        self.announces_editor = env.get("TERM") != "dumb"  # with EDITOR_READY
        self.raw = bytearray()  # every byte that the program wrote
        self.screen = Screen(columns, rows, self.send)
        self.mark = 0  # the line at which wait_for starts looking
        self.submitted = -1  # the line of the last submitted input
        self.ended = self.closing = False
        self.changed = threading.Condition()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # forkpty beside threads
            self.child = pexpect.spawn(
                command[0], command[1:], env=env, cwd=cwd, dimensions=(rows, columns), preexec_fn=preexec
            )
        self.child.ptyproc.delayafterclose = 0
        self.pid = self.child.pid
        self.stream, self.decoder = pyte.Stream(self.screen), codecs.getincrementaldecoder(self.encoding)("replace")
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()

    def show(self, data):
        for query, answer in COLOUR_QUERIES.items():
            if query in data:
                self.send(answer)
        self.stream.feed(self.decoder.decode(UNKNOWN_TO_PYTE.sub(b"", data)))

    def read(self):
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error
            while not self.closing:
                if not select.select([self.child.child_fd], [], [], 0.1)[0]:
                    continue
                if not (data := os.read(self.child.child_fd, 65536)):
                    break
                with self.changed:
                    self.raw += data
                    self.show(data)
                    self.changed.notify_all()
        with self.changed:
            self.ended = True
            self.changed.notify_all()

    @property
    def lines(self):
        """The scrollback and then the screen."""
        with self.changed:
            return self.screen.scrollback + [self.screen.line(row).rstrip() for row in range(self.screen.lines)]

    @property
    def text(self):
        return "\n".join(self.lines).rstrip()

    @property
    def recent(self):
        """The text below the last submitted input."""
        return "\n".join(self.lines[self.mark :]).rstrip()

    @property
    def row(self):
        """The cursor's place in `lines`."""
        with self.changed:
            return len(self.screen.scrollback) + self.screen.cursor.y

    @property
    def cursor_line(self):
        """The text to the left of the cursor."""
        with self.changed:
            return self.screen.line(self.screen.cursor.y, self.screen.cursor.x)

    @property
    def drawn(self):
        """Output can arrive in the middle of a frame. The line editor hides the cursor until it is back in place."""
        return not self.screen.cursor.hidden

    def wait_until(self, condition, what="the condition", timeout=30):
        with self.changed:
            self.changed.wait_for(lambda: self.ended or condition(), timeout)
            if value := condition():
                return value
            reason = "The program ended" if self.ended else f"{timeout} s passed"
            raise AssertionError(f"{reason} while waiting for {what}. The terminal shows:\n{self.text}")

    def wait_for(self, pattern, timeout=30):
        """The match of `pattern` in what has appeared since the last submit. Lines have no trailing spaces."""
        return self.wait_until(lambda: re.search(pattern, self.recent, re.MULTILINE), repr(pattern), timeout)

    def wait_for_prompt(self, timeout=30):
        """Wait for an empty prompt below the last submitted input, and return the text between the two."""
        with self.changed:
            if self.announces_editor:
                self.wait_until(lambda: EDITOR_READY in self.raw, "the line editor", timeout)
            self.wait_until(lambda: self.row > self.submitted and self.at_prompt(), "the prompt", timeout)
            return "\n".join(self.lines[self.mark : self.row])

    def at_prompt(self):
        return self.drawn and re.search(self.prompt, self.cursor_line)

    def send(self, keys):
        data = keys.encode(self.encoding) if isinstance(keys, str) else keys
        while data:
            data = data[os.write(self.child.child_fd, data) :]

    def paste(self, text):
        self.send(f"\x1b[200~{text}\x1b[201~")

    def submit(self, text=""):
        """Type `text`, see it echoed, and press Enter."""
        self.send(text)
        tail = "".join(text.split())[-8:]
        with self.changed:
            self.wait_until(lambda: self.drawn and self.before_cursor().endswith(tail), f"the echo of {text!r}")
            self.submitted, self.mark = self.row, self.row + 1
        self.send(ENTER)

    def before_cursor(self):
        return "".join("".join([*self.lines[max(self.row - 1, 0) : self.row], self.cursor_line]).split())

    def ask(self, text, timeout=30):
        self.submit(text)
        return self.wait_for_prompt(timeout)

    def choose(self, text):
        """Answer the picker, and wait for the prompt. The list folds away, so the prompt is above the answer."""
        self.wait_for("Number, filter or id")
        self.submit(text)
        with self.changed:
            self.wait_until(self.at_prompt, "the prompt")
            self.submitted, self.mark = self.row - 1, self.row

    def resize(self, columns, rows):
        with self.changed:
            self.screen.resize(rows, columns)
        self.child.setwinsize(rows, columns)

    def wait(self, timeout=30):
        """The exit status, or minus the signal, once the program has ended."""
        self.wait_until(lambda: self.ended, "the exit", timeout)
        self.child.wait()
        return -self.child.signalstatus if self.child.signalstatus else self.child.exitstatus

    def exit(self):
        self.send(CTRL_D)
        return self.wait()

    def close(self):
        if self.child.isalive():
            os.killpg(self.pid, signal.SIGKILL)
            self.child.wait()
        self.closing = True
        self.reader.join()
        self.child.close()
