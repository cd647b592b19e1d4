"""Time and memory of LoRA and of generation through packed models, beside dense ones.

    python -m benchmarks.onebit --models FOLDER [--only PART...]

Every figure comes from a process of its own, so that its peak memory is its own. The model files
take 6 GB in FOLDER and are written once. The dense baseline needs 10 GiB of memory. `step` and
`generation` need llama.cpp's programs on PATH, and `generation` downloads SmolLM2. Build
`llama-bench` for your processor: conda-forge's uses no AVX, and is several times slower.
"""

import argparse
import contextlib
import io
import json
import statistics
import subprocess
import tempfile
import time
from itertools import islice, pairwise, product
from pathlib import Path

from benchmarks.harness import Row, apart, report
from nawah_lib.runs.machine import cores, peak_memory_gib

TOKENS, RANK, STEPS, LIMIT_GIB = 256, 8, 3, 6.0
PROMPT, NEW_TOKENS = list(range(1000, 1016)), 64
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def quantised(source, kind):
    """Return llama.cpp's quantisation of a file."""
    if not (path := source.with_name(f"{source.stem}-{kind}.gguf")).exists():
        command = ["llama-quantize", "--allow-requantize", source, path.with_suffix(".part"), kind]
        subprocess.run(command, check=True, capture_output=True)
        path.with_suffix(".part").rename(path)
    return path


def smollm2(folder, kind):
    if not (path := folder / "SmolLM2.gguf").exists():
        apart(command, "convert", SMOLLM2, "-o", path, "--type", "F16")
    return quantised(path, kind)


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
    model = build_model(file, new_adapter(file, ["all"], RANK, 2 * RANK, 0), "cpu", "auto").train()
    job = FinetuneJob(model, Examples([Example(sequence())], [], []), 25, micro_batch=1)
    with Stepper(job) as stepper:
        steps = timed(stepper.run, 1 + STEPS)
    del vocabulary
    return steps, peak_memory_gib()


def dense_model(path, precision):
    """Return transformers' plain model of a qwen3 file, with no moment of more memory than that."""
    import torch

    from nawah_lib.onebit import architecture, layers, q1

    file = architecture.open_model(path)
    model = architecture.skeleton(file.metadata)
    for name, slot in architecture.slots(model, file.architecture).items():
        owner, _, leaf = slot.parameter.rpartition(".")
        if name not in file.tensors:
            model.lm_head.weight = model.model.embed_tokens.weight
            continue
        stored = file.tensors[name]
        weight = torch.empty(slot.shape, dtype=getattr(torch, precision))
        rows = weight.view(len(stored.rows), -1).split(256)
        for into, part in zip(rows, layers.mapped(stored).split(256), strict=True):
            into.copy_(q1.expand(part, stored.kind))
        setattr(model.get_submodule(owner), leaf, torch.nn.Parameter(weight))
        file = architecture.open_model(path)  # The map's pages are not the baseline's to pay for.
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    return model


