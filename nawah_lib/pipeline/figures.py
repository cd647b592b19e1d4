"""Draw any saved figure again from the CSV files beside it, in another format."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from nawah_lib.comparison import plot_comparison
from nawah_lib.evaluate.scores import TEST, plot_downstream
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.publish import SET_ASIDE, publishing_file
from nawah_lib.stages import bins, ngram, pretrain, split, tokenizer
from nawah_lib.stages import lora_probe as probe
from nawah_lib.stages.tables import results as tables
from nawah_lib.tokenizer.controls import KEYS, plot_tokenizers

# A figure's name -> what draws it, and from which tables
_PLOTS: dict[str, tuple] = {
    "fertility": (tokenizer.plot_fertility, "fertility"),
    "corpus": (bins.plot_corpus, "bins", "lengths"),
    "shards": (split.plot_shards, "shards"),
    "downstream": (plot_downstream, "downstream"),
    "collisions": (ngram.plot_collisions, "collisions"),
    "gates": (ngram.plot_gates, "gates"),
    "ablation": (ngram.plot_ablation, "ablation"),
    "gradients": (probe.plot_gradients, "gradients"),
    "memory": (probe.plot_memory, "memory"),
    "languages": (tables.plot_languages, "boundaries"),
    "tokenizers": (plot_tokenizers, "tokenizers"),
    "comparison": (plot_comparison, "summary"),
}
_TEXT = dict.fromkeys([*TEST, *KEYS, "language", "dataset", "token", "arm", "memory"], str)


def redraw(png: Path) -> Figure | None:
    """Return the figure that was saved as `png`, or None if it is none of Nawah's."""

    def table(name: str) -> pd.DataFrame:
        return read_csv(png.with_name(f"{name}.csv"), dtype=_TEXT)

    if png.stem == "ablation" and png.with_name("chunks.csv").is_file():
        return ngram.plot_ablation(table("chunks"))  # Its intervals then count the text too.
    if png.stem in _PLOTS:
        plot, *names = _PLOTS[png.stem]
        whole = all(png.with_name(f"{name}.csv").is_file() for name in names)
        return plot(*map(table, names)) if whole else None
    manifest = read_manifest(png.parent) if png.stem in ("loss", "alignment") else None
    match manifest and (manifest.stage, png.stem):
        case "04_pretrain", "loss" if manifest:
            return pretrain.plot_loss(table("train"), table("eval"), manifest.metrics["tokens"] > 0)
        case "06_lora_probe" | "finetune", "loss":
            return probe.plot_loss(table("train"), table("eval"))
        case "07_tables", "alignment" if manifest:
            return tables.plot_alignment(tables.read_tables(manifest))
    return None


def save_figures_as(source: Path, formats: Sequence[str]) -> list[Path]:
    """Write a PNG's figure, or all in a folder, beside it in each format, and return the files."""
    saved = []
    for png in sorted(source.rglob("*.png")) if source.is_dir() else [source]:
        if any(part.startswith((".", SET_ASIDE)) for part in png.relative_to(source).parts):
            continue
        for kind in formats:
            # Anew for each, since a figure's layout moves a little whenever it is drawn.
            if not (figure := redraw(png)):
                warn(f"{png} is passed over: the tables that it was drawn from are not beside it.")
                break
            with publishing_file(target := png.with_suffix(f".{kind}")) as partial:
                save_figure(figure, partial)
            saved.append(target)
    if not saved:
        raise InputError(
            f"{source}: no figure of Nawah's is there with its CSV files. Name a run's folder."
        )
    return saved
