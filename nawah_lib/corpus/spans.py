"""Divide a file into spans, and read the texts or records of any span with its format's reader."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from nawah_lib.corpus import formats, json_records, prose, tables, text
from nawah_lib.corpus.fields import Keys
from nawah_lib.corpus.options import EMPTY, Fault, ReadOptions, UnreadableError
from nawah_lib.corpus.streams import Source, open_source
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.remote import pinned

_SPACE_STARTS = frozenset(b" \t\n\r\v\f\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Span:
    """A file, or a part of one that can be read without the rest."""

    location: str
    kind: str  # A value of `file_format`, or xlsx, zip or tar
    size: int  # Bytes as stored; 0 where a server does not say
    divisible: bool
    start: int = 0  # A byte, or a Parquet row group
    stop: int | None = None
    footer: Any = field(default=None, compare=False, repr=False)  # Parquet's, fetched once

    @property
    def text_size(self) -> int:
        """An estimate of the bytes of its text."""
        return self.size * _expansion(self.location)

    def placed(self, fault: Fault) -> Fault:
        """Count a fault's line from the file's start. This reads all before the span."""
        if not self.start or self.kind == "parquet":
            return fault
        return replace(fault, line=fault.line + text.lines_before(self.location, self.start))


def _expansion(location: str) -> int:
    if re.search(rf"{formats.COMPRESSED}|\.(zip|tgz|tbz2|txz|tzst)$", location.lower()):
        return 3
    return 2 if formats.FORMATS.get(formats.extension(location)) == "parquet" else 1


def estimate_text_size(files: Sequence[str]) -> int:
    """Estimate the bytes of text in some files. One remote file stands for all the remote ones."""
    remote = [file for file in files if is_remote(file)]
    total = sum(
        Path(file).stat().st_size * _expansion(file) for file in files if not is_remote(file)
    )
    if remote:
        with open_source(remote[0]) as source:
            total += _size(source) * _expansion(remote[0]) * len(remote)
    return total


def _size(source: Source) -> int:
    return source.file.seek(0, io.SEEK_END) if source.file.seekable() else 0


def survey(location: str, options: ReadOptions, keys: Keys | None = None) -> Span:
    """Return the span of a whole file. One of no declared format raises InputError."""
    location = pinned(location)  # The span carries it to other machines.
    with open_source(location, read_ahead=False) as source:
        try:
            kind = formats.format_of(source, options, keys)
        except UnreadableError as error:
            raise error.fault.refusal(location, options) from None
        by_line = kind == "jsonl" or (kind == "text" and options.text_unit == "line")
        # A later span sees no byte-order mark, and finds its first line by the byte LF.
        codec = text.encoding_of(source.head, options)
        by_line = (
            by_line and codec == text.encoding_of(b"", options) and "\n".encode(codec) == b"\n"
        )
        divisible = source.random_access and (by_line or kind == "parquet")
        return Span(location, kind, _size(source), divisible)


def divide(whole: Span, options: ReadOptions, size: int) -> list[Span]:
    """Split a file into spans of about `size` bytes, if its format allows."""
    if not whole.divisible or whole.size <= size:
        return [whole]
    if whole.kind != "parquet":
        count = -(-whole.size // size)
        bounds = [whole.size * part // count for part in range(count + 1)]
        return [replace(whole, size=b - a, start=a, stop=b) for a, b in pairwise(bounds)]
    from nawah_lib.corpus import columnar

    with open_source(whole.location, read_ahead=False) as source:
        footer, sizes = columnar.row_groups(source, options)
    spans, start, held, total = [], 0, 0, max(sum(sizes), 1)
    for stop, group in enumerate(sizes, 1):
        held += group
        if held >= size or stop == len(sizes):
            share = whole.size * held // total
            spans.append(replace(whole, size=share, start=start, stop=stop, footer=footer))
            start, held = stop, 0
    return spans or [whole]


Reader = Callable[[Source, Span], Iterator[Item | Fault]]


def read_span(
    span: Span, options: ReadOptions, read: Reader[Item], keys: Keys | None = None
) -> Iterator[Item | Fault]:
    """Yield what `read` finds in a span or, if it is an archive, in each of its members."""
    in_order = span.kind != "parquet" and span.stop is None
    with open_source(span.location, read_ahead=in_order) as source:
        try:
            if span.kind in formats.ARCHIVES:
                yield from _read_members(source, span.kind, options, read, keys)
            else:
                yield from read(source, span)
        except UnreadableError as error:
            if error.fault.fatal:
                raise span.placed(error.fault).refusal(span.location, options) from None
            yield error.fault


def _read_members(
    archive: Source, kind: str, options: ReadOptions, read: Reader[Item], keys: Keys | None
) -> Iterator[Item | Fault]:
    skipped, undeclared = [], []
    for member in archive.members(kind):
        try:
            if not formats.is_read(member.member, options, member):
                skipped.append(member.name)
                undeclared += [] if formats.is_companion(member.member, member) else [member.name]
                continue
            whole = Span(member.name, formats.format_of(member, options, keys), 0, False)
            if whole.kind in formats.ARCHIVES:
                raise InputError(f"{member.name}: it is an archive in an archive. Unpack it.")
            for item in read(member, whole):
                yield replace(item, member=member.member) if isinstance(item, Fault) else item
        except UnreadableError as error:
            if (fault := replace(error.fault, member=member.member)).fatal:
                raise UnreadableError(fault) from None
            yield fault
    formats.report_skipped(skipped, undeclared)


def span_texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield a span's documents as valid UTF-8, and a fault for each record that gives none."""
    return read_span(span, options, partial(source_texts, options=options))


def source_texts(source: Source, span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Do as `span_texts` for an open file that is no archive."""
    for item in _texts(source, span, options):
        if isinstance(item, Fault) or (item and item[0] not in _SPACE_STARTS):
            yield item
        else:
            yield item if item.decode().strip() else EMPTY


def _texts(source: Source, span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    by_line = {
        "jsonl": json_records.line_texts,
        "text": prose.plain_texts,
        "wikiextractor": prose.wiki_texts,
    }
    if span.kind in by_line:
        return by_line[span.kind](text.chunks(source, options, span.start, span.stop), options)
    if span.kind == "wet":
        return prose.wet_texts(source, options)
    if span.kind in formats.COLUMNAR:
        from nawah_lib.corpus import columnar

        if span.kind == "arrow":
            return columnar.arrow_texts(source, options)
        return columnar.parquet_texts(source, options, slice(span.start, span.stop), span.footer)
    found = source_records(source, span.kind, options, {"text": [options.text_key]})
    return (json_records.text_of(record, options.text_key) for record in found)


def source_records(
    source: Source, kind: str, options: ReadOptions, keys: Keys
) -> Iterator[json_records.Numbered | Fault]:
    """Yield the records of an open file with all their fields, each with its line or row."""
    if kind in ("jsonl", "json"):
        read = json_records.line_records if kind == "jsonl" else json_records.array_records
        return read(text.chunks(source, options), options)
    if kind == "xlsx":
        return tables.sheet_records(source, options, keys)
    if kind in formats.COLUMNAR:
        from nawah_lib.corpus import columnar

        return columnar.row_records(source, kind)
    return tables.table_records(source, options, keys, tabs=kind != "csv")
