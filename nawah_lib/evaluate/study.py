"""The entry points: check task files, and score an encoder on them.

Heavy modules are imported inside the functions, so that a stage's settings can import these.
"""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from nawah_lib.bins.overlap import Leaks, Part, TokenSource
from nawah_lib.corpus.read import Patterns
from nawah_lib.corpus.sample import sample_journeys, sample_queries, sample_tasks
from nawah_lib.evaluate.card import CLASSIFIER_TAG, write_classifier_card
from nawah_lib.evaluate.files import identify, task_files
from nawah_lib.evaluate.kinds import PAIR
from nawah_lib.evaluate.lineage import check_needs_no_loader, check_own_tokenizer, leaks_in_bins
from nawah_lib.evaluate.parallel import load_parallel
from nawah_lib.evaluate.report import write_report
from nawah_lib.evaluate.scores import (
    METHODS,
    PREDICTION_COLUMNS,
    TEST,
    plot_downstream,
    score_predictions,
)
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Task, load_tasks, short_name
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.file_sets import RECORDS, published, publishing
from nawah_lib.runs.files import explain_disk_errors, portable

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.evaluate.encoder import Backbone
    from nawah_lib.evaluate.methods import Methods, Run

Bins = Mapping[str, TokenSource | Part] | Sequence[TokenSource | Part]
_CLASSIFIER = "classifier"  # The name under which a saved classifier's files are published


def check_tasks(tasks: Patterns, settings: DownstreamSettings | None = None) -> list[str]:
    """Return the files that `tasks` and the settings name, having read them and found them sound.

    Raises InputError as `evaluate_encoder` would, but needs neither a model nor torch.
    """
    return _read_tasks(tasks, settings or DownstreamSettings(), seed=0)[0]


def _read_tasks(
    tasks: Patterns, settings: DownstreamSettings, seed: int
) -> tuple[list[str], list[Task]]:
    """Return every file that is read, and the tasks."""
    tests = {name: task_files(paths) for name, paths in settings.tests.items()}
    parallel = task_files(settings.retrieval)
    others = [*parallel, *chain.from_iterable(tests.values())]
    taken = set(map(os.path.abspath, others))
    files = [file for file in task_files(tasks) if os.path.abspath(file) not in taken]  # noqa: PTH100
    keys = {"text_key", "pair_key", "label_key", "label_separator", "encoding", "test_share"}
    reading = settings.model_dump(include={*keys, "joint"})
    loaded = load_tasks(files, tests=tests, seed=seed, **reading)
    if parallel and settings.method_names == ["majority"]:
        raise InputError("Retrieval has no majority class. Add probe or tfidf to methods.")
    for path in parallel:
        name = identify(path).task.name
        if name in [task.name for task in loaded]:
            name = short_name(PurePosixPath(path), list(map(PurePosixPath, parallel)))
        loaded.append(load_parallel(path, name, settings.encoding))
    return [*files, *others], loaded


