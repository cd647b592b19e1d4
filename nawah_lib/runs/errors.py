"""How the library tells users about their mistakes."""

import difflib
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

from nawah_lib.runs.addresses import redact

ReasonKind = Literal["setting", "input", "function", "output", "missing"]
RESUMES = "Stopped. The same command resumes from what is saved."


class InputError(ValueError):
    """A mistake that the user can fix. The message names the place, the cause and the remedy."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact(message))

    def _render_traceback_(self) -> list[str]:
        # IPython and papermill show this in place of a traceback.
        return [f"Error: {self}"]


class ProtectedError(InputError):
    """A costly result would be replaced by another, which takes `force`."""


class Stopped(KeyboardInterrupt):
    """The user or the system asked a run to stop. The message says what is saved."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


@contextmanager
def handling(number: int, handler: Callable[[int, Any], Any]) -> Iterator[None]:
    """Handle a signal inside the block, if this is the main thread: no other may."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, number, signal.signal(number, handler) or signal.SIG_DFL)
        yield


@contextmanager
def one_line_if_stopped(work: str) -> Iterator[None]:
    """Turn an interrupt or SIGTERM into `Stopped`, which a notebook shows without a traceback."""
    try:
        with handling(signal.SIGTERM, signal.default_int_handler):
            yield
    except Stopped:
        raise
    except KeyboardInterrupt:
        raise Stopped(f"Stopped {work}. Run it again to resume from what is saved.") from None


class Reason(str):
    """Why a stored result will not do: a phrase for people, with a `kind` and `name` for code."""

    kind: ReasonKind
    name: str  # Of the setting, input, function or output

    def __new__(cls, kind: ReasonKind, name: str, phrase: str) -> Self:
        reason = super().__new__(cls, phrase)
        reason.kind, reason.name = kind, name
        return reason

    def __getnewargs__(self) -> tuple[str, str, str]:  # type: ignore[override]
        return self.kind, self.name, str(self)


def warn(text: str) -> None:
    """Show a warning as one line, in a notebook and in a terminal alike."""
    print(f"Warning: {redact(text)}", file=sys.stderr, flush=True)


def nearest(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the closest known name, or lists them all."""
    names = sorted(known)
    close = difflib.get_close_matches(name.lower().replace("-", "_"), names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(names)}."
