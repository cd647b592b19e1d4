"""Build a stage's folder so that it holds the old result or the new one, and says which."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nawah_lib.runs import manifest as manifests
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, Reason
from nawah_lib.runs.files import (
    expand,
    explain_disk_errors,
    folder_lock,
    remove,
    replace,
    sync,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.manifest import MANIFEST_NAME, Inputs, Manifest, read_manifest
from nawah_lib.runs.settings import StageSettings


class Stage:
    """One attempt to build a stage. Nothing that was there changes before `finish`.

    `out` starts empty, and `finish` moves its entries into the stage's folder. `scratch` is for
    pieces of unfinished work: it outlives a crash, and is kept for the same settings and inputs.
    """

    def __init__(self, settings: StageSettings, inputs: Inputs) -> None:
        self._started = time.perf_counter()
        self.settings = settings
        self.folder = settings.folder
        self.inputs = manifests.describe_inputs(inputs, self.folder.parent)
        self.previous = read_manifest(self.folder)
        self.reasons: list[Reason] = []  # Why `previous` will not do
        if self.previous:
            self.reasons = [
                *settings.differences(self.previous.settings),
                *manifests.changed_inputs(self.previous.inputs, self.inputs),
                *manifests.damaged_outputs(self.previous),
            ]
        self.finished = bool(self.previous and not self.reasons and not settings.force)
        self._work = self.folder / ".work"
        self.out = self._work / "out"
        self.scratch = self._work / fingerprint_value(self.identity())

    def identity(self) -> dict[str, Any]:
        """Return all that decides the result: the settings, and the inputs' fingerprints."""
        prints = {f"input {name}": value["fingerprint"] for name, value in self.inputs.items()}
        return {**self.settings.identity(), **prints}

    @property
    def manifest(self) -> Manifest:
        """The manifest, once the stage is finished."""
        assert self.finished and self.previous, "the stage is not finished"
        return self.previous

    def _begin(self) -> None:
        self._work.mkdir(exist_ok=True)
        for entry in self._work.iterdir():
            if entry != self.scratch:
                remove(entry)
        self.out.mkdir()
        self.scratch.mkdir(exist_ok=True)

    def withdraw(self) -> None:
        """Mark the stage as unfinished, and delete the outputs that its manifest listed."""
        (self.folder / MANIFEST_NAME).unlink(missing_ok=True)
        for name in self.previous.outputs if self.previous else ():
            path = self.folder / name
            if ".." in Path(name).parts or not path.is_relative_to(self.folder):
                continue
            path.unlink(missing_ok=True)
            for parent in path.parents:
                if parent == self.folder or not parent.is_dir() or any(parent.iterdir()):
                    break
                parent.rmdir()
        self.previous = None

    def finish(
        self, metrics: Mapping[str, Any], *, durable: bool = True, also: Sequence[str] = ()
    ) -> Manifest:
        """Publish `out` with `metrics.json`, and then the manifest.

        `durable` waits for the disk first. Without it a power cut may cost the outputs, which
        their fingerprints then show. `also` names outputs already in the stage's folder.
        """
        write_json(self.out / "metrics.json", metrics)
        if durable:
            sync(self.out)
        names = [entry.name for entry in self.out.iterdir()]
        if self.previous:
            for name in also:
                self.previous.outputs.pop(name, None)
        self.withdraw()
        for name in names:
            replace(self.out / name, self.folder / name)
        memo = manifests.memo_folder(self.folder.parent)
        files = sorted(file for name in (*names, *also) for file in expand(self.folder / name))
        Manifest(
            folder=self.folder,
            stage=self.settings.stage,
            settings=self.settings.recorded(),
            inputs=self.inputs,
            outputs={
                Path(file).relative_to(self.folder).as_posix(): fingerprint_file(file, memo)
                for file in files
            },
            metrics=dict(metrics),
            seconds=round(time.perf_counter() - self._started, 3),
            needs=list(self.settings.needs()),
            versions=manifests.package_versions(),
            git_commit=manifests.git_commit(),
        ).write()
        remove(self._work)
        self.previous, self.finished = read_manifest(self.folder), True
        return self.manifest


@contextmanager
def open_stage(settings: StageSettings, inputs: Inputs, *, protect: str = "") -> Iterator[Stage]:
    """Lock a stage's folder, and find out whether it has to be built.

    Use it as `with open_stage(...) as stage: return stage.manifest if stage.finished else ...`.
    `protect` describes a costly output, such as "a trained model", which other settings or
    inputs may replace only with `force`.
    """
    with folder_lock(settings.folder), explain_disk_errors(settings.folder):
        stage = Stage(settings, inputs)
        why = "; ".join(stage.reasons[:4])
        if stage.finished:
            say(f"{settings.stage} is up to date.")
        else:
            if protect and not settings.force and any(map(settings.is_costly, stage.reasons)):
                raise InputError(
                    f"{settings.folder} holds {protect} made otherwise: {why}. "
                    "Choose another run_dir, or set force (--force) to replace it."
                )
            if why:
                say(f"Building {settings.stage} again: {why}.")
            stage._begin()
        yield stage
