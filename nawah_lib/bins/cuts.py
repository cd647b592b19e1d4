"""Choose where a dataset is split into shards. Only bisection touches the index."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from nawah_lib.bins.index import Index
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.settings import Settings

MAX_SHARDS = 100_000
NUM_SPLITS_HELP = "A shard takes at most ceil(items / num_splits) items; None to go by size alone"


class SplitOptions(Settings):
    """Where a dataset is split, and what its shards are called."""

    output_prefix: str = Field(
        "", description="What the shards' names start with; empty for the language, or else split"
    )
    num_splits: int | None = Field(None, ge=1, description=NUM_SPLITS_HELP)
    max_split_size_gb: float = Field(
        40.0, gt=0, description="The most GiB of .bin in a shard; wins over num_splits"
    )
    split_by_documents: bool = Field(
        False, description="The items are whole documents, not sequences"
    )
    balance: bool = Field(False, description="Make exactly num_splits shards of near-equal bytes")
    multimodal: bool = Field(
        False, description="Require a mode for each sequence; modes in the file are always carried"
    )

    @field_validator("output_prefix")
    @classmethod
    def _is_a_file_name(cls, name: str) -> str:
        if name.startswith(".") or set(name) & set("/\\\0") or len(name.encode()) > 200:
            raise ValueError(
                f"{name!r} cannot start a shard's name. Give a short name with no folder and no "
                "leading dot, such as 'split'."
            )
        return name

    @field_validator("num_splits", mode="before")
    @classmethod
    def _read_none(cls, value: Any) -> Any:
        return None if value in ("None", "null", "") else value

    @model_validator(mode="after")
    def _balance_needs_a_number(self) -> Self:
        if self.balance and not self.num_splits:
            raise ValueError("balance makes exactly num_splits shards. Give num_splits too.")
        return self


@dataclass(frozen=True)
class SequenceRange:
    """Consecutive sequences of a dataset, which are also a range of its bytes."""

    index: Index
    sequences: range
    inner: range  # places in `index.boundaries` of the boundaries between the part's documents
    continued: bool = False  # Its last document continues in the next part.

    @classmethod
    def whole(cls, index: Index) -> Self:
        return cls(index, range(index.sequences), range(1, index.documents))

    @property
    def bytes(self) -> range:
        return range(*map(self.index.offset, (self.sequences.start, self.sequences.stop)))

    @property
    def documents(self) -> int:
        return len(self.inner) + (not self.continued)


class _Starts:
    """The byte at which each item starts, a sequence or a document; and last, where they end."""

    def __init__(self, index: Index, by_documents: bool) -> None:
        self.index, self.by_documents = index, by_documents
        self.items = index.documents if by_documents else index.sequences

    def __len__(self) -> int:
        return self.items + 1

    def __getitem__(self, item: int) -> int:
        return self.index.offset(self.index.boundaries[item] if self.by_documents else item)

    def ceiling(self, byte: int) -> int:
        return self[bisect_left(self, byte, hi=self.items)]

    def floor(self, byte: int) -> int:
        return self[bisect_right(self, byte, lo=1) - 1]


def plan_shards(
    index: Index,
    *,
    max_bytes: int,
    num_splits: int | None = None,
    by_documents: bool = False,
    balance: bool = False,
    cuts: Sequence[int] | None = None,
) -> list[SequenceRange]:
    """Return the shards of a dataset, in order, and warn where they are not what was asked.

    `cuts` are the items at which the second and later shards start. They replace the rule.
    """
    if not index.nbytes:
        warn(f"{index.prefix} is empty, so there is no shard to write.")
        return []
    starts = _Starts(index, by_documents)
    if cuts is not None:
        return _ranges(starts, _given(starts, cuts, max_bytes))
    if min(starts.items, max(num_splits or 1, index.nbytes // max(max_bytes, 1))) > MAX_SHARDS:
        raise InputError(
            f"{index.prefix}: that would be too many shards; the limit is {MAX_SHARDS:,}. "
            "Lower num_splits, or raise max_split_size_gb, which is in GiB."
        )
    rule = _balanced if balance else _filled
    parts = _ranges(starts, rule(starts, num_splits or 1, max_bytes))
    made = f"{index.prefix} makes {len(parts):,} shards"
    if num_splits and len(parts) > num_splits:
        warn(f"{made}: the size limit of {max_bytes:,} bytes wins over num_splits.")
    if num_splits and len(parts) < num_splits:
        warn(f"{made}, fewer than the {num_splits:,} asked for. See balance (--balance).")
    if any(len(part.bytes) > max_bytes for part in parts):
        warn(f"{made}. Each item above the size limit gets a shard to itself.")
    return parts


def _given(starts: _Starts, cuts: Sequence[int], max_bytes: int) -> list[int]:
    """Cut where the caller says, if every shard then holds tokens and keeps to the size."""
    bounds = [0, *cuts, starts.items]
    for first, stop in pairwise(bounds):
        size = starts[stop] - starts[first] if first < stop <= starts.items else 0
        if not size or (size > max_bytes and stop > first + 1):
            raise InputError(
                f"{starts.index.prefix}: the items from {first:,} up to {stop:,} have {size:,} "
                f"bytes. Give rising cuts, from 1 to {starts.items - 1:,}, that leave each shard "
                "some tokens and keep to max_split_size_gb."
            )
    return bounds


def _filled(starts: _Starts, asked: int, max_bytes: int) -> list[int]:
    """Fill each shard until it has its number of items, or the next would not fit."""
    most, cuts = -(-starts.items // asked), [0]
    while (first := cuts[-1]) < starts.items:
        full = min(first + most, starts.items)
        cuts.append(bisect_right(starts, starts[first] + max_bytes, first + 2, full + 1) - 1)
    # megatron-core cannot open a .bin of no bytes, so such a shard joins its neighbour.
    first_cuts = {starts[cut]: cut for cut in reversed(cuts)}
    return [*sorted(first_cuts.values())[:-1], starts.items]


def _balanced(starts: _Starts, asked: int, max_bytes: int) -> list[int]:
    """Cut as near to equal shares of the bytes as whole items and the size limit allow."""
    total = starts.index.nbytes
    # Counted from the end: the earliest and the latest byte at which the last k shards can start.
    earliest, latest = [total], [total]
    while byte := earliest[-1]:
        earliest.append(min(starts.ceiling(byte - max_bytes), starts.floor(byte - 1)))
    count = max(asked, len(earliest) - 1)
    while len(latest) <= count:
        if not latest[-1]:
            raise InputError(
                f"{starts.index.prefix}: only {len(latest) - 1:,} of its items hold tokens, "
                f"too few for exactly {asked:,} shards. Lower num_splits, or turn balance off."
            )
        latest.append(starts.floor(latest[-1] - 1))
    chosen = [0]
    for left in range(count - 1, 0, -1):
        target = total * (count - left) // count
        below, above = starts.floor(target), starts.ceiling(target)
        nearest = below if target - below <= above - target else above
        following = starts.ceiling(chosen[-1] + 1)
        low = max(following, earliest[left] if left < len(earliest) else 0)
        high = min(latest[left], max(starts.floor(chosen[-1] + max_bytes), following))
        chosen.append(min(max(nearest, low), high))
    return [*(bisect_left(starts, byte) for byte in chosen), starts.items]


def _ranges(starts: _Starts, cuts: list[int]) -> list[SequenceRange]:
    index, ends = starts.index, starts.index.boundaries
    if starts.by_documents:
        pairs = pairwise(cuts)
        return [SequenceRange(index, range(ends[a], ends[b]), range(a + 1, b)) for a, b in pairs]
    parts, first = [], 1
    for start, stop in pairwise(cuts):
        last = bisect_left(ends, stop) if stop < index.sequences else index.documents
        parts.append(SequenceRange(index, range(start, stop), range(first, last)))
        # A boundary at the cut is the shard's end. Further ones there are empty documents.
        first = last + int(ends[last] == stop)
    return parts
