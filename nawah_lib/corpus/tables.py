"""Records from CSV, TSV and xlsx. An untidy table reads like a clean one."""

import csv
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count, dropwhile, islice

from nawah_lib.corpus.fields import Keys, find_key, missing_field
from nawah_lib.corpus.options import Fault, ReadOptions, UnreadableError, Verbatim, too_large
from nawah_lib.corpus.streams import Source
from nawah_lib.corpus.text import Line, chunks, lines
from nawah_lib.runs.errors import InputError

HEADER_LINES = 50  # Titles and notes may fill this many lines above the header.
_SEPARATORS = "\t,;|"
_NO_SEPARATOR = "\x1f"  # In a table of one column, a comma is text.

Row = tuple[int, list[str]]
"""The line on which a row begins, and its cells."""
Named = tuple[int, dict[str, str]]


def is_numbered(keys: Keys) -> bool:
    """Whether columns are named by their numbers from 1, which says that there is no header."""
    return any(key.isdecimal() for usual in keys.values() for key in usual)


def _names_key(cells: Sequence[str], keys: Keys) -> bool:
    return any(find_key(cells, key) is not None for usual in keys.values() for key in usual)


def _cells(text: str, separator: str) -> list[str]:
    return next(csv.reader([text], delimiter=separator, skipinitialspace=True), [])


