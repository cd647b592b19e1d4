"""Several runs side by side: what differs in their making, their metrics and their curves."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nawah_lib.pipeline.executed import Status
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.figures import language_name, new_figure, plain, png_bytes, series_style
from nawah_lib.runs.manifest import Manifest

if TYPE_CHECKING:
    import pandas as pd

ABSENT = "–"
Manifests = Mapping[str, Manifest | None]
"""One stage in each run, by the run's label."""


@dataclass(frozen=True)
class Row:
    """One value in each run."""

    name: str
    values: list[Any]


@dataclass(frozen=True)
class StageComparison:
    """One stage of several runs."""

    name: str
    differences: list[Row]
    headlines: list[Row]
    other_metrics: list[Row]
    curves: list[tuple[str, bytes]]  # Each picture's description and PNG


def compare_runs(runs: Mapping[str, Sequence[Status]]) -> list[StageComparison]:
    """Compare the runs (label -> its stages), stage by stage."""
    compared = []
    for stages in zip(*runs.values(), strict=True):
        found = {label: stage.manifest for label, stage in zip(runs, stages, strict=True)}
        parts = _differences(found), _headlines(found), _other_metrics(found), _curves(found)
        compared.append(StageComparison(stages[0].stage, *parts))
    return compared


def _rows(runs: Manifests, read: Callable[[Manifest], Mapping[str, Any]]) -> list[Row]:
    records = [read(manifest) if manifest else {} for manifest in runs.values()]
    names = dict.fromkeys(name for record in records for name in record)
    return [Row(name, [record.get(name, ABSENT) for record in records]) for name in names]


def _differences(runs: Manifests) -> list[Row]:
    """Return the settings, inputs and versions that differ among the runs that have the stage."""

    def making(manifest: Manifest) -> dict[str, Any]:
        return {
            **manifest.as_used(),
            **{f"input {name}": one["fingerprint"][:12] for name, one in manifest.inputs.items()},
            **{f"version of {name}": version for name, version in manifest.versions.items()},
            "git commit": (manifest.git_commit or "")[:12],
        }

    present = [index for index, manifest in enumerate(runs.values()) if manifest]
    rows = _rows(runs, making)
    return [row for row in rows if len({json.dumps(row.values[index]) for index in present}) > 1]


def _headlines(runs: Manifests) -> list[Row]:
    """Return each run's headline figures."""
    return _rows(runs, lambda manifest: manifest.metrics.get("headline", {}))


def _other_metrics(runs: Manifests) -> list[Row]:
    """Return the rest of each run's metrics, and the time that it took."""

    def rest(manifest: Manifest) -> dict[str, Any]:
        metrics = {k: v for k, v in manifest.metrics.items() if k not in ("headline", "figure")}
        return {**flat_metrics(metrics), "seconds for the stage": manifest.seconds}

    return _rows(runs, rest)


def flat_metrics(metrics: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the single values in nested metrics, under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        if isinstance(value, Mapping):
            flat |= flat_metrics(value, f"{prefix}{name}.")
        elif not isinstance(value, list):
            flat[f"{prefix}{name}"] = value
    return flat


def _curves(runs: Manifests) -> list[tuple[str, bytes]]:
    """Overlay the runs in one picture for each loss curve; return descriptions and PNGs."""
    panels: dict[str, dict[str, pd.Series]] = {}
    for label, manifest in runs.items():
        for title, losses in _loss_curves(manifest) if manifest else ():
            panels.setdefault(title, {})[label] = losses
    return [(title, _overlay(title, lines, list(runs))) for title, lines in panels.items()]


def _loss_curves(manifest: Manifest) -> Iterator[tuple[str, "pd.Series"]]:
    """A curve is a CSV with `step` and `loss`, cut by its text columns. Seeds are averaged."""
    for name in manifest.outputs:
        path = manifest.folder / name
        if not name.endswith(".csv") or "/" in name or not path.is_file():
            continue
        table = read_csv(path)
        if not {"step", "loss"} <= set(table.columns):
            continue
        keys = [column for column, kind in table.dtypes.items() if kind.kind in "Ob"]
        for key, rows in table.groupby(keys, sort=False) if keys else [((), table)]:
            parts = [
                language_name(value) if column == "language" else f"{column} {value}"
                for column, value in zip(keys, key, strict=True)
            ]
            yield ", ".join([name, *parts]), rows.groupby("step")["loss"].mean()


def _overlay(title: str, lines: Mapping[str, "pd.Series"], labels: Sequence[str]) -> bytes:
    figure, axes = new_figure()
    for label, losses in lines.items():
        style = series_style(labels.index(label))  # A run keeps its colour in every picture.
        axes.plot(losses.index, losses, markevery=max(1, len(losses) // 10), **style)
    axes.set(title=plain(title), xlabel="Step", ylabel="Loss (nats per token)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(axes.lines, [plain(label) for label in lines])
    return png_bytes(figure)
