"""Find datasets by name, and read one or several of them as a single run of tokens."""

import glob
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.index import Column, bin_path, idx_path, read_index
from nawah_lib.bins.provenance import read_provenance
from nawah_lib.runs.errors import InputError

_SCAN = 1 << 20  # tokens at a time


def as_prefix(name: str | Path) -> Path:
    """Return the prefix that `name` means: itself, or that of the dataset's file it names."""
    path = Path(name).expanduser()
    is_prefix = bin_path(path).exists() or idx_path(path).exists()
    return (
        path.with_suffix("") if path.suffix in (".bin", ".idx", ".json") and not is_prefix else path
    )


def natural_order(prefixes: Iterable[Path]) -> list[Path]:
    """Sort so that `split_999` comes before `split_1000`."""

    def key(prefix: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(prefix))
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    return sorted(prefixes, key=lambda prefix: (key(prefix), prefix))


def _matches(pattern: str) -> list[Path]:
    files = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (it may be absolute)
    return natural_order({one.with_suffix("") for one in files if one.suffix in (".bin", ".idx")})


def find_datasets(name: str | Path) -> list[Path]:
    """Return the prefixes that `name` stands for, in order.

    `name` is a prefix, a .bin or .idx, the stem of shards (`out/split` for `out/split_000`,
    ...), a folder or a glob. Raises InputError if it matches nothing.
    """
    prefix = as_prefix(name)
    if bin_path(prefix).is_file() or idx_path(prefix).is_file():
        return [prefix]
    literal = glob.escape(str(prefix))
    numbered = re.compile(rf"{re.escape(prefix.name)}_[0-9]{{3,}}")
    if shards := [one for one in _matches(f"{literal}_*") if numbered.fullmatch(one.name)]:
        for place, shard in enumerate(shards):
            if shard.name != f"{prefix.name}_{place:03d}":
                raise InputError(
                    f"{prefix}_{place:03d}: this shard is missing, but {shard.name} is there. "
                    "Run the split again, or name the shards that you mean with a glob."
                )
        return shards
    for pattern in (f"{literal}/*", str(prefix), f"{prefix}.bin"):
        if found := _matches(pattern):
            return found
    raise InputError(
        f"{name}: no dataset there ({bin_path(prefix).name} and {idx_path(prefix).name} do not "
        "exist). Give the prefix of a .bin/.idx pair, a folder of them, or a glob."
    )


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
    declared = read_provenance(prefix)
    if index:
        return Column(path, 0, index.dtype, index.tokens)
    if declared:
        return Column(path, 0, np.dtype(declared.token_type), declared.tokens)
    if (size := path.stat().st_size) % 2:
        raise InputError(
            f"{path}: its size, {size:,} bytes, is odd, and a .bin with no .idx holds 2-byte "
            "uint16 tokens. It is cut: copy it again."
        )
    return Column(path, 0, np.dtype("<u2"), size // 2)


def open_tokens(sources: str | Path | Sequence[str | Path]) -> Tokens:
    """Open datasets, shards or raw uint16 bins, named as for `find_datasets`, as one run.

    Every index is checked, and every size against its declared token count.
    """
    names = [sources] if isinstance(sources, str | Path) else sources
    if not names:
        raise InputError("No token bins were named. Give at least one prefix or .bin file.")
    return Tokens([prefix for name in names for prefix in find_datasets(name)])
