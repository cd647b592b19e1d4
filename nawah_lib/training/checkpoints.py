"""Checkpoints: whole or absent, checked when read, and free of pickled code."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from nawah_lib.runs.code import Code, other_code
from nawah_lib.runs.errors import InputError, ProtectedError
from nawah_lib.runs.files import (
    NewerFormatError,
    atomic_folder,
    read_versioned_json,
    remove,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.identity import differences
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import set_aside
from nawah_lib.training.job import Job

FORMAT_VERSION = 2
KEEP = 2
CHECKPOINTS, REPLACEMENT = "checkpoints", "replacement"  # Folders of a stage
_RECORD, _STATE = "checkpoint.json", "state.safetensors"


@dataclass
class History:
    """What has happened so far: a row for each step, and the rows of each evaluation."""

    steps: list[tuple[int, float, float, float]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    code: list[Code] = field(default_factory=list)  # All the code that took these steps
    logged: dict[str, dict[int, float]] = field(default_factory=dict)  # By name, then by step
    COLUMNS = ("step", "loss", "lr", "seconds")

    def add(self, numbers: Mapping[str, float], seconds: float) -> None:
        """Record the next step's `loss`, `lr` and other numbers, and how long it took."""
        step = len(self.steps) + 1
        self.steps.append((step, numbers["loss"], numbers["lr"], self.seconds + seconds))
        for name, value in numbers.items():
            if name not in self.COLUMNS:
                self.logged.setdefault(name, {})[step] = value

    @property
    def seconds(self) -> float:
        """The time spent in training steps, without evaluation and saving."""
        return self.steps[-1][3] if self.steps else 0.0

    @classmethod
    def after(cls, steps: int) -> "History":
        """Return the history of a run whose first steps another program took, with no losses."""
        return cls([(step + 1, math.nan, math.nan, 0.0) for step in range(steps)])

    @property
    def first_step(self) -> int:
        """The number of those steps."""
        return bisect_left(self.steps, True, key=lambda row: not math.isnan(row[1]))

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of `train.csv`; steps count from 1 there."""
        return [
            dict(zip(self.COLUMNS, row, strict=True))
            | {name: values.get(row[0]) for name, values in self.logged.items()}
            for row in self.steps[self.first_step :]
        ]


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, newest first."""
    found = [path for path in folder.glob("step-*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)


def _pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return an optimiser's or a job's state as JSON, and put its tensors into `tensors`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[name] = torch.as_tensor(value)
        return {"tensor" if isinstance(value, Tensor) else "array": name}
    # A step's Counter or defaultdict would come back as a dict, and fail at its next new key.
    if isinstance(value, Mapping) and not (
        name.startswith("job") and hasattr(value, "__missing__")
    ):
        pairs = [
            [_pack(one, f"{name}/{pair[0]}", tensors) for one in pair] for pair in value.items()
        ]
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [_pack(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple" if isinstance(value, tuple) else "list": items}
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise InputError(
        f"There is a {type(value).__name__} at {name}, which a checkpoint cannot store. "
        "Keep to tensors, numbers and strings, and plain lists and dicts of them."
    )


def _unpack(packed: Any, tensors: Mapping[str, Tensor], device: torch.device | None = None) -> Any:
    match packed:
        case {"tensor": name}:
            return tensors[name].to(device, copy=True)
        case {"array": name}:
            return tensors[name].numpy().copy()
        case {"dict": items}:
            return {_unpack(key, tensors): _unpack(value, tensors, device) for key, value in items}
        case {"list": items}:
            return [_unpack(item, tensors, device) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors, device) for item in items)
    return packed


def _pack_state(job: Job, tensors: dict[str, Tensor]) -> dict[str, Any]:
    states = enumerate(optimizer.state_dict() for optimizer in job.optimizers)
    return {
        "optimizers": [_pack(state, f"optimizer/{number}", tensors) for number, state in states],
        "frozen": [name for name, p in job.trainable.items() if not p.requires_grad],
        "state": _pack(job.state, "job.state", tensors),
    }


def check_storable(job: Job) -> None:
    """Refuse state that a checkpoint could not hold, before much is trained."""
    _pack_state(job, {})


def save_checkpoint(folder: Path, job: Job, history: History, identity: Mapping[str, Any]) -> None:
    """Save the state after the last step in `history`, and then drop all but the newest two."""
    tensors: dict[str, Tensor] = {f"model/{name}": p for name, p in job.trainable.items()}
    tensors |= {f"buffer/{name}": buffer for name, buffer in job.buffers().items()}
    state = _pack_state(job, tensors)
    tensors["history"] = torch.tensor(history.steps, dtype=torch.float64)
    for name, values in history.logged.items():
        tensors[f"logged/{name}"] = torch.tensor([*values.items()], dtype=torch.float64)
    step = len(history.steps)
    for unfinished in folder.glob(".step-*"):  # What a kill left of a save or of a deletion
        remove(unfinished)
    with atomic_folder(folder / f"step-{step:08d}") as out:
        try:
            # Copies, because safetensors refuses tensors that share their memory.
            copies = {k: v.detach().to("cpu", copy=True).contiguous() for k, v in tensors.items()}
            save_file(copies, out / _STATE)
        except SafetensorError as error:
            raise InputError(
                f"{folder}: the checkpoint could not be written ({error}). "
                "Free some space and run the same command again."
            ) from error
        job.save_extra(out)
        files = sorted(path for path in out.rglob("*") if path.is_file())
        content = {
            "step": step,
            "identity": public(dict(identity)),
            "code": history.code,
            "evaluations": history.evaluations,
            "logged": [*history.logged],
            **state,
            "files": {path.relative_to(out).as_posix(): fingerprint_file(path) for path in files},
        }
        seal = fingerprint_value(content)
        write_json(out / _RECORD, {"format_version": FORMAT_VERSION, **content, "seal": seal})
    for old in list_checkpoints(folder)[KEEP:]:
        _retire(old)


def _read_record(checkpoint: Path) -> dict[str, Any]:
    return read_versioned_json(checkpoint / _RECORD, FORMAT_VERSION, "")


def _damage(checkpoint: Path) -> str:
    """Say what is wrong with a checkpoint; the empty string means nothing."""
    try:
        record = _read_record(checkpoint)
        content = {k: v for k, v in record.items() if k not in ("format_version", "seal")}
        if fingerprint_value(content) != record.get("seal"):
            return f"{_RECORD} was altered"
        for name, expected in record["files"].items():
            if fingerprint_file(checkpoint / name) != expected:
                return f"{name} is truncated or altered"
    except NewerFormatError:
        raise
    except (InputError, OSError):
        return "a file is missing or unreadable"
    return ""


def _retire(checkpoint: Path) -> None:
    """Delete a checkpoint that newer ones supersede, if it is just as it was written."""
    files = {path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*")}
    if _damage(checkpoint) or files - {*_read_record(checkpoint)["files"], _RECORD}:
        set_aside(checkpoint, "was changed after it was written")
    else:  # Under a hidden name first, so that a kill does not leave half of it to be found.
        remove(checkpoint.rename(checkpoint.with_name(f".{checkpoint.name}.old")))


def _differences(
    checkpoint: Path, identity: Mapping[str, Any], force: bool, code: Code | None
) -> list[str]:
    """Say why a run cannot resume from a sound checkpoint. Other code counts only with `force`."""
    record = _read_record(checkpoint)
    # A caller may ask before it knows the number of steps.
    stored = {k: v for k, v in record["identity"].items() if k != "steps" or k in identity}
    changes = [*map(str, differences(stored, identity))]
    if force and code and other_code(record.get("code", [])):
        changes.append("it was made by other code")
    return changes


def find_checkpoint(
    folder: Path, identity: Mapping[str, Any], force: bool = False, code: Code | None = None
) -> Path | None:
    """Return the newest sound checkpoint of this very run, or None if the run starts afresh.

    Checkpoints of another run are refused with the difference, or with `force` set aside. So are
    damaged ones where there is no other; those newer than the answer are always set aside.
    """
    damaged, refusal = {}, ""
    for checkpoint in list_checkpoints(folder):
        if fault := _damage(checkpoint):
            damaged[checkpoint] = fault
            refusal = f"{checkpoint} is damaged ({fault}), and there is no sound checkpoint."
        elif changes := _differences(checkpoint, identity, force, code):
            refusal = f"{checkpoint} belongs to another run: {'; '.join(changes)}."
            break
        else:
            for path, fault in damaged.items():
                set_aside(path, f"is damaged ({fault})")
            return checkpoint
    if refusal and not force:
        raise ProtectedError(
            f"{refusal} Restore the run's settings and files, choose another run_dir, "
            "or set force (--force) to start again."
        )
    for checkpoint in list_checkpoints(folder):
        set_aside(checkpoint, "belongs to the run that force replaces")
    return None


def working_folder(
    folder: Path, identity: Mapping[str, Any], *, finished: bool, force: bool, code: Code
) -> Path:
    """Return where a stage's run keeps `checkpoints/`: in `folder`, or in its `replacement/`.

    A forced run works aside, so that what it replaces stays whole until the stage is published.
    """

    def resumes(place: Path) -> bool:
        sound = (path for path in list_checkpoints(place / CHECKPOINTS) if not _damage(path))
        return bool((last := next(sound, None)) and not _differences(last, identity, force, code))

    aside = folder / REPLACEMENT
    if force:
        taken = finished or (list_checkpoints(folder / CHECKPOINTS) and not resumes(folder))
        return aside if taken else folder
    return aside if resumes(aside) and not resumes(folder) else folder


def load_checkpoint(checkpoint: Path, job: Job) -> History:
    """Put a job into the state of a checkpoint that `find_checkpoint` returned."""
    tensors, record = load_file(checkpoint / _STATE), _read_record(checkpoint)
    shapes = {name: tensor.shape for name, tensor in tensors.items() if name.startswith("model/")}
    if shapes != {f"model/{name}": p.shape for name, p in job.trainable.items()}:
        raise InputError(
            f"{checkpoint} holds other parameters than this model has. Restore the code that "
            "built the model, or choose another run_dir."
        )
    with torch.no_grad():
        for name, parameter in job.trainable.items():
            parameter.copy_(tensors[f"model/{name}"])
        for name, buffer in job.buffers().items():
            buffer.data = tensors.get(f"buffer/{name}", buffer).to(buffer.device, copy=True)
    for name in record.get("frozen", ()):
        job.trainable[name].requires_grad_(False)
    for number, optimizer in enumerate(job.optimizers):
        if "optimizers" in record:
            optimizer.load_state_dict(_unpack(record["optimizers"][number], tensors))
            continue
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)  # Format 1 has only tensors.
        for name, tensor in tensors.items():
            if name.startswith(f"optimizer/{number}/"):
                _, _, index, key = name.split("/")
                state[int(index)][key] = tensor.clone()
        optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(state)})
    job.state = _unpack(record.get("state", {"dict": []}), tensors, job.device)
    job.load_extra(checkpoint)
    steps = [
        (int(step), loss, rate, time) for step, loss, rate, time in tensors["history"].tolist()
    ]
    logged = {
        name: {int(step): value for step, value in tensors[f"logged/{name}"].tolist()}
        for name in record.get("logged", ())
    }
    return History(steps, record["evaluations"], record.get("code", []), logged)
