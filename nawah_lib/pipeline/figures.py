"""Draw any saved figure again from the CSV files beside it, in another format."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from nawah_lib.comparison import plot_comparison
from nawah_lib.evaluate.scores import TEST, plot_downstream
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.files import expand
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.publish import publishing_file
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
    "loss": (probe.plot_loss, "train", "eval"),
    "languages": (tables.plot_languages, "boundaries"),
    "tokenizers": (plot_tokenizers, "tokenizers"),
    "comparison": (plot_comparison, "summary"),
}
_ALIGNMENT = ("a", "c_aligned", "c_inverted")
_TEXT = dict.fromkeys(
    [*TEST, *KEYS, "language", "dataset", "token", "arm", "series", "memory"], str
)


def drawn_from(png: Path) -> tuple[Any, list[Path]]:
    """Return what drew `png`, and the CSV files that it takes; None and none if it is not ours."""
    plot, *names = _PLOTS.get(png.stem, [None])
    made = read_manifest(png.parent) if png.stem in ("loss", "alignment") else None
    if png.stem == "ablation" and png.with_name("chunks.csv").is_file():
        names = ["chunks"]  # Its intervals then count the text too.
    elif made and (made.stage, png.stem) == ("04_pretrain", "loss"):
        plot = partial(pretrain.plot_loss, masked=made.metrics["tokens"] > 0)
    elif made and (made.stage, png.stem) == ("07_tables", "alignment"):
        plot, names = _alignment, [f"{made.settings['prefix']}_{name}" for name in _ALIGNMENT]
    return plot, [png.with_name(f"{name}.csv") for name in names]


def _alignment(*found: Any) -> Figure:
    return tables.plot_alignment(dict(zip(_ALIGNMENT, found, strict=True)))


def redraw(png: Path) -> Figure | None:
    """Return the figure that was saved as `png`, or None if its tables are not beside it."""
    plot, files = drawn_from(png)
    whole = plot and all(file.is_file() for file in files)
    return plot(*(read_csv(file, dtype=_TEXT) for file in files)) if whole else None


def save_figures_as(source: Path, formats: Sequence[str]) -> list[Path]:
    """Write a PNG's figure, or all in a folder, beside it in each format, and return the files."""
    saved = []
    for png in (Path(file) for file in expand(source) if file.endswith(".png")):
        for kind in formats:
            # Anew for each, since a figure's layout moves a little whenever it is drawn.
            if not (figure := redraw(png)):
                warn(f"{png} is passed over: the tables that it was drawn from are not beside it.")
                break
            with publishing_file(target := png.with_suffix(f".{kind}")) as draft:
                save_figure(figure, draft)
            saved.append(target)
    if not saved:
        raise InputError(
            f"{source}: no figure of Nawah's is there with its CSV files. Name a run's folder."
        )
    return saved
