"""Gather labelled rows into tasks, with a train, dev and test split in each language."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Leaks, copy_keys, leaks_in_texts
from nawah_lib.evaluate.files import UNKNOWN_LANGUAGE, identify_all, language_code, names_a_language
from nawah_lib.evaluate.kinds import Answer, Kind
from nawah_lib.evaluate.labels import read_labels
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.rows import MAX_LABELS, Row, loose_form, read_rows
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn

Indices = NDArray[np.int64]
DEV_SHARE = 0.2  # Of the training split, where there is no dev split to choose on
JOINT = "+"  # Joins the names of languages that are trained on together


@dataclass(frozen=True)
class Examples:
    """One language's splits. They index the whole task's arrays, which come before them."""

    texts: list[str]
    labels: Indices  # All 0 unless an example has exactly one
    places: Indices  # From 0, among the rows that the files give its language and split
    groups: Indices  # Copies, translations and the rows of one `group_key` share a number.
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
    """Labelled examples of one kind. A further test set counts as a language with tests only."""

    name: str
    kind: Kind
    labels: list[str]
    rows: list[Row]
    answers: list[Answer]  # Of each row
    languages: dict[str, Examples]
    # Each (source, target) where the test was split from rows that may translate the source's
    unpaired: frozenset[tuple[str, str]] = frozenset()
    joint: bool = False

    def taught(self) -> list[str]:
        """Name the languages that can be trained on."""
        return [name for name, examples in self.languages.items() if len(examples.train)]

    def sources(self) -> list[str]:
        """Name what each model is trained on: a language, or all of them."""
        return [JOINT.join(self.taught())] if self.joint else self.taught()

    def folder_name(self, source: str = "") -> str:
        """Name the folder of the classifier that is trained on a source, or jointly on all."""
        return re.sub(r"[^\w-]+", "-", self.name if self.joint else f"{self.name}-{source}")

    def training(self, source: str) -> Examples:
        """Return the train and dev splits of a source."""
        if source in self.languages:
            return self.languages[source]
        own = [self.languages[name] for name in self.taught()]
        train, dev = np.concatenate([e.train for e in own]), np.concatenate([e.dev for e in own])
        return replace(own[0], train=train, dev=dev, test=train[:0])

    def labels_in(self, chosen: Indices) -> set[int]:
        """Return the labels that some examples have."""
        return {label for i in chosen for label in self.answers[i]}

    def written(self, example: int) -> str:
        """Write an example's right answer as a cell."""
        return self.kind.separator.join(self.labels[label] for label in self.answers[example])

    def targets(self, source: str) -> Iterator[tuple[str, Examples]]:
        """Yield the languages on which a model trained in `source` is tested."""
        known = self.labels_in(self.training(source).train)
        for name, examples in self.languages.items():
            if known & self.labels_in(examples.test):
                yield name, examples

    def leaks(self, source: str, target: str) -> Leaks:
        """Find the test rows of `target` whose text or group the training split of `source` has."""
        taught, tested = self.training(source), self.languages[target]
        repeated = leaks_in_texts(
            (tested.texts[i] for i in tested.test), (taught.texts[i] for i in taught.train)
        )
        translated = np.isin(tested.groups[tested.test], taught.groups[taught.train])
        return Leaks(repeated.leaked | translated)

    def asked(self, source: str, target: str) -> str:
        """Name the language of the texts that a test asks about."""
        return target

    def may_leak(self, source: str, target: str) -> bool:
        """Tell whether training may hold translations of the test that could not be found."""
        return any((one, target) in self.unpaired for one in [source, *source.split(JOINT)])

    def remark(self) -> None:
        """Say where a test split was made, and warn of what would make the scores mislead."""
        for language, examples in self.languages.items():
            if examples.note:
                say(f"{self.name} ({language}) has no labelled test split: {examples.note}.")
        for source in self.sources():
            known, targets = self.labels_in(self.training(source).train), dict(self.targets(source))
            for target, tested in self.languages.items():
                title = f"{self.name} ({source if source == target else f'{source} → {target}'})"
                if target not in targets:
                    warn(f"{title}: the two languages share no label, so transfer is left out.")
                    continue
                new = sorted(self.labels_in(tested.test) - known)
                if names := [self.labels[i][:40] for i in new[:5]]:
                    warn(f"{title}: test labels absent from training count as mistakes: {names}.")
                if (leaks := self.leaks(source, target)).count:
                    warn(f"{title}: {leaks.describe('test texts', 'the training split')}")
                if self.may_leak(source, target):
                    advice = "If the rows are translations, pair them with an `id` column."
                    warn(f"{title}: transfer may leak, since the rows do not pair. {advice}")


