"""The store's three files, written and read as one set.

Three renames cannot be atomic, so a save first completes the set in a hidden folder. From then on
the save counts as made: whoever next opens the folder moves the rest of it into place.
"""

import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from nawah_lib.ngram.files import (
    EMA_FILE,
    OPTIMIZER_FILE,
    TABLE_FILES,
    TABLES_FILE,
    check_table_file,
    copy_rows,
    save_table_file,
)
from nawah_lib.ngram.tensorfile import Blocks, TensorFile, write_tensors
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_folder, explain_disk_errors

if TYPE_CHECKING:
    from nawah_lib.ngram.store import HostStore

_INCOMING = ".ngram-incoming"
_ARRAYS = ("second_moment", "ema_lag", "last_step")
_RATES = ("beta", "eps", "ema_decay")


@contextmanager
def saving_together(folder: Path) -> Iterator[Path]:
    """Yield an empty folder whose files replace those in `folder`, all of them or none."""
    finish_save(folder)
    with atomic_folder(folder / _INCOMING) as partial:
        yield partial
    finish_save(folder)


def finish_save(folder: Path) -> None:
    """Move a complete save into place, if one waits."""
    incoming = folder / _INCOMING
    if not incoming.is_dir():
        return
    # A reader and a writer may both be here, and either may find its work done.
    with explain_disk_errors(folder), suppress(FileNotFoundError):
        for path in sorted(incoming.iterdir()):
            with suppress(FileNotFoundError):
                path.replace(folder / path.name)
        incoming.rmdir()


def save_set(store: "HostStore", folder: Path) -> None:
    """Write the three files into `folder`, leaving its other files alone."""
    stamp = {"step": str(store.step), "tables_crc32": _checksum(store)}
    tables = torch.from_numpy(store.tables)
    ema = Blocks(tuple(tables.shape), tables.dtype, store.ema_blocks())
    with saving_together(folder) as partial:
        for name, content in ((TABLES_FILE, tables), (EMA_FILE, ema)):
            save_table_file(partial / name, content, store.layout, store.canonical, metadata=stamp)
        # The lag is stored as it stands: rebuilt from the EMA file, it would be rounded.
        arrays = {name: torch.from_numpy(getattr(store, name)) for name in _ARRAYS}
        rates = {name: repr(getattr(store, name)) for name in _RATES}
        write_tensors(partial / OPTIMIZER_FILE, arrays, stamp | rates)


def load_set(store: "HostStore", folder: Path) -> None:
    """Fill `store` from the three files, after checking all of their headers."""
    finish_save(folder)
    with ExitStack() as stack:
        tables, ema, optimizer = files = [
            stack.enter_context(TensorFile(folder / name)) for name in TABLE_FILES
        ]
        for file in (tables, ema):
            check_table_file(file, store.layout, store.canonical)
        stamps = {
            (file.metadata.get("step", ""), file.metadata.get("tables_crc32")) for file in files
        }
        step, checksum = stamps.pop()
        if stamps or not step.isdecimal():
            raise InputError(
                f"{folder}: the three n-gram files are not from one save of a host store. Restore "
                "a whole set, or begin anew from the tables alone with start_from."
            )
        for name in _RATES:
            if (saved := optimizer.metadata.get(name)) != repr(getattr(store, name)):
                raise InputError(
                    f"{optimizer.path} was trained with {name} {saved}, not "
                    f"{getattr(store, name)}. Resume with the same value."
                )
        for name in _ARRAYS:
            if optimizer.describe(name)[0] != getattr(store, name).shape:
                raise InputError(f"{optimizer.path}: {name} has another layout. Restore the file.")
        copy_rows(tables, "tables", torch.from_numpy(store.tables))
        for name in _ARRAYS:
            copy_rows(optimizer, name, torch.from_numpy(getattr(store, name)))
    store.step = int(step)
    if checksum != _checksum(store):
        store.last_step.fill(0)
        raise InputError(f"{tables.path} is damaged: its checksum differs. Use an earlier save.")
    if store.last_step.min() < 0 or store.last_step.max() > store.step:
        store.last_step.fill(0)  # The update looks up each row's gap without checking it
        raise InputError(f"{optimizer.path} is damaged: last_step is wrong. Use an earlier save.")


def _checksum(store: "HostStore") -> str:
    return f"{zlib.crc32(store.tables.data):08x}"
