"""Documents from files that have no fields: plain text, WikiExtractor's output and WET."""

import re
from collections.abc import Iterator
from dataclasses import replace

from nawah_lib.corpus.options import Fault, ReadOptions, too_large
from nawah_lib.corpus.streams import CutFileError, Source
from nawah_lib.corpus.text import decode, lines
from nawah_lib.runs.errors import InputError

WIKI_OPENING = re.compile(r'<doc id="[^"]*"(?:.*? title="(.*)")?.*>')


def plain_texts(
    source: Source, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes | Fault]:
    """Yield each line, each run of lines between blank ones, or the whole file."""
    unit, limit = options.text_unit, options.max_document_bytes
    held, first, spoilt, faulty = bytearray(), 1, False, 0
    for line in lines(source, options, start, stop):
        if isinstance(line, Fault):
            if not spoilt or line.reason == "cut_file" or line.fatal:
                yield line
            held, spoilt, faulty = bytearray(), unit != "line", line.line
        elif unit == "line":
            if line[1] and not line[1].isspace():
                yield line[1].strip().encode()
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


def wiki_texts(source: Source, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield what lies between WikiExtractor's `<doc>` lines, which is not XML: `<` may be text."""
    held, first, title, spoilt = bytearray(), 0, "", False  # `first` is 0 between articles.
    for line in lines(source, options):
        if isinstance(line, Fault):
            if not spoilt or line.reason == "cut_file" or line.fatal:
                yield line
            spoilt = True
        elif opening := WIKI_OPENING.fullmatch(line[1].strip()):
            if first and not spoilt:
                yield Fault("broken", first, "the article has no </doc>. Mend or delete it.")
            held, first, title, spoilt = bytearray(), line[0], opening[1] or "", False
        elif first and line[1].strip() == "</doc>":
            if not spoilt:
                # The title is left out, as it is from the text of WikiExtractor's `--json`.
                top, _, rest = (text := held.decode().strip()).partition("\n")
                yield (rest.strip() if top.rstrip() == title else text).encode()
            first, spoilt = 0, False
        elif first and not spoilt:
            held += line[1].encode() + b"\n"
            if spoilt := len(held) > options.max_document_bytes:
                yield too_large(first, options.max_document_bytes)
        elif line[1].strip() and not spoilt:
            spoilt = True
            yield Fault("broken", line[0], "text outside <doc> and </doc>. Mend or delete it.")
    if first and not spoilt:
        yield Fault("cut_file", first, "the article is cut short. Copy or extract it again.")


def wet_texts(source: Source, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield the text of each page in one of Common Crawl's WET files."""
    try:
        from warcio.archiveiterator import WARCIterator
        from warcio.exceptions import ArchiveLoadFailed
    except ImportError:
        raise InputError(f"{source.name}: WET needs warcio. Run `pip install warcio`.") from None
    number, limit = 1, options.max_document_bytes
    damaged = "the WET file is cut short or damaged. Copy or download it again."
    try:
        for record in (archive := WARCIterator(source.stream(), no_record_parse=True)):
            data = record.raw_stream.read(min(record.length or 0, limit))
            archive.read_to_end()
            # A header that was cut has no length, or 0 for one that is no number.
            whole = record.rec_headers.get_header("Content-Length", "").isdecimal()
            if not whole or record.raw_stream.tell() != record.length or archive.err_count:
                raise CutFileError(damaged)
            if record.rec_type not in ("conversion", "warcinfo"):
                raise InputError(
                    f"{source.name}, record {number}: it is a {record.rec_type!r}, not a page's "
                    "text. Name the crawl's WET files, not its WARC or WAT files."
                )
            if record.rec_type == "conversion":
                text = (
                    too_large(number, limit)
                    if record.length > limit
                    else decode(data, number, options.encoding)
                )
                yield (
                    text.strip().encode() if isinstance(text, str) else replace(text, unit="record")
                )
            number += 1
    except CutFileError as error:
        yield Fault("cut_file", number, str(error), "record")
    except ArchiveLoadFailed:
        yield Fault("cut_file", number, damaged, "record")