def load_tasks(
    files: Sequence[str],
    *,
    tests: Mapping[str, Sequence[str]] | None = None,
    joint: bool = False,
    text_key: str = "",
    pair_key: str = "",
    label_key: str = "",
    label_separator: str = "auto",
    encoding: str = "auto",
    test_share: float = 0.2,
    seed: int = 0,
    **more: str,
) -> list[Task]:
    """Read and check the files, and those of further `tests`. A column outranks a file's name.

    `TaskOptions` describes the arguments from `text_key` to `encoding`, and those of `more`.
    """
    keys = {"text_key": text_key, "pair_key": pair_key, "label_key": label_key}
    options = TaskOptions(**keys, label_separator=label_separator, encoding=encoding, **more)
    rows: dict[PurePosixPath, list[Row]] = defaultdict(list)
    for path, named in zip(files, identify_all(files), strict=True):
        for row in read_rows(path, options, named.split == "test"):
            language = row.language or named.language or UNKNOWN_LANGUAGE
            split = row.split or named.split or "train"
            rows[named.task].append(row._replace(language=language, split=split))
    trained = [key for key, own in rows.items() if any(row.split == "train" for row in own)]
    for key in [key for key in rows if key not in trained]:
        own = rows.pop(key)
        if not (host := _host(key, trained)):
            raise InputError(
                f"{own[0].file}: its task has no training example. Add its training file, named "
                "alike with `train` as the split, or take the split out of the name."
            )
        name = key.parent.name if key.name == host.name else key.name
        name = name.removeprefix(f"{host.name}-")
        several = len({row.language for row in own}) > 1
        _add_test(rows[host], own, [f"{name}-{row.language}" if several else name for row in own])
    for name, paths in (tests or {}).items():
        # A file that has a split column may hold training rows too.
        read = [row for path in paths for row in read_rows(path, options, is_test=True)]
        own = [row._replace(split="test") for row in read if row.split in ("", "test")]
        labels = {loose_form(row.label) for row in own if row.is_whole}
        alike = [key for key in rows if labels & {loose_form(row.label) for row in rows[key]}]
        fitting = alike or trained
        host = fitting[0] if len(fitting) == 1 else _host(identify_all(paths)[0].task, fitting)
        if not own or not host:
            raise InputError(
                f"{paths[0]}: the test {name!r} fits no one task. Give it test rows with a task's "
                "labels and, among several tasks, start its file's name with that task's."
            )
        _add_test(rows[host], own, [name] * len(own))
    names = {key: short_name(key, trained) for key in trained}
    tasks = [_task(names[key], _unhidden(rows[key]), options, test_share, seed) for key in trained]
    return [replace(_checked(task), joint=joint) for task in tasks]


def _host(test: PurePosixPath, tasks: Sequence[PurePosixPath]) -> PurePosixPath | None:
    """Find the task that a test set lies inside, or else the one whose name starts its own."""
    inside = [task for task in tasks if task in test.parents]
    named = [task for task in tasks if f"{test.name}-".startswith(f"{task.name}-")]
    beside = [task for task in named if task.parent in test.parents]
    found = inside or beside or (named if len(named) == 1 else [])
    return max(found, key=lambda task: len(str(task)), default=None)


def _add_test(rows: list[Row], test: Sequence[Row], names: Sequence[str]) -> None:
    names = [language_code(name) if names_a_language(name) else name for name in names]
    if taken := set(names) & {row.language for row in rows if row.split == "test"}:
        cause = f"its task has a test named {taken.pop()!r} already"
        raise InputError(f"{test[0].file}: {cause}. Give it another name.")
    rows += [row._replace(language=name) for row, name in zip(test, names, strict=True)]


def _unhidden(rows: list[Row]) -> list[Row]:
    """Leave out a test whose labels are all -1, which is how the Hub's data sets hide them."""
    gaps = {"", "-1"} - {loose_form(r.label) for r in rows if r.split == "train" and r.label}
    shown = {r.language for r in rows if r.split == "test" and loose_form(r.label) not in gaps}
    hidden = {r.language: r.file for r in rows if r.split == "test" and r.language not in shown}
    for path in dict.fromkeys(hidden.values()):
        warn(f"{path}: every test label is -1 or empty, so those rows are left out.")
    return [row for row in rows if row.split != "test" or row.language in shown]


def short_name(task: PurePosixPath, tasks: Sequence[PurePosixPath]) -> str:
    """Return as much of a path's end as tells it from the others."""
    for length in range(1, len(task.parts)):
        if sum(other.parts[-length:] == task.parts[-length:] for other in tasks) == 1:
            return "/".join(task.parts[-length:])
    return str(task)


