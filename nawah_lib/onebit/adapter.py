"""LoRA adapters in llama.cpp's GGUF form: choose targets, create, read and write."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from nawah_lib.onebit import container, publish
from nawah_lib.onebit.architecture import block_count, block_of, open_model
from nawah_lib.onebit.container import EMBEDDING, HEAD, GGUFFile, Layout
from nawah_lib.onebit.layers import mapped, packed_layers
from nawah_lib.onebit.q1 import expand
from nawah_lib.onebit.rotation import rotations
from nawah_lib.runs.errors import InputError

FORMAT_VERSION = 1
_VERSION_KEY = "nawah.format_version"
_BASE_KEY = "nawah.base_fingerprint"
_SYSTEM_KEY = "nawah.system_prompt"
_THINKING_KEY = "nawah.thinking"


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
    thinking: bool | None = None  # Whether it was trained on thoughts, where that is known

    def fits(self, model: GGUFFile) -> bool:
        """Tell whether it was made for these very weights, as far as it says."""
        return self.base_fingerprint in ("", model.fingerprint)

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
            **({} if self.thinking is None else {_THINKING_KEY: self.thinking}),
        }
        layouts = {name: Layout(Type.F32, half.shape) for name, half in halves.items()}
        container.write_gguf(path, metadata, layouts, halves.values())


def _pair_shapes(name: str, model: GGUFFile, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    rows, columns = model.tensors[name].shape
    # llama.cpp looks tokens up in the embedding's A, so it has a row for each.
    return ((rows, rank), (columns, rank)) if name == EMBEDDING else ((rank, columns), (rows, rank))


def check_target(model: GGUFFile, name: str) -> None:
    """Refuse a tensor that cannot take a pair."""
    if not model.is_matrix(name):
        close = get_close_matches(name, [one for one in model.tensors if model.is_matrix(one)], 1)
        raise InputError(
            f"{model.path}: the target {name} is missing, or no matrix. Name a tensor such as "
            f"{close[0] if close else 'blk.0.ffn_up.weight'}, a kind such as ffn_up, or all."
        )
    if name == EMBEDDING and (HEAD not in model.tensors or name in rotations(model)):
        cause = "stored rotated" if HEAD in model.tensors else "also the output layer"
        raise InputError(
            f"{model.path}: {EMBEDDING} is {cause} here, so llama.cpp cannot apply a pair to it. "
            "Choose other targets."
        )


def choose_targets(model: GGUFFile, patterns: Sequence[str]) -> list[str]:
    """Return the matrices that the patterns name, in the order of their blocks.

    A pattern is a name (`blk.0.ffn_up.weight`), a kind (`ffn_up`), either with `*` and `?`, or
    `all` for every matrix inside the blocks. Commas separate several. In a 1-bit qwen3 or qwen35
    file, a pattern that finds Q1_0 matrices takes only those.
    """
    usable = [name for name in model.tensors if block_of(name) < block_count(model)]
    wanted = [part.strip() for pattern in patterns for part in pattern.split(",") if part.strip()]
    chosen: set[str] = set()
    for pattern in wanted or ["(none given)"]:
        glob = "blk.*" if pattern == "all" else pattern
        forms = [f"{block}{glob}{end}" for block in ("", "blk.*.") for end in ("", ".weight")]
        found = [name for name in usable if any(fnmatchcase(name, form) for form in forms)]
        matrices = [name for name in found if model.is_matrix(name)]
        if model.architecture in ("qwen3", "qwen35"):
            matrices = [n for n in matrices if model.tensors[n].kind == Type.Q1_0] or matrices
        for name in matrices or [pattern]:
            check_target(model, name)
        chosen.update(matrices)
    return sorted(chosen, key=lambda name: (block_of(name), name))


def new_adapter(
    model: GGUFFile, targets: Sequence[str], rank: int, alpha: float | None, seed: int
) -> Adapter:
    """Return a standard fresh adapter, which changes nothing yet: A is random and B is zero."""
    names, alpha = choose_targets(model, targets), 2 * rank if alpha is None else alpha
    highest = max(256, *(min(model.tensors[name].shape) for name in names))
    if not (1 <= rank <= highest and 0 < alpha <= np.finfo(np.float32).max and seed >= 0):
        raise InputError(
            f"The rank is {rank}, alpha is {alpha} and the seed is {seed}. Choose a rank from 1 to "
            f"{highest}, a positive alpha, and a seed of 0 or more."
        )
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
    file = container.open_gguf(location)
    if (version := file.metadata.get(_VERSION_KEY, 1)) not in range(FORMAT_VERSION + 1):
        raise InputError(
            f"{file.path}: format version {version}, but this Nawah reads up to {FORMAT_VERSION}. "
            "Upgrade Nawah."
        )
    header, alpha = file.metadata, file.metadata.get("adapter.lora.alpha", math.nan)

    def require(holds: object, fault: str) -> None:
        if not holds:
            raise InputError(
                f"{file.path}: {fault}. Make one for {model.path} with `nawah adapter`."
            )

    kind = header.get("general.type"), header.get("adapter.type"), file.architecture
    is_lora = kind == ("adapter", "lora", model.architecture) and file.tensors
    require(is_lora, f"not a LoRA adapter for the architecture {model.architecture}")
    require(isinstance(alpha, int | float) and 0 <= alpha < math.inf, f"its alpha is {alpha}")
    activated = any(key.startswith("adapter.alora.") for key in header)
    require(not activated, "adapter.alora limits it to certain tokens, which Nawah does not apply")
    pairs = {}
    for target in dict.fromkeys(re.sub(r"\.lora_[ab]$", "", name) for name in file.tensors):
        require(model.is_matrix(target) and target not in file.tensors, f"{target} has no place")
        check_target(model, target)
        halves = []
        for name in (f"{target}.lora_a", f"{target}.lora_b"):
            require(name in file.tensors, f"{name} is missing")
            stored = file.tensors[name]
            halves.append(expand(mapped(stored), stored.kind).view(stored.shape).clone())
            require(halves[-1].isfinite().all(), f"{name} holds a NaN or an infinity")
        a, b = pairs[target] = halves[0], halves[1]
        fits = (a.shape, b.shape) == _pair_shapes(target, model, b.shape[-1])
        require(fits, f"the pair of {target} has the wrong shape, {[*a.shape]} and {[*b.shape]}")
    base, system = (str(header.get(key, "")) for key in (_BASE_KEY, _SYSTEM_KEY))
    thinking = bool(header[_THINKING_KEY]) if _THINKING_KEY in header else None
    return Adapter(file.architecture, float(alpha), pairs, base, system or None, thinking)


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
    with publish.publishing_gguf(Path(path), "adapter", force, [file.path]) as partial:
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
    recorded = model.base_fingerprint, model.system_prompt, model.thinking
    return Adapter(model.architecture, alpha, pairs, *recorded)


def save_adapter(model: Any, path: str | os.PathLike[str], *, force: bool = False) -> None:
    """Write the pairs of a model from `load_model`. Replacing a trained one takes `force`."""
    adapter, is_fresh = adapter_of(model), publish.content_of(Path(path)) == "a fresh adapter"
    with publish.publishing_gguf(Path(path), "adapter", force or is_fresh) as partial:
        adapter.write(partial)
