"""Keep `train.csv`, `eval.csv` and the TensorBoard log equal to a run's history."""

from pathlib import Path
from typing import Any, Self

from nawah_lib.runs.csvfile import write_csv
from nawah_lib.runs.figures import language_name
from nawah_lib.runs.files import remove
from nawah_lib.runs.progress import say
from nawah_lib.training.checkpoints import History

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
