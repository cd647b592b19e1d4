"""Build a stage's folder so that it holds the old result or the new one, and says which."""

import json
import shutil
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nawah_lib.runs import manifest as manifests
from nawah_lib.runs.code import (
    Code,
    changed_functions,
    current_code,
    fingerprint_function,
    function_sources,
    library_origin,
    other_code,
)
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import ProtectedError, Reason, one_line_if_stopped, warn
from nawah_lib.runs.file_sets import RECORDS, publish
from nawah_lib.runs.files import expand, explain_disk_errors, folder_lock, remove, write_json
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.machine import require_supported_system
from nawah_lib.runs.manifest import MANIFEST_NAME, RESULT, Inputs, Manifest, read_manifest
from nawah_lib.runs.remote import pinning
from nawah_lib.runs.settings import StageSettings

Functions = Mapping[str, Callable[..., Any] | None]
"""The functions that the user passed, by name. None, like no entry, stands for the default."""


class Stage:
    """One attempt to build a stage. Nothing that was there changes before `finish`.

    `out` starts empty, and `finish` moves its files into the stage's folder. `scratch` is for
    pieces of unfinished work: it outlives a crash, and is kept for the same `identity`.
    """

    def __init__(
        self, settings: StageSettings, inputs: Inputs, functions: Functions | None = None
    ) -> None:
        self._started = time.perf_counter()
        self.settings = settings
        self.folder = settings.folder
        self.inputs = manifests.describe_inputs(inputs, self.folder.parent)
        own = {name: one for name, one in (functions or {}).items() if one is not None}
        self.functions = {name: fingerprint_function(one) for name, one in own.items()}
        self._sources = function_sources(own.values())
        self.code = [current_code()]  # All the code that has had a hand in this attempt
        self._recorded = read_manifest(self.folder)
        self.previous = self._recorded and manifests.relocated(self._recorded, settings)
        self.reasons: list[Reason] = []  # Why `previous` will not do
        if self.previous:
            self.reasons = [
                *manifests.changed_settings(self.previous, settings),
                *changed_functions(self.previous.functions, self.functions),
                *manifests.changed_inputs(self.previous.inputs, self.inputs),
                *manifests.damaged_outputs(self.previous),
            ]
        self.finished = bool(self.previous and not self.reasons and not settings.force)
        self._memo = manifests.memo_folder(self.folder.parent)
        self._work = self.folder / ".work"
        self.out = self._work / "out"
        self.scratch = self._work / fingerprint_value(self.identity())

    def identity(self) -> dict[str, Any]:
        """Return all that decides the result: the settings, inputs and the user's functions.

        A default function has no key, so a key that only an older identity has is a change too.
        """
        inputs = {f"input {name}": value["fingerprint"] for name, value in self.inputs.items()}
        functions = {f"function {name}": self.functions[name] for name in sorted(self.functions)}
        return {**self.settings.identity(), **inputs, **functions}

    @property
    def manifest(self) -> Manifest:
        """The manifest, once the stage is finished."""
        assert self.finished and self.previous, "the stage is not finished"
        return self.previous

    def continues(self, code: Code | Iterable[Code] | None) -> None:
        """Record that this result goes on from work that this code did: one record or several."""
        for record in [code] if isinstance(code, dict) else code or ():
            if record and record not in self.code:
                self.code.append(record)

    def reuse(self, *names: str) -> None:
        """Copy the previous result's outputs of these names, or in these subfolders, to `out`.

        The user's own files, and a model card that they edited, are not among them.
        """
        assert self.previous, "there is no previous result"
        self.continues(self.previous.code)
        for name, digest in self.previous.outputs.items():
            file = self.folder / name
            wanted = any(Path(name).is_relative_to(one) for one in names)
            if wanted and file.is_file() and fingerprint_file(file, self._memo) == digest:
                (self.out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self.out / name)

    def _follow_inputs(self) -> None:
        """Record the new places of inputs that were only moved."""
        assert self._recorded
        now = replace(self.manifest, inputs=self.inputs)
        if (now.settings, now.inputs) != (self._recorded.settings, self._recorded.inputs):
            now.write()
            self.previous = now

    def _warn_of_stale_readers(self) -> None:
        if (
            self.settings.needs()
            and self.reasons
            and all(one.kind == "input" for one in self.reasons)
        ):
            return  # The stage before this one has said it.
        stale: list[str] = []
        for reader in manifests.readers(self.folder):
            reasons = manifests.stale_reasons(reader) if self.folder.name in reader.needs else []
            if set(stale) & set(reader.needs) or any(one.kind == "input" for one in reasons):
                stale.append(reader.folder.name)
        if stale:
            why = f" ({'; '.join(self.reasons[:4])})" if self.reasons else ""
            warn(
                f"{self.settings.stage} has changed, so what was made from it is stale: "
                f"{', '.join(stale)}. Their files are untouched. To keep them, undo the "
                f"change{why}, run {self.settings.stage} again, and try it in another run_dir."
            )

    def _begin(self) -> None:
        authors = self.scratch.with_suffix(".code")  # The code that wrote what is in `scratch`
        earlier: list[Code] = []
        with suppress(OSError, ValueError):
            earlier = json.loads(authors.read_bytes()) if any(self.scratch.iterdir()) else []
        if self.settings.force and other_code(earlier):
            remove(self.scratch)
        else:
            self.continues(earlier)
        self._work.mkdir(exist_ok=True)
        for entry in set(self._work.iterdir()) - {self.scratch, authors}:
            remove(entry)
        self.out.mkdir()
        self.scratch.mkdir(exist_ok=True)
        write_json(authors, self.code)

    def finish(
        self,
        metrics: Mapping[str, Any],
        *,
        durable: bool = True,
        also: Sequence[str] = (),
        leave: Collection[str] = (),
        editable: Sequence[str] = (),
    ) -> Manifest:
        """Publish `out` with `metrics.json` and the manifest, in place of the previous result.

        `durable` waits for the disk first. Without it a power cut may cost the outputs, which
        their fingerprints then show. `also` names outputs that this attempt wrote straight into
        the stage's folder, and `leave` outputs of the previous result that stay as the user's.
        Edits to the outputs named in `editable`, as to any README.md, outdate nothing.
        """
        for records in list(self.out.rglob(RECORDS)):  # Of sets that were published into `out`
            remove(records)
        write_json(self.out / "metrics.json", metrics)
        files = {Path(file).relative_to(self.out): file for file in expand(self.out)}
        for name in also:
            files |= {Path(one).relative_to(self.folder): one for one in expand(self.folder / name)}
        outputs = {
            name.as_posix(): fingerprint_file(files[name], self._memo)
            for name in sorted(files, key=str)
        }
        Manifest(
            folder=self.folder,
            stage=self.settings.stage,
            settings=self.settings.recorded(),
            inputs=self.inputs,
            outputs=outputs,
            metrics=dict(metrics),
            seconds=round(time.perf_counter() - self._started, 3),
            needs=list(self.settings.needs()),
            versions=manifests.package_versions(),
            git_commit=manifests.git_commit(),
            functions=self.functions,
            code=self.code,
            made=datetime.now(UTC).isoformat(timespec="seconds"),
            editable=list(editable),
            replaced=self.settings.replaced_parameters(),
            sources=self._sources,
            origin=library_origin(),
        ).write(self.out)
        earlier = dict(self.previous.outputs) if self.previous else {}
        if self.previous and (old := self.folder / MANIFEST_NAME).is_file():
            earlier[MANIFEST_NAME] = fingerprint_file(old)
        publish(
            self.out,
            self.folder,
            RESULT,
            earlier=earlier,
            leave=leave,
            last=[MANIFEST_NAME],
            known=outputs,
            durable=durable,
            memo=self._memo,
        )
        remove(self._work)
        self.previous, self.finished = read_manifest(self.folder), True
        if mark := self.manifest.mark():
            say(f"{self.settings.stage} was partly {mark}; force makes it again from the start.")
        self._warn_of_stale_readers()
        return self.manifest


