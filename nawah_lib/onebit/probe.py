"""Show that next-token cross-entropy flows through a whole packed model into one LoRA pair."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import functional as F
from transformers import DynamicCache

from nawah_lib.onebit import MICRO_BATCH, PROBE_TEXT, architecture, audit
from nawah_lib.onebit.adapter import Adapter, check_target, read_adapter
from nawah_lib.onebit.container import GGUFFile
from nawah_lib.onebit.layers import lora_parameters, mapped, packed_layers
from nawah_lib.onebit.model import build_model
from nawah_lib.onebit.vocabulary import Vocabulary
from nawah_lib.runs.errors import InputError
from nawah_lib.training.devices import choose_device

TARGETS = {"SSM": "blk.0.ssm_alpha.weight", "ATTENTION": "blk.11.attn_k.weight"}
_TENSORS = {"SSM": architecture.RECURRENT, "ATTENTION": architecture.ATTENTION}
LEAST_CHANGE = 1e-12


class ProbeFailure(InputError):
    """The probe ran, and a check did not hold."""


@dataclass
class ProbeReport:
    """The probe's keys and values in order, and the first gradient's norm after each block."""

    show: Callable[[str], None] | None = None
    lines: list[tuple[str, str]] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)

    def add(self, **values: object) -> None:
        for key, value in values.items():
            text = f"{value:.12f}" if isinstance(value, float) else str(value)
            self.lines.append((key, text))
            if self.show:
                self.show(f"{key}={text}")


def mode_of(target: str) -> str | None:
    """Return the mode whose kind of block has this tensor."""
    return next((m for m, leaves in _TENSORS.items() if target.split(".", 2)[-1] in leaves), None)


def usual_targets(model: GGUFFile) -> dict[str, str]:
    """Return each mode that a model allows with its usual target, or the nearest to that."""
    chosen = {}
    for mode, target in TARGETS.items():
        _, block, leaf = target.split(".", 2)
        names = (f"blk.{index}.{leaf}" for index in range(int(block), -1, -1))
        if name := next((name for name in names if name in model.tensors), None):
            chosen[mode] = name
    return chosen


def check_request(model: GGUFFile, mode: str, target: str, context: int, any_model: bool) -> None:
    """Refuse a mode, target or context that does not fit the model."""
    if mode not in TARGETS:
        raise InputError(f"The mode is {mode!r}. Choose SSM or ATTENTION.")
    blocks, longest = architecture.block_count(model), architecture.context_length(model)
    if not any_model and (model.architecture, blocks) != ("qwen35", 64):
        raise InputError(
            f"{model.path}: its architecture is {model.architecture} with {blocks} blocks, and the "
            "probe is for qwen35 with 64. Pass --any-model to probe it all the same."
        )
    check_target(model, target, only_q1=not any_model)
    if mode_of(target) != mode or not (any_model or target == TARGETS[mode]):
        kind = "a recurrent" if mode == "SSM" else "an attention"
        raise InputError(
            f"The mode {mode} does not fit the target {target}. It takes {TARGETS[mode]}, or with "
            f"--any-model another matrix that only {kind} block has."
        )
    if context % MICRO_BATCH or not 0 < context <= longest:
        raise InputError(
            f"The context is {context}. Choose a multiple of {MICRO_BATCH}, at most {longest}."
        )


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

    Bad input raises `InputError`, and a check that fails `ProbeFailure`, after all the lines.
    """
    file, mode, report = architecture.open_model(model), mode.upper(), ProbeReport(show)
    check_request(file, mode, target, context, any_model)
    pairs = adapter if isinstance(adapter, Adapter) else read_adapter(adapter, file)
    if target not in pairs.pairs:
        raise InputError(
            f"{adapter}: holds no pair for the target {target}. Make one with `nawah adapter`."
        )
    # While B is zero no gradient reaches A, so it can move only in a second step.
    actual = context if pairs.pairs[target][1].any() else max(context, 2 * MICRO_BATCH)
    ids = _token_ids(Vocabulary(file), text, actual + 1)
    with audit.watching_memory():
        network = build_model(file, pairs, choose_device(device))
        for name, parameter in lora_parameters(network).items():
            parameter.requires_grad_(name.rpartition(".")[0] == target)
        _Probe(file, network, mode, target, report).run(ids.to(network.device), context)
    return report


