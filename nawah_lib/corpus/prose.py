"""Documents from files that have no fields: plain text, WikiExtractor's output and WET."""

import re
from collections.abc import Iterator

from nawah_lib.corpus.options import Fault, ReadOptions, Verbatim, too_large, truncated
from nawah_lib.corpus.streams import Source
from nawah_lib.corpus.text import Line, decode_record
from nawah_lib.runs.errors import InputError

WIKI_OPENING = re.compile(r'<doc id="[^"]*"(?:.*? title="(.*)")?.*>')


def plain_texts(lines: Iterator[Line | Fault], options: ReadOptions) -> Iterator[Line | Fault]:
    """Yield each line, each run of lines between blank ones, or the whole file."""
    if options.text_unit != "line":
        return _runs(lines, "" if options.text_unit == "block" else None, options)
    if isinstance(options, Verbatim):
        return lines
    stripped = (line if isinstance(line, Fault) else (line[0], line[1].strip()) for line in lines)
    return (line for line in stripped if isinstance(line, Fault) or line[1])


def _runs(
    lines: Iterator[Line | Fault], end: str | None, options: ReadOptions
) -> Iterator[Line | Fault]:
    """Yield runs of lines, each up to one that reads `end`. A fault stands for its whole run."""
    held: list[str] = []
    first, size, failed, limit = 1, 0, 0, options.max_document_bytes
    for line in lines:
        if isinstance(line, tuple) and not failed and (held or line[1].strip()):
            first, size = first if held else line[0], size + len(line[1]) + 1
            held.append(line[1])
        if not failed and (isinstance(line, Fault) or size > limit + 2):
            yield (fault := line if isinstance(line, Fault) else too_large(first, limit))
            held, failed = [], fault.line
        # An overlong line comes again as a blank one, which ends nothing.
        if isinstance(line, tuple) and line[0] != failed and line[1].strip() == end:
            if held:
                yield first, "\n".join(held).strip()
            held, size, failed = [], 0, 0
    if held:
        yield first, "\n".join(held).strip()


def wiki_texts(lines: Iterator[Line | Fault], options: ReadOptions) -> Iterator[Line | Fault]:
    """Yield what lies between WikiExtractor's `<doc>` lines, which is not XML: `<` may be text."""
    for article in _runs(lines, "</doc>", options):
        if isinstance(article, Fault):
            yield article
            continue
        line, text = article
        if not text.endswith("</doc>"):
            raise truncated("article", line)
        opening, _, text = text.removesuffix("</doc>").partition("\n")
        if not (match := WIKI_OPENING.fullmatch(opening.strip())) or "\n<doc id=" in text:
            yield Fault("broken", line, "a <doc> or </doc> line is missing. Add it.")
            continue
        # The title is left out, as it is from the text of WikiExtractor's `--json`.
        title, _, rest = text.strip().partition("\n")
        yield line, (rest if title.rstrip() == match[1] else text).strip()


def wet_texts(source: Source, options: ReadOptions) -> Iterator[Line | Fault]:
    """Yield the text of each page in one of Common Crawl's WET files."""
    try:
        from warcio.archiveiterator import WARCIterator
        from warcio.exceptions import ArchiveLoadFailed
    except ImportError:
        raise InputError(f"{source.name}: WET needs warcio. Run `pip install warcio`.") from None
    number, limit = 0, options.max_document_bytes
    archive = WARCIterator(source.stream(), no_record_parse=True)
    try:
        for number, record in enumerate(archive, 1):
            data = record.raw_stream.read(min(record.length or 0, limit))
            archive.read_to_end()
            # A header that was truncated has no length, or 0 for one that is no number.
            whole = record.rec_headers.get_header("Content-Length", "").isdecimal()
            if not whole or record.raw_stream.tell() != record.length or archive.err_count:
                raise truncated("WET file", number)
            if record.rec_type == "conversion" and record.length > limit:
                yield too_large(number, limit)
            elif record.rec_type == "conversion":
                yield number, decode_record(data, number, options).strip()
            elif record.rec_type != "warcinfo":
                raise InputError(
                    f"{source.name}, record {number}: it is a {record.rec_type!r}, not a page's "
                    "text. Name the crawl's WET files, not its WARC or WAT files."
                )
    except ArchiveLoadFailed:
        raise truncated("WET file", number + 1) from None
