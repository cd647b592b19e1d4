"""Split a Megatron dataset into shards, and merge datasets into one."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from nawah_lib.bins.copying import Output, piece_path, write_pieces
from nawah_lib.bins.cuts import Span, plan_shards
from nawah_lib.bins.index import Index, bin_path, idx_path, read_index
from nawah_lib.bins.provenance import is_provenance, provenance_path, read_provenance
from nawah_lib.bins.split_settings import SplitOptions
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import explain_disk_errors, folder_lock, remove
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.machine import GIB
from nawah_lib.runs.progress import say


def require_modes(index: Index) -> None:
    """Refuse a dataset that was called multimodal and is not."""
    if index.sequences and not index.modes:
        raise InputError(
            f"{idx_path(index.prefix)}: modes: multimodal was asked for, but the file has no "
            "modes. Leave multimodal off, or check that the file is not cut."
        )


def plan_split(index: Index, name: str, options: SplitOptions) -> list[Output]:
    """Return the shards `name_000`, `name_001`, ... of a dataset, without writing them."""
    if options.multimodal:
        require_modes(index)
    elif index.modes:
        warn(f"{index.prefix} is multimodal: its modes are carried, though that was not asked.")
    source = read_provenance(index.prefix)
    spans = plan_shards(
        index,
        max_bytes=int(min(options.max_split_size_gb * GIB, index.nbytes)),
        num_splits=options.num_splits,
        by_documents=options.split_by_documents,
        balance=options.balance,
    )
    tokenizer = source.tokenizer if source else None
    return [Output(f"{name}_{place:03d}", [span], tokenizer) for place, span in enumerate(spans)]


def split_dataset(prefix: Path, folder: Path, options: SplitOptions) -> list[Output]:
    """Write the shards of `prefix` into `folder`, in place of earlier ones of the same name."""
    index, name = read_index(prefix), options.output_prefix or "split"
    shards = plan_split(index, name, options)
    _publish(shards, [index], folder, name, lambda: _earlier_shards(folder, name))
    return shards


def _earlier_shards(folder: Path, name: str) -> list[str]:
    pattern = re.compile(rf"{re.escape(name)}_([0-9]{{3}}|[1-9][0-9]{{3,}})\.(bin|idx|json)")
    matches = (pattern.fullmatch(file.name) for file in folder.iterdir())
    numbers = {int(match[1]) for match in matches if match}
    # `data_2024` is a shard only if the numbers run up to it.
    last = 999
    while last in numbers and last + 1 in numbers:
        last += 1
    return [f"{name}_{number:03d}" for number in sorted(numbers) if number <= last]


def merge_datasets(prefixes: Sequence[Path], target: Path, *, multimodal: bool = False) -> Output:
    """Write the datasets, in order, as the one dataset `target`."""
    indexes = [read_index(prefix) for prefix in prefixes]
    if not any(index.nbytes for index in indexes):
        raise InputError(f"{prefixes[0]}: no dataset given holds a token. Check the inputs.")
    first = next(index for index in indexes if index.nbytes)
    for index in indexes:
        if multimodal:
            require_modes(index)
        if index.dtype != first.dtype:
            raise InputError(
                f"{idx_path(index.prefix)}: token type: {index.dtype.name}, but {first.prefix} "
                f"has {first.dtype.name}. Merge datasets of one type."
            )
        if index.sequences and bool(index.modes) != bool(first.modes):
            has, lacks = (index, first) if index.modes else (first, index)
            raise InputError(
                f"{idx_path(lacks.prefix)}: modes: it has none, but {has.prefix} is multimodal. "
                "Merge datasets that all have modes, or all have none."
            )
    spans = [Span.whole(index) for index in indexes if index.documents]
    merged = Output(target.name, spans, _common_tokenizer(prefixes))
    _publish([merged], indexes, target.parent, target.name, lambda: [target.name])
    return merged


def _common_tokenizer(prefixes: Sequence[Path]) -> str | None:
    records = {prefix: read_provenance(prefix) for prefix in prefixes}
    makers = {one.tokenizer: prefix for prefix, one in records.items() if one and one.tokenizer}
    if len(makers) > 1:
        one, other, *_ = makers.values()
        raise InputError(
            f"{one} and {other} were made by different tokenizers, so their ids mean different "
            "things. Encode both with one tokenizer."
        )
    unknown = [prefix for prefix, one in records.items() if not (one and one.tokenizer)]
    if makers and unknown:
        warn(f"{unknown[0]} does not record its tokenizer, so the merged dataset records none.")
    return next(iter(makers)) if not unknown else None


def _publish(
    outputs: Sequence[Output],
    inputs: Sequence[Index],
    folder: Path,
    name: str,
    earlier: Callable[[], list[str]],
) -> None:
    """Write `outputs` beside the datasets that `earlier` names, and only then swap them."""
    paths = (bin_path, idx_path, provenance_path)
    sources = [path(index.prefix) for index in inputs for path in paths]
    with folder_lock(folder), explain_disk_errors(folder):
        # The first shard goes first and comes last, so a set that has it is a whole set.
        names = earlier()
        old = [file for one in names[:1] + names[:0:-1] for file in _files(folder / one)]
        new = [(one.name, end) for one in (*outputs[1:], *outputs[:1]) for end in one.suffixes]
        _refuse_losses(sources, old, [folder / "".join(parts) for parts in new])

        partial, state = folder / f".{name}.partial", _state(sources)
        work = partial / fingerprint_value([1, state, [one.summary() for one in outputs]])
        work.mkdir(parents=True, exist_ok=True)
        for stale in set(partial.iterdir()) - {work}:
            remove(stale)
        write_pieces(outputs, work)
        if _state(sources) != state:
            raise InputError(f"{inputs[0].prefix}: an input changed during the copy. Run again.")

        if old:
            say(f"Replacing the {len(old):,} earlier files of {folder / name}.")
        for file in old:
            file.unlink()
        for parts in new:
            piece_path(work, *parts).replace(folder / "".join(parts))
        remove(partial)


def _files(prefix: Path) -> list[Path]:
    """Return the files that a dataset has, its .idx first."""
    files = [file for file in (idx_path(prefix), bin_path(prefix)) if not file.is_dir()]
    sidecar = [provenance_path(prefix)] if is_provenance(provenance_path(prefix)) else []
    return [*filter(os.path.lexists, files), *sidecar]


def _state(files: Sequence[Path]) -> list[tuple[int, ...]]:
    stats = [file.stat() for file in files if file.exists()]
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _refuse_losses(sources: Sequence[Path], old: Sequence[Path], new: Sequence[Path]) -> None:
    def identity(file: Path) -> tuple[int, int]:
        return file.stat().st_dev, file.stat().st_ino

    read = {identity(file): file for file in sources if file.exists()}
    for file in old:
        if file.exists() and identity(file) in read:
            raise InputError(
                f"{file}: the output would overwrite its input, {read[identity(file)]}. "
                "Choose another output folder or prefix."
            )
    for file in sorted(set(new) - set(old)):
        if file.exists():
            raise InputError(
                f"{file}: the output would overwrite this, and it belongs to no earlier output. "
                "Move it, or choose another output prefix."
            )
