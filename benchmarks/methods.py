"""Speed of a training step under a user's model or loss, beside the default method."""

import argparse
import tempfile
import time
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from transformers import RoFormerConfig, RoFormerForMaskedLM

from benchmarks.harness import Row, report
from nawah_lib import Method, PretrainSettings, bert, load_data, masked_logits, masked_loss
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.training.devices import tune

CHUNKS, LENGTH, STEPS = 32, 128, 7


def hooked(settings: Any, vocabulary: Any) -> Any:
    model = bert(settings, vocabulary)
    model.bert.encoder.layer[0].output.dense.register_forward_hook(lambda _, __, out: 2 * out)
    return model


def roformer(settings: Any, vocabulary: Any) -> Any:
    shape = bert(settings, vocabulary).config.to_diff_dict()
    del shape["model_type"]
    return RoFormerForMaskedLM(RoFormerConfig(**shape))


def doubled(model: Any, batch: Any) -> Any:
    return 2 * masked_loss(model, batch)


def smoothed(model: Any, batch: Any) -> Any:
    labels = batch["labels"][batch["labels"] >= 0]
    return cross_entropy(masked_logits(model, batch), labels, label_smoothing=0.1)


def smoothed_from_all(model: Any, batch: Any) -> Any:
    logits = model(**batch).logits.flatten(0, 1)
    return cross_entropy(logits, batch["labels"].flatten(), label_smoothing=0.1)


ARMS = {
    "the default method": (Method(), None),
    "a BERT with a hook": (Method(model=hooked), 0.8),
    "a RoFormer of the same shape": (Method(model=roformer), 0.8),
    "a loss that calls masked_loss": (Method(loss=doubled), None),
    "a loss on masked_logits": (Method(loss=smoothed), None),
    "a loss on all logits": (Method(loss=smoothed_from_all), None),
}


def speeds(names: list[str], steps: int = STEPS) -> dict[str, float]:
    """Return each arm's tokens for a second of CPU time, from steps that take turns."""
    torch.set_num_threads(1)
    tune(torch.device("cpu"))
    with tempfile.TemporaryDirectory() as folder:
        shape = {"seq_len": LENGTH, "chunks_per_step": CHUNKS, "device": "cpu"}
        settings = PretrainSettings(run_dir=folder, bench=steps, **shape)
        data = load_data(settings)
        jobs = {name: make_job(settings, data, 100, method=ARMS[name][0]) for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in jobs}
    for step in range(1 + steps):
        for name, job in jobs.items():
            job.model.train()
            started = time.process_time()
            job.step(step)
            seconds[name].append(time.process_time() - started)
    return {name: CHUNKS * LENGTH / np.median(times[1:]) for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="not used: the ids are generated")
    parser.parse_args()
    found, (default, *others) = speeds([*ARMS]), ARMS
    method = (
        f"CPU time on one thread, of whole steps of the `fast` recipe at 32,000 ids and {CHUNKS} × "
        f"{LENGTH} generated tokens, while it samples the softmax. The methods take turns in one "
        f"process; each has the median of {STEPS} steps after an untimed one."
    )
    unit, theirs = "tokens/CPU-s", found[default]
    rows = [
        Row(f"Pretraining with {name}", unit, found[name], default, theirs, method, ARMS[name][1])
        for name in others
    ]
    report("methods", rows)


if __name__ == "__main__":
    main()
