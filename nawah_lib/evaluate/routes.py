"""A router's routes: each label's texts, as a dict or a file gives them."""

import os
from collections.abc import Mapping, Sequence

import numpy as np
import regex

from nawah_lib.corpus.fields import MissingColumnError
from nawah_lib.evaluate.labels import read_labels
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.rows import read_table, table_rows
from nawah_lib.evaluate.similarity import split_words
from nawah_lib.evaluate.windows import Array
from nawah_lib.runs.errors import InputError

MAX_ROUTES, MAX_TEXTS = 1000, 50_000
_NAME_PART = regex.compile(r"\p{Lu}+(?!\p{Ll})|\p{Lu}?[\p{Ll}\p{Lo}\p{Lm}\p{M}]+|\p{N}+")

Routes = Mapping[str, str | Sequence[str]]


def route_name(label: str) -> str:
    """Return a label as words: `cardArrival` and `card_arrival` are `card arrival`; `7` is none."""
    words = _NAME_PART.findall(label)
    return " ".join(words).lower() if any(w[1:] and not w.isnumeric() for w in words) else ""


def route_texts(routes: Routes) -> dict[str, list[str]]:
    """Return each label's distinct texts, its name first, or refuse the routes."""
    if not isinstance(routes, Mapping) or len(routes) < 2:
        raise InputError("A router chooses among labels. Give two or more, each with its texts.")
    found = {}
    for label, given in routes.items():
        texts = [*given] if np.iterable(given) and not isinstance(given, str) else [given]
        if not all(isinstance(text, str) for text in [label, *texts]) or not label.strip():
            raise InputError(f"Route {label!r:.60}: a label and its texts must be text. Fix it.")
        # A copy would answer for the example that is left out.
        distinct = {(*split_words(text),) or text: text for text in [route_name(label), *texts]}
        found[label] = [text for text in distinct.values() if text.strip()]
        if not found[label]:
            raise InputError(f"Route {label!r:.60} has no text, and no words in its name. Add one.")
    if len(found) > MAX_ROUTES or sum(map(len, found.values())) > MAX_TEXTS:
        raise InputError(
            f"A router takes {MAX_ROUTES:,} routes and {MAX_TEXTS:,} texts at most. With more, "
            "train a classifier with `nawah evaluate --save`."
        )
    return found


def flattened(routes: Mapping[str, Sequence[str]]) -> tuple[list[str], Array]:
    """Return all the routes' texts, and the number of each one's route."""
    numbers = np.repeat(np.arange(len(routes)), [len(own) for own in routes.values()])
    return [text for own in routes.values() for text in own], numbers


def read_routes(path: str | os.PathLike[str], **options: str) -> dict[str, list[str]]:
    """Return each label's name and texts, from a table with the columns `label` and `text`.

    A label with no text is a route that has only its name. `options` are those of `TaskOptions`.
    """
    path, options = os.fspath(path), {"encoding": "", **options}  # Advise it only if it is given.
    reading = TaskOptions(text_key="text", label_key="label", label_separator="none", **options)
    try:
        found = table_rows(path, read_table(path, ["text"], reading), reading, is_test=False)
    except MissingColumnError as error:
        raise InputError(f"{error.finding} Give it the columns label and text.") from None
    if lost := next((row for row in found if row.text and not row.label), None):
        raise InputError(f"{path}, line {lost.line}: this text has no label. Give it its route's.")
    routes: dict[str, list[str]] = {}
    if rows := [row for row in found if row.label]:
        _, labels, answers = read_labels(rows, reading)
        for row in rows:
            routes.setdefault(labels[answers[row.label][0]], []).append(row.text)
    try:
        return route_texts(routes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
