"""Which files of a folder are read, and the format that each is declared to have."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import dropwhile
from pathlib import Path, PurePosixPath

from nawah_lib.corpus.fields import Keys
from nawah_lib.corpus.options import ReadOptions
from nawah_lib.corpus.prose import WIKI_OPENING
from nawah_lib.corpus.streams import HEAD, Source, open_source
from nawah_lib.corpus.tables import HEADER_LINES, has_header, is_numbered
from nawah_lib.corpus.text import encoding_of, first_text
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import expand, is_remote

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

ARCHIVES = ("zip", "tar")
COLUMNAR = ("parquet", "arrow")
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
    r"(readme|licen[cs]e)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|_success|_(common_)?metadata"
    r"|thumbs\.db|desktop\.ini|(md5|sha\d*)sums(\.txt)?|.*\.(crc|md5|sha\d+)|~\$.*"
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
    with nullcontext(member) if member else open_source(name, read_ahead=False) as source:
        return bool(_by_first_line(source, options))


def _by_first_line(source: Source, options: ReadOptions) -> str:
    head = source.head.decode(encoding_of(source.head, options), "replace").lstrip("\ufeff \r\n")
    return next((kind for line, kind in _FIRST_LINES.items() if re.match(line, head)), "")


def matches(patterns: Patterns) -> Iterator[list[str]]:
    """Yield the files of each path, folder, glob or address. One that has none is refused."""
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := expand(pattern)):
            cause = "the folder holds no file" if Path(pattern).is_dir() else "no such file"
            raise InputError(f"{os.fspath(pattern)}: {cause}. Check the path.")
        yield found


def _chosen(found: list[str], options: ReadOptions) -> list[str]:
    if len(found) == 1:
        return found
    declared = [one for one in found if is_read(one, options)]
    # If none is, they are as good as named, and reading them says what to declare.
    return declared or [one for one in found if not is_companion(one)] or found


def corpus_files(patterns: Patterns, options: ReadOptions | None = None) -> list[str]:
    """List the files of paths, folders, globs and addresses: in their order, and sorted in each.

    Of a folder or a glob, only those of a declared format count. `skipped_files` has the others.
    """
    options = options or ReadOptions()
    return [file for found in matches(patterns) for file in _chosen(found, options)]


def skipped_files(patterns: Patterns, options: ReadOptions | None = None) -> list[str]:
    """Print and return the files of folders and globs that `corpus_files` leaves out."""
    return list_corpus(patterns, options or ReadOptions())[1]


def list_corpus(patterns: Patterns, options: ReadOptions) -> tuple[list[str], list[str]]:
    """Return the files that are read and those that are skipped, and print the latter."""
    listed = [(found, _chosen(found, options)) for found in matches(patterns)]
    files = [file for _, chosen in listed for file in chosen]
    skipped = sorted({file for found, _ in listed for file in found}.difference(files))
    report_skipped(skipped, [file for file in skipped if not is_companion(file)])
    for index in (file for file in skipped if Path(file).name == "dataset_dict.json"):
        folder = index.removesuffix("dataset_dict.json")
        inside = [Path(file.removeprefix(folder)) for file in files if file.startswith(folder)]
        if len(splits := sorted({path.parts[0] for path in inside})) > 1:
            warn(
                f"{folder}: all its splits are read: {', '.join(splits)}. To keep the others for "
                f"testing, name one, such as {folder}{'train' if 'train' in splits else splits[0]}."
            )
    return files, skipped


def report_skipped(skipped: Sequence[str], undeclared: Sequence[str]) -> None:
    """List skipped files, as a warning if some are `undeclared`, and so may be data."""
    shown = [*dict.fromkeys([*undeclared, *skipped])][:20]
    more = f" and {len(skipped) - len(shown):,} more" if len(skipped) > len(shown) else ""
    text = f"Skipped {', '.join(shown)}{more}."
    if undeclared:
        warn(f"{text} To read a file of another extension, name it and set file_format.")
    elif skipped:
        say(text)


def format_of(source: Source, options: ReadOptions, keys: Keys | None = None) -> str:
    """Return a value of `file_format`, or xlsx, zip or tar. `keys` are the columns to expect."""
    suffix, keys = extension(source.member or source.location), keys or {"text": [options.text_key]}
    kind, auto = FORMATS.get(suffix, ""), options.file_format == "auto"
    if source.head.startswith(b"version https://git-lfs"):
        raise InputError(f"{source.name}: it is a Git LFS pointer, not data. Run `git lfs pull`.")
    if not auto and kind not in ARCHIVES:
        kind = options.file_format
    elif kind in ("", "text"):
        kind = _by_first_line(source, options) or kind
    named = options.names_column or is_numbered(keys)
    if not kind and not named:
        raise _undeclared(source)
    if kind in (*ARCHIVES, *COLUMNAR, "xlsx", "wet"):
        return kind if source.head else "text"  # An empty file is empty, whatever it is called.
    head = first_text(source, options)
    if kind in ("json", "jsonl"):
        return _json_form(head.lstrip(), kind)
    if kind in ("", "text") and auto and suffix != ".md" and options.text_unit == "line":
        kind = _table_form(source, head, keys, named) or kind
        if is_numbered(keys) and kind in ("", "text"):
            kind = "tsv" if options.text_key.isdecimal() else "text"
    if not kind:
        raise _undeclared(source)
    return kind


def _undeclared(source: Source) -> InputError:
    return InputError(
        f"{source.name}: its extension names no format that is read. If it holds text, set "
        "file_format to text, jsonl, json, csv, tsv, parquet or arrow. Extract the text of a PDF, "
        "a web page or an Office file first."
    )


def _json_form(head: str, kind: str) -> str:
    """Tell a record on each line from any other JSON. Both extensions are in use for both."""
    if re.match(r'\[\s*[{"\]]|\{[ \t]*[\r\n]+\s*"', head):
        return "json"
    by_line = re.match(r"\{[^\r\n]*\}[ \t]*[\r\n]|\{[^\r\n]*$", head)
    return "jsonl" if by_line else kind


def _table_form(source: Source, head: str, keys: Keys, named: bool) -> str:
    """Return tsv or csv if a text file is a table, and refuse one that only may be."""
    rows = [line for line in re.split("[\r\n]", head) if line.strip()]
    rows = rows[:-1] if len(source.head) == HEAD else rows  # The last may be incomplete.
    body = list(dropwhile(lambda line: "\t" not in line, rows))  # Below any title
    tabbed = len({line.count("\t") for line in body}) == 1 and 2 * len(body) > len(rows)
    tabbed = tabbed and any("\t" in line.strip() for line in body)
    if not (tabbed or has_header(rows[:HEADER_LINES], keys, named)):
        return ""
    if named:
        return "tsv" if body else "csv"
    raise InputError(
        f"{source.name}: it may be a table or lines of text, since "
        f"{'every line has the same number of tabs' if tabbed else 'it starts with a header'}. "
        "For a table, set text_key to the text's column (its number, if there is no header), or "
        f"file_format to {'tsv' if body else 'csv'}. For lines of text, set file_format to text."
    )
