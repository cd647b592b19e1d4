"""06_lora_probe with its figures, and `nawah finetune`, the same stage without the probes."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.onebit import standin
from nawah_lib.onebit.adapter import Adapter, new_adapter
from nawah_lib.onebit.architecture import open_model
from nawah_lib.onebit.container import GGUFFile, Layout, fetch
from nawah_lib.onebit.finetune import Finetuning
from nawah_lib.onebit.probe import TARGETS, check_request, mode_of, run_probe, usual_targets
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.figures import COLOURS, new_figure, save_figure, series_style
from nawah_lib.runs.files import portable
from nawah_lib.runs.machine import peak_memory_gib
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.lora_probe.settings import FinetuneSettings, ProbeSettings
from nawah_lib.training.checkpoints import find_checkpoint, list_checkpoints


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


STAND_IN_NAME = "stand-in.gguf"


def run_lora_probe(settings: ProbeSettings) -> Manifest:
    """Probe a model, or the stand-in, and then fine-tune an adapter through it."""
    with _opened(settings) as stage:
        if stage.finished:
            return stage.manifest
        file = _model(settings, stage.out)
        targets = _probe_targets(file, settings)
        finetuning = Finetuning(file, settings.train_data or _sample(), settings)
        metrics = {"probe_loss": _run_probes(file, targets, settings, stage.out)}
        sizes = [_memory_row("This model", (Layout(*t[:2]) for t in file.tensors.values()))]
        for name, shape in standin.SHAPES.items():
            sizes.append(_memory_row(f"{name} shape", standin.layouts(shape).values()))
        write_csv(stage.out / "memory.csv", sizes)
        plot_gradients(stage.out)
        plot_memory(stage.out)
        headline = {
            "Probes passed": " and ".join(targets),
            "Weights, dense float32 / packed": round(
                sizes[0]["float32_bytes"] / sizes[0]["packed_bytes"], 1
            ),
        }
        about = {"stand_in": not settings.model, "size": sizes[0], "figure": "memory.png"}
        return _train(stage, settings, finetuning, metrics | about, headline)


def run_finetune(settings: FinetuneSettings) -> Manifest:
    """Fine-tune an adapter through a model."""
    with _opened(settings) as stage:
        if stage.finished:
            return stage.manifest
        file = _model(settings, stage.out)
        finetuning = Finetuning(file, settings.train_data or _sample(), settings)
        return _train(stage, settings, finetuning, {}, {})


def _sample() -> list[str]:
    return [path for paths in sample_corpora().values() for path in paths]


@contextmanager
def _opened(settings: FinetuneSettings) -> Iterator[Stage]:
    """Open the stage, refusing to replace a trained adapter or its checkpoints without force."""
    settings.check()
    folder, checkpoints = settings.folder, settings.folder / "checkpoints"
    files = {name: fetch(at) for name in ("model", "adapter") if (at := getattr(settings, name))}
    for path in files.values():
        if path.resolve() in (folder.resolve() / name for name in (STAND_IN_NAME, "adapter.gguf")):
            raise InputError(f"{path} would be replaced by this run. Choose another run_dir.")
    inputs: dict[str, Any] = {**files, "train_data": settings.train_data or _sample()}
    inputs |= {"valid_data": settings.valid_data} if settings.valid_data else {}
    inputs |= {} if settings.model else {"the stand-in's vocabulary": _sample()}
    # Where checkpoints remain they stand guard, and let another probe reuse the same training.
    previous = read_manifest(folder)
    unguarded = previous and previous.metrics.get("steps") and not list_checkpoints(checkpoints)
    with open_stage(settings, inputs, protect="a trained adapter" if unguarded else "") as stage:
        if not stage.finished and not settings.force:
            find_checkpoint(checkpoints, _identity(stage, settings))
        yield stage


def _identity(stage: Stage, settings: FinetuneSettings) -> dict[str, Any]:
    """Return all that decides the adapter. Files count by their content, wherever they lie."""
    ignored = settings.reporting | {"model", "adapter", "train_data", "valid_data"}
    absent = {f"input {name}": None for name in ("model", "adapter", "valid_data")}
    return absent | {k: v for k, v in stage.identity().items() if k not in ignored}


def _model(settings: FinetuneSettings, out: Path) -> GGUFFile:
    if settings.model:
        return open_model(settings.model)
    say(f"Building {STAND_IN_NAME}: {standin.STAND_IN.blocks} small blocks of random weights.")
    merges = standin.learn_merges(documents(_sample()), standin.STAND_IN.vocabulary)
    standin.write_random_model(out / STAND_IN_NAME, standin.STAND_IN, merges, settings.seed)
    return open_model(out / STAND_IN_NAME)


def _probe_targets(file: GGUFFile, settings: ProbeSettings) -> dict[str, str]:
    """Return mode -> target. A target alone implies its mode, and a mode its usual target."""
    mode, targets = settings.mode, usual_targets(file) or TARGETS
    if settings.target:
        targets = {(mode_of(settings.target) or "SSM") if mode == "BOTH" else mode: settings.target}
    elif mode != "BOTH":
        targets = {mode: targets.get(mode, TARGETS[mode])}
    for chosen, target in targets.items():
        check_request(file, chosen, target, settings.context, any_model=True)
    return targets


def _run_probes(
    file: GGUFFile, targets: dict[str, str], settings: ProbeSettings, out: Path
) -> dict[str, float]:
    """Write probe.csv and gradients.csv, and return each mode's loss."""
    alpha = settings.alpha or 2 * settings.rank
    adapter: str | Adapter = settings.adapter or new_adapter(
        file, list(targets.values()), settings.rank, alpha, settings.seed
    )
    lines, norms, losses = [], [], {}
    for mode, target in targets.items():
        say(f"Probing {target} in mode {mode}.")
        report = run_probe(
            file.path,
            adapter,
            mode,
            target,
            text=settings.text,
            context=settings.context,
            any_model=True,
            device=settings.device,
        )
        lines += [{"mode": mode, "key": key, "value": value} for key, value in report.lines]
        norms += [
            {"mode": mode, "block": i, "norm": n} for i, n in enumerate(report.gradient_norms)
        ]
        losses[mode] = float(dict(report.lines)["LOSS_CROSS_ENTROPY"])
    write_csv(out / "probe.csv", lines)
    write_csv(out / "gradients.csv", norms)
    return losses


