"""Fertility for a reader: differences with their intervals, the figure, and the conclusion."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import language_name
from nawah_lib.tokenizer.controls import plot_tokenizers
from nawah_lib.tokenizer.folder import MANY_UNKNOWN
from nawah_lib.verdicts import Estimate, difference, mean_loss, yes_or_no

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_GAP = ["difference", "difference_low", "difference_high"]


def monolingual(language: str) -> str:
    """Name the baseline that is learnt from one language alone."""
    return f"{language_name(language)}-only"


def _baselines(table: pd.DataFrame, language: str) -> list[str]:
    """Name the tokenizers that the first is compared with on this language."""
    foreign = {monolingual(code) for code in table.language.unique() if code != language}
    return [name for name in table.tokenizer.unique()[1:] if name not in foreign]


def differences(lengths: pd.DataFrame) -> pd.DataFrame:
    """Return how many more tokens a word the first tokenizer of `text_lengths` takes than others.

    The intervals count the choice of held-out texts, and hold together at 95%.
    """
    groups = lengths.groupby(["tokenizer", "language"])
    scores = {key: mean_loss(texts.tokens / texts.words, texts.words) for key, texts in groups}
    own, rows = lengths.tokenizer.iloc[0], []
    pairs = [(one, code) for code in lengths.language.unique() for one in _baselines(lengths, code)]
    for name, language in pairs:
        gap = difference(scores[own, language], scores[name, language], comparisons=len(pairs))
        rows.append((name, language, gap.value, gap.low, gap.high))
    return pd.DataFrame(rows, columns=["tokenizer", "language", *_GAP])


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
    own, size = table[table.tokenizer == table.tokenizer[0]], int(table.vocab_size[0])
    headline = {"Vocabulary size": size}
    for row in own.to_dict("records"):
        language = language_name(row["language"])
        headline[f"Tokens per word, {language}"] = round(row["tokens_per_word"], 3)
        if row["unknown_share"]:
            headline[f"Share of unknown tokens, {language}"] = round(row["unknown_share"], 4)
    costs = dict(zip(own.language, own.tokens_per_word, strict=True))
    return {"headline": headline, "figure": "fertility.png", "vocab_size": size, "fertility": costs}


def conclusion(table: pd.DataFrame, metrics: Mapping[str, Any]) -> str:
    """Say whether sharing a vocabulary costs tokens, and then what `fertility.csv` shows."""
    # Tables of earlier releases lack some columns.
    columns = ["tokens_per_word", "words", "unknown_share", "leaked_share", *_GAP]
    rows = table.set_index(["tokenizer", "language"]).reindex(columns=columns)
    own, lines, signs, costs = table.tokenizer[0], [], [], []
    for language in table.language.unique():
        ours, name = rows.loc[own, language], language_name(language)
        line = (
            f"{name}: the {own} tokenizer takes {ours.tokens_per_word:.2f} tokens a word, on "
            f"{ours.words:,.0f} held-out words."
        )
        for other in _baselines(table, language):
            sign, words = _verdict(ours, theirs := rows.loc[other, language])
            line += f" Against the {other} one: {words}."
            if other == monolingual(language):
                signs.append(sign)
                extra = ours.tokens_per_word / theirs.tokens_per_word - 1
                costs += [f"{extra:.0%} more tokens in {name}"] * (sign > 0)
        lines.append(line)
    if shares := metrics.get("share_used"):
        used = listed(f"{one:.1%} of the {language_name(k)}" for k, one in shares.items())
        lines.append(f"The counts are of {used} words, drawn from throughout each corpus.")
    for language, passes in metrics.get("passes", {}).items():
        lines.append(f"The {language_name(language)} is scarce, so it counts {passes:.1f} times.")
    lines += metrics.get("overlap", ["The held-out text was not sought in the training text."])
    if costs:
        answer = f"with one vocabulary for all languages, a word takes {listed(costs)}"
    elif signs:
        answer = "one vocabulary for all languages is not shown to make a word take more tokens"
    else:
        answer = "this run has no tokenizers of single languages to compare a shared one with"
    scope = "This describes tokenizers on such text, and no model."
    return "\n".join([f"{yes_or_no(signs)}: {answer}.", *lines, scope])


def _verdict(ours: pd.Series, other: pd.Series) -> tuple[int, str]:
    """Return the sign of the difference in tokens a word, and the words for it."""
    if (unknown := max(ours.unknown_share, other.unknown_share)) > MANY_UNKNOWN:
        return 0, f"no verdict, as one of the two has {unknown:.1%} unknown tokens"
    if ours.leaked_share == 1 or not np.isfinite(other.difference_low):
        return 0, "no verdict"
    gap = Estimate(other.difference, other.difference_low, other.difference_high, general=False)
    words = {-1: "fewer tokens", 0: "inconclusive", 1: "more tokens"}[gap.sign]
    return gap.sign, f"{words}, {gap:+.3f}"
