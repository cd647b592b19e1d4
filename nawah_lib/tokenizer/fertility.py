"""What a word costs in tokens, and how example words are split."""

import json
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tokenizers import Tokenizer, models

from nawah_lib.tokenizer.folder import (
    decode_each,
    load_tokenizer,
    unknown_id,
    vocabulary_size,
    warn_of_unknown,
)
from nawah_lib.tokenizer.sampling import batches

if TYPE_CHECKING:
    from pandas.io.formats.style import Styler

Tokenizers = Mapping[str, Tokenizer]
Texts = Mapping[str, Sequence[str]]  # A language, or another label -> its texts

_SEPARATOR, _SPACE = " | ", "␣"
_DROPPED = "<dropped>"


def fertility_table(tokenizers: Tokenizers, texts: Texts) -> pd.DataFrame:
    """Return a row for each tokenizer and language. Words are separated by whitespace.

    BOS and EOS are not counted, and words and bytes are those of the text before normalisation.
    """
    return fertility_of(text_lengths(tokenizers, texts))


def text_lengths(tokenizers: Tokenizers, texts: Texts) -> pd.DataFrame:
    """Return a row for each tokenizer and text: its `tokens`, `unknown` ones, `words`, `bytes`."""
    rows = []
    for name, tokenizer in tokenizers.items():
        unknown = unknown_id(tokenizer := _marking_unknown(tokenizer))
        for language, documents in texts.items():
            for batch in batches(documents):
                encoded = tokenizer.encode_batch_fast(batch, add_special_tokens=False)
                for text, one in zip(batch, encoded, strict=True):
                    counts = len(one), 0 if unknown is None else one.ids.count(unknown)
                    rows.append((name, language, *counts, len(text.split()), len(text.encode())))
    columns = ["tokenizer", "language", "tokens", "unknown", "words", "bytes"]
    return pd.DataFrame(rows, columns=columns)


def _marking_unknown(tokenizer: Tokenizer) -> Tokenizer:
    """Give an unknown token to a BPE that has none, which would silently drop what it lacks."""
    if not isinstance(tokenizer.model, models.BPE) or tokenizer.model.unk_token:
        return tokenizer
    spec = json.loads(tokenizer.to_str())
    spec["model"]["vocab"][_DROPPED] = vocabulary_size(tokenizer) + len(spec["added_tokens"]) + 1
    spec["model"]["unk_token"] = _DROPPED
    marking = Tokenizer.from_str(json.dumps(spec))
    marking.encode_special_tokens = tokenizer.encode_special_tokens
    return marking


def fertility_of(lengths: pd.DataFrame) -> pd.DataFrame:
    """Sum the rows of `text_lengths` into those of `fertility_table`; warn of many unknowns."""
    rows = []
    for (name, language), texts in lengths.groupby(["tokenizer", "language"], sort=False):
        tokens, words = texts.tokens.sum(), texts.words.sum()
        # The error of a ratio of sums. Documents are the units, since their words go together.
        residuals = texts.tokens - texts.words * (tokens / words)
        warn_of_unknown(f"{name} on {language}", unknown := texts.unknown.sum() / max(1, tokens))
        error = residuals.std() / texts.words.mean() / len(texts) ** 0.5
        per_token = texts.bytes.sum() / tokens if tokens else np.nan
        rows.append((name, language, tokens / words, per_token, error, words, tokens, unknown))
    columns = ["tokenizer", "language", "tokens_per_word", "bytes_per_token", "standard_error"]
    return pd.DataFrame(rows, columns=[*columns, "words", "tokens", "unknown_share"])


def token_texts(tokenizer: Tokenizer, text: str) -> list[str]:
    """Encode a text, and decode each token. Part of a character shows as U+FFFD."""
    return decode_each(tokenizer, tokenizer.encode(text, add_special_tokens=False).ids)


def _joined_tokens(tokenizer: Tokenizer, text: str) -> str:
    return _SEPARATOR.join(piece.strip() or _SPACE for piece in token_texts(tokenizer, text))


def with_tokens(examples: pd.DataFrame, tokenizers: Tokenizers) -> pd.DataFrame:
    """Add a column for each tokenizer: the tokens of each `word`, encoded after a space."""
    table = examples.copy()
    for name, tokenizer in tokenizers.items():
        table[name] = [_joined_tokens(tokenizer, f" {word}") for word in examples.word]
    return table


def split_tokens(table: pd.DataFrame) -> pd.DataFrame:
    """Turn the tokens of an `examples.csv` into lists, which `show_table` shows in boxes."""
    table = table.copy()
    for name in table.columns.difference(["language", "word", "vocab_size"]):
        table[name] = table[name].astype(str).str.split(_SEPARATOR, regex=False)
    return table


def cut_table(folder: Path, texts: Sequence[str]) -> "Styler":
    """Show how the tokenizer in `folder` splits each text, and whether decoding gives it back."""
    tokenizer, rows = load_tokenizer(folder), []
    for text in texts:
        ids = tokenizer.encode(text, add_special_tokens=False).ids
        same = tokenizer.decode(ids, skip_special_tokens=False) == text
        rows.append((text, _joined_tokens(tokenizer, text), len(ids), same))
    table = pd.DataFrame(rows, columns=["text", "cut", "tokens", "decodes back"])
    # A styled table shows long cells whole.
    return table.style.set_uuid("cuts").format(escape="html").hide()


def example_words(texts: Texts, count: int = 4) -> pd.DataFrame:
    """Choose `count` longer words of each language, from common to rare."""
    rows = []
    for language, documents in texts.items():
        words = Counter(word for text in documents for word in text.split())
        ranked = [word for word, _ in words.most_common() if 6 <= len(word) <= 16]
        ranked = [w for w in ranked if all(unicodedata.category(c)[0] in "LM" for c in w)]
        ranks = [round(len(ranked) ** power) for power in np.linspace(0, 1, count) if ranked]
        rows += [(language, ranked[rank - 1]) for rank in dict.fromkeys(ranks)]
    return pd.DataFrame(rows, columns=["language", "word"])
