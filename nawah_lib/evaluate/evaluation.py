"""One `nawah evaluate`: a model's loss on text and its scores on tasks, as one result."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from nawah_lib.corpus.options import ReadOptions
from nawah_lib.evaluate.scores import score_table
from nawah_lib.evaluate.settings import DownstreamSettings
from nawah_lib.evaluate.study import read_tasks
from nawah_lib.evaluate.verdict import conclusion
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.files import RECORDS, model_location, pretrained, write_json
from nawah_lib.runs.privacy import public
from nawah_lib.runs.publish import finish_publishing
from nawah_lib.tokenizer.sampling import read_samples

_HOME = Path("outputs", "evaluate")
_NAME_BYTES = 120  # File systems allow 255, and locks and partial folders add to a name.


def run_evaluation(
    tasks: Sequence[str], text: Mapping[str, list[str]], settings: DownstreamSettings, flags: Any
) -> None:
    """Score a model, print the results and publish them. `flags` has the command's other flags."""
    study = read_tasks(tasks, settings, flags.seed)
    # These load torch, for which a mistake in the tasks need not wait.
    from nawah_lib.evaluate.encoder import public_name
    from nawah_lib.evaluate.lineage import find_bins, open_bins
    from nawah_lib.evaluate.masked import held_out_loss
    from nawah_lib.evaluate.report import publishing_scores
    from nawah_lib.evaluate.scoring import evaluate_encoder

    model = model_location(flags.model or pretrained())
    shipped = model == str(pretrained())
    finish_publishing(path := Path(model))
    bins = open_bins(flags.bins, path) if flags.bins else find_bins(path)
    cache = flags.cache or (flags.out.parent / RECORDS if flags.out else _HOME) / "cache"
    # Every run calls its model `04_pretrain/model`, so the last name alone would clash.
    parts = path.resolve().parts[1:][-3:] if path.exists() else path.parts
    scored = [*(task.name for task in study.tasks), *(f"text-{label}" for label in text)]
    scored += [] if settings.shots is None else [f"{settings.shots}-shots"]
    of_model = "pretrained" if shipped else _folder_name(parts)
    out = flags.out or _HOME / of_model / _folder_name(scored)
    kept = [model, *study.files, *chain(*text.values()), flags.save, cache]
    with publishing_scores(out, kept) as folder:
        if text:
            reading = settings.for_tables().model_dump(include={"encoding", "file_format"})
            options = ReadOptions(text_key=settings.text_key or "text", **reading)
            texts = read_samples(text, options, flags.text_words)
            losses = held_out_loss(
                model, texts, max_length=settings.max_length, device=flags.device, bins=bins
            )
            write_csv(folder / "loss.csv", losses)
            say(losses.round(3).to_string(index=False))
            say("The loss compares only models that share a tokenizer; bits_per_byte compares any.")
        if study.tasks:
            given = {n: getattr(flags, n) for n in ("seed", "device", "force", "with_examples")}
            places = {"out": folder, "save_to": flags.save, "cache": cache}
            table = evaluate_encoder(model, study, settings, bins=bins, **places, **given)
            record = {"model": public_name(model), "tasks": [*tasks], "seed": flags.seed}
            record |= settings.model_dump()
            record["bins"] = [prefix for tokens in bins for prefix in tokens.prefixes]
            write_json(folder / "downstream.json", {"format_version": 1, **public(record)})
            for name, rows in score_table(table).groupby("Test", sort=False):
                shown = rows.loc[:, (rows != "").any()].drop(columns=["Test", "Texts"])
                say(f"\n{name}: % (95% interval)\n{shown.to_string(index=False)}")
            say(f"\n{conclusion(table)}")
    if not (bins or shipped):
        say("Name the model's bins with --bins to search them for these texts.")
    say(f"Wrote {out / ('report.html' if study.tasks else 'loss.csv')}.")


def _folder_name(parts: Sequence[str]) -> str:
    """Join names into one. Where two come out alike, the earlier scores are set aside."""
    return re.sub(r"[^\w-]+", "-", "-".join(parts)).encode()[:_NAME_BYTES].decode(errors="ignore")
