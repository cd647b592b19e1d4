"""What a run shows: progress as whole lines, and tables and tokens with Arabic in its order."""

import html
import re
import time
import unicodedata
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Literal, Self

from nawah_lib.runs.addresses import redact

if TYPE_CHECKING:
    import pandas as pd

Direction = Literal["ltr", "rtl"]

# Of every report, which may then run no script and fetch nothing, whatever text it quotes
PAGE_START = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">"""

_SPECIAL_TOKEN = re.compile(r"(</?[A-Za-z|][\w|]*>|\[[A-Z]+\])")  # Such as <s> or [MASK]
# What `Progress` writes, and an evaluation in the course of training
_PROGRESS = re.compile(
    r".+: [\d,]+(/[\d,]+)?( [\w-]+)?( so far.*|(, | in )[\d.,]+ (s|min|h|days)( left.*)?)"
    r"|Held-out \w+ at step [\d,]+: .*"
)
_NAMED_BY_NUMBER = ("id", "canonical", "seed")  # Columns whose numbers count nothing
_DIRECTIONS: dict[str, Direction] = {"L": "ltr", "R": "rtl", "AL": "rtl"}  # By Unicode's class
_MARKS = {"ltr": "&lrm;", "rtl": "&rlm;"}
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})
_BOX = "display: inline-block; white-space: pre; margin: 1px; padding: 0 2px; border-radius: 3px"
# Translucent, so that they suit a dark theme too
_PLAIN, _HIGHLIGHTED = "rgba(128, 128, 128, 0.18)", "rgba(230, 159, 0, 0.55)"


def say(text: str) -> None:
    """Tell the user what is going on."""
    print(redact(text), flush=True)


def duration(seconds: float) -> str:
    """Write a length of time in the unit that suits it."""
    for unit, size in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 1.5 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


class Progress:
    """Report how far a job is and how long the rest will take, ever less often as it goes on."""

    def __init__(self, label: str, total: int | None = None, unit: str = "", done: int = 0) -> None:
        self.label, self.total, self.unit, self.done = label, total, unit, done
        self._first = done  # Work that an earlier run did says nothing of the speed.
        self._started = self._shown = time.perf_counter()
        self._spoke = False

    def advance(self, amount: int = 1, note: str = "") -> None:
        """Count more work as done."""
        self.done += amount
        if self.total and self.done > self.total:  # It was an estimate.
            self.total = None
        now = time.perf_counter()
        elapsed = now - self._started
        if now - self._shown < min(60.0, max(3.0, elapsed / 5)) or self.done == self.total:
            return
        self._shown, self._spoke = now, True
        parts = [self._count()]
        if self.total and self._first < self.done < self.total:
            left = elapsed * (self.total - self.done) / (self.done - self._first)
            parts.append(f"{duration(left)} left")
        else:
            parts[0] += " so far"
        say(", ".join([*parts, note] if note else parts))

    def _count(self) -> str:
        of = f"/{self.total:,}" if self.total else ""
        return f"{self.label}: {self.done:,}{of} {self.unit}".rstrip()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._spoke:
            say(f"{self._count()} in {duration(time.perf_counter() - self._started)}")


def is_progress(line: str) -> bool:
    """Tell a line that only said how far some work had come, which a report leaves out."""
    return bool(_PROGRESS.fullmatch(line))


def listed(parts: Iterable[str]) -> str:
    """Join as a sentence does: `a, b and c`."""
    *first, last = [*parts] or [""]
    return " and ".join(filter(None, [", ".join(first), last]))


def _letter_directions(text: str) -> list[Direction]:
    classes = map(unicodedata.bidirectional, _SPECIAL_TOKEN.sub("", text))
    return [_DIRECTIONS[one] for one in classes if one in _DIRECTIONS]


