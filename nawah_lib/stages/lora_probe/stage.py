"""06_lora_probe, and `nawah finetune`, which is the same stage without the probes."""

from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from nawah_lib.corpus.formats import skipped_files
from nawah_lib.corpus.read import documents
from nawah_lib.onebit import probe, standin
from nawah_lib.onebit.adapter import adapter_of, new_adapter, read_adapter
from nawah_lib.onebit.architecture import context_length, open_model
from nawah_lib.onebit.container import GGUFFile
from nawah_lib.onebit.data import Examples, marked, read_examples, split_examples
from nawah_lib.onebit.finetune import LESS_MEMORY, FinetuneJob, dry_job, generate_each
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import save_figure
from nawah_lib.runs.machine import peak_memory_gib
from nawah_lib.runs.manifest import Manifest, read_manifest
from nawah_lib.runs.stage import Stage, open_stage
from nawah_lib.stages.lora_probe.results import plot_gradients, plot_loss, plot_memory
from nawah_lib.stages.lora_probe.settings import FinetuneSettings, ProbeSettings, sample_files
from nawah_lib.training.checkpoints import (
    CHECKPOINTS,
    History,
    find_checkpoint,
    list_checkpoints,
    working_folder,
)
from nawah_lib.training.devices import choose_device, explaining_out_of_memory
from nawah_lib.training.dry_step import dry_step
from nawah_lib.training.loop import train

# Checkpoints from before these parameters do not name them, and must still be found.
_LATER_DEFAULTS = {"parse_special": False, "precision": "auto", "data_kind": "auto"}
_TEXT_STEPS, _TEXT_SEQ_LEN = 100, 128  # Where these are unset


def run_lora_probe(settings: ProbeSettings) -> Manifest:
    """Probe a model, or the stand-in, and then fine-tune an adapter through it."""
    return run_finetune(settings)


def run_finetune(settings: FinetuneSettings) -> Manifest:
    """Fine-tune an adapter through a model. `ProbeSettings` ask for the probes first."""
    settings.require_current()
    settings = settings.completed()
    settings.check()
    inputs: Any = settings.inputs()
    given = open_model(inputs["model"]) if settings.model else None
    family = (given or standin.STAND_IN).architecture
    trained = (previous := read_manifest(settings.folder)) and previous.metrics.get("steps")
    with open_stage(
        settings,
        inputs,
        protect="a trained adapter" if trained else "",
        dry_step=lambda: dry_step(lambda: dry_job(family)),
    ) as stage:
        if stage.finished:
            return stage.manifest
        ignored = settings.reporting | settings.located
        identity = {
            name: value
            for name, value in stage.identity().items()
            if name not in ignored and (name, value) not in _LATER_DEFAULTS.items()
        }
        options = {"finished": bool(stage.previous), "force": settings.force}
        work = working_folder(stage.folder, identity, code=stage.code[0], **options)
        # This refuses another run's checkpoints before any costly work.
        resumes = not settings.force and find_checkpoint(work / CHECKPOINTS, identity)
        if resumes and stage.previous and work == stage.folder:  # Only the reporting changes.
            stage.reuse("adapter.gguf")
        file = given or _write_stand_in(stage.out / "stand-in.gguf", settings.seed)
        metrics = _finetune(file, settings, stage, work / CHECKPOINTS, identity)
        return stage.finish(metrics, carry=[work / CHECKPOINTS])


def load_examples(
    settings: FinetuneSettings, vocabulary: Vocabulary, context: int, counts: Counter[str]
) -> Examples:
    """Return the training and held-out sequences that the settings describe, for a context."""
    names = {"data_kind", "prompt_key", "answer_key", "chat_template", "parse_special"}
    how = settings.model_dump(include={*names, "max_tokens"})
    how |= {"seq_len": settings.seq_len or context, "counts": counts}
    # The options for reading describe the user's files, and not the sample.
    options = settings if settings.train_data else None
    items = read_examples(settings.train_data or sample_files(), vocabulary, options, **how)
    data, options = settings.valid_data, settings.for_splits("held-out")
    valid = read_examples(data, vocabulary, options, **how) if data else None
    sizes = settings.model_dump(include={"holdout_tokens", "seed"})
    sizes["seq_len"] = settings.seq_len or min(_TEXT_SEQ_LEN, context)
    return split_examples(items, valid, vocabulary, **sizes)


