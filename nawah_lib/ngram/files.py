"""Table files: the stacked tables, with what is needed to tell that they are addressed rightly."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.addressing import integer_tensor
from nawah_lib.ngram.layout import ID_LIMIT, NGramLayout
from nawah_lib.ngram.tensorfile import Blocks, TensorFile, write_tensors
from nawah_lib.runs.errors import InputError

TABLES_FILE = "ngram_tables.safetensors"
EMA_FILE = "ngram_tables_ema.safetensors"
OPTIMIZER_FILE = "ngram_optimizer.safetensors"
TABLE_FILES = (TABLES_FILE, EMA_FILE, OPTIMIZER_FILE)


def save_table_file(
    path: str | Path,
    tables: Any,
    layout: NGramLayout,
    canonical: Any,
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write `tables` [total_rows, embedding_dim] atomically, in their own floating type."""
    if not isinstance(tables, Blocks):
        tables = torch.as_tensor(tables)
    _check_tables(f"{path}: the tables to save", tables.shape, tables.dtype, layout)
    tensors = {"tables": tables, "canonical_ids": canonical_map(canonical), **_identity(layout)}
    write_tensors(path, tensors, {**_identity_text(layout), **(metadata or {})})


def read_table_metadata(
    path: str | Path, layout: NGramLayout, *, expected_canonical: Any = None
) -> Tensor:
    """Check a table file against `layout` without reading its tables; return its canonical ids."""
    with TensorFile(path) as file:
        return check_table_file(file, layout, expected_canonical)


def load_table_file(
    path: str | Path,
    layout: NGramLayout,
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
    out: Tensor | None = None,
    expected_canonical: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return (tables, canonical ids). `out`, if given, is filled and decides device and type."""
    with TensorFile(path) as file:
        canonical = check_table_file(file, layout, expected_canonical)
        if out is None:
            out = torch.empty(layout.total_rows, layout.embedding_dim, device=device, dtype=dtype)
        copy_rows(file, "tables", out)
    return out, canonical


def copy_rows_from_file(
    path: str | Path, name: str, destination: Any, *, expected_canonical: Any = None
) -> None:
    """Copy the tensor `name` into `destination`, of the same shape, 2**20 rows at a time."""
    with TensorFile(path) as file:
        if expected_canonical is not None:
            _check_canonical(file, expected_canonical)
        copy_rows(file, name, torch.as_tensor(destination))


def copy_rows(file: TensorFile, name: str, destination: Tensor) -> None:
    """Copy the tensor `name` of an open file into `destination`."""
    shape, dtype = file.describe(name)
    if shape != tuple(destination.shape):
        raise InputError(
            f"{file.path}: {name} has shape {list(shape)}, but the destination has "
            f"{list(destination.shape)}. Give a destination of the same shape."
        )
    if dtype.is_floating_point and not destination.is_floating_point():
        raise InputError(f"{file.path}: {name} needs a floating type, not {destination.dtype}.")
    with torch.no_grad():
        if not shape:
            destination.copy_(file.read(name))
            return
        for row, block in file.blocks(name):
            destination[row : row + len(block)].copy_(block)


def canonical_map(canonical: Any) -> Tensor:
    """Return a checked canonical map as int64 [vocab_size] on the CPU."""
    ids = integer_tensor("Canonical ids", canonical, ID_LIMIT).cpu()
    if ids.ndim != 1:
        raise InputError(f"The canonical map must have shape [vocab_size], not {list(ids.shape)}.")
    return ids


def check_table_file(file: TensorFile, layout: NGramLayout, expected_canonical: Any) -> Tensor:
    """Refuse a file made for another layout or tokenizer; return its canonical ids."""
    remedy = "Use the orders, heads_per_order, table_rows and BOS id that it was trained with."
    for name, wanted_text in _identity_text(layout).items():
        found_text = file.metadata.get(name, wanted_text)  # The first files had no metadata
        if found_text.replace(" ", "") != wanted_text:
            raise InputError(
                f"{file.path} has another layout: its {name} is {found_text}, "
                f"not {wanted_text}. {remedy}"
            )
    for name, wanted in _identity(layout).items():
        found = file.read(name)
        if not torch.equal(found, wanted):
            raise InputError(
                f"{file.path} has another layout: its {name} are {_brief(found)}, "
                f"not {_brief(wanted)}. {remedy}"
            )
    _check_tables(f"{file.path}: its tables", *file.describe("tables"), layout)
    return _check_canonical(file, expected_canonical)


def _check_canonical(file: TensorFile, expected: Any) -> Tensor:
    stored = file.read("canonical_ids")
    try:
        found = canonical_map(stored)
    except InputError as error:
        raise InputError(f"{file.path} is damaged: {error} Use an earlier save.") from None
    if expected is None or torch.equal(found, wanted := canonical_map(expected)):
        return found
    if len(found) != len(wanted):
        difference = f"it has {len(found)} canonical ids, not {len(wanted)}"
    else:
        token = int((found != wanted).nonzero()[0])
        difference = f"the canonical id of token {token} is {found[token]}, not {wanted[token]}"
    raise InputError(
        f"{file.path} was made with another tokenizer: {difference}. "
        "Use the tokenizer that the tables were trained with."
    )


def _check_tables(what: str, shape: Any, dtype: torch.dtype, layout: NGramLayout) -> None:
    wanted = [layout.total_rows, layout.embedding_dim]
    if list(shape) != wanted or not dtype.is_floating_point:
        raise InputError(
            f"{what} are {dtype} of shape {list(shape)}, but the layout needs floats of shape "
            f"{wanted}. Check table_rows and embedding_dim."
        )


def _identity(layout: NGramLayout) -> dict[str, Tensor]:
    return {
        "table_rows": torch.tensor(layout.table_rows),
        "hash_multipliers": torch.tensor(layout.multipliers),
    }


def _identity_text(layout: NGramLayout) -> dict[str, str]:
    return {
        "orders": json.dumps(layout.orders, separators=(",", ":")),
        "bos_token_id": str(layout.pad_token_id),
    }


def _brief(values: Tensor) -> str:
    return f"{values.flatten()[:3].tolist()} and so on (shape {list(values.shape)})"
