"""LoRA adapters in llama.cpp's GGUF form: choose targets, create, read and write."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from nawah_lib.onebit import architecture
from nawah_lib.onebit.architecture import EMBEDDING, HEAD, block_count, open_model
from nawah_lib.onebit.container import GGUFFile, Layout, open_gguf, write_gguf
from nawah_lib.onebit.layers import mapped, packed_layers
from nawah_lib.onebit.publish import content_of, publishing_gguf
from nawah_lib.onebit.q1 import expand
from nawah_lib.runs.errors import InputError, nearest

FORMAT_VERSION = 1
_VERSION_KEY = "nawah.format_version"
_BASE_KEY = "nawah.base_fingerprint"
_SYSTEM_KEY = "nawah.system_prompt"
_REMAKE = "Make the adapter for this model with `nawah adapter`."


@dataclass(frozen=True)
class Adapter:
    """Pairs (A, B) by the name of the tensor that each one updates by (alpha / rank) * B @ A.

    As in llama.cpp, an alpha of 0 stands for each pair's rank.
    """

    architecture: str
    alpha: float
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]]
    base_fingerprint: str = ""  # Of the model that it was made for, where that is known
    system: str | None = None  # The system prompt that it was trained with

    def fits(self, model: GGUFFile) -> bool:
        """Tell whether it was made for these very weights, as far as it says."""
        return self.base_fingerprint in ("", model.fingerprint)

    def describe(self) -> str:
        """Say how many pairs and parameters it has."""
        size = sum(half.numel() for pair in self.pairs.values() for half in pair)
        rank = max(b.shape[1] for _, b in self.pairs.values())
        return f"{len(self.pairs):,} pairs of rank {rank}, {size:,} parameters"

    def write(self, path: Path) -> None:
        """Write the adapter atomically, in float32."""
        halves = {
            f"{name}.lora_{letter}": half.detach().float().cpu().numpy()
            for name, pair in self.pairs.items()
            for letter, half in zip("ab", pair, strict=True)
        }
        metadata = {
            "general.architecture": self.architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": float(self.alpha),
            _VERSION_KEY: FORMAT_VERSION,
            **({_BASE_KEY: self.base_fingerprint} if self.base_fingerprint else {}),
            **({_SYSTEM_KEY: self.system} if self.system else {}),
        }
        layouts = {name: Layout(Type.F32, half.shape) for name, half in halves.items()}
        write_gguf(path, metadata, layouts, halves.values())


def _pair_shapes(name: str, model: GGUFFile, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, columns = model.tensors[name].shape
    # llama.cpp looks tokens up in the embedding's A, so it has a row for each.
    return ((rows, rank), (columns, rank)) if name == EMBEDDING else ((rank, columns), (rows, rank))


def _is_matrix(model: GGUFFile, name: str) -> bool:
    return len(model.tensors[name].shape) == 2 and "conv1d" not in name


def check_target(model: GGUFFile, name: str, *, only_q1: bool = True) -> None:
    """Refuse a tensor that cannot take a pair."""
    if name not in model.tensors:
        known = [other for other in model.tensors if _is_matrix(model, other)]
        hint = nearest(name, known) if known else "The model has no matrix."
        if len(hint) > 200:
            hint = f"Name a tensor such as {known[-1]}, a kind such as ffn_up, or all."
        raise InputError(f"{model.path}: the target {name} is missing from the model. {hint}")
    tensor = model.tensors[name]
    about = f"{model.path}: the target {name} is {tensor.kind.name} {tensor.shape}, not Q1_0"
    if not _is_matrix(model, name):
        raise InputError(f"{about} nor any other matrix. Choose a matrix, such as ffn_up.")
    if only_q1 and tensor.kind != Type.Q1_0:
        raise InputError(f"{about}. Choose a Q1_0 matrix, or admit any type with --any-model.")
    if name == EMBEDDING and HEAD not in model.tensors:
        raise InputError(
            f"{model.path}: {EMBEDDING} is also the output layer here, and llama.cpp cannot apply "
            "a pair to both. Choose other targets."
        )


def choose_targets(model: GGUFFile, patterns: Sequence[str]) -> list[str]:
    """Return the matrices that the patterns name, in the order of their blocks.

    A pattern is a name (`blk.0.ffn_up.weight`), a kind (`ffn_up`), either with `*` and `?`, or
    `all` for every matrix inside the blocks. Commas separate several. In a 1-bit qwen3 or qwen35
    file, a pattern that finds Q1_0 matrices takes only those.
    """
    usable = [name for name in model.tensors if _block_of(name) < block_count(model)]
    wanted = [part.strip() for pattern in patterns for part in pattern.split(",") if part.strip()]
    if not wanted:
        raise InputError("No target was named. Name a tensor, a kind such as ffn_up, or all.")
    chosen: set[str] = set()
    for pattern in wanted:
        glob = "blk.*" if pattern == "all" else pattern
        forms = [f"{block}{glob}{end}" for block in ("", "blk.*.") for end in ("", ".weight")]
        found = [name for name in usable if any(fnmatchcase(name, form) for form in forms)]
        matrices = [name for name in found if _is_matrix(model, name)]
        if model.architecture in ("qwen3", "qwen35"):
            matrices = [n for n in matrices if model.tensors[n].kind == Type.Q1_0] or matrices
        for name in matrices or found or [pattern]:
            check_target(model, name, only_q1=False)
        chosen.update(matrices)
    return sorted(chosen, key=lambda name: (_block_of(name), name))


def _block_of(name: str) -> int:
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else -1


def new_adapter(
    model: GGUFFile, targets: Sequence[str], rank: int, alpha: float | None, seed: int
) -> Adapter:
    """Return a standard fresh adapter, which changes nothing yet: A is random and B is zero."""
    names, alpha = choose_targets(model, targets), 2 * rank if alpha is None else alpha
    widest = max(min(model.tensors[name].shape) for name in names)
    if not 1 <= rank <= max(widest, 256):
        raise InputError(f"The rank is {rank}. Choose one from 1 to {max(widest, 256)}.")
    if not 0 < alpha <= np.finfo(np.float32).max:
        raise InputError(f"alpha is {alpha}. Choose a positive number, such as twice the rank.")
    if seed < 0:
        raise InputError(f"The seed is {seed}. Choose one that is not negative.")
    random = np.random.default_rng(seed)
    pairs = {}
    for name in names:
        a_shape, b_shape = _pair_shapes(name, model, rank)
        bound = 1 / math.sqrt(a_shape[1])  # As torch starts a linear layer, and PEFT its A
        a = torch.from_numpy(random.uniform(-bound, bound, a_shape).astype(np.float32))
        pairs[name] = a, torch.zeros(b_shape)
    # The file will hold alpha as a float32, and training must use the same number.
    return Adapter(model.architecture, float(np.float32(alpha)), pairs, model.fingerprint)


def read_adapter(location: str | os.PathLike[str], model: GGUFFile) -> Adapter:
    """Read an adapter into memory, and check that it fits the model."""
    file = open_gguf(location)
    if (version := file.metadata.get(_VERSION_KEY, 1)) not in range(FORMAT_VERSION + 1):
        raise InputError(
            f"{file.path}: format version {version}, but this Nawah reads up to {FORMAT_VERSION}. "
            "Upgrade Nawah."
        )
    if fault := _fault(file, model):
        raise InputError(f"{file.path}: {fault}. {_REMAKE}")
    targets = dict.fromkeys(name.rpartition(".")[0] for name in file.tensors)
    pairs = {target: _read_pair(file, target, model) for target in targets}
    alpha, base = file.metadata["adapter.lora.alpha"], file.metadata.get(_BASE_KEY, "")
    system = file.metadata.get(_SYSTEM_KEY, "")
    return Adapter(file.architecture, float(alpha), pairs, str(base), str(system) or None)


def _fault(file: GGUFFile, model: GGUFFile) -> str:
    """Say why a file is no plain LoRA adapter for a model's architecture; "" if it is one."""
    header, alpha = file.metadata, file.metadata.get("adapter.lora.alpha")
    if (header.get("general.type"), header.get("adapter.type")) != ("adapter", "lora"):
        return "not a LoRA adapter (general.type must be adapter, and adapter.type lora)"
    if file.architecture != model.architecture:
        return f"made for the architecture {file.architecture!r}, not {model.architecture!r}"
    if not isinstance(alpha, int | float) or not 0 <= alpha < math.inf:
        return f"adapter.lora.alpha is {alpha}, not 0 or more"
    if key := next((key for key in header if key.startswith("adapter.alora.")), None):
        return f"with {key} it acts only after certain tokens, which Nawah does not apply"
    halves = {f"{name.rpartition('.')[0]}.lora_{x}" for name in file.tensors for x in "ab"}
    if unknown := file.tensors.keys() - halves:
        return f"tensor {min(unknown)} is neither a lora_a nor a lora_b"
    if missing := halves - file.tensors.keys():
        return f"half a pair, as {min(missing)} is missing"
    return "" if halves else "holds no pair"