def emulated_bfloat16():
    """Multiply bfloat16 through small float32 tiles: torch's own emulation takes many minutes."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
                return function(*args, **(kwargs or {}))
            left, right = args
            out = left.new_empty(len(left), right.shape[1])
            for at in range(0, right.shape[1], 1024):
                parts = zip(left.split(1024, 1), right[:, at : at + 1024].split(1024), strict=True)
                out[:, at : at + 1024] = sum(a.float() @ b.float() for a, b in parts)
            return out

    return Mode()


def dense_steps(path, precision):
    """Give PEFT its best of each: memory with checkpointing, and then speed without."""
    import peft
    import torch

    from nawah_lib.training.devices import has_bf16, tune

    model, cpu = dense_model(path, precision), torch.device("cpu")
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(model, config).train()
    trainable = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 2e-4, weight_decay=0, fused=True)
    ids = torch.from_numpy(sequence()).long()

    def step(_):
        loss = torch.nn.functional.cross_entropy(
            tuned(input_ids=ids[None, :-1]).logits[0].float(), ids[1:]
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    model.activation_checkpointing_enable()
    model.disable_input_require_grads()
    native = precision == "float32" or has_bf16(cpu)
    with contextlib.nullcontext() if native else emulated_bfloat16():
        lean, memory = timed(step, 1), peak_memory_gib()
    model.activation_checkpointing_disable()
    tune(cpu)  # The allocator's settings that our own loop gets
    return lean + timed(step, STEPS * native), memory


def compare_steps(folder):
    one_bit = model_file(folder, "1.7B")
    paths = {"Q4_K_M": quantised(one_bit, "Q4_K_M"), "Q1_0": one_bit}
    packed = {kind: apart(packed_steps, path) for kind, path in paths.items()}
    dense = {kind: apart(dense_steps, paths["Q4_K_M"], kind) for kind in ("float32", "bfloat16")}
    seconds = {}
    for kind, (steps, _) in (packed | dense).items():
        print(f"{kind}: seconds and loss of each step: {steps}")
        if steps[1:]:
            seconds[kind] = statistics.median(taken for taken, _ in steps[1:])
    within = 0.02 if "bfloat16" in seconds else 1e-3
    gap = packed["Q4_K_M"][0][0][1] - dense["float32"][0][0][1]
    assert abs(gap) < within, "the two must compute the same first loss"
    fastest = min(dense.keys() & seconds.keys(), key=seconds.get)
    note = "" if "bfloat16" in seconds else " This processor has no bfloat16 instructions."
    work = f"Rank {RANK} on all 196 block matrices, {TOKENS} tokens a step, AdamW"
    timing = (
        f"{work}; median of {STEPS} steps after a first. Ours recomputes activations; the baseline "
        f"does not, which is faster, and runs at its fastest precision.{note}"
    )
    weighing = (
        f"{work}; resident, ours with the mapped file and the tokenizer. The baseline's is "
        "that of its first step, with checkpointing, which is less."
    )
    rows = []
    for kind, (_, gib) in packed.items():
        measure, baseline = f"1.7B shape at {kind}: ", "transformers with PEFT, dense "
        ours, theirs = seconds[kind], seconds[fastest]
        rows.append(
            Row(
                f"{measure}time of a LoRA step",
                "s",
                ours,
                baseline + fastest,
                theirs,
                timing,
                None,
                1.15,
            )
        )
        limits = {"bfloat16": 0.5} | ({"float32": 0.2} if kind == "Q1_0" else {})
        measure += "peak memory of LoRA training"
        rows += [
            Row(measure, "GiB", gib, baseline + name, dense[name][1], weighing, at_most=limit)
            for name, limit in limits.items()
        ]
    return rows


def rate(tokens):
    """Return tokens a second, from the median gap between those of an iterator."""
    times = [time.perf_counter() for _ in tokens]
    return 1 / statistics.median(later - earlier for earlier, later in pairwise(times))


def packed_generation(path):
    from nawah_lib.onebit import Chat

    return rate(islice(Chat(path, device="cpu").tokens(PROMPT), NEW_TOKENS))


def dense_generation(source, precision):
    """Time the model alone in a plain loop, without the overhead of transformers' `generate`."""
    import torch
    import transformers

    if source == SMOLLM2:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=precision)
    else:
        model = dense_model(source, precision).eval()

    @torch.inference_mode()
    def tokens():
        ids, cache = torch.tensor([PROMPT]), transformers.DynamicCache(config=model.config)
        for _ in range(NEW_TOKENS):
            ids = model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            yield ids

    return rate(tokens())


def llama_generation(path):
    command = ["llama-bench", "-m", path, "-p", 0, "-n", NEW_TOKENS, "-t", cores(), "-r", 2]
    done = subprocess.run([*map(str, command), "-o", "json"], check=True, capture_output=True)
    (result,) = json.loads(done.stdout)
    return result["avg_ts"]


def generation_rows(name, path, source):
    method = (
        f"{NEW_TOKENS} greedy tokens with a cache, after a prompt of {len(PROMPT)}; from the "
        "median time of a token. transformers runs at the faster of float32 and bfloat16, in a "
        "plain loop without `generate`. llama.cpp's is `llama-bench`'s, with 8-bit activations."
    )
    ours, measure = apart(packed_generation, path), f"{name}: generation"
    dense = {kind: apart(dense_generation, source, kind) for kind in ("float32", "bfloat16")}
    best = max(dense, key=dense.get)
    return [
        Row(measure, "tokens/s", ours, f"transformers, dense {best}", dense[best], method, 1),
        Row(measure, "tokens/s", ours, "llama.cpp", llama_generation(path), method),
    ]


def generation(folder):
    return generation_rows("SmolLM2-135M at Q8_0", smollm2(folder, "Q8_0"), SMOLLM2)


def one_bit_generation(folder):
    path = model_file(folder, "1.7B")
    return generation_rows("1.7B shape at Q1_0", path, path)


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


PARTS = {
    "step": compare_steps,
    "generation": generation,
    "generation_q1": one_bit_generation,
    "probe": probes,
    "finetune": finetune,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--models", type=Path, default=Path("outputs/benchmark-models"))
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--data", help="not used")
    args = parser.parse_args()
    for part in args.only:
        report(f"onebit_{part}", PARTS[part](args.models))
