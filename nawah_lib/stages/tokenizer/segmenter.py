"""The segmentation that 01 and 07 steer by: lexicon files, or a model, cached in the run."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from nawah_lib.runs.code import current_code, other_code
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.file_sets import publishing
from nawah_lib.runs.files import (
    NewerFormatError,
    portable,
    read_versioned_json,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.machine import cores
from nawah_lib.stages.tokenizer.settings import SUPERVISED, SegmentOptions
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.lexicon import Lexicon, plain_words, read_lexicon, write_lexicon
from nawah_lib.tokenizer.segmenters import (
    Costs,
    cut_words,
    learn_boundaries,
    learn_morphs,
    likely_boundaries,
)

FORMAT_VERSION = 1
_CHUNK = 50_000


class Segmenter:
    """Reads and checks the user's files at once, and does the long work only in `segment`."""

    def __init__(self, options: SegmentOptions, cache: Path, seed: int, workers: int = 0) -> None:
        self._options, self._cache, self._seed = options, cache, seed
        self._workers = workers or cores()
        self.annotations = read_lexicon(options.segmentation_files(), options.encoding)
        """The words that the user cut, which steer as they are: the lexicon, or the annotations."""

    def segment(self, dictionary: Mapping[str, int], also: Iterable[str] = ()) -> Lexicon:
        """Return morphs for the dictionary's words, as far as this segmenter has them.

        The plain words `also` are cut too, but nothing is learnt from them.
        """
        if not self._options.learns_segmentation:
            return self.annotations
        made_from: list[object] = [sorted(dictionary.items()), sorted(self.annotations.items())]
        if self._options.segmentation != SUPERVISED:
            made_from += [self._options.morfessor_types, self._seed]
        folder = self._cache / f"{self._options.segmentation}-{fingerprint_value(made_from)}"
        if cached := _read_cache(folder):
            say(f"Using the segmentation in {portable(folder)}.")
        costs, lexicon = cached or self._learn(dictionary, folder)
        return {**self._cut(also, costs), **lexicon, **self.annotations}

    def _cut(self, words: Iterable[str], costs: Costs) -> dict[str, tuple[str, ...]]:
        if self._options.segmentation == SUPERVISED:
            return cut_words(words, costs, likely_boundaries)
        return cut_words(words, costs)

    def _learn(self, dictionary: Mapping[str, int], folder: Path) -> tuple[Costs, Lexicon]:
        words = plain_words(Words.pack(dictionary))
        if self._options.segmentation == SUPERVISED:
            costs = learn_boundaries(self.annotations)
        else:
            counts = zip(words, dictionary.values(), strict=True)
            types = self._options.morfessor_types
            costs = learn_morphs(counts, self.annotations, types, self._seed, self._workers)
        words = sorted(set(words))
        lexicon: dict[str, tuple[str, ...]] = {}
        with Progress("Cutting words into morphs", len(words), "words") as progress:
            for start in range(0, len(words), _CHUNK):
                chunk = words[start : start + _CHUNK]
                lexicon |= self._cut(chunk, costs)
                progress.advance(len(chunk))
        lexicon |= self.annotations
        with publishing(folder, "segmentation") as partial:
            write_lexicon(partial / "lexicon.tsv", lexicon)
            record = {"lexicon": fingerprint_file(partial / "lexicon.tsv"), "costs": costs}
            record["library"] = current_code()["library"]
            write_json(partial / "model.json", {"format_version": FORMAT_VERSION, **record})
        return costs, lexicon


def _read_cache(folder: Path) -> tuple[Costs, Lexicon] | None:
    """Return what was cached. What is missing, edited or made by other code is made again."""
    try:
        record = read_versioned_json(folder / "model.json", FORMAT_VERSION, "")
        unchanged = record["lexicon"] == fingerprint_file(folder / "lexicon.tsv")
        if unchanged and not other_code([record]):
            # The file is as we wrote it, and may have millions of lines, so none is checked.
            with (folder / "lexicon.tsv").open(encoding="utf-8") as file:
                rows = (line.split() for line in file if line.strip())
                return record["costs"], {word: tuple(morphs) for word, *morphs in rows}
    except NewerFormatError:
        raise
    except (InputError, OSError, KeyError):
        pass
    return None
