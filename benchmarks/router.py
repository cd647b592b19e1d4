"""Fine-tune a router for banking intents in Arabic and English, export it, and score baselines.

Each run is kept in `--work` as it ends, and the rows are written again from all that are there.
"""

import argparse
import json
import re
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness import Row, report
from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder, export_model, load_predictor
from nawah_lib.runs.files import write_json
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value

TEACHER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MODEL = Path("outputs/benchmarks/encoder/teacher/04_pretrain/model")  # Of benchmarks.encoder
FEW = 30  # Examples of an intent in each language
LANGUAGES = ("ar", "en")
TESTS = {  # Name -> its title, its file, and the accuracy that we aim for
    "ar": ("Standard Arabic", "banking77-ar-test.tsv", 90),
    "en": ("English", "banking77-en-test.tsv", 92),
    "palestinian": ("Palestinian", "dialects/banking77-palestinian-test.tsv", 88),
    "saudi": ("Saudi", "dialects/banking77-saudi-test.tsv", 73),
}
SIZES = {"few": f"Router, {FEW} examples an intent", "all": "Router"}
BASELINES = {"tfidf": "TF-IDF", "model2vec": "model2vec", "teacher": "the teacher's probe"}
RUNS = [f"{size}-{method}" for size in SIZES for method in ("router", *BASELINES)]
RUNS += ["export", "out-of-domain"]
QUERIES = 300

Scores = dict[str, float]


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", keep_default_na=False)


