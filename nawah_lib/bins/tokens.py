"""Read the tokens of one or more datasets as one run of ids."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.index import Column, bin_path, blocks, damaged, idx_path, read_index
from nawah_lib.bins.names import Names, find_datasets
from nawah_lib.bins.records import Records, check_size, read_provenance
from nawah_lib.runs.errors import InputError

_SCAN = 1 << 20  # Tokens at a time


class Tokens:
    """The tokens of several .bin files, end to end. Holds no open file, and can be pickled."""

    def __init__(self, prefixes: Sequence[Path]) -> None:
        self.prefixes = list(prefixes)
        self._columns = [_token_column(prefix) for prefix in prefixes]
        self._starts = [0, *accumulate(map(len, self._columns))]
        self.dtype = np.result_type(*{column.dtype for column in self._columns})

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> NDArray:
        """Return `count` tokens from `start`, across the files' ends, as a new array."""
        start, stop = int(start), int(start) + int(count)
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"tokens {start:,} to {stop:,} are not among {len(self):,}")
        parts = [np.empty(0, self.dtype)]
        while start < stop:
            file = bisect_right(self._starts, start) - 1
            first = self._starts[file]
            parts.append(self._columns[file][start - first : stop - first])
            start += len(parts[-1])
        return np.concatenate(parts)

    def count(self, token: int | None) -> int:
        """Count the places that hold an id. None is nowhere, and nothing is read for it."""
        columns = [] if token is None else self._columns
        return sum(int((ids == token).sum()) for one in columns for ids in blocks(one))

    def check_ids(self, vocab_size: int) -> None:
        """Read every token, and refuse the first that is no id below `vocab_size`."""
        for column in self._columns:
            for start in range(0, len(column), _SCAN):
                ids = column[start : start + _SCAN]
                whole = ids.dtype.kind != "f" or bool((ids == np.floor(ids)).all())
                if whole and ids.min() >= 0 and ids.max() < vocab_size:
                    continue
                at = int(((ids < 0) | (ids >= vocab_size) | (ids != np.floor(ids))).argmax())
                raise InputError(
                    f"{column.path}: token {start + at:,} has the id {ids[at]}, outside the "
                    f"tokenizer's vocabulary of {vocab_size:,}. Give the tokenizer that made it."
                )


def _token_column(prefix: Path) -> Column:
    path = bin_path(prefix)
    index = read_index(prefix) if idx_path(prefix).exists() else None
    if declared := read_provenance(prefix):
        check_size(prefix, declared)
    if index:
        return Column(path, 0, index.dtype, index.tokens)
    if declared:
        return Column(path, 0, np.dtype(declared.token_type), declared.tokens)
    if (size := path.stat().st_size) % 2:
        raise damaged(path, f"its size, {size:,}, is odd, and a .bin with no .idx holds uint16")
    return Column(path, 0, np.dtype("<u2"), size // 2)


def open_tokens(sources: Names, *, memo: Path | None = None, check: bool = True) -> Tokens:
    """Open datasets, shards or raw uint16 bins, named as for `find_datasets`, as one run.

    Refuses a damaged index, a split that lacks a shard and, unless `check` is off, a file that
    differs from its recorded digest. `memo` is where the digests of large files are remembered.
    """
    if not (prefixes := find_datasets(sources)):
        raise InputError("No token bins were named. Give at least one prefix or .bin file.")
    tokens, records = Tokens(prefixes), Records(memo)
    for prefix in dict.fromkeys(prefixes) if check else ():
        records.check(prefix)
    return tokens
