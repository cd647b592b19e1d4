"""The entry points: check task files, and score an encoder on them.

Heavy modules are imported inside the functions, so that a stage's settings can import these.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib.evaluate.card import CLASSIFIER_TAG, write_classifier_card
from nawah_lib.evaluate.scores import COLUMNS, METHODS, plot_downstream
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.files import atomic_folder, expand, explain_disk_errors

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.evaluate.methods import Methods, Run
    from nawah_lib.evaluate.tasks import Task

Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
_DATA = re.compile(r".*\.(csv|tsv|tab|jsonl|ndjson|parquet)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)


def _task_files(patterns: Patterns) -> list[str]:
    files = []
    for pattern in [patterns] if isinstance(patterns, str | os.PathLike) else patterns:
        if not (found := expand(pattern)):
            cause = "the folder is empty" if Path(pattern).is_dir() else "no such file"
            raise InputError(f"{os.fspath(pattern)}: {cause}. Check the task's path.")
        # A data set's folder also holds notes and lists of labels.
        files += [file for file in found if _DATA.fullmatch(file)] or found
    return list(dict.fromkeys(files))


def check_tasks(tasks: Patterns, settings: DownstreamSettings | None = None) -> list[str]:
    """Return the files that `tasks` names, having read them and found their splits sound.

    Raises InputError as `evaluate_encoder` would, but needs neither a model nor torch.
    """
    from nawah_lib.evaluate.tasks import load_tasks

    files = _task_files(tasks)
    load_tasks(files, settings or DownstreamSettings(), seed=0)
    return files


def evaluate_encoder(
    model_dir: str | os.PathLike[str],
    tasks: Patterns,
    settings: DownstreamSettings | None = None,
    *,
    seed: int = 1234,
    device: str = "auto",
    loader: Callable[[str], Any] | None = None,
    out: Path | None = None,
    save_to: Path | None = None,
) -> "pd.DataFrame":
    """Return a row for each task, training language, test language and method.

    `model_dir` is a folder or a name on the Hub. `loader(model_dir)` replaces `AutoModel`, and
    must return a new model at each call. `out` gets downstream.csv and downstream.png. `save_to`
    gets the first seed's classifier for each task and language, in `<task>-<language>/`.
    """
    from nawah_lib.evaluate.tasks import load_tasks

    settings = settings or DownstreamSettings()
    loaded = load_tasks(_task_files(tasks), settings, seed)
    for task in loaded:
        task.remark()
    folders = _classifier_folders(save_to, loaded, settings) if save_to else {}
    for folder in filter(None, (out, save_to)):
        with explain_disk_errors(folder):
            Path(folder).mkdir(parents=True, exist_ok=True)

    import pandas as pd

    from nawah_lib.evaluate.classifiers import MEAN_LAYOUTS
    from nawah_lib.evaluate.encoder import Backbone
    from nawah_lib.evaluate.methods import Methods
    from nawah_lib.training.devices import choose_device

    backbone = Backbone(os.fspath(model_dir), settings.max_length, choose_device(device), loader)
    if save_to and (loader or backbone.has_memory):
        raise InputError(
            f"{backbone.name}: a model with an n-gram memory or a loader of its own cannot "
            "become a stock classifier. Score it without saving."
        )
    if save_to and settings.head == "mean" and backbone.config.model_type not in MEAN_LAYOUTS:
        say(
            f"A stock {backbone.config.model_type} classifier cannot take the mean of its tokens, "
            "so its own head is fine-tuned. Give the head `stock` to a model compared with it."
        )
        settings = settings.replace(head="stock")
    rows = [
        row for task in loaded for row in _score(Methods(task, backbone, settings, seed), folders)
    ]
    table = pd.DataFrame(rows, columns=COLUMNS).round(6)
    if out and rows:
        write_csv(Path(out, "downstream.csv"), table)
        save_figure(plot_downstream(table), Path(out, "downstream.png"))
    return table


def _classifier_folders(
    save_to: Path, tasks: Sequence["Task"], settings: DownstreamSettings
) -> dict[tuple[str, str], Path]:
    if not settings.epochs:
        raise InputError("With 0 epochs there is no classifier to save. Set epochs to 1 or more.")
    folders: dict[tuple[str, str], Path] = {}
    for task in tasks:
        for source in task.sources():
            folder = Path(save_to, re.sub(r"[^\w-]+", "-", f"{task.name}-{source}"))
            card = folder / "README.md"
            ours = card.is_file() and CLASSIFIER_TAG.encode() in card.read_bytes()
            if folder in folders.values() or (folder.exists() and not ours):
                raise InputError(
                    f"{folder}: is taken by something else, which saving would replace. "
                    "Save to another folder, or rename the task's files."
                )
            folders[task.name, source] = folder
    return folders


def _score(methods: "Methods", folders: dict[tuple[str, str], Path]) -> list[dict[str, Any]]:
    from nawah_lib.evaluate.classifiers import save_classifier

    task, settings, backbone = methods.task, methods.settings, methods.backbone
    total = len(task.sources()) * settings.seeds * 2
    counted = "finetune" if settings.epochs else "probe"
    say(f"Scoring {task.name}: {len(task.labels)} labels, in {', '.join(task.languages)}.")
    runs: dict[tuple[str, str], list[Run]] = defaultdict(list)
    with Progress(task.name, total, "models") as progress:
        for run in methods.runs():
            earlier = runs[run.source, run.method]
            folder = folders.get((task.name, run.source))
            if folder and run.classifier and run.method == "finetune" and not earlier:
                with atomic_folder(folder) as partial:
                    save_classifier(run.classifier, backbone, task.labels, partial)
                    scores = [_row(methods, [run], target) for target in run.predictions]
                    write_classifier_card(partial, backbone.name, task.labels, methods.seed, scores)
                say(f"Saved {folder}")
            earlier.append(replace(run, classifier=None))
            if run.method.startswith(counted):
                progress.advance()
    return [
        _row(methods, runs[source, method], target, runs.get((source, f"{method}_untrained")))
        for source in task.sources()
        for target, _ in task.targets(source)
        for method in METHODS
        if (source, method) in runs
    ]


def _row(
    methods: "Methods", runs: list["Run"], target: str, untrained: "list[Run] | None" = None
) -> dict[str, Any]:
    import numpy as np

    from nawah_lib.evaluate.scores import accuracy, summarise

    task, source = methods.task, runs[0].source
    tested = task.languages[target]
    truth, answers = tested.labels[tested.test], np.stack([r.predictions[target] for r in runs])
    others = np.stack([r.predictions[target] for r in untrained]) if untrained else None
    return {
        "task": task.name,
        "train_language": source,
        "test_language": target,
        "method": runs[0].method,
        **summarise(truth, answers, methods.seed, others),
        "seeds": len(runs),
        "accuracy_by_seed": "; ".join(f"{accuracy(truth, a):.4f}" for a in answers),
        "chosen": "; ".join(dict.fromkeys(run.chosen for run in runs)),
        "train_examples": len(task.languages[source].train),
        "test_examples": len(truth),
        "test_in_train": len(task.overlap(source, target)),
    }
