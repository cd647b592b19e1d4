"""Compare tokenizers of any kind: what a word costs, what is lost, and where it is split."""

import re
from collections.abc import Container, Iterable, Mapping, Sequence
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
from nawah_lib.tokenizer.fertility import fertility_table, text_lengths
from nawah_lib.tokenizer.folder import find_tokenizer, load_tokenizer
from nawah_lib.tokenizer.gold import GoldWords, boundary_scores
from nawah_lib.tokenizer.lexicon import is_sample, read_lexicon
from nawah_lib.tokenizer.sampling import MAX_VALID_WORDS, read_samples

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KEYS = ["tokenizer", "text"]
DICTIONARY = "the dictionary"
_PANELS = {  # Column -> its axis, and the form of its numbers
    "fertility": ("Tokens a word (± standard error)", "{:.2f}"),
    "unknown_share": ("Share of tokens that are unknown", "{:.2%}"),
    "boundary_f1": ("Boundary F1 (higher is better)", "{:.3f}"),
}
Files = Mapping[str, Sequence[str]]
"""A label -> its files."""


def load_tokenizers(names: Iterable[str], taken: Container[str] = ()) -> dict[str, Tokenizer]:
    """Load folders and names on the Hub, each under a name that is fit to share and not `taken`."""
    tokenizers: dict[str, Tokenizer] = {}
    for name in dict.fromkeys(names):
        labels = (public(name) + (f" ({n})" if n > 1 else "") for n in count(1))
        label = next(one for one in labels if one not in tokenizers and one not in taken)
        tokenizers[label] = load_tokenizer(find_tokenizer(name))
    return tokenizers


def score_tokenizers(
    tokenizers: Mapping[str, Tokenizer],
    texts: Mapping[str, Sequence[str]],
    gold: Mapping[str, GoldWords] | None = None,
) -> pd.DataFrame:
    """Return a row for each tokenizer and label, which is a `text`'s, a `gold` list's or both's."""
    gold = gold or {}
    rows = {(name, label): dict[str, float]() for name in tokenizers for label in (*texts, *gold)}
    for row in fertility_table(tokenizers, texts).to_dict("records"):
        kept = {name: row[name] for name in ("unknown_share", "standard_error", "words")}
        rows[row["tokenizer"], row["language"]] |= {"fertility": row["tokens_per_word"], **kept}
    for (name, label), scores in rows.items():
        if words := gold.get(label):
            scores |= boundary_scores(words.match(words.edges(tokenizers[name])))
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


def compare_tokenizers(
    names: Sequence[str], texts: Files, gold: Files, options: ReadOptions, out: Path | None = None
) -> tuple[pd.DataFrame, Path]:
    """Publish `tokenizers.csv` and `tokenizers.png`; return the table and their folder.

    By default each comparison has a folder of its own, named after its tokenizers and labels.
    """
    if not (texts or gold):
        raise InputError("There is nothing to score on. Give --text LABEL=PATH, --gold or both.")
    parts = [*(Path(name).name for name in names), "on", *dict.fromkeys([*texts, *gold])]
    title = re.sub(r"\W+", "-", " ".join(parts)).strip("-")[:60]
    digest = fingerprint_value([names, texts, gold, options.model_dump()])[:6]
    out = (out or Path("outputs/tokenizers", f"{title}-{digest}")).expanduser()
    files = [file for own in (*texts.values(), *gold.values()) for file in own]
    with publishing(out, "tokenizers", inputs=[*names, *files]) as partial:
        scored = {}
        for label, paths in gold.items():
            if any(map(is_sample, paths)):
                warn(f"{label}: the sample's gold words are model-labelled.")
            scored[label] = GoldWords.pack(read_lexicon(paths, options.encoding))
        samples = read_samples(texts, options, MAX_VALID_WORDS)
        table = score_tokenizers(load_tokenizers(names), samples, scored)
        write_csv(partial / "tokenizers.csv", table)
        save_figure(plot_tokenizers(table), partial / "tokenizers.png")
    return table, out


def plot_tokenizers(table: pd.DataFrame) -> "Figure":
    """Show each measure of `score_tokenizers` in a panel: a bar for each tokenizer and text."""
    shown = [column for column in _PANELS if column in table and table[column].any()] or [
        "fertility"
    ]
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
        axes.set(xlabel=title, xlim=(0, 1.25 * max(0.01, table[column].max())))
        axes.xaxis.set_major_formatter("{x:.1%}" if "%" in form else "{x:g}")
        axes.locator_params(axis="x", nbins=4)
        axes.grid(False, axis="y")
    panels[0].set_yticks(range(len(labels)), [plain(language_name(label)) for label in labels])
    panels[0].invert_yaxis()
    bars = [one for one in panels[0].containers if hasattr(one, "patches")]
    figure.legend(bars, list(map(plain, names)), loc="outside upper left", frameon=False)
    return figure