def _write_stand_in(path: Path, seed: int) -> GGUFFile:
    say(f"Building {path.name}, with random weights.")
    merges = standin.learn_merges(documents(sample_files()), standin.STAND_IN.vocabulary)
    standin.write_random_model(path, standin.STAND_IN, merges, seed)
    return open_model(path)


def _probe(file: GGUFFile, settings: ProbeSettings, out: Path) -> dict[str, Any]:
    """Write the tables and figures of the probes and of the weights' sizes, and return metrics."""
    targets = probe.probe_targets(file, settings.mode, settings.target)
    adapter = new_adapter(file, [*targets.values()], settings.rank, settings.alpha, settings.seed)
    if settings.adapter:  # Where it has no pair to probe, a fresh one stands in.
        given = read_adapter(settings.adapter, file)
        adapter = replace(given, pairs=adapter.pairs | given.pairs)
    options = settings.model_dump(include={"text", "context", "device"})
    lines, norms, losses = [], [], {}
    for mode, target in targets.items():
        say(f"Probing {target} in mode {mode}.")
        found = probe.run_probe(file.path, adapter, mode, target, any_model=True, **options)
        lines += [{"mode": mode, "key": key, "value": value} for key, value in found.lines]
        norms += [{"mode": mode, "block": i, "norm": n} for i, n in enumerate(found.gradient_norms)]
        losses[mode] = float(dict(found.lines)["LOSS_CROSS_ENTROPY"])
    sizes = standin.memory_table(file)
    for name, rows in {"probe": lines, "gradients": norms, "memory": sizes}.items():
        write_csv(out / f"{name}.csv", rows)
    save_figure(plot_gradients(pd.DataFrame(norms)), out / "gradients.png")
    save_figure(plot_memory(pd.DataFrame(sizes)), out / "memory.png")
    ratio = round(sizes[0]["float32_bytes"] / sizes[0]["packed_bytes"], 1)
    headline = {"Probes passed": " and ".join(targets), "Weights, dense float32 / packed": ratio}
    about = {"stand_in": not settings.model, "size": sizes[0], "figure": "memory.png"}
    return {"probe_loss": losses, **about, "headline": headline}


