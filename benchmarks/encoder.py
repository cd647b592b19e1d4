"""Score the shipped encoder on each of its targets, beside TF-IDF and two other encoders.

Each score goes into `--out` as soon as it is known. Scores that are there already are kept, unless
they are of other weights or are made again, so parts can run on different machines. With the test
split and the default `--out`, the comparisons are then written to `results/encoder.csv`.
"""

import argparse
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import pandas as pd

import nawah_lib as nawah
from benchmarks.harness import LIMIT, RESULTS, Row, report
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.machine import cores

TEACHER = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SCORES = RESULTS / "scores/encoder.csv"
LANGUAGES = ("ar", "en")
SLOT_ROWS, SLOT_MARGIN = 1500, 2.0
TEACHER_LAYERS = 3
RUN = 50  # Sentences that are held out together, since neighbours share their names
BASELINES = {
    "tfidf": "TF-IDF",
    "redrawn": "untrained layers",
    "teacher": f"teacher, {TEACHER_LAYERS} layers",
}
NAMES = {"ours": "Nawah", **BASELINES}
METHODS = tuple(NAMES)


class Task(NamedTuple):
    """One row of the targets."""

    title: str
    files: str  # Under `--data`
    how: str  # A method of `nawah evaluate`, or retrieval, or loss
    methods: tuple[str, ...]
    targets: tuple[float, ...] = ()  # In each language
    joint: bool = True  # Whether one run takes both languages


TASKS = {  # The slowest first
    "banking77": Task(
        "Banking77", "intents/banking77-{}-{}.tsv", "finetune", METHODS[:2], joint=False
    ),
    "rules": Task("Rule checks", "tasks/rules-{}-{}.tsv", "finetune", METHODS, (85, 85)),
    "entities": Task("Entities, F1", "tagging/ner-{}-{}.conll", "finetune", METHODS, (56, 56)),
    "slots": Task("Slots, F1", "tagging/slots-{}-{}.conll", "finetune", METHODS),
    "sib200": Task(
        "SIB-200 probe", "tasks/sib200-{}-{}.tsv", "probe", METHODS[:2], (80, 83), joint=False
    ),
    "tatoeba": Task("Tatoeba top-1", "parallel/tatoeba-test.tsv", "retrieval", METHODS[:2], (65,)),
    "loss": Task("Held-out masked loss", "corpus/{}-valid.jsonl.gz", "loss", ("ours",), (4.6, 3.9)),
}
NOTE = (
    "Fine-tunes use the defaults of `nawah evaluate`, on {device}. Seeds: {seeds}. "
    "But for Banking77, one model learns both languages (`--joint`), and TF-IDF gets the better of "
    "that and a model for each. Slots have 1,500 training rows a language. Every tagger is held to "
    "legal tag sequences. Test rows that leak from training are left out. `untrained layers` keeps "
    "our embeddings. SIB-200's 204 test sentences give ±6 points. Tatoeba is the mean of both "
    "directions. The loss is at 15% of the tokens of held-out articles, in windows of 128."
)


class Job(NamedTuple):
    """One call of the library."""

    task: str
    method: str
    seed: int
    languages: tuple[str, ...]


