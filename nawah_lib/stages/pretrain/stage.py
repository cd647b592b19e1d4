"""04_pretrain: train the model, then find out whether it is any good."""

import json
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from nawah_lib import evaluate
from nawah_lib.bins.names import natural_order
from nawah_lib.evaluate.lineage import pair_bins
from nawah_lib.pretrain import saved
from nawah_lib.pretrain.data import Data
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.logs import write_tables
from nawah_lib.pretrain.method import Method
from nawah_lib.pretrain.model import patches_of
from nawah_lib.pretrain.teacher import Teacher
from nawah_lib.runs.code import refuse_redefined
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name, save_figure
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.runs.manifest import Manifest
from nawah_lib.runs.publish import publishing_file, record, written
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.defaults import begun_with
from nawah_lib.stages.pretrain import bench, launch, results
from nawah_lib.stages.pretrain.data import find_leaks, load_data
from nawah_lib.stages.pretrain.job import dry_step
from nawah_lib.stages.pretrain.notebook import live_curve
from nawah_lib.stages.pretrain.pairs import read_pairs, write_pairs
from nawah_lib.stages.pretrain.results import PretrainResult
from nawah_lib.stages.pretrain.settings import REFERENCE_HINT, PretrainSettings
from nawah_lib.training import checkpoints
from nawah_lib.training.checkpoints import CHECKPOINTS, REPLACEMENT, History
from nawah_lib.training.devices import choose_device
from nawah_lib.training.models import LINEAGE_KEY, PAIRS

_OF_TRAINING = ["model", "train.csv", "eval.csv", "heldout.csv", "fills.csv", results.EARLIER]
_OF_TRAINING += [f"{PAIRS}.bin", f"{PAIRS}.json"]
_PUBLISHED_APART = ("checkpoints", "tensorboard", "train.csv", "eval.csv")  # While it trains
_BENCH = "bench.csv"
_OF_A_TRAINER = f"{CHECKPOINTS}/checkpoint-[0-9]*"


def run_pretraining(
    settings: PretrainSettings, method: Method | None = None, *, live: bool = False
) -> PretrainResult:
    """Train, evaluate and save the model, or resume an earlier call that was stopped.

    With `bench`, only time some steps. What is returned then is not saved, and its `metrics`
    are the row of `bench.csv`. With `live`, a notebook shows the loss curve as it grows.
    """
    if not isinstance(method := Method() if method is None else method, Method):
        raise InputError(f"method is {method!r:.60}. Give a Method, such as Method(mask=my_mask).")
    refuse_redefined({"step": method.step})  # Also 04's unedited one, which counts as the default
    if settings.bench:
        return PretrainResult(_bench(settings, method), settings, method)
    inputs, data = settings.inputs(), load_data(settings)
    with open_stage(
        settings,
        inputs,
        protect="a trained model",
        functions=method.own,
        dry_step=lambda: dry_step(settings, method, data),
        carry=[settings.folder / CHECKPOINTS],  # A Trainer's checkpoint there may be the start.
    ) as stage:
        if not stage.finished:
            settings.check()
            work = stage.folder
            if (metrics := _keep_model(stage, settings, data)) is None:
                metrics, work = _train_model(stage, settings, method, data, live)
            _score(stage, settings, method, inputs["tasks"], data, metrics)
            _finish(stage, settings, metrics, work)
        return PretrainResult(stage.manifest, settings, method)


def _bench(settings: PretrainSettings, method: Method) -> Manifest:
    """Write `bench.csv`, and return a manifest that is not saved, with its row as the metrics."""
    settings.require_current()
    refuse_redefined(method.own)
    settings.check()
    with launch.workers(settings, method, measure := partial(bench.measure, settings, method)):
        row = measure()
    with publishing_file(settings.folder / _BENCH) as file:
        write_csv(file, [row])
    say(
        f"{row['parameters']:,} parameters, recipe {row['recipe']}, {row['precision']} on "
        f"{row['device']}: {row['tokens_per_second']:,.0f} tokens/s, and a peak memory of "
        f"{row['peak_memory_gib']:.2f} GiB in a process. 10B tokens would take "
        f"{duration(3600 * row['hours_for_10b_tokens'])}. {REFERENCE_HINT}"
    )
    recorded = settings.recorded()
    return Manifest(settings.folder, settings.stage, recorded, {}, {}, row, row["seconds"])


def _finish(stage: Stage, settings: PretrainSettings, metrics: dict[str, Any], work: Path) -> None:
    """Publish the result, with what was published beside it while it trained in `work`."""
    folder, start = stage.folder, Path(settings.init_from)
    carry = [*(work / name for name in _PUBLISHED_APART), folder / _BENCH]
    if work == folder:
        carry.append(folder / REPLACEMENT)  # A forced run that is unfinished can still resume.
    elif start.is_relative_to(folder / CHECKPOINTS):  # An input stays where it is.
        shutil.copytree(start, work / start.relative_to(folder), dirs_exist_ok=True)
    timings = written(folder, _BENCH)
    stage.finish(metrics, carry=carry)
    if timings:
        record(folder, _BENCH, timings)


