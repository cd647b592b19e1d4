"""Split a Megatron dataset into shards and merge datasets, in place of what was there before."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nawah_lib.bins.copying import PlannedDataset, write_datasets
from nawah_lib.bins.cuts import SequenceRange, SplitOptions, plan_shards
from nawah_lib.bins.index import DocumentEnds, Index, bin_path, idx_path, read_index
from nawah_lib.bins.names import Names, as_prefix, find_datasets, natural_order, shards_of
from nawah_lib.bins.records import (
    MERGED_SET,
    SHARD_SET,
    Records,
    dataset_files,
    has_sidecar,
    provenance_path,
    read_provenance,
)
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.files import RECORDS, explain_disk_errors, folder_lock, remove
from nawah_lib.runs.fingerprint import file_state, fingerprint_value
from nawah_lib.runs.machine import GIB
from nawah_lib.runs.publish import finish_publishing, publish_files, refuse_inputs, written


def plan_split(
    index: Index, name: str, options: SplitOptions, cuts: Sequence[int] | None = None
) -> list[PlannedDataset]:
    """Return the shards `name_000`, `name_001`, ... of a dataset, without writing them."""
    if options.multimodal:
        index.require_modes()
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
    return [PlannedDataset(f"{name}_{n:03d}", [part], tokenizer) for n, part in enumerate(parts)]


def split_dataset(
    prefix: str | Path, folder: str | Path, options: SplitOptions, mend: DocumentEnds | None = None
) -> list[PlannedDataset]:
    """Write the shards of `prefix` into `folder`, in place of earlier ones of the same name."""
    index = read_index(as_prefix(prefix), mend)
    stem = Path(folder).expanduser() / (options.output_prefix or "split")
    shards = plan_split(index, stem.name, options)
    _publish(shards, [index.prefix], stem, is_split=True)
    return shards


def merge_datasets(
    prefixes: Names,
    target: str | Path,
    *,
    multimodal: bool = False,
    mend: DocumentEnds | None = None,
) -> PlannedDataset:
    """Write the datasets that `prefixes` name, in order, as the one dataset `target`."""
    if str(target).endswith("/") or Path(target).name in ("", ".."):
        raise InputError(f"{target}: --output-prefix needs a name after the folder.")
    target, sources = Path(target).expanduser(), find_datasets(prefixes)
    stems = {str(prefix).rpartition("_")[0] for prefix in sources}
    if len(stems) == 1 and len(set(sources)) == len(sources) > 1000:
        sources = natural_order(sources)  # A shell puts split_1000 before split_101.
    indexes = [read_index(prefix, mend) for prefix in sources]
    if not any(index.nbytes for index in indexes):
        raise InputError("No dataset given holds a token. Check the inputs.")
    for index in indexes if multimodal else ():
        index.require_modes()
    _refuse_mixed("token types", {one.dtype: one.prefix for one in indexes})
    _refuse_mixed("modes", {bool(one.modes): one.prefix for one in indexes if one.sequences})
    makers = {getattr(read_provenance(prefix), "tokenizer", ""): prefix for prefix in sources}
    unknown = makers.pop("", None)
    _refuse_mixed("tokenizers", makers)
    if makers and unknown:
        warn(f"{unknown} does not record its tokenizer, so the merged dataset records none.")
    parts = [SequenceRange.whole(index) for index in indexes if index.documents]
    parts[:-1] = [replace(part, continued=part.index.ends_inside) for part in parts[:-1]]
    merged = PlannedDataset(target.name, parts, None if unknown else next(iter(makers)))
    _publish([merged], sources, target, is_split=False)
    return merged


def _refuse_mixed(what: str, datasets: dict[Any, Path]) -> None:
    if len(datasets) > 1:
        one, other, *_ = datasets.values()
        raise InputError(f"{one} and {other} have different {what}. Merge datasets that are alike.")


def _publish(
    datasets: Sequence[PlannedDataset], sources: Sequence[Path], stem: Path, is_split: bool
) -> None:
    """Write `datasets` aside, and only then put them in place of the earlier ones of `stem`."""
    folder, name = stem.parent, (SHARD_SET if is_split else MERGED_SET).format(stem.name)
    inputs = [file for prefix in sources for file in dataset_files(prefix)]
    with folder_lock(stem), explain_disk_errors(folder):
        finish_publishing(folder)
        ours = written(folder, name)
        old = [folder / file for file in sorted(ours) if Path(file).name == file]
        earlier = shards_of(stem).values() if is_split else [stem]
        old += [file for prefix in earlier for file in dataset_files(prefix)]
        new = [path(folder / one.name) for one in datasets for path in (bin_path, idx_path)]
        for file in dict.fromkeys([*old, *new]):
            refuse_inputs(file, inputs)
        for prefix in (folder / one.name for one in datasets if one.tokenizer is not None):
            if (file := provenance_path(prefix)).exists() and not has_sidecar(prefix):
                raise InputError(
                    f"{file}: it is not Nawah's, and the dataset's sidecar needs that name. "
                    "Choose another --output-prefix, or move the file."
                )
        records, state = Records(), list(map(file_state, inputs))
        for prefix in dict.fromkeys(sources):
            records.check(prefix)  # Or the copy's own digest would vouch for the damage.

        plan = [(one.name, one.counts()) for one in datasets]
        aside = folder / RECORDS / f"{name}.partial"
        (work := aside / fingerprint_value([state, plan])).mkdir(parents=True, exist_ok=True)
        for stale in set(aside.iterdir()) - {work}:
            remove(stale)
        digests = write_datasets(datasets, work, is_split)
        if list(map(file_state, inputs)) != state:
            raise InputError(f"{sources[0]}: an input changed during the copy. Run again.")

        # An index comes last, so that no other program takes a part of a dataset for the whole.
        order = sorted(digests, key=lambda one: (one.endswith(".idx"), one.endswith(".bin")))
        replaced = {one: ours.get(one, "") for one in [*(file.name for file in old), *digests]}
        publish_files(work, folder, name, {one: digests[one] for one in order}, replaced)
        remove(aside)
