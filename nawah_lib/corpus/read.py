"""Read users' files: a corpus as a stream of documents, and any table as records."""

import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from operator import getitem
from typing import Any, NamedTuple, TypeVar

from nawah_lib.corpus import formats
from nawah_lib.corpus.fields import (
    SPLIT_KEYS,
    Keys,
    as_text,
    find_path,
    half_character,
    missing_column,
    missing_field,
    other_split,
)
from nawah_lib.corpus.formats import Patterns, corpus_files
from nawah_lib.corpus.options import (
    EveryText,
    Fault,
    GivenOptions,
    ReadOptions,
    Splits,
    UnreadableError,
)
from nawah_lib.corpus.spans import UNITS, Span, read_span, source_records, span_texts, survey
from nawah_lib.corpus.streams import Source
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import is_remote

CHECKED_FILES = 64  # Of each language, spread over its files
CHECKED_RECORDS = 1000  # A file whose first so many records all lack the text has a wrong key.
_SURROGATE = re.compile("[\ud800-\udfff]")

Item = TypeVar("Item")


def no_documents(files: Sequence[str], drops: Mapping[str, int]) -> InputError:
    """Return the error for a corpus that gave nothing."""
    counts = ", ".join(f"{count:,} {reason}" for reason, count in drops.items()) or "none"
    cause = f"the corpus is empty (records left out: {counts})"
    note = " Rows whose split is dev or test are not trained on." * ("other_split" in drops)
    return InputError(f"{files[0]}: {cause}.{note} Check the path, text_key and file_format.")


def _or_every_row(
    read: Callable[[ReadOptions], Iterator[Item]], options: ReadOptions, drops: Counter[str]
) -> Iterator[Item]:
    """Yield what `read` does. Held-out text with no dev or test row is read whole instead."""
    before, found = drops.copy(), False
    for item in read(options):
        found = True
        yield item
    if not found and options.wanted_splits == "held-out" and (drops - before)["other_split"]:
        drops &= before
        yield from read(options.for_splits("all"))


def span_documents(span: Span, options: ReadOptions, drops: Counter[str]) -> Iterator[bytes]:
    """Yield a span's documents. A wrong text key is an error even where faults are skipped."""
    keyless: list[Fault] = []
    found = False
    for item in span_texts(span, options):
        if isinstance(item, bytes):
            found = True
            yield item
            continue
        if item.stops(options.on_error):
            raise span.placed(item).refusal(span.location)
        drops[item.reason] += 1
        if item.reason == "missing_text" and not found:
            keyless.append(item)
            if len(keyless) == CHECKED_RECORDS:
                break
    if keyless and not found:
        raise InputError(span.placed(keyless[0]).describe(span.location))


def documents(
    patterns: Patterns,
    options: ReadOptions | None = None,
    drops: Counter[str] | None = None,
    splits: Splits | None = None,
) -> Iterator[str]:
    """Yield the documents of a corpus in order, counting in `drops` those left out, by reason.

    Where files or rows are named by their split, `splits` is train by default, held-out or all.
    Raises InputError at a broken record unless `on_error` is skip, and if there is no document.
    """
    options = (options or ReadOptions()).for_splits(splits)
    drops = Counter() if drops is None else drops
    files, found = formats.list_corpus(patterns, options)[0], False

    def read(options: ReadOptions) -> Iterator[bytes]:
        for file in files:
            yield from span_documents(survey(file, options), options, drops)

    for document in _or_every_row(read, options, drops):
        found = True
        yield document.decode()
    if not found:
        raise no_documents(files, drops)


