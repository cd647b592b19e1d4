"""What a finished 02_bins shows: its tables, figure and conclusion."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from nawah_lib.bins.encode import Encoded
from nawah_lib.bins.index import read_index
from nawah_lib.bins.joining import BinStats
from nawah_lib.bins.pieces import REASONS
from nawah_lib.bins.tokens import Tokens
from nawah_lib.corpus.characters import MARKS, describe_characters
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import listed, say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name, new_figure, plain, save_figure, series_style
from nawah_lib.runs.manifest import Manifest
from nawah_lib.stages.bins.settings import TOKENIZER_STAGE
from nawah_lib.tokenizer.folder import MANY_UNKNOWN, load_tokenizer, warn_of_unknown

SHARES = ("wrong_script", *MARKS)
_MOST = 0.5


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
        "share_used": stats.text_bytes / stats.corpus_bytes if stats.corpus_bytes else np.nan,
        "truncated_tokens": stats.truncated_tokens,
    }


def _histogram(language: str, stats: BinStats) -> pd.DataFrame:
    """Count lengths in four classes to each doubling, from the shortest to the longest."""
    edges = np.unique(np.round(2 ** (np.arange(4, 125) / 4)).astype(np.int64))
    counts = np.histogram(stats.lengths, edges)[0]
    first, last = np.flatnonzero(counts)[[0, -1]]
    classes = {"language": language, "from_tokens": edges[:-1], "to_tokens": edges[1:] - 1}
    return pd.DataFrame(classes).assign(documents=counts)[first : last + 1]


def plot_corpus(table: pd.DataFrame, lengths: pd.DataFrame) -> Figure:
    """Show how long each language's documents are, and how common its special characters."""
    height = max(3.4, 0.8 + 0.16 * len(SHARES) * len(table))  # A bar is as high as its label.
    figure, (left, right) = new_figure(1, 2, (9.4, height))
    # The labels never change, and finding a layout would take longer than drawing.
    figure.set_layout_engine(None)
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
        right.bar_label(bars, [f"{s:.3%} {name}" for s in shares], padding=3, fontsize=9)
    left.set(xlabel="Document length (tokens)", ylabel="Share of documents", ylim=(0, None))
    if lengths.to_tokens.max() > 20 * lengths.from_tokens.min():
        left.set_xscale("log")
    left.xaxis.set_major_formatter("{x:,.10g}")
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


def _unknown_share(language: str, encoded: Encoded, tokenizer: Path, out: Path) -> float:
    """Return the share of a language's tokens, less BOS and EOS, that are unknown ones."""
    if (unknown := encoded.encoder.unknown) is not None:
        tokens, documents = Tokens([out / language]), len(encoded.stats[language].lengths)
        marks = [encoded.encoder.bos, encoded.encoder.eos].count(unknown) * documents
        return (tokens.count(unknown) - marks) / max(1, len(tokens) - 2 * documents)
    if not (measured := tokenizer.with_name("fertility.csv")).is_file():
        return 0.0
    # What such a tokenizer drops leaves no trace in the bins, but 01 has counted it.
    rows = read_csv(measured, dtype={"language": str})
    return next(iter(rows[rows.language == language].get("unknown_share", ())), 0.0)


def write_summary(encoded: Encoded, tokenizer: Path, sought: Mapping[str, bool], out: Path) -> None:
    """Write `bins.csv`, `drops.csv`, `lengths.csv` and `corpus.png`, and warn of what they show.

    A reason that was not `sought` gets no row in `drops.csv`, where a 0 would be untrue.
    """
    languages = encoded.stats.items()
    table = pd.DataFrame([_row(*item) for item in languages])
    table["unknown_share"] = [_unknown_share(one, encoded, tokenizer, out) for one in encoded.stats]
    lengths = pd.concat([_histogram(*item) for item in languages], ignore_index=True)
    drops = [
        {"language": language, "reason": reason, "records": stats.drops[reason]}
        for language, stats in languages
        for reason in REASONS
        if sought.get(reason, True)
    ]
    write_csv(out / "bins.csv", table)
    write_csv(out / "drops.csv", drops)
    write_csv(out / "lengths.csv", lengths)
    save_figure(plot_corpus(table, lengths), out / "corpus.png")
    for row in table.to_dict("records"):
        if row["share_used"] != 1:
            drops_of = encoded.stats[row["language"]].drops
            counts = listed(f"{count:,} {reason}" for reason, count in drops_of.items())
            left_out = f" Records left out: {counts}." if counts else ""
            say(f"{language_name(row['language'])}:{_share_used(row)}{left_out}")
        warn_of_unknown(row["language"], row["unknown_share"])
        if row["wrong_script"] > _MOST:
            warn(f"{row['language']}: most letters are not {row['script']}. Check its files.")


def _share_used(row: Mapping[str, Any]) -> str:
    if "share_used" not in row:  # Bins of an earlier release
        return ""
    if np.isnan(share := row["share_used"]):
        return " The bins hold the start of its corpus; the rest, past max_tokens, was not read."
    percent = min(float(f"{100 * share:.3g}"), 99.9 if share < 1 else 100)
    return f" The bins hold {percent:g}% of its text."


def conclusion(table: pd.DataFrame) -> str:
    """Say whether each corpus is in its script and could be encoded; then a line for each."""
    lines, faults = [], []
    for row in table.to_dict("records"):
        name = language_name(row["language"])
        lines.append(
            f"{name}: {row['tokens']:,} tokens in {row['documents']:,} documents of median length "
            f"{row['median_length']:,.0f}, with {row['dropped']:,} records left out."
            f"{_share_used(row)} {row['wrong_script']:.1%} of its letters are not {row['script']}."
        )
        if row["wrong_script"] > _MOST:
            faults.append(f"most letters of the {name} corpus are in another script")
        if (unknown := row.get("unknown_share", 0)) > MANY_UNKNOWN:
            faults.append(f"{unknown:.1%} of the {name} tokens are unknown to the tokenizer")
    fine = (
        f"Yes: {table.documents.sum():,} documents became {table.tokens.sum():,} tokens, and each "
        "corpus is mostly in its language's script."
    )
    return "\n".join([f"No: {listed(faults)}." if faults else fine, *lines])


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
