"""Texts to token ids: with gigatoken where it gives tokenizers' ids, else with tokenizers."""

import json
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, pre_tokenizers

from nawah_lib.bins.index import token_type
from nawah_lib.corpus.utf8 import Scan
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer import bpe
from nawah_lib.tokenizer.folder import load_tokenizer, special_tokens, unknown_id, vocabulary_size
from nawah_lib.tokenizer.normal_form import is_standard, normal_texts
from nawah_lib.tokenizer.sampling import batches

# Where two implementations of one tokenizer are likeliest to differ.
PROBES = (
    "It's HTTPServer's 1234567th  try,\tI'LL say.\r\n\r\n  \n/path//x   ",
    "وَالْكِتَابُ الـــجديد ﻻ ﷲ ١٢٣٤٥؟ \u200fنعم\u200e، لا\u00a0شيء",
    "\u200d",
    " e\u0301 ǅ ß İ 中文 हिन्दी 👩\u200d🔬 a\u2028b\u0085c\x00\x1c\ufeff",
)
# A character's pre-tokens here tell apart small, capital and other letters, marks, digits, spaces,
# the rest, and what continues a contraction.
_CONTEXTS = "a{0} 1{0}!!{0}  {0}Aa'{0}a"
# Of a long text, tokenizers gets only such a stretch, which ends between two plain words.
_STRETCH = re.compile(rb"(?s).{2048,}?(?:[a-z](?= [a-z])|\xd8[\xa1-\xbf](?= \xd8[\xa1-\xbf]))|.+")
RESTART_AFTER = 256 << 20  # Bytes of text. gigatoken remembers every word that it has seen.
_local = threading.local()