def _filled(cells: Iterable[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def has_header(top: Sequence[str], keys: Keys, named: bool) -> bool:
    """Whether a text file starts as a table does. Unless a key was `named`, one word is text."""
    if is_numbered(keys):
        return False
    splits = (_cells(line, mark) for line in top[: None if named else 1] for mark in _SEPARATORS)
    return any(
        _names_key(cells, keys)
        and (named or (len(cells) > 1 and all(len(cell.split()) < 3 for cell in cells)))
        for cells in splits
    )


def _separator(top: Sequence[str], keys: Keys, tabs: bool, location: str) -> str:
    """Return what divides the first line that names a key or, if none does, most lines alike."""
    alone = "\t" if tabs else _NO_SEPARATOR
    for line in () if is_numbered(keys) else top:
        splits = {mark: _cells(line, mark) for mark in _SEPARATORS}
        if fitting := [mark for mark, cells in splits.items() if _names_key(cells, keys)]:
            widest = max(fitting, key=lambda mark: len(splits[mark]))
            return widest if len(splits[widest]) > 1 else alone
    shares = {}
    for mark in _SEPARATORS:
        rows = (
            (line.split(mark) for line in top) if mark == "\t" else csv.reader(top, delimiter=mark)
        )
        widths = Counter(len(row) for row in rows if _filled(row))
        shares[mark] = max((n for w, n in widths.items() if w > 1), default=0) / (
            widths.total() or 1
        )
    best = [mark for mark, share in shares.items() if 0.5 < share == max(shares.values())]
    if len(best) > 1 and best[0] != "\t" and is_numbered(keys):
        raise InputError(
            f"{location}: its columns could be divided by {best[0]!r} or by {best[1]!r}. Give it a "
            "header, and set text_key to the name of the text's column."
        )
    return best[0] if best else alone


def _header(top: Sequence[Row], keys: Keys, location: str) -> tuple[int, list[str]]:
    """Return the last line above the data, and the columns' names. No row of `top` is blank."""
    width = max(Counter(len(cells) for _, cells in top).items(), key=lambda one: one[::-1])[0]
    # A title is narrower than the rows. So is the first line of a quoted cell, which is no title.
    line, first = next(row for row in top if len(row[1]) >= width or "\n" in "".join(row[1]))
    if is_numbered(keys):
        if _names_key(first, keys) and all(cell.isdecimal() for cell in first if cell):
            return line, first  # The header that pandas writes for unnamed columns
        return line - 1, [str(number) for number in range(1, width + 1)]
    for place, (number, cells) in enumerate(top):
        if _names_key(cells, keys):
            above = [row for _, row in top[:place]]
            if any(row[0].startswith("```") for row in above):
                cause = "the table lies in a Markdown fence. Delete both lines of backticks."
                raise InputError(f"{location}: {cause}")
            # Below rows of data, a usual name such as "review" is a cell like any other.
            full = sum(_filled(row) >= _filled(cells) for row in above)
            if full < 3 or sum(map(len, keys.values())) == 1:
                return number, cells
    line, first = next((row for row in top if _filled(row[1]) >= min(width, 2)), top[0])
    below = {
        one for number, cells in top if number > line and cells != first for one in enumerate(cells)
    }
    role = next(iter(keys))
    second = "answer_key 2" if role == "prompt" else "label_key 2 if it is a task"
    by_number = f"name its columns by number, as in {role}_key 1, with {second}"
    if any(len(one[1].split()) > 4 or (one[1] and one in below) for one in enumerate(first)):
        raise InputError(f"{location}: this file has no header. Add one, or {by_number}.")
    message = missing_field(line, keys, first).describe(location)
    raise InputError(f"{message} Without a header, {by_number}.")


def _distinct(names: Sequence[str]) -> list[str]:
    """Number the columns that repeat a name, as pandas does: `note`, `note.1`."""
    found: dict[str, None] = {}
    for name in names:
        numbered = (f"{name}.{number}" for number in count(1))
        free = next(one for one in numbered if one not in found and one not in names)
        found[free if name in found else name] = None
    return list(found)


def _named(
    rows: Iterable[Row | Fault], header: Sequence[str], options: ReadOptions, remedy: str
) -> Iterator[Named | Fault]:
    """Yield rows as maps, less blank ones and repeated headers unless `options` are verbatim."""
    header = [name.strip() for name in header]
    names, verbatim = _distinct(header), isinstance(options, Verbatim)
    needed = max(place for place, name in enumerate(header, 1) if name)
    for row in rows:
        if isinstance(row, Fault):
            yield row
            continue
        line, cells = row
        fits = len(cells) >= needed and not _filled(cells[len(names) :])
        stripped = [cell.strip() for cell in cells]
        if fits and verbatim:
            yield line, dict(zip(names, cells, strict=False))
        elif not any(stripped) or (stripped == header and header[0] != "1"):
            continue  # Files joined end to end repeat their header.
        elif fits:
            yield line, {name: cell.strip(" ") for name, cell in zip(names, cells, strict=False)}
        else:
            yield Fault("broken", line, f"{len(cells)} cells, where {len(names)} {remedy}")


class _Lines:
    """A file's lines, which can be put back."""

    def __init__(self, source: Iterator[Line | Fault]) -> None:
        self.source = source
        self.ahead: deque[Line | Fault] = deque()

    def __iter__(self) -> Iterator[Line | Fault]:
        return self

    def __next__(self) -> Line | Fault:
        return self.ahead.popleft() if self.ahead else next(self.source)


def _quoted_row(first: Line, rest: _Lines, separator: str, width: int, limit: int) -> Row | Fault:
    """Read a row that holds a quote, and so may span several lines."""
    taken: list[Line | Fault] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        yield first[1] + "\n"
        while size <= limit and (line := next(rest, None)):
            taken.append(line)
            if isinstance(line, tuple):
                size += len(line[1]) + 1
                yield line[1] + "\n"

    try:
        cells = next(csv.reader(feed(), delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        cells = []
    # Many TSV files quote nothing, and their texts start with a quotation mark now and then.
    tabs = {line[1].count("\t") for line in taken if isinstance(line, tuple)}
    unquoted = len(cells) < width or not _filled(cells) or (width > 1 and tabs == {width - 1})
    fits = first[1].rstrip("\t").count("\t") < width <= first[1].count("\t") + 1
    if separator == "\t" and fits and unquoted:
        rest.ahead.extendleft(reversed(taken))
        return first[0], first[1].split("\t")
    if size > limit:
        raise UnreadableError(replace(too_large(first[0], limit), fatal=True))
    if cells:
        return next((line for line in taken if isinstance(line, Fault)), (first[0], cells))
    rest.ahead.extendleft(reversed(taken))
    cause = "a quote is not closed where its cell ends. Double the quotes inside a cell."
    return Fault("broken", first[0], cause)


def _rows(rest: _Lines, separator: str, width: int, options: ReadOptions) -> Iterator[Row | Fault]:
    limit = options.max_document_bytes
    for line in rest:
        row: Row | Fault
        if isinstance(line, Fault):
            # The lost line may have opened a quoted cell, whose lines would pass for rows.
            if line.reason == "too_large":
                raise UnreadableError(replace(too_large(line.line, limit), fatal=True))
            row = line
        elif '"' in line[1]:
            row = _quoted_row(line, rest, separator, width, options.buffer_bytes)
        else:
            row = line[0], line[1].split(separator)
        if isinstance(row, tuple) and 4 * sum(map(len, row[1])) > limit:
            row = too_large(row[0], limit) if len("".join(row[1]).encode()) > limit else row
        yield row


def _is_blank(line: Line | Fault) -> bool:
    return isinstance(line, tuple) and not line[1].strip(f'{_SEPARATORS} "')


def table_records(
    source: Source, options: ReadOptions, keys: Keys, tabs: bool, columns: Sequence[str] = ()
) -> Iterator[Named | Fault]:
    """Yield each row as a map from its header's names, with the line on which it begins.

    `columns` stand in for the header of a TSV file that has none.
    """
    csv.field_size_limit(2**31 - 1)  # The limit that counts is applied to lines, before parsing.
    rest = _Lines(lines(chunks(source, options), options.buffer_bytes))
    if columns:
        remedy = f"are expected: {' and '.join(columns)}, with one tab between. Fix or delete it."
        yield from _named(_rows(rest, "\t", len(columns), options), columns, options, remedy)
        return
    start = list(islice(dropwhile(_is_blank, rest), HEADER_LINES))
    texts = [line for line in start if isinstance(line, tuple) and line[1].strip()]
    separator = _separator([text for _, text in texts], keys, tabs, source.name)
    top = [(number, _cells(text + "\n", separator)) for number, text in texts]
    if not (top := [row for row in top if _filled(row[1])]):
        yield from (line for line in start if isinstance(line, Fault))
        return
    if isinstance(start[0], Fault):
        raise UnreadableError(replace(start[0], fatal=True))  # It may have been the header.
    above, header = _header(top, keys, source.name)
    rest.ahead.extend(one for one in start if isinstance(one, Fault) or one[0] > above)
    remedy = "are expected. A cell that holds the separator or a line break needs quotes."
    yield from _named(_rows(rest, separator, len(header), options), header, options, remedy)


def sheet_records(source: Source, options: ReadOptions, keys: Keys) -> Iterator[Named | Fault]:
    """Yield the rows of the one sheet of a workbook whose header names one of `keys`."""
    try:
        from python_calamine import CalamineError, CalamineWorkbook
    except ImportError:
        raise InputError(f"{source.name}: xlsx needs `pip install python-calamine`.") from None
    try:
        with source.seekable() as file:
            book = CalamineWorkbook.from_filelike(file)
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
    fitting = [name for name, top in tops.items() if any(_names_key(c, keys) for _, c in top)]
    if len(fitting := list(tops) if is_numbered(keys) else fitting) > 1:
        raise InputError(f"{source.name}: the sheets {fitting} all fit. Save each as a file.")
    for name in fitting or list(tops)[:1]:
        above, header = _header(tops[name], keys, source.name)
        yield from _named(sheets[name][above:], header, options, "are expected.")
