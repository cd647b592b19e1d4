"""Records from CSV, TSV and xlsx. An untidy table reads like a clean one."""

import csv
import io
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, dropwhile, islice

from nawah_lib.corpus.fields import Keys, Numbered, find_key, missing_field
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, Verbatim, too_large
from nawah_lib.corpus.streams import Source
from nawah_lib.corpus.text import Line
from nawah_lib.runs.errors import InputError

HEADER_LINES = 50  # Titles and notes may fill this many lines above the header.
SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is text.

Row = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""


def is_numbered(keys: Keys) -> bool:
    """Whether columns are named by their numbers from 1, which says that there is no header."""
    return any(key.isdecimal() for usual in keys.values() for key in usual)


def names_key(cells: Sequence[str], keys: Keys) -> bool:
    """Whether a row could be the header."""
    return any(find_key(cells, key) is not None for usual in keys.values() for key in usual)


def split(lines: Sequence[str], separator: str) -> list[list[str]]:
    """Return the cells of a few lines, to look at."""
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _separator(top: list[str], keys: Keys, tabs: bool, location: str) -> str:
    """Return what divides the first line that names a key or, if none does, most lines alike."""
    alone = "\t" if tabs else _NO_SEPARATOR
    for line in () if is_numbered(keys) else top:
        splits = {mark: split([line], mark)[0] for mark in (alone, *SEPARATORS)}
        if fitting := [mark for mark, cells in splits.items() if names_key(cells, keys)]:
            return max(fitting, key=lambda mark: len(splits[mark]))
    shares = {}
    for mark in SEPARATORS:
        rows = [line.split(mark) for line in top] if mark == "\t" else split(top, mark)
        widths = Counter(len(row) for row in rows if len(row) > 1)
        shares[mark] = max(widths.values(), default=0) / max(len(rows), 1)
    best = [mark for mark, share in shares.items() if 0.5 < share == max(shares.values())]
    if len(best) > 1 and best[0] != "\t" and is_numbered(keys):
        raise InputError(f"{location}: any of {best} may divide it. Add a header; set text_key.")
    return best[0] if best else alone


def _header(top: Sequence[Row], keys: Keys, location: str) -> Row:
    """Return the last line above the data, and the columns' names. No row of `top` is blank."""
    width = max(Counter(len(cells) for _, cells in top).items(), key=lambda one: one[::-1])[0]
    # A title is narrower than the rows. So is the first line of a quoted cell, which is no title.
    line, first = next(row for row in top if len(row[1]) >= width or "\n" in "".join(row[1]))
    if is_numbered(keys) and first != [str(number) for number in range(width)]:  # As pandas' is
        return line - 1, [str(number) for number in range(1, width + 1)]
    for place, (number, cells) in enumerate(top):
        if names_key(cells, keys):
            # Below rows of data, a usual name such as "review" is a cell like any other.
            full = sum(_filled(row) >= _filled(cells) for _, row in top[:place])
            if full < 3 or sum(map(len, keys.values())) == 1:
                return number, cells
    raise InputError(
        f"{missing_field(line, keys, dict.fromkeys(first)).describe(location)} If this file has "
        f"no header, name all its columns by number, as in {next(iter(keys))}_key 1."
    )


def _named(
    rows: Iterator[Row | Fault], header: Sequence[str], options: ReadOptions
) -> Iterator[Numbered | Fault]:
    """Yield rows as maps, less blank ones and repeated headers unless `options` are verbatim."""
    header = [name.strip() for name in header]
    names: list[str] = []
    for name in header:  # Repeated names are numbered, as pandas does: `note`, `note.1`.
        numbered = (f"{name}.{n}" for n in count(1) if f"{name}.{n}" not in header + names)
        names.append(next(numbered) if name in names else name)
    needed = max(place for place, name in enumerate(header, 1) if name)
    for row in rows:
        if isinstance(row, Fault):
            yield row
            continue
        line, cells = row
        fits = len(cells) >= needed and not _filled(cells[len(names) :])
        stripped = [cell.strip() for cell in cells]
        if fits and isinstance(options, Verbatim):
            yield line, dict(zip(names, cells, strict=False))
        elif not any(stripped) or (stripped == header and header[0] != "1"):
            continue  # Files joined end to end repeat their header.
        elif fits:
            yield line, {name: cell.strip(" ") for name, cell in zip(names, cells, strict=False)}
        else:
            cause = f"{len(cells)} cells, where {' and '.join(names[:20])} are expected."
            yield Fault("broken", line, f"{cause} Fix it; a cell with the separator needs quotes.")


