"""Set tokenizers of any kind side by side: what a word costs, what is lost, and where it is cut."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.runs.figures import COLOURS, HATCHES, language_name, new_figure, plain
from nawah_lib.runs.files import portable
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.fertility import fertility_table, text_lengths
from nawah_lib.tokenizer.folder import (
    find_tokenizer,
    load_tokenizer,
    tokenizer_files,
    warn_of_unknown,
)
from nawah_lib.tokenizer.metrics import GoldWords

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KEYS = ["tokenizer", "text"]
DICTIONARY = "the dictionary"
_PANELS = {  # Column -> its axis, and the form of its numbers
    "fertility": ("Tokens a word (fewer are better)", "{:.2f}"),
    "unknown_share": ("Share of tokens that are unknown", "{:.2%}"),
    "boundary_f1": ("Boundary F1 (higher is better)", "{:.3f}"),
}


def load_tokenizers(names: Iterable[str]) -> dict[str, Tokenizer]:
    """Load folders and names on the Hub, each under what it was called."""
    return {portable(name): load_tokenizer(find_tokenizer(name)) for name in names}


def files_of(names: Iterable[str]) -> list[str]:
    """Return the files of these tokenizers, which a stage records as its inputs."""
    return [str(file) for name in names for file in tokenizer_files(find_tokenizer(name))]


def score_tokenizers(
    tokenizers: Mapping[str, Tokenizer],
    texts: Mapping[str, Sequence[str]],
    gold: Mapping[str, GoldWords] | None = None,
) -> pd.DataFrame:
    """Return a row for each tokenizer and label, which is a `text`'s, a `gold` list's or both's."""
    gold = gold or {}
    rows = {(name, label): dict[str, float]() for name in tokenizers for label in (*texts, *gold)}
    for row in fertility_table(tokenizers, texts).to_dict("records"):
        warn_of_unknown(f"{row['tokenizer']} on {row['language']}", row["unknown_share"])
        kept = {name: row[name] for name in ("unknown_share", "standard_error", "words")}
        rows[row["tokenizer"], row["language"]] |= {"fertility": row["tokens_per_word"], **kept}
    for (name, label), scores in rows.items():
        if words := gold.get(label):
            scores |= words.match(words.edges(tokenizers[name])).scores()
            scores["gold_words"] = len(words.lexicon)
    table = pd.DataFrame([dict(zip(KEYS, key, strict=True)) | row for key, row in rows.items()])
    first = [*KEYS, "fertility", "unknown_share", *["boundary_f1"] * bool(gold)]
    table = table.reindex(columns=list(dict.fromkeys([*first, *table])))
    return table.astype({name: "Int64" for name in ("words", "gold_words") if name in table})


def score_on_words(
    tokenizers: Mapping[str, Tokenizer], dictionary: Words, gold: Mapping[str, GoldWords]
) -> pd.DataFrame:
    """Score as the grid is scored: on a dictionary's pre-tokens, by count, and on gold words."""
    rows = []
    # A pre-token may hold a byte that is no text, and a tokenizer reads only text.
    words = [
        w.encode(errors="surrogateescape").decode(errors="replace") for w in dictionary.texts()
    ]
    for name, tokenizer in tokenizers.items():
        lengths = text_lengths({name: tokenizer}, {DICTIONARY: words})
        tokens, unknown = dictionary.counts @ lengths[["tokens", "unknown"]].to_numpy()
        shares = {"fertility": tokens / dictionary.counts.sum(), "unknown_share": unknown / tokens}
        rows.append({"tokenizer": name, "text": DICTIONARY, **shares})
    gold = {label: one for label, one in gold.items() if one.lexicon}
    texts = {label: one.words.texts() for label, one in gold.items()}
    parts = [score_tokenizers(tokenizers, texts, gold)] if gold else []
    return pd.concat([pd.DataFrame(rows), *parts], ignore_index=True)


def plot_tokenizers(table: pd.DataFrame) -> "Figure":
    """Show each measure of `score_tokenizers` in a panel: a bar for each tokenizer and text."""
    shown = [column for column in _PANELS if column in table and table[column].notna().any()]
    names, labels = list(table.tokenizer.unique()), list(table.text.unique())
    size = (max(7, 1 + 3.4 * len(shown)), 1 + 0.25 * len(names) + 0.27 * len(table))
    figure, (panels,) = new_figure(1, len(shown), size, sharey=True, squeeze=False)
    for axes, column in zip(panels, shown, strict=True):
        title, form = _PANELS[column]
        for place, name in enumerate(names):
            values = table[table.tokenizer == name][column]
            places = np.arange(len(labels)) + (place + 0.5) * 0.8 / len(names) - 0.4
            look = {"color": COLOURS[place % len(COLOURS)], "hatch": HATCHES[place % len(HATCHES)]}
            bars = axes.barh(places, values.fillna(0), 0.8 / len(names), edgecolor="white", **look)
            numbers = ["" if np.isnan(value) else form.format(value) for value in values]
            axes.bar_label(bars, numbers, padding=2, fontsize="small")
        axes.set(xlabel=title, xlim=(0, 1.25 * max(table[column].max(), 0.01)))
        axes.xaxis.set_major_formatter("{x:.1%}" if "%" in form else "{x:g}")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(False, axis="y")
    panels[0].set_yticks(range(len(labels)), [plain(language_name(label)) for label in labels])
    panels[0].invert_yaxis()
    bars = panels[0].containers
    figure.legend(bars, list(map(plain, names)), loc="outside upper left", frameon=False)
    return figure
