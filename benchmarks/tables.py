"""The whole grid and its tables beside one BpeTrainer run, Morfessor's time, and boundary F1.

python -m benchmarks.tables --data DATA [--parts segmenting grid annotated]

DATA holds `corpus/{ar,en}-train-*` and `morphology/{ar,en}-{train,test}.tsv`.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from benchmarks.harness import Row, apart, report
from nawah_lib.corpus.read import documents
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import remove
from nawah_lib.runs.machine import peak_memory_gib
from nawah_lib.stages.tables.settings import TablesSettings
from nawah_lib.tokenizer.bpe import PreTokenCounter, pre_tokenizer
from nawah_lib.tokenizer.dictionary import read_dictionary, write_dictionary
from nawah_lib.tokenizer.grid import GRID_SIZES

LANGUAGES = ("en", "ar")
PARTS = ("segmenting", "grid", "annotated")
SCORED_SIZE = 32_768


def time_bpe_trainer(texts: list[str], splitter: Any) -> tuple[float, list[str]]:
    """Return the seconds of one run to the largest size, and its merges."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitter
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=GRID_SIZES[-1], initial_alphabet=alphabet, show_progress=False
    )
    started = time.perf_counter()
    tokenizer.train_from_iterator(texts, trainer)
    seconds = time.perf_counter() - started
    return seconds, [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


def segment(settings: TablesSettings) -> None:
    from nawah_lib.tokenizer.segmenters import Segmenter

    segmenter = Segmenter(settings, Path(settings.run_dir) / "cache", settings.seed)
    segmenter.segment(read_dictionary(settings.dictionary))


def tabulate(settings: TablesSettings) -> float:
    from nawah_lib.stages.tables.stage import build_tables

    build_tables(settings)
    return peak_memory_gib()


def timed(function: Any, settings: TablesSettings) -> tuple[float, Any]:
    """Time a call in a new process, so that its imports count and its memory is its own."""
    started = time.perf_counter()
    result = apart(function, settings)
    return time.perf_counter() - started, result


def f1_rows(settings: TablesSettings, segmenter: str) -> list[Row]:
    table = read_csv(settings.folder / "boundaries.csv").query(f"vocab_size == {SCORED_SIZE}")
    own = read_csv(settings.folder / "segmenter.csv").set_index("language").boundary_f1
    rows = []
    for language in LANGUAGES:
        scores = table[table.language == language].set_index("name")
        plain, aligned, inverted = scores.boundary_f1[["m000", "m100", "mi100"]]
        name = f"{language_name(language)} boundary F1"
        method = (
            f"Size {SCORED_SIZE:,}, {scores.words.iloc[0]:,} test words, {segmenter} Morfessor "
            f"(its own F1 is {own[language]:.3f})"
        )
        targets = (1 + 0.04 / plain, 1) if language == "en" else (None, None)
        gain = f"{method}; a gain of {aligned - plain:.3f}."
        rows += [
            Row(f"{name}, α = 1, {segmenter}", "F1", aligned, "α = 0", plain, gain, targets[0]),
            Row(
                f"{name}, inverted, {segmenter}",
                "F1",
                inverted,
                "α = 0",
                plain,
                f"{method}.",
                None,
                targets[1],
            ),
        ]
    return rows


def grid_rows(settings: TablesSettings, texts: list[str]) -> list[Row]:
    same, merges = time_bpe_trainer(texts, pre_tokenizer())
    gpt2, _ = time_bpe_trainer(texts, pre_tokenizers.ByteLevel(add_prefix_space=False))
    print(f"BpeTrainer took {same:.1f} s, and {gpt2:.1f} s with GPT-2's pattern.", flush=True)
    seconds, memory = timed(tabulate, settings)
    folder = settings.folder / "tokenizers"
    ours = next(folder.glob(f"*_{GRID_SIZES[-1]}_m000_*")) / "merges.txt"
    assert ours.read_text(encoding="utf-8").split("\n")[1:-1] == merges, "α = 0 is not BpeTrainer"
    assert len(list(folder.iterdir())) == 110
    name = "110 tokenizers and five tables"
    method = (
        "A new process, from dict.txt and the cached segmentation to all files, on all cores."
        f" The baseline has the texts in memory and the faster of two patterns (ours {same:.1f} s, "
        f"GPT-2's {gpt2:.1f} s). One run each."
    )
    baseline = f"one BpeTrainer run to {GRID_SIZES[-1]:,}"
    return [
        Row(name, "s", seconds, baseline, min(same, gpt2), method, at_most=10),
        Row(f"{name}, peak memory", "GiB", memory, "the limit", 4, "The same run.", at_most=1),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--work", help="keep the dictionary and the segmentation in this folder")
    args = parser.parse_args()
    data = args.data.resolve()
    corpus = [str(data / f"corpus/{language}-train-*") for language in LANGUAGES]
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(args.work or scratch).resolve()
        if not (work / "dict.txt").exists():
            counter = PreTokenCounter()
            counter.add(documents(corpus))
            write_dictionary(work / "dict.txt", counter.counts())
        settings = TablesSettings(
            run_dir=work,
            dict=work / "dict.txt",
            vocab_sizes=GRID_SIZES,
            gold={language: data / f"morphology/{language}-test.tsv" for language in LANGUAGES},
            force=True,
        )
        if "segmenting" in args.parts:
            remove(work / "cache")
            method = "Unsupervised, from dict.txt to the cached lexicon, in a new process; one run."
            seconds, _ = timed(segment, settings)
            row = Row("Segmenting the first time", "s", seconds, "the limit", 600, method, None, 1)
            report("tables_segmenting", [row])
        if "grid" in args.parts:
            if not (work / "cache").exists():
                segment(settings)
            rows = grid_rows(settings, list(documents(corpus)))
            report("tables", rows + f1_rows(settings, "unsupervised"))
        if "annotated" in args.parts:
            files = [data / f"morphology/{language}-train.tsv" for language in LANGUAGES]
            settings = settings.replace(
                run_dir=work / "annotated", annotations=files, only=SCORED_SIZE, alphas=[0, 1]
            )
            tabulate(settings)
            report("tables_annotated", f1_rows(settings, "semi-supervised"))


if __name__ == "__main__":
    main()