def _job(model: Any, examples: Examples, settings: FinetuneSettings) -> FinetuneJob:
    """Return the job that the settings describe. Unset steps follow from the data."""
    sizes = settings.model_dump(include={"steps", "micro_batch", "grad_accum", "seed"})
    if settings.steps is None:
        one_pass = -(-len(examples.train) // (settings.micro_batch * settings.grad_accum))
        sizes["steps"] = one_pass if examples.has_chats else _TEXT_STEPS
    # The stand-in has nothing to forget, so it takes a higher rate.
    rate = settings.learning_rate or (2e-4 if settings.model else 3e-3)
    return FinetuneJob(model, examples, learning_rate=rate, **sizes)


@explaining_out_of_memory(f"Out of memory in fine-tuning. {LESS_MEMORY}")
def _finetune(
    file: GGUFFile,
    settings: FinetuneSettings,
    stage: Stage,
    checkpoints: Path,
    identity: dict[str, Any],
) -> dict[str, Any]:
    """Check all inputs, probe if asked, and train. Write the outputs, and return the metrics."""
    device, out = choose_device(settings.device), stage.out
    if (settings.seq_len or 0) > (longest := context_length(file)):
        raise InputError(f"{file.path} takes at most {longest:,} tokens. Lower seq_len.")
    if settings.adapter:
        adapter = read_adapter(settings.adapter, file)
    else:
        adapter = new_adapter(file, settings.targets, settings.rank, settings.alpha, settings.seed)
    vocabulary, counts = Vocabulary(file), Counter[str]()
    skipped = skipped_files(settings.train_data, settings)
    skipped += skipped_files(settings.valid_data, settings, "held-out")
    examples = load_examples(settings, vocabulary, longest, counts)
    remarks = _remarks(examples, own_split=bool(settings.valid_data))
    for remark in remarks:
        warn(remark)
    metrics = _probe(file, settings, out) if isinstance(settings, ProbeSettings) else {}

    model = build_model(file, adapter, device, settings.precision)
    del adapter  # The model has its own copy.
    job = _job(model, examples, settings)
    eval_steps = settings.eval_steps or max(10, job.steps // 10)
    pairs, parameters = len(job.trainable) // 2, sum(p.numel() for p in job.trainable.values())
    tokens = sum(len(example.ids) for example in examples.train)
    say(
        f"Training {pairs:,} pairs ({parameters:,} parameters) on {tokens:,} tokens in "
        f"{len(examples.train):,} sequences; {len(examples.held_out):,} more are held out.\n"
        f"A sequence, with the trained tokens in ⟦ ⟧:\n{marked(examples.train[0], vocabulary)}"
    )
    if settings.steps is None:  # Nobody has chosen how long this takes.
        seconds = job.expected_seconds(evaluations=job.steps // eval_steps + 2)
        say(f"All {job.steps:,} steps will take about {duration(seconds)}. Set steps for fewer.")
    prompts = examples.prompts(settings.prompts, vocabulary, settings.chat_template)
    prompts = prompts if settings.new_tokens else {}
    sample = partial(generate_each, model, vocabulary, [*prompts.values()], settings.new_tokens)
    before = sample()
    if examples.held_out and list_checkpoints(checkpoints):
        job.evaluate()  # A run that resumes does not evaluate step 0 itself.
    history = train(
        job,
        checkpoints=checkpoints,
        identity=identity,
        force=settings.force,
        code=stage.code[0],
        save_steps=settings.save_steps,
        eval_steps=eval_steps if examples.held_out else None,
        label="Fine-tuning",
        on_record=_say_held_out_loss,
    )
    stage.resumes(map(dict, history.code))
    job.optimizers.clear()
    samples = pd.DataFrame({"prompt": [*prompts], "before": before, "after": sample()})

    adapter_of(model).write(out / "adapter.gguf")
    steps = pd.DataFrame(history.rows(), columns=history.COLUMNS)
    evaluations = pd.DataFrame(history.evaluations, columns=["step", "loss", "tokens"])
    write_csv(out / "train.csv", steps)
    write_csv(out / "eval.csv", evaluations)
    write_csv(out / "samples.csv", samples)
    save_figure(plot_loss(steps, evaluations), out / "loss.png")
    metrics |= job.held_out_metrics() | ({"skipped_files": skipped} if skipped else {})
    headline = metrics.pop("headline", {})
    for when in ("before", "after") if examples.held_out else ():
        headline[f"Held-out loss {when}"] = round(metrics[f"held_out_loss_{when}"], 3)
    if examples.leaks.count:
        headline["Share of held-out text in training"] = round(examples.leaks.share, 3)
    # People share metrics, so they quote only what comes from the embedded sample.
    used = {*settings.train_data, *settings.valid_data, *settings.prompts, settings.adapter}
    return metrics | {
        "held_out_remarks": remarks,
        "leaked_share": examples.leaks.share,
        "left_out": dict(counts),
        "pairs": pairs,
        "trainable_parameters": parameters,
        "steps": len(history.steps),
        "training_seconds": history.seconds,
        "samples": samples.to_dict("records") if used <= {*sample_files(), ""} else [],
        "peak_memory_gib": peak_memory_gib(),
        "headline": headline | {"Trained parameters": parameters},
    }


def _remarks(examples: Examples, own_split: bool) -> list[str]:
    """Say what the training data shares with the held-out data."""
    remarks, leaks = [], examples.leaks
    if examples.copies:
        remarks.append(f"{examples.copies:,} copies of held-out examples were not trained on.")
    if leaks.count:
        verdict = own_split or leaks.share == 1
        words = leaks.describe("held-out tokens", verdict=verdict)
        remarks.append(words if verdict else f"{words} They are not scored.")
    return remarks


def _say_held_out_loss(history: History) -> None:
    for row in history.evaluations[-1:]:
        if row["step"] == len(history.steps):
            say(f"Held-out loss at step {row['step']:,}: {row['loss']:.3f}")
