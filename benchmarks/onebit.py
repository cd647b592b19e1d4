"""Time and memory of LoRA and of generation through packed models, beside dense ones.

    python -m benchmarks.onebit --models FOLDER [--only PART...]

Every figure comes from a process of its own, so that its peak memory is its own. The model files
take 7 GB in FOLDER and are written once. The dense baseline needs 10 GiB of memory. `generation`
downloads SmolLM2, and it and `generation_q1` need llama.cpp's programs on PATH. Build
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
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.harness import LIMIT, Row, apart, report
from nawah_lib.runs.machine import cores, peak_memory_gib

if TYPE_CHECKING:
    from nawah_lib.onebit.standin import Shape

Steps = list[tuple[float, float]]  # The seconds and the loss of each
TOKENS, RANK, STEPS, LIMIT_GIB = 256, 8, 2, 6.0
PROMPT, NEW_TOKENS = list(range(1000, 1016)), 64
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The most that each type may take of PEFT's step time, and of its memory in bfloat16
TARGETS = {"Q2_0": (0.8, 0.35), "Q1_0": (1.15, 0.5), "Q4_K_M": (1.15, 0.5)}
PROBES = {"SSM": "blk.0.ssm_alpha.weight", "ATTENTION": "blk.11.attn_k.weight"}


def random_blocks(random: Any, count: int, kind: str, spread: float) -> Any:
    """Return random blocks, each with a scale of its own, for weights of about that spread."""
    import numpy as np

    from nawah_lib.onebit.container import BLOCK_SIZES, BY_NAME

    blocks = random.integers(2**16, size=(count, BLOCK_SIZES[BY_NAME[kind]][1] // 2), dtype="u2")
    if kind == "Q2_0":  # A third of the weights at each level
        codes = np.arange(2**16, dtype="u2")
        ternary = codes[codes & codes >> 1 & 0x5555 == 0]
        blocks = ternary[blocks % len(ternary)]
    # Where a block has a float16, and that as a multiple of the spread
    halves = {"Q4_K": {0: 1 / 300, 1: 7.5 / 300}, "Q6_K": {-1: 1 / 1400}}.get(kind, {0: 0.8})
    scales = spread * (0.75 + random.random(count, np.float32) / 2)
    for place, factor in halves.items():
        blocks[:, place] = (factor * scales).astype(np.float16).view(np.uint16)
    return blocks


def type_of(name: str, kind: str, blocks: int) -> str:
    """Return a matrix's type. For Q4_K_M it is the one that `llama-quantize` gives a tied model."""
    if kind != "Q4_K_M":
        return kind
    block, edge = int(name.split(".")[1]) if "blk." in name else 0, blocks // 8
    favoured = block < edge or block >= 7 * blocks // 8 or (block - edge) % 3 == 2
    finer = favoured and ("attn_v" in name or "ffn_down" in name)
    return "Q6_K" if finer or "blk." not in name else "Q4_K"


