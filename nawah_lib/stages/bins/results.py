"""What a finished 02_bins shows: its tables, figure and conclusion."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from nawah_lib.bins.index import read_index
from nawah_lib.bins.joining import BinStats
from nawah_lib.bins.pieces import REASONS
from nawah_lib.bins.tokens import Tokens
from nawah_lib.corpus.characters import MARKS, describe_characters
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, new_figure, plain, save_figure, series_style
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.bins.settings import TOKENIZER_STAGE
from nawah_lib.tokenizer.folder import load_tokenizer, unknown_id, warn_of_unknown

SHARES = ("wrong_script", *MARKS)


def _row(language: str, stats: BinStats) -> dict[str, Any]:
    median, long = np.percentile(stats.lengths, [50, 95])
    return {
        "language": language,
        "documents": len(stats.lengths),
        "tokens": stats.tokens,
        "text_bytes": stats.text_bytes,
        "min_length": int(stats.lengths.min()),
        "median_length": float(median),
        "mean_length": round(stats.tokens / len(stats.lengths), 2),
        "p95_length": round(float(long), 2),
        "max_length": int(stats.lengths.max()),
        "dropped": stats.drops.total(),
        **describe_characters(stats.characters, language),
    }


def _length_rows(language: str, stats: BinStats) -> list[dict[str, Any]]:
    # Four classes to each doubling, from the shortest document's class to the longest's.
    edges = np.unique(np.round(2 ** (np.arange(4, 125) / 4)).astype(np.int64))
    counts = np.histogram(stats.lengths, edges)[0]
    first, last = np.flatnonzero(counts)[[0, -1]]
    return [
        {
            "language": language,
            "from_tokens": edges[n],
            "to_tokens": edges[n + 1] - 1,
            "documents": counts[n],
        }
        for n in range(first, last + 1)
    ]


def plot_corpus(table: pd.DataFrame, lengths: pd.DataFrame) -> Figure:
    """Show how long each language's documents are, and how common its special characters."""
    height = max(3.4, 0.8 + 0.16 * len(SHARES) * len(table))  # A bar is as high as its label.
    figure, (left, right) = new_figure(1, 2, (9.4, height))
    # The labels never change, and finding a layout would take longer than drawing.
    figure.set_layout_engine("none")
    left.set_position((0.08, 0.5 / height, 0.36, 1 - 0.65 / height))
    right.set_position((0.62, 0.5 / height, 0.35, 1 - 0.65 / height))
    for n, row in enumerate(table.to_dict("records")):
        style, name = series_style(n), plain(language_name(row["language"]))
        classes = lengths[lengths.language == row["language"]]
        middles = np.sqrt(classes.from_tokens * classes.to_tokens.astype(float))
        left.plot(middles, classes.documents / row["documents"], markersize=4, label=name, **style)
        places = np.arange(len(SHARES)) + (n + 0.5) * 0.8 / len(table) - 0.4
        shares = [row[share] for share in SHARES]
        bars = right.barh(places, shares, 0.8 / len(table), color=style["color"])
        labels = [
            f"{np.format_float_positional(100 * s, 2, fractional=False, trim='-')}%" for s in shares
        ]
        right.bar_label(bars, [f"{label} {name}" for label in labels], padding=3, fontsize=9)
    left.set(xlabel="Document length (tokens)", ylabel="Share of documents", ylim=(0, None))
    if lengths.to_tokens.max() > 20 * lengths.from_tokens.min():
        left.set_xscale("log")
    left.xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    left.yaxis.set_major_formatter(PercentFormatter(1))
    left.legend(left.lines, [line.get_label() for line in left.lines])
    right.set_yticks(range(len(SHARES)), [share.replace("_", " ") for share in SHARES])
    right.set_xlabel("Share of characters (wrong script: of letters)")
    right.set_xlim(0, 1.4 * max(table[list(SHARES)].to_numpy().max(), 1e-4))
    right.xaxis.set_major_formatter(PercentFormatter(1))
    right.locator_params(axis="x", nbins=5)
    right.grid(False, axis="y")
    right.invert_yaxis()
    return figure


def _unknown_share(language: str, stats: BinStats, tokenizer: Path, out: Path) -> float:
    """Return the share of a language's tokens that are unknown ones, and warn if it is high."""
    share, marks = 0.0, 2 * len(stats.lengths)
    if (unknown := unknown_id(load_tokenizer(tokenizer))) is not None:
        tokens = Tokens([out / language])
        frame = tokens.read(0, 1).tolist() + tokens.read(len(tokens) - 1, 1).tolist()
        count = tokens.count(unknown) - frame.count(unknown) * len(stats.lengths)
        share = count / max(1, stats.tokens - marks)
    elif (measured := tokenizer.with_name("fertility.csv")).is_file():
        # What such a tokenizer drops leaves no trace in the bins, but 01 has counted it.
        rows = read_csv(measured, dtype={"language": str})
        share = next(iter(rows[rows.language == language].get("unknown_share", ())), 0.0)
    warn_of_unknown(language, share)
    return share


def write_summary(
    languages: Mapping[str, BinStats], tokenizer: Path, excluding: bool, out: Path
) -> None:
    """Write `bins.csv`, `drops.csv`, `lengths.csv` and `corpus.png`."""
    table = pd.DataFrame([_row(*item) for item in languages.items()])
    table["unknown_share"] = [_unknown_share(*one, tokenizer, out) for one in languages.items()]
    lengths = pd.DataFrame([row for item in languages.items() for row in _length_rows(*item)])
    reasons = [reason for reason in REASONS if excluding or reason != "excluded"]
    drops = [
        {"language": language, "reason": reason, "records": stats.drops[reason]}
        for language, stats in languages.items()
        for reason in reasons
    ]
    write_csv(out / "bins.csv", table)
    write_csv(out / "drops.csv", drops)
    write_csv(out / "lengths.csv", lengths)
    save_figure(plot_corpus(table, lengths), out / "corpus.png")
    for row in table[table.wrong_script > 0.5].to_dict("records"):
        warn(
            f"{row['language']}: {row['wrong_script']:.0%} of its letters are not {row['script']}. "
            "Check that these are the right files."
        )


def conclusion(table: pd.DataFrame) -> str:
    """Say in words what `bins.csv` shows, a line for each language."""
    return "\n".join(
        f"{language_name(row['language'])}: {row['tokens']:,} tokens "
        f"({row['tokens'] / table.tokens.sum():.0%} of all) "
        f"in {row['documents']:,} documents of median length {row['median_length']:,.0f}, "
        f"with {row['dropped']:,} records left out. {row['wrong_script']:.1%} of its letters are "
        f"not {row['script']}, and {sum(row[mark] for mark in MARKS):.2%} of its characters are "
        "vowel marks, tatweel, presentation forms or direction marks."
        + (f" {lost:.2%} of its tokens are unknown." if (lost := row.get("unknown_share")) else "")
        for row in table.to_dict("records")
    )


def first_sequences(manifest: Manifest, count: int = 10) -> pd.DataFrame:
    """Return the first `count` ids of each language's first document, and their text."""
    tokenizer = load_tokenizer(manifest.folder.parent / TOKENIZER_STAGE / "tokenizer")
    rows = {}
    for language in manifest.metrics["languages"]:
        index = read_index(manifest.folder / language)
        length, ids = index.lengths[0], index.data(0, 1)[:count].tolist()
        text = tokenizer.decode(ids, skip_special_tokens=False).rstrip("\ufffd")
        rows[language] = {"length": length, "ids": " ".join(map(str, ids)), "text": text}
    return pd.DataFrame.from_dict(rows, orient="index")