def evaluate_encoder(
    model_dir: str | os.PathLike[str],
    tasks: Patterns,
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
) -> "pd.DataFrame":
    """Return a row of scores for each task, training language, test language and method.

    `model_dir` is a folder or a name on the Hub, and always gives the tokenizer. A model that
    `AutoModel` cannot load as itself (a notebook's class, hooks, wrapped modules) needs a `loader`:

        def loader(folder):  # A new trained model at each call, with or without its head
            model = build()
            safetensors.torch.load_model(model, f"{folder}/model.safetensors")
            return model

        evaluate_encoder(folder, tasks, loader=loader, untrained=build)

    The model runs through its own `forward(input_ids=, attention_mask=)` up to the output of its
    `base_model`, or else the input of its output embeddings. `untrained()` builds each control,
    with torch seeded anew. Without it, or if it gives the same weights for every seed, a control
    is the loader's model with all its weights drawn again.

    `bins` are the open token sources that the model was pretrained on, which are searched for
    test texts. `split_seed` cuts a task that has no test split; it is `seed` by default, and
    models that are to be compared must share it. `out` gets downstream.csv, predictions.csv and the
    report. `save_to` gets the first seed's classifiers, each in `<task>-<language>/`, or with
    `joint` in `<task>/`. `cache` keeps the runs of TF-IDF and of untrained models for later calls.
    """
    settings = settings or DownstreamSettings()
    _, loaded = _read_tasks(tasks, settings, seed if split_seed is None else split_seed)
    check_own_tokenizer(Path(model_dir))
    if not loader:
        check_needs_no_loader(Path(model_dir))
    for task in loaded:
        task.remark()
    folders = _classifier_folders(save_to, loaded) if save_to else {}
    if save_to and not (folders and "finetune" in settings.method_names):
        raise InputError(
            "There is no classifier to save. Name a labelled task, keep finetune among the "
            "methods, and set epochs to 1 or more."
        )
    for folder in filter(None, (out, save_to)):
        with explain_disk_errors(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)

    from nawah_lib.evaluate.encoder import Backbone
    from nawah_lib.evaluate.methods import Methods, RetrievalMethods
    from nawah_lib.evaluate.tagging import TaggingMethods
    from nawah_lib.training.devices import choose_device

    special = {"tagging": TaggingMethods, "entities": TaggingMethods, "retrieval": RetrievalMethods}
    chosen_device, cache = choose_device(device), Path(cache) if cache else None
    with _global_seeds_kept(chosen_device):
        name = os.fspath(model_dir)
        backbone = Backbone(name, settings.max_length, chosen_device, loader, untrained)
        tuning = any(method.startswith("finetune") for method in settings.method_names)
        if tuning and any(task.kind.name not in special for task in loaded):
            settings = settings.replace(head=_choose_head(backbone, settings.head, bool(save_to)))
        given = backbone, settings, seed, bool(save_to), cache
        plans = [special.get(task.kind.name, Methods)(task, *given) for task in loaded]
        tests = _tests(loaded, backbone.tokenizer, bins, settings.search_tokens)
        results = []
        for methods in plans:
            own = [test for test in tests if test.task is methods.task]
            runs = _run(methods, own, folders)
            results += [
                (test, [run for run in runs if (run.source, run.method) == (test.source, method)])
                for test in own
                for method in METHODS
            ]
    table, predictions = _tables(results)
    if out and results:
        _write(Path(out), table, predictions)
    return table


@contextmanager
def _global_seeds_kept(device: Any) -> Iterator[None]:
    import torch

    state = np.random.get_state()  # noqa: NPY002 (a user's model may draw from it)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(state)  # noqa: NPY002


def _choose_head(backbone: "Backbone", head: str, saving: bool) -> str:
    from nawah_lib.evaluate.saved import MEAN_LAYOUTS, check_stock

    if saving or head == "stock":
        check_stock(backbone)
    if saving and head == "mean" and backbone.config.model_type not in MEAN_LAYOUTS:
        say(
            f"A stock {backbone.config.model_type} classifier cannot take the mean of its tokens, "
            "so its own head is fine-tuned. Give the head `stock` to a model compared with it."
        )
        return "stock"
    return head


def _classifier_folders(save_to: Path, tasks: Sequence[Task]) -> dict[tuple[str, str], Path]:
    folders: dict[tuple[str, str], Path] = {}
    for task in tasks:
        for source in task.sources() if task.taught() else ():
            name = task.name if task.joint else f"{task.name}-{source}"
            folder = Path(save_to, re.sub(r"[^\w-]+", "-", name))
            card = folder / "README.md"
            tagged = card.is_file() and CLASSIFIER_TAG.encode() in card.read_bytes()
            used = folder.is_file() or any(one.name != RECORDS for one in folder.glob("*"))
            if folder in folders.values() or (
                used and not (tagged or published(folder, _CLASSIFIER))
            ):
                raise InputError(
                    f"{folder}: is taken by something else, which saving would replace. "
                    "Save to another folder, or rename the task's files."
                )
            folders[task.name, source] = folder
    return folders


