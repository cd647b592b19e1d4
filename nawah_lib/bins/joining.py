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
from nawah_lib.bins.pieces import (
    DUPLICATE,
    KEPT,
    REASONS,
    UNSAMPLED,
    Partition,
    Piece,
    PieceOptions,
    ranks,
)
from nawah_lib.runs.errors import warn
from nawah_lib.runs.files import atomic_path

Pieces = Iterable[tuple[Partition, Piece]]


@dataclass
class BinStats:
    """What went into a language's bin, and what did not."""

    lengths: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))
    tokens: int = 0
    text_bytes: int = 0
    corpus_bytes: int | None = 0  # Of all its text; None if it was not read to the end
    truncated_tokens: int = 0  # Of the last document
    drops: Counter[str] = field(default_factory=Counter)
    characters: Counter[int] = field(default_factory=Counter)


class DigestSet:
    """A set of 16-byte digests that takes 16 bytes for each, as sorted runs of doubling size."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []

    def add(self, digests: NDArray[np.uint8]) -> NDArray[np.bool_]:
        """Add digests, and return which of them came for the first time."""
        values, places = np.unique(digests.ravel().view("S16"), return_index=True)
        for run in self._runs:
            new = run.take(run.searchsorted(values), mode="clip") != values
            values, places = values[new], places[new]
        while self._runs and len(self._runs[-1]) <= 2 * len(values):
            values = np.sort(np.concatenate([self._runs.pop(), values]), kind="stable")
        self._runs += [values] if len(values) else []
        first = np.zeros(digests.size // 16, bool)
        first[places] = True
        return first


def find_cutoff(pieces: Pieces, options: PieceOptions) -> tuple[float, int]:
    """Return the lowest rank up to which documents hold `max_tokens`, and the tokens of them all.

    The rank is 1 if they hold fewer. Raises InputError at a fault that is not to be skipped.
    """
    found = [(np.empty(0), np.empty(0, np.int32))]
    for partition, piece in pieces:
        for span, fault in piece.examples.values():
            if fault.stops(options.reading.on_error):
                raise partition[span].placed(fault).refusal(partition[span].location)
        kept = piece.reasons == KEPT
        found.append((ranks(piece.digests[kept]), piece.lengths[kept]))
    values, lengths = map(np.concatenate, zip(*found, strict=True))
    # Where they are to be left out, copies have one rank.
    order = np.unique(values, return_index=True)[1] if options.deduplicate else values.argsort()
    ends = np.cumsum(lengths[order], dtype=np.int64)
    if (tokens := int(ends.max(initial=0))) < options.max_tokens:
        return 1.0, tokens
    return float(values[order[ends.searchsorted(options.max_tokens)]]), tokens


def join_pieces(
    pieces: Pieces, prefix: Path, options: PieceOptions, cutoff: float | None = None
) -> BinStats:
    """Write `prefix.bin` and `prefix.idx`, with exactly `max_tokens` tokens if there are more.

    With a `cutoff` they come from the documents up to that rank, and else from the first ones.
    Raises InputError at a fault that is not to be skipped.
    """
    stats, seen, lengths = BinStats(), DigestSet(), [np.empty(0, np.int32)]
    limit, read, last_size = options.max_tokens or sys.maxsize, 0, 0
    with atomic_path(bin_path(prefix), durable=False) as partial, partial.open("wb") as file:
        for partition, piece in pieces:
            reasons = piece.reasons.copy()
            if cutoff is not None:
                reasons[(ranks(piece.digests) > cutoff) & (piece.sizes > 0)] = UNSAMPLED
            if options.deduplicate:
                kept = np.flatnonzero(reasons == KEPT)
                reasons[kept[~seen.add(piece.digests[kept])]] = DUPLICATE
            taken = piece.lengths * (reasons == KEPT)
            late = np.cumsum(taken, dtype=np.int64) - taken >= limit - stats.tokens
            reasons[late & (reasons == KEPT)] = UNSAMPLED
            kept, tokens = np.flatnonzero(reasons == KEPT), piece.tokens
            if piece.lengths[kept].sum() < len(tokens):
                tokens = tokens[(reasons == KEPT).repeat(piece.lengths)]
            # Where the corpus is read no further, nothing counts after the last document.
            counted = reasons[~late] if cutoff is None else reasons
            counts = np.bincount(counted[counted != KEPT]).tolist()
            drops = +Counter(dict(zip(REASONS, counts, strict=False)))
            for reason, (span, fault) in piece.examples.items():
                if fault.stops("fail") and drops[reason] and not stats.drops[reason]:
                    fault, location = partition[span].placed(fault), partition[span].location
                    if fault.stops(options.reading.on_error):
                        raise fault.refusal(location)
                    warn(f"Skipping what is {reason}. The first: {fault.describe(location)}")
            lengths.append(piece.lengths[kept])
            stats.drops += drops
            stats.characters.update(dict(piece.characters.tolist()))
            stats.text_bytes += int(piece.sizes[kept].sum())
            stats.tokens += file.write(tokens.data) // tokens.itemsize
            read += int(piece.sizes.sum())
            last_size = int(piece.sizes[kept[-1]]) if len(kept) else last_size
            if stats.tokens >= limit and cutoff is None:
                stats.corpus_bytes = None
                break
        else:
            stats.corpus_bytes = read
        stats.lengths = np.concatenate(lengths)
        if stats.tokens > limit:
            stats.truncated_tokens = stats.tokens - limit
            stats.text_bytes -= last_size * stats.truncated_tokens // int(stats.lengths[-1])
            _truncate(file, stats, limit, options.encoder)
    del seen, lengths  # The index takes as much memory.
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
