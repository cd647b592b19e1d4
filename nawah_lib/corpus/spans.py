"""Tell what kind of file a corpus's file is, divide it, and read the texts of any part of it."""

import codecs
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

from nawah_lib.corpus import formats, prose, text
from nawah_lib.corpus.options import EMPTY, Fault, Keys, ReadOptions
from nawah_lib.corpus.streams import CutFileError, Source, open_source
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote
from nawah_lib.runs.remote import pinned

MAX_NESTING = 3  # Of archives in archives
_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".tar", ".tgz", ".tbz2", ".txz", ".tzst"], "tar"),
    ".zip": "zip",
    ".json": "json",
    ".csv": "csv",
    ".xlsx": "xlsx",
}
_ARCHIVES = ("zip", "tar")
_COLUMNAR = ("parquet", "arrow")
_PACKED = r"\.(gz|gzip|zst|zstd|bz2|xz)$"
_NOT_TEXT = {
    rb"PK\x03\x04": "an Office file or a zip archive. Save it as CSV or text, or name it .zip",
    rb"(?s).{257}ustar *\0": "a tar archive. Name it .tar, or .tar.gz if it is compressed",
    rb"ARROW1\0|\xff{4}..\0\0": "an Arrow file. Name it .arrow",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    rb"\x80[\x02-\x05]|SQLite format 3\0": "a pickle or a database. Save its text as JSON Lines",
}
_SPACE_STARTS = frozenset(b" \t\n\r\v\f\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3")

Item = TypeVar("Item")


@dataclass(frozen=True)
class Span:
    """A file, or a part of one that can be read without the rest."""

    location: str
    kind: str  # A value of `file_format`, or zip or tar
    size: int  # Bytes as stored; 0 where a server does not say
    divisible: bool
    start: int = 0  # A byte, or a Parquet row group
    stop: int | None = None
    footer: Any = field(default=None, compare=False, repr=False)  # Parquet's, fetched once

    @property
    def text_size(self) -> int:
        """A guess at the bytes of its text."""
        return self.size * _expansion(self.location)

    def placed(self, fault: Fault) -> Fault:
        """Count a fault's line from the file's start. This reads all before the span."""
        if not self.start or fault.unit != "line":
            return fault
        return replace(fault, line=fault.line + text.lines_before(self.location, self.start))


def _expansion(location: str) -> int:
    if re.search(rf"{_PACKED}|\.(zip|tgz|tbz2|txz|tzst)$", location.lower()):
        return 3
    return 2 if _SUFFIXES.get(_suffix(location)) == "parquet" else 1


def estimate_text_size(files: Sequence[str]) -> int:
    """Guess the bytes of text in some files. One remote file stands for all the remote ones."""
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


def survey(location: str, options: ReadOptions) -> Span:
    """Look at a file's first bytes, and return the span of all of it.

    A file that holds no text, or whose encoding needs naming, raises InputError.
    """
    location = pinned(location)  # The span carries it to other machines.
    with open_source(location, read_ahead=False) as source:
        kind = _kind(source, options)
        by_line = kind == "jsonl" or (kind == "text" and options.text_unit == "line")
        by_line = by_line and not text.wide_encoding(source.head, options.encoding)
        divisible = source.random_access and (by_line or kind == "parquet")
        return Span(location, kind, _size(source), divisible)


def _suffix(location: str) -> str:
    name = (location.split("?")[0] if is_remote(location) else location).lower()
    return PurePosixPath(re.sub(_PACKED, "", name)).suffix


def _kind(source: Source, options: ReadOptions) -> str:
    named = _SUFFIXES.get(_suffix(source.member or source.location))
    kind = named if options.file_format == "auto" or named in _ARCHIVES else options.file_format
    if source.head.startswith(b"version https://git-lfs"):
        raise InputError(
            f"{source.name}: it is a Git LFS pointer, not its data. Run `git lfs pull`."
        )
    if source.head.startswith(b"PAR1\x15"):
        return "parquet"
    if kind in (*_ARCHIVES, *_COLUMNAR, "xlsx"):
        return kind if source.head else "text"  # An empty file is empty, whatever it is called.
    head = _text_head(source, options, named).removeprefix(codecs.BOM_UTF8).lstrip()
    if kind in (None, "text") and options.file_format == "auto":
        if re.match(rb"WARC/\d\.\d+ *[\r\n]", head):
            return "wet"
        if re.match(prose.WIKI_OPENING.pattern.encode(), head):
            return "wikiextractor"
    if kind is None:
        kind = "json" if re.match(rb'(\[\s*)?\{\s*"', head) else "text"
    if kind not in ("json", "jsonl"):
        return kind
    # People give either name to either form.
    if re.match(rb'\[\s*[{"\]]|\{[ \t]*[\r\n]+\s*"', head):
        return "json"
    one_per_line = re.match(rb"[^\r\n]*\}[ \t]*[\r\n]", head) or not re.search(rb"[\r\n]", head)
    return "jsonl" if kind == "jsonl" or (one_per_line and not head.startswith(b"[")) else "json"


