"""Show that next-token cross-entropy flows through a whole packed model into one LoRA pair."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F
from transformers import DynamicCache

from nawah_lib.onebit import MICRO_BATCH, PROBE_TEXT, architecture
from nawah_lib.onebit.adapter import Adapter, check_target, read_adapter
from nawah_lib.onebit.architecture import block_count, context_length, open_model
from nawah_lib.onebit.audit import (
    base_tensors,
    changed_bytes,
    checksum,
    expanded_bytes,
    trace_gradients,
)
from nawah_lib.onebit.container import EMBEDDING, GGUFFile
from nawah_lib.onebit.layers import lora_parameters, packed_layers
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError
from nawah_lib.training.compat import CACHE
from nawah_lib.training.devices import choose_device, explaining_out_of_memory

TARGETS = {"SSM": "blk.0.ssm_alpha.weight", "ATTENTION": "blk.11.attn_k.weight"}
_TENSORS = {"SSM": architecture.RECURRENT, "ATTENTION": architecture.ATTENTION}
LEAST_CHANGE = 1e-12


@dataclass
class ProbeReport:
    """The probe's keys and values in order, and the first gradient's norm after each block."""

    show: Callable[[str], None] | None = None
    lines: list[tuple[str, str]] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def add(self, **values: object) -> None:
        for key, value in values.items():
            text = f"{value:.12f}" if isinstance(value, float) else str(value)
            self.lines.append((key, text))
            if self.show:
                self.show(f"{key}={text}")

    def check(self, key: str, holds: bool, cause: str) -> None:
        self.add(**{f"CHECK_{key}": "PASS" if holds else "FAIL"})
        if not holds:
            self.failures.append(cause)


def probe_targets(model: GGUFFile, mode: str = "BOTH", target: str = "") -> dict[str, str]:
    """Return mode -> target. A target implies its mode, and a mode its usual target.

    In a model with fewer blocks, that is the nearest of its kind. BOTH means the modes it allows.
    """
    if target:
        return {(_mode_of(target) or "SSM") if mode == "BOTH" else mode: target}
    usual = {}
    for kind, name in TARGETS.items():
        _, last, leaf = name.split(".", 2)
        for block in range(int(last) + 1):
            if (nearer := f"blk.{block}.{leaf}") in model.tensors:
                usual[kind] = nearer
    return (usual or TARGETS) if mode == "BOTH" else {mode: usual.get(mode, TARGETS[mode])}


def _mode_of(target: str) -> str | None:
    return next((m for m, leaves in _TENSORS.items() if target.split(".", 2)[-1] in leaves), None)


def _check_request(model: GGUFFile, mode: str, target: str, context: int, any_model: bool) -> None:
    check_target(model, target)
    blocks, kind = block_count(model), model.tensors[target].kind.name
    if not any_model and (model.architecture, blocks, kind) != ("qwen35", 64, "Q1_0"):
        raise InputError(
            f"{model.path}: a {model.architecture} with {blocks} blocks and a {kind} target, not "
            "Q1_0 in a qwen35 with 64. Pass --any-model to probe it all the same."
        )
    if _mode_of(target) != mode or not (any_model or target == TARGETS[mode]):
        raise InputError(
            f"The mode {mode} does not fit the target {target}. Choose SSM or ATTENTION, as in "
            f"{TARGETS}, or with --any-model another matrix that only that kind of block has."
        )
    if context not in range(MICRO_BATCH, (longest := context_length(model)) + 1, MICRO_BATCH):
        raise InputError(f"The context is {context}. Choose a multiple of 8, at most {longest}.")


@explaining_out_of_memory("Out of memory in the probe. Lower context, or choose another device.")
def run_probe(
    model: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | Adapter,
    mode: str,
    target: str,
    *,
    text: str = PROBE_TEXT,
    context: int = MICRO_BATCH,
    any_model: bool = False,
    device: str = "auto",
    show: Callable[[str], None] | None = None,
) -> ProbeReport:
    """Run the probe, passing each line to `show` once it is known. No file is written to.

    A check that fails raises `InputError`, after all the lines.
    """
    file, mode, report = open_model(model), mode.upper(), ProbeReport(show)
    _check_request(file, mode, target, context, any_model)
    pairs = adapter if isinstance(adapter, Adapter) else read_adapter(adapter, file)
    if target not in pairs.pairs:
        raise InputError(f"{adapter}: no pair for {target}. Make one with `nawah adapter`.")
    if not text:
        raise InputError("The probe's text is empty. Give a few words, or leave it out.")
    # While B is zero no gradient reaches A, so it can move only in a second step.
    actual = context if pairs.pairs[target][1].any() else max(context, 2 * MICRO_BATCH)
    vocabulary = Vocabulary(file)
    tokens = (vocabulary.encode(text) + [vocabulary.eos] * actual)[: actual + 1]
    network = build_model(file, pairs, choose_device(device))
    ids, halves = torch.tensor([tokens], device=network.device), lora_parameters(network)
    for name, half in halves.items():
        half.requires_grad_(name.rpartition(".")[0] == target)

    # Every value that is reported is read from the model.
    layer, expected = packed_layers(network)[target], actual // MICRO_BATCH
    pair = {"A": halves[f"{target}.lora_a"], "B": halves[f"{target}.lora_b"]}
    trainable = [
        name for name, tensor in base_tensors(file, network).items() if tensor.requires_grad
    ]
    report.add(
        PROBE_MODE=mode,
        PROBE_SCOPE="FULL_MODEL_CROSS_ENTROPY_BACKWARD",
        TARGET_TENSOR=layer.name,
        MODEL_ARCHITECTURE=file.architecture,
        MODEL_BLOCK_COUNT=len(network.model.layers),
        TARGET_BASE_TYPE=layer.kind.name,
        ADAPTER_PARAMETER_COUNT=sum(p.requires_grad for p in halves.values()),
        ADAPTER_A_PARAM=int(pair["A"].requires_grad),
        ADAPTER_B_PARAM=int(pair["B"].requires_grad),
        ADAPTER_A_BUFFER=pair["A"].device,
        ADAPTER_B_BUFFER=pair["B"].device,
        CONTEXT_REQUESTED=context,
        CONTEXT_ACTUAL=actual,
        CONTEXT_BATCH=actual,
        CONTEXT_UBATCH=MICRO_BATCH,
        TRAINABLE_MODEL_PARAMETER_COUNT=len(trainable),
        DATASET_SEQUENCE_LENGTH=actual,
        DATASET_SEQUENCE_COUNT=len(ids),
        DATASET_SHARD_COUNT=len(ids),  # A shard is one sequence.
        OPTIMIZER_EXPECTED_CALLBACK_COUNT=expected,
    )
    checksums = {name: checksum(tensor) for name, tensor in base_tensors(file, network).items()}
    before = {letter: half.detach().double() for letter, half in pair.items()}
    report.add(PROBE_BACKWARD_BEGIN=1)
    losses, gaps, expanded = _train(network, ids, report)
    moved = {letter: float((pair[letter].detach() - before[letter]).abs().max()) for letter in pair}
    counts = {
        name: changed_bytes(checksums[name], x) for name, x in base_tensors(file, network).items()
    }
    changed = [name for name, count in counts.items() if count]
    report.add(
        PROBE_BACKWARD_RETURNED=1,
        LOSS_CROSS_ENTROPY=sum(losses) / len(losses),
        CALLBACK_COUNT=len(losses),
        CALLBACK_EXPECTED_COUNT=expected,
        LORA_A_MAX_CHANGE=moved["A"],
        LORA_B_MAX_CHANGE=moved["B"],
        BASE_CHANGED_BYTES=sum(counts.values()),
    )
    check, block = report.check, ".".join(target.split(".")[:2])
    check("CROSS_ENTROPY_FORWARD", all(map(math.isfinite, losses)), "the loss is NaN or infinite")
    whole = not gaps and len(losses) == expected
    check("COMPLETE_MODEL_BACKWARD", whole, f"no finite gradient reached {gaps[-3:]}")
    for letter, change in moved.items():
        cause = f"{letter} moved by {change:.3g}, not by more than {LEAST_CHANGE}"
        check(f"TARGET_LORA_{letter}_BACKWARD", LEAST_CHANGE < change < math.inf, cause)
    check("BASE_MODEL_PARAMS_ZERO", not trainable, f"base tensors are trainable: {trainable[:3]}")
    check("PACKED_Q1_BASE_FROZEN", not changed, f"bytes of the base changed in {changed[:3]}")
    report.add(PERSISTENT_EXPANDED_WEIGHT_BYTES=expanded)
    if expanded:
        report.failures.append(f"{expanded:,} bytes of expanded weights were kept")
    crossed = not any(f"{gap}.".startswith(f"{block}.") for gap in gaps)
    check(f"COMPLETE_{mode}_BLOCK_BACKWARD", crossed, f"the gradient did not cross all of {block}")
    if report.failures:
        raise InputError(f"The {mode} probe failed: {'; '.join(report.failures)}.")
    report.add(FINAL_STATUS="PASS")
    return report


def _train(
    model: Any, ids: torch.Tensor, report: ProbeReport
) -> tuple[list[float], list[str], int]:
    """Take a step on each micro-batch.

    Return the losses, the places that no gradient reached, and the bytes of expanded weights.
    """
    # All that is trainable is stepped, so that a base tensor left so would really change.
    trainable = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 1e-4, (0.9, 0.999), 1e-8, weight_decay=0)
    windows = ids.unfold(1, MICRO_BATCH + 1, MICRO_BATCH).unbind(1)
    blocks = {f"blk.{index}": block for index, block in enumerate(model.model.layers)}
    inner = {name: x for name, x in packed_layers(model).items() if name != EMBEDDING}
    for name, block in blocks.items():
        inner[f"{name}.attn_norm"] = block.input_layernorm
        inner[f"{name}.ffn_norm"] = block.post_attention_layernorm
    norms, cache = trace_gradients(blocks | inner), _DetachedCache(config=model.config)
    options: dict[str, Any] = {CACHE: cache} if len(windows) > 1 else {}
    if ids.is_cpu:  # transformers would pad 8 tokens to a chunk of 64, in every recurrent block.
        options["chunk_size"] = MICRO_BATCH
    losses, gaps, expanded = [], [], 0
    saved: list[torch.Tensor] = []  # The constants that the backward pass needs

    def save(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.requires_grad:
            saved.append(tensor)
        return tensor.detach()

    for index, window in enumerate(windows, 1):
        # With this the gradient crosses the blocks before the target's as well.
        embedded = model.model.embed_tokens(window[:, :-1]).detach().requires_grad_()
        with saved_tensors_hooks(save, lambda tensor: tensor):
            logits = model(inputs_embeds=embedded, **options).logits
        loss = F.cross_entropy(logits[0], window[0, 1:])
        norms.update(dict.fromkeys(norms, math.nan))
        if loss.requires_grad:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        cache.detach()
        losses.append(loss.item())
        gaps += [x for x, n in norms.items() if not math.isfinite(n) or (x in blocks and n == 0)]
        if index in (1, len(windows)):
            expanded = max(expanded, expanded_bytes(model, saved))
        saved.clear()
        report.gradient_norms = report.gradient_norms or [norms[name] for name in blocks]
        report.add(CALLBACK_INDEX=index, CALLBACK_MAX=len(windows), CALLBACK_LOSS=losses[-1])
    return losses, gaps, expanded


class _DetachedCache(DynamicCache):
    """What earlier micro-batches leave to later ones: their context, but no gradient."""

    def get_recurrent_state(self, *args: Any, **options: Any) -> torch.Tensor | None:
        # The cache overwrites its state in place, while the backward pass still needs it.
        state = super().get_recurrent_state(*args, **options)
        return None if state is None else state.clone()

    def detach(self) -> None:
        for layer in self.layers:
            kept = vars(layer)
            for place in (kept, kept.get("conv_states", {}), kept.get("recurrent_states", {})):
                place.update({k: v.detach() for k, v in place.items() if torch.is_tensor(v)})
