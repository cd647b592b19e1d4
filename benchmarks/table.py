"""The stored results as Markdown: all of them for the manual, and a few for the README."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.harness import LIMIT, RESULTS

ROOT = RESULTS.parents[1]
# The manual shows each list where it says <!-- results: KEY -->.
SECTIONS = {
    "encoder": ["encoder"],
    "classifiers": ["router", "windows"],
    "speed": ["gpu", "laptop", "step", "methods"],
    "learning": ["learning", "recipe"],
    "tokenizers": ["fertility", "tables"],
    "bins": ["encode", "encode_scaling", "normal_form", "deduplicate", "overlap", "split"],
    "ngram": ["ngram_ablation", "ngram_speed", "ngram_serving"],
    "lora": ["onebit", "chat"],
    "pipeline": ["pipeline"],
}
BENCHMARKS = [name for names in SECTIONS.values() for name in names]
# The README's words, a pattern for the one or two measures, and what picks the strongest baseline
HEADLINES = [
    ("Shipped encoder: named entities, F1", "Entities, F1, (Arabic|English)", max),
    ("Shipped encoder: SIB-200 topics, linear probe", "SIB-200 probe, (Arabic|English)", max),
    ("Router: Banking77, 5 examples each", "Router, 5 examples: (Standard Arabic|English)", max),
    ("Tokenizer of 32,000 entries: fertility", "Fertility, (Arabic|English), plain", min),
    ("Pretraining in float32 at length 2,048", "AVX2: float32 pretraining at length 2,048", max),
    ("JSON Lines to token bins", "JSONL to finished bins, start-up included", max),
    ("LoRA on a 1.7B model at Q4_K_M: peak memory", "1.7B shape at Q4_K_M: peak memory.*", min),
]
_MOST_BASELINES = 4  # Of a table that joins unrelated measures
_PLACE = re.compile(r"(<!-- results: (\w+) -->\n).*?(?=<!-- end -->)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")

Result = dict[str, str]


def results(name: str) -> list[Result]:
    """Return a benchmark's stored rows, from `<name>.csv` and `<name>_<part>.csv`."""
    parts = [one for one in sorted(RESULTS.glob(f"{name}_*.csv")) if one.stem not in BENCHMARKS]
    rows: list[Result] = []
    for path in (*RESULTS.glob(f"{name}.csv"), *parts):
        with path.open(encoding="utf-8", newline="") as file:
            rows += csv.DictReader(file)
    return rows


def _number(text: str) -> str:
    value = float(text)
    return f"{value:,.0f}" if abs(value) >= 100 or not value else f"{value:#.3g}".rstrip(".")


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(line)} |\n" for line in [header, ["---"] * len(header), *rows])


def _baselines(measures: Iterable[Sequence[Result]]) -> list[str]:
    names = (row["baseline"] for rows in measures for row in rows)
    return [name for name in dict.fromkeys(names) if name != LIMIT]


def _tables(rows: Sequence[Result]) -> list[list[list[Result]]]:
    """Gather each measure's rows, and the measures into tables of few columns."""
    measures: dict[tuple[str, str, str], list[Result]] = {}
    for row in rows:
        measures.setdefault((row["measure"], row["unit"], row["ours"]), []).append(row)
    tables: list[list[list[Result]]] = []
    for measure in measures.values():
        own = set(_baselines([measure]))
        related = [table for table in tables if own & set(_baselines(table))]
        roomy = [one for one in tables[-1:] if len(_baselines([*one, measure])) <= _MOST_BASELINES]
        if homes := related or roomy:
            homes[0].append(measure)
        else:
            tables.append([measure])
    return tables


def benchmark(name: str, rows: Sequence[Result]) -> str:
    """Write a line for each measure and a column for each baseline, and then the method.

    Each sentence of the method stands once. One that holds for some rows alone is a lettered note.
    """
    users: dict[str, list[Result]] = {}
    for row in rows:
        for sentence in [f"On {row['machine']}", *_SENTENCE_END.split(row["method"])]:
            users.setdefault(sentence.rstrip(".") + ".", []).append(row)
    common = [sentence for sentence, own in users.items() if len(own) == len(rows)]
    notes: list[tuple[list[Result], str]] = []
    for own in users.values():
        if len(own) < len(rows) and all(own != earlier for earlier, _ in notes):
            notes.append((own, " ".join(one for one in users if users[one] == own)))

    def noted(some: Sequence[Result]) -> set[int]:
        return {n for n, (own, _) in enumerate(notes) if all(row in own for row in some)}

    def marks(numbers: set[int]) -> str:
        letters = (chr(ord("a") + n % 26) * (n // 26 + 1) for n in sorted(numbers))
        return f"<sup>{','.join(letters)}</sup>" if numbers else ""

    def line(measure: Sequence[Result], baselines: Sequence[str]) -> list[str]:
        first, shared = measure[0], noted(measure)
        theirs = {r["baseline"]: _number(r["theirs"]) + marks(noted([r]) - shared) for r in measure}
        title = f"{first['measure']} ({first['unit']}){marks(shared)}"
        return [title, f"**{_number(first['ours'])}**", *(theirs.get(one, "") for one in baselines)]

    tables = [
        _markdown(["measure", "Nawah", *names], [line(measure, names) for measure in table])
        for table in _tables(rows)
        for names in [_baselines(table)]
    ]
    method = [f"`{name}`.", *common, *(f"{marks({n})} {note}" for n, (_, note) in enumerate(notes))]
    return "\n".join([*tables, f"<small>{' '.join(method)}</small>\n"])


def headlines(rows: Sequence[Result]) -> str:
    """Write the README's table: each headline that was measured, beside its strongest baseline."""
    lines = []
    for words, pattern, strongest in HEADLINES:
        own = [r for r in rows if re.fullmatch(pattern, r["measure"]) and r["baseline"] != LIMIT]
        best = [
            strongest((r for r in own if r["measure"] == measure), key=lambda r: float(r["theirs"]))
            for measure in sorted({r["measure"] for r in own}, key=lambda one: "English" in one)
        ]
        if best:
            ours, theirs = (" / ".join(_number(r[k]) for r in best) for k in ("ours", "theirs"))
            names = " / ".join(dict.fromkeys(r["baseline"] for r in best))
            lines.append([f"{words} ({best[0]['unit']})", f"**{ours}**", theirs, names])
    return _markdown(["measure", "Nawah", "strongest baseline", "which is"], lines)


def pages() -> dict[Path, str]:
    """Return the new text of each page that shows results."""
    stored = {name: results(name) for name in BENCHMARKS}

    def fill(place: re.Match[str]) -> str:
        if place[2] == "headlines":
            return f"{place[1]}\n{headlines([row for own in stored.values() for row in own])}\n"
        shown = [benchmark(name, stored[name]) for name in SECTIONS[place[2]] if stored[name]]
        return "\n".join([place[1], *shown, ""])

    paths = [ROOT / "docs/benchmarks.md", ROOT / "README.md", ROOT / "nawah_lib/encoder/README.md"]
    return {path: _PLACE.sub(fill, path.read_text(encoding="utf-8")) for path in paths}
