"""Find datasets by name, check them against our records of them, and read them as one run.

A record is `PREFIX.json` beside the dataset, the manifest of the stage that wrote it, or the list
of files that `nawah split` or `nawah merge` published.
"""

import glob
import json
import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nawah_lib.bins.index import (
    MAX_SHARDS,
    TOKEN_TYPES,
    Column,
    bin_path,
    blocks,
    idx_path,
    read_index,
)
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.file_sets import RECORDS, published
from nawah_lib.runs.files import atomic_path
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import read_manifest

FORMAT = "nawah-bins"
FORMAT_VERSION = 1
SUFFIXES = (".bin", ".idx", ".json")
# What split and merge publish their files as
SHARD_SET, MERGED_SET = "{}.shards", "{}.merged"
_SHARD = re.compile(r"(.+)_([0-9]{3}|[1-9][0-9]{3,})")
_MAX_BYTES = 1 << 16  # of a sidecar
_LFS_POINTER = "version https://git-lfs"
_SCAN = 1 << 20  # tokens at a time

Name = str | Path


@dataclass(frozen=True)
class Provenance:
    """What a .bin holds. Split and merge also record its digest, and split the set it is in."""

    tokens: int
    tokenizer: str = ""  # its fingerprint; empty where it is not known
    token_type: str = "uint16"
    digest: str = field(default="", compare=False)
    shards: int = field(default=0, compare=False)  # how many the split made
    split: str = field(default="", compare=False)  # a digest of all of them

    def to_json(self) -> str:
        """Return the text of the sidecar."""
        record = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        unset = [name for name in ("digest", "shards", "split") if not record[name]]
        return json.dumps({k: v for k, v in record.items() if k not in unset}, indent=2) + "\n"


def provenance_path(prefix: Name) -> Path:
    """Return `PREFIX.json`; a dot in the prefix is kept."""
    return Path(f"{prefix}.json")


def _sidecar_text(path: Path) -> str:
    data = path.read_bytes() if path.is_file() else b""
    return data.decode(json.detect_encoding(data), "replace").strip("\0 \t\r\n")


def is_provenance(path: Path) -> bool:
    """Tell a sidecar, also a damaged one, from a user's file such as a dataset's corpus."""
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return path.is_symlink() and not path.exists()
    text = _sidecar_text(path)
    return (
        f'"{FORMAT}"' in text
        or ('"format_version"' in text and '"token_type"' in text)
        or text.startswith(_LFS_POINTER)
        or Provenance(0).to_json().startswith(text)  # It is empty, or cut before its format.
    )


def write_provenance(prefix: Name, provenance: Provenance) -> None:
    """Write the sidecar of `prefix` atomically."""
    with atomic_path(provenance_path(prefix)) as temporary:
        temporary.write_text(provenance.to_json(), encoding="utf-8")


def _read_sidecar(prefix: Name) -> Provenance | None:
    path = provenance_path(prefix)
    if not is_provenance(path):
        return None
    text, otherwise = _sidecar_text(path), "or delete it to use the bins with no check against it"
    if text.startswith(_LFS_POINTER):
        raise InputError(
            f"{path}: a Git LFS pointer, not its data. Run `git lfs pull`, {otherwise}."
        )
    try:
        record = json.loads(text)
        version = int(record["format_version"])
        if version <= FORMAT_VERSION:
            found = Provenance(
                int(record["tokens"]),
                str(record.get("tokenizer", "")),
                record.get("token_type", "uint16"),
                str(record.get("digest", "")),
                int(record.get("shards", 0)),
                str(record.get("split", "")),
            )
            if found.token_type not in [dtype.name for dtype in TOKEN_TYPES.values()]:
                raise ValueError(f"no token type is called {found.token_type}")
            if not 0 <= found.shards <= 4 * MAX_SHARDS:
                raise ValueError(f"no split has {found.shards} shards")
            return found
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        cause = repr(error) if text else "it is empty"
        raise InputError(f"{path}: damaged ({cause}). Copy it again, {otherwise}.") from None
    raise InputError(
        f"{path}: format version {version} is newer than the {FORMAT_VERSION} that this "
        "release reads. Upgrade nawah."
    )


def read_provenance(prefix: Name) -> Provenance | None:
    """Return the sidecar of `prefix`, or None where it has none.

    Raises InputError if the sidecar is damaged or newer, or the .bin has another size.
    """
    if not (found := _read_sidecar(prefix)):
        return None
    declared = found.tokens * np.dtype(found.token_type).itemsize
    if (size := bin_path(prefix).stat().st_size) != declared:
        raise InputError(
            f"{bin_path(prefix)}: its size is {size:,} bytes, but {provenance_path(prefix).name} "
            f"declares {found.tokens:,} {found.token_type} tokens, {declared:,} bytes. Copy it "
            "again, or rebuild it."
        )
    return found


