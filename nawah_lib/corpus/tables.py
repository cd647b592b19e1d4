"""Records from CSV, TSV and xlsx. An untidy table reads like a clean one."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, dropwhile, islice

from nawah_lib.corpus.fields import Keys, Numbered, find_key, missing_column
from nawah_lib.corpus.options import (
    EveryText,
    Fault,
    ReadOptions,
    UnreadableError,
    Verbatim,
    too_large,
)
from nawah_lib.corpus.streams import Source
from nawah_lib.corpus.text import Line
from nawah_lib.runs.errors import InputError

HEADER_LINES = 50  # Titles and notes may fill this many lines above the header.
_SEPARATORS = "\t,;|"
_BLANK = re.compile(rf'(sep=)?[{_SEPARATORS} "]*')  # Excel may name the separator first.
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is text.

Row = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""


def is_numbered(keys: Keys) -> bool:
    """Whether columns are named by their numbers from 1, which says that there is no header."""
    return any(key.isdecimal() for usual in keys.values() for key in usual)


def names_key(cells: Sequence[str], keys: Keys) -> bool:
    """Whether a row could be the header."""
    return any(find_key(cells, key) is not None for usual in keys.values() for key in usual)


def _split(lines: Sequence[Line], separator: str) -> list[Row]:
    """Return the rows of a few lines, to look at."""
    rows, at = [], 0
    while at < len(lines):
        feed = (text + "\n" for _, text in lines[at:])
        reader = csv.reader(feed, delimiter=separator, skipinitialspace=True)
        cells, taken = next(reader), reader.line_num
        if separator == "\t" and "\t" in "".join(cells):  # Many TSV files quote nothing.
            cells, taken = lines[at][1].split("\t"), 1
        rows.append((lines[at][0], cells))
        at += taken
    return rows


def _filled(cells: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _are_names(cells: Sequence[str]) -> bool:
    return all(len(cell.split()) <= 3 and not cell.strip()[:1].isdigit() for cell in cells)


def _widths(rows: Sequence[Row]) -> Counter[int]:
    """Count the rows that are not blank, by their number of cells."""
    return Counter(len(cells) for _, cells in rows if _filled(cells))


def _alike(widths: Counter[int]) -> int:
    """Return the most rows that have one number of cells, above 1."""
    return max((rows for width, rows in widths.items() if width > 1), default=0)


def table_format(lines: Sequence[Line], keys: Keys) -> str:
    """Return tsv or csv if the first lines of a text file look like a table, and otherwise ""."""
    if 2 * sum("\t" in text.strip() for _, text in lines) > _widths(_split(lines, "\t")).total():
        return "tsv"
    # Prose has commas too, so two signs are needed: a header, rows alike, no space after the mark.
    for mark in _SEPARATORS:
        widths = _widths(rows := _split(lines, mark))
        first = next((cells for _, cells in rows if _filled(cells) > 1), [])
        is_header = names_key(first, keys) and _are_names(first)
        alike = widths[len(first)] if is_header else _alike(widths)
        tight = sum(bool(re.search(rf"\S[{mark}](?!\d{{3}}\b)\S", text)) for _, text in lines)
        if is_header + sum(number > max(widths.total() / 2, 1) for number in (alike, tight)) > 1:
            return "tsv" if mark == "\t" else "csv"
    return ""


def _separator(top: Sequence[Line], keys: Keys, tabs: bool, location: str) -> str:
    """Return what divides the first line that names a key or, if none does, most rows alike."""
    alone = "\t" if tabs else _NO_SEPARATOR
    for line in () if is_numbered(keys) else top:
        splits = {mark: _split([line], mark)[0][1] for mark in (alone, *_SEPARATORS)}
        if fitting := [mark for mark, cells in splits.items() if names_key(cells, keys)]:
            return max(fitting, key=lambda mark: len(splits[mark]))
    widths = {mark: _widths(_split(top, mark)) for mark in _SEPARATORS}
    shares = {mark: _alike(own) / max(own.total(), 1) for mark, own in widths.items()}
    best = [mark for mark, share in shares.items() if 0.5 < share == max(shares.values())]
    if len(best) > 1 and best[0] != "\t" and is_numbered(keys):
        raise InputError(f"{location}: any of {best} may divide it. Add a header; set text_key.")
    return best[0] if best else alone


def _is_header(rows: Sequence[Sequence[str]], place: int, keys: Keys) -> bool:
    """Whether a row names a key, in a cell that cannot be data such as the label `review`."""
    cells, wanted = rows[place], [*chain(*keys.values())]
    # Rows that are as full as this one may be data, unless they are few or are set apart.
    if full := sum(_filled(row) >= _filled(cells) for row in rows[:place]):
        is_named = len(wanted) == 1 and wanted != ["text"]
        are_titles = is_named or full <= min(_filled(cells), 2) or not _filled(rows[place - 1])
        if not (are_titles and _are_names(cells)):
            return False
    distinct = {tuple(map(str.strip, row)) for row in rows[place:]}  # A header may come again.
    for column, name in enumerate(cells):
        if names_key([name], keys):
            own = Counter(row[column] for row in distinct if any(row[column : column + 1]))
            holds_labels = len(own) < 0.9 * own.total()
            if not (holds_labels and (full or own[name.strip()] > 1)):
                return True
    return False


def _header(top: Sequence[Row], keys: Keys, location: str) -> Row:
    """Return the last line above the data, and the columns' names."""
    widths, rows = _widths(top), [cells for _, cells in top]
    width = max(widths, key=lambda one: (widths[one], one), default=1)
    start = next((n for n, row in enumerate(rows) if len(row) >= width and _filled(row)), 0)
    line, first = top[start]
    if is_numbered(keys):
        if first == [str(number) for number in range(width)]:  # The header that pandas writes
            return line, first
        # A row may lack its last cell, so only a blank line marks narrower ones as a title.
        above = max((number for number, cells in top[:start] if not _filled(cells)), default=0)
        return above, [str(number) for number in range(1, width + 1)]
    if header := next((row for n, row in enumerate(top) if _is_header(rows, n, keys)), None):
        return header
    advice = (
        " Delete any rows above its header. If this file has no header, name all its columns by "
        f"number, as in {next(iter(keys))}_key 1."
    )
    raise missing_column(location, line, keys, dict.fromkeys(first), advice)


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
        if isinstance(options, EveryText):
            yield line, {str(number): cell for number, cell in enumerate(cells, 1)}
        elif fits and isinstance(options, Verbatim):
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
        lines = dropwhile(lambda x: isinstance(x, tuple) and _BLANK.fullmatch(x[1]), lines)
        if not (start := list(islice(lines, HEADER_LINES))):
            return
        if isinstance(start[0], Fault):
            raise UnreadableError(start[0])  # It may have been the header.
        top = [line for line in start if isinstance(line, tuple)]
        separator = _separator(top, keys, tabs, location)
        above, header = _header(_split(top, separator), keys, location)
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
        if _widths(top := sheets[name][:HEADER_LINES]):
            tops[name] = top
    fitting = [name for name, top in tops.items() if any(names_key(c, keys) for _, c in top)]
    if len(fitting := list(tops) if is_numbered(keys) else fitting) > 1:
        raise InputError(f"{source.name}: the sheets {fitting} all fit. Save each as a file.")
    for name in fitting or list(tops)[:1]:
        above, header = _header(tops[name], keys, source.name)
        yield from _named(iter(sheets[name][above:]), header, options)
