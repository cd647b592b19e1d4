"""Train one model in a stage's folder, as one process or several, and keep its records."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from nawah_lib.pretrain.data import Data, make_data, open_bins
from nawah_lib.pretrain.job import MaskedJob
from nawah_lib.pretrain.jobs import make_job
from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.display import duration, say
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import NewerFormatError, read_versioned_json, remove, write_json
from nawah_lib.stages.pretrain import bench
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.training import world
from nawah_lib.training.checkpoints import History
from nawah_lib.training.loop import steps_within, train

EVAL_COLUMNS = ("step", "language", "loss", "accuracy", "masked_tokens")


class Records:
    """Writes from the history alone, so a resumed run's files have no gap and no repeat."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._board: Any = None
        self._steps = self._evaluations = 0  # How many rows the log has

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._board:
            self._board.close()

    def write(self, history: History) -> None:
        """Bring the files up to date, and print any new held-out scores."""
        write_csv(self._folder / "train.csv", history.rows(), History.COLUMNS)
        write_csv(self._folder / "eval.csv", history.evaluations, EVAL_COLUMNS)
        if self._board is None:
            from torch.utils.tensorboard import SummaryWriter

            remove(self._folder / "tensorboard")
            self._board = SummaryWriter(str(self._folder / "tensorboard"), max_queue=10_000)
        for step, loss, rate, _ in history.steps[self._steps :]:
            self._board.add_scalar("train/loss", loss, step)
            self._board.add_scalar("train/lr", rate, step)
        fresh = history.evaluations[self._evaluations :]
        for row in fresh:
            for score in ("loss", "accuracy"):
                self._board.add_scalar(f"{score}/{row['language']}", row[score], row["step"])
        self._board.flush()
        self._steps, self._evaluations = len(history.steps), len(history.evaluations)
        if latest := [row for row in fresh if row["step"] == self._steps]:
            losses = ", ".join(f"{language_name(r['language'])} {r['loss']:.3f}" for r in latest)
            say(f"Held-out loss at step {self._steps:,}: {losses}")


PLAN_VERSION = 1
_TRIAL_STEPS = 100  # The length of the schedule on which speed is measured
_EVALUATIONS = 8
_WORKER = "nawah_lib.stages.pretrain.worker"


@contextmanager
def _team(settings: PretrainSettings, identity: Mapping[str, Any] | None) -> Iterator[None]:
    """Have the other processes do the same work: torchrun's, or `nproc` started for it."""
    own = world.size() == 1
    with world.launched(settings.nproc, _WORKER):
        world.broadcast((settings, identity))
        yield
        if own:
            dismiss()


def dismiss() -> None:
    """As the first process, tell the others that there is no more work."""
    world.broadcast(None)


def lead_bench(settings: PretrainSettings) -> dict[str, Any]:
    """Run a bench as the first process, and report it."""
    with _team(settings, None):
        row = bench.measure(settings)
    bench.report(settings, row)
    return row


def lead_training(
    settings: PretrainSettings, data: Data, identity: Mapping[str, Any]
) -> tuple[MaskedJob, History]:
    """Train as the first process, going on from any checkpoint with this `identity`."""
    with _team(settings, identity):
        return _train(settings, data, identity)


def follow() -> None:
    """As any process but the first, do what the first one says, until it is dismissed."""
    while order := world.broadcast():
        settings, identity = order
        if settings.bench:
            bench.measure(settings)
        else:
            _train(settings, make_data(settings, open_bins(settings)), identity)


def _train(
    settings: PretrainSettings, data: Data, identity: Mapping[str, Any]
) -> tuple[MaskedJob, History]:
    checkpoints = settings.folder / "checkpoints"
    steps = settings.max_steps or data.stream.steps_per_pass(settings.chunks_per_step)
    if settings.max_minutes:
        steps = _planned_steps(settings, data, checkpoints / "plan.json", identity)
    job = make_job(settings, data, steps)
    if world.rank() == 0:
        _introduce(job)
    with Records(settings.folder) as records:
        history = train(
            job,
            checkpoints=checkpoints,
            identity={**identity, "steps": steps},
            force=settings.force,
            save_steps=settings.save_steps,
            eval_steps=settings.eval_steps or -(-steps // _EVALUATIONS),
            on_record=records.write,
        )
    return job, history


def _planned_steps(
    settings: PretrainSettings, data: Data, path: Path, identity: Mapping[str, Any]
) -> int:
    """Fit the schedule into `max_minutes` once; a resumed run reads the answer."""
    first = world.rank() == 0
    if steps := world.broadcast(_stored_steps(path, identity) if first else 0):
        return steps
    job = make_job(settings, data, _TRIAL_STEPS)
    steps = steps_within(job, 60 * settings.max_minutes, job.phase)
    if first:
        say(f"{steps:,} steps fit in {duration(60 * settings.max_minutes)} of training.")
        write_json(path, {"format_version": PLAN_VERSION, "steps": steps, "identity": identity})
    return steps


def _stored_steps(path: Path, identity: Mapping[str, Any]) -> int:
    try:
        plan = read_versioned_json(path, PLAN_VERSION, "")
    except NewerFormatError:
        raise
    except (InputError, FileNotFoundError):
        return 0
    return plan["steps"] if plan["identity"] == identity else 0


def _introduce(job: MaskedJob) -> None:
    settings, stream = job.settings, job.data.stream
    total = sum(stream.counts.values())
    shares = ", ".join(f"{language_name(x)} {n / total:.1%}" for x, n in stream.counts.items())
    passes = job.steps / stream.steps_per_pass(settings.chunks_per_step)
    say(
        f"{total:,} chunks of {stream.length:,} tokens ({shares}); "
        f"{len(stream.held_out):,} held out."
    )
    say(
        f"Training {job.bert.num_parameters():,} parameters for {job.steps:,} steps of "
        f"{settings.chunks_per_step} chunks ({passes:,.2f} passes), recipe {settings.recipe}, "
        f"{'bf16' if job.bf16 else 'fp32'} on {job.device.type}"
        + (f" in {world.size()} processes." if world.size() > 1 else ".")
    )
    held = set(stream.language_of(stream.held_out).tolist())
    for number, (language, count) in enumerate(stream.counts.items()):
        if held and count and number not in held:
            warn(f"No {language} chunk is held out, so it is not scored. Raise holdout_chunks.")
