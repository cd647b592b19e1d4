"""A run's logs: `train.csv`, `eval.csv`, TensorBoard's events, and the lines that it prints."""

import time
from pathlib import Path
from typing import Any

import torch
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from nawah_lib.pretrain.attention import kernel_name
from nawah_lib.pretrain.checks import WHY_LEFT_OUT
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.errors import warn
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.publish import publishing_file, record, written
from nawah_lib.training import world
from nawah_lib.training.checkpoints import History

LIVE_TABLES, TENSORBOARD = ("train.csv", "eval.csv"), "tensorboard"
_EVAL_COLUMNS = ("step", "language", "loss", "accuracy", "masked_tokens")
_HELD_OUT_COLUMNS = ("step", "language", "chunk", "loss", "masked_tokens")


def describe_run(job: PretrainJob, recipe_name: str) -> None:
    """Say what a job trains, on what, and where."""
    stream, recipe, chunks = job.data.stream, job.recipe, job.data.chunks_per_step
    total, passes = sum(stream.counts.values()), job.steps / stream.steps_per_pass(chunks)
    shares = ", ".join(f"{language_name(x)} {n / total:.1%}" for x, n in stream.counts.items())
    each = [f"{chunks} chunks ({passes:,.2f} passes)"] * bool(recipe.masked_weight)
    each += [f"{recipe.texts_per_chunk * chunks} short texts"] * bool(recipe.text_weight)
    say(
        f"{total:,} chunks of {stream.length:,} tokens ({shares}); "
        f"{len(stream.held_out):,} held out."
    )
    say(
        f"Training {job.network.num_parameters():,} parameters for {job.steps:,} steps of "
        f"{' and '.join(each)}, recipe {recipe_name}, "
        f"{'bf16' if job.bf16 else 'fp32'} on {job.device.type}"
        + (f" in {world.size()} processes." if world.size() > 1 else ".")
    )
    if job.fused and not recipe.dropout and not job.compiled:
        width = job.network.config.hidden_size // job.network.config.num_attention_heads
        dtype = torch.bfloat16 if job.bf16 else torch.float32
        say(f"Attention kernel: {kernel_name(job.device, dtype, stream.length, width)}.")
    held = set(stream.language_of(stream.held_out).tolist())
    for number, (language, count) in enumerate(stream.counts.items()):
        if held and count and number not in held:
            warn(f"No {language} chunk is held out, so it is not scored. Raise holdout_chunks.")


def describe_method(job: PretrainJob) -> None:
    """Say which functions are the user's, which forward pass runs, and what the recipe loses."""
    own, kind = list(job.method.own), type(job.network).__name__
    if own:
        say(f"Your own functions: {', '.join(own)}.")
    if not job.fused:
        patched = not {"model", "loss"} & set(own) and kind == "BertForMaskedLM"
        why = "which is patched" if patched else "and not the fused one"
        say(f"{kind} runs through its own forward pass, {why}.")
    starts = ("unigram_bias", "neighbour_heads", "word_table")
    started = [name for name in starts if getattr(job.recipe, name)]
    if "model" in own and started:
        say(f"The recipe sets some of its first weights: {', '.join(started)}.")
    if job.left_out:
        parts = "; ".join(f"{name} {WHY_LEFT_OUT[name]}" for name in job.left_out)
        say(f"Left out of the recipe: {parts}.")
        say(f"To compare like with like, give other runs recipe_options={job.left_out}.")


def _live_tables(history: History) -> dict[str, tuple[list[dict[str, Any]], tuple[str, ...]]]:
    texts = ("similarity",) * any("similarity" in row for row in history.evaluations)
    tables = (history.rows(), History.COLUMNS), (history.evaluations, _EVAL_COLUMNS + texts)
    return dict(zip(LIVE_TABLES, tables, strict=True))


def write_tables(folder: Path, history: History) -> None:
    """Write a finished run's tables. Intervals need `heldout.csv`: each chunk, before and after."""
    for name, table in _live_tables(history).items():
        write_csv(folder / name, *table)
    chunks = [
        dict(zip(_HELD_OUT_COLUMNS, (row["step"], row["language"], *scores), strict=True))
        for row in history.evaluations
        if row["step"] in (history.first_step, len(history.steps))
        if "chunks" in row  # Not in format 1
        for scores in zip(row["chunks"], row["chunk_losses"], row["chunk_tokens"], strict=True)
        if scores[2]
    ]
    write_csv(folder / "heldout.csv", chunks, _HELD_OUT_COLUMNS)


class LiveLogs:
    """Writes from the history alone, so a resumed run's files have no gap and no repeat."""

    def __init__(self, folder: Path, recipe: Recipe) -> None:
        self._folder = folder
        weights = {"loss": recipe.masked_weight, "similarity": recipe.text_weight}
        self._scores = [name for name, weight in weights.items() if weight]
        self._log = folder / TENSORBOARD / f"events.out.tfevents.{time.time_ns()}"
        self._steps = self._evaluations = 0  # How many rows the log has

    def write(self, history: History) -> None:
        """Bring the files up to date, and print any new held-out scores."""
        for name, table in _live_tables(history).items():
            if not written(self._folder, name):  # The second release had one record for both.
                record(self._folder, name, written(self._folder, "records"))
            with publishing_file(self._folder / name, durable=False) as partial:
                write_csv(partial, *table)
        fresh, scalars = history.evaluations[self._evaluations :], []
        for step, loss, rate, _ in history.steps[max(self._steps, history.first_step) :]:
            scalars += [(step, "train/loss", loss), (step, "train/lr", rate)]
        for row in fresh:
            for score in ("loss", "accuracy"):
                scalars.append((row["step"], f"{score}/{row['language']}", row[score]))
        self._append(scalars)
        self._steps, self._evaluations = len(history.steps), len(history.evaluations)
        if latest := [row for row in fresh if row["step"] == self._steps]:
            for score in self._scores:
                scored = [row for row in latest if row[score] is not None]
                values = ", ".join(f"{language_name(r['language'])} {r[score]:.3f}" for r in scored)
                say(f"Held-out {score} at step {self._steps:,}: {values}")

    def _append(self, scalars: list[tuple[int, str, float]]) -> None:
        """Log in this thread: SummaryWriter's own would print a traceback when the disk is full."""
        # Earlier event files stay, and a session's start has TensorBoard show this one instead.
        opening = [{"file_version": "brain.Event:2"}, {"session_log": {"status": "START"}}]
        events: list[Any] = [] if self._log.exists() else opening
        for step, tag, value in scalars:
            summary = {"value": [{"tag": tag, "simple_value": value}]}
            events.append({"step": step, "summary": summary})
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())
