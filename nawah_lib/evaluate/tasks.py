"""Gather labelled rows into tasks, with a train, dev and test split in each language."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Leaks, copy_keys, leaks_in_texts
from nawah_lib.evaluate.files import UNKNOWN_LANGUAGE, Row, identify, label_form, read_rows
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn

Indices = NDArray[np.int64]
DEV_SHARE = 0.2  # Of the training split, where there is no dev split to choose on
MAX_LABELS = 10_000


@dataclass(frozen=True)
class Examples:
    """All that a task has in one language. The splits index the four arrays before them."""

    texts: list[str]
    labels: Indices
    places: Indices  # From 0, among the rows that the files give this language and split
    groups: Indices  # Copies and translations share a number, throughout the task.
    train: Indices
    dev: Indices
    test: Indices
    note: str = ""  # Where the test split came from, if not from the files

    def selection(self, seed: int) -> tuple[Indices, Indices]:
        """Return the examples to fit on and those to choose a hyperparameter on; none is a test."""
        if len(self.dev):
            return self.train, self.dev
        held = _hold_out(self.groups[self.train], self.labels[self.train], DEV_SHARE, seed)
        return self.train[~held], self.train[held]


@dataclass(frozen=True)
class Task:
    """A single-label classification task."""

    name: str
    labels: list[str]
    languages: dict[str, Examples]
    # Each (source, target) where the test was cut from rows that may translate the source's
    unpaired: frozenset[tuple[str, str]] = frozenset()

    def sources(self) -> list[str]:
        """Name the languages that can be trained on."""
        return [name for name, examples in self.languages.items() if len(examples.train)]

    def targets(self, source: str) -> Iterator[tuple[str, Examples]]:
        """Yield the languages on which a model trained in `source` is tested."""
        known = self.languages[source].labels[self.languages[source].train]
        for name, examples in self.languages.items():
            if np.isin(examples.labels[examples.test], known).any():
                yield name, examples

    def leaks(self, source: str, target: str) -> Leaks:
        """Find the test rows of `target` that the training split of `source` has, or translates."""
        taught, tested = self.languages[source], self.languages[target]
        repeated = leaks_in_texts(
            (tested.texts[i] for i in tested.test), (taught.texts[i] for i in taught.train)
        )
        translated = np.isin(tested.groups[tested.test], taught.groups[taught.train])
        return Leaks(repeated.leaked | translated)

    def remark(self) -> None:
        """Say where a test split was made, and warn of what would make the scores mislead."""
        for language, examples in self.languages.items():
            if examples.note:
                say(f"{self.name} ({language}) has no test split: {examples.note}.")
        for source in self.sources():
            taught, targets = self.languages[source], dict(self.targets(source))
            for target, tested in self.languages.items():
                title = f"{self.name} ({source if source == target else f'{source} → {target}'})"
                if target not in targets:
                    warn(f"{title}: the two languages share no label, so transfer is left out.")
                    continue
                new = np.setdiff1d(tested.labels[tested.test], taught.labels[taught.train])
                if names := [self.labels[i][:40] for i in new[:5]]:
                    warn(f"{title}: test labels absent from training count as mistakes: {names}.")
                if (leaks := self.leaks(source, target)).count:
                    first = tested.texts[tested.test[leaks.leaked.argmax()]][:60]
                    found = leaks.describe("test texts", "the training split")
                    warn(f"{title}: {found} The first is {first!r}.")
                if (source, target) in self.unpaired:
                    warn(
                        f"{title}: transfer may leak. The rows of the two languages pair neither "
                        "by id nor by place, so a test text may translate a training text. If "
                        "they are translations, give them an `id` column or a test split."
                    )


def load_tasks(
    files: Sequence[str],
    *,
    text_key: str = "",
    label_key: str = "",
    encoding: str = "auto",
    test_share: float = 0.2,
    seed: int = 0,
) -> list[Task]:
    """Read and check the files. A column outranks what the file's name says."""
    rows: dict[PurePosixPath, list[Row]] = defaultdict(list)
    paths: dict[PurePosixPath, list[str]] = defaultdict(list)
    for path in files:
        named = identify(path)
        paths[named.task].append(path)
        for row in read_rows(path, text_key, label_key, encoding):
            language = row.language or named.language or UNKNOWN_LANGUAGE
            split = row.split or named.split or "train"
            rows[named.task].append(row._replace(language=language, split=split))
    tasks = [_task(_short_name(key, list(rows)), rows[key], test_share, seed) for key in rows]
    for task, own in zip(tasks, paths.values(), strict=True):
        _check(task, own[0] + (f" and {len(own) - 1} more" if len(own) > 1 else ""))
    return tasks


def _short_name(task: PurePosixPath, tasks: Sequence[PurePosixPath]) -> str:
    for length in range(1, len(task.parts)):
        if sum(other.parts[-length:] == task.parts[-length:] for other in tasks) == 1:
            return "/".join(task.parts[-length:])
    return str(task)


