"""Texts to token ids: with gigatoken where it gives tokenizers' ids, else with tokenizers."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.bins.index import token_type
from nawah_lib.tokenizer.folder import load_tokenizer, special_ids, vocabulary_size

# Where two implementations of one tokenizer are likeliest to part.
PROBES = (
    "It's HTTPServer's 1234567th  try,\tI'LL say.\r\n\r\n  \n/path//x   ",
    "وَالْكِتَابُ الـــجديد ﻻ ﷲ ١٢٣٤٥؟ \u200fنعم\u200e، لا\u00a0شيء",
    "\u200d",
    " e\u0301 ǅ ß İ 中文 हिन्दी 👩\u200d🔬 a\u2028b\u0085c\x00\x1c\ufeff",
)
RESTART_AFTER = 256 << 20  # Bytes of text. gigatoken remembers every word that it has seen.
_SLOW_BATCH = 1 << 20  # tokenizers holds about 100 bytes for each token of a batch.
_local = threading.local()

Ids = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""The ids of some texts back to back, and how many each has."""


@dataclass(frozen=True)
class Recipe:
    """All that a worker on any machine needs to encode as this run does."""

    tokenizer: str  # tokenizer.json
    bos: int
    eos: int
    dtype: np.dtype
    engine: str  # gigatoken or tokenizers


class _Engines:
    """One thread's encoders. Neither matches a special token in a text."""

    def __init__(self, tokenizer: str) -> None:
        self.tokenizer = tokenizer
        self.seen = 0

    @cached_property
    def _exact(self) -> Tokenizer:
        spec = json.loads(self.tokenizer)
        if spec["model"]["type"] == "Unigram":
            # Such a model has its special tokens among its pieces, and would choose them.
            special = {token["content"] for token in spec["added_tokens"] if token["special"]}
            for piece in spec["model"]["vocab"]:
                piece[1] = -1e9 if piece[0] in special else piece[1]
        tokenizer = Tokenizer.from_str(json.dumps(spec))
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def _fast(self) -> tuple[Any, Any]:
        """gigatoken's tokenizer, and the normaliser to apply first, since it knows few."""
        import gigatoken

        spec = json.loads(self.tokenizer)
        spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["special"]]
        normalizer = None
        if spec["normalizer"] and not spec["model"].get("byte_fallback"):
            empty = {"type": "BPE", "vocab": {}, "merges": []}
            alone = {"normalizer": spec["normalizer"], "model": empty}
            normalizer, spec["normalizer"] = Tokenizer.from_str(json.dumps(alone)).normalizer, None
        return gigatoken.Tokenizer.from_json(json.dumps(spec)), normalizer

    def by_gigatoken(self, texts: list[bytes]) -> Ids:
        fast, normalizer = self._fast
        self.seen += sum(map(len, texts))
        if normalizer:
            texts = [normalizer.normalize_str(text.decode()).encode() for text in texts]
        rows = fast.encode_batch(texts, parallel=False).layout
        ends = np.asarray(rows.offsets)
        return np.asarray(rows.content.data)[ends[0] : ends[-1]], np.diff(ends)

    def by_tokenizers(self, texts: list[bytes]) -> Ids:
        ids, lengths, batch, held = [], [], [], 0
        for place, text in enumerate(texts, 1):
            batch.append(text.decode())
            held += len(text)
            if held >= _SLOW_BATCH or place == len(texts):
                found = self._exact.encode_batch_fast(batch, add_special_tokens=False)
                lengths += map(len, found)
                ids.append(np.fromiter(chain.from_iterable(row.ids for row in found), np.uint32))
                batch, held = [], 0
        return np.concatenate(ids), np.array(lengths, np.int64)


def encode(recipe: Recipe, texts: list[bytes]) -> tuple[NDArray, NDArray[np.int32]]:
    """Return the documents' tokens back to back, each between BOS and EOS, and their lengths.

    A text that gives no token, as one that a normaliser empties, has the length 0.
    """
    if not texts:
        return np.empty(0, recipe.dtype), np.empty(0, np.int32)
    engines = getattr(_local, "engines", None)
    if not engines or engines.tokenizer != recipe.tokenizer or engines.seen > RESTART_AFTER:
        engines = _local.engines = _Engines(recipe.tokenizer)
    fast = recipe.engine == "gigatoken"
    ids, counts = engines.by_gigatoken(texts) if fast else engines.by_tokenizers(texts)
    lengths = np.where(counts > 0, counts + 2, 0)
    ends = np.cumsum(lengths)[counts > 0]
    starts = ends - lengths[counts > 0]
    tokens = np.empty(lengths.sum(), recipe.dtype)
    inside = np.ones(len(tokens), bool)
    inside[starts] = inside[ends - 1] = False
    tokens[inside] = ids.astype(recipe.dtype)
    tokens[starts], tokens[ends - 1] = recipe.bos, recipe.eos
    return tokens, lengths.astype(np.int32)


def choose_recipe(folder: Path, sample: Sequence[bytes], fast: bool = True) -> tuple[Recipe, str]:
    """Return how to encode with the tokenizer in `folder`, and a sentence that says why.

    gigatoken is chosen only if it gives tokenizers' ids on `sample` and on awkward texts.
    """
    tokenizer, specials = load_tokenizer(folder), special_ids(folder)
    dtype = token_type(vocabulary_size(tokenizer))
    exact = Recipe(tokenizer.to_str(), specials.bos, specials.eos, dtype, "tokenizers")
    if not fast:
        return exact, "Encoding with tokenizers, as asked."
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    texts = [*sample, *(text.encode() for text in [*PROBES, " a ".join(added), "".join(added)])]
    try:
        ids, lengths = _Engines(exact.tokenizer).by_gigatoken(texts)
    except (ImportError, RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0][:200]
        return exact, f"Encoding with tokenizers, which is slower: gigatoken cannot ({cause})."
    wanted = tokenizer.encode_batch_fast(
        [text.decode() for text in texts], add_special_tokens=False
    )
    for text, found, right in zip(texts, np.split(ids, np.cumsum(lengths)), wanted, strict=False):
        if found.tolist() != right.ids:
            return exact, (
                "Encoding with tokenizers, which is slower: gigatoken gave other ids for "
                f"{text.decode()[:40]!r}."
            )
    return replace(exact, engine="gigatoken"), (
        f"Encoding with gigatoken, which matched tokenizers on a sample of {len(ids):,} tokens."
    )