Ids = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""The ids of some texts back to back, and how many each has."""


@dataclass(frozen=True)
class EncoderSpec:
    """All that a worker on any machine needs to encode as this run does."""

    engine: str  # gigatoken or tokenizers
    tokenizer: str  # The text of tokenizer.json
    bos: int
    eos: int
    unknown: int | None
    dtype: np.dtype

    def encode(self, texts: Iterable[str]) -> tuple[NDArray, NDArray[np.int32]]:
        """Do as the function `encode`, for strings."""
        return encode(self, [text.encode() for text in texts])


class _Tokenizers:
    """The encoder that defines the right ids."""

    def __init__(self, spec: EncoderSpec) -> None:
        self.spec, self.seen = spec, 0
        self._tokenizer = Tokenizer.from_str(spec.tokenizer)
        self._tokenizer.encode_special_tokens = True

    def __call__(self, texts: list[bytes], code_points: Iterable[int] | None = None) -> Ids:
        ids, lengths = [], []
        for batch in batches(map(bytes.decode, texts)):
            rows = self._tokenizer.encode_batch_fast(batch, add_special_tokens=False)
            lengths += [len(row) for row in rows]
            ids.append(np.fromiter(chain.from_iterable(row.ids for row in rows), np.uint32))
        return np.concatenate(ids), np.array(lengths, np.int64)


class _Gigatoken:
    """One thread's fast encoder; two threads would take turns on one.

    It leaves to tokenizers each text that holds something on which the two may differ.
    """

    def __init__(self, spec: EncoderSpec) -> None:
        import gigatoken

        self.spec, self.seen = spec, 0
        # The model comes last and is nearly all of the text, so it is not parsed.
        head, _, model = spec.tokenizer.partition(',"model":')
        config: dict[str, Any] = json.loads(head + "}")
        # Without the special tokens, their spellings are text.
        config["added_tokens"] = [one for one in config["added_tokens"] if not one["special"]]
        byte_level = '"byte_fallback":true' not in model
        self._normalizer, self._unnormalized = None, []
        # gigatoken knows few normalisers, and those by another version of Unicode.
        if config["normalizer"] and (byte_level or '"Precompiled"' in head):
            self._normalizer = _with_model({"normalizer": config["normalizer"]}, {}, []).normalizer
            config["normalizer"] = None
            # tokenizers finds these before it normalises, and gigatoken would after.
            added = config["added_tokens"]
            self._unnormalized = [one["content"].encode() for one in added if not one["normalized"]]
        self._tokenizer = gigatoken.Tokenizer.from_json(
            f'{json.dumps(config)[:-1]},"model":{model}'
        )
        self._is_disputed = byte_level and _dispute_test(json.dumps(config["pre_tokenizer"]))
        # A tokenizer like our own gives a text the ids of its stretches.
        self._is_divisible = (
            config["pre_tokenizer"] == json.loads(bpe.pre_tokenizer().__getstate__())
            and (self._normalizer is None or is_standard(self._normalizer))
            and not (config["normalizer"] or config["added_tokens"])
        )

    @cached_property
    def _exact(self) -> _Tokenizers:
        return _Tokenizers(self.spec)

    def __call__(self, texts: list[bytes], code_points: Iterable[int] | None = None) -> Ids:
        self.seen += sum(map(len, texts))
        scan = code_points if isinstance(code_points, Scan) else Scan(texts)
        normal, characters = texts, set(map(chr, scan))
        if is_standard(self._normalizer):
            normal = normal_texts(scan, characters)
        elif self._normalizer:
            normal = [self._normalizer.normalize_str(text.decode()).encode() for text in texts]
            characters = set(map(chr, Scan(normal)))
        rows = self._tokenizer.encode_batch(normal, parallel=False).layout
        ends = np.asarray(rows.offsets)
        ids, counts = np.asarray(rows.content.data)[ends[0] : ends[-1]], np.diff(ends)
        doubtful = list(self._unnormalized)
        if self._is_disputed:
            doubtful += filter(self._is_disputed, map(str.encode, characters))
        places = {*_holding(normal, doubtful), *_holding(texts, self._unnormalized)}
        if not places:
            return ids, counts
        parts = np.split(ids, np.cumsum(counts))
        for place in places:
            stretches = _STRETCH.findall(texts[place]) if self._is_divisible else []
            parts[place] = (self(stretches) if stretches[1:] else self._exact([texts[place]]))[0]
            counts[place] = len(parts[place])
        return np.concatenate(parts), counts


@cache
def _dispute_test(pre_tokenizer: str) -> Callable[[bytes], bool]:
    """Return a test of whether the two libraries split text differently around a character.

    Each has Unicode's tables built in, of whichever version was current, and says nothing of
    them. A real vocabulary hides most wrong splits, so both get one that shows every split.
    """
    import gigatoken

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    neighbours = sorted(set(_CONTEXTS.format("").replace(" ", "Ġ")))
    high = [byte for byte in alphabet if not byte.isascii() and byte != "Ġ"]
    merges = [*product(neighbours, high), *product(high, neighbours)]
    vocab = {token: n for n, token in enumerate([*alphabet, *map("".join, merges)])}
    exact = _with_model({"pre_tokenizer": json.loads(pre_tokenizer)}, vocab, merges)
    fast, lock = gigatoken.Tokenizer.from_json(exact.to_str()), threading.Lock()

    @cache
    def is_disputed(character: bytes) -> bool:
        text = _CONTEXTS.format(character.decode())
        with lock:
            found = fast.encode_batch_list([text], parallel=False)[0]
        return not text.isascii() and found != exact.encode(text).ids

    return is_disputed


def _with_model(config: dict[str, Any], vocab: dict[str, int], merges: list) -> Tokenizer:
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return Tokenizer.from_str(json.dumps({**config, "model": model}))


def _holding(texts: list[bytes], needles: list[bytes]) -> set[int]:
    """Return the places of the texts that hold any of `needles`."""
    return {place for one in needles for place, text in enumerate(texts) if one in text}


def _for_tokenizers(tokenizer: Tokenizer) -> str:
    """Keep a Unigram model, which has the special tokens among its pieces, from choosing them."""
    if not isinstance(tokenizer.model, models.Unigram):
        return tokenizer.to_str()
    config = json.loads(tokenizer.to_str())
    special = {token["content"] for token in config["added_tokens"] if token["special"]}
    for piece in config["model"]["vocab"]:
        piece[1] = -1e9 if piece[0] in special else piece[1]
    return json.dumps(config)


def encode(
    spec: EncoderSpec, texts: list[bytes], code_points: Iterable[int] | None = None
) -> tuple[NDArray, NDArray[np.int32]]:
    """Return the documents' tokens back to back, each between BOS and EOS, and their lengths.

    A text that gives no token, as one that a normaliser empties, has the length 0. A caller
    who has a `Scan` of the texts saves a pass by giving it as `code_points`.
    """
    if not texts:
        return np.empty(0, spec.dtype), np.empty(0, np.int32)
    engine = getattr(_local, "engine", None)
    if not engine or engine.spec != spec or engine.seen > RESTART_AFTER:
        engine = _local.engine = None  # Free the old one first.
        engine = _local.engine = (_Gigatoken if spec.engine == "gigatoken" else _Tokenizers)(spec)
    ids, counts = engine(texts, code_points)
    edges = np.r_[0, counts[counts > 0].cumsum()].repeat(2)[1:-1]  # Each text's start and end
    marks = np.tile([spec.bos, spec.eos], len(edges) // 2)
    tokens = np.insert(ids.astype(spec.dtype), edges, marks)
    return tokens, np.where(counts > 0, counts + 2, 0).astype(np.int32)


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
    exact = EncoderSpec(
        "tokenizers", _for_tokenizers(tokenizer), bos, eos, unknown_id(tokenizer), dtype
    )
    if not fast:
        return exact, "Encoding with tokenizers, as asked."
    added = [token.content for token in tokenizer.get_added_tokens_decoder().values()]
    awkward = [*PROBES, *(between.join(["", *added, ""]) for between in (" a ", "a", ""))]
    texts = [*sample, *(text.encode() for text in awkward if text)]
    spec = replace(exact, engine="gigatoken")
    slower = "Encoding with tokenizers, which is slower: gigatoken"
    try:
        ids, lengths = _Gigatoken(spec)(texts)
    except ModuleNotFoundError:
        return exact, f"{slower} is not installed. For a large corpus, run `pip install gigatoken`."
    except (ImportError, RuntimeError, ValueError) as error:
        return exact, f"{slower} cannot ({str(error).splitlines()[0][:200]})."
    rows = tokenizer.encode_batch_fast([text.decode() for text in texts], add_special_tokens=False)
    found = np.split(ids, np.cumsum(lengths)[:-1])
    if [row.tolist() for row in found] != [row.ids for row in rows]:
        return exact, f"{slower} gave other ids for a sample."
    return spec, f"Encoding with gigatoken, which matched tokenizers on {len(ids):,} tokens."