@contextmanager
def open_stage(
    settings: StageSettings,
    inputs: Inputs,
    *,
    protect: str = "",
    functions: Functions | None = None,
) -> Iterator[Stage]:
    """Lock a stage's folder, and find out whether it has to be built.

    Use it as `with open_stage(...) as stage: return stage.manifest if stage.finished else ...`.
    `protect` describes a costly output, such as "a trained model", which other settings, inputs or
    `functions` may replace only with `force`. Pass only the functions that are not the defaults.
    """
    require_supported_system()
    settings.require_current()
    with (
        one_line_if_stopped(settings.stage),
        folder_lock(settings.folder),
        explain_disk_errors(settings.folder),
    ):
        stage = Stage(settings, inputs, functions)
        why = "; ".join(stage.reasons[:4])
        if stage.finished:
            stage._follow_inputs()
            say(f"{settings.stage} {stage.manifest.reuse_note()}")
        else:
            if protect and not settings.force and any(map(settings.is_costly, stage.reasons)):
                raise ProtectedError(
                    f"{settings.folder} holds {protect} made otherwise: {why}. "
                    "Choose another run_dir, or set force (--force) to replace it."
                )
            if why:
                say(f"Building {settings.stage} again: {why}.")
            stage._begin()
        try:
            with pinning(one.get("revisions", {}) for one in stage.inputs.values()):
                yield stage
        finally:
            if stage.scratch.is_dir() and not any(stage.scratch.iterdir()):  # Nothing to go on from
                stage.scratch.with_suffix(".code").unlink(missing_ok=True)
