"""The tables for a reader: figures, example words, and the numbers of the conclusion."""

import json
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from tokenizers import Tokenizer

from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import language_name, new_figure, plain, series_style
from nawah_lib.runs.manifest import Manifest
from nawah_lib.tokenizer.dictionary import Numbers
from nawah_lib.tokenizer.encoder import encode
from nawah_lib.tokenizer.fertility import with_tokens
from nawah_lib.tokenizer.gold import Gold
from nawah_lib.tokenizer.grid import PLAIN, TABLES, Grid, Variant, tokenizer_spec
from nawah_lib.verdicts import Scores, difference, yes_or_no

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Tables = Mapping[str, pd.DataFrame]
Headline = dict[str, float]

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


def example_table(examples: Sequence[str], grid: Grid, template: Tokenizer) -> pd.DataFrame:
    """Show words as the tokens of the aligned tokenizers nearest to alpha 0, 0.5 and 1."""
    size, tokenizers = _shown_size(grid.sizes), {}
    for alpha in (0, 0.5, 1):
        variant = min(grid.variants, key=lambda v: (v.inverted, round(abs(v.alpha - alpha), 2)))
        spec = tokenizer_spec(grid.load(size, variant), template)
        tokenizers[variant.name] = Tokenizer.from_str(json.dumps(spec))
    words = list(dict.fromkeys(examples or _EXAMPLES))
    return with_tokens(pd.DataFrame({"word": words, "vocab_size": size}), tokenizers)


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
    height = 0.7 + 3.1 * len(panels)
    figure, axes = new_figure(len(panels), 3, (12, height), squeeze=False)
    figure.set_layout_engine(None)  # Finding a layout would take longer than drawing.
    figure.subplots_adjust(0.065, 1.15 / height, 0.99, 1 - 0.3 / height, wspace=0.25, hspace=0.35)
    columns = zip(["boundary_f1", "fertility", "vocab_kept"], ["Boundary F1", *labels], strict=True)
    for place, (column, label) in enumerate(columns):
        for one, (title, table) in zip(axes[:, place], panels.items(), strict=True):
            for index, (size, of_size) in enumerate(table.groupby("vocab_size")):
                for inverted, rows in of_size.groupby(of_size.name.str.startswith("mi")):
                    style = series_style(index) | {"markersize": 4, "label": f"{size:,} aligned"}
                    if inverted:
                        style |= {"linestyle": "--", "mfc": "white", "label": f"{size:,} inverted"}
                    one.plot(rows.alignment, rows[column], **style)
            one.set(title=plain(title), xlabel="α", ylabel=label)
            one.locator_params(nbins=5)
            if table[column].isna().all():
                one.text(0.5, 0.5, "No gold words", ha="center", transform=one.transAxes)
    handles, names = axes[0, 1].get_legend_handles_labels()
    figure.legend(handles, names, loc="lower center", ncols=min(5, len(names) // 2))
    return figure


def conclude(tables: Tables, grid: Grid, gold: Gold, kind: str) -> tuple[Headline, list[str]]:
    """Return what the greatest alpha changes at the size nearest to 32,768: numbers, then words."""
    size, alpha = _shown_size(grid.sizes), grid.variants[-1].alpha
    variants = [PLAIN, Variant(False, alpha), Variant(True, alpha)]
    rows = _overall(tables).set_index(["vocab_size", "name"])
    start, end = (rows.loc[size, variant.name] for variant in variants[:2])
    numbers, where = Headline(), f"α 0 to {alpha:g}, size {size:,}"
    sentences = [
        f"At {size:,} entries, raising α from 0 to {alpha:g} takes the tokens per pre-token from "
        f"{start.fertility:.3f} to {end.fertility:.3f}, and keeps {end.vocab_kept:.0%} of the "
        "vocabulary."
    ]
    models, signs = [grid.load(size, variant) for variant in variants], dict[str, int]()
    scored = {language_name(code): one for code, one in gold.items() if one.morph_starts.any()}
    for language, words in scored.items():
        edges = (encode(model, words.pre_tokens)[0].edges for model in models)
        base, aligned, inverted = (boundary_f1(words.match(one)) for one in edges)
        if len(numbers) < 3:  # A headline has room for no more.
            numbers[f"{language} boundary F1 change"] = aligned.mean - base.mean
        said = f"{language} boundary F1 at α 0 is {base.mean:.3f} on {len(words.lexicon):,} {kind}."
        for name, one in [("Aligned", aligned), ("Inverted", inverted)]:
            gap = difference(one, base, comparisons=2 * len(scored))
            verdict = {-1: "lower", 0: "inconclusive", 1: "higher"}[gap.sign]
            said += f" {name}, it is {one.mean:.3f}: {verdict}, {gap:+.3f}."
            signs.setdefault(language, gap.sign)
        sentences.append(said)
    if scored:
        sentences.append("The 95% intervals describe these tokenizers, not the method or a model.")
    sentences.insert(0, _answer(signs, end.fertility / start.fertility - 1))
    numbers["Fertility ratio"] = end.fertility / start.fertility
    numbers["Vocabulary kept"] = end.vocab_kept
    return {f"{label} ({where})": round(float(n), 4) for label, n in numbers.items()}, sentences


def _answer(signs: Mapping[str, int], extra: float) -> str:
    """Say whether steering works, from each language's change in F1 and the `extra` tokens."""
    if not signs:
        return "Inconclusive: no labelled words say where the splits should be."
    better = listed(language for language, sign in signs.items() if sign > 0)
    found = f"match the parts of words better in {better}"
    found = found if better else "are not shown to match the parts of words better"
    return (
        f"{yes_or_no([*signs.values()])}: steered splits {found}, and "
        f"a text takes {abs(extra):.1%} {'fewer' if extra < 0 else 'more'} tokens."
    )


def boundary_f1(matches: Numbers) -> Scores:
    """Return F1 from `GoldWords.match`, with each word as a test row."""
    right, found, gold = matches
    hits, total = 2 * right, found + gold
    left_out = (hits.sum() - hits) / np.maximum(total.sum() - total, 1)
    return Scores(np.array([hits.sum() / total.sum()]), left_out, proportion=True, general=False)