def direction(text: str) -> Direction:
    """Return `rtl` if the first letter, or most letters, read so. Special tokens do not count."""
    letters = _letter_directions(text)
    return "rtl" if letters[:1] == ["rtl"] or 2 * letters.count("rtl") > len(letters) else "ltr"


def text_html(text: str) -> str:
    """Return text as an escaped block of HTML that reads in the order of its own script."""
    parts = [html.escape(part) for part in _SPECIAL_TOKEN.split(text)]
    # The Latin letters of a special token must not turn the words around it.
    parts[1::2] = [f'<bdi dir="ltr">{token}</bdi>' for token in parts[1::2]]
    return f'<div dir="{direction(text)}">{"".join(parts)}</div>'


def tokens_html(pieces: Iterable[str], highlight: Iterable[Any] | None = None) -> str:
    """Return the HTML that `show_tokens` shows."""
    texts = [str(piece) for piece in pieces]
    flags = [False] * len(texts) if highlight is None else highlight
    base, boxes = direction("".join(texts)), []
    for before, text, flag in zip(["", *texts][:-1], texts, flags, strict=True):
        # A box has no direction. Marks around it give it its letters', so that the pieces of a
        # Latin word or a number still run from left to right inside Arabic.
        is_number = text.strip().isdigit()
        own = "ltr" if is_number else direction(text) if _letter_directions(text) else None
        mark = _MARKS[own] if own else ""
        is_new_number = is_number and (text[0].isspace() or before[-1:].isspace())
        start = _MARKS[base] if is_new_number else ""
        inner = "ltr" if _SPECIAL_TOKEN.fullmatch(text) else own or base
        tag, colour = ("mark", _HIGHLIGHTED) if flag else ("span", _PLAIN)
        style = f"{_BOX}; color: inherit; background-color: {colour}"
        content = html.escape(text.translate(_VISIBLE))
        boxes.append(f'{start}{mark}<{tag} dir="{inner}" style="{style}">{content}</{tag}>{mark}')
    return f'<div dir="{base}">{"".join(boxes)}</div>'


def table_html(table: "pd.DataFrame", max_rows: int | None = 60) -> str:
    """Return the HTML that `show_table` shows."""

    def label(value: Any) -> Any:
        return html.escape(value) if isinstance(value, str) else value

    def cell(value: Any) -> Any:
        if isinstance(value, list | tuple) and all(isinstance(one, str) for one in value):
            return tokens_html(value)
        if type(value) is int:
            return f"{value:,}"
        return (
            value if isinstance(value, bool | float) else text_html(str(value).translate(_VISIBLE))
        )

    is_numbered = table.index.name is None and table.index.dtype.kind == "i"
    shown = table.rename(index=label, columns=label).rename_axis(index=label, columns=label)
    for place, kind in enumerate(table.dtypes):
        if kind.kind == "O":
            cells = shown.iloc[:, place].astype(object).map(cell, na_action="ignore")
            shown.isetitem(place, cells.astype(object).fillna(""))
        elif kind.kind in "iu" and table.columns[place] not in _NAMED_BY_NUMBER:
            shown.isetitem(place, shown.iloc[:, place].map("{:,}".format, na_action="ignore"))
    return shown.to_html(escape=False, index=not is_numbered, na_rep="", max_rows=max_rows)


def show_table(table: "pd.DataFrame", max_rows: int | None = 60) -> None:
    """Show a table in a notebook, with each text whole, escaped and in its script's order.

    A cell that holds a list of strings is shown as tokens. Row numbers are left out.
    """
    _show_html(table_html(table, max_rows))


def show_tokens(pieces: Iterable[str], highlight: Iterable[Any] | None = None) -> None:
    """Show each token's text in a box, in reading order. `highlight` has a flag for each."""
    _show_html(tokens_html(pieces, highlight))


def _show_html(markup: str) -> None:
    from IPython.display import HTML, display

    # JupyterLab would read what lies between two dollar signs as mathematics.
    display(HTML(f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'))
