"""Find a run's bins and tokenizer, and refuse those that do not belong together."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.index import bin_path
from nawah_lib.bins.tokens import Tokens, check_tokenizer, open_tokens
from nawah_lib.pretrain.stream import ChunkStream
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.tokenizer.folder import (
    SpecialIds,
    load_tokenizer,
    special_ids,
    tokenizer_fingerprint,
    vocabulary_size,
)

_SCANNED_TOKENS = 2**28  # A larger bin is sampled before training; each step checks its own ids.
_COUNTED_TOKENS = 2**22


@dataclass(frozen=True)
class Vocabulary:
    """How many ids there are, and which are special."""

    size: int
    specials: SpecialIds = SpecialIds(0, 1, 2, 3, 4)


@dataclass(frozen=True)
class Data:
    """A stream of chunks, and what its ids mean."""

    stream: ChunkStream
    vocabulary: Vocabulary
    tokenizer_dir: Path | None = None

    def checked(self, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return `tokens`, unless one of them is beyond the vocabulary."""
        for extreme in (tokens.min(), tokens.max()):
            if not 0 <= extreme < self.vocabulary.size:
                raise _beyond("The bins hold", extreme, self.vocabulary.size)
        return tokens

    @cached_property
    def frequencies(self) -> NDArray[np.float64]:
        """Each id's smoothed share of the first training chunks."""
        chunks = np.sort(self.stream.training[: max(1, _COUNTED_TOKENS // self.stream.length)])
        tokens = self.checked(self.stream.read(chunks))
        counts = np.bincount(tokens.ravel(), minlength=self.vocabulary.size) + 1.0
        specials = self.vocabulary.specials
        counts[[specials.bos, specials.eos, specials.pad]] = 1.0  # These are never labels.
        return counts / counts.sum()


def _beyond(place: str, token: int, size: int) -> InputError:
    return InputError(
        f"{place} the id {token}, outside the tokenizer's vocabulary of {size:,}. "
        "Set tokenizer_dir to the tokenizer that made the bins."
    )


def tokenizer_folder(settings: PretrainSettings) -> Path:
    """Return the folder of the tokenizer that the settings mean."""
    return Path(settings.tokenizer_dir or Path(settings.run_dir, "01_tokenizer", "tokenizer"))


def open_bins(settings: PretrainSettings) -> dict[str, Tokens]:
    """Open each language's tokens: those named in `bins`, or else 02_bins's."""
    named: dict[str, list[str]] = settings.bins
    if not named:
        table = Path(settings.run_dir, "02_bins", "bins.csv")
        if not table.is_file():
            raise InputError(f"{table.parent}: no bins there. Run 02_bins first, or set bins.")
        languages = read_csv(table, dtype=str).language
        named = {language: [str(table.parent / language)] for language in languages}
    sources = {language: open_tokens(names) for language, names in named.items()}
    for language, declared in settings.bin_tokens.items():
        if language not in sources:
            raise InputError(
                f"Parameter bin_tokens names {language!r}. {nearest(language, sources)}"
            )
        if (found := len(sources[language])) != declared:
            raise InputError(
                f"{bin_path(sources[language].prefixes[0])}: its size gives {found:,} tokens, but "
                f"bin_tokens declares {declared:,}. Copy it again, or correct bin_tokens."
            )
    return sources


def input_files(sources: dict[str, Tokens], tokenizer_dir: Path) -> dict[str, list[Path]]:
    """Name the files that a run reads, for its manifest."""
    files = {f"{name} bins": list(map(bin_path, one.prefixes)) for name, one in sources.items()}
    return {**files, "tokenizer": [tokenizer_dir]}


def make_data(settings: PretrainSettings, sources: dict[str, Tokens]) -> Data:
    """Order the chunks, once the bins are known to match the tokenizer."""
    folder = tokenizer_folder(settings)
    vocabulary = Vocabulary(vocabulary_size(load_tokenizer(folder)), special_ids(folder))
    fingerprint = tokenizer_fingerprint(folder)
    for tokens in sources.values():
        for prefix in tokens.prefixes:
            check_tokenizer(prefix, fingerprint, folder)
        _check_ids(tokens, vocabulary)
    stream = ChunkStream(
        sources,
        settings.seq_len,
        share=settings.share,
        holdout=settings.holdout_chunks,
        seed=settings.seed,
    )
    stream.steps_per_pass(settings.chunks_per_step)
    return Data(stream, vocabulary, folder)


def _check_ids(tokens: Tokens, vocabulary: Vocabulary) -> None:
    if len(tokens) <= _SCANNED_TOKENS:
        tokens.check_ids(vocabulary.size)
        return
    window = 2**14
    for start in np.linspace(0, len(tokens) - window, 1024, dtype=np.int64):
        if (largest := tokens.read(start, window).max()) >= vocabulary.size:
            place = f"{bin_path(tokens.prefixes[0])}: after token {start:,} comes"
            raise _beyond(place, largest, vocabulary.size)
