"""Find datasets by name, read them as one run of tokens, and keep `PREFIX.json` beside each."""

import glob
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.index import TOKEN_TYPES, Column, bin_path, idx_path, read_index
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path

FORMAT = "nawah-bins"
FORMAT_VERSION = 1
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Provenance:
    """What a .bin holds."""

    tokens: int
    tokenizer: str = ""  # its fingerprint; empty where it is not known
    token_type: str = "uint16"

    def to_json(self) -> str:
        """Return the text of the sidecar."""
        record = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        return json.dumps(record, indent=2) + "\n"


def provenance_path(prefix: str | Path) -> Path:
    """Return `PREFIX.json`; a dot in the prefix is kept."""
    return Path(f"{prefix}.json")


def is_provenance(path: Path) -> bool:
    """Tell a sidecar from a user's file of the same name, such as the corpus behind a dataset."""
    return (
        path.is_file()
        and path.stat().st_size <= _MAX_BYTES
        and f'"{FORMAT}"'.encode() in path.read_bytes()
    )


def write_provenance(prefix: str | Path, provenance: Provenance) -> None:
    """Write the sidecar of `prefix` atomically."""
    with atomic_path(provenance_path(prefix)) as temporary:
        temporary.write_text(provenance.to_json(), encoding="utf-8")


def read_provenance(prefix: str | Path) -> Provenance | None:
    """Return the sidecar of `prefix`, or None where it has none.

    Raises InputError if the sidecar is damaged or newer, or the .bin has another size.
    """
    path = provenance_path(prefix)
    if not is_provenance(path):
        return None
    itemsizes = {dtype.name: dtype.itemsize for dtype in TOKEN_TYPES.values()}
    try:
        record = json.loads(path.read_bytes())
        version = int(record["format_version"])
        if version <= FORMAT_VERSION:
            found = Provenance(
                int(record["tokens"]),
                str(record.get("tokenizer", "")),
                record.get("token_type", "uint16"),
            )
            declared = found.tokens * itemsizes[found.token_type]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: damaged ({error!r}). Rebuild the bins, or delete this file to use them "
            "without a record of their tokenizer."
        ) from None
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path}: format version {version} is newer than the {FORMAT_VERSION} that this "
            "release reads. Upgrade nawah."
        )
    if (size := bin_path(prefix).stat().st_size) != declared:
        raise InputError(
            f"{bin_path(prefix)}: its size is {size:,} bytes, but {path.name} declares "
            f"{found.tokens:,} {found.token_type} tokens, {declared:,} bytes. Copy it again, or "
            "rebuild it."
        )
    return found


def check_tokenizer(prefix: str | Path, fingerprint: str, tokenizer: str | Path) -> None:
    """Refuse a dataset that records another tokenizer than the one at `tokenizer`."""
    found = read_provenance(prefix)
    if found and found.tokenizer and found.tokenizer != fingerprint:
        raise InputError(
            f"{bin_path(prefix)}: it was made by another tokenizer (fingerprint "
            f"{found.tokenizer[:12]}) than {tokenizer} ({fingerprint[:12]}). Give the tokenizer "
            "that made it, or encode the corpus again with this one."
        )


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