def _keep_model(stage: Stage, settings: PretrainSettings, data: Data) -> dict[str, Any] | None:
    """If only the tasks changed, take over the finished model, and return its metrics."""
    if not (previous := stage.previous) or settings.force:
        return None
    damaged = {Path(why.name).parts[0] for why in stage.reasons if why.kind == "output"}
    if damaged & {*_OF_TRAINING} or list(previous.metrics["chunks"]) != data.stream.languages:
        return None
    stage.reuse(*_OF_TRAINING)
    return dict(previous.metrics)


def _train_model(
    stage: Stage, settings: PretrainSettings, method: Method, data: Data, live: bool
) -> tuple[dict[str, Any], Path]:
    """Train, and save into `stage.out`. Return the metrics, and the folder that training used."""
    code, force = stage.code[0], settings.force
    identity = {"languages": data.stream.languages, **settings.model_identity(stage.identity())}
    teacher = None
    if settings.teacher:
        teacher = Teacher(settings.teacher, settings.cache, choose_device(settings.device))
        if begun_with(settings) is None:
            teacher.check_languages(data)
        identity["teacher's weights"] = teacher.fingerprint  # A name on the Hub may get new ones.
    if pairs := read_pairs(settings):  # Other tasks would leave other pairs out.
        identity["pairs that are trained on"] = fingerprint_value(pairs)
    work = checkpoints.working_folder(
        stage.folder, identity, finished=bool(stage.previous), force=force, code=code
    )
    if not force:  # Refuse another run's checkpoints before anything slow.
        checkpoints.find_checkpoint(work / CHECKPOINTS, identity)
    if not settings.init_from and (found := natural_order(stage.folder.glob(_OF_A_TRAINER))):
        warn(
            f"{found[-1]} is a checkpoint of transformers' Trainer, and this run does not resume "
            "from it. For its weights, set init_from to that folder; for its place in the stream "
            "and the schedule as well, set keep_step."
        )
    data, metrics = _without_leaks(settings, data)
    training = launch.Training(settings, method, work, identity, code)
    curve = live_curve(live, bool(settings.chosen_recipe.masked_weight))
    with launch.workers(settings, method, training.run), curve as redraw:
        job, history, seconds = replace(training, teacher=teacher, pairs=pairs).run(data, redraw)
    stage.resumes(history.code)
    metrics |= _save_model(job, settings, stage.out / "model") | _describe(job, history)
    write_tables(stage.out, history)
    write_csv(stage.out / "fills.csv", saved.fill_examples(job), saved.FILL_COLUMNS)
    if stage.previous:
        results.remember_earlier(stage.previous, stage.out)
    if job.texts:
        metrics |= {"texts": job.texts.given.trained, "lesson_seconds": seconds}
    if pairs:
        truncated = write_pairs(stage.out / PAIRS, data, pairs)
        metrics |= {"pairs": len(pairs), "truncated_pair_texts": truncated}
    if data.tokenizer_dir != settings.tokenizer_folder:
        metrics["encoded_again"] = True
    return metrics, work


def _without_leaks(settings: PretrainSettings, data: Data) -> tuple[Data, dict[str, Any]]:
    """Mark the held-out chunks whose text is trained on too. Also return the metrics on that."""
    leaks, notes = find_leaks(settings, data), []
    if leaks.count:
        notes.append(f"{leaks.describe('held-out chunks')} They are left out of the score.")
        warn(notes[0])
    elif leaks.looked_at < 1:
        notes.append(leaks.describe("held-out chunks"))
    if names := " and ".join(map(language_name, data.stream.split_documents)):
        notes.append(
            f"No document of {names} was found short enough to hold out whole, so the end of "
            "that text is held out, and its loss may be too low."
        )
    if settings.init_from:
        notes.append("What the start model was trained on was not searched.")
    leaked = frozenset(data.stream.held_out[leaks.leaked].tolist())
    return replace(data, leaked=leaked), {"leaked_share": leaks.share, "leaks": " ".join(notes)}


def _save_model(job: PretrainJob, settings: PretrainSettings, folder: Path) -> dict[str, Any]:
    """Save the encoder, and return the metrics that say what loads from its folder."""
    saved.save_model(job, folder, settings.init_from, settings.teacher, settings.first_step)
    stock = job.fused or (not patches_of(job.encoder) and saved.loads_as_stock(job, folder))
    if not stock:
        warn(
            "Stock transformers would load another model than this one from its folder. "
            "result.model() gives it as it was trained."
        )
    # What was attached to a stock model, transformers drops.
    is_loaded = stock and job.has_masked_head and not (job.fused or job.memory)
    parameters = (saved.load_model(folder) if is_loaded else job.encoder).num_parameters()
    trained = job.network.num_parameters(only_trainable=True)
    return {
        "architecture": type(job.encoder).__name__,
        "stock": stock,
        "parameters": parameters,
        **({"trained_parameters": trained} if trained > parameters else {}),
        "masked_head": job.has_masked_head,
        "lineage": json.loads((folder / "config.json").read_bytes())[LINEAGE_KEY],
    }


