"""`PREFIX.json`: how many tokens a dataset declares, and which tokenizer made them."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from nawah_lib.bins.index import TOKEN_TYPES, bin_path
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
