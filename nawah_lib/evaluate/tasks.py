"""Read labelled files, and gather them into tasks with a train, dev and test split by language."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nawah_lib.corpus.options import ReadOptions, find_key
from nawah_lib.corpus.read import records
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn

SPLITS = {
    **dict.fromkeys(("train", "training", "trainset", "تدريب"), "train"),
    **dict.fromkeys(("dev", "development", "val", "valid", "validation", "تحقق"), "dev"),
    **dict.fromkeys(("test", "testing", "testset", "اختبار"), "test"),
}
UNKNOWN_LANGUAGE = "und"  # ISO 639's code for "undetermined"

_OURS = {
    **dict.fromkeys(("ar", "ara", "arb", "arabic", "arb_arab", "ara_arab", "العربية"), "ar"),
    **dict.fromkeys(("en", "eng", "english", "eng_latn", "الإنجليزية"), "en"),
}
_CODES = re.compile(
    "af|am|az|bg|bn|ca|cs|da|de|el|es|et|eu|fa|fi|fr|gu|ha|he|hi|hr|hu|hy|id|it|ja|ka|kk|ko|ku|lt|"
    "lv|ml|mr|ms|mt|ne|nl|no|pa|pl|ps|pt|ro|ru|sk|sl|so|sq|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh"
)
_WITH_SCRIPT = "[a-z]{3}_(?:arab|latn|cyrl|deva|hebr|grek|han[st]|jpan|hang|ethi|beng|thai)"
_WORD = re.compile(rf"{_WITH_SCRIPT}(?![a-z])|[^-_.\s]+", re.IGNORECASE)
_ENDINGS = re.compile(
    r"(\.(csv|tsv|tab|txt|jsonl|ndjson|json|parquet|gz|bz2|xz|zst|zip))+$", re.IGNORECASE
)
_SHARD = re.compile(rf"({'|'.join(SPLITS)})[-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?$", re.IGNORECASE)


class Identity(NamedTuple):
    """What a path says of its rows. An empty language or split means that it says nothing."""

    task: PurePosixPath
    """The task's name under the folder that holds it, so that namesakes stay apart."""
    language: str
    split: str


def language_code(name: str) -> str:
    """Return one spelling for a language's name or code."""
    return _OURS.get(name.lower(), name.lower())


def identify(path: str) -> Identity:
    """Take `sib200-ar-train.tsv`, `sib200/arb_Arab/train.tsv` and their like apart."""
    file = PurePosixPath(path.replace("\\", "/"))
    name, language, split = _parse(_ENDINGS.sub("", file.name))
    folder = file.parent
    while folder.name:
        folder_name, folder_language, folder_split = _parse(folder.name)
        if name and folder_name:
            break
        name = name or folder_name
        language, split = language or folder_language, split or folder_split
        folder = folder.parent
        if folder_name:
            break
    return Identity(folder / (name or "task"), language, split)


def _parse(stem: str) -> tuple[str, str, str]:
    words = _WORD.findall(_SHARD.sub(r"\1", stem))
    split = next((word for word in reversed(words) if word.lower() in SPLITS), "")
    if split:
        words.remove(split)
    # Two letters that open a longer name are more often a word, as in "it-tickets".
    language = next(
        (
            word
            for word in reversed(words)
            if word.lower() in _OURS
            or re.fullmatch(_WITH_SCRIPT, word.lower())
            or (_CODES.fullmatch(word.lower()) and word == words[-1])
        ),
        "",
    )
    if language:
        words.remove(language)
    return "-".join(words), language_code(language), SPLITS.get(split.lower(), "")


# In each list the first name settles the matter; two of the others in one file are ambiguous.
_TEXT_KEYS = (
    *("text", "sentence", "content", "review", "tweet", "document", "passage", "body"),
    *("comment", "message", "utterance", "النص", "نص"),
)
_LABEL_KEYS = (
    *("label", "labels", "category", "topic", "class", "sentiment", "polarity", "intent"),
    *("target", "dialect", "التصنيف", "تصنيف", "الفئة", "فئة", "الموضوع"),
)
_LANGUAGE_KEYS = ("language", "lang", "اللغة")


class Row(NamedTuple):
    """One example. Its language and split are empty unless the file has such a column."""

    text: str
    label: str
    language: str
    split: str


