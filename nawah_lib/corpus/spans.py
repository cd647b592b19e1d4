"""Divide a file into spans, and read the texts or records of any span with its format's reader."""

import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

from nawah_lib.corpus import formats, json_records, prose, tables, text
from nawah_lib.corpus.fields import Keys, Numbered, is_in, split_of, text_of
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError
from nawah_lib.corpus.streams import Source, open_source
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.remote import pinned

_SPACE_STARTS = frozenset(b" \t\n\r\v\f\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3")
UNITS = {"parquet": "row", "arrow": "row", "xlsx": "row", "wet": "record"}

Item = TypeVar("Item")


@dataclass(frozen=True)
class Span:
    """A file, or a part of one that can be read without the rest."""

    location: str
    kind: str  # A value of `file_format`, or xlsx, zip or tar
    size: int  # Bytes as stored; 0 where a server does not say
    divisible: bool
    plain: bool = True  # Whether lines of text will do, in place of records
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
        with open_source(self.location, read_ahead=True) as source:
            before = sum(x.count(b"\n") for x in text.chunks(source, ReadOptions(), 0, self.start))
        return replace(fault, line=fault.line + before)


def _expansion(location: str) -> int:
    if re.search(rf"{formats.COMPRESSED}|\.(zip|tgz|tbz2|txz|tzst)$", location.lower()):
        return 3
    return 2 if formats.FORMATS.get(formats.extension(location)) == "parquet" else 1


def estimate_text_size(files: Sequence[str]) -> int:
    """Estimate the bytes of text in some files. One remote file stands for all the remote ones."""
    remote = [file for file in files if is_remote(file)]
    size = survey(remote[0], ReadOptions(file_format="text")).text_size if remote else 0
    return sum(size if is_remote(x) else Path(x).stat().st_size * _expansion(x) for x in files)


def survey(
    location: str, options: ReadOptions, keys: Keys | None = None, plain: bool = True
) -> Span:
    """Return the span of a whole file. One of no declared format raises InputError."""
    location = pinned(location)  # The span carries it to other machines.
    with open_source(location) as source:
        kind = formats.format_of(source, options, keys or {"text": [options.text_key]}, plain)
        by_line = kind == "jsonl" or (kind == "text" and options.text_unit == "line")
        # A later span sees no byte-order mark, and finds its first line by the byte LF.
        codec = text.encoding_of(source.head, options)
        bytewise = codec == text.encoding_of(b"", options) and "\n".encode(codec) == b"\n"
        divisible = source.random_access and ((by_line and bytewise) or kind == "parquet")
        size = source.file.seek(0, io.SEEK_END) if source.file.seekable() else 0
        return Span(location, kind, size, divisible, plain)