def _describe(job: PretrainJob, history: History) -> dict[str, Any]:
    """Return the metrics that say how a finished job trained, and on how much."""
    stream, chunks = job.data.stream, job.data.chunks_per_step
    masked_steps = (job.steps - history.first_step) * bool(job.recipe.masked_weight)
    metrics = {
        "forward": "tuned" if job.fused else "own",
        "learning_rate": job.optimizers[0].param_groups[0]["peak_lr"],
        "recipe": asdict(job.recipe),
        "left_out": job.left_out,
        "mask_version": job.mask_version,
        "sampled_softmax": job.can_sample if job.recipe.sampled_softmax_fraction else None,
        "steps": job.steps,
        "tokens": masked_steps * chunks * stream.length,
        "passes": masked_steps / stream.steps_per_pass(chunks),
        "training_seconds": history.seconds,
        "precision": "bf16" if job.bf16 else "fp32",
        "device": job.device.type,
        "chunks": stream.counts,
        "share": stream.shares,
        "held_out": {
            row["language"]: {n: row[n] for n in ("loss", "accuracy", "similarity") if n in row}
            for row in history.evaluations
            if row["step"] == job.steps
        },
    }
    if masked_steps:
        metrics["text_used"] = stream.usage(masked_steps, chunks)
        metrics["usage"] = stream.describe_usage(masked_steps, chunks)
    return metrics


def _score(
    stage: Stage,
    settings: PretrainSettings,
    method: Method,
    tasks: Any,
    data: Data,
    metrics: dict[str, Any],
) -> None:
    """Draw the curves, score the tasks, and write the model card and the headline figures."""
    held_out = read_csv(stage.out / "eval.csv", dtype={"language": str})
    masked = bool(metrics["tokens"])
    curves = results.plot_loss(read_csv(stage.out / "train.csv"), held_out, masked)
    save_figure(curves, stage.out / "loss.png")
    masked = metrics.get("masked_head", masked)  # Else the masked loss is not the saved model's.
    metrics["headline"] = {
        f"Held-out {name}, {language_name(language)}": round(scores[name], 3)
        for name in ("loss", "similarity")[not masked :]
        for language, scores in metrics["held_out"].items()
        if scores.get(name) is not None
    }
    amounts = {"Tokens trained on": metrics["tokens"], "Short texts": metrics.get("texts")}
    amounts["Translations"] = metrics.get("pairs")
    metrics["headline"] |= (amounts := {name: count for name, count in amounts.items() if count})
    if share := metrics.get("leaked_share"):
        metrics["headline"]["Share of held-out text in training"] = round(share, 3)
    model, table, stock = stage.out / "model", None, metrics.get("stock", True)
    if tasks:
        build = None if stock else results.model_builder(settings, method, model)
        table = evaluate.evaluate_encoder(
            model,
            tasks,
            settings.scoring_of(metrics),
            seed=settings.seed,
            device=settings.device,
            loader=(lambda _: saved.load_model(model, build, settings.seed)) if build else None,
            untrained=build,
            bins=[*data.stream.sources.values(), *pair_bins(stage.out)],
            split_seed=settings.holdout_seed,
            cache=settings.cache,
            out=stage.out,
        )
        metrics["headline"] |= evaluate.headline(table)
    facts = {
        "Parameters": metrics["parameters"],
        "Recipe": settings.recipe_name,
        **amounts,
        "Passes over the text": metrics["passes"],
        "Text used": metrics.get("usage"),
        "Steps": metrics["steps"],
        "Sequence length": settings.seq_len,
        "Seed": str(settings.seed),
        "Training time": f"{duration(results.seconds(metrics))} on {metrics['device']}",
        "Changes to the recipe": str(settings.recipe_options or ""),
        "Held-out text": metrics.get("leaks"),
        "The author's own functions": ", ".join(stage.functions),
        "Memory": settings.ngram_memory and "n-grams; load it by nawah_lib.ngram.load_memory_model",
    }
    evaluate.write_model_card(
        model,
        languages=list(metrics["chunks"]),
        facts={name: value for name, value in facts.items() if value},
        held_out=held_out if masked else None,
        lineage=metrics.get("lineage", ()),
        masked_head=masked,
        downstream=table,
        stock=stock,
        on_sample=settings.has_sample_task or settings.is_on_sample,
    )
