"""One stage of several runs side by side: what differs in its making, its figures and curves."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pandas as pd

from nawah_lib.comparison import plot_curves
from nawah_lib.pipeline.report.sharing import shown_parameters
from nawah_lib.pipeline.study import libraries, why_losses_differ
from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import language_name, png_bytes
from nawah_lib.runs.manifest import Manifest, makers
from nawah_lib.runs.privacy import public

Manifests = Mapping[str, Manifest]
"""One stage in each run that has it, by the run's label."""


def sentences(runs: Manifests, with_examples: bool) -> Iterator[str]:
    """Yield a sentence for each thing that was chosen otherwise, but none for what follows."""
    settings = _varying(runs, Manifest.as_used)
    shown = {run: shown_parameters(m.stage, m.as_used(), with_examples) for run, m in runs.items()}
    for name in [name for name in settings if name != "profile"]:
        yield f"{name} is {_in_each({run: values.get(name) for run, values in shown.items()})}."
    if not settings.keys() & {"recipe", "recipe_options", "learning_rate", "teacher"}:
        for name, values in _varying(runs, lambda one: public(one.resolved)).items():
            if None not in values.values():
                yield f"{name} is {_in_each(values)}."
    for name in _varying(runs, _given_inputs):
        yield f"The input {public(name)} has other content."
    for name, values in _varying(runs, lambda one: one.functions).items():
        own = {run: json.dumps(value) for run, value in values.items() if value is not None}
        unlike = ", and not the same one" if len(set(own.values())) > 1 else ""
        yield f"The function {name} is the author's own in {listed(own)}{unlike}."
    for name, values in _varying(runs, lambda one: one.versions).items():
        yield f"{name} is version {_in_each(values)}."
    if _varying(runs, lambda one: {"code": libraries(one)}):
        yield "Nawah's own code was not the same."


def _varying(
    runs: Manifests, read: Callable[[Manifest], Mapping[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Return each name whose value is not the same in all runs, with each run's value."""
    records = {label: read(manifest) for label, manifest in runs.items()}
    names = dict.fromkeys(name for record in records.values() for name in record)
    table = {name: {run: record.get(name) for run, record in records.items()} for name in names}
    return {name: row for name, row in table.items() if len(set(map(json.dumps, row.values()))) > 1}


def _in_each(values: Mapping[str, Any]) -> str:
    def said(value: Any) -> str:
        if value is None or value == "":
            return "unset"
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    return listed(f"{said(value)} in {run}" for run, value in values.items())


def _given_inputs(manifest: Manifest) -> dict[str, str]:
    """Return the fingerprints of the inputs that no stage of the same run wrote."""
    return {
        name: one["fingerprint"]
        for name, one in manifest.inputs.items()
        if not any(m.folder.parent == manifest.folder.parent for m in makers(manifest, name))
    }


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
    """Overlay the runs' held-out losses, in a picture for each language, if they compare."""
    found = {run: m.table("eval") for run, m in runs.items() if (m.folder / "eval.csv").is_file()}
    if len(found) < 2 or why_losses_differ(list(runs.values())):
        return []
    table = pd.concat([one.assign(run=run) for run, one in found.items()])
    table = table.assign(language=table.get("language", ""))
    pictures = []
    for language, rows in table.groupby("language", sort=False):
        name = ", ".join(filter(None, ["Held-out loss", language_name(str(language))]))
        figure = plot_curves(None, rows, {"loss": f"{name} (nats per token)"}, by="run")
        pictures.append((f"{name}, on the same text in each run.", png_bytes(figure)))
    return pictures
