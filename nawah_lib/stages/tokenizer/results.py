"""Fertility for a reader: differences with their intervals, the figure, and the conclusion."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.bins.overlap import Leaks
from nawah_lib.runs.figures import language_name
from nawah_lib.tokenizer.controls import plot_tokenizers
from nawah_lib.tokenizer.fertility import fertility_of, text_lengths
from nawah_lib.tokenizer.folder import MANY_UNKNOWN, vocabulary_size
from nawah_lib.verdicts import Estimate, difference, mean_loss

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def monolingual(language: str) -> str:
    """Name the baseline that is learnt from one language alone."""
    return f"{language_name(language)}-only"


def fertility_rows(
    tokenizers: Mapping[str, Tokenizer],
    texts: Mapping[str, Sequence[str]],
    leaks: Mapping[str, Leaks],
) -> pd.DataFrame:
    """Return `fertility.csv`, in which the first tokenizer is compared with the others."""
    table = fertility_of(lengths := text_lengths(tokenizers, texts))
    table["vocab_size"] = table.tokenizer.map(
        {k: vocabulary_size(v) for k, v in tokenizers.items()}
    )
    table["leaked_share"] = table.language.map({k: v.share for k, v in leaks.items()})
    return table.merge(differences(lengths), how="left")


def differences(lengths: pd.DataFrame) -> pd.DataFrame:
    """Return how many more tokens a word the first tokenizer of `text_lengths` takes than others.

    The intervals count the choice of held-out texts, and hold together at 95%.
    """
    scores = {
        key: mean_loss(texts.tokens / texts.words, texts.words)
        for key, texts in lengths.groupby(["tokenizer", "language"], sort=False)
    }
    own = lengths.tokenizer.iloc[0]
    pairs = [(one, code) for code in lengths.language.unique() for one in _baselines(lengths, code)]
    rows = []
    for name, language in pairs:
        gap = difference(scores[own, language], scores[name, language], comparisons=len(pairs))
        rows.append((name, language, gap.value, gap.low, gap.high))
    columns = ["tokenizer", "language", "difference", "difference_low", "difference_high"]
    return pd.DataFrame(rows, columns=columns)


def _baselines(table: pd.DataFrame, language: str) -> list[str]:
    """Name the tokenizers that the first is compared with on this language."""
    foreign = {monolingual(code) for code in table.language.unique() if code != language}
    return [name for name in table.tokenizer.unique()[1:] if name not in foreign]


def _unknown(row: Any) -> str:
    """Say how many of a row's tokens are unknown ones, if any are. Older tables do not tell."""
    share = row.get("unknown_share", 0)
    return f"{share:.{1 if share >= 0.001 else 3}%} unknown" if share > 0 else ""


def plot_fertility(table: pd.DataFrame) -> "Figure":
    """Show what each tokenizer pays for a word of each language."""
    if len(languages := table.language.unique()) > 3:  # Every pair would be too many bars.
        made_for = table.tokenizer.map({monolingual(code): code for code in languages})
        table = table.assign(tokenizer=table.tokenizer.mask(made_for.notna(), "That language only"))
        table = table[made_for.isna() | (made_for == table.language)]
    names = {"language": "text", "tokens_per_word": "fertility"}
    return plot_tokenizers(table.rename(columns=names))


def summary(table: pd.DataFrame) -> dict[str, Any]:
    """Return the metrics of the first tokenizer of `fertility.csv`, which is the run's own."""
    own = table[table.tokenizer == table.tokenizer[0]].set_index("language")
    size, headline = int(table.vocab_size[0]), dict[str, float]()
    for column, title, digits in [
        ("tokens_per_word", "Tokens per word", 3),
        ("unknown_share", "Share of unknown tokens", 4),
    ]:
        values = own[column][own[column] > 0].round(digits).to_dict()
        headline |= {f"{title}, {language_name(str(code))}": one for code, one in values.items()}
    return {
        "headline": {"Vocabulary size": size, **headline},
        "figure": "fertility.png",
        "vocab_size": size,
        "fertility": own.tokens_per_word.to_dict(),
    }


def conclusion(table: pd.DataFrame, metrics: Mapping[str, Any]) -> str:
    """Say in words what `fertility.csv` shows; its first tokenizer is the run's own."""
    rows = table.set_index(["tokenizer", "language"])
    own, lines = table.tokenizer[0], []
    for language in table.language.unique():
        ours = rows.loc[own, language]
        line = (
            f"{language_name(language)}: the {own} tokenizer takes {ours.tokens_per_word:.2f} "
            f"tokens a word, on {ours.words:,.0f} held-out words."
        )
        line += f" Its tokens are {lost}." if (lost := _unknown(ours)) else ""
        for other in _baselines(table, language):
            line += f" Against the {other} one: {_gap(ours, rows.loc[other, language])}."
        lines.append(line)
    if "text_coverage" in metrics:
        lines.append(
            f"The segmentation that steered it covers {metrics['type_coverage']:.1%} of the "
            f"pre-token types and {metrics['text_coverage']:.1%} of the text."
        )
    lines += metrics.get("overlap", ["The held-out text was not sought in the training text."])
    if table.tokenizer.nunique() > 1:
        lines.append(
            "This describes these tokenizers on such text, and no model trained with them."
        )
    return "\n".join(lines)


def _gap(ours: pd.Series, other: pd.Series) -> str:
    if ours.get("leaked_share") == 1:
        return "no verdict"
    if max(row.get("unknown_share", 0) for row in (ours, other)) > MANY_UNKNOWN:
        return f"no verdict, as unknown tokens hide text (it has {_unknown(other) or 'none'})"
    if not np.isfinite(other.get("difference_low", np.nan)):
        return f"{ours.tokens_per_word - other.tokens_per_word:+.3f}, with no interval"
    gap = Estimate(other.difference, other.difference_low, other.difference_high, general=False)
    words = {-1: "fewer tokens", 0: "no difference", 1: "more tokens"}[gap.sign]
    return f"{words}, {gap:+.3f}" + (f"; that one has {lost}" if (lost := _unknown(other)) else "")
