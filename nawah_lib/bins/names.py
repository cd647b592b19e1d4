"""Find the datasets that a name stands for, and refuse a split that lacks a shard."""

import glob
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from nawah_lib.bins.index import bin_path, idx_path
from nawah_lib.bins.records import Records, read_provenance, shard_stem
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.publish import finish_publishing

Names = str | Path | Sequence[str | Path]
"""Prefixes, .bin or .idx files, stems of shards (`out/split` for `out/split_000`, ...), folders or
globs."""


def as_prefix(name: str | Path) -> Path:
    """Return the prefix that `name` means: itself, or that of the dataset's file it names."""
    finish_publishing(path := Path(name).expanduser())
    is_file_name = path.suffix in (".bin", ".idx", ".json") and not _exists(path)
    return path.with_suffix("") if is_file_name else path


def _exists(prefix: Path) -> bool:
    return bin_path(prefix).is_file() or idx_path(prefix).is_file()


def natural_order(paths: Iterable[Path]) -> list[Path]:
    """Sort so that `split_999` comes before `split_1000`."""

    def key(path: Path) -> list[str | int]:
        parts = re.split(r"([0-9]+)", str(path))
        return [int(part) if place % 2 else part for place, part in enumerate(parts)]

    return sorted(paths, key=lambda path: (key(path), path))


def _matches(pattern: str) -> list[Path]:
    files = map(Path, glob.glob(pattern, recursive=True))  # noqa: PTH207 (it may be absolute)
    return natural_order({one.with_suffix("") for one in files if one.suffix in (".bin", ".idx")})


def shards_of(stem: Path) -> dict[int, Path]:
    """Return number -> prefix for the shards of `stem` that are on the disk, in order.

    These are what a reader takes for the split, and so what a new split replaces. `data_2024` is
    a shard only among so many that the numbers could run up to it.
    """
    found = [one for one in _matches(f"{glob.escape(str(stem))}_*") if shard_stem(one) == stem]
    numbered = {int(one.name.rpartition("_")[2]): one for one in found}
    return {n: one for n, one in numbered.items() if n < max(1000, 2 * len(found))}


def _missing_shards(stem: Path, records: Records, *, is_split: bool = False) -> list[Path]:
    """Return the shards that the split `stem` lacks, and refuse shards of two splits.

    With no record of their number only a gap shows. Numbered datasets with no `_000` may then
    be no split at all, unless the caller knows that this `is_split`.
    """
    if not (present := shards_of(stem)):
        return []
    sidecars = {shard: one for shard in present.values() if (one := read_provenance(shard))}
    first = next((one for one in sidecars.values() if one.split), None)
    strays = [s for s, one in sidecars.items() if first and one.split not in ("", first.split)]
    count = first.shards if first else records.shard_count(stem)
    if not count and (is_split or 0 in present):
        count = max(present) + 1
    if strays := strays + [shard for n, shard in present.items() if n >= count > 0]:
        raise InputError(
            f"{strays[0]}: it is not of the same split as {present[min(present)].name}, which has "
            f"{count:,} shards. Keep one split's shards, and move the others away."
        )
    # So many numbers are enough to show a gap, whatever a damaged sidecar says.
    numbers = range(min(count, max(present) + 1000))
    return [Path(f"{stem}_{n:03d}") for n in numbers if n not in present]


def _refuse_missing(prefixes: Iterable[Path], pattern: str = "*") -> None:
    """Refuse the first of these absent datasets whose name `pattern` would have matched."""
    for prefix in prefixes:
        if any(fnmatchcase(prefix.name + suffix, pattern) for suffix in ("", ".bin", ".idx")):
            raise InputError(
                f"{prefix}: this shard is missing, so the data is not whole. Copy or rebuild it. "
                "To use the rest on purpose, name each dataset by its prefix, with no suffix."
            )


def find_datasets(names: Names) -> list[Path]:
    """Return the prefixes that one or more names stand for, in order.

    Raises InputError if a name matches nothing, or a shard that it would have matched is missing.
    Files count as a glob that a shell has expanded, so only prefixes name a part of a split that
    is not whole.
    """
    records, found = Records(), []
    spelling: dict[Path, Path] = {}  # A shell's `split_*` names each dataset by three files.
    wanted: dict[tuple[Path | None, str], None] = {}  # Stems, with the glob that named each, if any
    for name in map(Path, [names] if isinstance(names, str | Path) else names):
        prefix, pattern = as_prefix(name), "*"
        if spelling.setdefault(prefix, name) != name:
            continue
        if _exists(prefix):
            matches = [prefix]
            pattern = "" if prefix == name.expanduser() else pattern
        elif matches := list(shards_of(prefix).values()):
            _refuse_missing(_missing_shards(prefix, records, is_split=True))
            found += matches
            continue
        elif matches := _matches(f"{glob.escape(str(prefix))}/*"):
            listed = (prefix / one for one in records.stage_outputs(prefix) if one.endswith(".idx"))
            _refuse_missing(one for file in listed if not _exists(one := file.with_suffix("")))
        else:
            matches, pattern = _matches(str(prefix)) or _matches(f"{prefix}.bin"), prefix.name
        if not matches:
            raise InputError(f"{name}: no dataset there. Give a .bin's prefix, a folder or a glob.")
        found += matches
        wanted |= dict.fromkeys((shard_stem(match), pattern) for match in matches)
    for stem, pattern in wanted:
        try:
            if stem:
                _refuse_missing(_missing_shards(stem, records), pattern or "*")
        except InputError:
            if pattern:
                raise
            warn(f"The split {stem} is not whole. The shards that were named are used as they are.")
    return found