def _task(name: str, rows: list[Row], options: TaskOptions, test_share: float, seed: int) -> Task:
    rows = sorted(rows, key=lambda row: row.language)
    whole = np.array([row.is_whole for row in rows])
    kind, names, answers = read_labels([row for row in rows if row.is_whole], options)
    # Translations have the same labels, but not the same tags.
    number = {answer: i for i, answer in enumerate(sorted(set(answers.values())))}
    of_cell = {cell: number[answer] for cell, answer in answers.items()}
    labels = np.array([of_cell.get(row.label, -1) if row.columns else 0 for row in rows])
    strata = labels * (kind.name in ("single", "pair"))
    given: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    places = np.zeros(len(rows), np.int64)
    for index, row in enumerate(rows):
        places[index] = len(given[row.language][row.split])
        given[row.language][row.split].append(index)
    spoken = np.array([row.language for row in rows])
    splits = np.array([row.split for row in rows])
    own = {one: np.flatnonzero(whole & (spoken == one)) for one in given}
    own = {language: chosen for language, chosen in own.items() if len(chosen)}
    unsplit = [language for language in own if (splits[own[language]] == "train").all()]

    links, unpaired = [], set()
    for first, second in combinations(own, 2):
        pairs = _by_id(rows, given[first], given[second], labels)
        sure = bool(pairs)
        if not pairs:
            links += _by_place(given[first]["dev"], given[second]["dev"], labels)
            pairs = _by_place(given[first]["train"], given[second]["train"], labels)
            # In files sorted by label the labels agree at each place, however the texts lie.
            order = labels[[a for a, _ in pairs]]
            sure = int(np.count_nonzero(np.diff(order))) >= len(set(order)) > 0
        links += pairs
        if not sure:
            unpaired |= {(a, b) for a, b in [(first, second), (second, first)] if b in unsplit}
    firsts: dict[str, int] = {}
    links += [(i, firsts.setdefault(row.group, i)) for i, row in enumerate(rows) if row.group]
    copies = zip(copy_keys(row.text for row in rows), rows, strict=True)
    groups = group_numbers([key if row.text else object() for key, row in copies], links)

    # A group is decided once, in the first language that has it, so translations stay together.
    decided = np.zeros(groups.max() + 1, bool)
    is_held = decided.copy()
    for language in unsplit:
        new = own[language][~decided[groups[own[language]]]]
        is_held[groups[new]] = _hold_out(groups[new], strata[new], test_share, seed)
        decided[groups[new]] = True

    kept, languages = [row for row in rows if row.is_whole], {}
    shared = [row.text for row in kept], strata[whole], places[whole], groups[whole]
    for language, chosen in own.items():
        among_kept = np.cumsum(whole)[chosen] - 1
        train, dev, test = (among_kept[splits[chosen] == s] for s in ("train", "dev", "test"))
        note = ""
        if language in unsplit:
            train, test = train[~is_held[groups[chosen]]], train[is_held[groups[chosen]]]
            note = f"{len(test):,} of its {len(chosen):,} examples are held out"
        elif not len(test):
            dev, test, note = test, dev, "its dev split is the test, and chooses nothing"
        languages[language] = Examples(*shared, train, dev, test, note)
    # A dev row that repeats or translates a test row would let a test label choose and calibrate.
    tested = groups[whole][np.concatenate([one.test for one in languages.values()])]
    for language, one in languages.items():
        languages[language] = replace(one, dev=one.dev[~np.isin(one.groups[one.dev], tested)])
    answered = [answers[row.label] for row in kept]
    return Task(name, kind, names, kept, answered, languages, frozenset(unpaired))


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


def group_numbers(keys: Sequence[Hashable], links: Iterable[tuple[int, int]]) -> Indices:
    """Number rows so that those with one key, and those that are linked, share a number."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first: dict[Hashable, int] = {}
    ends = np.array([*((i, first.setdefault(key, i)) for i, key in enumerate(keys)), *links]).T
    graph = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(len(keys), len(keys)))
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


def _checked(task: Task) -> Task:
    """Return a task, unless its labels cannot be learnt or tested."""
    for source in task.sources():
        examples = task.languages[source]
        known = task.labels_in(examples.train)
        given = sum(len(task.answers[i]) for i in examples.train)
        learnable = 2 <= len(known) <= max(10, given / 2) and len(task.labels) <= MAX_LABELS
        if not learnable or not len(examples.test):
            keys = "label_key and group_key" if any(r.group for r in task.rows) else "label_key"
            raise InputError(
                f"{task.rows[examples.train[0]].file}: {len(examples.train):,} training examples "
                f"have {len(known):,} labels, such as {task.written(examples.train[0])[:40]!r}. A "
                f"task needs 2 to {MAX_LABELS:,}, each with several texts. Check {keys}."
            )
    tested = {name for source in task.sources() for name, _ in task.targets(source)}
    for name, examples in task.languages.items():
        if name not in (dict(task.targets(name)) if len(examples.train) else tested):
            file = task.rows[examples.test[0]].file
            raise InputError(f"{file}: no test label occurs in training. Use the task's labels.")
    return task
