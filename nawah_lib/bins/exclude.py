"""The texts that must not reach the bins: every text in some files, as an index of overlap."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.conll import CONLL, read_conll, starts_as_conll
from nawah_lib.corpus.formats import FORMATS, extension
from nawah_lib.corpus.options import EveryText
from nawah_lib.corpus.read import records
from nawah_lib.corpus.text import text_lines
from nawah_lib.runs.errors import InputError

# A shorter text, such as a label or "Thank you", occurs all over a corpus by chance. So it rules
# out only the documents that are its copies.
MIN_WORDS_INSIDE = 4
MAX_CHARACTERS = 100_000_000  # The index takes about 20 bytes for each.


def index_excluded(
    files: Sequence[str], encoding: str = "auto", more: Iterable[str] = ()
) -> Overlap:
    """Index every text in `files`, whichever field or column holds it, and some `more` texts."""
    texts = dict.fromkeys(more)
    size = 0
    for file in files:
        text = ""
        for text in filter(str.strip, _file_texts(file, encoding)):
            texts[text] = None
            if (size := size + len(text)) > MAX_CHARACTERS:
                raise InputError(
                    f"{file}: with this file, exclude has more than the limit of "
                    f"{MAX_CHARACTERS:,} characters. Name only the text that is held out."
                )
        if not text:
            raise InputError(f"{file}: it holds no text to exclude. Check the file.")
    return Overlap(texts, inside=MIN_WORDS_INSIDE)


def _file_texts(file: str, encoding: str) -> Iterator[str]:
    # Naming a column by its number makes a table's first row data: it may have no header.
    options, keys, suffix = EveryText.of(encoding=encoding), {"text": ["1"]}, extension(file)
    try:
        is_text = FORMATS.get(suffix, "text") == "text"
        if suffix in CONLL or (is_text and starts_as_conll(file, options, {})):
            # A .txt may only look like CoNLL. Its lines are read all the same.
            with suppress(InputError) if suffix not in CONLL else nullcontext():
                yield from (" ".join(x.words) for x in read_conll(file, text_lines(file, encoding)))
        for record in records(file, options, keys=keys, plain=True):
            yield from _strings(record.fields)
    except InputError as error:
        raise InputError(f"{error} (For exclude, the encoding is exclude_encoding.)") from None


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings in a record, however deeply they lie."""
    if isinstance(value, str):
        yield from dict.fromkeys([value, *value.split("\t")])  # A line may have a label.
    elif isinstance(value, dict):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
        if len(value) > 1 and all(isinstance(item, str) and " " not in item for item in value):
            yield " ".join(value)  # A sentence as a list of words, as tagging tasks have it
