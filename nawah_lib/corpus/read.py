"""Read corpora: find their files, check them before long work, and stream their documents."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from nawah_lib.corpus.options import Fault, ReadOptions
from nawah_lib.corpus.spans import file_records, span_texts, survey
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand, is_remote

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

CHECKED_FILES = 64  # Of each language, spread over its files
CHECKED_RECORDS = 1000  # A file whose first so many records all lack the text has a wrong key.
# What lies beside the data in a downloaded folder.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|(md5|sha\d*)sums(\.txt)?|.*\.(crc|md5|sha\d+)",
    re.IGNORECASE,
)


def corpus_files(patterns: Patterns) -> list[str]:
    """List the files of paths, folders, globs and addresses: in their order, and sorted in each.

    READMEs, licences and checksums count only when they are all that a pattern names.
    """
    files = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := expand(pattern)):
            cause = "the folder holds no file" if Path(pattern).is_dir() else "no such file"
            raise InputError(f"{os.fspath(pattern)}: {cause}. Check the corpus's path.")
        files += [file for file in found if not _NOT_DATA.fullmatch(Path(file).name)] or found
    return files


def no_documents(files: Sequence[str], drops: Mapping[str, int]) -> InputError:
    """Return the error for a corpus that gave nothing."""
    more = f" and {len(files) - 1:,} more" if len(files) > 1 else ""
    counts = ", ".join(f"{count:,} {reason}" for reason, count in drops.items())
    return InputError(
        f"{files[0]}{more}: the corpus is empty: it holds no document"
        f"{f' (left out: {counts})' if counts else ''}. Check the path, text_key and file_format."
    )


def _file_documents(location: str, options: ReadOptions, drops: Counter[str]) -> Iterator[bytes]:
    """Yield a file's documents. A wrong text key is an error even where faults are skipped."""
    keyless: list[Fault] | None = []  # None once the file has given a document
    for item in span_texts(survey(location, options), options):
        if isinstance(item, bytes):
            keyless = None
            yield item
            continue
        if keyless is not None and item.reason == "missing_text":
            keyless.append(item)
            if options.on_error == "fail" or len(keyless) == CHECKED_RECORDS:
                break
        if item.stops(options.on_error):
            raise item.refusal(location)
        drops[item.reason] += 1
    if keyless:
        raise InputError(keyless[0].describe(location))


def documents(
    patterns: Patterns, options: ReadOptions | None = None, drops: Counter[str] | None = None
) -> Iterator[str]:
    """Yield the documents of a corpus in order, counting in `drops` those left out, by reason.

    Raises InputError at a broken record unless `on_error` is skip, and if there is no document.
    """
    files, found = corpus_files(patterns), False
    drops = Counter() if drops is None else drops
    for location in files:
        for document in _file_documents(location, options or ReadOptions(), drops):
            found = True
            yield document.decode()
    if not found:
        raise no_documents(files, drops)


def first_documents(files: Sequence[str], options: ReadOptions, count: int = 1) -> list[bytes]:
    """Return the first `count` documents of files from all over a corpus, and so check them."""
    local = [file for file in files if not is_remote(file)]
    chosen = local[:: -(-len(local) // CHECKED_FILES) or 1]
    chosen += islice(filter(is_remote, files), 1)
    drops: Counter[str] = Counter()
    found = [
        text for file in chosen for text in islice(_file_documents(file, options, drops), count)
    ]
    return found or [next(documents(files, options)).encode()]


def check_corpora(corpora: Mapping[str, Patterns], options: ReadOptions) -> dict[str, list[str]]:
    """Return each language's files, having read the first document of a good many.

    A missing or empty corpus, a wrong text key and a wrong encoding raise InputError.
    """
    files = {language: corpus_files(patterns) for language, patterns in corpora.items()}
    for listed in files.values():
        first_documents(listed, options)
    return files


def records(
    path: str | os.PathLike[str], options: ReadOptions | None = None
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield (line, fields) for each record of a JSONL, JSON, Parquet, CSV or TSV file.

    A table's header is its first line that names `text_key`. Look fields up with
    `faults.find_key`, which forgives case. Any broken record raises InputError.
    """
    location, options = os.fspath(path), options or ReadOptions()
    for record in file_records(survey(location, options), options):
        if not isinstance(record, Fault) and not isinstance(record[1], dict):
            record = Fault("broken", record[0], "a record must be an object with named fields.")
        if isinstance(record, Fault):
            raise InputError(record.describe(location))
        yield record
