"""Join a language's pieces into its .bin and .idx, and count what is left out."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.encoder import EncoderSpec
from nawah_lib.bins.index import bin_path, write_index
from nawah_lib.bins.pieces import REASONS, Partition, Piece, PieceOptions
from nawah_lib.runs.files import atomic_path


@dataclass
class BinStats:
    """What went into a language's bin, and what did not."""

    lengths: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    tokens: int = 0
    text_bytes: int = 0
    drops: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)  # reason -> its first place and cause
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
    pieces: Iterable[tuple[Partition, Piece]], prefix: Path, options: PieceOptions, max_tokens: int
) -> BinStats:
    """Write `prefix.bin` and `prefix.idx`, with exactly `max_tokens` tokens if there are more.

    Raises InputError at a fault that is not to be skipped.
    """
    stats, seen, lengths = BinStats(), DigestSet(), [np.empty(0, np.int32)]
    with atomic_path(bin_path(prefix), durable=False) as partial, partial.open("wb") as file:
        for partition, piece in pieces:
            fresh = np.ones(len(piece.lengths), bool)
            if options.deduplicate:
                fresh = seen.add(piece.digests)
            kept = piece.lengths * fresh
            ends = stats.tokens + np.cumsum(kept, dtype=np.int64)
            # The documents up to the one that reaches the limit; nothing after it counts.
            used = int(ends.searchsorted(max_tokens)) + 1 if max_tokens else len(kept) + 1
            _count_faults(stats, partition, piece, used, options.reading.on_error)
            stats.drops += Counter(
                empty=int(((piece.lengths == 0) & ~piece.excluded)[:used].sum()),
                excluded=int(piece.excluded[:used].sum()),
                duplicate=int((kept != piece.lengths)[:used].sum()),
            )
            stats.characters.update(dict(piece.characters.tolist()))
            stats.text_bytes += int(piece.sizes[:used][kept[:used] > 0].sum())
            tokens = piece.tokens if fresh.all() else piece.tokens[fresh.repeat(piece.lengths)]
            lengths.append(kept[:used][kept[:used] > 0])
            stats.tokens += file.write(tokens[: lengths[-1].sum()].data) // tokens.itemsize
            if used <= len(kept):
                break
        stats.lengths = np.concatenate(lengths)
        if max_tokens and stats.tokens > max_tokens:
            _truncate(file, stats, max_tokens, options.encoder)
    write_index(prefix, options.encoder.dtype, stats.lengths)
    return stats


def _count_faults(
    stats: BinStats, partition: Partition, piece: Piece, used: int, on_error: str
) -> None:
    """Count the faults that come before the piece's document number `used`, from 1."""
    reached = piece.faults[piece.faults[:, 0] < used, 1]
    for number, count in zip(*np.unique(reached, return_counts=True), strict=True):
        reason = REASONS[number]
        stats.drops[reason] += int(count)
        if reason != "empty" and reason not in stats.examples:
            place, fault = piece.examples[reason]
            fault = partition[place].placed(fault)
            if fault.stops(on_error):
                raise fault.refusal(partition[place].location)
            stats.examples[reason] = fault.describe(partition[place].location)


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
