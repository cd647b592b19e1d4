"""Read a file of translations, as a task of retrieval."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import regex

from nawah_lib.bins.overlap import Leaks
from nawah_lib.corpus.fields import MissingColumnError, field_names
from nawah_lib.corpus.read import Record
from nawah_lib.evaluate.files import LANGUAGE_NAMES, language_code, names_a_language
from nawah_lib.evaluate.kinds import KINDS, Answer
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.rows import Row, prose_columns, read_table
from nawah_lib.evaluate.tasks import Examples, Task, group_numbers
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn

_SIDES = ("source", "target", "src", "tgt", "sentence1", "sentence2")
_ADVICE = "Give it a column for each of two languages or more, named as ar, en or ary_Arab are."


@dataclass(frozen=True)
class Parallel(Task):
    """The same sentences in several languages. A label is the number of a row."""

    def sources(self) -> list[str]:
        return list(self.languages)

    def targets(self, source: str) -> Iterator[tuple[str, Examples]]:
        return ((name, examples) for name, examples in self.languages.items() if name != source)

    def leaks(self, source: str, target: str) -> Leaks:
        return Leaks(np.zeros(len(self.languages[target].test), bool))

    def asked(self, source: str, target: str) -> str:
        return source

    def remark(self) -> None:
        """Nothing is trained on or split."""


def load_parallel(
    path: str, name: str, encoding: str, file_format: str = "auto", training: bool = False
) -> Parallel:
    """Read a file with a column for each language; for `training`, less its dev and test rows."""
    options = TaskOptions(encoding=encoding, file_format=file_format)
    try:
        found = read_table(path, [*LANGUAGE_NAMES, *_SIDES], options)
    except MissingColumnError as error:
        raise InputError(f"{error.finding} {_ADVICE}") from None
    if training and (held := sum(record.is_held_out for record in found)):
        if not (found := [record for record in found if not record.is_held_out]):
            raise InputError(f"{path}: the split of every row is dev or test. Name training rows.")
        say(f"{path}: left out {held:,} rows whose split is dev or test.")
    columns = _language_columns(path, found)
    table = [[record.text(key) for key in columns.values()] for record in found]
    places = np.flatnonzero(full := [all(map(str.strip, cells)) for cells in table])
    if len(places) < 2:
        raise InputError(f"{path}: {len(places)} rows have a text in each language. Add some.")
    if len(places) < len(table):
        first = found[full.index(False)]
        warn(f"{first.place}: left out for an empty cell; {len(table) - len(places):,} rows are.")
    rows = [
        Row(table[i][column], str(i), language, "test", "", path, found[i].line, (key,))
        for column, (language, key) in enumerate(columns.items())
        for i in places
    ]
    # Rows that share a sentence translate each other, so finding either is right.
    own = np.tile(np.arange(len(places)), len(columns))
    groups = group_numbers([(row.language, row.text.strip()) for row in rows], enumerate(own))
    labels = [str(i) for i in places[np.unique(groups, return_index=True)[1]]]
    shared = [row.text for row in rows], groups, places[own], groups
    tests = np.arange(len(rows)).reshape(len(columns), -1)
    languages = {
        language: Examples(*shared, test[:0], test[:0], test)
        for language, test in zip(columns, tests, strict=True)
    }
    answers: list[Answer] = [(int(group),) for group in groups]
    return Parallel(name, KINDS["retrieval"], labels, rows, answers, languages)


def _language_columns(path: str, found: Sequence[Record]) -> dict[str, str]:
    """Return each language's column: those that are named so, or else the only two of text."""
    fields = {key: key.rpartition(".")[2].strip() for key in field_names(found[0].fields)}
    # `id` is Indonesian's code too, and `no` Norwegian's.
    named = [k for k, v in fields.items() if names_a_language(v) and v.lower() not in ("id", "no")]
    texts, sample = {*named, *prose_columns(found)}, found[:: -(-len(found) // 200)]
    for key, name in fields.items():
        # A column of single words counts if they vary, which those of a `source` such as UN do not.
        cells = {cell for record in sample if isinstance(cell := record.value(key), str)}
        words = (name.lower() in _SIDES or regex.fullmatch(r"[\p{L}\p{M}]{2,}", x) for x in cells)
        if 2 * sum(map(bool, words)) > len(sample):
            texts.add(key)
    keys = [key for key in fields if key in texts]
    columns = {language_code(fields[key]): key for key in (named if len(named) > 1 else keys)}
    if len(columns) < 2 or (len(named) < 2 and len(keys) > 2):
        raise InputError(f"{path}: of its columns {list(fields)}, {keys} hold text. {_ADVICE}")
    if unread := [key for key in keys if key not in columns.values()]:
        warn(f"{path}: {unread} hold text but name no further language, so they are not read.")
    return columns
