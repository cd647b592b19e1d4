"""The tables for a reader: figures, example words, and the numbers of the conclusion."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nawah_lib.runs.figures import language_name, new_figure, plain, save_figure, series_style
from nawah_lib.tokenizer.dictionary import Words, spell
from nawah_lib.tokenizer.grid import Folders, Variant
from nawah_lib.tokenizer.metrics import Encoder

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


def cut_examples(examples: Sequence[str], folders: Folders) -> pd.DataFrame:
    """Cut each word, after a space, with the aligned tokenizers nearest to alpha 0, 0.5 and 1."""
    size = _shown_size(list(folders))
    known = [variant.hundredths for variant in folders[size]]
    texts = list(dict.fromkeys(examples or _EXAMPLES))
    words = Words.pack({spell(f" {text}"): 1 for text in texts})
    table = pd.DataFrame({"word": texts, "vocab_size": size})
    for wanted in (0, 50, 100):
        variant = Variant(False, known[np.abs(np.array(known) - wanted).argmin()])
        encoder = Encoder(folders[size][variant], size)
        if encoder.lacking(words):  # Only an example: no reason to refuse a tokenizer
            continue
        edges = encoder.encode(words)[2]
        table[variant.name] = [
            _pieces(f" {text}".encode(), np.flatnonzero(edges[start:end]).tolist())
            for text, (start, end) in zip(texts, pairwise(words.starts), strict=True)
        ]
    return table


def _pieces(data: bytes, starts: list[int]) -> str:
    """Show tokens as text. One that holds part of a character shows U+FFFD for it."""
    pieces = [data[a:b].decode(errors="replace") for a, b in pairwise([*starts, len(data)])]
    return " | ".join(piece.strip() or "␣" for piece in pieces)


def _overall(tables: Tables) -> pd.DataFrame:
    """Return table A with the share of the vocabulary that each tokenizer has from `m000`."""
    against_plain = pd.concat([tables["c_aligned"], tables["c_inverted"]])
    table = tables["a"].merge(against_plain[["name", "vocab_size", "vocab_jaccard"]])
    # Two sets of one size share 2J / (1 + J) of it.
    return table.assign(vocab_kept=2 * table.vocab_jaccard / (1 + table.vocab_jaccard))


def save_figures(tables: Tables, folder: Path) -> None:
    """Write `alignment.png` and, if there are gold words, `languages.png`."""
    labels = ["Tokens per pre-token", "Share of the α = 0 vocabulary kept"]
    save_figure(_plot({"All languages": _overall(tables)}, labels), folder / "alignment.png")
    scored = tables["boundaries"][tables["boundaries"].words > 0]
    languages = {
        language_name(str(code)): rows for code, rows in scored.groupby("language", sort=False)
    }
    if languages:
        labels = ["Tokens per gold word", "Share kept of its α = 0 tokens"]
        save_figure(_plot(languages, labels), folder / "languages.png")


def _plot(panels: Tables, labels: Sequence[str]) -> "Figure":
    """Draw F1, fertility and shared vocabulary against alpha: a row of axes for each table."""
    figure, axes = new_figure(len(panels), 3, (12, 0.7 + 3.1 * len(panels)), squeeze=False)
    columns = zip(["boundary_f1", "fertility", "vocab_kept"], ["Boundary F1", *labels], strict=True)
    for place, (column, label) in enumerate(columns):
        for one, (title, table) in zip(axes[:, place], panels.items(), strict=True):
            for index, (size, of_size) in enumerate(table.groupby("vocab_size")):
                for inverted, rows in of_size.groupby("inverted"):
                    style = series_style(index) | {"markersize": 4, "label": f"{size:,} aligned"}
                    if inverted == "true":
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


def _ends(table: pd.DataFrame) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Return the rows at alpha 0, at the greatest alpha, and at that inverted."""
    rows = table[table.vocab_size == _shown_size(table.vocab_size.tolist())]
    return rows.iloc[0], rows[rows.inverted == "false"].iloc[-1], rows.iloc[-1]


def _scored(tables: Tables) -> dict[str, pd.DataFrame]:
    by_language = tables["boundaries"].groupby("language", sort=False)
    return {
        language_name(str(c)): rows for c, rows in by_language if rows.boundary_f1.notna().all()
    }


def headline(tables: Tables) -> dict[str, float]:
    """Return what the greatest alpha changes, at the size nearest to 32,768."""
    start, end, _ = _ends(_overall(tables))
    where = f"α 0 to {end.alignment:g}, size {end.vocab_size:,}"
    numbers = {}
    for language, rows in list(_scored(tables).items())[:3]:
        first, last, _ = _ends(rows)
        numbers[f"{language} boundary F1 gain ({where})"] = last.boundary_f1 - first.boundary_f1
    numbers[f"Fertility ratio ({where})"] = end.fertility / start.fertility
    numbers[f"Vocabulary kept ({where})"] = end.vocab_kept
    return {label: round(float(value), 4) for label, value in numbers.items()}


def conclusion(tables: Tables) -> list[str]:
    """Return sentences that state the result."""
    start, end, _ = _ends(_overall(tables))
    sentences = [
        f"At size {end.vocab_size:,}, from α = 0 to α = {end.alignment:g}, tokens per pre-token go "
        f"from {start.fertility:.3f} to {end.fertility:.3f}, and {end.vocab_kept:.0%} of the "
        "vocabulary is kept."
    ]
    for language, rows in _scored(tables).items():
        first, last, inverted = _ends(rows)
        sentences.append(
            f"{language} boundary F1, on {first.words:,} gold words, goes from "
            f"{first.boundary_f1:.3f} to {last.boundary_f1:.3f}, and to "
            f"{inverted.boundary_f1:.3f} inverted."
        )
    return sentences
