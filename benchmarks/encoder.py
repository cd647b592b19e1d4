"""Train the wiki profile's encoder with and without a teacher, and score its text vectors.

Runs are kept in `--work`, so a second call goes on from them. The teacher's is the model that
`benchmarks.router` fine-tunes.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import yaml

import nawah_lib as nawah
from benchmarks.harness import RESULTS, Row, report
from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.pretrain.texts import short_texts
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import read_versioned_json, write_json

TEACHER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PROFILE = RESULTS.parents[1] / "params/wiki"
MINUTES = {"embed": 30, "teacher": 60}  # On two cores
TARGETS = {  # Trained in, tested in -> accuracy; None for retrieval
    "embed": {("ar", "ar"): 74, ("en", "en"): 77},
    "teacher": {("ar", "ar"): 80, ("en", "en"): 80, ("ar", "en"): 78, ("en", "ar"): 78, None: 55},
}
HELD_OUT = ("**/*-dev.tsv", "tasks/*-test.tsv", "intents/**/*-test.tsv", "parallel/*.tsv")
TIMED_TEXTS = 4096
SEEDS = 3  # Of a fine-tune


def wiki(kind: Any, **changes: Any) -> Any:
    return kind(**yaml.safe_load((PROFILE / f"{kind.stage}.yaml").read_text("utf-8")) | changes)


def train(settings: nawah.PretrainSettings) -> tuple[Any, float]:
    """Return a run and its processor time, which counts all labelling, cached or not."""
    record = Path(settings.run_dir, "processor.json")
    if not record.exists():
        labelling, encode = [], Teacher.encode

        def timed(teacher: Teacher, texts: list[str]) -> Any:
            before, vectors = time.process_time(), encode(teacher, texts)
            labelling.append((len(texts), time.process_time() - before))
            return vectors

        Teacher.encode, started = timed, time.process_time()
        result = nawah.run_pretraining(settings)
        seconds, Teacher.encode = time.process_time() - started, encode
        if (
            cached := result.metrics["texts"] - sum(n for n, _ in labelling)
        ) > 0 and settings.teacher:
            texts = short_texts(nawah.load_data(settings), result.metrics["texts"])
            some = texts[:: max(1, len(texts) // TIMED_TEXTS)]
            timed(Teacher(settings.teacher, settings.cache, torch.device("cpu")), some)
            seconds += cached * labelling[-1][1] / len(some)
        write_json(record, {"format_version": 1, "seconds": seconds})
    return nawah.run_pretraining(settings), read_versioned_json(record, 1, "Delete it.")["seconds"]


def scores(model: Any, data: Path, methods: list[str], **more: Any) -> pd.DataFrame:
    tatoeba = data / "parallel/tatoeba-test.tsv"
    seeds = SEEDS if "finetune" in methods else 1
    settings = DownstreamSettings(methods=methods, seeds=seeds, retrieval=tatoeba)
    return evaluate_encoder(model, data / "tasks/sib200-*.tsv", settings, **more)


def accuracy(table: pd.DataFrame, method: str, test: tuple[str, str] | None) -> float:
    own = table[(table.method == method) & ((table.kind == "retrieval") == (test is None))]
    if test:
        own = own[(own.train_language == test[0]) & (own.test_language == test[1])]
    return 100 * own.accuracy.mean()


def rows(way: str, result: Any, seconds: float, ours: Any, teacher: Any) -> Iterator[Row]:
    metrics, title = result.metrics, f"Encoder, {way}"
    method = (
        f"{metrics['steps']:,} steps and {metrics['texts']:,} short texts of Wikipedia; one seed. "
        "The probe's C is chosen on dev, and its 204 test sentences give ±6 points. "
        f"At most {ours.test_in_bins.max()} of a test's texts are in the bins."
    )
    for test, target in TARGETS[way].items():
        measure = f"{title}: Tatoeba top-1, mean of both ways"
        if test:
            measure = (
                f"{title}: SIB-200 probe, {' → '.join(map(language_name, dict.fromkeys(test)))}"
            )
        mine = accuracy(ours, "probe", test)
        yield Row(measure, "%", mine, "the target", target, method, at_least=1)
        yield Row(measure, "%", mine, "TF-IDF", accuracy(ours, "tfidf", test), method)
        yield Row(measure, "%", mine, "the teacher", accuracy(teacher, "probe", test), method)
        if test and (ours.method == "finetune").any():
            tuned, note = accuracy(ours, "finetune", test), f"The mean of {SEEDS} fine-tunes."
            yield Row(measure.replace("probe", "fine-tune"), "%", tuned, "our probe", mine, note)
    method = "Labels that were cached count at the speed of a fresh sample of them."
    limit = f"{MINUTES[way]} minutes of two cores", 2 * MINUTES[way]
    yield Row(f"{title}: processor time", "min", seconds / 60, *limit, method, at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds corpus/, tasks/, parallel/")
    parser.add_argument("--work", type=Path, default=Path("outputs/benchmarks/encoder"))
    parser.add_argument("--ways", nargs="+", choices=MINUTES, default=list(MINUTES))
    parser.add_argument("--minutes", type=float, help="in place of the time that the target allows")
    parser.add_argument("--steps", type=int, help="in place of as many as fit in the time")
    args = parser.parse_args()
    data, work = args.data.resolve(), args.work.resolve()
    corpora = {language: data / f"corpus/{language}-train-*" for language in ("ar", "en")}
    nawah.build_tokenizer(wiki(nawah.TokenizerSettings, run_dir=work, corpora=corpora))
    held_out = [path for pattern in HELD_OUT for path in sorted(data.glob(pattern))]
    nawah.build_bins(wiki(nawah.BinsSettings, run_dir=work, exclude=held_out))
    shared = {
        "bins": {language: work / "02_bins" / language for language in corpora},
        "tokenizer_dir": work / "01_tokenizer/tokenizer",
        "cache_dir": work / "cache",
        "tasks": [],
    }
    teacher = None
    for way in args.ways:
        # A little of the time goes to timing the steps, to evaluation and to saving.
        minutes = args.minutes or 0.9 * MINUTES[way]
        length = {"max_steps": args.steps} if args.steps else {"max_minutes": minutes}
        own = {"run_dir": work / way, "teacher": TEACHER if way == "teacher" else ""}
        result, seconds = train(settings := wiki(nawah.PretrainSettings, **shared, **length, **own))
        bins = nawah.load_data(settings).stream.sources
        methods = ["tfidf", "probe", *["finetune"] * (way == "teacher")]
        ours = scores(result.folder / "model", data, methods, bins=bins)
        teacher = scores(TEACHER, data, ["probe"]) if teacher is None else teacher
        report(f"encoder_{way}", list(rows(way, result, seconds, ours, teacher)))


if __name__ == "__main__":
    main()
