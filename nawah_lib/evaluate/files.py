"""Find task files, and tell from their paths what they hold."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple
from unicodedata import normalize

from nawah_lib.corpus import formats
from nawah_lib.corpus.conll import CONLL
from nawah_lib.corpus.fields import SPLITS, USUAL_SPLITS
from nawah_lib.corpus.formats import FORMATS, Patterns, extension
from nawah_lib.runs.addresses import redact

UNKNOWN_LANGUAGE = "und"  # ISO 639's code for "undetermined"

_OURS = {
    **dict.fromkeys(("ar", "ara", "arb", "arabic", "arb_arab", "ara_arab", "العربية"), "ar"),
    **dict.fromkeys(("en", "eng", "english", "eng_latn", "الإنجليزية"), "en"),
}
_CODES = re.compile(
    "af|am|az|bg|bn|ca|cs|da|de|el|es|et|eu|fa|fi|fr|gu|ha|he|hi|hr|hu|hy|id|it|ja|ka|kk|ko|ku|lt|"
    "lv|ml|mr|ms|mt|ne|nl|no|pa|pl|ps|pt|ro|ru|sk|sl|so|sq|sr|sv|sw|ta|te|th|tl|tr|uk|ur|uz|vi|yo|zh"
)
LANGUAGE_NAMES = [*_OURS, *_CODES.pattern.split("|")]
_WITH_SCRIPT = "[a-z]{3}_(?:arab|latn|cyrl|deva|hebr|grek|han[st]|jpan|hang|ethi|beng|thai)"
_WORD = re.compile(rf"{_WITH_SCRIPT}(?![a-z])|h[eo]ld[-_]out(?![a-z])|[^-_.\s]+", re.IGNORECASE)
_ENDINGS = re.compile(
    rf"({'|'.join(map(re.escape, [*FORMATS, *CONLL]))})*({formats.COMPRESSED})?$", re.IGNORECASE
)
_SAVED_SHARD = re.compile(r"^data-\d+-of-\d+$")  # As `save_to_disk` names them
# A data set's folder also holds notes and lists of labels, so tables outrank the other files.
_TABLES = {
    ending for ending, kind in FORMATS.items() if kind not in ("json", "text", *formats.ARCHIVES)
}
_RANKS = [{*_TABLES, *CONLL}, FORMATS.keys() - {".md"}]


def task_files(patterns: Patterns) -> list[str]:
    """List the files that paths, folders and globs name, each once. Print those skipped."""
    files: dict[str, None] = {}
    listed = list(formats.matches(patterns))
    for found in listed:
        data = [file for file in found if not formats.is_companion(file)] or found
        ranked = ([file for file in data if extension(file) in rank] for rank in _RANKS)
        files |= dict.fromkeys(next(filter(None, ranked), data))
    formats.report_skipped([file for found in listed for file in found if file not in files])
    return list(files)


class Identity(NamedTuple):
    """What a path says of its rows. An empty language or split means that it says nothing."""

    task: PurePosixPath
    """The task's name under the folder that holds it, so that namesakes stay apart."""
    language: str
    split: str


def language_code(name: str) -> str:
    """Return one spelling for a language's name or code."""
    return _OURS.get(normalize("NFC", name.lower()), name.lower())


def names_a_language(word: str) -> bool:
    """Tell whether a word is a language's code, or the name of one of ours."""
    return language_code(word) in LANGUAGE_NAMES or bool(re.fullmatch(_WITH_SCRIPT, word.lower()))


def identify_all(paths: Sequence[str]) -> list[Identity]:
    """Identify files. A word such as `eval` is a split only where its task has a training file."""
    usual, every = (_identify_together(paths, splits) for splits in (USUAL_SPLITS, SPLITS))
    trained = {one.task for one in every if one.split in ("", "train")}
    return [one if one.task in trained else other for one, other in zip(every, usual, strict=True)]


def _identify_together(paths: Sequence[str], splits: Mapping[str, str]) -> list[Identity]:
    """Identify files together, to tell a data set's folders from those that it lies in.

    A folder called `dev`, `test` or `hr` says nothing if it holds all of a task's files, and
    those of the training split beside it.
    """
    named = [identify(path, splits=splits) for path in paths]
    folders, trained = defaultdict(set), defaultdict(set)
    for path, one in zip(paths, named, strict=True):
        folders[one.task].add(folder := PurePosixPath(redact(path).replace("\\", "/")).parent)
        for home in (one.task, one.task.parent) if one.split == "train" else ():
            trained[home].add(folder)
    for task in folders.keys() - {one.task for one in named if one.split in ("", "train")}:
        folders[task] |= trained[task.parent]
    shared = {
        task: next((f for f in (min(own), *min(own).parents) if all(_in(o, f) for o in own)), None)
        for task, own in folders.items()
    }
    return [identify(x, shared[one.task], splits) for x, one in zip(paths, named, strict=True)]


def _in(path: PurePath | None, folder: PurePath) -> bool:
    return path is not None and path.is_relative_to(folder)


def identify(
    path: str, shared: PurePosixPath | None = None, splits: Mapping[str, str] = USUAL_SPLITS
) -> Identity:
    """Take `sib200-ar-train.tsv`, `sib200/arb_Arab/train.tsv` and their like apart.

    `shared` is the folder that holds all the files of this one's task.
    """
    file = PurePosixPath(redact(path).replace("\\", "/"))
    name, language, split = _parse(_SAVED_SHARD.sub("", _ENDINGS.sub("", file.name)), splits)
    folder = file.parent
    while folder.name:
        folder_name, folder_language, folder_split = _parse(folder.name, splits)
        if _in(shared, folder):
            # Where the files have no name, as in reviews/fr/train.csv, two letters are a language.
            named = not name and not _in(Path.cwd(), folder)
            doubtful = _CODES.fullmatch(folder_language) and not named
            if doubtful or folder_split in ("dev", "test"):
                folder_name, folder_language, folder_split = folder.name, "", ""
        if name and folder_name:
            break
        name = name or folder_name
        language, split = language or folder_language, split or folder_split
        folder = folder.parent
        if folder_name:
            break
    return Identity(folder / (name or "task"), language, split)


def _parse(stem: str, splits: Mapping[str, str]) -> tuple[str, str, str]:
    shard = rf"(?i)({'|'.join(splits)})[-_.]?\d+(-of-\d+(-[0-9a-f]+)?)?$"
    words = _WORD.findall(re.sub(shard, r"\1", stem))
    split = next((word for word in reversed(words) if word.lower() in splits), "")
    if split:
        words.remove(split)
    # Two letters that open a longer name are more often a word, as in "it-tickets".
    possible = [word for word in words[:-1] if not _CODES.fullmatch(word.lower())] + words[-1:]
    language = next(filter(names_a_language, reversed(possible)), "")
    if language:
        words.remove(language)
    return "-".join(words), language_code(language), splits.get(split.lower(), "")
