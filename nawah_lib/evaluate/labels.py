"""Tell a task's kind from its labels, and number them."""

import json
import re
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress

from nawah_lib.evaluate.entities import SPAN_TAG
from nawah_lib.evaluate.kinds import KINDS, SEVERAL, Answer, Kind
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.rows import Row, label_form, loose_form
from nawah_lib.runs.errors import InputError, warn

_SEPARATORS = "|;,#،؛"


def read_labels(
    rows: Sequence[Row], options: TaskOptions
) -> tuple[Kind, list[str], dict[str, Answer]]:
    """Return a task's kind, its labels in order, and the numbers of those in each cell."""
    first = rows[0]
    if other := next((row for row in rows if len(row.columns) != len(first.columns)), None):
        raise InputError(f"{other.file}: {first.file} has other text columns. Make them alike.")
    cells = Counter(row.label for row in rows)
    if first.columns:
        parts = _label_lists(cells, options.label_separator, first.file)
        several = any(len(own) != 1 for own in parts.values())
        kind = "multilabel" if several else "pair" if len(first.columns) == 2 else "single"
    else:
        parts = {cell: cell.split(" ") for cell in cells}
        kind = "entities" if _marks_entities(parts, cells) else "tagging"
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    form_of = loose_form if options.label_match == "loose" else label_form
    for cell, count in cells.items():
        for label in parts[cell]:
            spellings[form_of(label)][label] += count
    forms = sorted(spellings, key=_order)
    number = {label: i for i, form in enumerate(forms) for label in spellings[form]}
    names = [label_form(spellings[form].most_common(1)[0][0]) for form in forms]
    _check_names(first.file, names, [spellings[form].total() for form in forms], options)
    # A space divides tags, so one inside a tag is written otherwise.
    names = [(name if first.columns else name.replace(" ", "_")) or "_" for name in names]
    answers = {cell: tuple(number[label] for label in own) for cell, own in parts.items()}
    if kind == "multilabel":
        answers = {cell: tuple(sorted(set(own))) for cell, own in answers.items()}
        if any(SEVERAL in name for name in names):
            raise InputError(f"{first.file}: results join labels by {SEVERAL}. Rename that label.")
    return KINDS[kind], names, answers


def _order(label: str) -> tuple[int, str, str]:
    """Sort numbers as numbers, so that a saved classifier's class 10 is the label 10."""
    form = loose_form(label)
    return len(form) if form.isdecimal() else 20, form, label


def _marks_entities(parts: Mapping[str, list[str]], cells: Counter[str]) -> bool:
    """Whether tags mark spans: by prefixes such as B-, or by an O on most words, as IO tags do."""
    tags: Counter[str] = Counter()
    for cell, count in cells.items():
        tags.update(parts[cell] * count)
    prefixed = sum(bool(SPAN_TAG.fullmatch(tag)) for tag in tags) > len(tags) / 2
    prefixed = prefixed and any(tag[:2] in ("B-", "I-") for tag in tags)
    # Some sets of parts of speech have an O too, but a rare one. A bare B and I segment words.
    return prefixed or (4 * tags["O"] > tags.total() and not {"B", "I"} <= tags.keys())


def _label_lists(cells: Collection[str], separator: str, path: str) -> dict[str, list[str]]:
    """Return the labels in each cell, which may be a list or have a separator."""
    if separator == "none":
        return {cell: [cell] for cell in cells}
    every = all(cell[0] + cell[-1] == "[]" for cell in cells)
    sure = every and any(re.search(r",|\d \d", cell) for cell in cells)
    lists = {cell: own for cell in cells if (own := _as_list(cell, sure)) is not None}
    flags = {x.removesuffix(".0") for own in lists.values() for x in own} == {"0", "1"}
    lengths = {len(own) for own in lists.values()}
    if flags and every and len(lengths) == 1 and lengths != {1}:  # A 0 or 1 for each label
        return {x: [str(i) for i, on in enumerate(own) if float(on)] for x, own in lists.items()}
    plain = [cell for cell in cells if cell not in lists]
    if separator == "auto":
        separator = _find_separator(plain, path)
    return lists | {cell: _split(cell, separator) if separator else [cell] for cell in plain}


def _split(cell: str, separator: str) -> list[str]:
    return [part.strip() for part in cell.split(separator) if part.strip()]


def _as_list(cell: str, sure: bool) -> list[str] | None:
    """Read a list as JSON, Python or NumPy writes it. `[other]` is one only if that is `sure`."""
    if cell[0] + cell[-1] != "[]":
        return None
    with suppress(ValueError):
        return [str(label).strip() for label in json.loads(cell) if str(label).strip()]
    # Python escapes quotes, no-break spaces and direction marks.
    with suppress(ValueError, SyntaxError):
        if quoted := re.findall(r"""((['"])(?:\\.|[^\\])*?\2)""", cell):
            return [label for one, _ in quoted if (label := literal_eval(one).strip())]
    inner = cell[1:-1]
    return _split(inner, " " if re.fullmatch(r"[\d. ]*", inner) else ",") if sure else None


def _find_separator(cells: Iterable[str], path: str) -> str:
    """Find what divides labels, as opposed to the comma of `Arts, crafts` or the # of `FOOD#PRICE`.

    Real labels also stand alone, or come now first and now later. The `partly` of `Yes, partly`
    does neither, and `1,5` may be a number.
    """
    forms, doubtful = [loose_form(cell) for cell in cells], None
    for mark in _SEPARATORS:
        lists = [_split(form, mark) for form in forms]
        joined = [own for own in lists if len(own) > 1]
        alone = {own[0] for own in lists if len(own) == 1}
        firsts, later = {own[0] for own in joined}, {part for own in joined for part in own[1:]}
        free = (firsts | later) & alone | firsts & later
        is_decimal = all(re.fullmatch(r"-?\d+(,\d+)?", form) for form in forms)
        if len(free) > 1 and (later <= free or len(later & free) > 1) and not is_decimal:
            return mark
        if sum(map(len, joined)) > len((firsts | later) - alone):  # Some part recurs.
            doubtful = doubtful or (mark, mark.join(joined[0]))
    if doubtful:
        raise InputError(
            f"{path}: {doubtful[1][:60]!r} may be one label or several. Set label_separator to "
            f"{doubtful[0]!r} if it is several, and to none if it is one."
        )
    return ""


def _check_names(path: str, names: list[str], counts: list[int], options: TaskOptions) -> None:
    """Refuse labels that may be one, and warn of those that may be slips."""
    alike: dict[str, str] = {}
    similar: dict[str, str] = {}
    for count, name in sorted(zip(counts, names, strict=True), key=lambda one: -one[0]):
        other = alike.setdefault(loose_form(name), name)
        if other != name and options.label_match == "auto":
            raise InputError(
                f"{path}: the labels {name[:40]!r} and {other[:40]!r} may be one or two. Set "
                "label_match to exact to keep such labels apart, or to loose to merge them."
            )
        letters = re.sub(r"(?![-.]\d)[\W_]", "", name)  # A sign or a point makes another number.
        if (other := similar.setdefault(letters, name)) != name and letters and count == 1:
            warn(f"{path}: {name[:60]!r} has one example. If it is {other[:60]!r}, spell it so.")
    if sum(bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name)) for name in names) > 5:
        warn(f"{path}: the labels look like measurements, but each value is taken as a class.")
