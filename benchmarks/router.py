"""Route Banking77 from a few examples beside TF-IDF, and time the way from a CSV to an answer."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import LIMIT, Row, report
from nawah_lib import Router
from nawah_lib.evaluate import load_predictor, load_tasks
from nawah_lib.evaluate.shots import FewShots, tfidf_mean, tfidf_svm
from nawah_lib.evaluate.tasks import Task
from nawah_lib.runs.machine import cores

SHOTS, DRAWS, ROWS, ROUTES, QUERIES = 5, 5, 2000, 100, 300
# The examples' language and the test's -> its title, and the points by which to beat TF-IDF
TESTS = {
    ("en", "en"): ("English", 3),
    ("ar", "ar"): ("Standard Arabic", 3),
    ("ar", "palestinian"): ("Palestinian", 0),
    ("ar", "saudi"): ("Saudi", 0),
    ("en", "ar"): ("English examples, Arabic test", None),
}
ACROSS = 30  # Percent, with English examples on the Arabic test
BASELINES = {"TF-IDF, nearest mean": tfidf_mean, "TF-IDF, SVM": tfidf_svm}
ABLATION = "the router's n-grams alone"
COMMANDS = [
    "evaluate --tasks intents.csv --joint --methods tfidf finetune --seeds 1 --save saved",
    "export saved/intents -o classifier --int8",
    "predict classifier intents.csv -o routed.csv",
]


def read(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, sep="\t", keep_default_na=False)


def nawah(command: str, folder: Path) -> None:
    arguments = [sys.executable, "-m", "nawah_lib", *command.split()]
    subprocess.run(arguments, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def clean_tests(task: Task, source: str, limit: int | None) -> dict[str, pd.DataFrame]:
    """Return the tests of a source's examples, less the rows that its training split has."""
    tests = {}
    for target in (target for own, target in TESTS if own == source):
        kept = task.languages[target].test[~task.leaks(source, target).leaked]
        rows = pd.DataFrame({"text": task.rows[i].text, "label": task.written(i)} for i in kept)
        tests[target] = rows.sample(limit, random_state=0) if limit else rows
    return tests


@threadpool_limits.wrap(1)
def one_draw(encoder: Path, routes: Any, tests: Any, others: list[str]) -> dict[str, Any]:
    """Return each test's scores in percent. `others` are out-of-domain texts."""
    router = Router(routes, load_predictor(encoder, threads=1))
    baselines, scores = {name: fit(routes) for name, fit in BASELINES.items()}, {}
    outside, answers = router.predict(others), {n: router.predict(t.text) for n, t in tests.items()}
    router.weights = {name: float(name == "spelling") for name in router.weights}
    for name, test in tests.items():
        own = answers[name]
        given = {other: model(test.text)["prediction"] for other, model in baselines.items()}
        given |= {"ours": own.best_label, ABLATION: router.predict(test.text).best_label}
        shares = {method: np.array(found) == test.label for method, found in given.items()}
        as_strict = own.confidence.quantile(own.rejected.mean())
        shares |= {"accepted": ~own.rejected, "rejected": outside.rejected}
        shares["by confidence"] = outside.confidence < as_strict
        scores[name] = {measure: 100 * flags.mean() for measure, flags in shares.items()}
    return scores


