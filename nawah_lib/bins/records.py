"""What Nawah recorded of a dataset when it wrote it, and the check of a dataset against that.

The sidecar `PREFIX.json` travels with the dataset. The digests of the files of a whole split, merge
or stage stay in their folder.
"""

import json
import re
from codecs import BOM_UTF8
from dataclasses import asdict, field
from functools import cache
from itertools import count
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from pydantic.dataclasses import dataclass

from nawah_lib.bins.index import bin_path, damaged, idx_path
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import RECORDS, atomic_path
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import memo_folder, stage_in
from nawah_lib.runs.publish import written

FORMAT = "nawah-bins"
FORMAT_VERSION = 1
SHARD_SET, MERGED_SET = "{}.shards", "{}.merged"  # The names of the records of split and merge
_MARK = f'"format":"{FORMAT}"'.encode()  # How a sidecar starts, less its spaces
_MAX_BYTES = 1 << 16  # A larger PREFIX.json is no sidecar, and may be the dataset's corpus.


@dataclass(frozen=True)
class Provenance:
    """What a .bin holds. Split and merge also record its digest, and split the set it is in."""

    tokens: int
    tokenizer: str = ""  # Its fingerprint; empty where it is not known
    token_type: Annotated[str, Field(pattern="^(u?int(8|16)|(int|float)(32|64))$")] = "uint16"
    digest: str = field(default="", compare=False)
    shards: int = field(default=0, compare=False)  # How many the split made
    split: str = field(default="", compare=False)  # A digest of all of them

    def to_json(self) -> str:
        """Return the text of the sidecar."""
        record = {"format": FORMAT, "format_version": FORMAT_VERSION, **asdict(self)}
        unset = [name for name in ("digest", "shards", "split") if not record[name]]
        return json.dumps({k: v for k, v in record.items() if k not in unset}, indent=2) + "\n"


def shard_stem(prefix: Path) -> Path | None:
    """Return `out/split` for the shard `out/split_002`, and None for a dataset of another name."""
    shard = re.fullmatch(r"(.+)_([0-9]{3}|[1-9][0-9]{3,})", prefix.name)
    return prefix.parent / shard[1] if shard else None


def provenance_path(prefix: str | Path) -> Path:
    """Return `PREFIX.json`; a dot in the prefix is kept."""
    return Path(f"{prefix}.json")


def write_provenance(prefix: str | Path, provenance: Provenance) -> None:
    """Write the sidecar of `prefix` atomically."""
    with atomic_path(provenance_path(prefix), durable=False) as temporary:
        temporary.write_text(provenance.to_json(), encoding="utf-8")


def has_sidecar(prefix: str | Path) -> bool:
    """Tell whether `PREFIX.json` is a sidecar, or what is left of one, and not someone else's."""
    path = provenance_path(prefix)
    if not path.is_file() or path.stat().st_size > _MAX_BYTES:
        return False
    text = re.sub(rb"[^!-~]", b"", data := path.read_bytes())  # Less spaces and NULs
    is_truncated = (b"{" + _MARK).startswith(text) and data.removeprefix(BOM_UTF8).isascii()
    return is_truncated or _MARK in text or data.startswith(b"version https://git-lfs")


def read_provenance(prefix: str | Path) -> Provenance | None:
    """Return the sidecar of `prefix`, or None if it has none.

    Raises InputError if it is damaged, newer or a Git LFS pointer.
    """
    if not has_sidecar(prefix):
        return None
    path = provenance_path(prefix)
    try:
        record: Any = json.loads(path.read_bytes())
        if record["format_version"] > FORMAT_VERSION:
            raise ValueError("its format is of a later release; upgrade Nawah")
        return Provenance(**record)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path}: it cannot be read ({' '.join(str(error).split())}). Copy it again, or delete "
            "it to use the bins with no check against it."
        ) from None


def dataset_files(prefix: Path) -> list[Path]:
    """Return a dataset's .bin and .idx and, if it has one, its sidecar."""
    sidecar = [provenance_path(prefix)] if has_sidecar(prefix) else []
    return [bin_path(prefix), idx_path(prefix), *sidecar]


def check_tokenizer(prefix: str | Path, fingerprint: str, tokenizer: str | Path) -> None:
    """Refuse a dataset that records another tokenizer than the one at `tokenizer`."""
    found = read_provenance(prefix)
    if found and found.tokenizer and found.tokenizer != fingerprint:
        raise InputError(
            f"{bin_path(prefix)}: it was made by another tokenizer (fingerprint "
            f"{found.tokenizer[:12]}) than {tokenizer} ({fingerprint[:12]}). Give the tokenizer "
            "that made it, or encode the corpus again with this one."
        )


def check_size(prefix: Path, declared: Provenance) -> None:
    """Refuse a .bin that does not have the size that its sidecar declares."""
    expected = declared.tokens * np.dtype(declared.token_type).itemsize
    if (size := bin_path(prefix).stat().st_size) != expected:
        cause = f"its sidecar declares {declared.tokens:,} {declared.token_type} tokens"
        raise damaged(bin_path(prefix), f"its size is {size:,} bytes, but {cause}")


class Records:
    """The digests that stages, split and merge keep of their files. Each record is read once.

    The digest of a large file is remembered until the file is touched: in `memo`, or else beside
    its record. With `remember` off, every file is read.
    """

    def __init__(self, memo: Path | None = None, *, remember: bool = True) -> None:
        self._memo, self._remember = memo, remember
        self._written, self.stage_outputs = cache(written), cache(_stage_outputs)

    def shard_count(self, stem: Path) -> int:
        """Return how many shards of `stem`, from `_000` on, a split or a stage has recorded."""
        folder = stem.parent
        files = self._written(folder, SHARD_SET.format(stem.name)) or self.stage_outputs(folder)
        return next(n for n in count() if f"{stem.name}_{n:03d}.idx" not in files)

    def check(self, prefix: Path) -> bool:
        """Refuse a dataset that is not as Nawah wrote it. Returns whether it has a digest."""
        folder, stem = prefix.parent, shard_stem(prefix)
        records = [
            self._written(folder, MERGED_SET.format(prefix.name)),
            self._written(folder, SHARD_SET.format(stem.name)) if stem else {},
            self.stage_outputs(folder),
        ]
        records = [files for files in records if bin_path(prefix).name in files]
        if sidecar := read_provenance(prefix):
            check_size(prefix, sidecar)
            records += [{bin_path(prefix).name: sidecar.digest}] if sidecar.digest else []
        for file in (bin_path(prefix), idx_path(prefix)):
            digests = [files[file.name] for files in records if file.name in files]
            if digests and fingerprint_file(file, self._memo_for(folder)) not in digests:
                raise InputError(
                    f"{file}: its bytes changed after Nawah wrote it, since its digest is not the "
                    "recorded one. Copy it again, or rebuild it. If you changed it on purpose, "
                    "copy the dataset's .bin and .idx to another name."
                )
        return bool(records)

    def _memo_for(self, folder: Path) -> Path | None:
        if not self._remember:
            return None
        if self.stage_outputs(folder):  # The stage has noted its digests there.
            return memo_folder(folder.absolute().parent)
        return self._memo or folder / RECORDS / "fingerprints"


def _stage_outputs(folder: Path) -> dict[str, str]:
    return manifest.outputs if (manifest := stage_in(folder)) else {}