def _task(name: str, rows: list[Row], test_share: float, seed: int) -> Task:
    rows = sorted(rows, key=lambda row: row.language)
    names, number = _number_labels([row.label for row in rows if row.is_whole])
    labels = np.array([number.get(row.label, -1) for row in rows], dtype=np.int64)
    whole = np.array([row.is_whole for row in rows])
    given: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    places = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        places[index] = len(given[row.language][row.split])
        given[row.language][row.split].append(index)
    spoken = np.array([row.language for row in rows])
    splits = np.array([row.split for row in rows])
    own = {one: np.flatnonzero(whole & (spoken == one)) for one in given}
    own = {language: chosen for language, chosen in own.items() if len(chosen)}
    uncut = [language for language in own if (splits[own[language]] == "train").all()]

    links, unpaired = [], set()
    for first, second in combinations(own, 2):
        pairs = _by_id(rows, given[first], given[second], labels)
        sure = bool(pairs)
        if not pairs and (first in uncut or second in uncut):
            pairs = _by_place(given[first]["train"], given[second]["train"], labels)
            # In files sorted by label the labels agree at each place, however the texts lie.
            order = labels[[a for a, _ in pairs]]
            sure = int(np.count_nonzero(np.diff(order))) >= len(set(order)) > 0
        links += pairs
        if not sure:
            unpaired |= {(a, b) for a, b in [(first, second), (second, first)] if b in uncut}
    groups = _groups(rows, links)

    # A group is decided once, in the first language that has it, so translations stay together.
    decided = np.zeros(groups.max() + 1, bool)
    is_held = decided.copy()
    for language in uncut:
        new = own[language][~decided[groups[own[language]]]]
        is_held[groups[new]] = _hold_out(groups[new], labels[new], test_share, seed)
        decided[groups[new]] = True

    languages = {}
    for language, chosen in own.items():
        train, dev, test = (np.flatnonzero(splits[chosen] == s) for s in ("train", "dev", "test"))
        note = ""
        if language in uncut:
            train, test = train[~is_held[groups[chosen]]], train[is_held[groups[chosen]]]
            note = f"{len(test):,} of its {len(chosen):,} examples are held out"
        elif not len(test):
            dev, test, note = test, dev, "its dev split is the test, and chooses nothing"
        texts = [rows[i].text for i in chosen]
        languages[language] = Examples(
            texts, labels[chosen], places[chosen], groups[chosen], train, dev, test, note
        )
    return Task(name, names, languages, frozenset(unpaired))


def _number_labels(labels: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Return each label's commonest spelling, in order, and the number of every spelling."""
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(labels).items():
        spellings[label_form(label)][label] += count
    # Numbers sort as numbers, so that a saved classifier's class 10 is the label 10.
    forms = sorted(spellings, key=lambda form: (len(form) if form.isdecimal() else 20, form))
    number = {label: i for i, form in enumerate(forms) for label in spellings[form]}
    return [spellings[form].most_common(1)[0][0] for form in forms], number


def _by_id(
    rows: Sequence[Row], first: dict[str, list[int]], second: dict[str, list[int]], labels: Indices
) -> list[tuple[int, int]]:
    """Pair two languages' rows that have one id: in any split, unless ids restart in each."""
    for kept in (("train", "dev", "test"), ("train",)):
        sides = [[i for split in kept for i in one[split] if rows[i].id] for one in (first, second)]
        left, right = ({rows[i].id: i for i in side} for side in sides)
        pairs = [(index, right[name]) for name, index in left.items() if name in right]
        if len(left) + len(right) == sum(map(len, sides)) and _labels_agree(pairs, labels):
            return pairs
    return []


def _by_place(first: list[int], second: list[int], labels: Indices) -> list[tuple[int, int]]:
    pairs = list(zip(first, second, strict=False))
    return pairs if len(first) == len(second) and _labels_agree(pairs, labels) else []


def _labels_agree(pairs: Sequence[tuple[int, int]], labels: Indices) -> bool:
    return all(labels[a] == labels[b] or min(labels[a], labels[b]) < 0 for a, b in pairs)


def _groups(rows: Sequence[Row], links: Sequence[tuple[int, int]]) -> Indices:
    """Number the rows so that copies, and rows that are linked, share a number."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first: dict[int, int] = {}
    keys = copy_keys(row.text for row in rows)
    copies = [(i, first.setdefault(key, i)) for i, key in enumerate(keys) if rows[i].text]
    ends = np.array([*copies, *links]).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(rows), len(rows)))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _hold_out(groups: Indices, labels: Indices, share: float, seed: int) -> NDArray[np.bool_]:
    """Tell which examples to hold out: `share` of each label's groups, each group whole."""
    by_label = defaultdict(list)
    for index in np.sort(np.unique(groups, return_index=True)[1]):
        by_label[labels[index]].append(groups[index])
    random, held = np.random.default_rng(seed), []
    for own in by_label.values():
        count = min(max(1, round(share * len(own))), len(own) - 1)
        held += [own[chosen] for chosen in random.permutation(len(own))[:count]]
    return np.isin(groups, held)


def _check(task: Task, place: str) -> None:
    if len(task.labels) > MAX_LABELS:
        raise InputError(
            f"{place}: the task {task.name!r} has {len(task.labels):,} labels, and the limit is "
            f"{MAX_LABELS:,}. Check label_key."
        )
    if not task.sources():
        raise InputError(
            f"{place}: the task {task.name!r} has no training example. Add its training file, "
            "named alike with `train` as the split, or take the split out of the name."
        )
    for source in task.sources():
        examples = task.languages[source]
        where = f"{place}: in the task {task.name!r} ({source})"
        known = set(examples.labels[examples.train].tolist())
        if len(known) < 2:
            raise InputError(
                f"{where}, every training label is {task.labels[known.pop()][:40]!r}. "
                "A task needs two or more; check label_key."
            )
        if not len(examples.test) or len(known) > max(10, len(examples.train) / 2):
            raise InputError(
                f"{where}, {len(examples.train):,} training examples have {len(known):,} labels. "
                "Each label needs several different texts; add some, or check label_key."
            )
        if source not in dict(task.targets(source)):
            raise InputError(
                f"{where}, no test label occurs in training: they start "
                f"{task.labels[examples.labels[examples.test[0]]][:40]!r} and "
                f"{task.labels[min(known)][:40]!r}. Use the same labels in both splits."
            )
