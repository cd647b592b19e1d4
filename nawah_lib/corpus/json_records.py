"""Records from JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

from nawah_lib.corpus.fields import SPLIT_KEYS, Numbered, in_splits, text_of
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.text import Line, block_lines, blocks, decode

_BLANK = re.compile(r"[\s\ufeff\u200b-\u200f]*")  # What an editor shows as a blank line
_VALUE_START = re.compile(r"[^\s\ufeff\0\x1a,]")
_DECODER = json.JSONDecoder(strict=False)  # A raw tab in a string has one meaning.


def line_records(lines: Iterator[Line | Fault]) -> Iterator[Numbered | Fault]:
    """Yield the records of JSON Lines."""
    for line in lines:
        if isinstance(line, Fault):
            yield line
        elif not _BLANK.fullmatch(line[1]):
            try:
                yield line[0], _DECODER.decode(line[1])
            except (RecursionError, ValueError) as error:
                cause = getattr(error, "msg", "nested too deeply, or a number too long")
                yield Fault("broken", line[0], f"not valid JSON ({cause}). Fix or delete it.")


def line_texts(parts: Iterator[bytes], options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield the texts of JSON Lines, faster than `line_records` would."""
    for block in blocks(parts, options.max_document_bytes):
        if isinstance(block, tuple) and (texts := _clean_texts(*block, options)):
            yield from texts
        else:
            yield from (text_of(one, options) for one in line_records(block_lines(block)))


def _clean_texts(
    first: int, lines: int, block: bytes, options: ReadOptions
) -> Iterable[bytes | Fault]:
    """Return the texts if each line plainly holds one, and none if any needs a closer look.

    Arrow's parser lets other threads run, and goes from UTF-8 to UTF-8 with no `str` between.
    """
    if len(block) < 1 << 14 or not block.startswith(b"{"):
        return []
    import pyarrow as pa
    from pyarrow import json as arrow_json

    schema = pa.schema(dict.fromkeys([options.text_key, *SPLIT_KEYS], pa.string()))
    reading = arrow_json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    parsing = arrow_json.ParseOptions(schema, unexpected_field_behavior="ignore")
    with suppress(pa.ArrowInvalid):
        table = arrow_json.read_json(pa.BufferReader(block), reading, parsing)
        table.validate(full=True)
        if len(table) == lines and not table[0].null_count:
            texts = table[0].cast(pa.binary()).to_pylist()
            return in_splits(texts, table, first, options.wanted_splits)
    return []


def array_records(parts: Iterator[bytes], limit: int) -> Iterator[Numbered]:
    """Yield the values of a JSON array, or values that follow one another, without loading all.

    ijson would refuse NaN, and turn half of a surrogate pair into a question mark with no error.
    """
    text, line, in_array = "", 1, False
    for part in decode(parts):
        text, at, counted = text + part, 0, 0
        while start := _VALUE_START.search(text, at):
            line, counted = line + text.count("\n", counted, start.start()), start.start()
            if start[0] == "[]"[in_array]:
                in_array, at = not in_array, start.end()
                continue
            try:
                value, at = _DECODER.raw_decode(text, start.start())
            except (RecursionError, ValueError) as error:
                if getattr(error, "pos", 0) > len(text) - 12 or "Unterminated" in str(error):
                    break  # The next part may complete it.
                raise truncated("JSON", line) from None
            yield line, value
        line, text = (line, text[counted:]) if start else (line + text.count("\n", counted), "")
        if len(text) > limit:
            raise UnreadableError(replace(too_large(line, limit), fatal=True))
    if text or in_array:
        raise truncated("JSON", line)