def accuracy_rows(data: Path, encoder: Path, draws: int, limit: int | None) -> Iterator[Row]:
    (task,) = load_tasks(sorted(map(str, (data / "intents").rglob("banking77-*.tsv"))))
    plan, jobs = FewShots(task, load_predictor(encoder), SHOTS, range(draws)), []
    with ProcessPoolExecutor(cores(), get_context("spawn")) as pool:
        for source in ("ar", "en"):
            tests = clean_tests(task, source, limit)
            others = list(read(data / f"tasks/sib200-{source}-test.tsv").text)
            for routes in (plan.routes(source, seed) for seed in plan.seeds):
                jobs.append((source, pool.submit(one_draw, encoder, routes, tests, others)))
    means = {
        (source, target): pd.DataFrame(j.result()[target] for s, j in jobs if s == source).mean()
        for source, target in TESTS
    }
    method = (
        f"Banking77's 77 intents, each with its English name and {SHOTS} examples, which every "
        f"method gets; the mean of {draws} draws, with the shipped encoder in int8. Arabic "
        "examples are Standard or Palestinian. Test texts that training has are left out."
    )
    for test, (title, lead) in TESTS.items():
        scores, measure = means[test], f"Router, {SHOTS} examples: {title}"
        for name in (*BASELINES, ABLATION):
            aim = None if lead is None or name == ABLATION else 1 + lead / scores[name]
            yield Row(measure, "%", scores.ours, name, scores[name], method, at_least=aim)
        if lead is None:
            yield Row(measure, "%", scores.ours, LIMIT, ACROSS, method, at_least=1)
    method = "The same routers. Out-of-domain texts are SIB-200's test sentences."
    for test, (title, _) in TESTS.items():
        yield Row(
            f"Router accepts in-domain: {title}", "%", means[test].accepted, LIMIT, 95, method
        )
    for test in (("en", "en"), ("ar", "ar")):
        measure, scores = f"Router rejects out-of-domain: {TESTS[test][0]}", means[test]
        baseline = "an equally strict threshold on confidence"
        yield Row(measure, "%", scores.rejected, baseline, scores["by confidence"], method)


@threadpool_limits.wrap(1)
def milliseconds(predict: Callable[[str], Any], texts: list[str]) -> float:
    """Return the processor time of a single query, in the best of three rounds of new texts."""
    seconds = []
    for part in (texts[start::3] for start in range(3)):
        started = time.process_time()
        for text in part:
            predict(text)
        seconds.append((time.process_time() - started) / len(part))
    return 1000 * min(seconds)


def time_rows(data: Path, folder: Path) -> Iterator[Row]:
    def mixed(task: str, split: str) -> pd.DataFrame:
        parts = (read(data / f"intents/{task}-{language}-{split}.tsv") for language in ("ar", "en"))
        return pd.concat(parts)[["label", "text"]].sample(frac=1, random_state=0)

    banking = mixed("banking77", "train")
    banking[:ROWS].to_csv(folder / "intents.csv", index=False)
    started = time.perf_counter()
    for command in COMMANDS:
        nawah(command, folder)
    minutes = (time.perf_counter() - started) / 60
    method = f"{ROWS:,} Banking77 rows in both languages: `nawah {COMMANDS[0]}`, export, predict."
    yield Row("From a CSV to an int8 classifier", "min", minutes, LIMIT, 2, method, at_most=1)

    examples = pd.concat([banking, mixed("massive", "train")]).groupby("label", sort=False)
    routes = {str(label): list(own.text[:SHOTS]) for label, own in list(examples)[:ROUTES]}
    load = partial(load_predictor, threads=1)
    router = Router(routes, load(folder / "encoder"))
    models = {"a classifier": load(folder / "classifier"), f"{ROUTES} routes": router}
    texts = list(mixed("banking77", "dev").text[: 3 * QUERIES])
    method = (
        f"`predict` on one Banking77 query at a time, in int8 on one thread; the best of 3 rounds "
        f"of {QUERIES} new queries. A route has {SHOTS} examples."
    )
    for name, model in models.items():
        took = milliseconds(model.predict, texts)
        yield Row(f"A query, {name}", "ms", took, LIMIT, 1, method, at_most=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds intents/ and tasks/")
    parser.add_argument("--only", choices=["accuracy", "time"], help="one of the two parts")
    parser.add_argument("--limit", type=int, help="a trial on so many rows a test; not reported")
    args = parser.parse_args()
    with TemporaryDirectory() as temporary:
        nawah("export pretrained -o encoder --int8", folder := Path(temporary))
        if args.only != "time":
            draws = 1 if args.limit else DRAWS
            rows = list(accuracy_rows(args.data, folder / "encoder", draws, args.limit))
            if args.limit:
                print(*rows, sep="\n")
            else:
                report("router", rows)
        if args.only != "accuracy":
            report("router_time", list(time_rows(args.data, folder)))


if __name__ == "__main__":
    main()