def first_documents(files: Sequence[str], options: ReadOptions, count: int = 1) -> list[bytes]:
    """Return the first `count` documents of files from all over a corpus, and so check them."""
    local = [file for file in files if not is_remote(file)]
    chosen = local[:: -(-len(local) // CHECKED_FILES) or 1]
    chosen += islice(filter(is_remote, files), 1)
    drops: Counter[str] = Counter()
    found = [
        text
        for file in chosen
        for text in islice(span_documents(survey(file, options), options, drops), count)
    ]
    return found or [next(documents(files, options)).encode()]


def check_corpora(corpora: Mapping[str, Patterns], options: ReadOptions) -> dict[str, list[str]]:
    """Return each language's files, having read the first document of a good many.

    A missing or empty corpus, a wrong text key and bytes that do not decode raise InputError.
    """
    files = {language: corpus_files(patterns, options) for language, patterns in corpora.items()}
    for listed in files.values():
        first_documents(listed, options)
    return files


class _Reading(NamedTuple):
    """What the records of one file share."""

    location: str
    options: ReadOptions
    drops: Counter[str]
    unit: str


class RecordError(InputError):
    """A fault of one record, which `Record.skippable` can leave out."""

    reason: str


@dataclass(frozen=True)
class Record:
    """A JSON object or a table's row. Keys forgive case and outer spaces, and `a.b` is nested."""

    line: int
    fields: dict[str, Any]
    _reading: _Reading = field(repr=False)

    @property
    def file(self) -> str:
        """The file and, in an archive, the member."""
        return self._reading.location

    @property
    def place(self) -> str:
        """The file and the line, to open a message with."""
        return f"{self.file}, {self._reading.unit} {self.line}"

    @property
    def is_held_out(self) -> bool:
        """Whether its `split` is dev or test."""
        return bool(other_split(map(self.fields.get, SPLIT_KEYS), self.line, "train"))

    def key(self, *keys: str) -> str | None:
        """Return the first of `keys` that the record has, as the record spells it."""
        paths = (find_path(self.fields, key) for key in keys if key)
        return next((".".join(path) for path in paths if path), None)

    def value(self, *keys: str) -> Any:
        """Return the first of `keys` as it is stored, or None."""
        paths = (find_path(self.fields, key) for key in keys if key)
        return next((reduce(getitem, path, self.fields) for path in paths if path), None)

    def text(self, *keys: str) -> str:
        """Return the first of `keys` as text, unstripped; "" if it is absent, null or NaN.

        A number is written out, and a list of paragraphs is joined by line breaks. Half of a
        surrogate pair is a fault where the user has `on_error` to skip it, and elsewhere becomes
        U+FFFD, with a warning.
        """
        value, reading = self.value(*keys), self._reading
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if not isinstance(value, str | list | dict | bytes | None):
            return str(value) if value == value else ""
        try:
            text = as_text(value, self.key(*keys) or "", self.line, reading.options)
        except UnreadableError as error:
            raise InputError(error.fault.describe(self.file, reading.options)) from None
        if isinstance(text, Fault):
            raise self._error(text)
        if _SURROGATE.search(text):
            if reading.options.offers("on_error"):
                raise self._error(half_character(self.line))
            warn(f"{self.place}: half of a character is read as U+FFFD.")
        return _SURROGATE.sub("\ufffd", text)

    def require(self, role: str, *keys: str) -> str:
        """Return `text(*keys)`, which must not be blank. The parameter `{role}_key` names it."""
        if self.key(*keys) is None:
            raise self._error(missing_field(self.line, {role: keys}, self.fields))
        if not (text := self.text(*keys)).strip():
            found = repr(self.value(*keys))[:40]
            raise self.error(f"the {role} is {found}, and must be some text. Fix or delete it.")
        return text

    def children(self, *keys: str) -> list["Record"]:
        """Return the objects of a list, such as a conversation's turns, as records of this line."""
        value = self.value(*keys)
        if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
            raise self.error(f"{self.key(*keys)!r} must be a list of objects. Fix or delete it.")
        return [replace(self, fields=item) for item in value]

    def error(self, cause: str) -> RecordError:
        """Return the error for a fault that the caller found: its cause, then its remedy."""
        return self._error(Fault("broken", self.line, cause))

    def _error(self, fault: Fault) -> RecordError:
        fault = replace(fault, unit=self._reading.unit)
        error = RecordError(*fault.refusal(self.file, self._reading.options).args)
        error.reason = fault.reason
        return error

    @contextmanager
    def skippable(self) -> Iterator[None]:
        """End the block at a fault of this record, and count it, if `on_error` is skip."""
        try:
            yield
        except RecordError as error:
            if self._reading.options.on_error == "fail":
                raise
            self._reading.drops[error.reason] += 1


def records(
    path: str | os.PathLike[str],
    options: ReadOptions | None = None,
    *,
    encoding: str | None = None,
    keys: Keys | None = None,
    columns: Sequence[str] = (),
    plain: bool = False,
    splits: Splits = "all",
    drops: Counter[str] | None = None,
) -> Iterator[Record]:
    """Yield the records of a file in any of a corpus's formats, with all their fields.

    Errors advise only what the caller's users can set: pass `options` if they have them all, else
    `encoding` if they have that. Broken records raise InputError or, if `on_error` is skip, are
    counted in `drops`. A table's header is its first line that names one of `keys`. A key that is
    a number says that there is none, and the columns are then called "1", "2" and so on.

    `columns` name those of a TSV file with no header, such as a lexicon. `plain` makes each
    document of a text file a record with only `text_key`. Without it, a text file is a table.
    """
    location, options = os.fspath(path), options or GivenOptions.of(encoding=encoding)
    keys, drops = keys or {"text": [options.text_key]}, Counter() if drops is None else drops
    if columns:
        options = options.model_copy(update={"file_format": "tsv"})

    def read(source: Source, span: Span) -> Iterator[Record | Fault]:
        reading = _Reading(redact(source.name), options, drops, UNITS.get(span.kind, "line"))
        for item in source_records(source, span, options, keys, columns):
            match item:
                case Fault():
                    yield item
                case line, dict(values):
                    yield Record(line, values, reading)
                case line, str(text) if plain or not span.kind.startswith("json"):
                    yield Record(line, {options.text_key: text}, reading)
                case line, value if isinstance(options, EveryText):
                    yield Record(line, {options.text_key: value}, reading)
                case line, _:
                    yield Fault("broken", line, "a record must be an object with named fields.")

    def wanted(how: ReadOptions) -> Iterator[Record]:
        for item in read_span(survey(location, how, keys, plain), how, keys, read):
            if isinstance(item, Record):
                cells = map(item.fields.get, SPLIT_KEYS)
                item = other_split(cells, item.line, how.wanted_splits) or item
            if isinstance(item, Record):
                yield item
            elif item.stops(how.on_error):
                raise item.refusal(location, how)
            else:
                drops[item.reason] += 1

    return _or_every_row(wanted, options.for_splits(splits), drops)


def choose_field(
    path: str | os.PathLike[str],
    found: Sequence[Record],
    role: str,
    given: str,
    usual: Sequence[str] = (),
) -> str:
    """Return the field that holds a file's `role`: the one `given`, or else one of the `usual`.

    The first usual name settles the matter. Two of the others are ambiguous, as is a repeated one.
    """
    keys = [given] if given else usual
    spelled = (next(filter(None, (record.key(key) for record in found)), "") for key in keys)
    first, *others = spelled
    names = {name: value for record in found for name, value in record.fields.items()}
    if not (fitting := [first] if first else [*filter(None, others)]):
        raise missing_column(os.fspath(path), 0, {role: keys}, names)
    fitting += [f"{key}.1" for key in fitting if f"{key}.1" in names and not given]
    if len(fitting) > 1:
        raise InputError(
            f"{path}: the {role} could be in {' or '.join(map(repr, fitting))}. Set {role}_key."
        )
    return fitting[0]
