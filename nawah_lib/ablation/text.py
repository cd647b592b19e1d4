"""The text that an ablation trains on, and the text that judges it.

Whole documents are held out. Held-out chunks would flatter a memory, which can learn an article's
names from the rest of the same article.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.overlap import Part, TokenSource, leaks_in_tokens
from nawah_lib.pretrain.data import ChunkStream, Data, Ids, SpreadStream
from nawah_lib.runs.errors import InputError

_SPREAD = 8  # Where text is plentiful, every eighth chunk is scored, so more documents take part
_LONGEST_DOCUMENT = 2**20


@dataclass(frozen=True)
class Prefix:
    """The first `length` tokens of a language."""

    tokens: TokenSource
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self, start: int, count: int) -> NDArray:
        return self.tokens.read(start, count)


class StudyText:
    """Training streams for each seed, and about `chunks` held-out chunks for all runs.

    Those come from `valid`, or else from the last documents of each language in `base`. Chunks
    that training has too are left out, since a memory gains most on them. `remarks` says so, and
    `held_out` may end up empty. `sampling` is as in 04_pretrain.
    """

    def __init__(
        self,
        base: Data,
        chunks: int,
        valid: Mapping[str, TokenSource] | None = None,
        sampling: str = "spread",
    ) -> None:
        self.base, sources, length = base, base.stream.sources, base.stream.length
        ids, count = base.vocabulary.specials, -(-chunks // len(valid or sources))
        self._stream = partial(SpreadStream, end=ids.eos) if sampling == "spread" else ChunkStream
        self.training = {name: Prefix(tokens, len(tokens)) for name, tokens in sources.items()}
        parts = [_spread(tokens, 0, count, length) for tokens in (valid or {}).values()]
        marks = ids.bos, ids.eos if sampling == "spread" else None  # A stored study keeps its text.
        for name, tokens in () if valid else sources.items():
            self.training[name] = Prefix(tokens, _split(name, tokens, count * length, *marks))
            parts.append(_spread(tokens, len(self.training[name]), count, length))
        held_out, stream = base.checked(np.concatenate(parts)), self.data(0).stream
        # In so many steps, training reads the scarcest language once.
        self.steps_per_pass = min(stream.counts.values()) * len(sources) / base.chunks_per_step
        used = [Part(sources[name], count * length) for name, count in stream.counts.items()]
        self.leaks = leaks = leaks_in_tokens(held_out, used, marks=(ids.bos, ids.eos))
        self.held_out = held_out[~leaks.leaked]
        remark = leaks.describe("held-out chunks")
        if not len(self.held_out):
            remark += " None is clean, so there is no verdict."
        elif leaks.count:
            remark += f" Only the other {len(self.held_out):,} are scored."
        self.remarks = [remark] if leaks.count or leaks.looked_at < 1 else []

    def data(self, seed: int) -> Data:
        """Return the training text, with equal shares of the languages, in this seed's order."""
        stream = self._stream(self.training, self.base.stream.length, seed=seed)
        return replace(self.base, stream=stream)

    def tokens_in(self, steps: int) -> int:
        """Return how many tokens so many steps read."""
        return steps * self.base.chunks_per_step * self.base.stream.length

    def samples(self, most: int) -> dict[str, Ids]:
        """Return the first training tokens of each language."""
        return {
            name: self.base.checked(source.read(0, min(most, len(source))).astype(np.int64))
            for name, source in self.training.items()
        }


def _split(language: str, tokens: TokenSource, needed: int, bos: int, eos: int | None) -> int:
    """Return where the held-out text starts: at a document, unless one fills half the text."""
    if 2 * needed > len(tokens):
        raise InputError(
            f"holdout_chunks would hold out {needed:,} of the {len(tokens):,} tokens of "
            f"{language}, which is over half. Lower holdout_chunks or seq_len, or give more text."
        )
    latest = len(tokens) - max(needed, min(_SPREAD * needed, len(tokens) // 20))
    earliest = max(len(tokens) // 2, latest - _LONGEST_DOCUMENT)
    ids = tokens.read(earliest - 1, latest + 2 - earliest)
    starts = np.flatnonzero((ids[1:] == bos) | (ids[:-1] == eos))  # Other tools write only EOS.
    return earliest + int(starts[-1]) if len(starts) else latest


def _spread(tokens: TokenSource, start: int, count: int, length: int) -> Ids:
    """Return up to `count` chunks, evenly spaced from `start` to the end."""
    available = (len(tokens) - start) // length
    chunks = np.arange(min(count, available)) * available // min(count, available)
    starts = (start + chunks * length).tolist()
    return np.stack([tokens.read(place, length) for place in starts]).astype(np.int64)
