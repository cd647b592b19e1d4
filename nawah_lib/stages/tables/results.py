"""The tables for a reader: figures, example words, and the numbers of the conclusion."""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.runs.display import say
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.publish import publishing_file
from nawah_lib.tokenizer.dictionary import Numbers
from nawah_lib.tokenizer.encoder import encode
from nawah_lib.tokenizer.fertility import with_tokens
from nawah_lib.tokenizer.gold import GoldWords
from nawah_lib.tokenizer.grid import END_OF_TEXT, PLAIN, TABLES, Grid, Variant, tokenizer_spec
from nawah_lib.verdicts import Scores, difference

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tables = Mapping[str, pd.DataFrame]

_EXAMPLES = [
    *("researchers", "unexpectedly", "strengthening", "players"),
    *("والمدرسة", "بالكتاب", "سيكتبون", "مدينتهم"),
]
_PUBLISHED_SIZE = 32_768  # The size that the method's author reports


def _shown_size(sizes: Sequence[int]) -> int:
    return int(min(sizes, key=lambda size: abs(size - _PUBLISHED_SIZE)))


def read_tables(result: Manifest) -> dict[str, pd.DataFrame]:
    """Return a finished run's five tables, by their names without the prefix, and `boundaries`."""
    tables = {name: result.table(f"{result.settings['prefix']}_{name}") for name in TABLES}
    return tables | {"boundaries": result.table("boundaries")}


def copy_tables(result: Manifest, folder: Path) -> None:
    """Copy a finished run's five tables into a folder of the user's."""
    for name in (f"{result.settings['prefix']}_{table}.csv" for table in TABLES):
        with publishing_file(folder / name, inputs=[result.folder / name]) as partial:
            shutil.copyfile(result.folder / name, partial)
    say(f"Copied the five tables to {folder}.")


def example_table(examples: Sequence[str], grid: Grid, template: Tokenizer) -> pd.DataFrame:
    """Show words as the tokens of the aligned tokenizers nearest to alpha 0, 0.5 and 1."""
    size, tokenizers = _shown_size(grid.sizes), {}
    for wanted in (0, 50, 100):
        variant = min(grid.variants, key=lambda one: (one.inverted, abs(one.hundredths - wanted)))
        spec = tokenizer_spec(grid.load(size, variant), template)
        spec["model"]["unk_token"] = END_OF_TEXT  # One made elsewhere may lack an example's bytes.
        tokenizers[variant.name] = Tokenizer.from_str(json.dumps(spec))
    words = list(dict.fromkeys(examples or _EXAMPLES))
    return with_tokens(pd.DataFrame({"word": words, "vocab_size": size}), tokenizers)


def _is_inverted(table: pd.DataFrame) -> pd.Series:
    # The column is text as it is written, and true or false as pandas reads it.
    return table.inverted.astype(str).str.lower() == "true"


def _overall(tables: Tables) -> pd.DataFrame:
    """Return table A with the share of the vocabulary that each tokenizer has from `m000`."""
    against_plain = pd.concat([tables["c_aligned"], tables["c_inverted"]])
    table = tables["a"].merge(against_plain[["name", "vocab_size", "vocab_jaccard"]])
    # Two sets of one size share 2J / (1 + J) of it.
    return table.assign(vocab_kept=2 * table.vocab_jaccard / (1 + table.vocab_jaccard))


def plot_alignment(tables: Tables) -> "Figure":
    """Show what alpha does to boundary F1, fertility and the vocabulary, over all languages."""
    labels = ["Tokens per pre-token", "Share of the α = 0 vocabulary kept"]
    return _plot({"All languages": _overall(tables)}, labels)


def plot_languages(boundaries: pd.DataFrame) -> "Figure | None":
    """Show the same for each language's gold words. With no gold words there is no figure."""
    by_language = boundaries[boundaries.words > 0].groupby("language", sort=False)
    panels = {language_name(str(code)): rows for code, rows in by_language}
    labels = ["Tokens per scored word", "Share kept of its α = 0 tokens"]
    return _plot(panels, labels) if panels else None


