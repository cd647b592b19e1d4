"""What a run found, for a reader without Python: a summary, and an answer for each stage."""

import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from nawah_lib.pipeline.executed import Status
from nawah_lib.pipeline.report.sharing import first_inputs, own_examples
from nawah_lib.runs.display import listed
from nawah_lib.runs.figures import language_name, png_bytes
from nawah_lib.runs.manifest import Manifest, damaged_outputs, is_sample
from nawah_lib.runs.privacy import public

TEMPLATES = Path(__file__).with_name("templates")
STORIES = tomllib.loads((TEMPLATES / "stories.toml").read_text(encoding="utf-8"))
SAMPLE, SAMPLE_TASK, RANDOM_WEIGHTS = (STORIES["caveats"][n] for n in ("text", "task", "weights"))
_TEXT_INPUT = "corpus .+|.+ bins|bins .+|dict|train_data"
_MOST_SOURCES = 4
_STARTS = {"init_from": "starting from", "teacher": "to imitate"}


def _stages(name: str) -> Any:
    """Import a stage's function when a report needs it, since that takes pandas and more."""
    return resolve_name(f"nawah_lib.stages.{name}")


def answer(run: Manifest) -> list[str]:
    """Return a stage's answer and then its numbers; nothing if its tables have been altered."""
    match _is_whole(run) and run.stage:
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
    if "fertility" in drawn and public(named) != named and _is_whole(manifest):
        # Earlier releases put a tokenizer's whole path in the legend.
        plot = _stages("tokenizer.results:plot_fertility")
        drawn["fertility"] = png_bytes(plot(manifest.table("fertility").map(public)))
    return [(captions[name], png) for name, png in drawn.items()]


def _is_whole(manifest: Manifest) -> bool:
    tables = {name: manifest.outputs[name] for name in manifest.outputs if name.endswith(".csv")}
    only_tables = replace(manifest, outputs=tables)
    return STORIES[manifest.stage]["table"] in tables and not damaged_outputs(only_tables)


def caveats(*manifests: Manifest) -> Iterator[str]:
    """Yield a warning for each toy that these stages' numbers rest on."""
    if any(is_sample(text) for one in manifests for text in first_inputs(one, _TEXT_INPUT)):
        yield SAMPLE
    if any(is_sample(one.inputs.get("tasks", {"patterns": []})) for one in manifests):
        yield SAMPLE_TASK
    if any(one.metrics.get("stand_in") for one in manifests):
        yield RANDOM_WEIGHTS


def summary(stages: Sequence[Status]) -> str:
    """Say what was trained, how large, and on which text."""
    done = {one.stage: one for one in stages if one.manifest and _is_whole(one.manifest)}
    chief = done.get("04_pretrain") or done.get("01_tokenizer")
    if not (chief and (made := chief.manifest)):
        return "This run pretrained no model."
    # A stale stage's text is no longer that of the stages before it.
    origin = "" if chief.state == "stale" else _origin(made)
    if chief.stage == "01_tokenizer":
        size = made.metrics["vocab_size"]
        return f"This run has a tokenizer of {size:,} entries{origin}. It pretrained no model."
    return f"{_trained(made)}{origin}."


def _origin(manifest: Manifest) -> str:
    names = [
        "Nawah's toy sample" if is_sample(one) else public(one["patterns"][0])
        for one in first_inputs(manifest, _TEXT_INPUT)
    ]
    names = list(dict.fromkeys(names))
    names[_MOST_SOURCES:] = ["other files"] if names[_MOST_SOURCES:] else []
    return f", from {listed(names)}" if names else ""


def _trained(model: Manifest) -> str:
    metrics, settings = model.metrics, public(model.settings)
    kind = metrics.get("architecture", "BertForMaskedLM").removesuffix("ForMaskedLM")
    kind = "a BERT" if kind == "Bert" else f"a {kind} model"
    how = [f"{words} {settings[name]}" for name, words in _STARTS.items() if settings.get(name)]
    how += [f"with the author's own {listed(model.functions)}"] if model.functions else []
    what = ", ".join([f"This run trained {kind} of {metrics['parameters']:,} parameters", *how])
    seen = [f"{metrics[unit]:,} {unit}" for unit in ("tokens", "texts") if metrics.get(unit)]
    return f"{what}. It saw {listed(seen)} in {listed(map(language_name, metrics['chunks']))}"
