"""Several runs side by side: what differs in their making, and which is better."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nawah_lib.pipeline.executed import Status
from nawah_lib.pipeline.report.findings import STORIES
from nawah_lib.runs.display import listed
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import language_name, new_figure, plain, png_bytes, series_style
from nawah_lib.runs.manifest import Manifest, makers

if TYPE_CHECKING:
    import pandas as pd

    from nawah_lib.pipeline.study import Study

ABSENT = "–"
MODEL = "04_pretrain"
Manifests = Mapping[str, Manifest]
"""One stage in each run that has it, by the run's label."""


@dataclass(frozen=True)
class Row:
    """One value in each run."""

    name: str
    values: list[Any]


@dataclass(frozen=True)
class StageComparison:
    """One stage of several runs."""

    name: str
    differences: list[str]
    metrics: list[Row]
    curves: list[tuple[str, bytes]]  # Each picture's caption and PNG


def compare_runs(runs: Mapping[str, Sequence[Status]]) -> list[StageComparison]:
    """Compare the runs (label -> its stages), stage by stage."""
    compared = []
    for stages in zip(*runs.values(), strict=True):
        pairs = zip(runs, stages, strict=True)
        found = {label: stage.manifest for label, stage in pairs if stage.manifest}
        alike = len(found) > 1 and not why_losses_differ(found)
        differences = [*_differences(found)]
        if 0 < len(found) < len(runs):
            differences.insert(0, f"Only {listed(found)} ran it.")
        metrics = _metrics(found, list(runs), alike or len(found) == 1)
        curves = _curves(found, list(runs)) if alike else []
        title = STORIES[stages[0].stage].title
        compared.append(StageComparison(title, differences, metrics, curves))
    return compared


def why_losses_differ(runs: Manifests) -> str:
    """Say why the held-out losses of one stage cannot be set side by side; "" if they can."""
    from nawah_lib.stages.pretrain.results import held_out_text

    def vary(read: Callable[[Manifest], Any]) -> bool:
        return len({json.dumps(read(one)) for one in runs.values()}) > 1

    if vary(lambda one: one.inputs.get("tokenizer", {}).get("fingerprint")):
        return "the runs have different tokenizers, and a loss is per token"
    if vary(lambda one: one.settings.get("init_from") or ""):
        return "the runs start from different models"
    if vary(lambda one: [held_out_text(one), one.settings.get("holdout_tokens")]):
        return "the runs held out different text; equal bins, seq_len and holdout_seed share it"
    if any(one.metrics.get("tokens") == 0 for one in runs.values()):
        return "not every run trained on masked tokens"
    return ""


def verdict(runs: Mapping[str, Sequence[Status]]) -> "tuple[list[str], Study | None]":
    """Say which run's pretrained model is better, or that nothing is shown and why."""
    from nawah_lib.pipeline import study

    stages = {label: one for label, own in runs.items() for one in own if one.stage == MODEL}
    models = {label: one.manifest for label, one in stages.items() if one.manifest}
    if len(models) < 2:
        return ["Nothing is shown: fewer than two of these runs have a pretrained model."], None

    def have(name: str) -> bool:
        return all(name in m.outputs and (m.folder / name).is_file() for m in models.values())

    no_loss, no_tasks = why_losses_differ(models), ""
    if not (no_loss or have("heldout.csv")):
        no_loss = "not every run kept its losses chunk by chunk"
    if not have("predictions.csv"):
        no_tasks = "not every run has its answers on labelled tasks"
    elif len({one.inputs["tasks"]["fingerprint"] for one in models.values()}) > 1:
        no_tasks = "the runs were scored on different tasks"
    arms = [study.Run(label, m.settings["seed"], m.folder.parent, m) for label, m in models.items()]
    found = None
    while not (found or (no_loss and no_tasks)):
        try:
            found = study.compare_runs(
                arms, arms[0].folder, by_loss=not no_loss, by_tasks=not no_tasks
            )
        except InputError:
            if no_tasks:
                raise
            no_tasks = "the runs were tested on different rows"
    lines = found.verdict.splitlines() if found else ["Nothing is shown about which is better."]
    reasons = {"Held-out losses": no_loss, "Scores on tasks": no_tasks}
    lines += [f"{what} are not compared: {why}." for what, why in reasons.items() if why]
    return lines, found


