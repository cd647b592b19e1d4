"""Compare tokenizers of any kind: what a word costs, what is lost, and where it is split."""

import re
from collections.abc import Container, Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import COLOURS, HATCHES, language_name, new_figure, plain, save_figure
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import publishing
from nawah_lib.tokenizer.dictionary import Words
from nawah_lib.tokenizer.fertility import Texts, Tokenizers, fertility_table, text_lengths
from nawah_lib.tokenizer.folder import find_tokenizer, load_tokenizer
from nawah_lib.tokenizer.gold import Gold, GoldWords, boundary_scores
from nawah_lib.tokenizer.lexicon import is_sample, read_lexicon
from nawah_lib.tokenizer.sampling import MAX_VALID_WORDS, read_samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KEYS = ["tokenizer", "text"]
DICTIONARY = "the dictionary"
_COLUMNS = ["fertility", "unknown_share", "boundary_f1", "standard_error", "words"]
_COLUMNS += ["boundary_precision", "boundary_recall", "gold_words"]
_PANELS = {  # Column -> its axis, and the form of its numbers
    "fertility": ("Tokens a word (± standard error)", "{:.2f}"),
    "unknown_share": ("Share of tokens that are unknown", "{:.2%}"),
    "boundary_f1": ("Boundary F1 (higher is better)", "{:.3f}"),
}


def load_tokenizers(names: Iterable[str], taken: Container[str] = ()) -> dict[str, Tokenizer]:
    """Load folders and names on the Hub, each under a name that is fit to share and not `taken`."""
    tokenizers: dict[str, Tokenizer] = {}
    for name in dict.fromkeys(names):
        labels = (public(name) + (f" ({n})" if n > 1 else "") for n in count(1))
        label = next(one for one in labels if one not in tokenizers and one not in taken)
        tokenizers[label] = load_tokenizer(find_tokenizer(name))
    return tokenizers


def score_tokenizers(
    tokenizers: Tokenizers, texts: Texts, gold: Gold | None = None
) -> pd.DataFrame:
    """Return a row for each tokenizer and label, which is a `text`'s, a `gold` list's or both's."""
    gold = gold or {}
    rows = {(name, label): dict[str, float]() for name in tokenizers for label in (*texts, *gold)}
    for row in fertility_table(tokenizers, texts).to_dict("records"):
        rows[row["tokenizer"], row["language"]] |= {"fertility": row["tokens_per_word"], **row}
    for (name, label), scores in rows.items():
        if words := gold.get(label):
            scores |= boundary_scores(words.match(words.edges(tokenizers[name])))
            scores["gold_words"] = len(words.lexicon)
    table = pd.DataFrame(rows.values(), pd.MultiIndex.from_tuples(rows, names=KEYS), _COLUMNS)
    return table.astype(float).astype({"words": "Int64", "gold_words": "Int64"}).reset_index()


def score_on_words(tokenizers: Tokenizers, dictionary: Words, gold: Gold) -> pd.DataFrame:
    """Score as the grid is scored: on a dictionary's pre-tokens, by count, and on gold words."""
    rows = []
    # A pre-token may hold a byte that is no text, and a tokenizer reads only text.
    words = {DICTIONARY: dictionary.texts(errors="replace")}
    for name, tokenizer in tokenizers.items():
        lengths = text_lengths({name: tokenizer}, words)
        tokens, unknown = dictionary.counts @ lengths[["tokens", "unknown"]].to_numpy()
        shares = {"fertility": tokens / dictionary.counts.sum(), "unknown_share": unknown / tokens}
        rows.append({"tokenizer": name, "text": DICTIONARY, **shares})
    gold = {label: one for label, one in gold.items() if one.lexicon}
    texts = {label: one.words.texts() for label, one in gold.items()}
    return pd.concat([pd.DataFrame(rows), score_tokenizers(tokenizers, texts, gold)])


def compare_tokenizers(
    names: Sequence[str], texts: Texts, gold: Texts, options: ReadOptions, out: Path | None = None
) -> tuple[pd.DataFrame, Path]:
    """Publish `tokenizers.csv` and `tokenizers.png`; return the table and their folder.

    `texts` and `gold` name files. By default each comparison has a folder of its own.
    """
    if not (texts or gold):
        raise InputError("There is nothing to score on. Give --text LABEL=PATH, --gold or both.")
    title = re.sub(r"\W+", "-", " ".join(Path(name).name for name in names)).strip("-")[:60]
    digest = fingerprint_value([names, texts, gold, options.model_dump()])[:6]
    out = (out or Path("outputs/tokenizers", f"{title}-{digest}")).expanduser()
    files = [file for own in (*texts.values(), *gold.values()) for file in own]
    with publishing(out, "tokenizers", inputs=[*names, *files]) as partial:
        if any(map(is_sample, files)):
            warn("The sample's gold words are model-labelled.")
        scored = {k: GoldWords.pack(read_lexicon(v, options.encoding)) for k, v in gold.items()}
        samples = read_samples(texts, options, MAX_VALID_WORDS)
        table = score_tokenizers(load_tokenizers(names), samples, scored)
        write_csv(partial / "tokenizers.csv", table)
        save_figure(plot_tokenizers(table), partial / "tokenizers.png")
    return table, out


def plot_tokenizers(table: pd.DataFrame) -> "Figure":
    """Show each measure of `score_tokenizers` in a panel: a bar for each tokenizer and text."""
    shown = [name for name in _PANELS if name in table and table[name].any()] or ["fertility"]
    names, labels = list(table.tokenizer.unique()), list(table.text.unique())
    size = (max(7, 1 + 3.4 * len(shown)), 1 + len(names) * (0.25 + 0.27 * len(labels)))
    figure, (panels,) = new_figure(1, len(shown), size, sharey=True, squeeze=False)
    height = 0.8 / len(names)
    for axes, column in zip(panels, shown, strict=True):
        title, form = _PANELS[column]
        for place, name in enumerate(names):
            rows = table[table.tokenizer == name].set_index("text").reindex(labels)
            bars = axes.barh(
                np.arange(len(labels)) + (place + 0.5) * height - 0.4,
                rows[column].fillna(0),
                height,
                xerr=rows.fillna(0).get("standard_error") if column == "fertility" else None,
                color=COLOURS[place % len(COLOURS)],
                hatch=HATCHES[place % len(HATCHES)],
                edgecolor="white",
            )
            numbers = ["" if np.isnan(value) else form.format(value) for value in rows[column]]
            axes.bar_label(bars, numbers, padding=2, fontsize="small")
        axes.set(xlabel=title, xticks=[], xlim=(0, 1.25 * max(0.01, table[column].max())))
        axes.grid(False)
    panels[0].set_yticks(range(len(labels)), [plain(language_name(label)) for label in labels])
    panels[0].invert_yaxis()
    bars = [one for one in panels[0].containers if hasattr(one, "patches")]
    figure.legend(bars, list(map(plain, names)), loc="outside upper left", frameon=False)
    return figure
