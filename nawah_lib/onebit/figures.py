"""The figures of 06_lora_probe, each drawn from the CSV files beside it."""

from pathlib import Path

import numpy as np

from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.figures import COLOURS, new_figure, save_figure, series_style


def plot_gradients(folder: Path) -> None:
    """Show that the gradient is alive at every block."""
    figure, axes = new_figure(size=(6.4, 3.4))
    for index, (mode, rows) in enumerate(read_csv(folder / "gradients.csv").groupby("mode")):
        # Fresh adapters give both modes the same curve, so one marker fits inside the other.
        look = {"markersize": 7, "fillstyle": "none"} if index == 0 else {"markersize": 2.5}
        label = f"{mode} probe"
        axes.plot(rows.block, rows.norm, linewidth=0.8, label=label, **series_style(index), **look)
    norms = np.concatenate([line.get_ydata() for line in axes.lines])
    if norms.max() > 30 * norms.min():
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.15 * norms.max())
    axes.set(
        title="The gradient on its way back, from right to left",
        xlabel="Block",
        ylabel="Norm at the block's output",
    )
    axes.legend()
    save_figure(figure, folder / "gradients.png")


def plot_loss(folder: Path) -> None:
    """Show the loss of each step, and on the held-out examples."""
    figure, axes = new_figure(size=(6.4, 3.4))
    for index, (name, label) in enumerate([("train", "Training"), ("eval", "Held out")]):
        if len(rows := read_csv(folder / f"{name}.csv")):
            size = 6 if index else 2.5
            axes.plot(rows.step, rows.loss, label=label, markersize=size, **series_style(index))
    axes.set(title="Fine-tuning the adapter", xlabel="Step", ylabel="Loss (nats per token)")
    axes.locator_params(axis="x", integer=True)
    if axes.lines:
        axes.legend()
    save_figure(figure, folder / "loss.png")


def plot_memory(folder: Path) -> None:
    """Show what the weights take as they are stored, and expanded."""
    table = read_csv(folder / "memory.csv")
    figure, axes = new_figure(size=(6.4, 3.6))
    forms = {"packed": "Packed", "bfloat16": "Dense, bfloat16", "float32": "Dense, float32"}
    for index, (form, label) in enumerate(forms.items()):
        sizes, places = table[f"{form}_bytes"], table.index + 0.28 * (index - 1)
        look = {"color": COLOURS[index], "hatch": ("", "//", "..")[index], "edgecolor": "white"}
        bars = axes.barh(places, sizes / 2**30, 0.28, label=label, **look)
        axes.bar_label(bars, [byte_size(size) for size in sizes], padding=3, fontsize=8)
    axes.set_yticks(table.index, table.model)
    axes.invert_yaxis()
    axes.set(title="Memory for the weights", xlabel="GiB (logarithmic)", xscale="log")
    axes.set_xlim(table.packed_bytes.min() / 2**32, table.float32_bytes.max() / 2**27)
    axes.grid(False, axis="y")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    save_figure(figure, folder / "memory.png")


def byte_size(count: float) -> str:
    """Write a number of bytes in the unit that suits it."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
