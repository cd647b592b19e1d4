"""What a word costs in tokens, and how example words are cut."""

import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from tokenizers import Tokenizer

from nawah_lib.runs.figures import language_name, new_figure, plain
from nawah_lib.tokenizer.folder import load_tokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas.io.formats.style import Styler

_HATCHES = ("", "//", "..", "xx", "\\\\", "oo")


def fertility_table(
    tokenizers: Mapping[str, Tokenizer], texts: Mapping[str, Sequence[str]]
) -> pd.DataFrame:
    """Return a row for each tokenizer and language. Words are separated by whitespace.

    BOS and EOS are not counted, and words and bytes are those of the text before normalisation.
    """
    rows = []
    for name, tokenizer in tokenizers.items():
        for language, documents in texts.items():
            encoded = tokenizer.encode_batch_fast(list(documents), add_special_tokens=False)
            counts = np.array(
                [
                    [len(one), len(text.split())]
                    for one, text in zip(encoded, documents, strict=True)
                ]
            )
            tokens, words = counts.sum(axis=0).tolist()
            nbytes = sum(len(text.encode()) for text in documents)
            rows.append(
                {
                    "tokenizer": name,
                    "language": language,
                    "tokens_per_word": tokens / words,
                    "bytes_per_token": nbytes / tokens if tokens else float("nan"),
                    "standard_error": _standard_error(counts[:, 0], counts[:, 1]),
                    "words": words,
                    "tokens": tokens,
                }
            )
    return pd.DataFrame(rows)


def _standard_error(tokens: NDArray, words: NDArray) -> float:
    """Return that of the ratio of the sums. Documents are the units: their words go together."""
    if len(words) < 2:
        return float("nan")
    residuals = tokens - words * (tokens.sum() / words.sum())
    return float(residuals.std(ddof=1) / words.mean() / len(words) ** 0.5)


def _cut(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """Show tokens apart. One that holds part of a character shows U+FFFD for it."""
    pieces = tokenizer.decode_batch([[one] for one in ids], skip_special_tokens=False)
    return " | ".join(piece.strip() or "␣" for piece in pieces)


def _encode(tokenizer: Tokenizer, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False).ids


def cut_table(folder: Path, texts: Sequence[str]) -> "Styler":
    """Show how the tokenizer in `folder` cuts each text, and whether decoding gives it back."""
    tokenizer, rows = load_tokenizer(folder), []
    for text in texts:
        ids = _encode(tokenizer, text)
        same = tokenizer.decode(ids, skip_special_tokens=False) == text
        rows.append((text, _cut(tokenizer, ids), len(ids), same))
    table = pd.DataFrame(rows, columns=["text", "cut", "tokens", "decodes back"])
    # A styled table shows long cells whole.
    return table.style.set_uuid("cuts").format(escape="html").hide()


def example_table(
    tokenizers: Mapping[str, Tokenizer], texts: Mapping[str, Sequence[str]], count: int = 4
) -> pd.DataFrame:
    """Cut `count` longer words of each language, from common to rare, with each tokenizer."""
    rows = []
    for language, documents in texts.items():
        words = Counter(word for text in documents for word in text.split())
        ranked = [word for word, _ in words.most_common() if 6 <= len(word) <= 16]
        ranked = [w for w in ranked if all(unicodedata.category(c)[0] in "LM" for c in w)]
        ranks = [round(len(ranked) ** power) for power in np.linspace(0, 1, count) if ranked]
        for word in dict.fromkeys(ranked[rank - 1] for rank in ranks):
            cuts = {
                name: _cut(tokenizer, _encode(tokenizer, f" {word}"))
                for name, tokenizer in tokenizers.items()
            }
            rows.append({"language": language, "word": word, **cuts})
    return pd.DataFrame(rows, columns=["language", "word", *tokenizers])


def plot_fertility(table: pd.DataFrame) -> "Figure":
    """Show what each tokenizer pays for a word of each language."""
    names, languages = table.tokenizer.unique(), table.language.unique()
    figure, axes = new_figure(size=(min(max(6.0, 2.5 + 0.5 * len(table)), 30.0), 3.4))
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        rows = table[table.tokenizer == name]
        bars = axes.bar(
            np.arange(len(languages)) + (place - (len(names) - 1) / 2) * width,
            rows.tokens_per_word,
            width,
            yerr=rows.standard_error.fillna(0),
            label=plain(name),
            hatch=_HATCHES[place % len(_HATCHES)],
            edgecolor="white",
        )
        axes.bar_label(bars, fmt="%.2f", padding=2)
    axes.set_xticks(range(len(languages)), [plain(language_name(code)) for code in languages])
    axes.set(xlabel="Language of the text", ylabel="Tokens per held-out word\n(± standard error)")
    axes.margins(y=0.1)
    axes.grid(False, axis="x")
    figure.legend(title="Tokenizer", loc="outside right upper", frameon=False)
    return figure


def conclusion(table: pd.DataFrame, metrics: Mapping[str, Any]) -> str:
    """Say in words what `fertility.csv` shows; its first tokenizer is the run's own."""
    cost = table.set_index(["tokenizer", "language"]).tokens_per_word
    own, lines = table.tokenizer[0], []
    for language in table.language.unique():
        name, ours = language_name(language), cost[own, language]
        line = f"{name}: the {own} tokenizer takes {ours:.2f} tokens a word"
        for other in (f"{name}-only", f"{own}-plain"):
            if other != own and (other, language) in cost:
                line += f", {ours / cost[other, language] - 1:+.1%} against the {other} one"
        lines.append(f"{line}.")
    if "text_coverage" in metrics:
        lines.append(
            f"The segmentation that steered it covers {metrics['type_coverage']:.1%} of the "
            f"pre-token types and {metrics['text_coverage']:.1%} of the text."
        )
    return "\n".join(lines)