@dataclass(frozen=True)
class _Test:
    """One language's test rows, for what was trained in the `source` language."""

    task: Task
    source: str
    target: str
    in_train: Leaks
    in_bins: Leaks

    @property
    def names(self) -> dict[str, str]:
        return dict(zip(TEST, (self.task.name, self.source, self.target), strict=True))

    def predictions(self, run: "Run") -> dict[str, Any]:
        """Return the columns of predictions.csv for one run."""
        task = self.task
        tested = task.languages[task.asked(self.source, self.target)]
        rows = [task.rows[i] for i in tested.test]
        files = {file: portable(file) for file in {row.file for row in rows}}
        # Where the sample lies depends on how Nawah was installed.
        sample = (*sample_journeys(), *sample_queries(), *sample_tasks())
        files |= {file: Path(file).name for file in sample}
        return {
            **self.names,
            "method": run.method,
            "seed": run.seed,
            "row": tested.places[tested.test],
            "label": [task.written(i) for i in tested.test],
            "prediction": run.answers[self.target]["prediction"],
            "leaked": self.in_train.leaked | self.in_bins.leaked,
            "confidence": run.answers[self.target].get("confidence", np.nan),
            "kind": task.kind.name,
            "file": [files[row.file] for row in rows],
            "line": [row.line for row in rows],
            "text": [row.text.replace(PAIR, " | ") for row in rows],
        }

    def facts(self, runs: Sequence["Run"]) -> dict[str, Any]:
        """Return the columns of downstream.csv that the predictions do not give."""
        return {
            "chosen": "; ".join(dict.fromkeys(run.chosen for run in runs)),
            "layers": runs[0].layers,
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


def _run(
    methods: "Methods", tests: Sequence[_Test], folders: Mapping[tuple[str, str], Path]
) -> list["Run"]:
    """Train all methods on one task, and save the first seed's classifiers in `folders`."""
    from nawah_lib.evaluate.saved import save_classifier

    task, backbone, runs = methods.task, methods.backbone, list["Run"]()
    what = f"{len(task.labels):,} {task.kind.described}"
    say(f"Scoring {task.name}: {what}, in {', '.join(task.languages)}.")
    for run in methods.runs():
        if run.classifier:
            folder, stock = folders[task.name, run.source], methods.stock(run.classifier)
            stock.body.config.nawah_pair = len(task.rows[0].columns) == 2
            shown = [run, *(r for r in runs if "tfidf" in r.method and r.source == run.source)]
            scores, _ = _tables([(t, [r]) for r in shown for t in tests if t.source == r.source])
            with publishing(folder, _CLASSIFIER, last=["config.json"]) as partial:
                save_classifier(stock, backbone, task.labels, partial, run.calibration)
                write_classifier_card(partial, backbone.name, task.labels, run.seed, scores)
            say(f"Saved {folder}")
        runs.append(replace(run, classifier=None))
    return runs


def _tables(
    results: Sequence[tuple[_Test, Sequence["Run"]]],
) -> tuple["pd.DataFrame", "pd.DataFrame"]:
    """Return the scores and the predictions, given each test's runs of each method."""
    import pandas as pd

    parts = [pd.DataFrame(test.predictions(run)) for test, runs in results for run in runs]
    predictions = pd.concat(parts or [pd.DataFrame(columns=PREDICTION_COLUMNS)], ignore_index=True)
    facts = pd.DataFrame([test.facts(runs) for test, runs in results if runs])
    return score_predictions(predictions).assign(**facts), predictions


def _write(out: Path, table: "pd.DataFrame", predictions: "pd.DataFrame") -> None:
    with publishing(out, "downstream") as partial:
        write_csv(partial / "downstream.csv", table)
        write_csv(partial / "predictions.csv", predictions[PREDICTION_COLUMNS])
        save_figure(plot_downstream(table), partial / "downstream.png")
        write_report(partial, table, predictions)