def _memory_row(name: str, layouts: Iterable[Layout]) -> dict[str, Any]:
    sizes = [(prod(layout.shape), layout.nbytes) for layout in layouts]
    weights, packed = map(sum, zip(*sizes, strict=True))
    dense = {"bfloat16_bytes": 2 * weights, "float32_bytes": 4 * weights}
    return {"model": name, "weights": weights, "packed_bytes": packed, **dense}


def _train(
    stage: Stage,
    settings: FinetuneSettings,
    finetuning: Finetuning,
    metrics: dict[str, Any],
    headline: dict[str, Any],
) -> Manifest:
    metrics |= finetuning.run(stage.out, stage.folder / "checkpoints", _identity(stage, settings))
    plot_loss(stage.out)
    for when in ("before", "after"):
        if (loss := metrics[f"held_out_loss_{when}"]) is not None:
            headline[f"Held-out loss {when}"] = round(loss, 3)
    headline["Trained parameters"] = metrics["trainable_parameters"]
    return stage.finish(metrics | {"peak_memory_gib": peak_memory_gib(), "headline": headline})


def conclusion(result: Manifest) -> str:
    """Say in a few sentences what a finished 06_lora_probe found."""
    metrics, size = result.metrics, result.metrics["size"]
    norms = read_csv(result.folder / "gradients.csv")
    what = "The stand-in (random weights)" if metrics["stand_in"] else "The model"
    sentences = [
        f"{what} has {size['weights']:,} weights in {byte_size(size['packed_bytes'])}, "
        f"{size['float32_bytes'] / size['packed_bytes']:.0f} times less than in float32.",
        f"Probes passed: {' and '.join(metrics['probe_loss'])}. The gradient crossed all "
        f"{norms.block.nunique()} blocks, with a norm from {norms.norm.min():.2g} to "
        f"{norms.norm.max():.2g}.",
        f"{metrics['steps']:,} steps trained {metrics['trainable_parameters']:,} parameters in "
        f"{metrics['pairs']:,} pairs, in {duration(metrics['training_seconds'])}.",
    ]
    before, after = metrics["held_out_loss_before"], metrics["held_out_loss_after"]
    if metrics["steps"] and after is not None:
        verdict = "fell" if after < before else "did not fall: it went"
        sentences.append(f"The held-out loss {verdict} from {before:.3f} to {after:.3f}.")
    return "\n".join([*sentences, f"The adapter is {portable(result.folder / 'adapter.gguf')}"])
