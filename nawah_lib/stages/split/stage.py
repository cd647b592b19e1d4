"""03_split: cut the token bins into shards, and read each back through megatron-core."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from nawah_lib.bins.copying import PlannedDataset, partial_path, write_partials
from nawah_lib.bins.index import Column, Index, bin_path, idx_path, read_index
from nawah_lib.bins.shards import plan_split
from nawah_lib.bins.tokens import Records, as_prefix, is_provenance, provenance_path
from nawah_lib.bins.verify import megatron_reader, read_back
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import Progress, say
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.figures import COLOURS, language_name, new_panels, plain, save_figure
from nawah_lib.runs.fingerprint import remember
from nawah_lib.runs.manifest import Manifest, memo_folder, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.split.settings import SplitSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ["dataset", "shard", "sequences", "documents", "tokens", "bytes"]


def _sources(settings: SplitSettings) -> dict[str, Path]:
    """Return what the shards' names start with -> the prefix of the dataset to split."""
    if settings.input_prefix:
        return {settings.output_prefix or "split": as_prefix(settings.input_prefix)}
    folder = Path(settings.run_dir) / "02_bins"
    if not (bins := read_manifest(folder)):
        raise InputError(f"{folder}: no finished bins. Run 02_bins first, or give input_prefix.")
    lead = f"{settings.output_prefix}_" if settings.output_prefix else ""
    languages = [name.removesuffix(".idx") for name in bins.outputs if name.endswith(".idx")]
    return {lead + language: folder / language for language in languages}


def open_inputs(settings: SplitSettings) -> dict[str, Index]:
    """Return the checked index of each dataset that is to be split, by the dataset's name."""
    return {prefix.name: read_index(prefix) for prefix in _sources(settings).values()}


def _plan(settings: SplitSettings, indexes: Mapping[str, Index]) -> list[PlannedDataset]:
    for dataset in settings.cuts.keys() - indexes.keys():
        raise InputError(f"Parameter cuts names {dataset!r}. {nearest(dataset, indexes)}")
    return [
        shard
        for name, prefix in _sources(settings).items()
        for shard in plan_split(
            indexes[prefix.name], name, settings, settings.cuts.get(prefix.name)
        )
    ]


def _table(shards: Sequence[PlannedDataset]) -> pd.DataFrame:
    rows = [{"dataset": one.parts[0].index.prefix.name, **one.summary()} for one in shards]
    return pd.DataFrame(rows, columns=COLUMNS)


def planned_shards(settings: SplitSettings) -> pd.DataFrame:
    """Return the rows that `shards.csv` would get, and write nothing.

    `cut` is the item at which each shard starts, as the parameter `cuts` counts it.
    """
    table = _table(_plan(settings, open_inputs(settings)))
    items = "documents" if settings.split_by_documents else "sequences"
    table.insert(2, "cut", table.groupby("dataset")[items].cumsum() - table[items])
    return table


def split_bins(settings: SplitSettings) -> Manifest:
    """Write the shards, `shards.csv` and `shards.png`."""
    sources = _sources(settings)
    indexes = open_inputs(settings)
    inputs: dict[str, list[Path]] = {}
    for name, prefix in sources.items():
        files = [bin_path(prefix), idx_path(prefix)]
        if any(file.resolve().is_relative_to(settings.folder.resolve()) for file in files):
            raise InputError(
                f"{prefix}: the output would overwrite its input, which lies in "
                f"{settings.folder}. Choose another run_dir."
            )
        inputs[f"bins {name}"] = [*files, *filter(is_provenance, [provenance_path(prefix)])]
    if not settings.input_prefix:  # so that a language added to 02_bins shows as a change
        inputs["languages"] = [Path(settings.run_dir) / "02_bins" / "*.idx"]

    with open_stage(settings, inputs) as stage:
        if stage.finished:
            return stage.manifest
        shards = _plan(settings, indexes)
        memo = memo_folder(Path(settings.run_dir))
        records = Records(memo)
        for prefix in sources.values():
            records.check_digest(prefix)
        digests = write_partials(shards, stage.scratch)
        _read_all_back(shards, stage)
        table = _table(shards)
        write_csv(stage.out / "shards.csv", table)
        save_figure(plot_shards(table), stage.out / "shards.png")
        for name, digest in digests.items():
            partial_path(stage.scratch, name).unlink(missing_ok=True)  # It touches its link.
            remember(stage.out / name, digest, memo)
        return stage.finish(_metrics(table), durable=False)


