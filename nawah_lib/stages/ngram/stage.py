"""05_ngram: survey the addressing, run the ablation, and keep one trained memory."""

import shutil
from typing import Any

import numpy as np
import pandas as pd

from nawah_lib.bins.tokens import open_tokens
from nawah_lib.ngram import survey
from nawah_lib.ngram.layout import NGramLayout
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.ngram import results
from nawah_lib.stages.ngram.results import compare, conclude, summarise
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.pretrain.data import input_files, open_bins, tokenizer_folder

_SURVEYED_SIZES = [4**power for power in range(6, 13)]


def run_ablation(settings: NGramSettings) -> Manifest:
    """Build `run_dir/05_ngram`, which is also a folder that `load_memory_model` loads."""
    pretraining = settings.pretraining(settings.seed)
    sources, tokenizer_dir = open_bins(pretraining), tokenizer_folder(pretraining)
    valid = {language: open_tokens(names) for language, names in settings.valid_bins.items()}
    named = sources | {f"valid {language}": tokens for language, tokens in valid.items()}
    with open_stage(settings, input_files(named, tokenizer_dir), protect="trained tables") as stage:
        if stage.finished:
            return stage.manifest
        # These bring in transformers' models, which a finished stage need not wait for.
        from transformers.utils import logging

        from nawah_lib.pretrain.memory import canonical_ids
        from nawah_lib.stages.ngram.ablation import Ablation, StudyText

        logging.disable_progress_bar()
        settings.check()
        text = StudyText(settings, sources, valid)
        saved_model = "causal" if "causal" in settings.models else "masked"
        study = Ablation(settings, text, stage.scratch, saved_model)
        canonical, samples = canonical_ids(text.base).numpy(), text.samples()
        layouts = _surveyed_layouts(settings, text.base.vocabulary.specials.bos)
        tables = {
            "merges": survey.count_merges(samples, canonical),
            "merged_tokens": survey.merged_tokens(samples, canonical, study.tokenizer),
            "collisions": survey.count_collisions(
                canonical[np.concatenate(list(samples.values()))], layouts
            ),
        }
        tables["ablation"], tables["gates"] = runs, _ = study.run()
        tables |= {"summary": summarise(runs), "gains": compare(runs)}
        for name, table in tables.items():
            write_csv(stage.out / f"{name}.csv", table)
        save_figure(results.plot_collisions(tables["collisions"]), stage.out / "collisions.png")
        save_figure(results.plot_gates(tables["gates"]), stage.out / "gates.png")
        save_figure(results.plot_ablation(runs), stage.out / "ablation.png")
        for file in (stage.scratch / "model").iterdir():
            try:  # The tables can be large, and the scratch copy must outlive a crash
                (stage.out / file.name).hardlink_to(file)
            except OSError:
                shutil.copyfile(file, stage.out / file.name)
        if (roles := tokenizer_dir / "tokenizer_config.json").is_file():
            shutil.copyfile(roles, stage.out / roles.name)
        passes = settings.max_steps / text.steps_per_pass
        return stage.finish(
            {
                "headline": _headline(tables["gains"], tables["merges"]),
                "conclusion": conclude(runs, passes),
                "figure": "ablation.png",
                "saved_model": saved_model,
                "passes": passes,
                "held_out_tokens": text.held_out.size,
            }
        )


def _surveyed_layouts(settings: NGramSettings, bos: int) -> list[NGramLayout]:
    return [
        NGramLayout.build(settings.orders, settings.heads_per_order, size, 1, bos)
        for size in sorted({*_SURVEYED_SIZES, settings.table_rows})
    ]


def _headline(gains: pd.DataFrame, merges: pd.DataFrame) -> dict[str, Any]:
    least = gains.groupby(["model", "budget"], sort=False).gain.min()
    headline = {
        f"Gain over the better control: {model}, equal {budget} (nats)": round(gain, 4)
        for (model, budget), gain in least.items()
    }
    return headline | {"Share of ids merged away": round(merges.share_saved.iloc[-1], 4)}