def write_task(intents: Path, folder: Path, size: str, limit: int | None) -> None:
    """Write the task's files, with one fixed draw of the few examples."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in intents.rglob("*.tsv"):
        rows = read(path)
        each = limit or (FEW if size == "few" and path.stem.endswith("train") else None)
        if each:
            rows = rows.sample(frac=1, random_state=0).groupby("label").head(each).sort_index()
        (folder / path.relative_to(intents)).parent.mkdir(exist_ok=True)
        rows.to_csv(folder / path.relative_to(intents), sep="\t", index=False)


def split(task: Path, name: str) -> pd.DataFrame:
    return pd.concat(read(task / f"banking77-{language}-{name}.tsv") for language in LANGUAGES)


def accuracies(predict: Callable[[list[str]], Any], task: Path) -> Scores:
    tests = {name: read(task / file) for name, (_, file, _) in TESTS.items()}
    return {name: 100 * (predict(list(t.text)) == t.label).mean() for name, t in tests.items()}


def evaluate(model: str, task: Path, method: str, options: dict[str, Any], **more: Any) -> Scores:
    """Run a method of `nawah evaluate --joint`. TF-IDF has two forms, and the better counts."""
    tests = {name: task / file for name, (_, file, _) in TESTS.items() if name not in LANGUAGES}
    settings = DownstreamSettings(methods=[method], joint=True, seeds=1, tests=tests, **options)
    table = evaluate_encoder(model, task / "*.tsv", settings, **more)
    return (100 * table.groupby("test_language").accuracy.max()).to_dict()


def model2vec(task: Path) -> Scores:
    """Distil the teacher's tokens that the task uses, and train model2vec's default classifier."""
    from model2vec.distill import distill
    from model2vec.train import StaticModelForClassification
    from transformers import AutoTokenizer

    # Distilling all 250,000 tokens takes ten times as long, and no text would use the others.
    tokenizer = AutoTokenizer.from_pretrained(TEACHER)
    texts = [text for path in task.rglob("*.tsv") for text in read(path).text]
    used = {token for text in texts for token in tokenizer.tokenize(text)}
    used |= set(tokenizer.all_special_tokens)
    unused = f"(?!(?:{'|'.join(map(re.escape, sorted(used)))})$)"
    model = StaticModelForClassification.from_static_model(
        model=distill(TEACHER, token_remove_pattern=unused)
    )
    train, dev = split(task, "train"), split(task, "dev")
    model.fit(list(train.text), list(train.label), X_val=list(dev.text), y_val=list(dev.label))
    return accuracies(model.predict, task)


def export(router: Path, task: Path, work: Path) -> Scores:
    """Export the router and the teacher in int8, and time single queries in turns."""
    texts = list(split(task, "dev").text.sample(frac=1, random_state=0))[:QUERIES]
    found, models = {}, {}
    for name, model in {"router": router, "teacher": TEACHER}.items():
        record = export_model(model, work / f"onnx-{name}", int8=True, texts=texts)
        found[f"{name}_mb"] = record["bytes"] / 1e6
        models[name] = load_predictor(work / f"onnx-{name}", threads=1)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    for name, model in 3 * list(models.items()):
        started = time.process_time()
        for text in texts:
            model.outputs([text])
        seconds[name].append((time.process_time() - started) / len(texts))
    found |= {f"{name}_ms": 1000 * min(own) for name, own in seconds.items()}
    for name, model in {"before": load_predictor(router), "after": models["router"]}.items():
        scores = accuracies(lambda texts, own=model: own.predict(texts).best_label, task)
        found[name] = float(np.mean(list(scores.values())))
    return found


def out_of_domain(router: Path, task: Path, tasks: Path) -> Scores:
    """Count the SIB-200 test sentences that are rejected, and those that confidence would be."""
    predict = load_predictor(router).predict
    others = predict(
        [text for x in LANGUAGES for text in read(tasks / f"sib200-{x}-test.tsv").text]
    )
    own = predict(list(split(task, "test").text))
    as_strict = own.confidence.quantile(own.rejected.mean())
    rejected = {"ours": others.rejected, "peer": others.confidence < as_strict, "own": own.rejected}
    return {name: 100 * float(flags.mean()) for name, flags in rejected.items()}


def out_of_domain_row(found: Any) -> Row:
    method = (
        "SIB-200's 408 test sentences. The threshold is from dev, and also rejects "
        f"{found.own:.1f}% of the Standard Arabic and English test queries, as the peer's does."
    )
    return Row(
        "Router: strangers rejected", "%", found.ours, "a cut on confidence", found.peer, method
    )


def timed(run: Callable[[], Scores]) -> Scores:
    wall, cpu = time.perf_counter(), time.process_time()
    scores = run()
    return scores | {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def cost(runs: pd.DataFrame) -> str:
    return f"{runs.wall.mean() / 60:.1f} min, {runs.cpu.mean() / 60:.1f} of processor time"


def router_rows(size: str, found: dict[str, pd.DataFrame], options: str) -> Iterator[Row]:
    ours = found[f"{size}-router"]
    for test, (title, _, target) in TESTS.items():
        measure, mean = f"{SIZES[size]}: {title}", ours[test].mean()
        seeds = ", ".join(f"{one:.1f}" for one in ours[test])
        method = f"One classifier for both languages, {options}; seeds {seeds}; {cost(ours)} each."
        if size == "all":
            yield Row(measure, "%", mean, "the target", target, method, at_least=1)
        for peer, name in BASELINES.items():
            if (theirs := found.get(f"{size}-{peer}")) is not None:
                aim = 1 if peer == "tfidf" else None
                note = f"{method} The peer: {cost(theirs)}."
                yield Row(measure, "%", mean, name, theirs[test].mean(), note, at_least=aim)
    if size == "all":
        method = "One seed, from reading the files to the scores."
        yield Row("Router: time", "min", ours.wall.mean() / 60, "the limit", 20, method, at_most=1)


def export_rows(found: Any) -> Iterator[Row]:
    title, peer = "Exported router", "the teacher in int8"
    method = f"model.onnx in int8. The teacher's has {found.teacher_mb:.0f} MB."
    yield Row(f"{title}: size", "MB", found.router_mb, "the limit", 7, method, at_most=1)
    method = f"The first seed's mean over the four tests: {found.before:.2f}% before the export."
    lost = found.before - found.after
    yield Row(f"{title}: accuracy lost", "points", lost, "the limit", 0.3, method, at_most=1)
    method = f"{QUERIES} dev queries, singly on one thread, with tokenizing; best CPU time of 3."
    times = found.router_ms, peer, found.teacher_ms
    yield Row(f"{title}: time a query", "ms", *times, method, at_most=1 / 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds intents/ and tasks/")
    parser.add_argument("--model", type=Path, default=MODEL)
    parser.add_argument("--work", type=Path, default=Path("outputs/benchmarks/router"))
    parser.add_argument("--runs", nargs="*", choices=RUNS, default=RUNS, help="those to add")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"epochs": 2}')
    parser.add_argument("--limit", type=int, help="a trial on so many rows an intent; not reported")
    args = parser.parse_args()
    weights = fingerprint_file(args.model / "model.safetensors")
    # The baselines depend on neither our model nor its options.
    shared = args.work / f"limit-{args.limit}" if args.limit else args.work
    own = shared / fingerprint_value([weights, args.options])[:12]
    for size in SIZES:
        write_task(args.data / "intents", shared / size, size, args.limit)

    jobs: dict[tuple[str, Path], Callable[[], Scores]] = {}
    for size in SIZES:
        task, model = shared / size, str(args.model)
        for seed in range(args.seeds):
            more = {"seed": seed, "save_to": None if seed else own / size, "force": True}
            run = partial(evaluate, model, task, "finetune", args.options, **more)
            jobs[f"{size}-router", own / f"{size}-{seed}.json"] = run
        baselines = {
            "tfidf": partial(evaluate, model, task, "tfidf", {}),
            "model2vec": partial(model2vec, task),
            "teacher": partial(evaluate, TEACHER, task, "probe", {}),
        }
        jobs |= {(f"{size}-{p}", shared / f"{size}-{p}.json"): run for p, run in baselines.items()}
    router = own / "all" / "banking77"
    jobs["export", own / "export.json"] = partial(export, router, shared / "all", own)
    outside = partial(out_of_domain, router, shared / "all", args.data / "tasks")
    jobs["out-of-domain", own / "out-of-domain.json"] = outside

    def write() -> None:
        kept = pd.DataFrame({"run": n, **json.loads(p.read_bytes())} for n, p in jobs if p.exists())
        found = dict(list(kept.groupby("run"))) if len(kept) else {}
        options = ", ".join(f"{k} {v}" for k, v in args.options.items()) or "the defaults"
        for size, name in {"all": "router", "few": "router_few"}.items():
            rows = list(router_rows(size, found, options)) if f"{size}-router" in found else []
            if rows and size == "all":
                rows += export_rows(found["export"].iloc[0]) if "export" in found else []
                rows += (
                    [out_of_domain_row(found["out-of-domain"].iloc[0])]
                    if "out-of-domain" in found
                    else []
                )
            if args.limit:
                print(*rows, sep="\n")
            elif rows:
                report(name, rows)

    for wanted in args.runs:
        for (name, path), run in jobs.items():
            if name == wanted and not path.exists():
                write_json(path, scores := timed(run))
                print(name, {key: round(value, 2) for key, value in scores.items()}, flush=True)
                write()
    write()


if __name__ == "__main__":
    main()