def _plot(panels: Tables, labels: Sequence[str]) -> "Figure":
    """Draw F1, fertility and shared vocabulary against alpha: a row of axes for each table."""
    figure, axes = new_figure(len(panels), 3, (12, 0.7 + 3.1 * len(panels)), squeeze=False)
    columns = zip(["boundary_f1", "fertility", "vocab_kept"], ["Boundary F1", *labels], strict=True)
    for place, (column, label) in enumerate(columns):
        for one, (title, table) in zip(axes[:, place], panels.items(), strict=True):
            for index, (size, of_size) in enumerate(table.groupby("vocab_size")):
                for inverted, rows in of_size.groupby(_is_inverted(of_size)):
                    style = series_style(index) | {"markersize": 4, "label": f"{size:,} aligned"}
                    if inverted:
                        style |= {"linestyle": "--", "mfc": "white", "label": f"{size:,} inverted"}
                    one.plot(rows.alignment, rows[column], **style)
            one.set(title=plain(title), xlabel="α", ylabel=label)
            if table[column].isna().all():
                one.text(0.5, 0.5, "No gold words", ha="center", transform=one.transAxes)
    handles, names = axes[0, 1].get_legend_handles_labels()
    figure.legend(
        handles, names, loc="outside lower center", ncols=min(5, len(names) // 2), frameon=False
    )
    return figure


def _ends(table: pd.DataFrame) -> tuple[pd.Series, pd.Series]:
    """Return the aligned rows at alpha 0 and at the greatest alpha, for the size that is shown."""
    rows = table[
        (table.vocab_size == _shown_size(table.vocab_size.tolist())) & ~_is_inverted(table)
    ]
    return rows.iloc[0], rows.iloc[-1]


def headline(tables: Tables) -> dict[str, float]:
    """Return what the greatest alpha changes, at the size nearest to 32,768."""
    start, end = _ends(_overall(tables))
    numbers: dict[str, float] = {}
    for code, rows in tables["boundaries"].groupby("language", sort=False):
        if rows.boundary_f1.notna().all() and len(numbers) < 3:
            first, last = (row.boundary_f1 for row in _ends(rows))
            numbers[f"{language_name(str(code))} boundary F1 change"] = last - first
    numbers["Fertility ratio"] = end.fertility / start.fertility
    numbers["Vocabulary kept"] = end.vocab_kept
    where = f"α 0 to {end.alignment:g}, size {end.vocab_size:,}"
    return {f"{label} ({where})": round(float(value), 4) for label, value in numbers.items()}


def conclusion(tables: Tables, grid: Grid, gold: Mapping[str, GoldWords], kind: str) -> list[str]:
    """Return sentences that state the result. Their intervals count the choice of gold words."""
    start, end = _ends(_overall(tables))
    sentences = [
        f"At size {end.vocab_size:,}, from α = 0 to α = {end.alignment:g}, tokens per pre-token of "
        f"the dictionary go from {start.fertility:.3f} to "
        f"{end.fertility:.3f}, and {end.vocab_kept:.0%} of the vocabulary is kept."
    ]
    size, greatest = int(end.vocab_size), round(100 * end.alignment)
    variants = [PLAIN, Variant(False, greatest), Variant(True, greatest)]
    models = [grid.load(size, variant) for variant in variants]
    scored = {language: words for language, words in gold.items() if words.morph_starts.any()}
    for language, words in scored.items():
        edges = (encode(model, words.pre_tokens)[0].edges for model in models)
        base, *steered = (boundary_f1(words.match(one)) for one in edges)
        sentence = (
            f"{language_name(language)} boundary F1, on {len(words.lexicon):,} {kind}, is "
            f"{base.mean:.3f} at α = 0."
        )
        for name, one in zip(("Aligned", "Inverted"), steered, strict=True):
            gap = difference(one, base, comparisons=2 * len(scored))
            verdict = {-1: "lower", 0: "no difference", 1: "higher"}[gap.sign]
            sentence += f" {name}, it is {one.mean:.3f}: {verdict}, {gap:+.3f}."
        sentences.append(sentence)
    if scored:
        sentences.append(
            "The 95% intervals count the choice of those words. With one dictionary and one "
            "segmentation, they describe these tokenizers, and not the method or any model."
        )
    return sentences


def describe_controls(controls: pd.DataFrame) -> list[str]:
    """Return a sentence for each tokenizer of `controls.csv`."""
    sentences = []
    for name, rows in controls.groupby("tokenizer", sort=False):
        whole, *listed = rows.to_dict("records")
        scores = [
            f"{language_name(r['text'])} boundary F1 is {r['boundary_f1']:.3f}" for r in listed
        ]
        cost = (
            f"The control {name} takes {whole['fertility']:.3f} tokens per pre-token, each "
            f"encoded alone, of which {whole['unknown_share']:.2%} are unknown"
        )
        sentences.append("; ".join([cost, *scores]) + ".")
    return sentences


def boundary_f1(matches: Numbers) -> Scores:
    """Return F1 from `GoldWords.match`, with each word as a test row."""
    right, found, gold = matches
    hits, total = 2 * right, found + gold
    left_out = (hits.sum() - hits) / np.maximum(total.sum() - total, 1)
    return Scores(np.array([hits.sum() / total.sum()]), left_out, proportion=True, general=False)
