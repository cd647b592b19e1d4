"""The benchmarks' results as Markdown: all rows for the manual, and a few for the README."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.harness import RESULTS

ROOT = RESULTS.parents[1]
# The first row whose measure starts like this; for an accuracy, one for each peer
HEADLINES = (
    "JSONL to finished bins",
    "Splitting 2 GiB",
    "Pretraining speed",
    "Time to the loss of 600",
    "Encoder, teacher: SIB-200 probe, Arabic",
    "Encoder, teacher: SIB-200 probe, English",
    "Router: Standard Arabic",
    "Router: Saudi",
    "Step with the memory",
    "1.7B shape at Q4_K_M: time",
    "1.7B shape at Q4_K_M: peak memory",
    "SmolLM2-135M at Q8_0: generation",
    "27B shape: peak memory of the SSM",
    "110 tokenizers",
    "`make run`",
)
_PLACE = re.compile(r"(?<=<!-- benchmarks -->\n).*?(?=<!-- end -->)", re.DOTALL)

Result = dict[str, str]


def results(names: Sequence[str]) -> list[Result]:
    """Return the stored rows. A benchmark's files are `<name>.csv` and `<name>_<part>.csv`."""
    rows = []
    for name in names:
        parts = [path for path in sorted(RESULTS.glob(f"{name}_*.csv")) if path.stem not in names]
        for path in (*RESULTS.glob(f"{name}.csv"), *parts):
            with path.open(encoding="utf-8", newline="") as file:
                rows += [row | {"benchmark": name} for row in csv.DictReader(file)]
    return rows


def _number(text: str) -> str:
    if not text:  # A ratio to zero
        return ""
    value = float(text)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _cells(row: Result) -> list[str]:
    target = row["target"] and f"{row['target']}, {'met' if row['met'] == 'yes' else '**missed**'}"
    ours = f"{_number(row['ours'])} {row['unit']}"
    peer = f"{row['peer']}: {_number(row['theirs'])}"
    return [row["measure"], ours, peer, _number(row["ratio"]), target]


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def pages(names: Sequence[str]) -> dict[Path, str]:
    """Return the new text of each page that shows results."""
    rows, header = results(names), ["measure", "ours", "peer", "ours / peer", "target"]
    peers = [row for row in rows if row["peer"] != "the target"]
    found = [[row for row in peers if row["measure"].startswith(one)] for one in HEADLINES]
    chosen = [own if own and own[0]["unit"] == "%" else own[:1] for own in found]
    chosen = [[row for row in own if row["measure"] == own[0]["measure"]] for own in chosen]
    whole, last = [], ""
    for row in rows:
        method = "As above." if row["method"] == last else row["method"]
        whole.append([f"`{row['benchmark']}`", *_cells(row), method, row["machine"]])
        last = row["method"]
    tables = {
        ROOT / "README.md": _markdown(header[:4], (_cells(r)[:4] for one in chosen for r in one)),
        ROOT / "docs/benchmarks.md": _markdown(["name", *header, "method", "machine"], whole),
    }
    return {
        path: _PLACE.sub(lambda _, text=text: f"\n{text}\n", path.read_text(encoding="utf-8"))
        for path, text in tables.items()
    }
