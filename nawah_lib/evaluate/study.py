"""The entry points: check task files, and score an encoder on them.

Importing this needs no torch, so that a stage's settings can check their tasks.
"""

import os
from collections.abc import Callable
from contextlib import nullcontext
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from nawah_lib.corpus.read import Patterns
from nawah_lib.evaluate.files import identify, task_files
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.parallel import load_parallel
from nawah_lib.evaluate.report import publishing_scores, write_scores
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Task, load_tasks, short_name
from nawah_lib.runs.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.evaluate.lineage import Bins


def check_tasks(tasks: Patterns, settings: DownstreamSettings | None = None) -> list[str]:
    """Return the files that `tasks` and the settings name, having read them and found them sound.

    Raises InputError as `evaluate_encoder` would, but needs neither a model nor torch.
    """
    return read_tasks(tasks, settings or DownstreamSettings(), seed=0)[0]


def read_tasks(
    tasks: Patterns, settings: DownstreamSettings, seed: int
) -> tuple[list[str], list[Task]]:
    """Return every file that is read, and the tasks."""
    tests = {name: task_files(paths) for name, paths in settings.tests.items()}
    parallel = task_files(settings.retrieval)
    others = [*parallel, *chain.from_iterable(tests.values())]
    taken = set(map(os.path.abspath, others))
    files = [file for file in task_files(tasks) if os.path.abspath(file) not in taken]  # noqa: PTH100
    reading = settings.model_dump(include={*TaskOptions.names(), "test_share", "joint"})
    loaded = load_tasks(files, tests=tests, seed=seed, **reading)
    if parallel and settings.method_names == ["majority"]:
        raise InputError("Retrieval has no majority class. Add probe or tfidf to methods.")
    for path in parallel:
        name = identify(path).task.name
        if name in [task.name for task in loaded]:
            name = short_name(PurePosixPath(path), list(map(PurePosixPath, parallel)))
        loaded.append(load_parallel(path, name, settings.encoding, settings.file_format))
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
    bins: "Bins" = (),
    split_seed: int | None = None,
    out: Path | None = None,
    save_to: Path | None = None,
    cache: Path | None = None,
    force: bool = False,
    with_examples: bool = False,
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
    test texts. `split_seed` splits a task that has no test split; it is `seed` by default, and
    models that are to be compared must share it. `out` gets downstream.csv, predictions.csv and the
    report, which quotes texts only `with_examples`. `save_to` gets the first seed's classifiers,
    each in `<task>-<language>/`, or with `joint` in `<task>/`; another that lies there is set aside
    only with `force`. `cache` keeps each finished run, so that a stopped call resumes.
    """
    settings, name = settings or DownstreamSettings(), os.fspath(model_dir)
    files, loaded = read_tasks(tasks, settings, seed if split_seed is None else split_seed)

    from nawah_lib.evaluate.scoring import Scoring

    scoring = Scoring(name, settings, seed, device, bins, save_to, cache, force, loader, untrained)
    kept = [name, *files, save_to, cache]
    with publishing_scores(Path(out), kept) if out else nullcontext() as folder:
        table, predictions = scoring.score(loaded, files)
        if folder and loaded:
            write_scores(folder, table, predictions, with_examples)
    return table
