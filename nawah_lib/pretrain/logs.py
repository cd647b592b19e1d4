"""A run's logs: `train.csv`, `eval.csv`, TensorBoard's events, and the lines that it prints."""

import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from nawah_lib.pretrain.checks import WHY_LEFT_OUT
from nawah_lib.pretrain.job import PretrainJob
from nawah_lib.pretrain.recipes import Recipe
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import say
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.publish import publishing_file, record, written
from nawah_lib.training import world
from nawah_lib.training.checkpoints import History

_EVAL_COLUMNS = ("step", "language", "loss", "accuracy", "masked_tokens")
_HELD_OUT_COLUMNS = ("step", "language", "chunk", "loss", "masked_tokens")


def describe_run(job: PretrainJob, recipe_name: str) -> None:
    """Say what a job trains, on what, and where."""
    stream, chunks = job.data.stream, job.data.chunks_per_step
    counts = ", ".join(f"{language_name(name)} {n:,}" for name, n in stream.counts.items())
    say(f"Chunks of {stream.length:,} tokens: {counts}; {len(stream.held_out):,} held out.")
    trained = job.network.num_parameters(only_trainable=True)
    say(
        f"Training {trained:,} parameters for {job.steps:,} steps of "
        f"{chunks} chunks ({job.steps / stream.steps_per_pass(chunks):,.2f} passes), "
        f"recipe {recipe_name}, {'bf16' if job.bf16 else 'fp32'} on {job.device.type}"
        + (f" in {world.size()} processes." if world.size() > 1 else ".")
    )
    if job.recipe.masked_weight:
        say(stream.describe_usage(job.steps, chunks))
    describe_method(job)


def describe_method(job: PretrainJob) -> None:
    """Say which functions are the user's, which forward pass runs, and what the recipe loses."""
    if job.method.own:
        say(f"Your own functions: {', '.join(job.method.own)}.")
    if not job.fused:
        how = "with its output layer at the labels alone, unless a loss reads all logits"
        how = how if job.quick.heads else "which computes all logits, and so is slower"
        say(f"{type(job.network).__name__} runs through its own forward pass, {how}.")
    if job.left_out:
        parts = "; ".join(f"{name} {WHY_LEFT_OUT[name]}" for name in job.left_out)
        say(f"Left out of the recipe: {parts}.")
        say(f"To compare like with like, give other runs recipe_options={job.left_out}.")
    if job.recipe.masked_weight and not job.has_masked_head:
        say("The encoder has no masked head, so the held-out loss is that of Method's model.")


def _live_tables(history: History) -> dict[str, tuple[list[dict[str, Any]], tuple[str, ...]]]:
    scores = (n for row in history.evaluations for n, x in row.items() if not isinstance(x, list))
    return {
        "train.csv": (history.rows(), (*History.COLUMNS, *history.logged)),
        "eval.csv": (history.evaluations, tuple(dict.fromkeys([*_EVAL_COLUMNS, *scores]))),
    }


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
        self._log = folder / "tensorboard" / f"events.out.tfevents.{time.time_ns()}"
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
            logged = history.logged.items()
            scalars += [(step, f"train/{name}", at[step]) for name, at in logged if step in at]
        for row in fresh:
            for score in (name for name, value in row.items() if isinstance(value, float)):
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
