"""04_pretrain: train the model, then find out whether it is any good."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nawah_lib import evaluate
from nawah_lib.bins.tokens import natural_order
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.pretrain.data import Data
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import duration
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.file_sets import discard, published
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.pretrain import results
from nawah_lib.stages.pretrain.data import (
    find_leaks,
    input_files,
    make_data,
    open_bins,
    tokenizer_folder,
)
from nawah_lib.stages.pretrain.results import PretrainResult
from nawah_lib.stages.pretrain.settings import PretrainSettings

if TYPE_CHECKING:
    from nawah_lib.pretrain.method import Method
    from nawah_lib.training.checkpoints import History

_OF_TRAINING = ("model", "train.csv", "eval.csv", "heldout.csv", "fills.csv", results.EARLIER)
_HELD_OUT_COLUMNS = ("step", "language", "chunk", "loss", "masked_tokens")


def run_pretraining(settings: PretrainSettings, method: "Method | None" = None) -> PretrainResult:
    """Train, evaluate and save the model, or go on from where an earlier call was stopped.

    With `bench`, only time some steps. What is returned then is not saved, and its `metrics`
    are the row of `bench.csv`.
    """
    if method is not None and not hasattr(method, "own"):
        raise InputError(f"method is {method!r:.60}. Give a Method, such as Method(mask=my_mask).")
    if settings.bench:
        return PretrainResult(_bench(settings, method), settings, method)
    tasks = evaluate.check_tasks(_task_files(settings), settings.scoring)
    sources = open_bins(settings)
    data = make_data(settings, sources)
    inputs: dict[str, Any] = {**input_files(sources, tokenizer_folder(settings)), "tasks": tasks}
    inputs |= settings.model_folders
    functions = method.own if method else {}
    with open_stage(settings, inputs, protect="a trained model", functions=functions) as stage:
        if not stage.finished:
            settings.check()
            work = stage.folder
            if (metrics := _keep_model(stage, data)) is None:
                metrics, work = _train_model(stage, settings, method, data)
            _score(stage, settings, method, tasks, data, metrics)
            stage.finish(metrics)
            if work != stage.folder:
                _take_over(stage.folder, work)
        return PretrainResult(stage.manifest, settings, method)


def _task_files(settings: PretrainSettings) -> list[str]:
    """Return the tasks. In a run of format 1, which is kept as it is, None meant the topics."""
    made = settings.tasks is None and not settings.force and read_manifest(settings.folder)
    kept = made and not made.code and not settings.differences(made.settings)
    return sample_tasks() if kept else settings.task_files


def _bench(settings: PretrainSettings, method: "Method | None") -> Manifest:
    from nawah_lib.pretrain.method import Method
    from nawah_lib.stages.pretrain.launch import Order, lead_bench

    settings.check()
    row = lead_bench(Order(settings, method or Method(), settings.folder))
    return Manifest(
        settings.folder, settings.stage, settings.recorded(), {}, {}, row, row["seconds"]
    )


def _keep_model(stage: Stage, data: Data) -> dict[str, Any] | None:
    """If only the tasks changed, take over the finished model, and return its metrics."""
    previous, settings = stage.previous, stage.settings
    if not previous or settings.force or list(previous.metrics["chunks"]) != data.stream.languages:
        return None
    for reason in stage.reasons:
        trained = reason.kind == "output" and Path(reason.name).parts[0] in _OF_TRAINING
        if trained or settings.is_costly(reason):
            return None
    stage.reuse(*_OF_TRAINING)
    return dict(previous.metrics)


def _train_model(
    stage: Stage,
    settings: PretrainSettings,
    method: "Method | None",
    data: Data,
) -> tuple[dict[str, Any], Path]:
    """Train, and save into `stage.out`. Return the metrics, and the folder that training used."""
    from nawah_lib.pretrain.method import Method
    from nawah_lib.pretrain.model import patches_of
    from nawah_lib.pretrain.teacher import Teacher
    from nawah_lib.stages.pretrain import launch, saved
    from nawah_lib.stages.pretrain.job import TextJob
    from nawah_lib.training.checkpoints import CHECKPOINTS, find_checkpoint, working_folder
    from nawah_lib.training.devices import choose_device

    stream, code, force = data.stream, stage.code[0], settings.force
    identity = {"languages": stream.languages, **settings.model_identity(stage.identity())}
    teacher = None
    if settings.teacher:
        teacher = Teacher(settings.teacher, settings.cache, choose_device(settings.device))
        identity["teacher's weights"] = teacher.fingerprint  # A name on the Hub may get new ones.
    finished = stage.previous is not None
    work = working_folder(stage.folder, identity, finished=finished, force=force, code=code)
    if not force:  # Refuse another run's checkpoints before anything slow.
        find_checkpoint(work / CHECKPOINTS, identity)
    if not settings.init_from:
        _mention_trainer_checkpoints(stage.folder / CHECKPOINTS)
    leaks = find_leaks(settings, data)
    leak_note = leaks.describe("held-out chunks") if leaks.count or leaks.looked_at < 1 else ""
    if leaks.count:
        leak_note += " They are left out of the score; deduplicate in 02_bins removes copies."
        warn(leak_note)
    if settings.init_from:
        leak_note = f"{leak_note} What the start model was trained on was not searched.".strip()
    data = replace(data, leaked=frozenset(stream.held_out[leaks.leaked].tolist()))
    order = launch.Order(settings, method or Method(), work, identity, code)
    job, history = launch.lead_training(order, data, teacher)
    stage.continues(history.code)

    saved.save_model(job, stage.out / "model")
    stock = job.tuned or (
        not patches_of(job.network) and saved.loads_as_stock(job, stage.out / "model")
    )
    if not stock:
        warn(
            "Stock transformers would load another model than this one from its folder. "
            "result.model() gives it as it was trained."
        )
    launch.write_records(stage.out, history)
    write_csv(stage.out / "heldout.csv", _by_chunk(history), _HELD_OUT_COLUMNS)
    write_csv(stage.out / "fills.csv", saved.fill_examples(job), saved.FILL_COLUMNS)
    if stage.previous:
        results.remember_earlier(stage.previous, stage.out)
    total = sum(stream.counts.values())
    masked_steps = (job.steps - history.first_step) * bool(job.recipe.masked_weight)
    metrics = {
        "architecture": type(job.network).__name__,
        "stock": stock,
        "forward": "tuned" if job.tuned else "own",
        "learning_rate": job.optimizers[0].param_groups[0]["peak_lr"],
        "recipe": asdict(job.recipe),
        "left_out": job.left_out,
        "mask_version": job.mask_version,
        "sampled_softmax": job.can_sample if job.recipe.sampled_softmax_fraction else None,
        "parameters": job.network.num_parameters(),
        "steps": job.steps,
        "tokens": masked_steps * settings.chunks_per_step * settings.seq_len,
        "passes": masked_steps / stream.steps_per_pass(settings.chunks_per_step),
        "lineage": getattr(job.network.config, saved.LINEAGE_KEY),
        "training_seconds": history.seconds,
        "precision": "bf16" if job.bf16 else "fp32",
        "device": job.device.type,
        "chunks": stream.counts,
        "share": {language: count / total for language, count in stream.counts.items()},
        "leaked_share": leaks.share,
        "leaks": leak_note,
        "held_out": {
            row["language"]: {n: row[n] for n in ("loss", "accuracy", "similarity") if n in row}
            for row in history.evaluations
            if row["step"] == job.steps
        },
    }
    if isinstance(job, TextJob):
        metrics |= {"texts": job.lesson.trained, "lesson_seconds": job.lesson_seconds}
    if data.tokenizer_dir != tokenizer_folder(settings):
        metrics["encoded_again"] = True
    return metrics, work


def _mention_trainer_checkpoints(folder: Path) -> None:
    if found := natural_order(folder.glob("checkpoint-[0-9]*")):
        warn(
            f"{found[-1]} is a checkpoint of transformers' Trainer, and this run does not go on "
            "from it. For its weights, set init_from to that folder; for its place in the stream "
            "and the schedule as well, set keep_step."
        )


def _by_chunk(history: "History") -> list[dict[str, Any]]:
    """Return each held-out chunk's loss before and after training, which intervals need."""
    return [
        dict(zip(_HELD_OUT_COLUMNS, (row["step"], row["language"], *scores), strict=True))
        for row in history.evaluations
        if row["step"] in (history.first_step, len(history.steps))
        if "chunks" in row  # Not in format 1
        for scores in zip(row["chunks"], row["chunk_losses"], row["chunk_tokens"], strict=True)
        if scores[2]
    ]