def _differences(runs: Manifests) -> Iterator[str]:
    """Yield a sentence for each thing that was chosen otherwise, but none for what follows."""
    for name, values in _varying(runs, Manifest.as_used):
        if name != "profile":
            yield f"{name} is {listed(f'{_said(v)} in {run}' for run, v in values.items())}."
    for name, _ in _varying(runs, _given_inputs):
        yield f"The input {name} has other content."
    for name, values in _varying(runs, lambda one: one.functions):
        own = [run for run, value in values.items() if value is not None]
        unlike = ", and not the same one" if len({values[run] for run in own}) > 1 else ""
        yield f"The function {name} is the author's own in {listed(own)}{unlike}."
    for name, values in _varying(runs, lambda one: one.versions):
        yield f"{name} is version {listed(f'{v} in {run}' for run, v in values.items())}."
    if any(_varying(runs, lambda one: {"code": [code["library"] for code in one.code]})):
        yield "Nawah's own code was not the same."


def _varying(
    runs: Manifests, read: Callable[[Manifest], Mapping[str, Any]]
) -> Iterator[tuple[str, dict[str, Any]]]:
    records = {label: read(manifest) for label, manifest in runs.items()}
    for name in dict.fromkeys(name for record in records.values() for name in record):
        values = {label: record.get(name) for label, record in records.items()}
        if len(set(map(json.dumps, values.values()))) > 1:
            yield name, values


def _said(value: Any) -> str:
    if value is None or value == "":
        return "unset"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _given_inputs(manifest: Manifest) -> dict[str, str]:
    """Return the fingerprints of the inputs that no stage of the same run wrote."""
    return {
        name: one["fingerprint"]
        for name, one in manifest.inputs.items()
        if not any(m.folder.parent == manifest.folder.parent for m in makers(manifest, name))
    }


def _metrics(runs: Manifests, labels: Sequence[str], with_losses: bool) -> list[Row]:
    """Return the runs' headline figures and times."""
    records = {
        label: {**one.metrics.get("headline", {}), "Seconds for the stage": round(one.seconds)}
        for label, one in runs.items()
    }
    names = dict.fromkeys(name for record in records.values() for name in record)
    return [
        Row(name, [records.get(label, {}).get(name, ABSENT) for label in labels])
        for name in names
        if with_losses or not name.startswith("Held-out")
    ]


def _curves(runs: Manifests, labels: Sequence[str]) -> list[tuple[str, bytes]]:
    """Overlay the runs' held-out losses, in a picture for each language."""
    panels: dict[str, dict[str, pd.Series]] = {}
    for label, manifest in runs.items():
        if not (manifest.folder / "eval.csv").is_file():
            continue
        table = manifest.table("eval")
        for key, rows in table.groupby(table.get("language", lambda _: ""), sort=False):
            title = ", ".join(filter(None, ["Held-out loss", language_name(str(key))]))
            panels.setdefault(title, {})[label] = rows.set_index("step").loss
    return [
        (f"{title}, on the same text in each run. Lower is better.", _overlay(title, lines, labels))
        for title, lines in panels.items()
    ]


def _overlay(title: str, lines: Mapping[str, "pd.Series"], labels: Sequence[str]) -> bytes:
    figure, axes = new_figure()
    for label, losses in lines.items():
        style = series_style(labels.index(label))  # A run keeps its colour in every picture.
        axes.plot(losses.index, losses, markevery=max(1, len(losses) // 10), **style)
    axes.set(title=plain(title), xlabel="Step", ylabel="Loss (nats per token)")
    axes.xaxis.get_major_locator().set_params(integer=True)
    axes.legend(axes.lines, [plain(label) for label in lines])
    return png_bytes(figure)