def _rows(
    lines: Iterator[Line | Fault], separator: str, width: int, limit: int
) -> Iterator[Row | Fault]:
    """Yield each row. The lines that a broken one took are read again, so it costs only itself."""
    ahead: deque[Line | Fault] = deque()

    def cell_lines(taken: list[Line | Fault]) -> Iterator[str]:
        size, line = 0, taken[0]
        while size <= limit:
            text = line[1] if isinstance(line, tuple) else ""
            size += len(text) + 1
            yield text + "\n"
            if not (following := ahead.popleft() if ahead else next(lines, None)):
                return
            taken.append(line := following)
        raise UnreadableError(too_large(number, limit))

    while line := ahead.popleft() if ahead else next(lines, None):
        if isinstance(line, Fault):
            if line.reason == "too_large":  # The lines of a cell that it opens would pass for rows.
                raise UnreadableError(line)
            yield line
            continue
        number, text = line
        if '"' not in text:
            yield number, text.split(separator)
            continue
        taken: list[Line | Fault] = [line]
        cells = []
        with suppress(csv.Error):
            feed = cell_lines(taken)
            cells = next(csv.reader(feed, delimiter=separator, skipinitialspace=True, strict=True))
        # Many TSV files quote nothing, and their texts start with a quotation mark now and then.
        tabs = {one[1].count("\t") for one in taken[1:] if isinstance(one, tuple)}
        unquoted = len(cells) < width or not _filled(cells) or (width > 1 and tabs == {width - 1})
        fits = text.rstrip("\t").count("\t") < width <= text.count("\t") + 1
        if separator == "\t" and fits and unquoted:
            yield number, text.split("\t")
        elif cells:
            yield next((one for one in taken if isinstance(one, Fault)), (number, cells))
            continue
        else:
            yield Fault("broken", number, "a quote is not closed. Double those inside a cell.")
        ahead.extendleft(reversed(taken[1:]))


def table_records(
    lines: Iterator[Line | Fault],
    location: str,
    options: ReadOptions,
    keys: Keys,
    tabs: bool,
    columns: Sequence[str] = (),
) -> Iterator[Numbered | Fault]:
    """Yield each row as a map from its header's names, or from `columns` if it is a bare TSV."""
    csv.field_size_limit(2**31 - 1)  # The limit that counts is applied to lines, before parsing.
    separator, header = "\t", columns
    if not columns:
        lines = dropwhile(
            lambda x: isinstance(x, tuple) and not x[1].strip(f'{SEPARATORS} "'), lines
        )
        if not (start := list(islice(lines, HEADER_LINES))):
            return
        if isinstance(start[0], Fault):
            raise UnreadableError(start[0])  # It may have been the header.
        texts = [line for line in start if isinstance(line, tuple) and line[1].strip()]
        separator = _separator([text for _, text in texts], keys, tabs, location)
        top = [(number, split([text + "\n"], separator)[0]) for number, text in texts]
        above, header = _header([row for row in top if _filled(row[1])] or top, keys, location)
        lines = chain((one for one in start if isinstance(one, Fault) or one[0] > above), lines)
    yield from _named(_rows(lines, separator, len(header), options.buffer_bytes), header, options)


def sheet_records(source: Source, options: ReadOptions, keys: Keys) -> Iterator[Numbered | Fault]:
    """Yield the rows of the one sheet of a workbook whose header names one of `keys`."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise InputError(f"{source.name}: xlsx needs `pip install python-calamine`.") from None
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(source.stream().read()))
        cells = {name: book.get_sheet_by_name(name).to_python(False) for name in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"{source.name}: it is not xlsx ({error}). Save it again.") from None
    sheets, tops = {}, {}
    for name, own in cells.items():
        # A sheet holds every number as a float.
        rows = [[str(c).removesuffix(".0") if type(c) is float else str(c) for c in r] for r in own]
        sheets[name] = list(enumerate(rows, 1))
        if top := [row for row in sheets[name][:HEADER_LINES] if _filled(row[1])]:
            tops[name] = top
    fitting = [name for name, top in tops.items() if any(names_key(c, keys) for _, c in top)]
    if len(fitting := list(tops) if is_numbered(keys) else fitting) > 1:
        raise InputError(f"{source.name}: the sheets {fitting} all fit. Save each as a file.")
    for name in fitting or list(tops)[:1]:
        above, header = _header(tops[name], keys, source.name)
        yield from _named(iter(sheets[name][above:]), header, options)
