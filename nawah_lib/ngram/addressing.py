"""From tokens to canonical ids to table rows: integer arithmetic, the same on every device."""

import unicodedata
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nawah_lib.ngram.kernels import hash_rows
from nawah_lib.ngram.layout import ID_LIMIT, MIX_SHIFT, NGramLayout, whole_number
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.folder import decode_each


def canonical_token_ids(tokenizer: Any, vocab_size: int) -> Tensor:
    """Return int64 [vocab_size]: for each id, the smallest id with the same key.

    `tokenizer` is a `tokenizers.Tokenizer` or a transformers tokenizer built on one. Added
    tokens and ids that the tokenizer lacks stand alone.
    """
    size = whole_number("vocab_size", vocab_size, 0, ID_LIMIT)
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    added = backend.get_added_tokens_decoder()
    first: dict[tuple[str, str], int] = {}
    canonical = list(range(size))
    for token_id, text in enumerate(decode_each(backend, range(size))):
        token = backend.id_to_token(token_id)
        if token is not None and token_id not in added:
            canonical[token_id] = first.setdefault(_key(token, text), token_id)
    return torch.tensor(canonical, dtype=torch.int64)


def _key(token: str, text: str) -> tuple[str, str]:
    if "\ufffd" in text:  # Every partial character decodes alike
        return "bytes", token
    text = unicodedata.normalize("NFKC", text)
    word = text.strip().lower()
    return ("word", word) if word else ("space", text)


def integer_tensor(name: str, values: Any, limit: int = ID_LIMIT) -> Tensor:
    """Return `values` as int64, refusing fractions, negatives and anything from `limit` up."""
    if isinstance(values, np.ndarray) and values.dtype.kind in "iu":
        values = values.astype(np.int64)  # Token files are read-only uint16
    tensor = torch.as_tensor(values)
    if tensor.numel() == 0:
        return tensor.long()
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InputError(f"{name} must be integers, not {tensor.dtype}.")
    tensor = tensor.long()
    if torch.compiler.is_compiling():  # A graph cannot branch on values.
        torch._assert_async(((tensor >= 0) & (tensor < limit)).all(), f"{name} are out of range.")
        return tensor
    low, high = (int(bound) for bound in torch.aminmax(tensor))
    if low < 0 or high >= limit:
        raise InputError(f"{name} are {low} to {high}, but must be not negative and below {limit}.")
    return tensor


def canonical_map(canonical: Any, name: str = "Canonical ids") -> Tensor:
    """Return a checked canonical map as int64 [vocab_size] on the CPU."""
    ids = integer_tensor(name, canonical).cpu()
    if ids.ndim != 1:
        raise InputError(f"{name} must have shape [vocab_size], not {list(ids.shape)}.")
    return ids


def document_distance(tokens: Any, bos_token_id: int, row_starts: Any = None) -> Tensor:
    """Return int64 [N]: each token's offset from the start of its document, `tokens` read flat.

    Documents start at position 0, at each BOS and at `row_starts`: flat positions, or a mask.
    """
    flat = integer_tensor("Token ids", tokens).reshape(-1)
    starts = flat == bos_token_id
    if row_starts is not None and len(flat):
        given = torch.as_tensor(row_starts, device=flat.device).flatten()
        if given.dtype != torch.bool:
            given = integer_tensor("row_starts", given, len(flat))
        elif len(given) != len(flat):
            raise InputError(f"row_starts is a mask of {len(given)}. Give one for each token.")
        starts[given] = True
    position = torch.arange(len(flat), device=flat.device)
    return position - (position * starts).cummax(0).values


def ngram_row_indices(
    canonical: Any,
    layout: NGramLayout,
    *,
    distance: Any = None,
    history: Any = None,
    fused: bool = True,
) -> Tensor:
    """Return int64 [..., L, tables]: the rows of the n-grams that end at each of [..., L] ids.

    With `distance` (one for each id), an n-gram reads BOS for what lies before its document.
    With `history` ([..., max_order - 1] ids), the sequences continue earlier ones, and a BOS
    resets nothing. `fused=False` takes the torch path on the CPU too; the rows are the same.
    That path is also the one that `torch.compile` gets, as a whole graph.
    """
    ids = integer_tensor("Canonical ids", canonical)
    if ids.ndim == 0:
        raise InputError("Canonical ids must be a sequence, of shape [..., length].")
    context = ngram_context(ids, layout, distance, history)
    tables = list(zip(layout.multipliers, layout.table_orders, strict=True))
    # A multiplier of zero leaves out the ids that lie further back than a table's order.
    factors = [[own[b] if b < order else 0 for own, order in tables] for b in range(len(context))]
    constants = factors, layout.table_rows, layout.table_offsets
    if fused and ids.device.type == "cpu" and not torch.compiler.is_compiling():
        # NumPy asks for huge pages; with small ones, page faults cost more than the hashing.
        rows = np.empty((ids.numel(), len(tables)), np.int64)
        hash_rows(context.contiguous().numpy(), rows, *map(np.array, constants))
        return torch.from_numpy(rows).view(*ids.shape, len(tables))
    multipliers, sizes, offsets = (torch.tensor(one, device=ids.device) for one in constants)
    mixed = context[0, :, None] * multipliers[0]  # (N, tables)
    for back in range(1, layout.max_order):
        mixed ^= context[back, :, None] * multipliers[back]
    mixed ^= mixed >> MIX_SHIFT
    return mixed.remainder_(sizes).add_(offsets).view(*ids.shape, len(tables))


def ngram_context(ids: Tensor, layout: NGramLayout, distance: Any, history: Any) -> Tensor:
    """Return int32 [max_order, N]: in row b, the id that each position reads b places back."""
    reach, length, bos = layout.max_order - 1, ids.shape[-1], layout.pad_token_id
    wanted = (*ids.shape[:-1], reach)
    if history is not None and distance is not None:
        raise InputError("history and distance cannot be given together. Give one of them.")
    before = ids.new_full(wanted, bos) if history is None else integer_tensor("history", history)
    if before.shape != wanted:
        raise InputError(
            f"history must hold exactly max(orders) - 1 ids for each sequence: shape {wanted}, "
            f"not {tuple(before.shape)}. Fill a shorter one on the left with the BOS id."
        )
    padded = torch.cat([before.to(ids.device).int(), ids.int()], dim=-1)
    context = torch.stack([padded.narrow(-1, reach - b, length) for b in range(reach + 1)])
    context = context.reshape(reach + 1, ids.numel())
    if distance is not None:
        offsets = integer_tensor("Distances", distance, 2**62).to(ids.device)
        if offsets.shape not in (ids.shape, (ids.numel(),)):
            raise InputError(f"Give one distance for each id, not shape {list(offsets.shape)}.")
        back = torch.arange(reach + 1, device=ids.device)
        context.masked_fill_(offsets.reshape(-1) < back[:, None], bos)
    return context
