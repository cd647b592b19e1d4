"""Run every method on every task, save the classifiers, and put the answers in tables."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from nawah_lib.bins.overlap import Leaks
from nawah_lib.corpus.sample import sample_journeys, sample_queries, sample_tasks
from nawah_lib.evaluate.cache import Cache, read_result, write_result
from nawah_lib.evaluate.card import CLASSIFIER_TAG, write_classifier_card
from nawah_lib.evaluate.encoder import Backbone
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.lineage import Bins, leaks_in_bins
from nawah_lib.evaluate.methods import Answers, Methods, Result, RetrievalMethods, Run
from nawah_lib.evaluate.saved import save_classifier
from nawah_lib.evaluate.scores import METHODS, PREDICTION_COLUMNS, TEST, score_predictions
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tagging import TaggingMethods
from nawah_lib.evaluate.tasks import Task
from nawah_lib.runs.display import Progress, listed, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import check_target, finish_publishing, publishing, written
from nawah_lib.training.devices import choose_device

_SPECIAL = {"tagging": TaggingMethods, "entities": TaggingMethods, "retrieval": RetrievalMethods}
_CLASSIFIER = "classifier"  # The kind of result that a saved classifier is
_SCORED = "evaluation.json"  # In its folder: its identity, and its answers to the tests
_Row = tuple[dict[str, Any], pd.DataFrame]  # Of downstream.csv: its facts, and its predictions


@dataclass(frozen=True)
class _Test:
    """One language's test rows, for what was trained in the `source` language."""

    task: Task
    source: str
    target: str
    in_train: Leaks
    in_bins: Leaks

    def predictions(self, run: Run, answers: Answers) -> dict[str, Any]:
        """Return the columns of predictions.csv for one run."""
        task = self.task
        tested = task.languages[task.asked(self.source, self.target)]
        rows = [task.rows[i] for i in tested.test]
        files = {file: public(Path(file).absolute()) for file in {row.file for row in rows}}
        # Where the sample lies depends on how Nawah was installed.
        sample = (*sample_journeys(), *sample_queries(), *sample_tasks())
        files |= {file: Path(file).name for file in sample}
        return {
            **dict(zip(TEST, (task.name, self.source, self.target), strict=True)),
            "method": run.method,
            "seed": run.seed,
            "row": tested.places[tested.test],
            "label": [task.written(i) for i in tested.test],
            "prediction": answers[self.target]["prediction"],
            "leaked": self.in_train.leaked | self.in_bins.leaked,
            "confidence": answers[self.target].get("confidence", np.nan),
            "kind": task.kind.name,
            "file": [files[row.file] for row in rows],
            "line": [row.line for row in rows],
            "text": [row.text.replace(PAIR, " | ") for row in rows],
        }

    def facts(self) -> dict[str, Any]:
        """Return the columns of downstream.csv that describe the test."""
        return {
            "train_examples": len(self.task.training(self.source).train),
            "test_in_train": self.in_train.count,
            "test_in_bins": self.in_bins.count,
            "bins_searched": self.in_bins.looked_at,
            "unpaired": self.task.may_leak(self.source, self.target),
        }


def _tests(tasks: Sequence[Task], tokenizer: Any, bins: Bins, limit: int) -> list[_Test]:
    """Find what leaks in each test, with one pass over the bins for all of them."""
    texts = [e.texts[i] for task in tasks for e in task.languages.values() for i in e.test]
    texts = [text.replace(PAIR, " ") for text in texts]
    found = Leaks(np.zeros(len(texts), bool), looked_at=0.0)
    if bins and texts:
        sources = bins.values() if isinstance(bins, Mapping) else bins
        found = leaks_in_bins(texts, tokenizer, sources, limit)
    tests, rest = [], found.leaked
    for task in tasks:
        in_bins = {}
        for language, examples in task.languages.items():
            own, rest = np.split(rest, [len(examples.test)])
            in_bins[language] = Leaks(own, found.looked_at)
            if own.any():
                remark = in_bins[language].describe("test texts", "the pretraining text")
                warn(f"{task.name} ({language}): {remark} Give the file to 02_bins as `exclude`.")
        for source in task.sources():
            for target, _ in task.targets(source):
                leaks = task.leaks(source, target), in_bins[task.asked(source, target)]
                tests.append(_Test(task, source, target, *leaks))
    return tests


def _tables(
    methods: Methods, tests: Sequence[_Test], results: Mapping[Run, Result]
) -> Iterator[_Row]:
    """Yield a row for each of the task's tests and methods."""
    for test in tests:
        for method in METHODS:
            runs = [run for run in results if (run.source, run.method) == (test.source, method)]
            if runs and test.task is methods.task:
                chosen = "; ".join(dict.fromkeys(results[run][1] for run in runs))
                facts = {**test.facts(), "chosen": chosen, "layers": methods.layers(runs[0])}
                yield (
                    facts,
                    pd.concat(pd.DataFrame(test.predictions(r, results[r][0])) for r in runs),
                )