def write_model(path: Path, shape: "Shape", kind: str) -> None:
    """Write random blocks, and a vocabulary as large as the real one, merges and all."""
    from tokenizers.pre_tokenizers import ByteLevel

    from nawah_lib.onebit import standin
    from nawah_lib.onebit.container import BLOCK_SIZES, BY_NAME, write_gguf

    layouts = dict(standin.layouts(shape))
    matrices = [name for name, layout in layouts.items() if layout.kind.name != "F32"]
    kinds = {name: BY_NAME[type_of(name, kind, shape.blocks)] for name in matrices}
    layouts |= {name: layouts[name]._replace(kind=own) for name, own in kinds.items()}
    in_turn = iter(kinds.values())

    def draw(random: Any, size: tuple[int, ...], spread: float) -> Any:
        own = next(in_turn)
        return random_blocks(random, size[0] * size[1] // BLOCK_SIZES[own][0], own.name, spread)

    letters = sorted(ByteLevel.alphabet())
    pairs = list(product(letters, letters))
    merges = chain(pairs, product([a + b for a, b in pairs], letters))
    header = standin.header(shape, list(islice(merges, shape.vocabulary - 257)))
    write_gguf(path, header, layouts, standin.random_tensors(shape, 0, draw))


def model_file(folder: Path, name: str, kind: str = "Q1_0") -> Path:
    from nawah_lib.onebit.standin import SHAPES

    if not (path := folder / f"random-{name}-{kind}.gguf").exists():
        apart(write_model, path, SHAPES[name], kind)
    return path


def quantised(source: Path, kind: str) -> Path:
    """Return llama.cpp's quantisation of a file."""
    if not (path := source.with_name(f"{source.stem}-{kind}.gguf")).exists():
        command = ["llama-quantize", "--allow-requantize", source, path.with_suffix(".part"), kind]
        subprocess.run([*map(str, command)], check=True, capture_output=True)
        path.with_suffix(".part").rename(path)
    return path


def smollm2(folder: Path, kind: str) -> Path:
    if not (path := folder / "SmolLM2.gguf").exists():
        apart(command, "convert", SMOLLM2, "-o", path, "--type", "F16")
    return quantised(path, kind)


def timed(step: Callable[[int], Any], count: int) -> Steps:
    """Return the seconds and the loss of each step."""
    results = []
    for index in range(count):
        start = time.perf_counter()
        loss = float(step(index))
        results.append((time.perf_counter() - start, loss))
    return results


def sequence(vocabulary: int) -> Any:
    import numpy as np

    return np.random.default_rng(0).integers(vocabulary, size=TOKENS + 1, dtype=np.int32)


def packed_steps(path: Path) -> tuple[Steps, float]:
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
    job = FinetuneJob(
        model, Examples([Example(sequence(model.config.vocab_size))], [], []), 25, micro_batch=1
    )
    with Stepper(job) as stepper:
        steps = timed(stepper.run, 1 + STEPS)
    del vocabulary
    return steps, peak_memory_gib()


def dense_model(path: Path, precision: str) -> Any:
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


def emulated_bfloat16() -> Any:
    """Multiply bfloat16 through small float32 tiles: torch's own emulation takes many minutes."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is not torch.ops.aten.mm.default or args[0].dtype != torch.bfloat16:
                return function(*args, **(kwargs or {}))
            left, right = args
            out = left.new_empty(len(left), right.shape[1])
            for at in range(0, right.shape[1], 1024):
                parts = zip(left.split(1024, 1), right[:, at : at + 1024].split(1024), strict=True)
                out[:, at : at + 1024] = sum(a.float() @ b.float() for a, b in parts)
            return out

    return Mode()


def dense_steps(path: Path, precision: str) -> tuple[Steps, float]:
    """Give PEFT its best of each: memory with checkpointing, and then speed without."""
    import peft
    import torch

    from nawah_lib.training.compat import disable_checkpointing, enable_checkpointing
    from nawah_lib.training.devices import has_bf16, tune

    model, cpu = dense_model(path, precision), torch.device("cpu")
    config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    tuned = peft.get_peft_model(model, config).train()
    trainable = [parameter for parameter in tuned.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 2e-4, weight_decay=0, fused=True)
    ids = torch.from_numpy(sequence(model.config.vocab_size)).long()

    def step(_: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(
            tuned(input_ids=ids[None, :-1]).logits[0].float(), ids[1:]
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    enable_checkpointing(model)
    model.disable_input_require_grads()
    native = precision == "float32" or has_bf16(cpu)
    with contextlib.nullcontext() if native else emulated_bfloat16():
        lean, memory = timed(step, 1), peak_memory_gib()
    disable_checkpointing(model)
    tune(cpu)  # The allocator's settings that our own loop gets
    return lean + timed(step, STEPS * native), memory


def compare_steps(folder: Path) -> list[Row]:
    paths = {kind: model_file(folder, "1.7B", kind) for kind in TARGETS}
    packed = {kind: apart(packed_steps, path) for kind, path in paths.items()}
    dense = {kind: apart(dense_steps, paths["Q2_0"], kind) for kind in ("float32", "bfloat16")}
    seconds = {}
    for kind, (steps, gib) in (packed | dense).items():
        print(f"{kind}: {gib:.2f} GiB; seconds and loss of each step: {steps}")
        if steps[1:]:
            seconds[kind] = min(taken for taken, _ in steps[1:])
    within = 0.02 if "bfloat16" in seconds else 1e-3
    gap = packed["Q2_0"][0][0][1] - dense["float32"][0][0][1]
    assert abs(gap) < within, "the two must compute the same first loss"
    fastest = min(dense.keys() & seconds.keys(), key=seconds.__getitem__)
    note = "" if "bfloat16" in seconds else " This processor has no bfloat16 instructions."
    work = f"Rank {RANK} on all 196 block matrices, {TOKENS} tokens a step, AdamW"
    timing = (
        f"{work}; the fastest of {STEPS} steps after a first. Ours recomputes activations, and "
        "multiplies Q2_0 in 16-bit fixed point. The baseline does not recompute, which is faster, "
        f"and runs at its fastest precision.{note}"
    )
    weighing = (
        f"{work}; resident, ours with the mapped file and the tokenizer. The baseline's is "
        "that of its first step, with checkpointing, which is less."
    )
    rows, peft = [], "transformers with PEFT, dense "
    for kind, (time_limit, memory_limit) in TARGETS.items():
        measure, theirs = f"1.7B shape at {kind}: time of a LoRA step", seconds[fastest]
        rows.append(
            Row(measure, "s", seconds[kind], peft + fastest, theirs, timing, None, time_limit)
        )
        measure, gib = f"1.7B shape at {kind}: peak memory of LoRA training", packed[kind][1]
        limits = {"bfloat16": memory_limit, "float32": 0.2 if kind == "Q1_0" else None}
        rows += [
            Row(measure, "GiB", gib, peft + name, dense[name][1], weighing, at_most=limit)
            for name, limit in limits.items()
        ]
    return rows


def rate(tokens: Iterable[object]) -> float:
    """Return tokens a second, from the median gap between those of an iterator."""
    times = [time.perf_counter() for _ in tokens]
    return 1 / statistics.median(later - earlier for earlier, later in pairwise(times))


def packed_generation(path: Path) -> float:
    from nawah_lib.onebit import Chat

    return rate(islice(Chat(path, device="cpu").tokens(PROMPT), NEW_TOKENS))


def dense_generation(source: str | Path, precision: str) -> float:
    """Time the model alone in a plain loop, without the overhead of transformers' `generate`."""
    import torch
    import transformers

    from nawah_lib.training.compat import CACHE

    if source == SMOLLM2:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=precision)
    else:
        model = dense_model(Path(source), precision).eval()

    @torch.inference_mode()
    def tokens() -> Iterator[torch.Tensor]:
        ids, cache = torch.tensor([PROMPT]), transformers.DynamicCache(config=model.config)
        for _ in range(NEW_TOKENS):
            ids = model(ids, use_cache=True, logits_to_keep=1, **{CACHE: cache}).logits.argmax(-1)
            yield ids

    return rate(tokens())


