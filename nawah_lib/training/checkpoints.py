"""Checkpoints: whole or absent, checked when read, and free of pickled code."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import (
    NewerFormatError,
    atomic_folder,
    read_versioned_json,
    remove,
    write_json,
)
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.settings import describe_changes
from nawah_lib.training.job import Job

FORMAT_VERSION = 1
KEEP = 2
_RECORD, _STATE = "checkpoint.json", "state.safetensors"


@dataclass
class History:
    """What has happened so far: a row for each step, and the rows of each evaluation."""

    steps: list[tuple[int, float, float, float]] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    COLUMNS = ("step", "loss", "lr", "seconds")

    @property
    def seconds(self) -> float:
        """The time spent in training steps, without evaluation and saving."""
        return self.steps[-1][3] if self.steps else 0.0

    def rows(self) -> list[dict[str, Any]]:
        """Return the rows of `train.csv`; steps count from 1 there."""
        return [dict(zip(self.COLUMNS, row, strict=True)) for row in self.steps]


def list_checkpoints(folder: Path) -> list[Path]:
    """Return the checkpoints in a folder, newest first."""
    found = [path for path in folder.glob("step-*") if path.name[5:].isdigit()]
    return sorted(found, key=lambda path: int(path.name[5:]), reverse=True)


def save_checkpoint(folder: Path, job: Job, history: History, identity: Mapping[str, Any]) -> None:
    """Save the state after the last step in `history`, and then drop all but the newest two."""
    tensors: dict[str, torch.Tensor] = {f"model/{name}": p for name, p in job.trainable.items()}
    for number, optimizer in enumerate(job.optimizers):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"optimizer/{number}/{index}/{key}": value for key, value in state.items()}
    tensors["history"] = torch.tensor(history.steps, dtype=torch.float64)
    step = len(history.steps)
    with atomic_folder(folder / f"step-{step:08d}") as out:
        try:
            save_file({k: v.detach().cpu().contiguous() for k, v in tensors.items()}, out / _STATE)
        except SafetensorError as error:
            raise InputError(
                f"{folder}: the checkpoint could not be written ({error}). "
                "Free some space and run the same command again."
            ) from error
        job.save_extra(out)
        files = sorted(path for path in out.rglob("*") if path.is_file())
        content = {
            "step": step,
            "identity": dict(identity),
            "evaluations": history.evaluations,
            "files": {path.relative_to(out).as_posix(): fingerprint_file(path) for path in files},
        }
        seal = fingerprint_value(content)
        write_json(out / _RECORD, {"format_version": FORMAT_VERSION, **content, "seal": seal})
    for old in list_checkpoints(folder)[KEEP:]:
        remove(old)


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
                return f"{name} is cut or altered"
    except NewerFormatError:
        raise
    except (InputError, OSError):
        return "a file is missing or unreadable"
    return ""


def find_checkpoint(folder: Path, identity: Mapping[str, Any], force: bool = False) -> Path | None:
    """Return the newest sound checkpoint of this very run, or None if the run starts afresh.

    Checkpoints of another run are refused with the difference, or with `force` deleted. Damaged
    ones newer than the answer are renamed to `damaged-step-...`.
    """
    damaged, refusal = {}, ""
    for checkpoint in list_checkpoints(folder):
        if fault := _damage(checkpoint):
            damaged[checkpoint] = fault
            refusal = f"{checkpoint} is damaged ({fault}), and there is no sound checkpoint."
        elif changes := describe_changes(_read_record(checkpoint)["identity"], identity):
            refusal = f"{checkpoint} belongs to another run: {'; '.join(changes)}."
            break
        else:
            for path, fault in damaged.items():
                warn(f"{path} is damaged ({fault}); going on from {checkpoint.name}.")
                aside = path.with_name(f"damaged-{path.name}")
                remove(aside)
                path.rename(aside)
            return checkpoint
    if refusal and not force:
        raise InputError(
            f"{refusal} Restore the run's settings and files, choose another run_dir, "
            "or set force (--force) to start again."
        )
    if refusal:
        remove(folder)
    return None


def load_checkpoint(checkpoint: Path, job: Job) -> History:
    """Put a job into the state of a checkpoint that `find_checkpoint` returned."""
    tensors = load_file(checkpoint / _STATE)
    with torch.no_grad():
        for name, parameter in job.trainable.items():
            parameter.copy_(tensors[f"model/{name}"])
    for number, optimizer in enumerate(job.optimizers):
        state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        for name, tensor in tensors.items():
            if name.startswith(f"optimizer/{number}/"):
                _, _, index, key = name.split("/")
                state[int(index)][key] = tensor.clone()
        optimizer.load_state_dict({**optimizer.state_dict(), "state": dict(state)})
    job.load_extra(checkpoint)
    steps = [
        (int(step), loss, rate, time) for step, loss, rate, time in tensors["history"].tolist()
    ]
    return History(steps, _read_record(checkpoint)["evaluations"])