def check_tokenizer(prefix: Name, fingerprint: str, tokenizer: str | Path) -> None:
    """Refuse a dataset that records another tokenizer than the one at `tokenizer`."""
    found = read_provenance(prefix)
    if found and found.tokenizer and found.tokenizer != fingerprint:
        raise InputError(
            f"{bin_path(prefix)}: it was made by another tokenizer (fingerprint "
            f"{found.tokenizer[:12]}) than {tokenizer} ({fingerprint[:12]}). Give the tokenizer "
            "that made it, or encode the corpus again with this one."
        )


class Records:
    """The digests that stages, split and merge keep of their files. Each record is read once."""

    def __init__(self, memo: Path | None = None) -> None:
        self._memo = memo
        self._published, self._outputs = cache(published), cache(_stage_outputs)

    def of(self, prefix: Path) -> dict[str, str]:
        """Return file name -> digest for the set that `prefix` was written in, if it is known.

        A dataset with another index than the recorded one was since replaced, and has no record.
        """
        folder, index = prefix.parent, idx_path(prefix)
        shard = _SHARD.fullmatch(prefix.name)
        sets = [
            self._published(folder, MERGED_SET.format(prefix.name)),
            self._published(folder, SHARD_SET.format(shard[1])) if shard else {},
            self._outputs(folder),
        ]
        for files in sets:
            if (digest := files.get(index.name)) and (
                not index.exists() or fingerprint_file(index, self._memo) == digest
            ):
                return files
        return {}

    def check_digest(self, prefix: Path) -> bool:
        """Refuse a .bin that changed since we wrote it. Returns False if it has no digest."""
        path, sidecar = bin_path(prefix), read_provenance(prefix)
        digest = (sidecar and sidecar.digest) or self.of(prefix).get(path.name)
        if digest and fingerprint_file(path, self._memo) != digest:
            raise InputError(
                f"{path}: its bytes changed after Nawah wrote it, since its digest is not the "
                "recorded one. Copy it again, or rebuild it. If you changed it on purpose, copy "
                "its .bin and .idx to another name."
            )
        return bool(digest)


def _stage_outputs(folder: Path) -> dict[str, str]:
    with suppress(InputError):  # Other tools write a manifest.json too.
        if manifest := read_manifest(folder):
            return manifest.outputs
    return {}


def as_prefix(name: Name) -> Path:
    """Return the prefix that `name` means: itself, or that of the dataset's file it names."""
    path = Path(name).expanduser()
    return path.with_suffix("") if path.suffix in SUFFIXES and not _exists(path) else path


def _exists(prefix: Path) -> bool:
    return bin_path(prefix).is_file() or idx_path(prefix).is_file()


def natural_order(prefixes: Iterable[Path]) -> list[Path]:
    """Sort so that `split_999` comes before `split_1000`."""

    def key(prefix: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(prefix))
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    return sorted(prefixes, key=lambda prefix: (key(prefix), prefix))


def _matches(pattern: str) -> list[Path]:
    files = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (it may be absolute)
    return natural_order({one.with_suffix("") for one in files if one.suffix in (".bin", ".idx")})


def shard_name(stem: str, number: int) -> str:
    """Return the name of a split's shard, such as `split_002`."""
    return f"{stem}_{number:03d}"


def numbered(stem: Path) -> dict[int, Path]:
    """Return number -> prefix for the datasets that are named like shards of `stem`, in order."""
    names = (_SHARD.fullmatch(one.name) for one in _matches(f"{glob.escape(str(stem))}_*"))
    return {int(m[2]): stem.parent / m[0] for m in names if m and m[1] == stem.name}


def _stem(prefix: Path) -> Path | None:
    shard = _SHARD.fullmatch(prefix.name)
    return prefix.parent / shard[1] if shard else None


def _expected_shards(stem: Path, present: dict[int, Path]) -> list[Path] | None:
    """Return the shards that a split made, by its records, or None if there is no record."""
    first = next(iter(present.values()))
    if (sidecar := _read_sidecar(first)) and sidecar.shards:
        for shard in present.values():
            other = _read_sidecar(shard)
            is_merged = other and other.digest and not other.split
            if other and other.split != sidecar.split and not is_merged:
                raise InputError(
                    f"{shard} and {first.name} come from different splits. Keep all of one "
                    "split's shards, and move the others away."
                )
        return [stem.parent / shard_name(stem.name, n) for n in range(sidecar.shards)]
    listed = [stem.parent / name for name in Records().of(first) if name.endswith(".idx")]
    prefixes = [file.with_suffix("") for file in listed]
    return natural_order(prefix for prefix in prefixes if _stem(prefix) == stem) or None