def task_files(name: str, data: Path, split: str, language: str, folder: Path) -> list[Path]:
    """Write one language's files of a task. Without the test file, the dev split is scored."""
    splits = ("train", "dev", "test")[: 2 + (split == "test")]
    given = {one: data / TASKS[name].files.format(language, one) for one in splits}
    made = {one: folder / path.name for one, path in given.items()}
    for one in (one for one in splits if given[one].exists()):
        shutil.copyfile(given[one], made[one])
    if given["train"].suffix == ".conll":
        parts = {"train": given["train"].read_text("utf-8").strip().split("\n\n")}
        if name == "slots":
            parts["train"] = Random(0).sample(parts["train"], SLOT_ROWS)
        if split == "dev" and not given["dev"].exists():
            numbered = list(enumerate(parts["train"]))
            parts["dev"] = [one for i, one in numbered if i // RUN % 5 == 4]
            parts["train"] = [one for i, one in numbered if i // RUN % 5 != 4]
        for one, sentences in parts.items():
            made[one].write_text("\n\n".join(sentences) + "\n", "utf-8")
    return [path for path in made.values() if path.exists()]


def dev_translations(data: Path, folder: Path) -> Path:
    """Write 1,000 of MASSIVE's dev requests with their translations, to choose on."""
    read: dict[str, Any] = {"sep": "\t", "quoting": 3, "index_col": "id"}
    sides = {
        one: pd.read_csv(data / f"intents/massive-{one}-dev.tsv", **read).text for one in LANGUAGES
    }
    pd.DataFrame(sides).dropna().sample(1000, random_state=0).to_csv(path := folder / "dev.csv")
    return path


def control(job: Job, args: argparse.Namespace, folder: Path) -> Path:
    """Save the teacher's first layers, or our embeddings under new layers."""
    from transformers import AutoModel, AutoTokenizer

    from nawah_lib.training.models import quietly

    name = args.teacher if job.method == "teacher" else args.model
    with quietly(job.seed):
        if job.method == "teacher":
            model = AutoModel.from_pretrained(name, num_hidden_layers=TEACHER_LAYERS)
        else:
            trained = AutoModel.from_pretrained(name).float()
            model = AutoModel.from_config(trained.config).float()
            model.embeddings = trained.embeddings
        model.save_pretrained(folder)
        AutoTokenizer.from_pretrained(name).save_pretrained(folder)
        if Path(name).is_dir():  # Byte for byte, as our models record it
            shutil.copyfile(Path(name, "tokenizer.json"), folder / "tokenizer.json")
    return folder


def measure(job: Job, args: argparse.Namespace, folder: Path) -> dict[str, float]:
    """Return a job's score in each language."""
    from nawah_lib.evaluate import DownstreamSettings, evaluate_encoder, held_out_loss

    task, baseline = TASKS[job.task], job.method == "tfidf"
    model = args.model if baseline or job.method == "ours" else control(job, args, folder / "model")
    if task.how == "loss":
        files = {one: args.data / task.files.format(one) for one in job.languages}
        texts = {one: list(pd.read_json(path, lines=True).text) for one, path in files.items()}
        return dict(held_out_loss(model, texts, device=args.device).set_index("text").loss)
    methods = ["tfidf" if baseline else task.how.replace("retrieval", "probe")]
    settings = DownstreamSettings(methods=methods, seeds=1, joint=task.joint, epochs=args.epochs)
    run = {"seed": job.seed, "device": "cpu" if baseline else args.device}
    if task.how == "retrieval":
        path = args.data / task.files
        path = path if args.split == "test" else dev_translations(args.data, folder)
        table = evaluate_encoder(model, [], settings.replace(retrieval=path), **run)
        return {"+".join(LANGUAGES): 100 * table.accuracy.mean()}
    each = (task_files(job.task, args.data, args.split, one, folder) for one in job.languages)
    table = evaluate_encoder(model, [path for own in each for path in own], settings, **run)
    # TF-IDF gets the better of one model for both languages and one for each.
    return dict(100 * table.groupby("test_language").verdict_accuracy.max())


def work(job: Job, args: argparse.Namespace) -> list[dict[str, Any]]:
    """Return a job's rows of `--out`."""
    import torch

    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        scores = measure(job, args, Path(folder))
    on_gpu = args.device != "cpu" and job.method != "tfidf" and torch.cuda.is_available()
    facts = {"split": args.split, "task": job.task, "method": job.method, "seed": job.seed}
    facts |= {"weights": args.weights if job.method in ("ours", "redrawn") else ""}
    facts |= {"device": torch.cuda.get_device_name() if on_gpu else "a CPU"}
    facts |= {"seconds": round(time.perf_counter() - started)}
    return [facts | {"language": one, "score": round(score, 3)} for one, score in scores.items()]


def plan(args: argparse.Namespace) -> Iterator[Job]:
    """Yield the jobs, with the first seed of all before the second of any."""
    tasks = [name for name in TASKS if name in args.only] or TASKS
    methods = [name for name in METHODS if name in args.only] or METHODS
    for seed, method, name in product(range(args.seeds), methods, tasks):
        task = TASKS[name]
        if method in task.methods and (not seed or (task.how == "finetune" and method != "tfidf")):
            for languages in [LANGUAGES] if task.joint else [(one,) for one in LANGUAGES]:
                yield Job(name, method, seed, languages)


def comparisons(scores: pd.DataFrame) -> Iterator[Row]:
    """Yield our mean over the seeds beside each target and each baseline."""
    devices = " and ".join(scores[scores.method == "ours"].device.unique())
    for name, task in TASKS.items():
        for language, own in scores[scores.task == name].groupby("language"):
            if "ours" not in (means := own.groupby("method").score.mean()):
                continue
            counts = own.groupby("method").seed.nunique()
            seeds = [
                f"{counts[m]} for {n}" for m, n in NAMES.items() if m in counts and m != "tfidf"
            ]
            note = NOTE.format(seeds=", ".join(seeds), device=devices)
            where = " and ".join(map(language_name, str(language).split("+")))
            head = f"{task.title}, {where}", "nats" if name == "loss" else "%", means.ours
            bound = {"at_most" if name == "loss" else "at_least": 1.0}
            if task.targets:
                target = task.targets[LANGUAGES.index(str(language)[:2])]
                yield Row(*head, LIMIT, target, note, **bound)
            if name == "slots" and "tfidf" in means:
                yield Row(*head, LIMIT, means.tfidf + SLOT_MARGIN, note, **bound)
            for method in (method for method in BASELINES if method in means):
                at_least = 1.0 if name == "banking77" else None
                yield Row(*head, BASELINES[method], means[method], note, at_least)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, required=True, help="holds corpus/, intents/, tagging/ and the rest")
    add("--model", type=Path, help="a folder, in place of the shipped encoder")
    add("--teacher", default=TEACHER, help="its name or folder")
    add("--split", choices=["dev", "test"], default="test", help="dev reads no test file")
    add("--only", nargs="+", choices=[*TASKS, *METHODS], default=[], help="tasks, methods or both")
    add("--seeds", type=int, default=3, help="of each fine-tune; 0 only compares stored scores")
    add("--epochs", type=int, help="in place of the default, to try the benchmark itself")
    add("--device", default="auto")
    add("--jobs", type=int, default=1, help="processes that run at once")
    add("--out", type=Path, default=SCORES, help="the CSV file of scores")
    args = parser.parse_args()
    args.model = args.model or Path(nawah.pretrained())
    args.weights = fingerprint_file(args.model / "model.safetensors")[:12]
    stored = read_csv(args.out, dtype={"weights": str}) if args.out.exists() else pd.DataFrame()
    rows = [r for r in stored.fillna("").to_dict("records") if r["weights"] in ("", args.weights)]
    key = ["split", "task", "method", "language", "seed"]
    threads = str(max(1, cores() // args.jobs))
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
    os.environ |= {"RAYON_NUM_THREADS": threads}
    with ProcessPoolExecutor(args.jobs, get_context("spawn")) as pool:
        running = {pool.submit(work, job, args): job for job in plan(args)}
        for done in as_completed(running):
            if error := done.exception():  # The other jobs' scores are still worth having.
                print(f"Failed: {running[done]}: {error.__cause__ or error!r}", flush=True)
                continue
            for row in done.result():
                print("Score:", *(row[name] for name in [*key, "score", "seconds"]), flush=True)
                rows = [old for old in rows if any(old[name] != row[name] for name in key)] + [row]
            write_csv(args.out, pd.DataFrame(rows).sort_values(key))
    scores = pd.DataFrame([row for row in rows if row["split"] == args.split])
    if len(scores):
        print(scores.pivot_table("score", ["task", "language"], "method").round(2).to_string())
    if any(done.exception() for done in running):
        raise SystemExit("Some jobs failed; see above.")
    if args.out == SCORES and args.split == "test" and any(r["weights"] for r in rows):
        report("encoder", list(comparisons(scores)))


if __name__ == "__main__":
    main()
