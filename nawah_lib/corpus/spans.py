"""Tell what kind of file a corpus's file is, divide it, and read the texts of any part of it."""

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path, PurePosixPath

from nawah_lib.corpus import formats, text
from nawah_lib.corpus.options import EMPTY, Fault, Keys, ReadOptions, too_large
from nawah_lib.corpus.text import CutFileError, content, decompressor, open_stored
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import is_remote

_SUFFIXES = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    ".json": "json",
    ".csv": "csv",
}
_PACKED = r"\.(gz|gzip|zst|zstd|bz2|xz)$"
_NOT_TEXT = {
    rb"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV or text",
    rb"(?s).{257}ustar *\0": "a tar archive. Unpack it, and name its folder",
    rb"%PDF-": "a PDF. Extract its text first",
    rb"\xd0\xcf\x11\xe0": "an Office file. Save it as CSV or text",
    rb"version https://git-lfs": "a Git LFS pointer, and not its data. Run `git lfs pull`",
}
_SPACE_STARTS = frozenset(b" \t\n\r\v\f\x1c\x1d\x1e\x1f\xc2\xe1\xe2\xe3")


@dataclass(frozen=True)
class Span:
    """A file, or a part of one that can be read without the rest."""

    location: str
    kind: str  # A value of `file_format`
    size: int  # Bytes as stored; 0 where a server does not say
    divisible: bool
    start: int = 0  # A byte, or a Parquet row group
    stop: int | None = None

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
    if re.search(_PACKED, location.lower()):
        return 3
    return 2 if _SUFFIXES.get(_suffix(location)) == "parquet" else 1


def estimate_text_size(files: Sequence[str]) -> int:
    """Guess the bytes of text in some files. One remote file stands for all the remote ones."""
    remote = [file for file in files if is_remote(file)]
    total = sum(
        Path(file).stat().st_size * _expansion(file) for file in files if not is_remote(file)
    )
    if remote:
        with open_stored(remote[0]) as file:
            size = file.seek(0, io.SEEK_END) if file.seekable() else 0
        total += size * _expansion(remote[0]) * len(remote)
    return total


def survey(location: str, options: ReadOptions) -> Span:
    """Look at a file's first bytes, and return the span of all of it.

    A file that holds no text, or whose encoding needs naming, raises InputError.
    """
    with open_stored(location) as file:
        packed = decompressor(file.peek(16)) is not None
        try:
            head = next(content(file, text.HEAD), b"")
        except CutFileError:  # Reading it will say so.
            head = b""
        seekable = file.seekable()
        size = file.seek(0, io.SEEK_END) if seekable else 0
    if head.startswith(b"PAR1\x15"):
        return Span(location, "parquet", size, seekable and not packed)
    if wide := text.wide_encoding(head, options.encoding):
        head = head.decode(wide, "ignore").encode()
    _refuse_unreadable(location, head, options)
    kind = _kind(location, head.removeprefix(b"\xef\xbb\xbf").lstrip(), options.file_format)
    if kind == "parquet" and not size and seekable:
        kind = "text"  # An empty file holds no document, whatever it is called.
    by_line = kind == "jsonl" or (kind == "text" and options.text_unit == "line")
    return Span(location, kind, size, by_line and seekable and not packed and not wide)


def _refuse_unreadable(location: str, head: bytes, options: ReadOptions) -> None:
    what = next((what for magic, what in _NOT_TEXT.items() if re.match(magic, head)), None)
    controls = len(head) - len(head.translate(None, bytes(range(9))))
    if not what and controls > 8 + len(head) // 50 and _suffix(location) not in _SUFFIXES:
        what = "not text. Name only JSONL, JSON, Parquet, CSV, TSV or text files"
    if what:
        raise InputError(f"{location}: it is {what}.")
    # Skipping would drop all of such a file's Arabic, so it is refused whatever `on_error` is.
    if not head.isascii() and text.looks_like_windows_1256(head):
        for number, line in enumerate(head.split(b"\n"), 1):
            if isinstance(text.decode(line, number, options.encoding), Fault):
                raise InputError(text.windows_1256(number).describe(location, options))


