"""The embedded sample: model-written, model-labelled passages in Arabic and English.

It shows that the pipeline works, not how good a model is. Each line of a passage file is
`{"text", "topic", "split"}`; the test passages have files of their own, so that nothing
pretrains on them.
"""

from pathlib import Path

_FOLDER = Path(__file__).resolve().parent
_LANGUAGES = ("ar", "en")


def sample_corpora() -> dict[str, list[str]]:
    """Return language -> paths of the passages to pretrain on."""
    return {language: [str(_FOLDER / f"{language}.jsonl")] for language in _LANGUAGES}


def sample_tasks() -> list[str]:
    """Return the files of the topic task: each language's training and test passages."""
    return [
        str(_FOLDER / f"{language}{part}.jsonl")
        for language in _LANGUAGES
        for part in ("", "-test")
    ]


def sample_queries() -> list[str]:
    """Return the files of the help-desk task: short queries, each with its intent and its split."""
    return [str(_FOLDER / f"helpdesk-{language}.tsv") for language in _LANGUAGES]


def sample_journeys() -> list[str]:
    """Return the files of the journey task: requests whose words are tagged with their slots."""
    splits = ("train", "test")
    return [str(_FOLDER / f"journeys-{x}-{split}.conll") for x in _LANGUAGES for split in splits]


def sample_gold() -> dict[str, str]:
    """Return language -> path of its segmented words, one `word<TAB>morph morph` a line."""
    return {language: str(_FOLDER / f"{language}-gold.tsv") for language in _LANGUAGES}
