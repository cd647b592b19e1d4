"""Join a language's pieces into its .bin and .idx, and count what is left out."""

import sys
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.encoder import EncoderSpec
from nawah_lib.bins.index import bin_path, write_index
from nawah_lib.bins.pieces import KEPT, REASONS, Partition, Piece, PieceOptions
from nawah_lib.runs.errors import warn
from nawah_lib.runs.files import atomic_path


@dataclass
class BinStats:
    """What went into a language's bin, and what did not."""

    lengths: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    tokens: int = 0
    text_bytes: int = 0
    drops: Counter[str] = field(default_factory=Counter)
    characters: Counter[int] = field(default_factory=Counter)


class DigestSet:
    """A set of 16-byte digests that takes 16 bytes for each, as sorted runs of doubling size."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []

    def add(self, digests: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Add digests, and return which of them came for the first time."""
        values, places = np.unique(digests.view("S16"), return_index=True)
        for run in self._runs:
            new = run.take(run.searchsorted(values), mode="clip") != values
            values, places = values[new], places[new]
        while self._runs and len(self._runs[-1]) <= 2 * len(values):
            values = np.sort(np.concatenate([self._runs.pop(), values]), kind="stable")
        self._runs += [values] if len(values) else []
        first = np.zeros(len(digests) // 16, bool)
        first[places] = True
        return first


def join_pieces(
    pieces: Iterable[tuple[Partition, Piece]], prefix: Path, options: PieceOptions
) -> BinStats:
    """Write `prefix.bin` and `prefix.idx`, with exactly `max_tokens` tokens if there are more.

    Raises InputError at a fault that is not to be skipped.
    """
    stats, seen, lengths = BinStats(), DigestSet(), [np.empty(0, np.int32)]
    limit = options.max_tokens or sys.maxsize
    with atomic_path(bin_path(prefix), durable=False) as partial, partial.open("wb") as file:
        for partition, piece in pieces:
            tokens, reasons = piece.tokens, piece.reasons.copy()
            if options.deduplicate:
                reasons[~seen.add(piece.digests) & (reasons == KEPT)] = REASONS.index("duplicate")
                tokens = tokens[(reasons == KEPT).repeat(piece.lengths)]
            # Nothing counts after the document that reaches the limit.
            ends = np.cumsum(piece.lengths * (reasons == KEPT), dtype=np.int64)
            reasons = reasons[: ends.searchsorted(limit - stats.tokens) + 1]
            drops = Counter(REASONS[number] for number in reasons[reasons != KEPT].tolist())
            for reason, (span, fault) in piece.examples.items():
                if reason != "empty" and drops[reason] and not stats.drops[reason]:
                    fault, location = partition[span].placed(fault), partition[span].location
                    if fault.stops(options.reading.on_error):
                        raise fault.refusal(location)
                    warn(f"Skipping what is {reason}. The first: {fault.describe(location)}")
            kept = np.flatnonzero(reasons == KEPT)
            lengths.append(piece.lengths[kept])
            stats.drops += drops
            stats.characters.update(dict(piece.characters.tolist()))
            stats.text_bytes += int(piece.sizes[kept].sum())
            stats.tokens += file.write(tokens[: lengths[-1].sum()].data) // tokens.itemsize
            if stats.tokens >= limit:
                break
        stats.lengths = np.concatenate(lengths)
        if stats.tokens > limit:
            _truncate(file, stats, limit, options.encoder)
    write_index(prefix, options.encoder.dtype, stats.lengths)
    return stats


def _truncate(file: BinaryIO, stats: BinStats, max_tokens: int, spec: EncoderSpec) -> None:
    """Shorten the last document so that the bin has `max_tokens` tokens and still ends in EOS."""
    stats.lengths[-1] -= stats.tokens - max_tokens
    stats.tokens = max_tokens
    ending = [spec.eos]
    if stats.lengths[-1] == 1:
        # BOS and EOS need two places, so the document before gives up its last token.
        stats.lengths[-2:] += (-1, 1)
        ending = [spec.eos, spec.bos, spec.eos]
    file.seek((max_tokens - len(ending)) * spec.dtype.itemsize)
    file.write(np.array(ending, spec.dtype).data)
    file.truncate()
