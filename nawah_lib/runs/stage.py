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
from nawah_lib.runs.identity import UNHASHABLE, differences, make_identity
from nawah_lib.runs.machine import require_supported_system
from nawah_lib.runs.manifest import MANIFEST_NAME, Manifest, read_manifest
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import WORK, check_place, publish, refuse_inputs
from nawah_lib.runs.remote import pinning
from nawah_lib.runs.settings import Inputs, StageSettings, as_list

Functions = Mapping[str, Callable[..., Any] | None]
"""The functions that the user passed, by name. None, like no entry, stands for the default."""

DryStep = Callable[[], Mapping[str, Any]]
"""Takes one step on a small fixed batch, and returns digests and numbers that describe it."""

_OUT = "out"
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
        protect: str,
        functions: Functions,
        dry_step: DryStep | None,
        carry: Sequence[Path],
    ) -> None:
        self._started, self._protect, self._carry = time.perf_counter(), protect, carry
        self.settings, self.folder = settings, settings.folder
        self._memo = manifests.memo_folder(self.folder.parent)
        self.previous = read_manifest(self.folder)
        self.inputs = manifests.describe_inputs(inputs, self.folder.parent, self.previous)
        self.functions, self._sources = _read_functions(functions)
        self.dry_step = dict(dry_step()) if dry_step else {}
        self.code = [current_code()]  # All the code that has had a hand in this attempt
        self._identity = make_identity(
            settings.identity(), self.inputs, self.functions, settings.resolved(), self.dry_step
        )
        self.reasons: list[Reason] = []  # Why `previous` will not do
        if old := self.previous:
            self.reasons += differences(old.identity(settings), self._identity, settings.located)
            self.reasons += _edited_since_format_2(old, self._sources)
            self.reasons += manifests.damaged_outputs(old)
        self.finished = bool(self.previous and not self.reasons and not settings.force)
        if old and old.format_version < 3 and not self.finished:  # Its digests are not for ours.
            self.inputs = manifests.describe_inputs(inputs, self.folder.parent)
        self.out = self.folder / WORK / _OUT
        self.scratch = self.folder / WORK / fingerprint_value(self._identity)

    def identity(self) -> dict[str, Any]:
        """Return all that decides the result, in the form in which it may be stored."""
        return public(self._identity)

    @property
    def manifest(self) -> Manifest:
        """The manifest, once the stage is finished."""
        assert self.finished and self.previous, "the stage is not finished"
        return self.previous

    def resumes(self, code: Iterable[Code]) -> None:
        """Record that this result builds on work that this code did."""
        for record in code:
            if record and record not in self.code:
                self.code.append(record)

    def reuse(self, *names: str) -> None:
        """Copy the previous result's outputs of these names, or in these subfolders, to `out`.

        The user's own files, and a model card that they edited, are not among them.
        """
        assert self.previous, "there is no previous result"
        self.resumes(self.previous.code)
        self._protect = ""  # What was costly lives on.
        for name, digest in self.previous.outputs.items():
            file = self.folder / name
            wanted = any(Path(name).is_relative_to(one) for one in names)
            if wanted and file.is_file() and fingerprint_file(file, self._memo) == digest:
                (self.out / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, self.out / name)

    def _keep(self) -> None:
        """Use the previous result, and record the new places of inputs that were only moved."""
        if moved := self.settings.moved_since(self.manifest.settings):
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
            old = self.settings.identity_of(json.loads(record.read_bytes()))
            if not (changes := differences(old, self._identity, self.settings.located)):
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
        carry: Sequence[Path] | None = None,
        known: Mapping[str, str] | None = None,
        keep_old: bool = False,
    ) -> Manifest:
        """Publish `out`, with `metrics.json` and the manifest, in place of the stage's folder.

        `durable` and `carry` are as for `publish`; `carry` is by default what the stage was opened
        with. `known` has the fingerprints of some outputs. `keep_old` sets the old folder aside.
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
            replaced=self.settings.replaced_parameters(),
            sources=self._sources,
            origin=library_origin(),
            resolved=self.settings.resolved(),
            dry_step=self.dry_step,
        ).write(self.out)
        earlier: dict[str, str] | None = {}  # The old folder's files that may be deleted
        if keep_old or (self.previous and self._protect):
            earlier = None
        elif self.previous:
            record = {MANIFEST_NAME: fingerprint_file(self.folder / MANIFEST_NAME)}
            earlier = self.previous.outputs | record
        carry = self._carry if carry is None else carry
        publish(self.out, self.folder, earlier, carry=carry, durable=durable, memo=self._memo)
        self.previous, self.finished = read_manifest(self.folder), True
        if mark := self.manifest.mark():
            say(f"{self.settings.stage} was partly {mark}; force makes it again from the start.")
        return self.manifest


def _read_functions(functions: Functions) -> tuple[dict[str, Any], list[list[str]]]:
    """Return name -> a digest for each part, and the [name, source] of all that they reach."""
    if not (passed := {name: one for name, one in functions.items() if one}):
        return {}, []
    from nawah_lib.runs.functions import FunctionPrint  # joblib takes a moment to import.

    refuse_redefined(passed)
    prints = {name: FunctionPrint(function) for name, function in passed.items()}
    for name, found in prints.items():
        if unknown := [part for part, digest in found.parts.items() if UNHASHABLE in digest]:
            warn(
                f"{name} names {unknown[0]}, which cannot be fingerprinted, so this run can be "
                "neither resumed nor reused. To allow that, make it inside the function."
            )
    sources = dict.fromkeys(tuple(one) for found in prints.values() for one in found.sources)
    return {name: found.parts for name, found in prints.items()}, list(map(list, sources))


def _edited_since_format_2(previous: Manifest, sources: list[list[str]]) -> Iterator[Reason]:
    """That format has other digests, but it also has the cells that held the functions."""
    if previous.format_version == 2:
        cells = manifests.read_record(previous.folder).get("sources", [])
        held = "".join("".join(text for _, text in cells).split())
        for name, source in sources:
            body = source.partition(": ")[2] if source.startswith("lambda") else source
            if cells and "".join(body.split()) not in held:
                yield Reason("function", name, f"its function {name} changed")


def unfinished_identity(folder: Path) -> dict[str, Any] | None:
    """Return the identity of the work in a stage's scratch folder. The first release kept none."""
    for scratch in (folder / WORK).glob("*/"):
        if scratch.name != _OUT and scratch.is_dir() and _holds_work(scratch):
            record = scratch / _IDENTITY
            return json.loads(record.read_bytes()) if record.is_file() else {}
    return None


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
    may lie in the stage's folder only under a path in `carry`, which the new folder takes over.
    """
    require_supported_system()
    settings.require_current()
    with (
        one_line_if_stopped(settings.stage),
        folder_lock(settings.folder),
        explain_disk_errors(settings.folder),
    ):
        stage = Stage(settings, inputs, protect, functions or {}, dry_step, carry)
        if stage.finished:
            stage._keep()
        else:
            read = [resolve(one) for given in inputs.values() for one in as_list(given)]
            kept = [one for one in read if any(map(Path(one).is_relative_to, carry))]
            refuse_inputs(settings.folder, set(read) - set(kept))
            check_place(settings.folder)
            stage._begin()
        with pinning(one.get("revisions", {}) for one in stage.inputs.values()):
            yield stage
