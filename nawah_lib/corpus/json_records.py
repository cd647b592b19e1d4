"""Records from JSON Lines and JSON arrays."""

import json
import re
from collections.abc import Iterator

from nawah_lib.corpus.fields import Numbered, text_of
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.text import Line, block_lines, blocks, decode

_WORTH_ARROW = 1 << 14  # Bytes in a block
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
        if isinstance(block, tuple) and len(block[2]) >= _WORTH_ARROW:
            from nawah_lib.corpus.columnar import json_texts

            if len(texts := json_texts(block[2], options)) == block[1]:
                yield from texts
                continue
        yield from (text_of(one, options) for one in line_records(block_lines(block)))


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
            raise UnreadableError(too_large(line, limit))
    if text or in_array:
        raise truncated("JSON", line)
