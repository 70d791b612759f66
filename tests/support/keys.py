"""Keys and ways of typing, for the tests that use terminal.py."""

import time

CTRL_A, CTRL_E, CTRL_J, CTRL_O, CTRL_R, CTRL_U, CTRL_Z = "\x01", "\x05", "\n", "\x0f", "\x12", "\x15", "\x1a"


def pause():
    """The gap that a hand leaves between keys, which is how the program tells typing from an unbracketed paste."""
    time.sleep(0.15)


def type_until(repl, keys, ending):
    """Press keys, and wait until the text left of the cursor has this ending."""
    repl.send(keys)
    repl.wait_until(lambda: repl.drawn and repl.cursor_line.endswith(ending), f"a line that ends in {ending!r}")
