"""05_ngram: survey the addressing, run the ablation, and keep one trained memory."""

import json
import shutil
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nawah_lib.bins.tokens import open_tokens
from nawah_lib.ngram import survey
from nawah_lib.ngram.layout import NGramLayout
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.errors import ProtectedError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.files import write_json
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.settings import describe_changes
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.ngram import results
from nawah_lib.stages.ngram.results import compare, conclude, summarise
from nawah_lib.stages.ngram.settings import CONTROLS, Arm, NGramSettings
from nawah_lib.training.devices import seeded

if TYPE_CHECKING:
    from nawah_lib.stages.ngram.ablation import StudyText
from nawah_lib.stages.pretrain.data import input_files, open_bins, tokenizer_folder

_SURVEYED_SIZES = [4**power for power in range(6, 13)]
_IDENTITY = "identity.json"  # In the scratch folder


def run_ablation(
    settings: NGramSettings, arms: Mapping[str, Mapping[str, Any]] | None = None
) -> Manifest:
    """Build `run_dir/05_ngram`, which is also a folder that `load_memory_model` loads.

    `arms` are like those of the parameter, and may also have `edit`: a function that changes each
    new `NGramMemory` in place.
    """
    pretraining, own = settings.pretraining(settings.seed), settings.own_arms(arms)
    sources, tokenizer_dir = open_bins(pretraining), tokenizer_folder(pretraining)
    valid = {language: open_tokens(names) for language, names in settings.valid_bins.items()}
    named = sources | {f"valid {language}": tokens for language, tokens in valid.items()}
    inputs = input_files(named, tokenizer_dir)
    # An arm from code is recorded whole as a function, since no parameter will give it again.
    functions: dict[str, Any] = {f"arm {n}": partial(Arm, **own[n].changes()) for n in arms or ()}
    # An object that is called counts by its attributes only where it is passed itself.
    functions |= {f"arm {name}'s edit": own[name].edit for name in arms or ()}
    _protect_unfinished_runs(Stage(settings, inputs, functions))
    with (
        open_stage(settings, inputs, protect="trained tables", functions=functions) as stage,
    ):
        if stage.finished:
            return stage.manifest
        # These bring in transformers' models, which a finished stage need not wait for.
        from transformers.utils import logging

        from nawah_lib.stages.ngram.ablation import Ablation, StudyText

        logging.disable_progress_bar()
        settings.check()
        write_json(stage.scratch / _IDENTITY, stage.identity())
        text = StudyText(settings, sources, valid)
        for remark in text.remarks:
            warn(remark)
        saved_model = "causal" if "causal" in settings.models else "masked"
        study, tables = Ablation(settings, text, stage.scratch, saved_model, own), _survey(text)
        with seeded(settings.seed):
            tables["ablation"], tables["gates"] = runs, _ = study.run()
        tables |= {"chunks": study.chunks, "summary": summarise(runs)}
        tables["gains"] = compare(runs, study.chunks)
        _write(stage, tables, tokenizer_dir)
        passes = settings.max_steps / text.steps_per_pass
        return stage.finish(
            {
                "headline": _headline(tables["gains"], tables["merges"], text.leaks.share),
                "conclusion": conclude(runs, passes, study.chunks, text.remarks),
                "figure": "ablation.png",
                "saved_model": saved_model,
                "arms": {name: _described(arm) for name, arm in own.items()},
                "passes": passes,
                "held_out_tokens": text.held_out.size,
                "leaked_share": text.leaks.share,
            }
        )


def _protect_unfinished_runs(stage: Stage) -> None:
    """Refuse to drop the runs of an unfinished study that was made otherwise, without force."""
    if stage.finished or stage.settings.force:
        return
    for record in stage.scratch.parent.glob(f"*/{_IDENTITY}"):
        if record.parent != stage.scratch and any(record.parent.glob("run-*")):
            old = json.loads(record.read_bytes())
            why = "; ".join(describe_changes(old, dict.fromkeys(old) | stage.identity()))
            raise ProtectedError(
                f"{stage.folder} holds an unfinished study made otherwise: {why}. Restore that to "
                "go on, choose another run_dir, or set force (--force) to start again."
            )


def _survey(text: "StudyText") -> dict[str, pd.DataFrame]:
    from nawah_lib.pretrain.memory import canonical_ids

    canonical, samples = canonical_ids(text.base).numpy(), text.samples()
    layouts = _surveyed_layouts(text.settings, text.base.vocabulary.specials.bos)
    ids = canonical[np.concatenate(list(samples.values()))]
    return {
        "merges": survey.count_merges(samples, canonical),
        "merged_tokens": survey.merged_tokens(samples, canonical, text.base.tokenizer),
        "collisions": survey.count_collisions(ids, layouts),
    }


def _write(stage: Stage, tables: Mapping[str, pd.DataFrame], tokenizer_dir: Path) -> None:
    for name, table in tables.items():
        write_csv(stage.out / f"{name}.csv", table)
    save_figure(results.plot_collisions(tables["collisions"]), stage.out / "collisions.png")
    save_figure(results.plot_gates(tables["gates"]), stage.out / "gates.png")
    save_figure(results.plot_ablation(tables["ablation"]), stage.out / "ablation.png")
    for file in (stage.scratch / "model").iterdir():
        try:  # The tables can be large, and the scratch copy must outlive a crash
            (stage.out / file.name).hardlink_to(file)
        except OSError:
            shutil.copyfile(file, stage.out / file.name)
    if (roles := tokenizer_dir / "tokenizer_config.json").is_file():
        shutil.copyfile(roles, stage.out / roles.name)


def _described(arm: Arm) -> dict[str, Any]:
    function = {"edit": getattr(arm.edit, "__name__", type(arm.edit).__name__)} if arm.edit else {}
    return arm.changes() | function


def _surveyed_layouts(settings: NGramSettings, bos: int) -> list[NGramLayout]:
    return [
        NGramLayout.build(settings.orders, settings.heads_per_order, size, 1, bos)
        for size in sorted({*_SURVEYED_SIZES, settings.table_rows})
    ]


def _headline(gains: pd.DataFrame, merges: pd.DataFrame, leaked: float) -> dict[str, Any]:
    controls = gains[gains.control.isin(CONTROLS)]
    least = controls.groupby(["model", "budget"], sort=False).gain.min()
    headline = {
        f"Gain over the better control: {model}, equal {budget} (nats)": round(gain, 4)
        for (model, budget), gain in least.items()
    }
    headline |= {"Share of held-out text in training": round(leaked, 3)} if leaked else {}
    return headline | {"Share of ids merged away": round(merges.share_saved.iloc[-1], 4)}
