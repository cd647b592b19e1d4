"""The figures of 06_lora_probe, and what its numbers allow one to say."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from nawah_lib.comparison import plot_curves
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.figures import COLOURS, new_figure, series_style
from nawah_lib.runs.machine import format_bytes
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.privacy import public
from nawah_lib.verdicts import Estimate

_LEAST_CHANGE = 0.01  # Nats a token. A smaller change is no finding, however steady it is.


def plot_gradients(table: pd.DataFrame) -> Figure:
    """Show that the gradient is alive at every block."""
    figure, axes = new_figure(size=(6.4, 3.4))
    for index, (mode, rows) in enumerate(table.groupby("mode")):
        # Fresh adapters give both modes the same curve, so one marker fits inside the other.
        look = {"markersize": 7, "fillstyle": "none"} if index == 0 else {"markersize": 2.5}
        label = f"{mode} probe"
        axes.plot(rows.block, rows.norm, linewidth=0.8, label=label, **series_style(index), **look)
    axes.set_title("The gradient on its way back, from right to left")
    axes.set(xlabel="Block", ylabel="Norm at the block's output")
    if table.norm.max() > 30 * table.norm.min():
        axes.set_yscale("log")
    else:  # From zero, or a slight decay would look like a vanishing gradient.
        axes.set_ylim(0, 1.15 * table.norm.max())
    axes.legend()
    return figure


def plot_loss(train: pd.DataFrame, held_out: pd.DataFrame) -> Figure:
    """Show the loss of each step, and on the held-out examples."""
    return plot_curves(train, held_out)


def plot_memory(table: pd.DataFrame) -> Figure:
    """Show what the weights take as they are stored, and expanded."""
    figure, axes = new_figure(size=(6.4, 3.6))
    forms = {"packed": "Packed", "bfloat16": "Dense, bfloat16", "float32": "Dense, float32"}
    for index, (form, label) in enumerate(forms.items()):
        sizes, places = table[f"{form}_bytes"], table.index + 0.28 * (index - 1)
        look = {"color": COLOURS[index], "hatch": ("", "//", "..")[index], "edgecolor": "white"}
        bars = axes.barh(places, sizes / 2**30, 0.28, label=label, **look)
        axes.bar_label(bars, [format_bytes(size) for size in sizes], padding=3, fontsize=8)
    axes.set_yticks(table.index, table.model)
    axes.invert_yaxis()
    axes.set(title="Memory for the weights", xlabel="GiB (logarithmic)", xscale="log")
    axes.set_xlim(table.packed_bytes.min() / 2**32, table.float32_bytes.max() / 2**27)
    axes.grid(False, axis="y")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def conclusion(result: Manifest) -> str:
    """Answer the question of 06_lora_probe in one sentence, and then give the numbers."""
    metrics = result.metrics
    what = "a packed model with random weights" if metrics["stand_in"] else "the packed model"
    reached = f"the training signal crossed all of {what}"
    answer = {
        -1: f"Yes: {reached}, and training improved its predictions of unseen text.",
        0: f"Yes, in part: {reached}, but this run shows no clear gain on unseen text.",
        1: f"Yes, in part: {reached}, but training worsened its predictions of unseen text.",
    }
    sentences = [
        answer[_direction(metrics)],
        f"Probes passed: {' and '.join(metrics['probe_loss'])}.",
        f"{metrics['steps']:,} steps trained {metrics['trainable_parameters']:,} parameters, "
        f"through {metrics['size']['weights']:,} frozen weights.",
        *loss_verdict(metrics),
        f"The adapter is {public(result.folder.parent)}/{result.stage}/adapter.gguf",
    ]
    return "\n".join(sentences)


def chat_conclusion(result: Manifest) -> str:
    """Say in one sentence whether a fine-tune helped, and then give the numbers."""
    answer = {
        -1: "Yes: with the adapter, the model predicts unseen answers better.",
        0: "Inconclusive: this run shows no clear change in the predictions of unseen answers.",
        1: "No: with the adapter, the model predicts unseen answers worse.",
    }
    return "\n".join([answer[_direction(result.metrics)], *loss_verdict(result.metrics)])


def _direction(metrics: Mapping[str, Any]) -> int:
    """Return the sign of the change in held-out loss, or 0 if there is no finding."""
    change = metrics.get("held_out_change")
    return Estimate(**change).sign if change and abs(change["value"]) >= _LEAST_CHANGE else 0


def finetune_summary(result: Manifest) -> str:
    """Return what `nawah finetune` prints at its end. This quotes the data, so do not store it."""
    samples = read_csv(result.folder / "samples.csv", dtype=str).fillna("").to_dict("records")
    form = "Prompt: {prompt!r}\n  before: {before!r}\n  after:  {after!r}"
    adapter = f"The adapter is {result.folder / 'adapter.gguf'}"
    return "\n".join([*map(form.format_map, samples), *loss_verdict(result.metrics), adapter])


def loss_verdict(metrics: Mapping[str, Any]) -> list[str]:
    """Say whether this adapter changed the held-out loss, and how much of that text leaked."""
    remarks = metrics.get("held_out_remarks", [])
    before, after = metrics["held_out_loss_before"], metrics["held_out_loss_after"]
    if after is None or not metrics["steps"]:
        return remarks
    values = f"from {before:.3f} to {after:.3f}"
    if not metrics.get("held_out_change"):
        return [f"The held-out loss went {values}. One sequence gives no finding.", *remarks]
    change = Estimate(**metrics["held_out_change"])
    shown = _direction(metrics)
    verb = {-1: "fell", 0: "went", 1: "rose"}[shown]
    verdict = (
        f"The held-out loss {verb} {values}{'' if shown else ': inconclusive'}. This "
        f"adapter's change is {change:+.3f} nats a token, with its 95% interval over "
        f"{metrics['held_out_sequences']:,} sequences."
    )
    return [verdict, *remarks]