def divide(whole: Span, options: ReadOptions, size: int) -> list[Span]:
    """Split a file into spans of about `size` bytes, if its format allows."""
    if not whole.divisible or whole.size <= size:
        return [whole]
    if whole.kind != "parquet":
        count = -(-whole.size // size)
        bounds = [whole.size * part // count for part in range(count + 1)]
        return [replace(whole, size=b - a, start=a, stop=b) for a, b in pairwise(bounds)]
    from nawah_lib.corpus import columnar

    with open_source(whole.location) as source:
        footer, sizes = columnar.row_groups(source, options)
    spans, start, held, total = [], 0, 0, max(sum(sizes), 1)
    for stop, group in enumerate(sizes, 1):
        held += group
        if held >= size or stop == len(sizes):
            share = whole.size * held // total
            spans.append(replace(whole, size=share, start=start, stop=stop, footer=footer))
            start, held = stop, 0
    return spans or [whole]


def read_span(
    span: Span, options: ReadOptions, keys: Keys, read: Callable[[Source, Span], Iterator[Item]]
) -> Iterator[Item | Fault]:
    """Yield what `read` finds in a span or, if it is an archive, in each wanted member."""
    with open_source(span.location, span.kind != "parquet" and span.stop is None) as source:
        if span.kind in formats.ARCHIVES:
            members = _members(source, span, options, keys)
            items = (x for one in members for x in _placed(read(*one), *one, options))
            yield from _placed(items, source, span, options)
        else:
            yield from _placed(read(source, span), source, span, options)


def _members(
    archive: Source, span: Span, options: ReadOptions, keys: Keys
) -> Iterator[tuple[Source, Span]]:
    """Yield the members that would be read if the archive were a folder."""

    @cache
    def has_splits() -> bool:
        with open_source(span.location) as again:
            names = {split_of(one.member) for one in again.members(span.kind)}
        return "train" in names and bool(names & {"dev", "test"})

    skipped = []
    for member in archive.members(span.kind):
        is_wanted = is_in(split_of(member.member), options.wanted_splits) or not has_splits()
        if not (is_wanted and formats.is_read(member.member, options, member)):
            skipped.append(member.name)
        elif (kind := formats.format_of(member, options, keys, span.plain)) in formats.ARCHIVES:
            raise InputError(f"{member.name}: it is an archive in an archive. Unpack it.")
        else:
            yield member, Span(member.name, kind, 0, False)
    formats.report_skipped(skipped)


def _placed(
    items: Iterator[Item], source: Source, span: Span, options: ReadOptions
) -> Iterator[Item | Fault]:
    """Give each fault its unit and member. What cannot be skipped becomes an InputError."""
    where: dict[str, Any] = {"unit": UNITS[span.kind]} if span.kind in UNITS else {}
    where |= {"member": source.member} if source.member else {}
    try:
        for item in items:
            yield replace(item, **where) if isinstance(item, Fault) else item
    except UnreadableError as error:
        if (fault := replace(error.fault, **where)).reason != "cut_file":
            raise InputError(span.placed(fault).describe(source.location, options)) from None
        yield fault


def span_texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield a span's documents as valid UTF-8, and a fault for each record that gives none."""
    keys = {"text": [options.text_key]}

    def read(source: Source, part: Span) -> Iterator[bytes | Fault]:
        if part.kind == "jsonl":
            parts = text.chunks(source, options, part.start, part.stop)
            return json_records.line_texts(parts, options)
        if part.kind == "parquet":
            from nawah_lib.corpus.columnar import parquet_texts

            return parquet_texts(source, options, slice(part.start, part.stop), part.footer)
        found = source_records(source, part, options, keys)
        if part.kind == "text" and options.text_unit == "line":  # A line needs no more checks.
            return (one if isinstance(one, Fault) else one[1].encode() for one in found)
        return (text_of(one, options) for one in found)

    for item in read_span(span, options, keys, read):
        if isinstance(item, Fault) or (item and item[0] not in _SPACE_STARTS):
            yield item
        else:
            yield item if item.decode().strip() else Fault("empty")


def source_records(
    source: Source, span: Span, options: ReadOptions, keys: Keys, columns: Sequence[str] = ()
) -> Iterator[Numbered | Fault]:
    """Yield the records of an open file: a map of fields, or a text where the format has none."""
    parts = text.chunks(source, options, span.start, span.stop)
    lines = text.lines(parts, options.max_document_bytes)
    if columns or span.kind in ("csv", "tsv"):
        lines = text.lines(parts, options.buffer_bytes)
        return tables.table_records(lines, source.name, options, keys, span.kind != "csv", columns)
    match span.kind:
        case "jsonl":
            return json_records.line_records(lines)
        case "json":
            return json_records.array_records(parts, options.buffer_bytes)
        case "parquet" | "arrow":
            from nawah_lib.corpus.columnar import row_records

            return row_records(source, span.kind)
        case "xlsx":
            return tables.sheet_records(source, options, keys)
        case "wet":
            return prose.wet_texts(source, options)
        case "wikiextractor":
            return prose.wiki_texts(lines, options)
    return prose.plain_texts(lines, options)
