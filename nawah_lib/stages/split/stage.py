"""03_split: split the token bins into shards, and read each back through megatron-core."""

from pathlib import Path

import pandas as pd

from nawah_lib.bins.copying import PlannedDataset, write_datasets
from nawah_lib.bins.index import Index, read_index
from nawah_lib.bins.megatron import read_back
from nawah_lib.bins.records import Records
from nawah_lib.bins.shards import plan_split
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.errors import InputError, nearest
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.manifest import Manifest, memo_folder
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.defaults import keep_earlier_defaults
from nawah_lib.stages.split.results import conclusion, plot_shards, split_metrics
from nawah_lib.stages.split.settings import SplitSettings

__all__ = ["conclusion", "open_inputs", "planned_shards", "plot_shards", "preview", "split_bins"]

COLUMNS = ["dataset", "shard", "sequences", "documents", "tokens", "bytes"]


def open_inputs(settings: SplitSettings) -> dict[str, Index]:
    """Return the checked index of each dataset that is to be split, by the dataset's name."""
    return {prefix.name: read_index(prefix) for prefix in settings.source_prefixes().values()}


def preview(settings: SplitSettings, sequences: int = 3) -> pd.DataFrame:
    """Return the index entries and the first ids of each input's first sequences."""
    rows = [
        (name, index.dtype.name, n, length, index.offset(n), index.data(n, n + 1)[:6].tolist())
        for name, index in open_inputs(settings).items()
        for n, length in enumerate(index.lengths[:sequences].tolist())
    ]
    return pd.DataFrame(rows, columns=["dataset", "type", "sequence", "length", "offset", "starts"])


def _plan(settings: SplitSettings) -> dict[str, list[PlannedDataset]]:
    """Return each dataset's shards."""
    indexes, settings = open_inputs(settings), settings.replace(**settings.resolved())
    for dataset in settings.cuts.keys() - indexes.keys():
        raise InputError(f"Parameter cuts names {dataset!r}. {nearest(dataset, indexes)}")
    return {
        one.name: plan_split(indexes[one.name], stem, settings, settings.cuts.get(one.name))
        for stem, one in settings.source_prefixes().items()
    }


def _table(plan: dict[str, list[PlannedDataset]]) -> pd.DataFrame:
    rows = [(name, one.name, *one.counts().values()) for name in plan for one in plan[name]]
    return pd.DataFrame(rows, columns=COLUMNS)


def planned_shards(settings: SplitSettings) -> pd.DataFrame:
    """Return the rows that `shards.csv` would get, and write nothing.

    `cut` is the item at which each shard starts, as the parameter `cuts` counts it.
    """
    table = _table(_plan(settings))
    items = "documents" if settings.by_documents else "sequences"
    table.insert(2, "cut", table.groupby("dataset")[items].cumsum() - table[items])
    return table


def split_bins(settings: SplitSettings) -> Manifest:
    """Write the shards, `shards.csv` and `shards.png`. An interrupted run keeps finished shards."""
    settings.check()
    with open_stage(settings, settings.inputs()) as stage:
        if stage.finished:
            return stage.manifest
        earlier = keep_earlier_defaults(stage)
        settings = settings.replace(**stage.settings.resolved())
        plan, records = _plan(settings), Records(memo_folder(Path(settings.run_dir)))
        for prefix in settings.source_prefixes().values():
            records.check(prefix)
        digests: dict[str, str] = {}
        for shards in plan.values():
            digests |= write_datasets(shards, stage.scratch, is_split=True)
            read_back(shards, stage.scratch)
        table = _table(plan)
        write_csv(stage.out / "shards.csv", table)
        save_figure(plot_shards(table), stage.out / "shards.png")
        for name in digests:
            (stage.scratch / name).replace(stage.out / name)
        return stage.finish(split_metrics(table) | earlier, durable=False, known=digests)
