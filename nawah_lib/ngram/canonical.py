"""Map tokens that differ only in case, spacing or Unicode form to one id."""

import unicodedata
from typing import Any

import torch
from torch import Tensor

from nawah_lib.ngram.layout import ID_LIMIT, whole_number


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
    for token_id in range(size):
        token = backend.id_to_token(token_id)
        if token is not None and token_id not in added:
            key = _key(token, backend.decode([token_id], skip_special_tokens=False))
            canonical[token_id] = first.setdefault(key, token_id)
    return torch.tensor(canonical, dtype=torch.int64)


def _key(token: str, text: str) -> tuple[str, str]:
    if "\ufffd" in text:  # Every partial character decodes alike
        return "bytes", token
    text = unicodedata.normalize("NFKC", text)
    word = text.strip().lower()
    return ("word", word) if word else ("space", text)