def read_rows(path: str, settings: DownstreamSettings) -> list[Row]:
    """Return a file's examples. Those with an empty text or label are left out with a warning."""
    options = _read_options(path, settings)
    found = list(records(path, options))
    names = list(dict.fromkeys(name for _, record in found for name in record))
    _column(path, names, settings.text_key, _TEXT_KEYS, "text")
    label_key = _column(path, names, settings.label_key, _LABEL_KEYS, "label")
    if label_key.casefold() == options.text_key.casefold():
        raise InputError(f"{path}: {label_key!r} cannot be both text and label. Set label_key.")
    # Where the task is to name the language, that column does not divide it.
    language_key = next(
        (k for k in _LANGUAGE_KEYS if find_key(names, k) not in (None, label_key)), ""
    )
    split_key = "" if label_key.casefold() == "split" else "split"
    rows, lines, empty = [], [], []
    for line, record in found:
        place = f"{path}, line {line}"
        text, label, language, split = (
            _cell(record, key, place)
            for key in (options.text_key, label_key, language_key, split_key)
        )
        if not (text and label):
            empty.append(line)
        elif (text, label) == (find_key(names, options.text_key), label_key):
            continue  # Files joined end to end repeat their header.
        elif split and split.lower() not in SPLITS:
            raise InputError(f"{place}: the split is {split[:40]!r}. Use train, dev or test.")
        else:
            rows.append(Row(text, label, language_code(language), SPLITS.get(split.lower(), "")))
            lines.append(line)
    for column in ("language", "split"):
        given = [bool(getattr(row, column)) for row in rows]
        if any(given) and not all(given):
            line = lines[given.index(False)]
            raise InputError(
                f"{path}, line {line}: no {column}, though other rows have one. Add it."
            )
    if not rows:
        raise InputError(f"{path}: no row has both a text and a label in {label_key!r}. Add some.")
    if empty:
        warn(
            f"{path}: left out {len(empty):,} of {len(found):,} rows for an empty text or label, "
            f"the first at line {empty[0]}."
        )
    return rows


def _read_options(path: str, settings: DownstreamSettings) -> ReadOptions:
    """Find the text column. A table's header is the earliest line that names one."""
    starts: list[tuple[int, ReadOptions]] = []
    errors, names, first = [], [], 0
    for key in [settings.text_key] if settings.text_key else _TEXT_KEYS:
        options = ReadOptions(text_key=key, encoding=settings.encoding)
        try:
            line, record = next(records(path, options), (0, {}))
        except InputError as error:
            errors.append(error)
            continue
        names, first = list(record), line
        if find_key(names, key):
            starts.append((line, options))
            if line <= 2:
                break
    if starts:
        return min(starts, key=lambda start: start[0])[1]
    if names:
        raise _no_column(f"{path}, line {first}", names, settings.text_key, "text")
    # That a guessed name is absent says less than any other complaint.
    errors.sort(key=lambda error: "Set text_key" in str(error))
    if errors and ("Set text_key" not in str(errors[0]) or len(errors) in (1, len(_TEXT_KEYS))):
        raise errors[0]
    raise InputError(f"{path}: holds no example. Give it a header and labelled rows.")


def _column(path: str, names: Collection[str], given: str, usual: Sequence[str], role: str) -> str:
    matches = [name for key in ([given] if given else usual) if (name := find_key(names, key))]
    if not matches:
        raise _no_column(path, names, given, role)
    if len(matches) > 1 and not find_key(names, usual[0]):
        raise InputError(
            f"{path}: the {role} could be in {' or '.join(map(repr, matches))}. "
            f"Set {role}_key to the right one."
        )
    return matches[0]


def _no_column(path: str, names: Collection[str], given: str, role: str) -> InputError:
    what = f"field {given!r}" if given else f"{role} column"
    return InputError(
        f"{path}: no {what}; found {[name[:40] for name in names][:20]}. "
        f"Set {role}_key to the field that holds the {role}."
    )


def _cell(record: dict[str, Any], key: str, place: str) -> str:
    name = find_key(record, key) if key else None
    value = record[name] if name else None
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, list | dict):
        raise InputError(f"{place}: {name!r} holds several values. Give each row exactly one.")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    text = str(value).strip()
    if not text.isascii():
        # Half of an emoji, cut by a length limit, is valid JSON that no tokenizer accepts.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def label_form(label: str) -> str:
    """Return what is the same in all spellings of a label: `Sport` and `sport`, `1` and `1.0`."""
    form = "".join(
        c for c in unicodedata.normalize("NFKC", label) if unicodedata.category(c) != "Cf"
    )
    form = " ".join(form.casefold().split())
    whole = form.removesuffix(".0")
    return str(int(whole)) if whole.removeprefix("-").isdecimal() and len(whole) < 20 else form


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
