"""04_pretrain: train the model, then find out whether it is any good."""

import shutil
from pathlib import Path
from typing import Any

from nawah_lib import evaluate
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.pretrain.data import Data, input_files, make_data, open_bins, tokenizer_folder
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import duration
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.files import remove
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.pretrain.settings import PretrainSettings

_RECORDS = ("train.csv", "eval.csv")  # These grow in the stage's folder while it trains.


def run_pretraining(settings: PretrainSettings) -> Manifest:
    """Train, evaluate and save the model, or go on from where an earlier call was stopped.

    With `bench`, only time some steps. What is returned then is not saved, and its `metrics`
    are the row of `bench.csv`.
    """
    if settings.bench:
        from nawah_lib.stages.pretrain.launch import lead_bench

        settings.check()
        row = lead_bench(settings)
        return Manifest(
            settings.folder, settings.stage, settings.recorded(), {}, {}, row, row["seconds"]
        )
    options = evaluate.DownstreamSettings(**settings.task_options)
    tasks = sample_tasks() if settings.tasks is None else settings.tasks
    task_files = evaluate.check_tasks(tasks, options) if tasks else []
    sources = open_bins(settings)
    data = make_data(settings, sources)
    inputs: dict[str, Any] = {
        **input_files(sources, tokenizer_folder(settings)),
        "tasks": task_files,
    }
    with open_stage(settings, inputs, protect="a trained model") as stage:
        if stage.finished:
            return stage.manifest
        settings.check()
        metrics = _keep_model(stage, data) or _train_model(stage, settings, data)
        _score(stage, settings, task_files, options, metrics)
        return stage.finish(metrics, also=_RECORDS)


def _keep_model(stage: Stage, data: Data) -> dict[str, Any] | None:
    """If only the tasks changed, take over the finished model, and return its metrics."""
    previous, settings = stage.previous, stage.settings
    if not previous or settings.force or list(previous.metrics["chunks"]) != data.stream.languages:
        return None
    if any(settings.is_costly(why) or why.kind == "output" for why in stage.reasons):
        return None
    shutil.copytree(stage.folder / "model", stage.out / "model")
    shutil.copy(stage.folder / "fills.csv", stage.out)
    return dict(previous.metrics)


def _train_model(stage: Stage, settings: PretrainSettings, data: Data) -> dict[str, Any]:
    from nawah_lib.stages.pretrain.examples import FILL_COLUMNS, fill_examples
    from nawah_lib.stages.pretrain.export import export_model
    from nawah_lib.stages.pretrain.launch import lead_training
    from nawah_lib.training.checkpoints import find_checkpoint

    stream, checkpoints = data.stream, stage.folder / "checkpoints"
    identity = {"languages": stream.languages, **settings.model_identity(stage.identity())}
    # force starts a finished run again, but never throws away the progress of this very run.
    if stage.previous and settings.force:
        remove(checkpoints)
        stage.withdraw()
    find_checkpoint(checkpoints, identity, settings.force)
    job, history = lead_training(settings, data, identity)
    export_model(job, stage.out / "model")
    write_csv(stage.out / "fills.csv", fill_examples(job), FILL_COLUMNS)
    total = sum(stream.counts.values())
    return {
        "parameters": job.bert.num_parameters(),
        "steps": job.steps,
        "tokens": job.steps * settings.chunks_per_step * settings.seq_len,
        "passes": job.steps / stream.steps_per_pass(settings.chunks_per_step),
        "training_seconds": history.seconds,
        "precision": "bf16" if job.bf16 else "fp32",
        "device": job.device.type,
        "chunks": stream.counts,
        "share": {language: count / total for language, count in stream.counts.items()},
        "held_out": {
            row["language"]: {"loss": row["loss"], "accuracy": row["accuracy"]}
            for row in history.evaluations
            if row["step"] == job.steps
        },
    }


def _score(
    stage: Stage,
    settings: PretrainSettings,
    task_files: list[str],
    options: evaluate.DownstreamSettings,
    metrics: dict[str, Any],
) -> None:
    """Draw the curves, score the tasks, and write the model card and the headline figures."""
    from nawah_lib.stages.pretrain.figures import plot_loss

    held_out = read_csv(stage.folder / "eval.csv", dtype={"language": str})
    save_figure(plot_loss(read_csv(stage.folder / "train.csv"), held_out), stage.out / "loss.png")
    metrics["headline"] = {
        f"Held-out loss, {language_name(language)}": round(scores["loss"], 3)
        for language, scores in metrics["held_out"].items()
    }
    metrics["headline"]["Tokens trained on"] = metrics["tokens"]
    model, table = stage.out / "model", None
    if task_files:
        options = options.replace(max_length=min(options.max_length, settings.seq_len))
        table = evaluate.evaluate_encoder(
            model, task_files, options, seed=settings.seed, device=settings.device, out=stage.out
        )
        metrics["headline"] |= evaluate.headline(table)
    facts = {
        "Parameters": metrics["parameters"],
        "Recipe": settings.recipe,
        "Tokens trained on": metrics["tokens"],
        "Passes over the text": metrics["passes"],
        "Steps": metrics["steps"],
        "Sequence length": settings.seq_len,
        "Seed": str(settings.seed),
        "Training time": f"{duration(metrics['training_seconds'])} on {metrics['device']}",
    }
    if settings.ngram_memory:
        facts["Memory"] = (
            "hashed n-grams; nawah_lib.ngram.load_memory_model loads the model with it"
        )
    evaluate.write_model_card(
        model,
        languages=list(metrics["chunks"]),
        facts=facts,
        held_out=held_out,
        downstream=table,
        on_sample=settings.tasks is None or _trained_on_sample(settings),
    )


def _trained_on_sample(settings: PretrainSettings) -> bool:
    if settings.bins:
        return False
    stages = [read_manifest(Path(settings.run_dir, name)) for name in ("01_tokenizer", "02_bins")]
    return not any(stage and stage.settings.get("corpora") for stage in stages)


def conclusion(manifest: Manifest) -> str:
    """Say in words what a finished run found."""
    metrics = manifest.metrics
    sentences = [
        f"{metrics['parameters']:,} parameters saw {metrics['tokens']:,} tokens "
        f"({metrics['passes']:,.1f} passes) in {duration(metrics['training_seconds'])}."
    ]
    held_out = read_csv(manifest.folder / "eval.csv", dtype={"language": str})
    for language, rows in held_out.groupby("language", sort=False):
        first, last, best = rows.iloc[0], rows.iloc[-1], rows.loc[rows.loss.idxmin()]
        name, verb = language_name(str(language)), "fell" if last.loss < first.loss else "rose"
        sentence = f"{name} held-out loss {verb} from {first.loss:.2f} to {last.loss:.2f}"
        if last.loss > best.loss + 0.05:
            sentence += f"; it was lowest at step {best.step:,}"
            sentence += ", so more text would help" if metrics["passes"] > 1 else ""
        sentences.append(f"{sentence}.")
    if "downstream.csv" in manifest.outputs:
        sentences.append(evaluate.conclusion(read_csv(manifest.folder / "downstream.csv")))
    return "\n".join(sentences)
