"""Build a stage's folder by rules 1 and 2: reuse only what is the same, and publish whole."""

import json
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from nawah_lib.runs import manifest as manifests
from nawah_lib.runs.code import Code, current_code, library_origin, other_code, refuse_redefined
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import ProtectedError, Reason, one_line_if_stopped, warn
from nawah_lib.runs.files import (
    RECORDS,
    expand,
    explain_disk_errors,
    folder_lock,
    remove,
    resolve,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value, remember
from nawah_lib.runs.identity import UNHASHABLE, Identity, differences, make_identity
from nawah_lib.runs.machine import require_supported_system
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, read_manifest
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import WORK, publish, refuse_inputs
from nawah_lib.runs.remote import pinning
from nawah_lib.runs.settings import Inputs, StageSettings, as_list

Functions = Mapping[str, Callable[..., Any] | None]
"""The functions that the user passed, by name. None, like no entry, stands for the default."""

DryStep = Callable[[], Mapping[str, Any]]
"""Takes one step on a small fixed batch, and returns digests and numbers that describe it."""

_IDENTITY = "identity.json"  # In the scratch folder of a protected stage


class Stage:
    """One attempt to build a stage. Nothing that was there changes before `finish`.

    `out` starts empty, and `finish` makes it the stage's folder. `scratch` is for pieces of
    unfinished work: it outlives a crash, and is kept for the same `identity`.
    """

    def __init__(
        self,
        settings: StageSettings,
        inputs: Inputs,
        protect: str = "",
        functions: Functions | None = None,
        dry_step: DryStep | None = None,
    ) -> None:
        self._started = time.perf_counter()
        self.settings, self.folder, self._protect = settings, settings.folder, protect
        self._memo = manifests.memo_folder(self.folder.parent)
        self.previous = read_manifest(self.folder)
        self.inputs = manifests.describe_inputs(inputs, self.folder.parent, self.previous)
        self.functions: dict[str, Any] = {}  # Name -> a digest for each part
        self._sources: list[list[str]] = []
        self._read_functions({name: one for name, one in (functions or {}).items() if one})
        self.dry_step = dict(dry_step()) if dry_step else {}
        self.code = [current_code()]  # All the code that has had a hand in this attempt
        self.reasons: list[Reason] = []  # Why `previous` will not do
        if self.previous:
            self.reasons = differences(
                self.previous.identity(settings), self._identity(), settings.located
            )
            self.reasons += self._edited_since_format_2(self.previous)
            self.reasons += manifests.damaged_outputs(self.previous)
        self.finished = bool(self.previous and not self.reasons and not settings.force)
        self._reused = False
        self.out = self.folder / WORK / "out"
        self.scratch = self.folder / WORK / fingerprint_value(self._identity())

    def _read_functions(self, functions: Mapping[str, Callable[..., Any]]) -> None:
        refuse_redefined(functions)
        for name, function in functions.items():
            from nawah_lib.runs.functions import FunctionPrint  # joblib takes a moment to import.

            found = FunctionPrint(function)
            self.functions[name] = found.parts
            for part in [part for part, digest in found.parts.items() if UNHASHABLE in digest][:1]:
                warn(
                    f"{name} names {part}, which cannot be fingerprinted, so this run can be "
                    "neither resumed nor reused. To allow that, make it inside the function."
                )
            self._sources += [source for source in found.sources if source not in self._sources]

    def _edited_since_format_2(self, previous: Manifest) -> list[Reason]:
        """That format has other digests, but it also has the cells that held the functions."""
        if previous.format_version != 2:
            return []
        cells = manifests.read_record(self.folder).get("sources", [])
        held = "".join("".join(text for _, text in cells).split())
        return [
            Reason("function", name, f"its function {name} changed")
            for name, source in self._sources
            if cells and "".join(source.split()) not in held
        ]

    def _identity(self) -> dict[str, Any]:
        values, resolved = self.settings.identity(), self.settings.resolved()
        return make_identity(values, self.inputs, self.functions, resolved, self.dry_step)

    def identity(self) -> dict[str, Any]:
        """Return all that decides the result, in the form in which it may be stored."""
        return public(self._identity())

    def differences(self, recorded: Identity) -> list[Reason]:
        """Say how this attempt differs from an earlier one's `identity`."""
        old = self.settings.identity_of(recorded)
        return differences(old, self._identity(), self.settings.located)

    @property
    def manifest(self) -> Manifest:
        """The manifest, once the stage is finished."""
        assert self.finished and self.previous, "the stage is not finished"
        return self.previous

    def resumes(self, code: Code | Iterable[Code] | None) -> None:
        """Record that this result builds on work that this code did: one record or several."""
        for record in [code] if isinstance(code, dict) else code or ():
            if record and record not in self.code:
                self.code.append(record)

    def reuse(self, *names: str) -> None:
        """Copy the previous result's outputs of these names, or in these subfolders, to `out`.

        The user's own files, and a model card that they edited, are not among them.
        """
        assert self.previous, "there is no previous result"
        self.resumes(self.previous.code)
        self._reused = True
        for name, digest in self.previous.outputs.items():
            file = self.folder / name
            wanted = any(Path(name).is_relative_to(one) for one in names)
            if wanted and file.is_file() and fingerprint_file(file, self._memo) == digest:
                (self.out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self.out / name)

    def _keep(self) -> None:
        """Use the previous result, and record the new places of inputs that were only moved."""
        recorded, settings = self.settings.recorded(), self.manifest.settings
        moved = {name: recorded[name] for name in self.settings.located}
        if any(settings.get(name, value) != value for name, value in moved.items()):
            manifests.record_places(self.folder, moved, self.inputs)
            self.previous = read_manifest(self.folder)
        say(f"{self.settings.stage} {self.manifest.reuse_note()}")

    def _refuse(self, what: str, reasons: Sequence[Reason]) -> None:
        if self._protect and not self.settings.force and any(map(self.settings.is_costly, reasons)):
            raise ProtectedError(
                f"{self.folder} holds {what} made otherwise: {'; '.join(reasons[:4])}. "
                "Choose another run_dir, or set force (--force) to replace it."
            )

    def _begin(self) -> None:
        """Refuse to replace what is costly, and find the unfinished work that can be resumed."""
        self._refuse(self._protect, self.reasons)
        work = self.folder / WORK
        for record in work.glob(f"*/{_IDENTITY}"):
            if not (changes := self.differences(json.loads(record.read_bytes()))):
                self.scratch = record.parent
            elif _holds_work(record.parent):
                self._refuse("an unfinished run", changes)
        if self.reasons:
            say(f"Building {self.settings.stage} again: {'; '.join(self.reasons[:4])}.")
        authors = self.scratch.with_suffix(".code")  # The code that wrote what is in `scratch`
        earlier: list[Code] = []
        with suppress(OSError, ValueError):
            earlier = json.loads(authors.read_bytes()) if _holds_work(self.scratch) else []
        if self.settings.force and other_code(earlier):
            remove(self.scratch)
        else:
            self.resumes(earlier)
        work.mkdir(parents=True, exist_ok=True)
        for entry in set(work.iterdir()) - {self.scratch, authors}:
            remove(entry)
        self.out.mkdir()
        self.scratch.mkdir(exist_ok=True)
        write_json(authors, self.code, durable=False)
        if self._protect:
            write_json(self.scratch / _IDENTITY, self.identity())

    def finish(
        self,
        metrics: Mapping[str, Any],
        *,
        durable: bool = True,
        carry: Sequence[Path] = (),
        editable: Sequence[str] = (),
        known: Mapping[str, str] | None = None,
        keep_old: bool = False,
    ) -> Manifest:
        """Publish `out`, with `metrics.json` and the manifest, in place of the stage's folder.

        `durable`, `carry` and `known` are as for `publish`. Edits to the outputs named in
        `editable`, as to any README.md, outdate nothing. `keep_old` sets the old folder aside.
        """
        for name, digest in (known or {}).items():
            remember(self.out / name, digest, self._memo)
        write_json(self.out / "metrics.json", public(metrics), durable=False)
        remove(self.out / RECORDS)  # Of files that were published into `out`
        names = sorted(Path(file).relative_to(self.out).as_posix() for file in expand(self.out))
        outputs = {
            name: (known or {}).get(name) or fingerprint_file(self.out / name, self._memo)
            for name in names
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
            resolved=self.settings.resolved(),
            dry_step=self.dry_step,
        ).write(self.out)
        options: dict[str, Any] = {"carry": carry, "durable": durable, "memo": self._memo}
        earlier = None if keep_old else self._earlier()
        publish(self.out, self.folder, "result", earlier, known=outputs, **options)
        self.previous, self.finished = read_manifest(self.folder), True
        if mark := self.manifest.mark():
            say(f"{self.settings.stage} was partly {mark}; force makes it again from the start.")
        self._warn_of_stale_readers()
        return self.manifest

    def _earlier(self) -> dict[str, str] | None:
        """Return the old folder's files that may be deleted; None if it holds a trained model."""
        if not self.previous:
            return {}
        if self._protect and not self._reused:
            return None
        manifest = fingerprint_file(self.folder / MANIFEST_NAME)
        return self.previous.outputs | {MANIFEST_NAME: manifest}

    def _warn_of_stale_readers(self) -> None:
        if self.settings.needs() and {reason.kind for reason in self.reasons} == {"input"}:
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


def _holds_work(scratch: Path) -> bool:
    return any(entry.name != _IDENTITY for entry in scratch.iterdir())


@contextmanager
def open_stage(
    settings: StageSettings,
    inputs: Inputs,
    *,
    protect: str = "",
    functions: Functions | None = None,
    dry_step: DryStep | None = None,
    carry: Sequence[Path] = (),
) -> Iterator[Stage]:
    """Lock a stage's folder, and find out whether it has to be built.

    Use it as `with open_stage(...) as stage: return stage.manifest if stage.finished else ...`.
    `protect` describes a costly output, such as "a trained model", which is replaced only with
    `force`, and then set aside. Pass only the `functions` that are not the defaults. An input
    may lie in the stage's folder only under a path in `carry`, which `finish` must be given too.
    """
    require_supported_system()
    settings.require_current()
    with (
        one_line_if_stopped(settings.stage),
        folder_lock(settings.folder),
        explain_disk_errors(settings.folder),
    ):
        stage = Stage(settings, inputs, protect, functions, dry_step)
        if stage.finished:
            stage._keep()
        else:
            read = [resolve(one) for given in inputs.values() for one in as_list(given)]
            kept = [one for one in read if any(map(Path(one).is_relative_to, carry))]
            refuse_inputs(settings.folder, set(read) - set(kept))
            stage._begin()
        with pinning(one.get("revisions", {}) for one in stage.inputs.values()):
            yield stage
