"""Check datasets in full, and read their documents through a tokenizer."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from nawah_lib.bins.index import BLOCK, Index, read_index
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
    check_ids = _id_check(find_tokenizer(tokenizer)) if tokenizer else None
    records = Records(remember=False)  # A failing disk changes bytes and leaves their date.
    for prefix in find_datasets(names):
        try:
            index = read_index(prefix)
            notes = [index.dtype.name, *["multimodal"] * bool(index.modes)]
            notes.append("digest as recorded" if records.check(prefix) else "no digest recorded")
            if multimodal:
                index.require_modes()
            if check_ids:
                notes.append(check_ids(index))
            yield (
                f"{prefix}: ok, {index.sequences:,} sequences, {index.documents:,} documents, "
                f"{index.tokens:,} tokens, {', '.join(notes)}"
            )
        except InputError as error:
            yield error


def _id_check(path: Path) -> Callable[[Index], str]:
    """Return a check that refuses a dataset of another tokenizer, or with an id that this lacks."""
    tokenizer, fingerprint = load_tokenizer(path), tokenizer_fingerprint(path)
    size, unknown = vocabulary_size(tokenizer), unknown_id(tokenizer)
    eos = tokenizer.token_to_id(special_tokens(path, tokenizer).get("eos", ""))

    def check(index: Index) -> str:
        check_tokenizer(index.prefix, fingerprint, path)
        (tokens := Tokens([index.prefix])).check_ids(size)
        if unknown != eos:  # GPT-2 has one token for both.
            warn_of_unknown(str(index.prefix), tokens.count(unknown) / max(1, len(tokens)))
        if eos is not None and (count := sum(int((ids != eos).sum()) for ids in _last_ids(index))):
            warn(
                f"{index.prefix}: {count:,} of {index.documents:,} documents do not end with the "
                f"EOS id {eos}. They have another EOS or none, or a split divided them."
            )
        return f"ids below {size:,}"

    return check


def _last_ids(index: Index) -> Iterator[np.ndarray]:
    """Yield the last ids of the documents that have tokens, a block at a time."""
    for first in range(0, index.documents if index.nbytes else 0, BLOCK):
        bounds = index.boundaries[first : first + BLOCK + 1]
        offsets = np.append(index.offsets[bounds[0] : bounds[-1]], index.offset(bounds[-1]))
        yield index.before(np.unique(offsets[bounds - bounds[0]])[1:] // index.dtype.itemsize)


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
    raise InputError(f"{names}: it has {total:,} documents, counted from 0, and no {number:,}.")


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
