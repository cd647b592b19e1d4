"""One stage of several runs side by side: what differs in its making, its figures and curves."""

import json
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.pipeline.project import settings_class
from nawah_lib.pipeline.report.sharing import shown_parameters
from nawah_lib.pipeline.study import libraries, why_losses_differ
from nawah_lib.runs.figures import png_bytes
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest, makers
from nawah_lib.runs.privacy import public
from nawah_lib.stages.pretrain.results import plot_runs

Manifests = Mapping[str, Manifest]
"""One stage in each run that has it, by the run's label."""

_OF_RECIPE = {"recipe", "recipe_options", "learning_rate", "teacher"}
_RESOLVED = "What a name among the settings stood for"


def choices(
    runs: Manifests, told: Collection[Path], with_examples: bool
) -> dict[tuple[str, str], dict[str, Any]]:
    """Return the name and help of each thing that was chosen otherwise, with each run's value.

    What only follows from another choice is left out, as are the inputs from the stages `told`.
    """
    table: dict[tuple[str, str], dict[str, Any]] = {}
    for label, manifest in runs.items():
        for name, meaning, shown, value in _choices(manifest, told, with_examples):
            table.setdefault((name, meaning), {})[label] = json.dumps(value), shown
    rows = {key: [row.get(run, ("null", None)) for run in runs] for key, row in table.items()}
    rows = {key: row for key, row in rows.items() if len({value for value, _ in row}) > 1}
    follows = any(name in _OF_RECIPE for name, _ in rows)
    return {
        key: {run: shown for run, (_, shown) in zip(runs, row, strict=True)}
        for key, row in rows.items()
        # An earlier release resolved fewer names.
        if key[1] != _RESOLVED or not (follows or len(table[key]) < len(runs))
    }


def _choices(made: Manifest, told: Collection[Path], with_examples: bool) -> Iterator[tuple]:
    """Yield each choice's name, its help, what is shown of it, and what identifies it."""
    kind, values = settings_class(made.stage), made.as_used()
    helps = {name: field.description or "" for name, field in kind.fields().items()}
    for name, shown in shown_parameters(made.stage, values, with_examples).items():
        if name not in {"profile", *kind.located, *kind.operational}:
            yield name, helps.get(name, "A parameter of the author's own"), shown, values[name]
    for name, value in public(made.resolved).items():
        yield from [(name, _RESOLVED, value, value)] * (name not in values)
    for name, one in made.inputs.items():
        if one["files"] and not any(maker.folder in told for maker in makers(made, name)):
            shown = f"{', '.join(public(one['patterns']))} ({one['fingerprint'][:8]})"
            yield public(name), "An input, with its content's digest", shown, one["fingerprint"]
    for name, parts in made.functions.items():
        yield name, "A function of the author's own, by digest", fingerprint_value(parts)[:8], parts
    if patches := made.dry_step.get("patches"):
        shown = f"{patches} (loss {made.dry_step['loss']:.4g} in a dry step)"
        yield "patches", "Methods of a class that the author replaced", shown, shown
    for name, version in made.versions.items():
        yield name, "Its version", version, version
    yield "Nawah", "The digest of its code", fingerprint_value(libraries(made))[:8], libraries(made)


def headlines(runs: Manifests) -> dict[str, dict[str, Any]]:
    """Return each headline figure's value in each run, without losses that do not compare."""
    table: dict[str, dict[str, Any]] = {}
    without_losses = len(runs) > 1 and why_losses_differ(list(runs.values()))
    for label, one in runs.items():
        own = {
            **public(one.metrics.get("headline", {})),
            "Seconds for the stage": round(one.seconds),
        }
        for name, value in own.items():
            if not (without_losses and name.startswith("Held-out")):
                table.setdefault(name, {})[label] = value
    return table


def curves(runs: Manifests) -> list[tuple[str, bytes]]:
    """Return a picture of the runs' held-out losses, with its caption, if they compare."""
    found = {run: m.table("eval") for run, m in runs.items() if (m.folder / "eval.csv").is_file()}
    table = pd.DataFrame([{"run": run, **row} for run in found for _, row in found[run].iterrows()])
    if len(found) < 2 or table.empty or why_losses_differ(list(runs.values())):
        return []
    figure = plot_runs(table.assign(language=table.get("language", "")))
    return [("Held-out loss, on the same text in each run.", png_bytes(figure))]
