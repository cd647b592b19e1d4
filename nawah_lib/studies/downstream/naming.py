"""Read a file's task, language and split from its name and its folders."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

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
