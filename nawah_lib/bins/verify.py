"""Check datasets in full, and read their documents through a tokenizer."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nawah_lib.bins.index import BLOCK, Index, bin_path, read_index
from nawah_lib.bins.names import Names, find_datasets
from nawah_lib.bins.records import Records, check_tokenizer, read_provenance
from nawah_lib.bins.tokens import Tokens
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


def verify_datasets(
    names: Names, tokenizer: str | None = None, multimodal: bool = False
) -> Iterator[str | InputError]:
    """Read all of each dataset, and yield a line that describes it, or else its fault."""
    check_ids = _IdCheck(find_tokenizer(tokenizer)) if tokenizer else None
    records = Records(remember=False)  # A failing disk changes bytes and leaves their date.
    for prefix in find_datasets(names):
        try:
            index = read_index(prefix)
            notes = [index.dtype.name, *["multimodal"] * bool(index.modes)]
            notes.append("digest as recorded" if records.check(prefix) else "no digest recorded")
            if multimodal:
                index.require_modes()
            if check_ids:
                check_ids(index)
                notes.append(f"ids below {check_ids.vocab_size:,}")
            yield (
                f"{prefix}: ok, {index.sequences:,} sequences, {index.documents:,} documents, "
                f"{index.tokens:,} tokens, {', '.join(notes)}"
            )
        except InputError as error:
            yield error


class _IdCheck:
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
                "another tokenizer's EOS or none, or were divided by a split by sequences."
            )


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


def show_document(
    names: Names, number: int, tokenizer: str | None = None, ids: bool = False
) -> str:
    """Return a document's text, less BOS and EOS, or its ids. `number` counts through all shards.

    The default tokenizer is that of the dataset's run.
    """
    total = 0
    for index in map(read_index, find_datasets(names)):
        if 0 <= (inside := number - total) < index.documents:
            tokens = index.data(*index.boundaries[inside : inside + 2].tolist())[:].tolist()
            return " ".join(map(str, tokens)) if ids else _decode(index.prefix, tokens, tokenizer)
        total += index.documents
    raise InputError(
        f"{names}: it has {total:,} documents, and none is number {number:,}. Count from 0."
    )


def _decode(prefix: Path, tokens: list[float], tokenizer_name: str | None) -> str:
    path = prefix.resolve().parent.parent / "01_tokenizer" / "tokenizer"
    if tokenizer_name:
        path = find_tokenizer(tokenizer_name)
    elif not (path.is_dir() and (record := read_provenance(prefix)) and record.tokenizer):
        raise InputError(f"{prefix}: its tokenizer is not known. Give --tokenizer, or --ids.")
    check_tokenizer(prefix, tokenizer_fingerprint(path), path)
    tokenizer, ids = load_tokenizer(path), [int(token) for token in tokens]
    if stray := [one for one in set(ids) if one < 0 or tokenizer.id_to_token(one) is None]:
        raise InputError(f"{prefix}: {path} lacks the id {stray[0]}. Give the right tokenizer.")
    specials = special_tokens(path, tokenizer)
    for role, place in (("eos", -1), ("bos", 0)):
        if ids and role in specials and ids[place] == tokenizer.token_to_id(specials[role]):
            del ids[place]
    return tokenizer.decode(ids, skip_special_tokens=False)
