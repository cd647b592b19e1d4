"""Read datasets through a tokenizer, to check or show them, and shards through megatron-core."""

import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.bins.cuts import SequenceRange
from nawah_lib.bins.index import BLOCK, Column, Index, bin_path
from nawah_lib.bins.tokens import Tokens, check_tokenizer, read_provenance
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.tokenizer.folder import (
    find_tokenizer,
    load_tokenizer,
    special_tokens,
    tokenizer_fingerprint,
    unknown_id,
    vocabulary_size,
    warn_of_unknown,
)

_SAMPLED_SEQUENCES = 256
_COMPARED_TOKENS = 1 << 22  # at a time


class IdCheck:
    """Checks that datasets hold the ids of one tokenizer."""

    def __init__(self, path: Path) -> None:
        tokenizer = load_tokenizer(path)
        eos = special_tokens(path, tokenizer).get("eos")
        self.path, self.fingerprint = path, tokenizer_fingerprint(path)
        self.vocab_size, self.unknown = vocabulary_size(tokenizer), unknown_id(tokenizer)
        self.eos = None if eos is None else tokenizer.token_to_id(eos)

    def __call__(self, index: Index) -> None:
        """Refuse another tokenizer's fingerprint, and any id outside the vocabulary.

        Documents that do not end with EOS get a warning, since other tools may write none. So
        do many unknown tokens.
        """
        check_tokenizer(index.prefix, self.fingerprint, self.path)
        (tokens := Tokens([index.prefix])).check_ids(self.vocab_size)
        if self.unknown != self.eos:  # GPT-2 has one token for both.
            warn_of_unknown(str(index.prefix), tokens.count(self.unknown) / max(1, len(tokens)))
        if self.eos is None:
            return
        endings = _last_ids(index)
        documents = endings.total()
        del endings[self.eos]
        if endings:
            ((other, count),) = endings.most_common(1)
            warn(
                f"{index.prefix}: {endings.total():,} of {documents:,} documents do not end with "
                f"this tokenizer's EOS, id {self.eos}; {count:,} end with id {other}. They have "
                "another tokenizer's EOS or none, or were cut by a split by sequences."
            )


def document_text(index: Index, number: int, tokenizer_name: str | None = None) -> str:
    """Decode a document, less BOS and EOS. The default tokenizer is that of the dataset's run."""
    path = index.prefix.resolve().parent.parent / "01_tokenizer" / "tokenizer"
    if tokenizer_name:
        path = find_tokenizer(tokenizer_name)
    elif not (path.is_dir() and (record := read_provenance(index.prefix)) and record.tokenizer):
        raise InputError(
            f"{index.prefix}: nothing says where its tokenizer is. Give --tokenizer, or --ids."
        )
    check_tokenizer(index.prefix, tokenizer_fingerprint(path), path)
    tokenizer, ids = load_tokenizer(path), index.document(number).astype(np.int64).tolist()
    if stray := [one for one in set(ids) if one < 0 or tokenizer.id_to_token(one) is None]:
        raise InputError(
            f"{index.prefix}: document {number:,} holds the id {stray[0]}, which {path} lacks. "
            "Give the tokenizer that made it."
        )
    specials = special_tokens(path, tokenizer)
    for role, place in (("eos", -1), ("bos", 0)):
        if ids and role in specials and ids[place] == tokenizer.token_to_id(specials[role]):
            del ids[place]
    return tokenizer.decode(ids, skip_special_tokens=False)


def _last_ids(index: Index) -> Counter[int]:
    """Count the last ids of the documents that have tokens."""
    endings: Counter[int] = Counter()
    for first in range(0, index.documents if index.nbytes else 0, BLOCK):
        bounds = index.boundaries[first : first + BLOCK + 1]
        offsets = np.append(index.offsets[bounds[0] : bounds[-1]], index.offset(bounds[-1]))
        ends = np.unique(offsets[bounds - bounds[0]])[1:] // index.dtype.itemsize
        ids = np.memmap(bin_path(index.prefix), index.dtype, "r")[ends - 1]
        endings.update(ids.astype(np.int64).tolist())
    return endings


def megatron_reader() -> Any:
    """Import megatron-core's `IndexedDataset`, which takes seconds since it brings torch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about Apex and Transformer Engine, which readers need not
        from megatron.core.datasets.indexed_dataset import IndexedDataset
    return IndexedDataset


def read_back(prefix: Path, part: SequenceRange) -> None:
    """Read a shard through megatron-core, and refuse it unless it equals `part` of its source."""

    def require(same: bool, field: str) -> None:
        if not same:
            raise InputError(
                f"{prefix}: {field}: megatron-core reads something else than {source.prefix} "
                "holds. Check the disk and that nothing is writing the input, then run again."
            )

    source, dtype = part.index, part.index.dtype
    shard = megatron_reader()(str(prefix), multimodal=bool(source.modes), mmap=False)
    first, count = part.sequences.start, len(part.sequences)
    lengths = source.lengths[first : first + count]
    require(np.array_equal(shard.sequence_lengths, lengths), "lengths")
    inner = source.boundaries[part.inner.start : part.inner.stop] - first
    require(np.array_equal(shard.document_indices, np.r_[0, inner, count]), "document boundaries")
    if source.modes:
        modes = source.modes[first : first + count]
        require(np.array_equal(shard.index.sequence_modes, modes), "modes")
    start, size = part.bytes.start, len(part.bytes) // dtype.itemsize
    tokens = Column(bin_path(source.prefix), start, dtype, size)
    for at in range(0, size, _COMPARED_TOKENS):
        expected = tokens[at : at + _COMPARED_TOKENS]
        found = shard.bin_reader.read(dtype.type, len(expected), at * dtype.itemsize)
        require(found.tobytes() == expected.tobytes(), "tokens")
    # All tokens are right. These show that the reader also finds each sequence among them.
    for place in np.unique(np.linspace(0, count - 1, _SAMPLED_SEQUENCES).astype(int)).tolist():
        at = (source.offset(first + place) - start) // dtype.itemsize
        expected = tokens[at : at + min(int(lengths[place]), BLOCK)]
        found = shard.get(place, length=len(expected))
        require((found[0] if source.modes else found).tobytes() == expected.tobytes(), "offsets")