def _token_ids(vocabulary: Vocabulary, text: str, count: int) -> torch.Tensor:
    if not text:
        raise InputError("The probe's text is empty. Give a few words, or leave it out.")
    return torch.tensor([(vocabulary.encode(text) + [vocabulary.eos] * count)[:count]])


class _CarriedState(DynamicCache):
    """What earlier micro-batches leave to later ones: their context, but no gradient."""

    def get_recurrent_state(self, *args: Any, **options: Any) -> torch.Tensor | None:
        # The cache overwrites its state in place, while the backward pass still needs it.
        state = super().get_recurrent_state(*args, **options)
        return None if state is None else state.clone()

    def cut(self) -> None:
        for layer in self.layers:
            kept = vars(layer)
            for place in (kept, kept.get("conv_states", {}), kept.get("recurrent_states", {})):
                place.update({k: v.detach() for k, v in place.items() if torch.is_tensor(v)})


class _Probe:
    """One run on a loaded model. Every value that it reports is read from that model."""

    def __init__(
        self, file: GGUFFile, model: Any, mode: str, target: str, report: ProbeReport
    ) -> None:
        self.file, self.model, self.mode, self.report = file, model, mode, report
        self.layer = packed_layers(model)[target]
        self.adapter = lora_parameters(model)
        self.a, self.b = self.adapter[f"{target}.lora_a"], self.adapter[f"{target}.lora_b"]
        self.trace = audit.GradientTrace(model)
        self.losses: list[float] = []
        self.gaps: list[str] = []
        self.expanded = 0

    def _base(self) -> dict[str, torch.Tensor]:
        """Return the base model's tensors as the layers use them, and the rest of the file's."""
        pairs = {id(parameter) for parameter in self.adapter.values()}
        return {
            **{name: mapped(tensor) for name, tensor in self.file.tensors.items()},
            **{name: layer.packed for name, layer in packed_layers(self.model).items()},
            **{name: p for name, p in self.model.named_parameters() if id(p) not in pairs},
        }

    def _trainable_base(self) -> list[str]:
        return [name for name, tensor in self._base().items() if tensor.requires_grad]

    def run(self, ids: torch.Tensor, requested: int) -> None:
        report, context = self.report, ids.shape[1] - 1
        expected = context // MICRO_BATCH
        report.add(
            PROBE_MODE=self.mode,
            PROBE_SCOPE="FULL_MODEL_CROSS_ENTROPY_BACKWARD",
            TARGET_TENSOR=self.layer.name,
            MODEL_ARCHITECTURE=self.file.architecture,
            MODEL_BLOCK_COUNT=len(self.model.model.layers),
            TARGET_BASE_TYPE=self.layer.kind.name,
            ADAPTER_PARAMETER_COUNT=sum(p.requires_grad for p in self.adapter.values()),
            ADAPTER_A_PARAM=int(self.a.requires_grad),
            ADAPTER_B_PARAM=int(self.b.requires_grad),
            ADAPTER_A_BUFFER=self.a.device,
            ADAPTER_B_BUFFER=self.b.device,
            CONTEXT_REQUESTED=requested,
            CONTEXT_ACTUAL=context,
            CONTEXT_BATCH=context,
            CONTEXT_UBATCH=MICRO_BATCH,
            TRAINABLE_MODEL_PARAMETER_COUNT=len(self._trainable_base()),
            DATASET_SEQUENCE_LENGTH=context,
            DATASET_SEQUENCE_COUNT=len(ids),
            DATASET_SHARD_COUNT=len(ids),  # A shard is one sequence.
            OPTIMIZER_EXPECTED_CALLBACK_COUNT=expected,
        )
        ledger = audit.ByteLedger(self._base())
        before = self.a.detach().clone(), self.b.detach().clone()
        report.add(PROBE_BACKWARD_BEGIN=1)
        self._train(ids, expected)
        moved_a, moved_b = (
            float((now.detach().double() - then).abs().max())
            for now, then in zip((self.a, self.b), before, strict=True)
        )
        changed = ledger.changes(self._base())
        report.add(
            PROBE_BACKWARD_RETURNED=1,
            LOSS_CROSS_ENTROPY=sum(self.losses) / max(1, len(self.losses)),
            CALLBACK_COUNT=len(self.losses),
            CALLBACK_EXPECTED_COUNT=expected,
            LORA_A_MAX_CHANGE=moved_a,
            LORA_B_MAX_CHANGE=moved_b,
            BASE_CHANGED_BYTES=sum(changed.values()),
        )
        self._judge(expected, {"A": moved_a, "B": moved_b}, changed)

    def _train(self, ids: torch.Tensor, count: int) -> None:
        # All that is trainable is stepped, so that a base tensor left so would really change.
        trainable = [p for p in self.model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(trainable, 1e-4, (0.9, 0.999), 1e-8, weight_decay=0)
        options: dict[str, Any] = {}
        if count > 1:
            options["cache"] = _CarriedState(config=self.model.config)
        if ids.is_cpu:
            # transformers would pad 8 tokens to a chunk of 64, in every recurrent block.
            options["chunk_size"] = MICRO_BATCH
        for index in range(count):
            window = ids[:, index * MICRO_BATCH :][:, : MICRO_BATCH + 1]
            # With this the gradient crosses the blocks before the target's as well.
            embedded = self.model.model.embed_tokens(window[:, :-1]).detach().requires_grad_()
            logits = self.model(inputs_embeds=embedded, **options).logits
            loss = F.cross_entropy(logits[0], window[0, 1:])
            if index in (0, count - 1):
                self._count_expansions(embedded)
            self.trace.norms.clear()
            if loss.requires_grad:
                loss.backward()
            self.gaps += self.trace.gaps()
            if index == 0:
                blocks = range(len(self.model.model.layers))
                self.report.gradient_norms = [self.trace.norms.get(f"blk.{i}", 0) for i in blocks]
            optimizer.step()
            optimizer.zero_grad()
            if count > 1:
                options["cache"].cut()
            self.losses.append(loss.item())
            self.report.add(CALLBACK_INDEX=index + 1, CALLBACK_MAX=count, CALLBACK_LOSS=loss.item())
        self._count_expansions(embedded)

    def _count_expansions(self, embedded: torch.Tensor) -> None:
        self.expanded = max(self.expanded, audit.expanded_bytes(self.model, embedded.detach()))

    def _judge(self, expected: int, moved: dict[str, float], changed: dict[str, int]) -> None:
        causes: list[str] = []

        def check(key: str, holds: object, cause: str) -> None:
            self.report.add(**{f"CHECK_{key}": "PASS" if holds else "FAIL"})
            causes.extend([] if holds else [cause])

        finite = all(map(math.isfinite, self.losses))
        check("CROSS_ENTROPY_FORWARD", finite, "the loss is NaN or infinite")
        whole = not self.gaps and len(self.losses) == expected
        where = self.gaps[-1] if self.gaps else "every micro-batch"
        check("COMPLETE_MODEL_BACKWARD", whole, f"no finite gradient reached {where}")
        for letter, change in moved.items():
            cause = f"{letter} moved by {change:.3g}, not by more than {LEAST_CHANGE}"
            check(f"TARGET_LORA_{letter}_BACKWARD", LEAST_CHANGE < change < math.inf, cause)
        trainable = ", ".join(self._trainable_base()[:3])
        check("BASE_MODEL_PARAMS_ZERO", not trainable, f"base tensors are trainable: {trainable}")
        cause = f"bytes of the base changed, in {', '.join(list(changed)[:3])}"
        check("PACKED_Q1_BASE_FROZEN", not changed, cause)
        self.report.add(PERSISTENT_EXPANDED_WEIGHT_BYTES=self.expanded)
        if self.expanded:
            causes.append(f"{self.expanded:,} bytes of expanded weights were kept")
        block = self.layer.name.split(".")[:2]
        crossed = not any(gap.split(".")[:2] == block for gap in self.gaps)
        cause = f"the gradient did not cross all of {'.'.join(block)}"
        check(f"COMPLETE_{self.mode}_BLOCK_BACKWARD", crossed, cause)
        if causes:
            raise ProbeFailure(f"The {self.mode} probe failed: {'; '.join(causes)}.")
        self.report.add(FINAL_STATUS="PASS")
