"""Split a Megatron dataset into shards and merge datasets, in place of what we wrote before."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nawah_lib.bins.copying import PlannedDataset, partial_path, write_partials
from nawah_lib.bins.cuts import SequenceRange, SplitOptions, plan_shards
from nawah_lib.bins.index import Column, Index, Mending, bin_path, blocks, idx_path, read_index
from nawah_lib.bins.tokens import (
    MERGED_SET,
    SHARD_SET,
    Records,
    is_provenance,
    numbered,
    provenance_path,
    read_provenance,
    shard_name,
)
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.file_sets import finish_publishing, publish, published
from nawah_lib.runs.files import explain_disk_errors, folder_lock, remove
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.runs.machine import GIB


def require_modes(index: Index) -> None:
    """Refuse a dataset that was called multimodal and is not."""
    if index.sequences and not index.modes:
        raise InputError(
            f"{idx_path(index.prefix)}: modes: multimodal was asked for, but the file has no "
            "modes. Leave multimodal off, or check that the file is not cut."
        )


def plan_split(
    index: Index, name: str, options: SplitOptions, cuts: Sequence[int] | None = None
) -> list[PlannedDataset]:
    """Return the shards `name_000`, `name_001`, ... of a dataset, without writing them."""
    if options.multimodal:
        require_modes(index)
    elif index.modes:
        warn(f"{index.prefix} is multimodal: its modes are carried, though that was not asked.")
    source = read_provenance(index.prefix)
    parts = plan_shards(
        index,
        max_bytes=int(min(options.max_split_size_gb * GIB, index.nbytes)),
        num_splits=options.num_splits,
        by_documents=options.split_by_documents,
        balance=options.balance,
        cuts=cuts,
    )
    tokenizer = source.tokenizer if source else None
    return [
        PlannedDataset(shard_name(name, n), [one], tokenizer, name) for n, one in enumerate(parts)
    ]


def split_dataset(
    prefix: Path, folder: Path, options: SplitOptions, mend: Mending | None = None
) -> list[PlannedDataset]:
    """Write the shards of `prefix` into `folder`, in place of earlier ones of the same name."""
    index, name = read_index(prefix, mend), options.output_prefix or "split"
    shards = plan_split(index, name, options)
    _write(shards, [index], folder, SHARD_SET.format(name), lambda: _earlier_shards(folder / name))
    return shards


def _earlier_shards(stem: Path) -> list[Path]:
    """Return what passes for an earlier split: numbers that run from 0, and our own shards."""
    return [
        prefix
        for place, (number, prefix) in enumerate(numbered(stem).items())
        if number == place or (number < 1000 and is_provenance(provenance_path(prefix)))
    ]


def merge_datasets(
    prefixes: Sequence[Path], target: Path, *, multimodal: bool = False, mend: Mending | None = None
) -> PlannedDataset:
    """Write the datasets, in order, as the one dataset `target`."""
    indexes = [read_index(prefix, mend) for prefix in prefixes]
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
    parts = [SequenceRange.whole(index) for index in indexes if index.documents]
    parts[:-1] = [replace(part, continued=part.index.ends_inside) for part in parts[:-1]]
    merged = PlannedDataset(target.name, parts, _common_tokenizer(prefixes))
    _write([merged], indexes, target.parent, MERGED_SET.format(target.name), lambda: [target])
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


def _write(
    outputs: Sequence[PlannedDataset],
    inputs: Sequence[Index],
    folder: Path,
    name: str,
    unlisted: Callable[[], list[Path]],
) -> None:
    """Write `outputs` beside the set `name`, and only then publish them in its place.

    `unlisted` finds the datasets of that set in a folder that has no list of it.
    """
    sources = [file for index in inputs for file in _paths(index.prefix)]
    with folder_lock(folder), explain_disk_errors(folder):
        finish_publishing(folder, name)
        old = published(folder, name) or _recognise(unlisted(), inputs)
        new = [one.name + suffix for one in outputs for suffix in one.suffixes]
        # A sidecar that stayed would pass for that of a new dataset which has none.
        sidecars = filter(is_provenance, (provenance_path(folder / one.name) for one in outputs))
        _refuse_losses(
            sources, [folder / one for one in old], [*(folder / one for one in new), *sidecars]
        )
        records, state = Records(), _state(sources)
        for prefix in dict.fromkeys(index.prefix for index in inputs):
            records.check_digest(prefix)  # Or the copy's own digest would vouch for the damage.

        partial = folder / f".{Path(name).stem}.partial"
        work = partial / fingerprint_value([1, state, [one.summary() for one in outputs]])
        work.mkdir(parents=True, exist_ok=True)
        for stale in set(partial.iterdir()) - {work}:
            remove(stale)
        digests = write_partials(outputs, work)
        if _state(sources) != state:
            raise InputError(f"{inputs[0].prefix}: an input changed during the copy. Run again.")

        (ready := partial / "ready").mkdir()
        for file in new:
            partial_path(work, file).rename(ready / file)
        if old:
            say(f"Replacing {len(old):,} earlier files in {folder}.")
        # The first shard goes first and comes last, so a set that has it is a whole set.
        first = new[: len(outputs[0].suffixes)] if outputs else []
        publish(ready, folder, name, earlier=old, last=first, known=digests, durable=False)
        remove(partial)


def _paths(prefix: Path) -> list[Path]:
    return [bin_path(prefix), idx_path(prefix), provenance_path(prefix)]


def _recognise(prefixes: Sequence[Path], inputs: Sequence[Index]) -> dict[str, str]:
    """Return the files of these datasets, for a folder of an earlier release or a copy of one.

    A file has its digest if it is known to be ours and unchanged. The others get none, so they are
    set aside and not deleted. What is no whole dataset is the user's, and is left out.
    """
    files, first = {}, 0
    for prefix in prefixes:
        try:
            index, sidecar = read_index(prefix), read_provenance(prefix)
        except InputError:
            continue
        if sidecar and sidecar.digest:
            ours = fingerprint_file(bin_path(prefix)) == sidecar.digest
        else:
            copied = _is_copy(index, inputs[0], first)
            ours = bool(sidecar) if copied is None else copied
        first += index.sequences
        for file in _paths(prefix)[: 3 if sidecar else 2]:
            files[file.name] = fingerprint_file(file) if ours else ""
    return files


def _is_copy(shard: Index, source: Index, first: int) -> bool | None:
    """Tell whether `shard` has the tokens of `source` from its sequence `first` on.

    None means that not even their lengths agree, so that it was cut from something else.
    """

    def same(ours: Column, theirs: Column, start: int) -> bool:
        pairs = zip(blocks(ours), blocks(theirs, start, start + len(ours)), strict=True)
        return all(one.tobytes() == other.tobytes() for one, other in pairs)

    if shard.dtype != source.dtype or not same(shard.lengths, source.lengths, first):
        return None
    data = [Column(bin_path(one.prefix), 0, one.dtype, one.tokens) for one in (shard, source)]
    return same(data[0], data[1], source.offset(first) // source.dtype.itemsize)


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
