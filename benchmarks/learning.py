"""How long the fast recipe takes to reach the losses of the reference on stock transformers.

The baselines take hours, and their losses do not depend on the machine. So those are stored in
`baseline_losses.csv` with the bins' fingerprint, and a later run only times their steps again.
Delete that file to train them afresh.
"""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.baseline import REFERENCE_RATE, VOCABULARY, reference_order, train_baseline
from benchmarks.harness import Row, report
from benchmarks.learning_data import LANGUAGES, data_parser, prepare, pretrain_settings
from nawah_lib import load_data
from nawah_lib.pretrain.data import Vocabulary
from nawah_lib.pretrain.heldout import masked_score
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.fingerprint import fingerprint_file, fingerprint_value
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.loop import train

BATCH, LENGTH = 32, 128
TARGETS = {600: 0.1, 2400: 0.2}  # The baseline's steps -> the share of its time that we may take
LADDER = (70, 100, 140, 200, 280, 400, 560, 800, 1100, 1600)
TIMED_STEPS = 12
STORED = Path(__file__).with_name("baseline_losses.csv")


def masked_loss(model: Any, tokens: list[np.ndarray]) -> float:
    """Return the mean over the languages, through transformers' own forward pass, in fp32."""

    def predict(ids: np.ndarray, labels: np.ndarray) -> torch.Tensor:
        hidden = model.bert(torch.from_numpy(ids)).last_hidden_state
        return model.cls(hidden[torch.from_numpy(labels != -100)])

    model.eval()
    return float(
        np.mean([masked_score(predict, t, Vocabulary(VOCABULARY))["loss"] for t in tokens])
    )


class Contest:
    """The data that all sides share, and the stored baselines."""

    def __init__(self, data: Path, work: Path) -> None:
        self.folder = prepare(data, work / "data")
        self.chunks = reference_order([self.folder / f"{x}-train.bin" for x in LANGUAGES], LENGTH)
        files = [np.fromfile(self.folder / f"{x}-valid.bin", "<u2") for x in LANGUAGES]
        self.valid = [t[: len(t) // LENGTH * LENGTH].reshape(-1, LENGTH).astype(int) for t in files]
        self.settings = pretrain_settings(self.folder)
        stream = load_data(self.settings).stream
        self.development = [stream.read(stream.held_out[:512])]

    def baseline(self, steps: int, rate: float) -> dict[str, Any]:
        """Return a baseline's losses: on `valid`, and on training text that it never saw."""
        bins = fingerprint_value([fingerprint_file(p) for p in sorted(self.folder.glob("*.bin"))])
        key = {"bins": bins, "steps": steps, "rate": rate}
        stored = read_csv(STORED).to_dict("records") if STORED.exists() else []
        if found := [row for row in stored if key.items() <= row.items()]:
            return found[0]
        model, _ = train_baseline(self.chunks, steps, BATCH, rate)
        row = key | {
            name: round(masked_loss(model, getattr(self, name)), 4)
            for name in ("valid", "development")
        }
        write_csv(STORED, [*stored, row])
        return row

    def fast_runs(self) -> Iterator[tuple[int, float, float]]:
        """Yield the steps, seconds and loss of ever longer runs, each with its own schedule."""
        for steps in LADDER:
            started = time.perf_counter()
            job = make_job(self.settings, load_data(self.settings), steps)
            train(job, label=None)
            seconds, loss = time.perf_counter() - started, masked_loss(job.network, self.valid)
            print(f"fast, {steps} steps: loss {loss:.3f} in {seconds:.0f} s", flush=True)
            yield steps, seconds, loss


def main() -> None:
    parser = data_parser(__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument(
        "--rates", type=float, nargs="+", default=[1e-3, 2e-3], help="to try beside the reference's"
    )
    args = parser.parse_args()
    contest = Contest(args.data, args.work)
    # The rate is tuned on the shortest run, and on held-out training text.
    tried = {
        r: contest.baseline(min(args.steps), r)["development"]
        for r in (REFERENCE_RATE, *args.rates)
    }
    print(f"Development loss by rate: {tried}")
    tuned = min(tried, key=tried.__getitem__)
    goals = {
        (steps, rate): contest.baseline(steps, rate)["valid"]
        for steps in args.steps
        for rate in (REFERENCE_RATE, tuned)
    }
    _, seconds = train_baseline(contest.chunks, 600, BATCH, stop_after=2 + TIMED_STEPS)
    step_seconds = float(np.median(seconds[2:]))
    runs = []
    for run in contest.fast_runs():
        runs.append(run)
        if run[2] <= min(goals.values()):
            break
    rows = []
    for (steps, rate), goal in goals.items():
        taken, seconds, loss = next(
            (run for run in runs if run[2] <= goal), (LADDER[-1], np.inf, runs[-1][2])
        )
        is_reference = rate == REFERENCE_RATE
        method = (
            f"Masked loss at 15% on the valid files: the baseline's is {goal:.3f}, ours {loss:.3f} "
            f"after a whole run of {taken} steps, set-up included: the shortest of "
            f"{', '.join(str(run[0]) for run in runs)} that gets there. The baseline's time is its "
            f"steps × the median of {TIMED_STEPS} timed in this run."
        )
        rows.append(
            Row(
                f"Time to the loss of {steps:,} steps of {BATCH} × {LENGTH}, rate {rate:g}",
                "s",
                seconds,
                "reference recipe in Trainer, extrapolated",
                steps * step_seconds,
                method,
                at_most=TARGETS.get(steps) if is_reference else None,
            )
        )
    report("learning", rows)


if __name__ == "__main__":
    main()
