"""The segmentation that 01 and 07 steer by: lexicon files, or a model that is cached in the run."""

import inspect
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainSerializer, model_validator

from nawah_lib.corpus.options import Encoding, ReadOptions
from nawah_lib.runs.files import portable, resolve, write_json
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import cores
from nawah_lib.runs.publish import is_intact, publishing
from nawah_lib.runs.settings import Locations, Settings, as_list
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.lexicon import (
    Lexicon,
    normal_lexicon,
    plain_words,
    read_lexicon,
    write_lexicon,
)

MORFESSOR, SUPERVISED = "morfessor", "supervised"


def _segmentation(value: Any) -> str | list[str]:
    names = [str(name) for name in as_list(value)]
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
    annotations: Locations = Field(
        [], description="Lexicon files that teach Morfessor, or the supervised segmenter"
    )
    morfessor_types: int = Field(
        50_000, ge=1, description="How many of each script's commonest words Morfessor learns from"
    )
    encoding: Encoding = Field("auto", description=ReadOptions.fields()["encoding"].description)

    @property
    def learns_segmentation(self) -> bool:
        """Whether a model segments the words, so that they need not be listed."""
        return isinstance(self.segmentation, str)

    @model_validator(mode="after")
    def _check_annotations(self) -> Self:
        if self.segmentation != MORFESSOR and bool(self.annotations) != self.learns_segmentation:
            raise ValueError(
                "annotations teach a model, so a supervised segmentation needs them, and a lexicon "
                "takes none. Change one of the two, or set segmentation to morfessor."
            )
        return self

    def segmentation_files(self) -> list[str]:
        """Return the files whose words steer the training: the lexicons, or the annotations."""
        return self.annotations if isinstance(self.segmentation, str) else self.segmentation


class Segmenter:
    """Reads and checks the user's files at once, and does the long work only in `segment`."""

    def __init__(
        self,
        options: SegmentOptions,
        cache: Path,
        seed: int,
        workers: int = 0,
        normal: bool = False,
    ) -> None:
        """`normal` says that the dictionary's words were normalised, as the lexicon's then are."""
        self._options, self._cache, self._seed, self._workers = options, cache, seed, workers
        listed = read_lexicon(options.segmentation_files(), options.encoding)
        self.annotations = normal_lexicon(listed) if normal else listed
        """The words that the user segmented, which steer as they are."""

    def segment(self, dictionary: Mapping[str, int], also: Iterable[str] = ()) -> Lexicon:
        """Return morphs for the dictionary's words, as far as this segmenter has them.

        The plain words `also` are segmented too, but nothing is learnt from them.
        """
        if not self._options.learns_segmentation:
            return self.annotations
        from nawah_lib.tokenizer import morphs  # Settings are read without Morfessor and joblib.

        kind, taught = self._options.segmentation, self.annotations
        search = morphs.classified_boundaries if kind == SUPERVISED else morphs.viterbi_boundaries
        types, workers = self._options.morfessor_types, self._workers or cores()
        identity = [sorted(dictionary.items()), sorted(taught.items()), inspect.getsource(morphs)]
        folder = self._cache / f"{kind}-{fingerprint_value([identity, types, self._seed])}"
        if not is_intact(folder, "segmentation"):
            words = plain_words(Words.pack(dictionary))
            if kind == SUPERVISED:
                costs = morphs.learn_boundaries(taught)
            else:
                counts = zip(words, dictionary.values(), strict=True)
                costs = morphs.learn_morphs(counts, taught, types, self._seed, workers)
            segmented = morphs.segment_words(sorted(set(words)), costs, search)
            with publishing(folder, "segmentation") as partial:
                write_lexicon(partial / "lexicon.tsv", {**segmented, **taught})
                write_json(partial / "model.json", {"format_version": 1, "costs": costs})
        costs = json.loads((folder / "model.json").read_bytes())["costs"]
        # The file is as we wrote it, and may have millions of lines, so none is checked.
        with (folder / "lexicon.tsv").open(encoding="utf-8") as file:
            lexicon = {word: tuple(parts) for word, *parts in map(str.split, file)}
        return morphs.segment_words(also, costs, search) | lexicon
