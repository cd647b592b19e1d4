"""05_ngram: survey the addressing, run the ablation, and keep one trained memory."""

import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nawah_lib.ablation import verdict
from nawah_lib.ablation.design import CONTROLS, Arm
from nawah_lib.ablation.jobs import dry_steps
from nawah_lib.ablation.study import Ablation
from nawah_lib.ablation.text import StudyText
from nawah_lib.ngram import survey
from nawah_lib.ngram.layout import NGramLayout
from nawah_lib.pretrain.memory import canonical_ids
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.defaults import restored
from nawah_lib.stages.ngram import results
from nawah_lib.stages.ngram.settings import SENTENCES, NGramSettings
from nawah_lib.stages.pretrain.data import load_data
from nawah_lib.training.models import quietly

_SURVEYED_SIZES = [4**power for power in range(6, 13)]
_CHUNKS = "chunks.csv"  # The first release did not write it.
_FIGURES = {
    "collisions.png": (results.plot_collisions, "collisions.csv"),
    "gates.png": (results.plot_gates, "gates.csv"),
    "ablation.png": (results.plot_ablation, _CHUNKS),
}


def run_ablation(settings: NGramSettings, arms: Mapping[str, Any] | None = None) -> Manifest:
    """Build `run_dir/05_ngram`, which is also a folder that `load_memory_model` loads.

    `arms` are like those of the parameter, and may also have `edit`: a function that changes each
    new `NGramMemory` in place.
    """
    settings.require_current()
    settings = settings.completed()
    design, pretraining = settings.design(arms), settings.pretraining(settings.seed)
    # Opening the stage clears away the first release's pieces, by which its sampling is known.
    data, sampling = load_data(pretraining), settings.sampling
    # An arm from code is recorded whole as a function, since no parameter will give it again.
    functions: dict[str, Any] = {}
    for name in arms or ():
        functions[f"arm {name}"] = partial(Arm, **design.arm(name).changes())
        functions[f"arm {name}'s edit"] = design.arm(name).edit
    with open_stage(
        settings,
        settings.inputs(),
        protect="trained tables",
        functions=functions,
        dry_step=partial(dry_steps, design, data),
    ) as stage:
        if stage.finished:
            return stage.manifest
        made = restored(stage)
        if (
            made
            and {why.name for why in stage.reasons} <= _FIGURES.keys()
            and _CHUNKS in made.outputs
        ):
            stage.reuse(*made.outputs)  # A lost figure is no reason to train again.
            _draw(stage.out)
            return stage.finish(made.metrics)
        settings.check()
        valid = None
        if settings.valid_bins:  # They are checked against the tokenizer as the training bins are.
            held_out = pretraining.replace(bins=settings.valid_bins, chunks_per_step=1)
            valid = load_data(held_out).stream.sources
        text = StudyText(data, settings.holdout_chunks, valid, sampling)
        for remark in text.remarks:
            warn(remark)
        tables = _survey(settings, text)
        with quietly(settings.seed):
            tables |= Ablation(design, text, stage.scratch, settings.sentences or SENTENCES).run()
        runs, chunks = tables["ablation"], tables["chunks"]
        tables |= {"summary": verdict.summarise(runs), "gains": verdict.gains(runs, chunks)}
        _write(stage, tables, pretraining.tokenizer_folder)
        passes = settings.steps / text.steps_per_pass
        return stage.finish(
            {
                "headline": _headline(tables["gains"], tables["merges"], text.leaks.share),
                "conclusion": verdict.conclude(runs, chunks, passes, text.remarks),
                "figure": "ablation.png",
                "saved_model": design.saved_model,
                "arms": {name: _described(design.arm(name)) for name in design.arms},
                "passes": passes,
                "held_out_tokens": text.held_out.size,
                "leaked_share": text.leaks.share,
            }
        )


def _survey(settings: NGramSettings, text: StudyText) -> dict[str, pd.DataFrame]:
    canonical, samples = canonical_ids(text.base).numpy(), text.samples(settings.survey_tokens)
    ids, bos = canonical[np.concatenate(list(samples.values()))], text.base.vocabulary.specials.bos
    layouts = [
        NGramLayout.build(settings.orders, settings.heads_per_order, size, 1, bos)
        for size in sorted({*_SURVEYED_SIZES, settings.table_rows})
    ]
    return {
        "merges": survey.count_merges(samples, canonical),
        "merged_tokens": survey.merged_tokens(samples, canonical, text.base.tokenizer),
        "collisions": survey.count_collisions(ids, layouts),
    }


def _write(stage: Stage, tables: Mapping[str, pd.DataFrame], tokenizer_dir: Path) -> None:
    for name, table in tables.items():
        write_csv(stage.out / f"{name}.csv", table)
    _draw(stage.out)
    for file in (stage.scratch / "model").iterdir():
        try:  # The tables can be large, and the scratch copy must outlive a crash
            (stage.out / file.name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, stage.out / file.name)
    if (roles := tokenizer_dir / "tokenizer_config.json").is_file():
        shutil.copyfile(roles, stage.out / roles.name)


def _draw(folder: Path) -> None:
    for name, (plot, table) in _FIGURES.items():
        text = dict.fromkeys(("language", "token", "memory"), str)
        save_figure(plot(read_csv(folder / table, dtype=text)), folder / name)


def _described(arm: Arm) -> dict[str, Any]:
    function = {"edit": getattr(arm.edit, "__name__", type(arm.edit).__name__)} if arm.edit else {}
    return arm.changes() | function


def _headline(gains: pd.DataFrame, merges: pd.DataFrame, leaked: float) -> dict[str, Any]:
    controls = gains[gains.control.isin(CONTROLS)]
    least = controls.groupby(["model", "budget"], sort=False).gain.min()
    headline = {
        f"Gain over the better control: {model}, equal {budget} (nats)": round(gain, 4)
        for (model, budget), gain in least.items()
    }
    headline |= {"Share of held-out text in training": round(leaked, 3)} if leaked else {}
    return headline | {"Share of ids merged away": round(merges.share_saved.iloc[-1], 4)}
