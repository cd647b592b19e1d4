"""Read shards back through megatron-core, which is the judge of what we write."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.bins.copying import PlannedDataset
from nawah_lib.bins.cuts import SequenceRange
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import remove

_COMPARED_TOKENS = 1 << 22  # At a time


def read_back(shards: Sequence[PlannedDataset], folder: Path) -> None:
    """Refuse a shard that megatron-core does not read as planned, and delete the work `folder`."""
    say(f"Reading {len(shards):,} shards back through megatron-core.")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # About Apex and Transformer Engine, which only train
        from megatron.core.datasets.indexed_dataset import IndexedDataset

    with Progress("Reading back", len(shards), "shards") as progress:
        for shard in shards:
            (part,) = shard.parts
            dataset = IndexedDataset(str(folder / shard.name), bool(part.index.modes), mmap=False)
            if field := _difference(dataset, part):
                remove(folder)  # Or the next run would keep the wrong shard.
                raise InputError(
                    f"{shard.name}: {field}: megatron-core reads something else than "
                    f"{part.index.prefix} holds. Check the disk and that nothing is writing the "
                    "input, then run again."
                )
            progress.advance()


def _difference(shard: Any, part: SequenceRange) -> str:
    """Name the first field in which an `IndexedDataset` differs from `part`; "" if none does."""
    source, dtype = part.index, part.index.dtype
    first, stop = part.sequences.start, part.sequences.stop
    inner = source.boundaries[part.inner.start : part.inner.stop] - first
    fields = {
        "lengths": (shard.sequence_lengths, source.lengths[first:stop]),
        "offsets": (shard.index.sequence_pointers, source.offsets[first:stop] - part.bytes.start),
        "document boundaries": (shard.document_indices, np.r_[0, inner, stop - first]),
        "modes": (shard.index.sequence_modes, source.modes and source.modes[first:stop]),
    }
    if wrong := [name for name, pair in fields.items() if not np.array_equal(*pair)]:
        return wrong[0]
    tokens = source.data(first, stop)
    for at in range(0, len(tokens), _COMPARED_TOKENS):
        expected = tokens[at : at + _COMPARED_TOKENS]
        found = shard.bin_reader.read(dtype.type, len(expected), at * dtype.itemsize)
        if found.tobytes() != expected.tobytes():
            return "tokens"
    return ""
