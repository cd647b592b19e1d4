"""Read a chat's messages from a terminal or a pipe."""

import io
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress

from nawah_lib.runs.errors import InputError

PIECE = 2**16  # Characters of a message that are counted at once
LONGEST = 2**23  # Characters. Of a longer message, little more than these is held in memory.
_FENCE = '"""'


def read_messages() -> Iterator[str | None]:
    """Yield each line, or all that stands between two lines of triple quotes. `/new` gives None."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # Bad bytes then spoil only their own message.
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        _greet()
    numbers = itertools.count(1)
    for line, number in zip(_lines("> "), numbers, strict=False):
        if (line := line.removeprefix("\ufeff")) != _FENCE:
            if message := line if len(line) > LONGEST else line.strip():
                yield None if message == "/new" else message
            continue
        message = ""
        for line, _ in zip(_lines(". "), numbers, strict=False):
            if line == _FENCE:
                break
            if len(message) <= LONGEST + 1:
                message += f"{line}\n"
        else:
            raise InputError(
                f"Standard input, line {number}: {_FENCE} is never closed. "
                f"End the message with a line of {_FENCE}."
            )
        if message.strip():
            yield message[:-1]


def _greet() -> None:
    with suppress(ImportError):
        import readline  # Gives `input` its editing keys and history.

        if "libedit" not in str(readline.__doc__):
            readline.parse_and_bind("set enable-bracketed-paste on")  # A paste is one message.
    print(
        f"Put a line of {_FENCE} before and after a message of several lines. "
        "Type /new for a new conversation, and Ctrl-D to end.",
        file=sys.stderr,
    )


def _lines(prompt: str) -> Iterator[str]:
    """Yield the lines of standard input. Those of a pipe are truncated just beyond `LONGEST`."""
    if sys.stdin.isatty():
        with suppress(EOFError):
            yield from map(input, itertools.repeat(prompt))
        return
    while line := sys.stdin.readline(LONGEST + 3):
        rest = line
        while rest and not rest.endswith("\n"):
            rest = sys.stdin.readline(PIECE)
        yield (line := line.removesuffix("\n").removesuffix("\r"))
