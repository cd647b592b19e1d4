"""Load a GGUF file into transformers' own model class, with its matrices left packed."""

import logging
import os
from typing import Any

import torch
from torch import nn

from nawah_lib.onebit import architecture, kernel, layers
from nawah_lib.onebit.adapter import Adapter, read_adapter
from nawah_lib.onebit.architecture import ROPE_FACTORS, open_model
from nawah_lib.onebit.container import EMBEDDING, HEAD, GGUFFile, StoredTensor
from nawah_lib.onebit.layers import PackedEmbedding, PackedLinear, mapped, packed_layers
from nawah_lib.onebit.q1 import CODE_BITS, expand, scales_are_finite
from nawah_lib.onebit.rotation import GROUPED, rotations
from nawah_lib.runs.errors import InputError, warn
from nawah_lib.training.devices import explaining_out_of_memory, has_bf16


def load_model(
    path: str | os.PathLike[str],
    adapter: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device = "cpu",
    precision: str = "fp32",
) -> Any:
    """Return transformers' causal language model, whose matrices are the file's bytes.

    Only the adapter's pairs are trainable. On the CPU the bytes stay in the read-only map; another
    device gets a packed copy. `precision` is that of the products with those matrices: fp32, bf16,
    or auto for the fastest, which is bf16 where the hardware has it, and on a CPU without AMX
    16-bit fixed point for ternary matrices. All else is float32.
    """
    file = open_model(path)
    return build_model(file, read_adapter(adapter, file) if adapter else None, device, precision)


def build_model(
    file: GGUFFile,
    adapter: Adapter | None = None,
    device: str | torch.device = "cpu",
    precision: str = "fp32",
) -> Any:
    """Do `load_model`'s work for a file and an adapter that are already open."""
    dtypes = {"fp32": torch.float32, "bf16": torch.bfloat16}
    dtypes["auto"] = dtypes["bf16" if has_bf16(torch.device(device)) else "fp32"]
    if precision not in dtypes:
        raise InputError(f"The precision is {precision!r}. Choose auto, fp32 or bf16.")
    try:
        model = architecture.skeleton(file.metadata)
    except Exception as error:  # transformers and its validators raise many kinds.
        raise file.damaged(f"the header describes no model ({error!r})") from error
    _load_tensors(model, file)
    # Only AMX multiplies bfloat16 so fast that decoding ternary weights for it would pay.
    has_amx = dtypes[precision] == torch.bfloat16 and torch.cpu._is_amx_tile_supported()
    for name, layer in packed_layers(model).items():
        layer.precision = dtypes[precision]
        if precision == "auto" and not has_amx and isinstance(layer, PackedLinear):
            layer.in_fixed_point = kernel.takes_ternary(layer.packed.numpy(), layer.kind)
        if adapter and name in adapter.pairs:
            a, b = adapter.pairs[name]
            layer.attach(a, b, adapter.alpha or b.shape[1])
    if adapter and not adapter.fits(file):
        warn(f"The adapter was made for another base model than {file.path}, and is applied to it.")
    model.generation_config.use_cache = True
    model.precision = precision
    # A saved adapter records these.
    model.architecture, model.base_fingerprint = file.architecture, file.fingerprint
    model.system_prompt = adapter and adapter.system
    model.thinking = adapter and adapter.thinking
    if torch.device(device).type == "cpu":
        logging.getLogger("transformers.integrations.hub_kernels").addFilter(_not_about_gpus)
    with explaining_out_of_memory(
        f"Out of memory on {device}: {file.path} does not fit. Free that device, take a "
        "smaller file, or set device to cpu (--device cpu)."
    ):
        if HEAD not in file.tensors:  # `to` would copy a shared buffer once for each layer.
            model.lm_head.packed = model.model.embed_tokens.to(device).packed
        return model.to(device).eval()


def _load_tensors(model: Any, file: GGUFFile) -> None:
    """Give a skeleton a packed layer for each of a file's matrices, and its other tensors."""
    config, rotated = model.config, rotations(file)
    slots = architecture.slots(model, file.architecture, lambda name, _: name in file.tensors)
    # Leaving out a tensor, such as a bias, would silently give another model.
    extra = range(config.num_hidden_layers, file.metadata[f"{file.architecture}.block_count"])
    for name in file.tensors:
        if name not in slots and architecture.block_of(name) not in extra:
            raise file.damaged(f"tensor {name} has no place in a plain {file.architecture} model")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name, slot in slots.items():
        tied = name == HEAD and HEAD not in file.tensors
        tensor = _checked(file, EMBEDDING if tied else name, slot.shape)
        owner, _, leaf = slot.parameter.rpartition(".")
        module, order = model.get_submodule(owner), architecture.value_order(name, config)
        if isinstance(module, nn.Linear | nn.Embedding):
            layer = (PackedEmbedding if name == EMBEDDING else PackedLinear)(name, tensor)
            layer.rotation = rotated.get(name)
            if order is not None and name.endswith("ssm_out.weight"):
                layer.input_order = order.argsort()
                if layer.rotation and file.metadata.get(GROUPED):
                    layer.rotation.order = order
            elif order is not None:
                layer.output_order = order
            model.set_submodule(owner, layer)
            continue
        stored = expand(mapped(tensor), tensor.kind).view(tensor.shape)
        value = architecture.convert_small(name, stored if order is None else stored[order], config)
        if value.isnan().any() or (name == ROPE_FACTORS and value.min() <= 0):
            raise file.damaged(f"tensor {name} has values of the wrong sign")
        if name == ROPE_FACTORS:
            module.inv_freq = module.original_inv_freq = module.inv_freq / value
        else:
            setattr(module, leaf, nn.Parameter(value, requires_grad=False))


def _checked(file: GGUFFile, name: str, shape: tuple[int, ...]) -> StoredTensor:
    if (tensor := file.tensors.get(name)) is None:
        raise file.damaged(f"tensor {name} is missing")
    if tensor.shape != shape:
        raise file.damaged(f"tensor {name} is {tensor.shape}, but the header implies {shape}")
    parts = mapped(tensor).split(max(1, layers.CPU_TILE // shape[-1]))
    if tensor.kind in CODE_BITS:
        finite = all(scales_are_finite(part.numpy(), tensor.kind) for part in parts)
    else:  # A sum needs no memory, and no real weights are large enough to overflow it.
        weights = layers.tiles(parts, tensor.kind, shape[-1], torch.float32)
        finite = all(tile.sum().isfinite() for tile in weights)
    if not finite:
        raise file.damaged(f"tensor {name} holds a NaN or an infinity")
    return tensor


def _not_about_gpus(record: logging.LogRecord) -> bool:
    """Drop transformers' advice to install kernels that no CPU can run."""
    return "falling back to its reference" not in record.getMessage()
