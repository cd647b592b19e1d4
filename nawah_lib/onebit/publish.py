"""Replace a GGUF file only with one of its kind, and never lose a trained adapter."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from nawah_lib.onebit.container import open_gguf
from nawah_lib.runs.errors import InputError, ProtectedError
from nawah_lib.runs.publish import publishing_file, set_aside


def content_of(path: Path) -> str:
    """Say what a file is. An adapter is trained once any of its B is not zero."""
    try:
        file = open_gguf(path)
    except InputError:
        return "a file"
    if file.metadata.get("general.type") != "adapter":
        return "a model"
    trained = any(one.rows.any() for name, one in file.tensors.items() if name.endswith("lora_b"))
    return "a trained adapter" if trained else "a fresh adapter"


def check_output(path: Path, kind: Literal["model", "adapter"], force: bool) -> None:
    """Refuse to replace a file without `force`, and a GGUF file of the other kind even with it."""
    if not path.is_file():
        return
    if not (old := content_of(path)).endswith((kind, "file")):
        raise InputError(f"{path} is {old}, which no {kind} may replace. Choose another name.")
    if not force:
        raise ProtectedError(f"{path} exists: {old}. Choose another name, or set force (--force).")


@contextmanager
def publishing_gguf(
    path: Path, kind: Literal["model", "adapter"], force: bool, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Do as `publishing_file` does, after `check_output`. A trained adapter is always set aside."""
    with publishing_file(path, inputs=inputs) as partial:
        check_output(path, kind, force)
        yield partial
        if content_of(path) == "a trained adapter":
            set_aside(path, "is a trained adapter")
