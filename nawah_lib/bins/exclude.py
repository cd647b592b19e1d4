"""The texts that must not reach the bins: every text in some files, as an index of overlap."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nawah_lib.bins.overlap import Overlap
from nawah_lib.corpus.formats import FORMATS, extension, is_read
from nawah_lib.corpus.options import GivenOptions
from nawah_lib.corpus.read import records
from nawah_lib.corpus.streams import open_source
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
    options = GivenOptions.of(encoding=encoding)
    try:
        if extension(file) not in FORMATS and not is_read(file, options):  # Such as flores.devtest
            with open_source(file) as source:  # As text, a record's fields would run together.
                line = source.head.partition(b"\n")[0]
            kind = "jsonl" if line.startswith(b"{") else "tsv" if b"\t" in line else "text"
            options = options.model_copy(update={"file_format": kind})
        # Naming a column by its number makes a table's first row data: it may have no header.
        for record in records(file, options, keys={"text": ["1"]}, plain=True):
            yield from _strings(record.fields)
    except InputError as error:
        raise InputError(f"{error} (For exclude, the encoding is exclude_encoding.)") from None


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings in a record, however deeply they lie."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for item in value.values():
            yield from _strings(item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _strings(item)
        if len(value) > 1 and all(isinstance(item, str) and " " not in item for item in value):
            yield " ".join(value)  # A sentence as a list of words, as tagging tasks have it