def _whole_split(stem: Path, pattern: str = "*", *, is_split: bool = False) -> list[Path]:
    """Return the shards of `stem`, refusing the lack of any whose name `pattern` would match.

    Without a record only a gap shows. Numbered datasets with no `_000` need not be shards at
    all, unless the caller knows that this `is_split`.
    """
    if not (present := numbered(stem)):
        return []
    if (expected := _expected_shards(stem, present)) is None:
        sidecar = _read_sidecar(next(iter(present.values())))
        if not (is_split or 0 in present or (sidecar and not sidecar.digest)):
            return []
        # `data_2024` is a shard only if the numbers run up to it.
        last = max((n for n in present if n < max(1000, 2 * len(present))), default=-1)
        expected = [stem.parent / shard_name(stem.name, n) for n in range(last + 1)]
    for shard in expected:
        names = [shard.name + suffix for suffix in ("", ".bin", ".idx")]
        if not _exists(shard) and any(fnmatchcase(name, pattern) for name in names):
            raise InputError(
                f"{shard}: this shard is missing, so the split is not whole. Copy it, or "
                "run the split again. To use some shards on purpose, name each by its prefix, "
                "with no suffix."
            )
    return expected


def _require_whole_folder(folder: Path) -> None:
    """Notice a dataset, or a split, of which a folder has nothing left but our record."""

    def missing(files: Iterable[str]) -> list[Path]:
        prefixes = (folder / name.removesuffix(".idx") for name in files if name.endswith(".idx"))
        return [prefix for prefix in prefixes if not _exists(prefix)]

    for prefix in missing(_stage_outputs(folder)):
        raise InputError(
            f"{prefix}: it is missing, though manifest.json lists it. Copy it, or run the stage "
            "again. To use the rest on purpose, name them by their prefixes or stems."
        )
    # A folder of the user's own may have been cleared of a split on purpose.
    for record in sorted(folder.glob(f"{RECORDS}/{SHARD_SET.format('*')}.written")):
        for prefix in missing(published(folder, record.stem))[:1]:
            warn(f"{prefix} is gone, with all of its split. If that is meant, delete {record}.")


def find_datasets(names: Name | Sequence[Name]) -> list[Path]:
    """Return the prefixes that one or more names stand for, in order.

    A name is a prefix, a .bin or .idx, the stem of shards (`out/split` for `out/split_000`,
    ...), a folder or a glob. Raises InputError if one matches nothing, or a shard that it would
    have matched is missing. Files count as a glob, which a shell may have expanded, so only
    prefixes name a part of a split that is not whole.
    """
    found: list[Path] = []
    wanted: dict[tuple[Path | None, str], None] = {}  # stems, each with the pattern that named it
    on_purpose: set[Path | None] = set()
    folders: list[Path] = []
    for name in [names] if isinstance(names, str | Path) else names:
        prefix, pattern = as_prefix(name), "*"
        if _exists(Path(name).expanduser()):
            found.append(prefix)
            on_purpose.add(_stem(prefix))
            continue
        if _exists(prefix):
            matches = [prefix]
        elif shards := _whole_split(prefix, is_split=True):
            found += shards
            for other in natural_order(set(numbered(prefix).values()) - set(shards))[:1]:
                warn(f"{other} is no part of the split {prefix}, so it is left out.")
            continue
        elif matches := _matches(f"{glob.escape(str(prefix))}/*"):
            folders.append(prefix)
        else:
            matches, pattern = _matches(str(prefix)) or _matches(f"{prefix}.bin"), prefix.name
        if not matches:
            raise InputError(
                f"{name}: no dataset there ({bin_path(prefix).name} and {idx_path(prefix).name} "
                "do not exist). Give the prefix of a .bin/.idx pair, a folder of them, or a glob."
            )
        found += matches
        wanted |= dict.fromkeys((_stem(match), pattern) for match in matches)
    for stem, pattern in wanted:
        if stem:
            _whole_split(stem, pattern)
    for folder in folders:
        _require_whole_folder(folder)
    for stem in sorted(filter(None, on_purpose)):
        try:
            _whole_split(stem)
        except InputError:
            warn(f"The split {stem} is not whole. The shards that were named are used as they are.")
    return found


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
    declared = read_provenance(prefix)
    if index:
        return Column(path, 0, index.dtype, index.tokens)
    if declared:
        return Column(path, 0, np.dtype(declared.token_type), declared.tokens)
    if Records().of(prefix):
        raise InputError(
            f"{idx_path(prefix)}: it is missing, and only it says the type of the tokens. "
            "Copy it again, or rebuild the dataset."
        )
    if (size := path.stat().st_size) % 2:
        raise InputError(
            f"{path}: its size, {size:,} bytes, is odd, and a .bin with no .idx holds 2-byte "
            "uint16 tokens. It is cut: copy it again."
        )
    return Column(path, 0, np.dtype("<u2"), size // 2)


def open_tokens(sources: Name | Sequence[Name]) -> Tokens:
    """Open datasets, shards or raw uint16 bins, named as for `find_datasets`, as one run.

    Every index is checked, every size against its declared token count, and every split for
    missing shards.
    """
    if not (prefixes := find_datasets(sources)):
        raise InputError("No token bins were named. Give at least one prefix or .bin file.")
    return Tokens(prefixes)
