"""Time and memory of LoRA through packed models of the real shapes, with random weights.

    python -m benchmarks.onebit --models FOLDER [--only step probe finetune]

Every figure comes from a process of its own, so that its peak memory is its own. The two model
files take 4 GB in FOLDER and are written once. The dense peer needs 10 GiB of memory.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from itertools import islice, product
from pathlib import Path

from benchmarks.harness import Row, apart, report
from nawah_lib.runs.machine import peak_memory_gib

TOKENS, RANK, STEPS, LIMIT_GIB = 256, 8, 3, 6.0
PROBES = {"SSM": "blk.0.ssm_alpha.weight", "ATTENTION": "blk.11.attn_k.weight"}


def write_model(path, name):
    """Write random sign bits, and a vocabulary as large as the real one, merges and all."""
    import numpy as np
    from tokenizers.pre_tokenizers import ByteLevel

    from nawah_lib.onebit import standin

    def random_blocks(random, size, spread):
        count = size[0] * size[1] // 128
        blocks = random.integers(2**16, size=(count, 9), dtype=np.uint16)
        scales = 0.8 * spread * (0.75 + random.random(count, np.float32) / 2)
        blocks[:, 0] = scales.astype(np.float16).view(np.uint16)
        return blocks

    shape, letters = standin.SHAPES[name], sorted(ByteLevel.alphabet())
    merges = list(product(letters, letters))
    longer = product([a + b for a, b in merges], letters)
    merges += islice(longer, shape.vocabulary - 257 - len(merges))
    standin.write_random_model(path, shape, merges, 0, random_blocks)


def model_file(folder, name):
    if not (path := folder / f"random-{name}.gguf").exists():
        apart(write_model, path, name)
    return path


def timed(step, count):
    """Return the seconds and the loss of each step."""
    results = []
    for index in range(count):
        start = time.perf_counter()
        loss = float(step(index))
        results.append((time.perf_counter() - start, loss))
    return results


def sequence():
    import numpy as np

    return np.random.default_rng(0).integers(150_000, size=TOKENS + 1, dtype=np.int32)


def packed_steps(path):
    """Take steps exactly as `nawah finetune` does, with its tokenizer in memory too."""
    from nawah_lib.onebit.adapter import new_adapter
    from nawah_lib.onebit.architecture import open_model
    from nawah_lib.onebit.data import Example, Examples
    from nawah_lib.onebit.finetune import FinetuneJob
    from nawah_lib.onebit.model import build_model
    from nawah_lib.onebit.vocabulary import Vocabulary
    from nawah_lib.training.loop import Stepper

    file = open_model(path)
    vocabulary = Vocabulary(file)
    model = build_model(file, new_adapter(file, ["all"], RANK, 2 * RANK, 0)).train()
    job = FinetuneJob(model, Examples([Example(sequence())], [], []), 25, micro_batch=1)
    with Stepper(job) as stepper:
        steps = timed(stepper.run, 1 + STEPS)
    del vocabulary
    return steps, peak_memory_gib()


def dense_steps(path):
    """Give PEFT its best of each: memory with checkpointing, and then speed without."""
    import peft
    import torch

    from nawah_lib.onebit import architecture, layers, q1
    from nawah_lib.training.devices import tune

    file = architecture.open_model(path)
    model = architecture.skeleton(file.metadata)
    for name, slot in architecture.slots(model, file.architecture).items():
        owner, _, leaf = slot.parameter.rpartition(".")
        if name not in file.tensors:
            model.lm_head.weight = model.model.embed_tokens.weight
            continue
        stored, weight = file.tensors[name], torch.empty(slot.shape)
        rows = weight.view(len(stored.rows), -1).split(256)
        for into, part in zip(rows, layers.mapped(stored).split(256), strict=True):
            into.copy_(q1.expand(part, stored.kind))
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(weight))
    del file, stored, part  # The map is not the peer's to pay for.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(model, config).train()
    trainable = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 2e-4, weight_decay=0, fused=True)
    ids = torch.from_numpy(sequence()).long()

    def step(_):
        loss = torch.nn.functional.cross_entropy(tuned(input_ids=ids[None, :-1]).logits[0], ids[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    lean, memory = timed(step, 1), peak_memory_gib()
    model.activation_checkpointing_disable()
    tune(torch.device("cpu"))  # The allocator's settings that our own loop gets
    return lean + timed(step, STEPS), memory


def compare_steps(folder):
    path = model_file(folder, "1.7B")
    (ours, our_gib), (theirs, their_gib) = apart(packed_steps, path), apart(dense_steps, path)
    print(f"Seconds and loss of each step\n  packed: {ours}\n  dense: {theirs}")
    assert abs(ours[0][1] - theirs[0][1]) < 1e-3, "the two must compute the same first loss"
    peer = "transformers with PEFT, dense float32"
    work = f"Rank {RANK} on all 196 block matrices, {TOKENS} tokens a step, AdamW"
    return [
        Row(
            "1.7B shape: time of a LoRA step",
            "s",
            statistics.median(seconds for seconds, _ in ours[1:]),
            peer,
            statistics.median(seconds for seconds, _ in theirs[1:]),
            f"{work}; median of {STEPS} steps after a first. Ours recomputes activations; "
            "the peer does not, which is faster.",
            at_most=1.15,
        ),
        Row(
            "1.7B shape: peak memory of LoRA training",
            "GiB",
            our_gib,
            peer,
            their_gib,
            f"{work}; resident, ours with the mapped file and the tokenizer. The peer's is that "
            "of its first step, with checkpointing, which is less.",
            at_most=0.2,
        ),
    ]


def command(*arguments):
    """Run `nawah`, and return what it printed and its peak memory."""
    from nawah_lib.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main([str(argument) for argument in arguments])
    assert status == 0, out.getvalue()
    return out.getvalue(), peak_memory_gib()


def probes(folder):
    path, rows = model_file(folder, "27B"), []
    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch, "adapter.gguf")
        apart(command, "adapter", path, adapter, *PROBES.values())
        for mode, target in PROBES.items():
            start = time.perf_counter()
            out, gib = apart(command, "probe", path, adapter, mode, target, "--device", "cpu")
            seconds = time.perf_counter() - start
            assert out.endswith("FINAL_STATUS=PASS\n") and "CONTEXT_ACTUAL=16\n" in out
            measure = f"27B shape: peak memory of the {mode} probe, which passes in {seconds:.0f} s"
            method = (
                "`nawah probe` with a fresh adapter (two micro-batches), from the process's start, "
                "with the file in the page cache; resident, the mapped file included."
            )
            rows.append(Row(measure, "GiB", gib, "limit", LIMIT_GIB, method, at_most=1))
    return rows


def finetune(folder):
    from nawah_lib.corpus.sample import sample_corpora
    from nawah_lib.runs.manifest import read_manifest

    path, steps = model_file(folder, "27B"), 2
    with tempfile.TemporaryDirectory() as scratch:
        short = ["--steps", steps, "--holdout-tokens", 16, "--prompts", "One", "--new-tokens", 2]
        options = ["--run-dir", scratch, "--device", "cpu", *short]
        _, gib = apart(command, "finetune", path, *sample_corpora()["en"], *options)
        metrics = read_manifest(Path(scratch, "finetune")).metrics
    measure = (
        "27B shape: peak memory of fine-tuning, "
        f"at {metrics['training_seconds'] / steps:.0f} s a step"
    )
    method = (
        f"`nawah finetune` with its default rank 8 on all {metrics['pairs']} block matrices and "
        f"256 tokens a step, for {steps} steps, with a checkpoint and a short evaluation and "
        "generation; resident, the mapped file included."
    )
    return [Row(measure, "GiB", gib, "limit", LIMIT_GIB, method, at_most=1)]


PARTS = {"step": compare_steps, "probe": probes, "finetune": finetune}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=Path, default=Path("outputs/benchmark-models"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", help="not used: the weights are random")
    args = parser.parse_args()
    for part in args.only:
        report(f"onebit_{part}", PARTS[part](args.models))
