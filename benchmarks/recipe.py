"""What each part of the fast recipe is worth: short runs that each undo one of them.

Runs are judged on held-out chunks of the training text, never on the valid files.
"""

import time
from dataclasses import replace

from benchmarks.harness import Row, report
from benchmarks.learning import Contest, masked_loss
from benchmarks.learning_data import data_parser
from nawah_lib import load_data
from nawah_lib.pretrain.recipes import FAST, REFERENCE
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.loop import train

TOKENS, STEP_TOKENS = 819_200, 2048
# The length of a chunk -> what is undone -> how
UNDONE = {
    128: {
        "AdamW in place of Muon": {"muon_learning_rate": None},
        "word embeddings at the common rate": {"embedding_rate_scale": 1.0},
        "no unigram bias": {"unigram_bias": False},
        "no neighbour heads": {"neighbour_heads": False, "frozen_sinusoids_fraction": 0.0},
        "the sinusoids free from the start": {"frozen_sinusoids_fraction": 0.0},
        "the full softmax throughout": {"sampled_softmax_fraction": 0.0},
        "dropout of 0.1": {"dropout": REFERENCE.dropout},
        "the reference's schedule": {
            "decay_fraction": None,
            "warmup_fraction": REFERENCE.warmup_fraction,
        },
    },
    1024: {"no short sequences first": {"short_sequence_fraction": 0.0}},
}


def run(contest: Contest, length: int, change: dict) -> tuple[float, float]:
    """Return the held-out loss at full length, and the processor time of training."""
    settings = contest.settings.replace(
        seq_len=length, chunks_per_step=STEP_TOKENS // length, holdout_chunks=2**16 // length
    )
    data = load_data(settings)
    job = make_job(settings, data, TOKENS // STEP_TOKENS, replace(FAST, **change))
    started = time.process_time()
    train(job, label=None)
    seconds = time.process_time() - started
    return masked_loss(job.network, [data.stream.read(data.stream.held_out)]), seconds


def main() -> None:
    parser = data_parser(__doc__)
    args = parser.parse_args()
    contest, rows = Contest(args.data, args.work), []
    for length, changes in UNDONE.items():
        loss, seconds = run(contest, length, {})
        for name, change in changes.items():
            other, taken = run(contest, length, change)
            steps = f"{TOKENS // STEP_TOKENS} steps of {STEP_TOKENS // length} × {length:,}"
            method = f"{steps}, one seed."
            title = f"Held-out loss, against {name}"
            rows.append(Row(title, "nats", loss, "with that change", other, method))
            print(f"{name}: {other:.3f} nats, in {taken / seconds:.2f} times the time", flush=True)
    report("recipe", rows)


if __name__ == "__main__":
    main()
