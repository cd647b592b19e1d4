"""The segmentation that 01 and 07 steer by: lexicon files, or a model that is cached in the run."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.corpus.options import Encoding, ReadOptions
from nawah_lib.runs.code import current_code, other_code
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.files import portable, resolve, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import cores
from nawah_lib.runs.publish import is_intact, publishing
from nawah_lib.runs.settings import Locations, Settings, as_list
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.lexicon import Lexicon, plain_words, read_lexicon, write_lexicon

MORFESSOR, SUPERVISED = "morfessor", "supervised"
_RESULT = "segmentation"
_CHUNK = 50_000


def _files(value: Any) -> Any:
    """Let language -> files stand for all the files, since a word shows its language itself."""
    if isinstance(value, Mapping):
        return [file for files in value.values() for file in as_list(files)]
    return value


def _segmentation(value: Any) -> str | list[str]:
    names = [str(name) for name in as_list(_files(value))]
    if (lower := [name.lower() for name in names] or [MORFESSOR]) in ([MORFESSOR], [SUPERVISED]):
        return lower[0]
    return [resolve(name) for name in names]


def _stored(value: str | list[str]) -> str | list[str]:
    return value if isinstance(value, str) else [portable(name) for name in value]


class SegmentOptions(Settings):
    """Which segmenter to use."""

    segmentation: Annotated[
        str | list[str], BeforeValidator(_segmentation), PlainSerializer(_stored, when_used="json")
    ] = Field(
        MORFESSOR,
        description="morfessor, supervised, or lexicon files: a word, a tab and its morphs a line",
    )
    annotations: Annotated[Locations, BeforeValidator(_files)] = Field(
        [], description="Lexicon files that teach Morfessor, or the supervised segmenter"
    )
    morfessor_types: int = Field(
        50_000,
        ge=1,
        description="How many of each script's most frequent words Morfessor learns from",
    )
    encoding: Encoding = Field("auto", description=ReadOptions.fields()["encoding"].description)

    @property
    def learns_segmentation(self) -> bool:
        """Whether a model segments the words, so that they need not be listed."""
        return isinstance(self.segmentation, str)

    @model_validator(mode="after")
    def _check_annotations(self) -> Self:
        if self.segmentation == SUPERVISED and not self.annotations:
            raise ValueError(
                "segmentation is supervised, which learns from annotations alone. "
                "Name lexicon files in annotations, or set segmentation to morfessor."
            )
        if self.annotations and not self.learns_segmentation:
            raise ValueError(
                "annotations teach Morfessor, but segmentation names a lexicon. "
                "Set segmentation to morfessor, or list the annotations among its files."
            )
        return self

    def segmentation_files(self) -> list[str]:
        """Return the files whose words steer the training: the lexicons, or the annotations."""
        return self.annotations if isinstance(self.segmentation, str) else self.segmentation


class Segmenter:
    """Reads and checks the user's files at once, and does the long work only in `segment`."""

    def __init__(self, options: SegmentOptions, cache: Path, seed: int, workers: int = 0) -> None:
        self._options, self._cache, self._seed, self._workers = options, cache, seed, workers
        self._supervised = options.segmentation == SUPERVISED
        self.annotations = read_lexicon(options.segmentation_files(), options.encoding)
        """The words that the user segmented, which steer as they are."""

    def segment(self, dictionary: Mapping[str, int], also: Iterable[str] = ()) -> Lexicon:
        """Return morphs for the dictionary's words, as far as this segmenter has them.

        The plain words `also` are segmented too, but nothing is learnt from them.
        """
        if not self._options.learns_segmentation:
            return self.annotations
        from nawah_lib.tokenizer import morphs  # Settings are read without Morfessor and joblib.

        search = morphs.classified_boundaries if self._supervised else morphs.viterbi_boundaries
        types, workers = self._options.morfessor_types, self._workers or cores()
        identity: list[object] = [sorted(dictionary.items()), sorted(self.annotations.items())]
        identity += [] if self._supervised else [types, self._seed]
        folder = self._cache / f"{self._options.segmentation}-{fingerprint_value(identity)}"
        if cached := _read_cache(folder):
            say(f"Using the segmentation in {portable(folder)}.")
            costs, lexicon = cached
        else:
            words = plain_words(Words.pack(dictionary))
            if self._supervised:
                costs = morphs.learn_boundaries(self.annotations)
            else:
                counts = zip(words, dictionary.values(), strict=True)
                costs = morphs.learn_morphs(counts, self.annotations, types, self._seed, workers)
            words, lexicon = sorted(set(words)), {}
            with Progress("Segmenting", len(words), "words") as progress:
                for start in range(0, len(words), _CHUNK):
                    chunk = words[start : start + _CHUNK]
                    lexicon |= morphs.segment_words(chunk, costs, search)
                    progress.advance(len(chunk))
            record = {"format_version": 1, "library": current_code()["library"], "costs": costs}
            with publishing(folder, _RESULT) as partial:
                write_lexicon(partial / "lexicon.tsv", lexicon | self.annotations)
                write_json(partial / "model.json", record)
        return {**morphs.segment_words(also, costs, search), **lexicon, **self.annotations}


def _read_cache(folder: Path) -> tuple[dict[str, Any], dict[str, tuple[str, ...]]] | None:
    """Return the costs and the lexicon, unless they are missing, edited or made by other code."""
    if not is_intact(folder, _RESULT):
        return None
    record = json.loads((folder / "model.json").read_bytes())
    if other_code([record]):
        return None
    # The file is as we wrote it, and may have millions of lines, so none is checked.
    with (folder / "lexicon.tsv").open(encoding="utf-8") as file:
        return record["costs"], {word: tuple(morphs) for word, *morphs in map(str.split, file)}