def llama_generation(path: Path) -> float:
    command = ["llama-bench", "-m", path, "-p", 0, "-n", NEW_TOKENS, "-t", cores(), "-r", 2]
    done = subprocess.run([*map(str, command), "-o", "json"], check=True, capture_output=True)
    (result,) = json.loads(done.stdout)
    return result["avg_ts"]


def generation_rows(name: str, path: Path, source: str | Path) -> list[Row]:
    method = (
        f"{NEW_TOKENS} greedy tokens with a cache, after a prompt of {len(PROMPT)}; from the "
        "median time of a token. transformers runs at the faster of float32 and bfloat16, in a "
        "plain loop without `generate`. llama.cpp's is `llama-bench`'s, with 8-bit activations."
    )
    ours, measure = apart(packed_generation, path), f"{name}: generation"
    dense = {kind: apart(dense_generation, source, kind) for kind in ("float32", "bfloat16")}
    best = max(dense, key=dense.__getitem__)
    return [
        Row(measure, "tokens/s", ours, f"transformers, dense {best}", dense[best], method, 1),
        Row(measure, "tokens/s", ours, "llama.cpp", llama_generation(path), method),
    ]


def generation(folder: Path) -> list[Row]:
    return generation_rows("SmolLM2-135M at Q8_0", smollm2(folder, "Q8_0"), SMOLLM2)


def one_bit_generation(folder: Path) -> list[Row]:
    path = model_file(folder, "1.7B")
    return generation_rows("1.7B shape at Q1_0", path, path)


def command(*arguments: object) -> tuple[str, float]:
    """Run `nawah`, and return what it printed and its peak memory."""
    from nawah_lib.cli import main

    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main([str(argument) for argument in arguments])
    assert status == 0, out.getvalue()
    return out.getvalue(), peak_memory_gib()


def probes(folder: Path) -> list[Row]:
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
            rows.append(Row(measure, "GiB", gib, LIMIT, LIMIT_GIB, method, at_most=1))
    return rows


def finetune(folder: Path) -> list[Row]:
    from nawah_lib.corpus.sample import sample_corpora
    from nawah_lib.runs.manifest import read_manifest

    path, steps = model_file(folder, "27B"), 2
    with tempfile.TemporaryDirectory() as scratch:
        short = ["--steps", steps, "--holdout-tokens", 16, "--prompts", "One", "--new-tokens", 2]
        options = ["--run-dir", scratch, "--device", "cpu", *short]
        _, gib = apart(command, "finetune", path, *sample_corpora()["en"], *options)
        result = read_manifest(Path(scratch, "finetune"))
    assert result
    metrics = result.metrics
    measure = (
        "27B shape: peak memory of fine-tuning, "
        f"at {metrics['training_seconds'] / steps:.0f} s a step"
    )
    method = (
        f"`nawah finetune` with its default rank 8 on all {metrics['pairs']} block matrices and "
        f"256 tokens a step, for {steps} steps, with a checkpoint and a short evaluation and "
        "generation; resident, the mapped file included."
    )
    return [Row(measure, "GiB", gib, LIMIT, LIMIT_GIB, method, at_most=1)]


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