def _take_over(folder: Path, work: Path) -> None:
    """Move a forced run's checkpoints and log into the stage's folder, now that it is whole."""
    from nawah_lib.stages.pretrain.launch import RECORDS
    from nawah_lib.training.checkpoints import promote

    discard(work, published(work, RECORDS))
    (folder / "tensorboard").mkdir(exist_ok=True)
    for events in work.glob("tensorboard/events.out.tfevents.*"):
        events.rename(folder / "tensorboard" / events.name)
    promote(folder)


def _score(
    stage: Stage,
    settings: PretrainSettings,
    method: "Method | None",
    tasks: list[str],
    data: Data,
    metrics: dict[str, Any],
) -> None:
    """Draw the curves, score the tasks, and write the model card and the headline figures."""
    held_out = read_csv(stage.out / "eval.csv", dtype={"language": str})
    masked = bool(settings.chosen_recipe.masked_weight)
    curves = results.plot_loss(read_csv(stage.out / "train.csv"), held_out, masked)
    save_figure(curves, stage.out / "loss.png")
    metrics["headline"] = {
        f"Held-out {name}, {language_name(language)}": round(scores[name], 3)
        for name in ("loss", "similarity")[not masked :]
        for language, scores in metrics["held_out"].items()
        if scores.get(name) is not None
    }
    amounts = {"Tokens trained on": metrics["tokens"], "Short texts": metrics.get("texts")}
    metrics["headline"] |= (amounts := {name: count for name, count in amounts.items() if count})
    if share := metrics.get("leaked_share"):
        metrics["headline"]["Share of held-out text in training"] = round(share, 3)
    model, table, stock = stage.out / "model", None, metrics.get("stock", True)
    if tasks:
        from nawah_lib.stages.pretrain.saved import load_model

        build = None if stock else results.model_builder(settings, method, model)
        table = evaluate.evaluate_encoder(
            model,
            tasks,
            settings.scoring_of(metrics),
            seed=settings.seed,
            device=settings.device,
            loader=(lambda _: load_model(model, build, settings.seed)) if build else None,
            untrained=build,
            bins=data.stream.sources,
            split_seed=settings.holdout_seed,
            cache=settings.cache,
            out=stage.out,
        )
        metrics["headline"] |= evaluate.headline(table)
    facts = {
        "Parameters": metrics["parameters"],
        "Recipe": settings.way,
        **amounts,
        **({"Passes over the text": metrics["passes"]} if masked else {}),
        "Steps": metrics["steps"],
        "Sequence length": settings.seq_len,
        "Seed": str(settings.seed),
        "Training time": f"{duration(results.seconds(metrics))} on {metrics['device']}",
    }
    if settings.recipe_options:
        facts["Changes to the recipe"] = str(settings.recipe_options)
    if metrics.get("leaks"):
        facts["Held-out text"] = metrics["leaks"]
    if stage.functions:
        facts["The author's own functions"] = ", ".join(stage.functions)
    if settings.ngram_memory:
        facts["Memory"] = (
            "hashed n-grams; nawah_lib.ngram.load_memory_model loads the model with it"
        )
    evaluate.write_model_card(
        model,
        languages=list(metrics["chunks"]),
        facts=facts,
        held_out=held_out if masked else None,
        lineage=metrics.get("lineage", ()),
        masked_head=masked,
        downstream=table,
        stock=stock,
        on_sample=settings.tasks is None or _trained_on_sample(settings),
    )


def _trained_on_sample(settings: PretrainSettings) -> bool:
    if settings.bins:
        return False
    stages = [read_manifest(Path(settings.run_dir, name)) for name in ("01_tokenizer", "02_bins")]
    return not any(stage and stage.settings.get("corpora") for stage in stages)
