"""Tell a task's kind from its labels, and number them."""

import json
import re
from ast import literal_eval
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress

from nawah_lib.evaluate.kinds import KINDS, SEVERAL, Answer, Entities, Kind
from nawah_lib.evaluate.rows import Row, composed, label_form
from nawah_lib.runs.errors import InputError, warn

_SEPARATORS = "|;,#،؛"
_SPAN_TAG = re.compile(r"O|[BIESLU]([-_].+)?", re.IGNORECASE)


def read_labels(rows: Sequence[Row], separator: str) -> tuple[Kind, list[str], dict[str, Answer]]:
    """Return a task's kind, its labels in order, and the numbers of those in each cell."""
    first = rows[0]
    if other := next((row for row in rows if len(row.columns) != len(first.columns)), None):
        forms = ["tagged words", "single texts", "pairs"]
        raise InputError(
            f"{other.file}: it holds {forms[len(other.columns)]}, but {first.file} of the same "
            f"task holds {forms[len(first.columns)]}. Give the files the same columns."
        )
    cells = Counter(row.label for row in rows)
    if first.columns:
        parts = _label_lists(cells, separator, first.file)
        several = any(len(own) != 1 for own in parts.values())
        kind = "multilabel" if several else "pair" if len(first.columns) == 2 else "single"
    else:
        parts = {cell: cell.split(" ") for cell in cells}
        tags = {tag for own in parts.values() for tag in own}
        spans = sum(bool(_SPAN_TAG.fullmatch(tag)) for tag in tags) > len(tags) / 2
        kind = "entities" if spans and any(tag[:2] in ("B-", "I-") for tag in tags) else "tagging"
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for cell, count in cells.items():
        for label in parts[cell]:
            spellings[label_form(label)][label] += count
    # Numbers sort as numbers, so that a saved classifier's class 10 is the label 10.
    forms = sorted(spellings, key=lambda form: (len(form) if form.isdecimal() else 20, form))
    number = {label: i for i, form in enumerate(forms) for label in spellings[form]}
    names = [composed(spellings[form].most_common(1)[0][0]) for form in forms]
    # A space divides tags, so one inside a tag is written otherwise.
    names = [(" " if first.columns else "_").join(name.split()) or "_" for name in names]
    answers = {cell: tuple(number[label] for label in own) for cell, own in parts.items()}
    if kind == "multilabel":
        answers = {cell: tuple(sorted(set(own))) for cell, own in answers.items()}
    _check_names(first.file, kind, names, [spellings[form].total() for form in forms])
    if kind == "entities":
        Entities().parts("O")  # So that a missing seqeval is reported before any training
    return KINDS[kind], names, answers


def _label_lists(cells: Collection[str], separator: str, path: str) -> dict[str, list[str]]:
    """Return the labels in each cell, which may be a list or have a separator."""
    if separator == "none":
        return {cell: [cell] for cell in cells}
    every = all(cell[0] + cell[-1] == "[]" for cell in cells)
    sure = every and any(re.search(r",|\d \d", cell) for cell in cells)
    lists = {cell: own for cell in cells if (own := _as_list(cell, sure)) is not None}
    flags = {label_form(label) for own in lists.values() for label in own} == {"0", "1"}
    lengths = {len(own) for own in lists.values()}
    if flags and every and len(lengths) == 1 and lengths != {1}:  # A 0 or 1 for each label
        return {
            cell: [str(i) for i, flag in enumerate(own) if label_form(flag) == "1"]
            for cell, own in lists.items()
        }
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

    Real labels also stand alone, or come now first and now later.
    """
    forms = [label_form(cell) for cell in cells]
    for mark in _SEPARATORS:
        lists = [_split(form, mark) for form in forms]
        joined = [own for own in lists if len(own) > 1]
        alone = {own[0] for own in lists if len(own) == 1}
        firsts, later = {own[0] for own in joined}, {part for own in joined for part in own[1:]}
        if len((firsts | later) & alone | firsts & later) > 1:
            return mark
        if sum(map(len, joined)) > len((firsts | later) - alone):  # Some part recurs.
            warn(
                f"{path}: {mark.join(joined[0])[:60]!r} is read as one label. If it is several, "
                f"set label_separator to {mark!r}; if not, to none."
            )
    return ""


def _check_names(path: str, kind: str, names: Sequence[str], counts: Sequence[int]) -> None:
    if kind == "multilabel" and (odd := [name for name in names if SEVERAL in name]):
        raise InputError(
            f"{path}: the label {odd[0][:40]!r} holds {SEVERAL!r}, which divides labels in the "
            "results. Rename it, or use one separator throughout."
        )
    if sum(bool(re.fullmatch(r"-?\d*\.\d*[1-9]\d*", name)) for name in names) > 5:
        warn(f"{path}: the labels look like measurements, but each value is taken as a class.")
    alike = defaultdict(list)
    for name, count in zip(names, counts, strict=True):
        # A sign or a decimal point makes another number.
        alike[re.sub(r"(?![-.]\d)[\W_]", "", label_form(name))].append((count, name))
    for letters, own in alike.items():
        for count, name in sorted(own)[:-1]:
            if letters and count == 1:
                warn(
                    f"{path}: the label {name[:60]!r} has one example, and differs from "
                    f"{max(own)[1][:60]!r} only by punctuation. If they are one, spell them alike."
                )
