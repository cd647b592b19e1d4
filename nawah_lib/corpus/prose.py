"""Documents from files that have no fields: plain text, WikiExtractor's output and WET."""

import re
from collections.abc import Iterator
from dataclasses import replace

from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.streams import Source
from nawah_lib.corpus.text import decode, encoding_of, lines
from nawah_lib.runs.errors import InputError

WIKI_OPENING = re.compile(r'<doc id="[^"]*"(?:.*? title="(.*)")?.*>')


class _Document:
    """The lines of a document so far. Its first fault stands for all of it."""

    def __init__(self, first: int, limit: int) -> None:
        self.first, self.limit, self.held, self.failed = first, limit, bytearray(), False

    def add(self, line: str | Fault) -> Iterator[Fault]:
        if isinstance(line, str) and not self.failed:
            self.held += line.encode() + b"\n"
            line = too_large(self.first, self.limit) if len(self.held) > self.limit + 1 else line
        if isinstance(line, Fault) and not self.failed:
            self.held, self.failed = bytearray(), True
            yield line

    @property
    def text(self) -> str:
        return self.held.decode().strip()


def plain_texts(parts: Iterator[bytes], options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield each line, each run of lines between blank ones, or the whole file."""
    unit, limit = options.text_unit, options.max_document_bytes
    document, overlong = _Document(1, limit), 0
    for line in lines(parts, limit):
        if isinstance(line, Fault):
            overlong = line.line  # It comes again as a blank line, which ends no block.
            yield from [line] if unit == "line" else document.add(line)
        elif unit == "line":
            if line[1] and not line[1].isspace():
                yield line[1].strip().encode()
        elif unit == "block" and not line[1].strip() and line[0] != overlong:
            if document.held:
                yield document.text.encode()
            document = _Document(line[0] + 1, limit)
        else:
            yield from document.add(line[1])
    if document.held or (unit == "file" and not document.failed):
        yield document.text.encode()


def wiki_texts(parts: Iterator[bytes], options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield what lies between WikiExtractor's `<doc>` lines, which is not XML: `<` may be text."""
    limit = options.max_document_bytes
    article, title = _Document(0, limit), ""  # Between articles, its first line is 0.
    for line in lines(parts, limit):
        if isinstance(line, Fault):
            yield from article.add(line)
        elif opening := WIKI_OPENING.fullmatch(line[1].strip()):
            if article.first:
                cause = "the article has no </doc>. Fix or delete it."
                yield from article.add(Fault("broken", article.first, cause))
            article, title = _Document(line[0], limit), opening[1] or ""
        elif article.first and line[1].strip() == "</doc>":
            if not article.failed:
                # The title is left out, as it is from the text of WikiExtractor's `--json`.
                top, _, rest = (text := article.text).partition("\n")
                yield (rest.strip() if top.rstrip() == title else text).encode()
            article = _Document(0, limit)
        elif article.first:
            yield from article.add(line[1])
        elif line[1].strip():
            cause = "text outside <doc> and </doc>. Fix or delete it."
            yield from article.add(Fault("broken", line[0], cause))
    if article.first and not article.failed:
        raise truncated("the article is truncated. Copy or extract it again.", article.first)


def wet_texts(source: Source, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield the text of each page in one of Common Crawl's WET files."""
    try:
        from warcio.archiveiterator import WARCIterator
        from warcio.exceptions import ArchiveLoadFailed
    except ImportError:
        raise InputError(f"{source.name}: WET needs warcio. Run `pip install warcio`.") from None
    number, limit = 1, options.max_document_bytes
    damaged = "the WET file is truncated or damaged. Copy or download it again."
    try:
        for record in (archive := WARCIterator(source.stream(), no_record_parse=True)):
            data = record.raw_stream.read(min(record.length or 0, limit))
            archive.read_to_end()
            # A header that was truncated has no length, or 0 for one that is no number.
            whole = record.rec_headers.get_header("Content-Length", "").isdecimal()
            if not whole or record.raw_stream.tell() != record.length or archive.err_count:
                raise truncated(damaged)
            if record.rec_type not in ("conversion", "warcinfo"):
                raise InputError(
                    f"{source.name}, record {number}: it is a {record.rec_type!r}, not a page's "
                    "text. Name the crawl's WET files, not its WARC or WAT files."
                )
            if record.rec_type == "conversion" and record.length > limit:
                yield too_large(number, limit, "record")
            elif record.rec_type == "conversion":
                yield decode(data, number, encoding_of(b"", options)).strip().encode()
            number += 1
    except UnreadableError as error:
        raise UnreadableError(replace(error.fault, line=number, unit="record")) from None
    except ArchiveLoadFailed:
        raise truncated(damaged, number, "record") from None
