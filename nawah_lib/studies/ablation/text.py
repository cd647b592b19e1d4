"""The study's text: what is trained on, and whole documents that are kept back to judge by.

04_pretrain holds out chunks, whose neighbours are trained on. That would flatter a memory, which
can learn an article's names from the rest of the same article.
"""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.tokens import Tokens
from nawah_lib.pretrain.data import Data, make_data
from nawah_lib.pretrain.masking import Ids
from nawah_lib.pretrain.stream import ChunkStream
from nawah_lib.runs.errors import InputError
from nawah_lib.studies.ablation.settings import NGramSettings

_SPREAD = 8  # Where text is plentiful, every eighth chunk is scored, so more documents take part
_LONGEST_DOCUMENT = 2**20


@dataclass(frozen=True)
class _Start:
    """The first `length` tokens of a language."""

    tokens: Tokens
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, count: int) -> NDArray:
        return self.tokens.read(start, count)


class StudyText:
    """Training streams for each seed, and one set of held-out chunks for all runs."""

    def __init__(
        self, settings: NGramSettings, sources: dict[str, Tokens], valid: dict[str, Tokens]
    ) -> None:
        self.settings = settings
        self.base = make_data(settings.pretraining(settings.seed), sources)
        count, length = -(-settings.holdout_chunks // len(valid or sources)), settings.seq_len
        self.training = {name: _Start(tokens, len(tokens)) for name, tokens in sources.items()}
        if valid:
            make_data(settings.pretraining(settings.seed).replace(chunks_per_step=1), valid)
            held_out = [_spread(tokens, 0, count, length) for tokens in valid.values()]
        else:
            held_out = []
            for name, tokens in sources.items():
                cut = self._cut(name, tokens, count * length)
                self.training[name] = _Start(tokens, cut)
                held_out.append(_spread(tokens, cut, count, length))
        self.held_out = self.base.checked(np.concatenate(held_out))
        self.steps_per_pass = self.data(0).stream.steps_per_pass(settings.chunks_per_step)

    def data(self, seed: int) -> Data:
        """Return the training text, with equal shares of the languages, in this seed's order."""
        stream = ChunkStream(self.training, self.settings.seq_len, seed=seed)
        return replace(self.base, stream=stream)

    def samples(self) -> dict[str, Ids]:
        """Return the first `survey_tokens` of each language."""
        most = self.settings.survey_tokens
        return {
            name: self.base.checked(source.read(0, min(most, len(source))).astype(np.int64))
            for name, source in self.training.items()
        }

    def _cut(self, language: str, tokens: Tokens, needed: int) -> int:
        """Return where the held-out text starts: at a document, unless one fills half the text."""
        if 2 * needed > len(tokens):
            raise InputError(
                f"holdout_chunks {self.settings.holdout_chunks:,} would keep back {needed:,} of "
                f"the {len(tokens):,} tokens of {language}, which is over half. Lower "
                "holdout_chunks or seq_len, or give more text."
            )
        latest = len(tokens) - max(needed, min(_SPREAD * needed, len(tokens) // 20))
        earliest = max(len(tokens) // 2, latest - _LONGEST_DOCUMENT)
        window = tokens.read(earliest, latest + 1 - earliest)
        starts = np.flatnonzero(window == self.base.vocabulary.specials.bos)
        return earliest + int(starts[-1]) if len(starts) else latest


def _spread(tokens: Tokens, start: int, count: int, length: int) -> Ids:
    """Return up to `count` chunks, evenly spaced from `start` to the end."""
    available = (len(tokens) - start) // length
    chunks = np.arange(min(count, available)) * available // min(count, available)
    starts = (start + chunks * length).tolist()
    return np.stack([tokens.read(place, length) for place in starts]).astype(np.int64)