def _suffix(location: str) -> str:
    name = (location.split("?")[0] if is_remote(location) else location).lower()
    return PurePosixPath(re.sub(_PACKED, "", name)).suffix


def _kind(location: str, head: bytes, asked: str) -> str:
    kind = _SUFFIXES.get(_suffix(location)) if asked == "auto" else asked
    if kind is None:
        kind = "json" if re.match(rb'(\[\s*)?\{\s*"', head) else "text"
    if kind not in ("json", "jsonl"):
        return kind
    # People give either name to either form.
    if re.match(rb'\[\s*[{"\]]|\{[ \t]*[\r\n]+\s*"', head):
        return "json"
    one_per_line = re.match(rb"[^\r\n]*\}[ \t]*[\r\n]", head) or not re.search(rb"[\r\n]", head)
    return "jsonl" if kind == "jsonl" or (one_per_line and not head.startswith(b"[")) else "json"


def divide(whole: Span, options: ReadOptions, size: int) -> list[Span]:
    """Cut a file into spans of about `size` bytes, if its kind allows."""
    if not whole.divisible or whole.size <= size:
        return [whole]
    if whole.kind != "parquet":
        count = -(-whole.size // size)
        cuts = [whole.size * part // count for part in range(count + 1)]
        return [replace(whole, size=b - a, start=a, stop=b) for a, b in pairwise(cuts)]
    from nawah_lib.corpus.parquet_files import group_sizes

    sizes = group_sizes(whole.location, options)
    spans, start, held, total = [], 0, 0, max(sum(sizes), 1)
    for stop, group in enumerate(sizes, 1):
        held += group
        if held >= size or stop == len(sizes):
            spans.append(replace(whole, size=whole.size * held // total, start=start, stop=stop))
            start, held = stop, 0
    return spans or [whole]


def span_texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield a span's documents as valid UTF-8, and a fault for each record that gives none."""
    for item in _texts(span, options):
        if isinstance(item, Fault) or (item and item[0] not in _SPACE_STARTS):
            yield item
        else:
            yield item if item.decode().strip() else EMPTY


def _texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    if span.kind == "jsonl":
        return formats.line_texts(span.location, options, span.start, span.stop)
    if span.kind == "parquet":
        from nawah_lib.corpus import parquet_files

        return parquet_files.texts(span.location, options, span.start, span.stop)
    if span.kind == "text":
        return _plain_texts(span, options)
    return (
        record if isinstance(record, Fault) else formats.text_of(record, options.text_key)
        for record in file_records(span, options)
    )


def file_records(
    whole: Span, options: ReadOptions, keys: Keys | None = None
) -> Iterator[formats.Numbered | Fault]:
    """Yield the records of a file with all their fields, each with its line."""
    if whole.kind == "jsonl":
        return formats.line_records(whole.location, options)
    if whole.kind == "json":
        return formats.array_records(whole.location, options)
    if whole.kind == "parquet":
        from nawah_lib.corpus.parquet_files import row_records

        return row_records(whole.location)
    keys = keys or {"text": [options.text_key]}
    return formats.table_records(whole.location, options, keys, tabs=whole.kind != "csv")


def _plain_texts(span: Span, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield each line, each run of lines between blank ones, or the whole file."""
    unit, limit = options.text_unit, options.max_document_bytes
    held, first, spoilt, faulty = bytearray(), 1, False, 0
    for line in text.lines(span.location, options, span.start, span.stop):
        if isinstance(line, Fault):
            if not spoilt or line.reason == "cut_file":
                yield line
            held, spoilt, faulty = bytearray(), unit != "line", line.line
        elif unit == "line":
            if stripped := line[1].strip():
                yield stripped.encode()
        elif unit == "block" and not line[1].strip() and line[0] != faulty:
            if held:
                yield held.decode().strip().encode()
            held, first, spoilt = bytearray(), line[0] + 1, False
        elif not spoilt:
            held += line[1].encode() + b"\n"
            if len(held) > limit + 1:
                held, spoilt = bytearray(), True
                yield too_large(first, limit)
        if spoilt and unit == "file":
            return
    if held or unit == "file":
        yield held.decode().strip().encode()