def _scored(
    rows: Sequence[_Row],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the scores and the predictions, given what `_tables` yields."""
    parts = [answers for _, answers in rows] or [pd.DataFrame(columns=PREDICTION_COLUMNS)]
    predictions, facts = pd.concat(parts, ignore_index=True), pd.DataFrame([one for one, _ in rows])
    return score_predictions(predictions).assign(**facts), predictions


@dataclass(frozen=True)
class _Target:
    """The folder of one saved classifier."""

    folder: Path
    options: dict[str, Any]  # Of `publishing`
    result: Result | None  # The answers of this very classifier, if it is there already


@dataclass
class Scoring:
    """How a model is scored. The fields are arguments of `evaluate_encoder`."""

    model: str
    settings: DownstreamSettings
    seed: int
    device: str
    bins: Bins
    save_to: Path | None
    cache: Path | None
    force: bool
    loader: Callable[[str], Any] | None = None
    untrained: Callable[[], Any] | None = None

    def score(
        self, tasks: Sequence[Task], files: Sequence[str]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the scores and the predictions, with their texts. `files` hold the tasks."""
        settings, saving, device = self.settings, bool(self.save_to), choose_device(self.device)
        for task in tasks:
            task.remark()
        if saving and not ("finetune" in settings.method_names and any(t.taught() for t in tasks)):
            raise InputError(
                "There is no classifier to save. Name a labelled task, keep finetune among the "
                "methods, and set epochs to 1 or more."
            )
        cache, rows = Cache(Path(self.cache)) if self.cache else None, list[_Row]()
        with _global_seeds_kept(device):
            backbone = Backbone(
                self.model, settings.max_length, device, self.loader, self.untrained
            )
            given = backbone, settings, self.seed, saving, cache
            plans = [_SPECIAL.get(task.kind.name, Methods)(task, *given) for task in tasks]
            targets = self._targets(plans, files)
            tests = _tests(tasks, backbone.tokenizer, self.bins, settings.search_tokens)
            for methods in plans:
                rows += _tables(methods, tests, _run_all(methods, tests, targets))
        if cache and cache.hits:
            say(f"Reused {cache.hits} finished runs from {cache.folder}.")
        return _scored(rows)

    def _targets(
        self, plans: Sequence[Methods], files: Sequence[str]
    ) -> dict[tuple[str, Run], _Target]:
        """Say where each task's saved runs go, and refuse now what saving would refuse."""
        targets: dict[tuple[str, Run], _Target] = {}
        for methods in plans if self.save_to else ():
            task = methods.task
            for run in (r for r in methods.runs() if (r.method, r.seed) == ("finetune", self.seed)):
                name = task.name if task.joint else f"{task.name}-{run.source}"
                folder = Path(self.save_to or "", re.sub(r"[^\w-]+", "-", name))
                if folder in [target.folder for target in targets.values()]:
                    raise InputError(
                        f"{folder}: two tasks would be saved here. Rename one's files."
                    )
                targets[task.name, run] = self._target(folder, methods.identity(run), files)
        return targets

    def _target(self, folder: Path, identity: dict[str, Any], files: Sequence[str]) -> _Target:
        finish_publishing(folder)
        result, changes = read_result(folder / _SCORED, identity)
        weights, card = folder / "model.safetensors", folder / "README.md"
        recorded = written(folder, _CLASSIFIER).get(weights.name)
        if (
            result
            and not self.force
            and weights.is_file()
            and fingerprint_file(weights) == recorded
        ):
            return _Target(folder, {}, result)
        options: dict[str, Any] = {
            "protect": "a trained classifier" + f" ({listed(changes)})" * bool(changes),
            "force": self.force,
            "inputs": [self.model, *files],
            # The first release left no record but this tag.
            "ours": card.is_file() and CLASSIFIER_TAG.encode() in card.read_bytes(),
        }
        check_target(folder, _CLASSIFIER, **options)
        return _Target(folder, options, None)


def _run_all(
    methods: Methods, tests: Sequence[_Test], targets: Mapping[tuple[str, Run], _Target]
) -> dict[Run, Result]:
    """Make all of a task's runs, and save those that have a target."""
    task, runs, results = methods.task, methods.runs(), dict[Run, Result]()
    what = f"{len(task.labels):,} {task.kind.described}"
    say(f"Scoring {task.name}: {what}, in {', '.join(task.languages)}.")
    with Progress(task.name, len(runs), "runs") as progress:
        for run in runs:
            if not (target := targets.get((task.name, run))):
                results[run] = methods.result(run)
            elif target.result:
                results[run] = target.result
                say(f"{target.folder} is up to date.")
            else:
                results[run] = _train_and_save(methods, run, target, tests, results)
            progress.advance(note=f"the last was {run.method} on {run.source}")
    return results


def _train_and_save(
    methods: Methods,
    run: Run,
    target: _Target,
    tests: Sequence[_Test],
    earlier: Mapping[Run, Result],
) -> Result:
    result, classifier, calibration = methods.fine_tuned(run, saved=True)
    baselines = {r: earlier[r] for r in earlier if "tfidf" in r.method and r.source == run.source}
    scores, _ = _scored(list(_tables(methods, tests, {**baselines, run: result})))
    labels, pair = methods.task.labels, methods.columns == 2
    with publishing(target.folder, _CLASSIFIER, **target.options) as partial:
        save_classifier(classifier, methods.backbone, labels, partial, calibration, pair)
        write_classifier_card(partial, run.seed, scores)
        write_result(partial / _SCORED, methods.identity(run), result)
    say(f"Saved {target.folder}")
    return result


@contextmanager
def _global_seeds_kept(device: torch.device) -> Iterator[None]:
    state = np.random.get_state()  # noqa: NPY002 (a user's model may draw from it)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002
