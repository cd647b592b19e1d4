"""Read a chat's messages from standard input, which is a terminal or a pipe."""

import io
import sys
from collections.abc import Iterator
from contextlib import suppress

from nawah_lib.runs.errors import InputError

LONGEST = 2**23  # Characters. Of a longer message, little more than these is held in memory.
_FENCE = '"""'


def read_messages() -> Iterator[str | None]:
    """Yield each line, or all that stands between two lines of triple quotes. `/new` gives None."""
    if isinstance(sys.stdin, io.TextIOWrapper):  # Bad bytes then spoil only their own message.
        sys.stdin.reconfigure(errors="surrogateescape")
    if sys.stdin.isatty():
        _greet()
    number = 0
    while (line := _line("> ")) is not None:
        number += 1
        if (message := line.removeprefix("\ufeff")) == _FENCE:
            opened, lines, size = number, [], 0
            while (line := _line(". ")) != _FENCE:
                if line is None:
                    raise InputError(
                        f"Standard input, line {opened}: {_FENCE} is never closed. "
                        f"End the message with a line of {_FENCE}."
                    )
                number += 1
                if size <= LONGEST + 1:
                    lines.append(line)
                    size += len(line) + 1
            number += 1
            if (message := "\n".join(lines)).strip():
                yield message
        elif len(message) > LONGEST:
            yield message
        elif message := message.strip():
            yield None if message == "/new" else message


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


def _line(prompt: str) -> str | None:
    """Return the next line, truncated just beyond `LONGEST`, or None at the end."""
    if sys.stdin.isatty():
        with suppress(EOFError):
            return input(prompt)
        return None
    line = rest = sys.stdin.readline(LONGEST + 3)
    while rest and not rest.endswith("\n"):
        rest = sys.stdin.readline(2**16)
    return line.removesuffix("\n").removesuffix("\r") if line else None
