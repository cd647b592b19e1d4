"""Label a file's rows with a classifier or a router, and write them as CSV."""

import codecs
import csv
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.corpus.formats import FORMATS, extension
from nawah_lib.corpus.read import Record
from nawah_lib.corpus.streams import open_source
from nawah_lib.evaluate.predictor import FALSE_ALARM_RATE, Predictor, load_predictor
from nawah_lib.evaluate.rows import text_columns, unlabelled_rows
from nawah_lib.evaluate.windows import Text
from nawah_lib.runs.csvfile import guard, quoting
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, one_line_if_stopped, warn
from nawah_lib.runs.publish import publishing_file

if TYPE_CHECKING:
    from nawah_lib.evaluate.router import Router

_MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TABLES = ("csv", "tsv", "xlsx")
_CHUNK, _CHUNK_CHARACTERS = 512, 2**22  # Rows are held until they are so many, or so long.


def _describe(predictor: Predictor, flag: str | None, false_alarm_rate: float) -> None:
    """Say what a classifier's answers mean, where that is not the usual."""
    if not predictor.calibration:
        warn(
            f"{predictor.name}: is not calibrated, so its confidence is a raw score and only blank "
            "texts are rejected. Save it again with `nawah evaluate --save`."
        )
    if (how := predictor.windowing(predictor.pairs)).ordinary is not None:
        harmless = predictor.labels()[how.ordinary]
        say(f"Of a long text, the part in which {harmless!r} is least likely decides.")
    elif how.combine == "unanimous":
        say(
            "A long text whose parts get different labels is rejected. To label it, set "
            "--harmless-label to the label that must not outvote the other, or to none."
        )
    if flag is not None:
        point = predictor.operating_point(flag, false_alarm_rate)
        say(
            f"Flagging texts whose probability of {flag!r} is above {point['threshold']:.4g}. "
            f"On held-out examples that finds {point['recall']:.1%} of those with this label, and "
            f"flags at most {point['rate']:.1%} of the others."
        )


def _texts(rows: Sequence[Record], keys: Sequence[str]) -> list[Any]:
    return [(r.text(keys[0]), r.text(keys[1])) if keys[1:] else r.text(keys[0]) for r in rows]


def read_texts(
    path: str,
    text_key: str = "",
    pair_key: str = "",
    encoding: str = "auto",
    file_format: str = "auto",
) -> list[Text]:
    """Return the texts, or pairs, in a file's first 100,000 rows."""
    rows = list(islice(unlabelled_rows(path, text_key, encoding, file_format), 100_000))
    return _texts(rows, text_columns(path, rows, text_key, pair_key))


@one_line_if_stopped("labelling")
def predict_file(
    classifier: "str | os.PathLike[str] | Predictor | Router",
    path: str | os.PathLike[str],
    out: str | os.PathLike[str],
    text_key: str = "",
    pair_key: str = "",
    encoding: str = "auto",
    file_format: str = "auto",
    inputs: Sequence[str | os.PathLike[str]] = (),
    harmless_label: str = "auto",
    **asked: Any,
) -> tuple[int, int]:
    """Write a file's rows as CSV with their answers. Return how many, and how many are rejected.

    `asked` are the options of `Predictor.predict`, such as `probabilities` and `flag`.
    `out` may be none of the `inputs`, such as a router's file of routes.
    `harmless_label` is `load_predictor`'s, for a classifier that is given by its folder.
    """
    path, out = os.fspath(path), Path(out)
    if out.is_symlink() or out.suffix.lower() in (".tsv", ".xlsx", ".json", ".jsonl", ".parquet"):
        raise InputError(f"{out}: the result is a plain CSV file. Name one, such as labelled.csv.")
    rows = partial(unlabelled_rows, path, text_key, encoding, file_format)
    # A first pass finds all the columns, and any broken row before the costly work.
    columns: dict[str, None] = {}
    some, total = [], 0
    for total, record in enumerate(rows(), 1):
        if total <= 100 or record.fields.keys() - columns:
            some.append(record)
            columns |= dict.fromkeys(record.fields)
    chosen = text_columns(path, some, text_key, pair_key)
    # In a single column, a text such as "review" passes for a header below a title.
    if len(columns) == 1 and some[0].line > 2 and FORMATS.get(extension(path)) in _TABLES:
        warn(
            f"{some[0].place}: the {some[0].line - 2:,} lines above the header {list(columns)} are "
            "left out. If that is no header, give the file one."
        )
    with open_source(path) as source:  # Excel reads a CSV as UTF-8 only if it has the mark.
        for_excel = extension(path) == ".xlsx" or source.head.startswith(_MARKS)
    codec = "utf-8-sig" if for_excel else "utf-8"
    if isinstance(classifier, str | os.PathLike):
        classifier = load_predictor(classifier, harmless_label=harmless_label)
    added = list(classifier.predict([], **asked))
    if isinstance(classifier, Predictor):
        inputs = [*inputs, *Path(classifier.name).glob("model.*")]
        _describe(classifier, asked.get("flag"), asked.get("false_alarm_rate", FALSE_ALARM_RATE))
    say(f"Labelling {' and '.join(map(repr, chosen))} of {path}.")
    header, rejected = list(columns), 0
    for place in (header.index(name) for name in added if name in columns):
        while [*header, *added].count(header[place]) > 1:
            header[place] = f"input_{header[place]}"
    with (
        publishing_file(out, inputs=[path, *inputs]) as new,
        new.open("w", encoding=codec, errors="replace", newline="") as file,
        Progress("Labelling", total, "rows") as progress,
    ):
        _write_row(file, header + added)
        for chunk in _chunks(rows()):
            answers = classifier.predict(_texts(chunk, chosen), **asked)
            for record, answer in zip(chunk, answers.itertuples(index=False), strict=True):
                _write_row(file, [*map(record.fields.get, columns), *answer])
            rejected += int(answers.rejected.sum())
            progress.advance(len(chunk))
    return total, rejected


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        size += sum(len(cell) for cell in record.fields.values() if isinstance(cell, str))
        if len(chunk) == _CHUNK or size > _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _write_row(file: Any, values: Iterable[Any]) -> None:
    cells = list(map(_cell, values))
    csv.writer(file, quoting=quoting(cells)).writerow(cells)


def _cell(value: Any) -> Any:
    if isinstance(value, bytes):  # Parquet may hold text so.
        value = value.decode(errors="backslashreplace")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return None if value != value else guard(value)  # A blank text's probability is NaN.
