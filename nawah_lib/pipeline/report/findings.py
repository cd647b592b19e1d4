"""What a run found, for a reader without Python: each stage's answer, figures and caveats."""

import tomllib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nawah_lib.pipeline.report.sharing import first_inputs, own_examples
from nawah_lib.runs.figures import png_bytes
from nawah_lib.runs.manifest import Manifest, damaged_outputs, is_sample
from nawah_lib.runs.privacy import public

TEMPLATES = Path(__file__).with_name("templates")
STORIES = tomllib.loads((TEMPLATES / "stories.toml").read_text(encoding="utf-8"))
SAMPLE, SAMPLE_TASK, RANDOM_WEIGHTS = (STORIES["caveats"][n] for n in ("text", "task", "weights"))


def _stages(name: str) -> Any:
    """Import a stage's function when a report needs it, since that takes pandas and more."""
    return resolve_name(f"nawah_lib.stages.{name}")


def answer(run: Manifest) -> list[str]:
    """Return a stage's answer and then its numbers; nothing if its tables have been altered."""
    match is_whole(run) and run.stage:
        case "01_tokenizer":
            text = _stages("tokenizer.results:conclusion")(run.table("fertility"), run.metrics)
        case "02_bins":
            text = _stages("bins.results:conclusion")(run.table("bins"))
        case "03_split" | "04_pretrain" | "05_ngram" | "06_lora_probe":
            text = _stages(f"{run.stage[3:]}.results:conclusion")(run)
        case "07_tables":
            text = "\n".join(run.metrics["conclusion"])
        case _:
            text = ""
    return public([*filter(None, text.splitlines())])


def figures(manifest: Manifest, with_examples: bool) -> list[tuple[str, bytes]]:
    """Return the caption and PNG of each of a stage's figures, the chief one first."""
    paths = [manifest.folder / name for name in manifest.outputs if "/" not in name]
    pngs = {path.stem: path for path in paths if path.suffix == ".png" and path.is_file()}
    captions = dict(STORIES[manifest.stage]["captions"])
    chosen = manifest.settings | manifest.metrics.get("recipe", {})
    for name, words in STORIES[manifest.stage].get("before_step_0", {}).items():
        captions["loss"] += f" {words}" * bool(chosen.get(name))
    if with_examples:
        captions |= {name: name for name in pngs if name not in captions}
    elif own_examples(manifest.stage, manifest.settings):
        captions.pop("gates", None)  # Its axis spells out the sentences.
    drawn = {name: pngs[name].read_bytes() for name in captions if name in pngs}
    named = [manifest.settings.get("tokenizer"), manifest.settings.get("controls")]
    if "fertility" in drawn and public(named) != named and is_whole(manifest):
        # Earlier releases put a tokenizer's whole path in the legend.
        plot = _stages("tokenizer.results:plot_fertility")
        drawn["fertility"] = png_bytes(plot(manifest.table("fertility").map(public)))
    return [(captions[name], png) for name, png in drawn.items()]


def is_whole(manifest: Manifest) -> bool:
    """Tell whether a stage's tables are as it left them."""
    tables = {name: manifest.outputs[name] for name in manifest.outputs if name.endswith(".csv")}
    only_tables = replace(manifest, outputs=tables)
    return STORIES[manifest.stage]["table"] in tables and not damaged_outputs(only_tables)


def caveats(*manifests: Manifest) -> list[str]:
    """Return a warning for each toy that these stages' numbers rest on."""
    toys = {
        SAMPLE: any(is_sample(text) for one in manifests for text in texts(one)),
        SAMPLE_TASK: any(is_sample(one.inputs.get("tasks", {"patterns": []})) for one in manifests),
        RANDOM_WEIGHTS: any(one.metrics.get("stand_in") for one in manifests),
    }
    return [words for words, is_used in toys.items() if is_used]


def texts(manifest: Manifest) -> list[Mapping[str, Any]]:
    """Return each path of text that a stage, or one before it, has read."""
    return [*first_inputs(manifest, "corpus .+|.+ bins|bins .+|dict|train_data")]
