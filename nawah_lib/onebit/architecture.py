"""How a GGUF file corresponds to transformers' model of its architecture."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gguf
import torch

from nawah_lib.onebit.bpe import check_pre_tokenizer
from nawah_lib.onebit.container import EMBEDDING, HEAD, GGUFFile, open_gguf
from nawah_lib.onebit.rotation import PREFIX, rotations
from nawah_lib.runs.errors import InputError, warn

ROPE_FACTORS = "rope_freqs.weight"  # Llama 3 divides each frequency by its own factor.

# A block's tensors. A stand-in draws them in this order, so its weights depend on it.
RECURRENT = (
    *("attn_qkv.weight", "attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight"),
    *("ssm_out.weight", "ssm_conv1d.weight", "ssm_norm.weight", "ssm_a", "ssm_dt.bias"),
)
ATTENTION = tuple(f"attn_{x}.weight" for x in ("q", "k", "v", "output", "q_norm", "k_norm"))
_BLOCK = (
    *("attn_norm.weight", "ffn_gate.weight", "ffn_up.weight", "ffn_down.weight"),
    *(*RECURRENT, *ATTENTION, "ffn_norm.weight", "post_attention_norm.weight"),
)
_EXTRA_BLOCKS = "nextn_predict_layers"  # They predict further tokens, and come last.
# Each architecture, with the matrices of a block that may have a bias
FAMILIES = {
    "llama": ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"),
    "qwen2": ("attn_q", "attn_k", "attn_v"),
    "qwen3": (),
    "qwen35": (),
}

# Keys under the architecture's name -> the same in transformers' configuration
SIZES = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
# These are applied too, or leave the logits as they are.
_KNOWN = {
    *(*SIZES, "vocab_size", "rope.dimension_count", "rope.freq_base"),
    *("rope.scaling.type", "rope.scaling.factor", "rope.scaling.original_context_length"),
    *("rope.scale_linear", "rope.scaling.finetuned", "tensor_data_layout", "pooling_type"),
}
_KNOWN_IN_HYBRIDS = {
    *("ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.time_step_rank"),
    *("ssm.inner_size", "full_attention_interval", "attention.recurrent_layers"),
    *("rope.dimension_sections", _EXTRA_BLOCKS),
}
# These are not applied, so they must have the value that changes nothing.
_NEUTRAL = {
    **dict.fromkeys(("expert_count", "expert_used_count", "attention.sliding_window"), 0),
    **dict.fromkeys(("rope.scaling.attn_factor", "rope.scaling.yarn_attn_factor"), 1),
    "rope.scaling.yarn_beta_fast": 32,
    "rope.scaling.yarn_beta_slow": 1,
    "attention.causal": True,
    _EXTRA_BLOCKS: 0,
}
_OWNERS = {*FAMILIES, "general", "tokenizer", "quantize", "split", "mradermacher", "nawah"}


class Slot(NamedTuple):
    """The parameter that a tensor of the file stands for, and the shape that the tensor has."""

    parameter: str
    shape: tuple[int, ...]


def open_model(location: str | os.PathLike[str]) -> GGUFFile:
    """Map a model's file, given its path or its address on the Hub."""
    file = open_gguf(location, check_header)
    keys = [key for key in file.metadata if not key.startswith(PREFIX)]
    if foreign := [key for key in keys if key.split(".")[0] not in _OWNERS]:
        warn(f"{file.path}: Nawah does not know the header's key {foreign[0]}, and ignores it.")
    return file


def check_header(file: GGUFFile) -> None:
    """Refuse a model that would not be computed as it is meant. This reads no weights."""
    if file.metadata.get("general.type") == "adapter":
        raise InputError(f"{file.path}: an adapter, not a model. Name the model first.")
    if file.architecture not in FAMILIES:
        raise InputError(
            f"{file.path}: its architecture is {file.architecture!r}. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    _refuse_unapplied_keys(file)
    check_pre_tokenizer(file)
    rotations(file)
    for leaf, default in [("block_count", None), ("context_length", None), (_EXTRA_BLOCKS, 0)]:
        key = f"{file.architecture}.{leaf}"
        if not isinstance(value := file.metadata.get(key, default), int):
            raise file.damaged(f"{key} is {value!r}")
    if not 0 < block_count(file) <= len(file.tensors):
        raise file.damaged(f"it states {block_count(file)} blocks for {len(file.tensors)} tensors")


def _refuse_unapplied_keys(file: GGUFFile) -> None:
    known = _KNOWN | (_KNOWN_IN_HYBRIDS if file.architecture == "qwen35" else set())
    for key, value in file.metadata.items():
        owner, _, leaf = key.partition(".")
        applied = leaf in known or (leaf in _NEUTRAL and value == _NEUTRAL[leaf])
        if owner == file.architecture and not applied:
            raise InputError(
                f"{file.path}: its header has {key} = {str(value)[:60]}, which Nawah does not "
                "apply, so it would compute another model. Use a file without that key."
            )


def block_count(file: GGUFFile) -> int:
    """Return the number of blocks that take part in predicting the next token."""
    extra = file.metadata.get(f"{file.architecture}.{_EXTRA_BLOCKS}", 0)
    return file.metadata[f"{file.architecture}.block_count"] - extra


def block_of(name: str) -> int:
    """Return the block that a tensor lies in, or -1."""
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else -1


def context_length(file: GGUFFile) -> int:
    """Return the most tokens that a model takes."""
    return file.metadata[f"{file.architecture}.context_length"]


def skeleton(metadata: Mapping[str, Any]) -> Any:
    """Build transformers' model for a header, on the meta device, where weights take no memory."""
    from transformers import AutoConfig, AutoModelForCausalLM

    # A tied head reads the embedding's bytes, and has no parameter for transformers to tie.
    config: Any = _config(metadata) | {"tie_word_embeddings": False, "use_cache": False}
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))


