"""Which files of a folder are read, and the format that each is declared to have."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path, PurePosixPath

from nawah_lib.corpus.fields import Keys, is_in, split_of
from nawah_lib.corpus.options import EveryText, GivenOptions, ReadOptions, Splits
from nawah_lib.corpus.prose import WIKI_OPENING
from nawah_lib.corpus.streams import Source, open_source
from nawah_lib.corpus.tables import table_format
from nawah_lib.corpus.text import first_lines, preview
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import expand, is_remote

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

ARCHIVES = ("zip", "tar")
COMPRESSED = r"\.(gz|gzip|zst|zstd|bz2|xz)$"
FORMATS = {
    **dict.fromkeys([".jsonl", ".ndjson", ".jl"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], "arrow"),
    **dict.fromkeys([".tsv", ".tab"], "tsv"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
    **dict.fromkeys([".tar", ".tgz", ".tbz2", ".txz", ".tzst"], "tar"),
    **{f".{name}": name for name in ("zip", "json", "csv", "xlsx", "wet")},
}
_FIRST_LINES = {
    r"WARC/\d\.\d+ *[\r\n]": "wet",
    WIKI_OPENING.pattern: "wikiextractor",
    r'\{"id": ?"\d+", ?"(revid|url|title)"': "jsonl",  # WikiExtractor's --json
}
# What comes with downloaded or saved data. `Dataset.map` leaves the caches, and Excel the ~$ file.
_COMPANION = re.compile(
    r"(readme([-_. ][\w-]+)?|licen[cs]e(-(?-i:[A-Z][\w.-]*))?|changelog)(\.(md|txt|rst))"
    r"|readme|licen[cs]e|changelog|(citation|contributing)\.md|(check|md5|sha\d*)sums?(\.txt)?"
    r"|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|.*\.(crc|md5|sha\d+)|~\$.*"
    r"|cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow",
    re.IGNORECASE,
)
# `file_format` declares the files of a folder that have no known extension, but not these.
_NEVER_DATA = re.compile(r"\.(sh|bat|py|ipynb|html?|log|ya?ml|toml|pdf|png|jpe?g)")


def extension(name: str) -> str:
    """Return the extension of a path or address in lower case, less that of its compression."""
    name = (name.split("?")[0] if is_remote(name) else name).lower()
    return PurePosixPath(re.sub(COMPRESSED, "", name)).suffix


def is_companion(name: str, member: Source | None = None) -> bool:
    """Tell the READMEs, checksums and indexes that come with data from the data."""
    if Path(name).name != "state.json":
        return bool(_COMPANION.fullmatch(Path(name).name))
    with nullcontext(member) if member else open_source(name) as source:
        return b'"_data_files"' in source.head  # As `save_to_disk` writes it


def is_read(name: str, options: ReadOptions, member: Source | None = None) -> bool:
    """Whether a file that lies in a folder or an archive has a declared format."""
    if is_companion(name, member) or _NEVER_DATA.fullmatch(extension(name)):
        return False
    if extension(name) in FORMATS or options.file_format != "auto":
        return True
    with nullcontext(member) if member else open_source(name) as source:
        return bool(_by_first_line(source, options))


def _by_first_line(source: Source, options: ReadOptions) -> str:
    head = preview(source, options)
    return next((kind for line, kind in _FIRST_LINES.items() if re.match(line, head)), "")


def matches(patterns: Patterns) -> Iterator[list[str]]:
    """Yield the files of each path, folder, glob or address. One with no data is refused."""
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := expand(pattern)):
            cause = "the folder holds no file" if Path(pattern).is_dir() else "no such file"
            raise InputError(f"{os.fspath(pattern)}: {cause}. Check the path.")
        if Path(found[0]).name not in os.fspath(pattern) and all(map(is_companion, found)):
            raise InputError(
                f"{os.fspath(pattern)}: it holds no data, only files such as "
                f"{Path(found[0]).name}. Check the path. To read such a file, name it."
            )
        yield found


def _chosen(found: list[str], options: ReadOptions) -> list[str]:
    """Return the files of one pattern that have a declared format and a wanted split."""
    declared = [one for one in found if len(found) == 1 or is_read(one, options)]
    # If none has a format, they are as good as named, and reading them says what to declare.
    files = declared or [one for one in found if not is_companion(one)] or found
    shared = os.path.commonprefix(files).rfind("/") + 1  # A folder that holds them all is no split.
    named = {file: split_of(file[shared:]) for file in files}
    if "train" not in named.values():
        return files
    # Every folder of a saved DatasetDict is a split, whatever it is called.
    unnamed = "test" if files[0][:shared] + "dataset_dict.json" in found else "train"
    return [file for file in files if is_in(named[file] or unnamed, options.wanted_splits)] or files


def corpus_files(
    patterns: Patterns, options: ReadOptions | None = None, splits: Splits | None = None
) -> list[str]:
    """List the files that are read, of paths, folders, globs and addresses: sorted in each."""
    options = (options or ReadOptions()).for_splits(splits)
    return [file for found in matches(patterns) for file in _chosen(found, options)]


def skipped_files(
    patterns: Patterns, options: ReadOptions | None = None, splits: Splits | None = None
) -> list[str]:
    """Print and return the files of folders and globs that `corpus_files` leaves out."""
    return list_corpus(patterns, options or ReadOptions(), splits)[1]


def list_corpus(
    patterns: Patterns, options: ReadOptions, splits: Splits | None = None
) -> tuple[list[str], list[str]]:
    """Return the files that are read and those that are skipped, and print the latter."""
    listed, options = list(matches(patterns)), options.for_splits(splits)
    files = [file for found in listed for file in _chosen(found, options)]
    report_skipped(skipped := sorted(set(chain(*listed)) - set(files)))
    return files, skipped


def report_skipped(skipped: Sequence[str]) -> None:
    """List the files of a folder or an archive that are not read, READMEs and the like last."""
    if shown := sorted(skipped, key=lambda name: bool(_COMPANION.fullmatch(Path(name).name)))[:20]:
        say(
            f"Skipped {len(skipped):,} of another split or no known format: {', '.join(shown)}. "
            "To read one, name it as a file, and set file_format if need be."
        )


def format_of(source: Source, options: ReadOptions, keys: Keys, plain: bool = True) -> str:
    """Return a value of `file_format`, or xlsx, zip or tar.

    `keys` are the columns to expect, and `plain` says whether lines of text would do instead.
    """
    suffix, head = extension(source.member or source.location), preview(source, options)
    kind = FORMATS.get(suffix, "")
    if source.head.startswith(b"version https://git-lfs"):
        raise InputError(f"{source.name}: it is a Git LFS pointer, not data. Run `git lfs pull`.")
    if options.file_format != "auto" and kind not in ARCHIVES:
        kind = options.file_format
    elif kind in ("", "text"):
        kind = _by_first_line(source, options) or _text_form(source, options, keys, suffix, plain)
    if kind in ("json", "jsonl"):  # Both extensions are in use for both forms.
        if re.match(r"\[(?!\s*\{)[^\r\n]*\][ \t]*[\r\n]+\s*\[", head):  # A list on each line
            return "jsonl"
        if re.match(r'\[\s*[{"\]]|\{[ \t]*[\r\n]+\s*"', head):
            return "json"
        return "jsonl" if re.match(r"\{[^\r\n]*(\}[ \t]*[\r\n]|$)", head) else kind
    return kind if source.head else "text"  # An empty file is empty, whatever it is called.


def _text_form(source: Source, options: ReadOptions, keys: Keys, suffix: str, plain: bool) -> str:
    """Tell lines of text from records. What looks like records must have a column named."""
    is_text = suffix in FORMATS
    if is_text and plain and (suffix == ".md" or options.text_unit != "line"):
        return "text"
    is_json = re.match(r'\{\s*"[^"\r\n]*"\s*:|\[\s*\{?\s*"', preview(source, options))
    form = "json" if is_json else table_format(first_lines(source, options)[:200], keys)
    if isinstance(options, EveryText):
        return form or "text"
    if options.text_key.isdecimal() or (is_text and not plain):
        return form or "tsv"
    is_given = isinstance(options, GivenOptions) and options.offers("text_key")
    if form and (is_given or options.text_key != "text"):
        return form
    if not is_text:
        raise InputError(
            f"{source.name}: its extension names no format that is read. If it holds text, set "
            "file_format, as to text, jsonl or csv. Extract the text of a PDF or a web page first."
        )
    if form:
        raise InputError(
            f"{source.name}: it may be {form.upper()} or lines of text. For {form.upper()}, set "
            "text_key to the text's column (its number, if there is no header), or file_format to "
            f"{form}. For lines of text, set file_format to text."
        )
    return "text"
