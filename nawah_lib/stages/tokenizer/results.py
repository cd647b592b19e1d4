"""Fertility for a reader: differences with their intervals, the figure, and the conclusion."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.runs.figures import HATCHES, language_name, new_figure, plain
from nawah_lib.tokenizer.folder import MANY_UNKNOWN
from nawah_lib.verdicts import Estimate, difference, mean_loss

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def differences(lengths: pd.DataFrame) -> pd.DataFrame:
    """Return how many more tokens a word the first tokenizer of `text_lengths` takes than others.

    The intervals count the choice of held-out texts, and hold together at 95%.
    """
    scores = {
        key: mean_loss(texts.tokens / texts.words, texts.words)
        for key, texts in lengths.groupby(["tokenizer", "language"], sort=False)
    }
    own = lengths.tokenizer.iloc[0]
    pairs = [(one, code) for code in lengths.language.unique() for one in _peers(lengths, code)]
    rows = []
    for name, language in pairs:
        gap = difference(scores[own, language], scores[name, language], comparisons=len(pairs))
        rows.append((name, language, gap.value, gap.low, gap.high))
    columns = ["tokenizer", "language", "difference", "difference_low", "difference_high"]
    return pd.DataFrame(rows, columns=columns)


def _peers(table: pd.DataFrame, language: str) -> list[str]:
    """Name the tokenizers that the first is compared with on this language."""
    foreign = {
        f"{language_name(code)}-only" for code in table.language.unique() if code != language
    }
    return [name for name in table.tokenizer.unique()[1:] if name not in foreign]


def _unknown(row: Any) -> str:
    """Say how many of a row's tokens are unknown ones, if any are. Older tables do not tell."""
    share = row.get("unknown_share", 0)
    return f"{share:.{1 if share >= 0.001 else 3}%} unknown" if share > 0 else ""


def plot_fertility(table: pd.DataFrame) -> "Figure":
    """Show what each tokenizer pays for a word of each language."""
    if len(languages := table.language.unique()) > 3:  # Every pair would be too many bars.
        alone = {f"{language_name(code)}-only": code for code in languages}
        made_for = table.tokenizer.map(alone)
        table = table.assign(tokenizer=table.tokenizer.mask(made_for.notna(), "That language only"))
        table = table[made_for.isna() | (made_for == table.language)]
    names = table.tokenizer.unique()
    legend = {}
    for name, own in table.groupby("tokenizer"):
        lost = _unknown(own.max(numeric_only=True))
        legend[name] = f"{plain(name)}\n(up to {lost})" if lost else plain(name)
    margin = 1 + 0.09 * max(16, *map(len, names))  # Inches, for the axis and the legend
    figure, axes = new_figure(size=(min(max(6.0, margin + 0.5 * len(table)), 30.0), 3.4))
    width = 0.8 / len(names)
    for place, name in enumerate(names):
        rows = table[table.tokenizer == name].set_index("language").reindex(languages)
        bars = axes.bar(
            np.arange(len(languages)) + (place - (len(names) - 1) / 2) * width,
            rows.tokens_per_word,
            width,
            yerr=rows.standard_error.fillna(0),
            label=legend[name],
            hatch=HATCHES[place % len(HATCHES)],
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
    rows = table.set_index(["tokenizer", "language"])
    own, lines = table.tokenizer[0], []
    for language in table.language.unique():
        ours = rows.loc[own, language]
        line = (
            f"{language_name(language)}: the {own} tokenizer takes {ours.tokens_per_word:.2f} "
            f"tokens a word, on {ours.words:,.0f} held-out words."
        )
        line += f" Its tokens are {lost}." if (lost := _unknown(ours)) else ""
        for other in _peers(table, language):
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