def _read_pair(file: GGUFFile, target: str, model: GGUFFile) -> tuple[torch.Tensor, torch.Tensor]:
    names = [f"{target}.lora_a", f"{target}.lora_b"]
    try:
        check_target(model, target, only_q1=False)
    except InputError as error:
        raise InputError(f"{file.path} does not fit {error}") from None
    stored = [file.tensors[name] for name in names]
    shapes = tuple(tensor.shape for tensor in stored)
    if shapes != (expected := _pair_shapes(target, model, shapes[1][-1])):
        raise InputError(
            f"{file.path}: the pair of {target} has the wrong shape: lora_a is {shapes[0]} and "
            f"lora_b {shapes[1]}, but {expected[0]} and {expected[1]} would fit {model.path}. "
            + _REMAKE
        )
    a, b = (expand(mapped(tensor), tensor.kind).clone() for tensor in stored)
    for name, half in zip(names, (a, b), strict=True):
        if not half.isfinite().all():
            raise InputError(f"{file.path}: {name} holds a NaN or an infinity. {_REMAKE}")
    return a, b


def create_adapter(
    model: str | os.PathLike[str],
    path: str | os.PathLike[str],
    targets: str | Sequence[str] = "all",
    *,
    rank: int = 8,
    alpha: float | None = None,
    seed: int = 1234,
    force: bool = False,
) -> Adapter:
    """Write a fresh adapter for a model's `targets`. alpha defaults to twice the rank."""
    file = open_model(model)
    patterns = [targets] if isinstance(targets, str) else targets
    adapter = new_adapter(file, patterns, rank, alpha, seed)
    with publishing_gguf(Path(path), "adapter", force=force, inputs=[file.path]) as partial:
        adapter.write(partial)
    return adapter


def adapter_of(model: Any) -> Adapter:
    """Return the pairs of a model from `load_model` as they are now."""
    halves = {
        name: (layer.lora_a, layer.lora_b, layer.alpha)
        for name, layer in packed_layers(model).items()
        if layer.lora_a is not None and layer.lora_b is not None
    }
    if not halves:
        raise InputError("The model has no adapter to save. Load it with one.")
    # A file has one alpha, so where a layer has another, its B makes up for that.
    alpha = max(abs(own) for _, _, own in halves.values()) or 1.0
    pairs: dict[str, tuple[torch.Tensor, torch.Tensor]] = {
        name: (a, b if own == alpha else b * (own / alpha)) for name, (a, b, own) in halves.items()
    }
    family = architecture.architecture_of(model.config)
    return Adapter(family, alpha, pairs, model.base_fingerprint, model.system_prompt)


def save_adapter(model: Any, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write the pairs of a model from `load_model`. Replacing a trained one takes `force`."""
    adapter, force = adapter_of(model), force or content_of(Path(path)) == "a fresh adapter"
    with publishing_gguf(Path(path), "adapter", force=force) as partial:
        adapter.write(partial)
