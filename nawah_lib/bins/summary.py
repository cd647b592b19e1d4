"""The tables and the figure that say what is in the bins."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter, StrMethodFormatter

from nawah_lib.bins.assemble import Tally
from nawah_lib.bins.index import bin_path, read_index
from nawah_lib.bins.pieces import REASONS
from nawah_lib.bins.settings import TOKENIZER_STAGE
from nawah_lib.corpus.characters import MARKS, describe_characters
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, new_figure, plain, save_figure, series_style
from nawah_lib.runs.manifest import Manifest
from nawah_lib.tokenizer.folder import load_tokenizer

SHARES = ("wrong_script", *MARKS)


def _row(language: str, tally: Tally) -> dict[str, Any]:
    median, long = np.percentile(tally.lengths, [50, 95])
    return {
        "language": language,
        "documents": len(tally.lengths),
        "tokens": tally.tokens,
        "text_bytes": tally.text_bytes,
        "min_length": int(tally.lengths.min()),
        "median_length": float(median),
        "mean_length": round(tally.tokens / len(tally.lengths), 2),
        "p95_length": round(float(long), 2),
        "max_length": int(tally.lengths.max()),
        "dropped": tally.drops.total(),
        **describe_characters(tally.characters, language),
    }


def _length_rows(language: str, tally: Tally) -> list[dict[str, Any]]:
    # Four classes to each doubling, from the shortest document's class to the longest's.
    edges = np.unique(np.round(2 ** (np.arange(4, 125) / 4)).astype(np.int64))
    counts = np.histogram(tally.lengths, edges)[0]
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
    figure, (left, right) = new_figure(1, 2)
    # The labels never change, and finding a layout would take longer than drawing.
    figure.set_layout_engine("none")
    left.set_position((0.08, 0.15, 0.36, 0.81))
    right.set_position((0.62, 0.15, 0.35, 0.81))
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
        right.bar_label(bars, [f"{label} {name}" for label in labels], padding=3, fontsize=7)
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


def write_summary(tallies: Mapping[str, Tally], out: Path) -> None:
    """Write `bins.csv`, `drops.csv`, `lengths.csv` and `corpus.png`."""
    table = pd.DataFrame([_row(*item) for item in tallies.items()])
    lengths = pd.DataFrame([row for item in tallies.items() for row in _length_rows(*item)])
    drops = [
        {"language": language, "reason": reason, "records": tally.drops[reason]}
        for language, tally in tallies.items()
        for reason in (*REASONS, "duplicate")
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


def first_sequences(manifest: Manifest, count: int = 10) -> pd.DataFrame:
    """Return the first `count` ids of each language's first document, and their text."""
    tokenizer = load_tokenizer(manifest.folder.parent / TOKENIZER_STAGE / "tokenizer")
    rows = {}
    for language in manifest.metrics["languages"]:
        index = read_index(manifest.folder / language)
        length = index.lengths.at(0)
        ids = np.fromfile(bin_path(index.prefix), index.dtype, min(count, length)).tolist()
        text = tokenizer.decode(ids, skip_special_tokens=False).rstrip("\ufffd")
        rows[language] = {"length": length, "ids": " ".join(map(str, ids)), "text": text}
    return pd.DataFrame.from_dict(rows, orient="index")