def _config(metadata: Mapping[str, Any]) -> dict[str, Any]:
    from transformers.integrations.gguf.gguf_config_mapping import get_gguf_config

    name, tokens = metadata["general.architecture"], len(metadata["tokenizer.ggml.tokens"])
    own = {key.removeprefix(f"{name}."): value for key, value in metadata.items()}
    # What llama.cpp takes for granted where a header is silent
    own.setdefault("attention.head_count_kv", heads := own["attention.head_count"])
    own.setdefault("rope.freq_base", 10_000.0)
    own.setdefault("full_attention_interval", 4)
    head = own.setdefault("attention.key_length", own["embedding_length"] // heads)
    for key in ["attention.value_length", *["rope.dimension_count"] * (name != "qwen35")]:
        if own.setdefault(key, head) != head:
            raise ValueError(f"{name}.{key} is {own[key]}, but a head has {head} dimensions")
    if name == "qwen35":
        keys = {f"{name}.{key}": value for key, value in own.items()}
        config = get_gguf_config({**metadata, **keys, "tokenizer.ggml.tokens": tokens}, ())
    else:
        config = {
            "model_type": name,
            "vocab_size": tokens,
            **{field: own[key] for key, field in SIZES.items()},
            "rope_parameters": {"rope_theta": own["rope.freq_base"]},
            "bos_token_id": metadata.get("tokenizer.ggml.bos_token_id"),
            "eos_token_id": metadata.get("tokenizer.ggml.eos_token_id"),
        }
    scaling = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear")) or 1.0
    if scaling not in ("none", "linear", "yarn"):
        raise ValueError(f"rope scaling of type {scaling!r}")
    if scaling != "none" and factor != 1:
        config["rope_parameters"] |= {"rope_type": scaling, "factor": factor}
        if scaling == "yarn":
            original = own.get("rope.scaling.original_context_length", own["context_length"])
            config["rope_parameters"]["original_max_position_embeddings"] = original
    return config


def slots(
    model: Any, architecture: str, has: Callable[[str, str], bool] = lambda name, parameter: False
) -> dict[str, Slot]:
    """List a file's tensors for a skeleton, with an untied head.

    Biases and the factors of rope are optional, and are listed where `has` finds either name.
    """
    blocks = len(model.model.layers)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], blocks)
    found = {}
    for ours, parameter in model.named_parameters():
        name = names.get_name(ours.replace("dt_bias", "dt_proj.bias"), (".weight", ".bias"))
        shape = tuple(parameter.shape)  # The file drops the convolution's middle axis.
        found[name] = Slot(ours, shape[::2] if "conv1d" in ours else shape)
    inside = [f"blk.{index}.{leaf}" for index in range(blocks) for leaf in _BLOCK]
    order = [EMBEDDING, *inside, "output_norm.weight", HEAD]
    required = {name: found[name] for name in order if name in found}
    optional = {
        name.replace(".weight", ".bias"): Slot(ours.replace(".weight", ".bias"), shape[:1])
        for name, (ours, shape) in required.items()
        if name.rpartition(".")[0].endswith(FAMILIES[architecture])
    }
    if architecture == "llama":
        optional[ROPE_FACTORS] = Slot("model.rotary_emb.inv_freq", (model.config.head_dim // 2,))
    return required | {name: slot for name, slot in optional.items() if has(name, slot.parameter)}


def value_order(name: str, config: Any) -> torch.Tensor | None:
    """Return, for each of transformers' rows of a tensor, its row in the file; None if the same.

    In llama's queries and keys, the file has the two dimensions that rope turns together side by
    side, and transformers half a head apart. In recurrent blocks the file tiles the value heads
    over the key heads, and transformers groups them. For `ssm_out` the order is the columns'.
    """
    leaf = name.split(".", 2)[-1]
    if config.model_type == "llama" and leaf.startswith(("attn_q.", "attn_k.")):
        heads = config.num_attention_heads if "attn_q" in leaf else config.num_key_value_heads
        return torch.arange(heads * config.head_dim).view(heads, -1, 2).transpose(1, 2).flatten()
    if leaf not in RECURRENT or leaf == "ssm_norm.weight":
        return None
    keys, values = config.linear_num_key_heads, config.linear_num_value_heads
    per_head = leaf in ("ssm_alpha.weight", "ssm_beta.weight", "ssm_a", "ssm_dt.bias")
    width = 1 if per_head else config.linear_value_head_dim
    order = torch.arange(values * width).view(values // keys, keys, width).transpose(0, 1).flatten()
    if leaf in ("attn_qkv.weight", "ssm_conv1d.weight"):  # Queries and keys come first.
        first = 2 * keys * config.linear_key_head_dim
        return torch.cat([torch.arange(first), first + order])
    return order


def convert_small(name: str, stored: torch.Tensor, config: Any) -> torch.Tensor:
    """Turn a norm, bias or convolution of the file, once reordered, into transformers' own."""
    if name.endswith("ssm_a"):
        return torch.log(-stored)
    if name.endswith("ssm_conv1d.weight"):
        return stored[:, None]
    offset = config.model_type == "qwen3_5_text" and "norm" in name and "ssm" not in name
    return stored - 1 if offset else stored.clone()
