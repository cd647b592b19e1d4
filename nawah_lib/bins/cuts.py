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
    def whole(cls, index: Index) -> "SequenceRange":
        return cls(index, range(index.sequences), range(1, index.documents))

    @property
    def bytes(self) -> range:
        return range(*map(self.index.offset, (self.sequences.start, self.sequences.stop)))

    @property
    def documents(self) -> int:
        return len(self.inner) + (not self.continued)


class _Items:
    """The sequences or the documents of a dataset, by the byte at which each starts."""

    def __init__(self, index: Index, by_documents: bool) -> None:
        self.index, self.by_documents = index, by_documents
        self.name = "documents" if by_documents else "sequences"
        self.count = index.documents if by_documents else index.sequences

    def start(self, item: int) -> int:
        return self.index.offset(self.index.boundaries.at(item) if self.by_documents else item)

    def first_from(self, byte: int) -> int:
        """Return the first item that starts at or after `byte`, or one past the last."""
        return bisect_left(range(self.count), byte, key=self.start)

    def last_by(self, byte: int) -> int:
        """Return the last item that starts at or before `byte`; the end counts as one."""
        return max(bisect_right(range(self.count + 1), byte, key=self.start) - 1, 0)

    def ceiling(self, byte: int) -> int:
        return self.start(self.first_from(byte))

    def floor(self, byte: int) -> int:
        return self.start(self.last_by(byte))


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
    items = _Items(index, by_documents)
    if cuts is not None:
        return _given(items, cuts, max_bytes)
    expected = min(items.count, max(num_splits or 1, index.nbytes // max(max_bytes, 1)))
    if expected > MAX_SHARDS:
        raise InputError(
            f"{index.prefix}: that would be about {expected:,} shards, and the limit is "
            f"{MAX_SHARDS:,}. Lower num_splits, or raise max_split_size_gb, which is in GiB."
        )
    if balance:
        assert num_splits, "balancing needs a number of shards"
        cuts = _balanced(items, num_splits, max_bytes)
    else:
        cuts = _filled(items, num_splits, max_bytes)
    parts = _ranges(items, cuts)
    if over := sum(len(part.bytes) > max_bytes for part in parts):
        warn(
            f"{index.prefix}: {over:,} of its {items.name} exceed the size limit of "
            f"{max_bytes:,} bytes, and each gets a shard to itself."
        )
    return parts


def _given(items: _Items, cuts: Sequence[int], max_bytes: int) -> list[SequenceRange]:
    """Cut where the caller says, if every shard then holds tokens and keeps to the size."""
    bounds = [0, *cuts, items.count]
    for first, stop in pairwise(bounds):
        if not first < stop <= items.count:
            raise InputError(
                f"{items.index.prefix}: the cuts make a shard from {first:,} up to {stop:,}. "
                f"Give rising numbers of {items.name}, from 1 to {items.count - 1:,}."
            )
        size = items.start(stop) - items.start(first)
        if not size or (size > max_bytes and stop > first + 1):
            raise InputError(
                f"{items.index.prefix}: the {items.name} from {first:,} up to {stop:,} have "
                f"{size:,} bytes, and a shard has from 1 to {max_bytes:,}. Move the cuts"
                f"{', or raise max_split_size_gb' * bool(size)}."
            )
    return _ranges(items, bounds)


def _filled(items: _Items, num_splits: int | None, max_bytes: int) -> list[int]:
    """Fill each shard until it has its number of items, or the next would not fit."""
    most = -(-items.count // (num_splits or 1))
    cuts, size_won = [0], False
    while (first := cuts[-1]) < items.count:
        stop, limit = min(first + most, items.count), items.start(first) + max_bytes
        if stop > first + 1 and items.start(stop) > limit:
            stop, size_won = max(items.last_by(limit), first + 1), True
        cuts.append(stop)
    # megatron-core cannot open a .bin of no bytes, so such a shard joins its neighbour.
    starts = {items.start(cut): cut for cut in reversed(cuts)}
    kept = [*sorted(starts.values())[:-1], items.count]
    prefix, count = items.index.prefix, len(kept) - 1
    if len(kept) < len(cuts):
        warn(f"{prefix}: {items.name} with no tokens join a neighbouring shard, so none is empty.")
    if num_splits and size_won:
        _warn_size_wins(items, count, num_splits, max_bytes)
    elif num_splits and count < num_splits:
        remedy = "; balance (--balance) gives exactly that many" if most > 1 else ""
        warn(
            f"{prefix}: {items.count:,} {items.name}, at most {most:,} in each, fill {count:,} "
            f"shards, fewer than the {num_splits:,} asked for{remedy}."
        )
    return kept


def _warn_size_wins(items: _Items, count: int, asked: int, max_bytes: int) -> None:
    warn(
        f"{items.index.prefix}: the size limit of {max_bytes:,} bytes wins over the number of "
        f"splits: {count:,} shards, where {asked:,} were asked for."
    )


def _balanced(items: _Items, asked: int, max_bytes: int) -> list[int]:
    """Cut as near to equal shares of the bytes as whole items and the size limit allow."""
    total = items.index.nbytes
    # Counted from the end: the earliest and the latest byte at which the last k shards can start.
    earliest, latest = [total], [total]
    while byte := earliest[-1]:
        earliest.append(min(items.ceiling(byte - max_bytes), items.floor(byte - 1)))
    count = max(asked, len(earliest) - 1)
    while len(latest) <= count:
        if not latest[-1]:
            raise InputError(
                f"{items.index.prefix}: only {len(latest) - 1:,} of its {items.name} hold tokens, "
                f"too few for exactly {asked:,} shards. Lower num_splits, or turn balance off."
            )
        latest.append(items.floor(latest[-1] - 1))
    if count > asked:
        _warn_size_wins(items, count, asked, max_bytes)
    starts = [0]
    for left in range(count - 1, 0, -1):
        target = total * (count - left) // count
        below, above = items.floor(target), items.ceiling(target)
        nearest = below if target - below <= above - target else above
        following = items.ceiling(starts[-1] + 1)
        low = max(following, earliest[left] if left < len(earliest) else 0)
        high = min(latest[left], max(items.floor(starts[-1] + max_bytes), following))
        starts.append(min(max(nearest, low), high))
    return [*map(items.first_from, starts), items.count]


def _ranges(items: _Items, cuts: list[int]) -> list[SequenceRange]:
    index, at = items.index, items.index.boundaries.at
    if items.by_documents:
        return [
            SequenceRange(index, range(at(a), at(b)), range(a + 1, b)) for a, b in pairwise(cuts)
        ]
    parts, first = [], 1
    for start, stop in pairwise(cuts):
        last = index.documents
        if stop < index.sequences:
            last = bisect_left(range(last), stop, key=at)
        parts.append(SequenceRange(index, range(start, stop), range(first, last)))
        # A boundary at the cut is the shard's end. Further ones there are empty documents.
        first = last + (at(last) == stop)
    return parts
