"""Texts to token ids: with gigatoken where it gives tokenizers' ids, else with tokenizers."""

import json
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models

from nawah_lib.bins.index import token_type
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.folder import load_tokenizer, special_tokens, vocabulary_size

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
class EncoderSpec:
    """All that a worker on any machine needs to encode as this run does."""

    engine: str  # gigatoken or tokenizers
    tokenizer: str  # tokenizer.json, made ready for that engine
    normalizer: str  # A tokenizer.json whose normaliser comes first, since gigatoken knows few
    bos: int
    eos: int
    dtype: np.dtype


class _Gigatoken:
    """One thread's fast encoder; two threads would take turns on one."""

    def __init__(self, spec: EncoderSpec) -> None:
        import gigatoken

        self.spec, self.seen = spec, 0
        self._tokenizer = gigatoken.Tokenizer.from_json(spec.tokenizer)
        self._normalizer = spec.normalizer and Tokenizer.from_str(spec.normalizer).normalizer

    def __call__(self, texts: list[bytes]) -> Ids:
        self.seen += sum(map(len, texts))
        if self._normalizer:
            texts = [self._normalizer.normalize_str(text.decode()).encode() for text in texts]
        rows = self._tokenizer.encode_batch(texts, parallel=False).layout
        ends = np.asarray(rows.offsets)
        return np.asarray(rows.content.data)[ends[0] : ends[-1]], np.diff(ends)


class _Tokenizers:
    """The encoder that defines the right ids."""

    def __init__(self, spec: EncoderSpec) -> None:
        self.spec, self.seen = spec, 0
        self._tokenizer = Tokenizer.from_str(spec.tokenizer)
        self._tokenizer.encode_special_tokens = True

    def __call__(self, texts: list[bytes]) -> Ids:
        lengths: list[int] = []
        ids, batch, held = [], [], 0
        for place, text in enumerate(texts, 1):
            batch.append(text.decode())
            held += len(text)
            if held >= _SLOW_BATCH or place == len(texts):
                found = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
                lengths.extend(map(len, found))
                ids.append(np.fromiter(chain.from_iterable(row.ids for row in found), np.uint32))
                batch, held = [], 0
        return np.concatenate(ids), np.array(lengths, np.int64)


def _for_gigatoken(exact: EncoderSpec) -> EncoderSpec:
    """Take out the special tokens, so that they are text, and set the normaliser apart."""
    # The model comes last and is nearly all of the text, so it is not parsed.
    head, _, model = exact.tokenizer.partition(',"model":')
    config: dict[str, Any] = json.loads(head + "}")
    config["added_tokens"] = [token for token in config["added_tokens"] if not token["special"]]
    normalizer = ""
    if config["normalizer"] and '"byte_fallback":true' not in model:
        empty = {"type": "BPE", "vocab": {}, "merges": []}
        normalizer = json.dumps({"normalizer": config["normalizer"], "model": empty})
        config["normalizer"] = None
    tokenizer = f'{json.dumps(config)[:-1]},"model":{model}'
    return replace(exact, engine="gigatoken", tokenizer=tokenizer, normalizer=normalizer)


def _for_tokenizers(tokenizer: Tokenizer) -> str:
    """Keep a Unigram model, which has the special tokens among its pieces, from choosing them."""
    if not isinstance(tokenizer.model, models.Unigram):
        return tokenizer.to_str()
    config = json.loads(tokenizer.to_str())
    special = {token["content"] for token in config["added_tokens"] if token["special"]}
    for piece in config["model"]["vocab"]:
        piece[1] = -1e9 if piece[0] in special else piece[1]
    return json.dumps(config)


def encode(spec: EncoderSpec, texts: list[bytes]) -> tuple[NDArray, NDArray[np.int32]]:
    """Return the documents' tokens back to back, each between BOS and EOS, and their lengths.

    A text that gives no token, as one that a normaliser empties, has the length 0.
    """
    if not texts:
        return np.empty(0, spec.dtype), np.empty(0, np.int32)
    engine = getattr(_local, "engine", None)
    if not engine or engine.spec != spec or engine.seen > RESTART_AFTER:
        engine = _local.engine = None  # Free the old one first.
        engine = _local.engine = (_Gigatoken if spec.engine == "gigatoken" else _Tokenizers)(spec)
    ids, counts = engine(texts)
    lengths = np.where(counts > 0, counts + 2, 0)
    ends = np.cumsum(lengths)[counts > 0]
    starts = ends - lengths[counts > 0]
    tokens = np.empty(lengths.sum(), spec.dtype)
    inside = np.ones(len(tokens), bool)
    inside[starts] = inside[ends - 1] = False
    tokens[inside] = ids.astype(spec.dtype)
    tokens[starts], tokens[ends - 1] = spec.bos, spec.eos
    return tokens, lengths.astype(np.int32)


def choose_encoder(
    folder: Path, sample: Sequence[bytes], fast: bool = True
) -> tuple[EncoderSpec, str]:
    """Return how to encode with the tokenizer in `folder`, and a sentence that says why.

    gigatoken is chosen only if it gives tokenizers' ids on `sample` and on awkward texts.
    """
    tokenizer = load_tokenizer(folder)
    specials = special_tokens(folder, tokenizer)  # Each is in this vocabulary, or it is refused.
    if missing := [role for role in ("bos", "eos") if role not in specials]:
        raise InputError(
            f"{folder}: the tokenizer has no {' or '.join(missing)} token. Give it to "
            "01_tokenizer as `tokenizer`, which adds what is missing."
        )
    bos, eos = (tokenizer.token_to_id(specials[role]) for role in ("bos", "eos"))
    assert bos is not None and eos is not None
    dtype = token_type(vocabulary_size(tokenizer))
    exact = EncoderSpec("tokenizers", _for_tokenizers(tokenizer), "", bos, eos, dtype)
    if not fast:
        return exact, "Encoding with tokenizers, as asked."
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    texts = [*sample, *(text.encode() for text in [*PROBES, " a ".join(added), "".join(added)])]
    try:
        spec = _for_gigatoken(exact)
        ids, lengths = _Gigatoken(spec)(texts)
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
    return spec, (
        f"Encoding with gigatoken, which matched tokenizers on a sample of {len(ids):,} tokens."
    )
