"""Gather labelled files into tasks, each with a train, dev and test split for each language."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.progress import say
from nawah_lib.studies.downstream.naming import UNKNOWN_LANGUAGE, identify
from nawah_lib.studies.downstream.rows import Row, label_form, read_rows
from nawah_lib.studies.downstream.settings import DownstreamSettings

Indices = NDArray[np.int64]
DEV_SHARE = 0.2  # Of the training split, where there is no dev split to choose on
_UNSEEN = re.compile("[\u064b-\u065f\u0670\u0640\u200b-\u200f\ufeff]")  # Vowels, tatweel, joiners


@dataclass(frozen=True)
class Examples:
    """All that a task has in one language. The splits index `texts` and `labels`."""

    texts: list[str]
    labels: Indices
    train: Indices
    dev: Indices
    test: Indices
    note: str = ""  # Where the test split came from, if not from the files

    def selection(self, seed: int) -> tuple[Indices, Indices]:
        """Return the examples to fit on and those to choose a hyperparameter on; none is a test."""
        if len(self.dev):
            return self.train, self.dev
        return hold_out(self.texts, self.labels, self.train, DEV_SHARE, seed)


@dataclass(frozen=True)
class Task:
    """A single-label classification task."""

    name: str
    labels: list[str]
    languages: dict[str, Examples]

    def sources(self) -> list[str]:
        """Name the languages that can be trained on."""
        return [name for name, examples in self.languages.items() if len(examples.train)]

    def targets(self, source: str) -> Iterator[tuple[str, Examples]]:
        """Yield the languages on which a model trained in `source` is tested."""
        known = self.languages[source].labels[self.languages[source].train]
        for name, examples in self.languages.items():
            if np.isin(examples.labels[examples.test], known).any():
                yield name, examples

    def overlap(self, source: str, target: str) -> list[str]:
        """Return the test texts of `target` that are also training texts of `source`."""
        taught, tested = self.languages[source], self.languages[target]
        seen = {_text_form(taught.texts[i]) for i in taught.train}
        return [tested.texts[i] for i in tested.test if _text_form(tested.texts[i]) in seen]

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
                if repeated := self.overlap(source, target):
                    warn(
                        f"{title}: {len(repeated):,} of {len(tested.test):,} test texts are also "
                        f"in the training split, which flatters the scores: {repeated[0][:60]!r}"
                    )


def _text_form(text: str) -> str:
    return " ".join(_UNSEEN.sub("", unicodedata.normalize("NFKC", text)).casefold().split())


def hold_out(
    texts: Sequence[str], labels: Indices, among: Indices, share: float, seed: int
) -> tuple[Indices, Indices]:
    """Divide `among` into kept and held examples, with `share` of each label's texts held.

    Copies of a text stay on one side. Only the order of the labels decides, so translations of
    one file are divided alike, and transfer never tests on what it was taught.
    """
    copies = defaultdict(list)
    for index in among:
        copies[_text_form(texts[index])].append(index)
    by_label = defaultdict(list)
    for group in copies.values():
        by_label[labels[group[0]]].append(group)
    random, held = np.random.default_rng(seed), []
    for groups in by_label.values():
        count = min(max(1, round(share * len(groups))), len(groups) - 1)
        held += [i for chosen in random.permutation(len(groups))[:count] for i in groups[chosen]]
    is_held = np.isin(among, held)
    return among[~is_held], among[is_held]


def load_tasks(files: Sequence[str], settings: DownstreamSettings, seed: int) -> list[Task]:
    """Read and check the files. A column outranks what the file's name says."""
    rows: dict[PurePosixPath, list[Row]] = defaultdict(list)
    paths: dict[PurePosixPath, list[str]] = defaultdict(list)
    for path in files:
        named = identify(path)
        paths[named.task].append(path)
        for row in read_rows(path, settings):
            language = row.language or named.language or UNKNOWN_LANGUAGE
            rows[named.task].append(row._replace(language=language, split=row.split or named.split))
    return [
        _task(_short_name(key, list(rows)), rows[key], paths[key], settings.test_share, seed)
        for key in rows
    ]


def _short_name(task: PurePosixPath, tasks: Sequence[PurePosixPath]) -> str:
    for length in range(1, len(task.parts)):
        if sum(other.parts[-length:] == task.parts[-length:] for other in tasks) == 1:
            return "/".join(task.parts[-length:])
    return str(task)


def _task(name: str, rows: list[Row], paths: list[str], test_share: float, seed: int) -> Task:
    place = paths[0] + (f" and {len(paths) - 1} more" if len(paths) > 1 else "")
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for label, count in Counter(row.label for row in rows).items():
        spellings[label_form(label)][label] += count
    # Numbers sort as numbers, so that a saved classifier's class 10 is the label 10.
    forms = sorted(spellings, key=lambda form: (len(form) if form.isdecimal() else 20, form))
    number = {label: i for i, form in enumerate(forms) for label in spellings[form]}
    languages = {}
    for language in sorted({row.language for row in rows}):
        own = [row for row in rows if row.language == language]
        labels = np.array([number[row.label] for row in own], dtype=np.int64)
        languages[language] = _split(own, labels, test_share, seed)
    task = Task(name, [spellings[form].most_common(1)[0][0] for form in forms], languages)
    _check(task, place)
    return task


def _split(rows: list[Row], labels: Indices, test_share: float, seed: int) -> Examples:
    texts, splits = [row.text for row in rows], np.array([row.split or "train" for row in rows])
    train, dev, test = (np.flatnonzero(splits == split) for split in ("train", "dev", "test"))
    note = ""
    if len(dev) and not len(test):
        note = "its dev split is the test, and chooses nothing"
        dev, test = test, dev
    elif not len(test):
        train, test = hold_out(texts, labels, train, test_share, seed)
        note = f"{len(test):,} of its {len(rows):,} examples are held out"
    return Examples(texts, labels, train, dev, test, note)


def _check(task: Task, place: str) -> None:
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