def _text_head(source: Source, options: ReadOptions, named: str | None) -> bytes:
    """Return a file's first bytes, not as UTF-16 or UTF-32. Refuse what is not to be read."""
    head, binary = source.head, False
    what = next((what for magic, what in _NOT_TEXT.items() if re.match(magic, head)), None)
    if wide := text.wide_encoding(head, options.encoding):
        binary = wide.endswith("e") and text.is_wide_binary(head, wide)  # With no byte-order mark
        head = head.decode(wide, "ignore").encode()
    if named in (None, "text"):  # The other formats have parsers to judge them.
        binary |= text.is_binary(head.rstrip(b"\0") or head, 0.25 if named else 0.02)
    if what or binary:
        what = what or "binary data, not text. Name only the files that hold the text"
        raise InputError(f"{source.name}: it is {what}.")
    for line in text.decode_block(1, b"".join(text.unix_lines([head])), options.encoding):
        if isinstance(line, Fault) and line.fatal:
            raise line.refusal(source.name, options)
    return head


def divide(whole: Span, options: ReadOptions, size: int) -> list[Span]:
    """Cut a file into spans of about `size` bytes, if its kind allows."""
    if not whole.divisible or whole.size <= size:
        return [whole]
    if whole.kind != "parquet":
        count = -(-whole.size // size)
        cuts = [whole.size * part // count for part in range(count + 1)]
        return [replace(whole, size=b - a, start=a, stop=b) for a, b in pairwise(cuts)]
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


def read_span(
    span: Span, options: ReadOptions, read: Callable[[Source, Span], Iterator[Item | Fault]]
) -> Iterator[Item | Fault]:
    """Yield what `read` finds in a span or, if it is an archive, in each of its members."""
    in_order = span.kind != "parquet" and span.stop is None
    with open_source(span.location, read_ahead=in_order) as source:
        for item in _read_source(source, span, options, read, 0):
            if isinstance(item, Fault) and item.fatal:
                raise span.placed(item).refusal(span.location, options)
            yield item


def _read_source(
    source: Source,
    span: Span,
    options: ReadOptions,
    read: Callable[[Source, Span], Iterator[Item | Fault]],
    depth: int,
) -> Iterator[Item | Fault]:
    if span.kind not in _ARCHIVES:
        return read(source, span)
    if depth == MAX_NESTING:
        raise InputError(f"{source.name}: archives may lie {MAX_NESTING} deep at most. Unpack it.")

    def members() -> Iterator[Item | Fault]:
        item: Item | Fault | None = None
        try:
            for member in source.members(span.kind):
                whole = Span(member.name, _kind(member, options), 0, False)
                for item in _read_source(member, whole, options, read, depth + 1):
                    if isinstance(item, Fault) and not item.member:
                        item = replace(item, member=member.member)
                    yield item
        except CutFileError as error:
            if not (isinstance(item, Fault) and item.reason == "cut_file"):  # Said already
                yield Fault("cut_file", 0, str(error), member=source.member)

    return members()


def span_texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield a span's documents as valid UTF-8, and a fault for each record that gives none."""
    return read_span(span, options, lambda source, part: source_texts(source, part, options))


def source_texts(source: Source, span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Do as `span_texts` for an open file that is no archive."""
    for item in _texts(source, span, options):
        if isinstance(item, Fault) or (item and item[0] not in _SPACE_STARTS):
            yield item
        else:
            yield item if item.decode().strip() else EMPTY


def _texts(source: Source, span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    if span.kind == "jsonl":
        return formats.line_texts(source, options, span.start, span.stop)
    if span.kind == "text":
        return prose.plain_texts(source, options, span.start, span.stop)
    if span.kind == "wikiextractor":
        return prose.wiki_texts(source, options)
    if span.kind == "wet":
        return prose.wet_texts(source, options)
    if span.kind in _COLUMNAR:
        from nawah_lib.corpus import columnar

        if span.kind == "arrow":
            return columnar.arrow_texts(source, options)
        return columnar.parquet_texts(source, options, span.start, span.stop, span.footer)
    return (
        record if isinstance(record, Fault) else formats.text_of(record, options.text_key)
        for record in source_records(source, span, options, {"text": [options.text_key]})
    )


def source_records(
    source: Source, span: Span, options: ReadOptions, keys: Keys
) -> Iterator[formats.Numbered | Fault]:
    """Yield the records of an open file with all their fields, each with its line or row."""
    if span.kind == "jsonl":
        return formats.line_records(source, options)
    if span.kind == "json":
        return formats.array_records(source, options)
    if span.kind == "xlsx":
        return formats.sheet_records(source, options, keys)
    if span.kind in _COLUMNAR:
        from nawah_lib.corpus import columnar

        return columnar.row_records(source, span.kind)
    return formats.table_records(source, options, keys, tabs=span.kind != "csv")
