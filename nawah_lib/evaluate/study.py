"""Read all the tasks that an evaluation names. This needs no torch, so settings can check them."""

import os
from itertools import chain
from pathlib import PurePosixPath
from typing import NamedTuple

from nawah_lib.corpus.read import Patterns
from nawah_lib.evaluate.files import identify, task_files
from nawah_lib.evaluate.options import TaskOptions
from nawah_lib.evaluate.parallel import load_parallel
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.tasks import Task, load_tasks, short_name
from nawah_lib.runs.addresses import redact
from nawah_lib.runs.errors import InputError


class TaskSet(NamedTuple):
    """Tasks, and the files that they were read from."""

    files: list[str]
    tasks: list[Task]


def check_tasks(tasks: Patterns, settings: DownstreamSettings | None = None) -> list[str]:
    """Return the files that `tasks` and the settings name, having read them and found them sound.

    Raises InputError as `evaluate_encoder` would, but needs neither a model nor torch.
    """
    return read_tasks(tasks, settings or DownstreamSettings(), seed=0).files


def read_tasks(tasks: Patterns, settings: DownstreamSettings, seed: int) -> TaskSet:
    """Read `tasks`, with the settings' further tests and retrieval files."""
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
            name = short_name(
                PurePosixPath(redact(path)), [PurePosixPath(redact(x)) for x in parallel]
            )
        loaded.append(load_parallel(path, name, settings.encoding, settings.file_format))
    return TaskSet([*files, *others], loaded)