def _read_all_back(shards: Sequence[PlannedDataset], stage: Stage) -> None:
    """Give the partial files their names in `stage.out`, and have megatron-core read them there."""
    say(f"Reading {len(shards):,} shards back through megatron-core.")
    megatron_reader()  # first, or its import would count in the time estimate
    with Progress("Reading back", len(shards), "shards") as progress:
        for shard in shards:
            partials = {
                end: partial_path(stage.scratch, shard.name + end) for end in shard.suffixes
            }
            for suffix, file in partials.items():
                target = stage.out / f"{shard.name}{suffix}"
                try:
                    target.hardlink_to(file)  # the partial file stays, for a run that ends early
                except OSError:
                    file.replace(target)
            try:
                read_back(stage.out / shard.name, shard.parts[0])
            except InputError:
                for file in partials.values():
                    file.unlink(missing_ok=True)
                raise
            progress.advance()


def _metrics(table: pd.DataFrame) -> dict[str, Any]:
    sizes = table.groupby("dataset").tokens
    spread = float((sizes.max() / sizes.mean()).max()) if len(table) else None
    tokens = int(table.tokens.sum())
    headline: dict[str, float] = {"Shards": len(table), "Tokens in shards": tokens}
    if spread:
        headline["Largest shard / mean"] = round(spread, 3)
    return {
        "shards": len(table),
        "tokens": tokens,
        "largest_over_mean": spread,
        "headline": headline,
    }


def plot_shards(table: pd.DataFrame) -> "Figure":
    """Show the tokens in each shard beside their mean, one panel for each dataset."""
    from matplotlib.ticker import EngFormatter, MaxNLocator

    datasets = list(table.groupby("dataset", sort=False))
    figure, axes = new_panels(max(len(datasets), 1), sharey=True)
    for place, (name, rows) in enumerate(datasets):
        panel = axes[place]
        panel.bar(range(len(rows)), rows.tokens, color=COLOURS[place % len(COLOURS)])
        panel.axhline(rows.tokens.mean(), color="black", linestyle="--", linewidth=1, label="Mean")
        panel.set(title=plain(language_name(str(name))), xlabel="Shard")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        panel.grid(False, axis="x")
    for panel in axes:
        panel.set(ylabel="Tokens" if panel.get_subplotspec().is_first_col() else "")
    axes[0].yaxis.set_major_formatter(EngFormatter(sep=""))
    if datasets:
        handles, labels = axes[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside right upper", frameon=False)
    else:
        axes[0].set(title="The dataset is empty: no shards")
    return figure


def preview(settings: SplitSettings, sequences: int = 3) -> pd.DataFrame:
    """Return the index entries and the first ids of each input's first sequences."""
    rows = []
    for name, index in open_inputs(settings).items():
        for place, length in enumerate(index.lengths[:sequences].tolist()):
            offset = index.offset(place)
            ids = Column(bin_path(index.prefix), offset, index.dtype, length)[:6].tolist()
            rows.append((name, index.dtype.name, place, length, offset, ids))
    return pd.DataFrame(rows, columns=["dataset", "type", "sequence", "length", "offset", "starts"])


def conclusion(result: Manifest) -> str:
    """Say in words what a finished split shows."""
    metrics = result.metrics
    if not metrics["shards"]:
        return "The input holds no tokens, so there are no shards."
    return (
        f"megatron-core read all {metrics['tokens']:,} tokens back unchanged from "
        f"{metrics['shards']:,} shards. The largest shard holds "
        f"{metrics['largest_over_mean']:.2f} times the mean of its dataset."
    )
