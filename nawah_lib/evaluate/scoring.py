"""Run every method on every task, save the classifiers, and put the answers in tables."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nawah_lib.bins.overlap import Leaks
from nawah_lib.corpus.read import Patterns
from nawah_lib.corpus.sample import sample_journeys, sample_queries, sample_tasks
from nawah_lib.evaluate.cache import read_result, write_result
from nawah_lib.evaluate.card import CLASSIFIER_TAG, write_classifier_card
from nawah_lib.evaluate.encoder import Backbone, public_name
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.lineage import Bins, leaks_in_bins
from nawah_lib.evaluate.methods import Methods, Result, Run
from nawah_lib.evaluate.predictor import load_predictor
from nawah_lib.evaluate.report import publishing_scores, write_scores
from nawah_lib.evaluate.saved import save_classifier
from nawah_lib.evaluate.scores import METHODS, PREDICTION_COLUMNS, TEST, score_predictions
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.shots import FewShots
from nawah_lib.evaluate.study import TaskSet, read_tasks
from nawah_lib.evaluate.tasks import Task
from nawah_lib.runs.addresses import is_remote
from nawah_lib.runs.display import Progress, listed, say
from nawah_lib.runs.errors import InputError, one_line_if_stopped, warn
from nawah_lib.runs.files import model_location
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import check_target, is_intact, publishing
from nawah_lib.training.devices import choose_device, seeded
from nawah_lib.training.models import load_auto_tokenizer

_CLASSIFIER = "classifier"  # The kind of result that a saved classifier is
_SCORED = "evaluation.json"  # In its folder: its identity, and its answers to the tests
# Columns of downstream.csv that predictions do not give, with a table like predictions.csv
_Table = tuple[dict[str, Any], pd.DataFrame]


@seeded(0)  # Training seeds torch at each step, and the caller gets its own stream back.
@one_line_if_stopped("scoring")
def evaluate_encoder(
    model_dir: str | os.PathLike[str],
    tasks: Patterns | TaskSet,
    settings: DownstreamSettings | None = None,
    *,
    seed: int = 1234,
    device: str = "auto",
    loader: Callable[[str], Any] | None = None,
    untrained: Callable[[], Any] | None = None,
    bins: Bins = (),
    split_seed: int | None = None,
    out: Path | None = None,
    save_to: Path | None = None,
    cache: Path | None = None,
    force: bool = False,
    with_examples: bool = False,
) -> pd.DataFrame:
    """Return a row of scores for each task, training language, test language and method.

    `model_dir` is a folder or a name on the Hub, and always gives the tokenizer. A model that
    `AutoModel` cannot load as itself (a notebook's class, hooks, wrapped modules) needs
    `loader(model_dir)`, which returns a new trained model at each call. It runs through its own
    `forward(input_ids=, attention_mask=)` up to the output of its `base_model`, or else the input
    of its output embeddings. `untrained()` builds each control, with torch seeded anew. Without
    it, or if it ignores the seed, a control is the loader's model with all its weights drawn again.

    `bins` are the open token sources that the model was pretrained on, which are searched for
    test texts. `split_seed` splits a task that has no test split; it is `seed` by default, and
    models that are to be compared must share it. `out` gets downstream.csv, predictions.csv and the
    report, which quotes texts only `with_examples`. `save_to` gets the first seed's classifiers,
    each in `<task>-<language>/`, or with `joint` in `<task>/`; another that lies there is set aside
    only with `force`. `cache` keeps each finished run, so that a stopped call resumes.

    With `shots` in the settings, a `Router` is scored instead, and the model may be an export.
    """
    settings, name = settings or DownstreamSettings(), model_location(model_dir)
    if not isinstance(tasks, TaskSet):
        tasks = read_tasks(tasks, settings, seed if split_seed is None else split_seed)
    inputs, tables, savers = [name, *tasks.files], list[_Table](), list[_Saver]()
    plans: list[Methods | FewShots]
    if settings.shots is None:
        backbone = Backbone(name, settings.max_length, choose_device(device), loader, untrained)
        plans = [Methods(t, backbone, settings, seed, bool(save_to), cache) for t in tasks.tasks]
        savers = _savers(plans, Path(save_to), inputs, force) if save_to else []
        model = f"The model is {backbone.public_name}, with {backbone.parameters:,} parameters."
    elif save_to or loader:
        raise InputError("With shots a stock encoder is scored, and there is nothing to save.")
    else:
        encoder, seeds = load_predictor(name), range(seed, seed + settings.seeds)
        plans = [FewShots(task, encoder, settings.shots, seeds) for task in tasks.tasks]
        size = sum(file.stat().st_size for file in Path(name).glob("model.*"))
        shown = public_name(name) + (f", of {size / 1e6:.1f} MB" if size else "")
        model = f"The model is a router on the encoder {shown}. Nothing is trained or rejected."
    leaks = _search_bins(tasks.tasks, name, bins, settings.search_tokens)
    with publishing_scores(Path(out), [*inputs, save_to, cache]) if out else nullcontext() as made:
        for methods, in_bins in zip(plans, leaks, strict=True):
            own = {saver.run: saver for saver in savers if saver.methods is methods}
            tables += _score_task(methods, in_bins, own)
        table, predictions = _scored(tables)
        if made and plans:
            saved = [saver.folder for saver in savers]
            write_scores(made, table, predictions, with_examples, model, saved)
    return table


def _search_bins(
    tasks: Sequence[Task], model: str, bins: Bins, limit: int
) -> list[dict[str, Leaks]]:
    """Find each task's and language's test texts in the bins, with one pass for all of them."""
    texts = [e.texts[i] for task in tasks for e in task.languages.values() for i in e.test]
    found = Leaks(np.zeros(len(texts), bool), looked_at=0.0)
    if bins and texts:
        sources = bins.values() if isinstance(bins, Mapping) else bins
        tokenizer = load_auto_tokenizer(model, split_special_tokens=True)  # As it made the bins
        found = leaks_in_bins([t.replace(PAIR, " ") for t in texts], tokenizer, sources, limit)
    if found.count:
        remark = found.describe("test texts", "the pretraining text")
        warn(f"{remark} The scores leave them out.")
    ends = np.cumsum([len(e.test) for task in tasks for e in task.languages.values()], dtype=int)
    each = (Leaks(own, found.looked_at) for own in np.split(found.leaked, ends))
    return [{language: next(each) for language in task.languages} for task in tasks]


def _test(task: Task, source: str, target: str, in_bins: Mapping[str, Leaks]) -> _Table:
    """Describe one language's test rows, for what was trained in the `source` language."""
    asked, in_train = task.asked(source, target), task.leaks(source, target)
    tested = task.languages[asked]
    rows = [task.rows[i] for i in tested.test]
    files = {f: public(f if is_remote(f) else Path(f).absolute()) for f in {r.file for r in rows}}
    # Where the sample lies depends on how Nawah was installed.
    files |= {f: Path(f).name for f in (*sample_journeys(), *sample_queries(), *sample_tasks())}
    facts = {
        "train_examples": len(task.training(source).train),
        "test_in_train": in_train.count,
        "test_in_bins": in_bins[asked].count,
        "bins_searched": in_bins[asked].looked_at,
        "unpaired": task.may_leak(source, target),
    }
    columns = {
        **dict(zip(TEST, (task.name, source, target), strict=True)),
        "row": tested.places[tested.test],
        "label": [task.written(i) for i in tested.test],
        "leaked": in_train.leaked | in_bins[asked].leaked,
        "confidence": np.nan,
        "kind": task.kind.name,
        "file": [files[row.file] for row in rows],
        "line": [row.line for row in rows],
        "text": [row.text.replace(PAIR, " | ") for row in rows],
    }
    return facts, pd.DataFrame(columns)


def _score_task(
    methods: Methods | FewShots, in_bins: Mapping[str, Leaks], savers: Mapping[Run, "_Saver"]
) -> list[_Table]:
    """Make all of a task's runs, and return a table for each of its tests and methods."""
    task, runs, results = methods.task, methods.runs(), dict[Run, Result]()
    say(f"Scoring {task.name} ({task.kind.name}), in {', '.join(task.languages)}.")
    task.remark()
    pairs = [(source, target) for source in task.sources() for target, _ in task.targets(source)]
    tests = {pair: _test(task, *pair, in_bins) for pair in pairs}

    def tables(done: Mapping[Run, Result]) -> Iterator[_Table]:
        for (source, target), (facts, rows) in tests.items():
            for method in METHODS:
                if own := [run for run in done if (run.method, run.source) == (method, source)]:
                    chosen = "; ".join(dict.fromkeys(done[run][1] for run in own))
                    each = [rows.assign(**done[r][0][target], seed=r.seed) for r in own]
                    more = {"chosen": chosen, **methods.facts(own[0])}
                    yield facts | more, pd.concat(each).assign(method=method)

    def beside_tfidf(run: Run, result: Result) -> pd.DataFrame:
        own = {r: results[r] for r in results if "tfidf" in r.method and r.source == run.source}
        return _scored(list(tables(own | {run: result})))[0]

    with Progress(task.name, len(runs), "runs") as progress:
        for run in runs:
            results[run] = savers[run].save(beside_tfidf) if run in savers else methods.result(run)
            progress.advance(note=f"the last was {run.method} on {run.source}")
    return list(tables(results))


def _scored(tables: Sequence[_Table]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the scores, and the predictions with their texts."""
    parts = [rows for _, rows in tables] or [pd.DataFrame(columns=PREDICTION_COLUMNS)]
    predictions, facts = pd.concat(parts, ignore_index=True), pd.DataFrame([f for f, _ in tables])
    return score_predictions(predictions).assign(**facts), predictions


class _Saver:
    """Saves one fine-tune. Making this refuses now what saving would refuse later."""

    def __init__(
        self, methods: Methods, run: Run, folder: Path, inputs: Sequence[str], force: bool
    ) -> None:
        self.methods, self.run, self.folder, card = methods, run, folder, folder / "README.md"
        reusable = is_intact(folder, _CLASSIFIER) and not force
        result, changes = read_result(folder / _SCORED, methods.identity(run))
        self._stored: Result | None = result if reusable else None
        self._options: dict[str, Any] = {  # Of `publishing`
            "protect": "a trained classifier" + (f" ({listed(changes)})" if changes else ""),
            "force": force,
            "inputs": inputs,
            # The first release left no record but this tag.
            "ours": card.is_file() and CLASSIFIER_TAG.encode() in card.read_bytes(),
        }
        if not self._stored:
            check_target(folder, _CLASSIFIER, **self._options)

    def save(self, score: Callable[[Run, Result], pd.DataFrame]) -> Result:
        """Fine-tune and save, unless that is done. `score` gives the table for the card."""
        if self._stored:
            say(f"{self.folder} is up to date.")
            return self._stored
        methods, run = self.methods, self.run
        result, classifier, calibration, how = methods.fine_tuned(run, saved=True)
        with publishing(self.folder, _CLASSIFIER, **self._options) as new:
            labels, is_pair = methods.task.labels, methods.columns == 2
            save_classifier(classifier, methods.backbone, labels, new, calibration, is_pair, how)
            write_classifier_card(new, run.seed, score(run, result))
            write_result(new / _SCORED, methods.identity(run), result)
        say(f"Saved {self.folder}")
        return result


def _savers(plans: Sequence[Any], save_to: Path, inputs: list[str], force: bool) -> list[_Saver]:
    """Say where each task's fine-tunes of the first seed are saved."""
    savers: dict[Path, _Saver] = {}
    for methods in plans:
        for run in (r for r in methods.runs() if (r.method, r.seed) == ("finetune", methods.seed)):
            if (folder := save_to / methods.task.folder_name(run.source)) in savers:
                raise InputError(f"{folder}: two tasks would be saved here. Rename one's files.")
            savers[folder] = _Saver(methods, run, folder, inputs, force)
    if not savers:
        raise InputError(
            "There is no classifier to save. Name a labelled task, keep finetune among the "
            "methods, and set epochs to 1 or more."
        )
    return list(savers.values())
