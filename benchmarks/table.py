"""The benchmarks' results as Markdown: all rows for the manual, and a few for the README."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from benchmarks.harness import RESULTS

ROOT = RESULTS.parents[1]
QUESTIONS = {
    "Is the encoder worth using?": ["encoder"],
    "How good is a router made from it?": ["router", "windows"],
    "How fast is pretraining?": ["laptop", "step", "methods", "gpu"],
    "How soon does `fast` learn, and why?": ["learning", "recipe"],
    "How good are the tokenizers?": ["fertility", "tables"],
    "How fast is text made into bins and shards?": [
        "encode",
        "encode_scaling",
        "normal_form",
        "deduplicate",
        "split",
        "overlap",
    ],
    "Does the n-gram memory help, and what does it cost?": [
        *("ngram_ablation", "ngram_speed", "ngram_serving")
    ],
    "What does LoRA through a packed model cost, and teach?": ["onebit", "chat"],
    "How long does a new user wait?": ["pipeline"],
}
# How a row's measure and its peer begin
HEADLINES = (
    ("Encoder, teacher: SIB-200 probe, Arabic", "TF-IDF"),
    ("Encoder, teacher: SIB-200 probe, Arabic", "the teacher"),
    ("Encoder, teacher: SIB-200 probe, English", "TF-IDF"),
    ("Encoder, teacher: SIB-200 probe, English", "the teacher"),
    ("Encoder, embed: SIB-200 probe, Arabic", "TF-IDF"),
    ("Encoder, embed: SIB-200 probe, English", "TF-IDF"),
    ("Router: Standard Arabic", "TF-IDF"),
    ("Router: English", "model2vec"),
    ("Router: Saudi", "TF-IDF"),
    ("Fertility, Arabic, aligned", "XLM-R"),
    ("Boundary F1, Arabic, aligned", "mBERT"),
    ("Time to the loss of 2,400", "reference recipe in Trainer, tuned"),
    ("AVX2: float32 pretraining", "reference recipe in Trainer, fp32"),
    ("AVX2: float32 pretraining", "the same without dropout"),
    ("JSONL to finished bins, start-up", "tokenizers"),
    ("JSONL to finished bins, start-up", "bare gigatoken"),
    ("1.7B shape at Q4_K_M: time", "transformers"),
    ("1.7B shape at Q4_K_M: peak memory", "transformers with PEFT, dense bfloat16"),
    ("SmolLM2-135M at Q8_0: generation", "transformers"),
    ("SmolLM2-135M at Q8_0: generation", "llama.cpp"),
    ("`make run` on AVX2", "the limit"),
)
_HEADER = ["measure", "ours", "peer", "ours / peer"]
_PLACE = re.compile(r"(?<=<!-- benchmarks -->\n).*?(?=<!-- end -->)", re.DOTALL)
_SENTENCE_END = re.compile(r"(?<=\.) (?=[A-Z`])")

Result = dict[str, str]


def results(name: str, names: Sequence[str]) -> Iterator[Result]:
    """Yield a benchmark's stored rows, from `<name>.csv` and `<name>_<part>.csv`."""
    parts = [path for path in sorted(RESULTS.glob(f"{name}_*.csv")) if path.stem not in names]
    for path in (*RESULTS.glob(f"{name}.csv"), *parts):
        with path.open(encoding="utf-8", newline="") as file:
            yield from (row | {"benchmark": name} for row in csv.DictReader(file))


def _number(text: str) -> str:
    if not text:  # A ratio to zero
        return ""
    value = float(text)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}".rstrip(".")


def _cells(row: Result) -> list[str]:
    peer = f"{row['baseline']}: {_number(row['theirs'])}"
    return [row["measure"], f"{_number(row['ours'])} {row['unit']}", peer, _number(row["ratio"])]


def _target(row: Result) -> str:
    return row["target"] and f"{row['target']}, {'met' if row['met'] == 'yes' else '**missed**'}"


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _section(question: str, rows: Sequence[Result]) -> str:
    """Write a table, and each sentence of its methods once, for the rows that share it."""
    users: dict[str, list[int]] = {}
    for place, row in enumerate(rows):
        ran = f"`{row['benchmark']}`, on {row['machine']}"
        for sentence in [ran, *_SENTENCE_END.split(row["method"])]:
            users.setdefault(sentence.rstrip(".") + ".", []).append(place)
    notes: dict[tuple[int, ...], list[str]] = {}
    for sentence, places in users.items():
        notes.setdefault(tuple(places), []).append(sentence)
    cells = [
        [
            *_cells(row),
            _target(row),
            ", ".join(str(n) for n, own in enumerate(notes, 1) if at in own),
        ]
        for at, row in enumerate(rows)
    ]
    listed = "".join(f"{n}. {' '.join(own)}\n" for n, own in enumerate(notes.values(), 1))
    return f"## {question}\n\n{_markdown([*_HEADER, 'target', 'method'], cells)}\n{listed}"


def pages(names: Sequence[str]) -> dict[Path, str]:
    """Return the new text of each page that shows results."""
    assert sorted(names) == sorted(name for own in QUESTIONS.values() for name in own)
    asked = {q: [r for name in own for r in results(name, names)] for q, own in QUESTIONS.items()}
    rows = [row for own in asked.values() for row in own]
    chosen = [
        next(r for r in rows if r["measure"].startswith(measure) and r["baseline"].startswith(peer))
        for measure, peer in HEADLINES
    ]
    tables = {
        ROOT / "README.md": _markdown(_HEADER, map(_cells, chosen)),
        ROOT / "docs/benchmarks.md": "\n".join(_section(*one) for one in asked.items()),
    }
    return {
        path: _PLACE.sub(lambda _, text=text: f"\n{text}\n", path.read_text(encoding="utf-8"))
        for path, text in tables.items()
    }
