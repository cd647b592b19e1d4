"""Write a safetensors model as a GGUF file that llama.cpp and Nawah both load."""

import json
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType, TokenType
from numpy.typing import NDArray

from nawah_lib.onebit import CONVERTED_TYPES, architecture, container, publish, q1
from nawah_lib.onebit.architecture import ROPE_FACTORS
from nawah_lib.onebit.bpe import split_rule
from nawah_lib.onebit.container import BLOCK_SIZES, EMBEDDING, HEAD, GGUFFile, Kind, Layout, Ternary
from nawah_lib.onebit.hub import unconverted
from nawah_lib.onebit.vocabulary import END_TOKENS_KEY
from nawah_lib.runs.errors import InputError

_ELSEWHERE = "Convert it with llama.cpp's convert_hf_to_gguf.py."
_MOSTLY_Q2_0 = 41  # The general.file_type, which gguf does not know


def convert_model(
    model: str | os.PathLike[str],
    path: str | os.PathLike[str],
    kind: str = "Q8_0",
    *,
    force: bool = False,
) -> GGUFFile:
    """Convert a llama, qwen2 or qwen3 model with a byte-level tokenizer, by folder or Hub name.

    Matrices get the type `kind`. In a quantised file the embedding, the head and matrices whose
    rows do not fit that type's blocks get Q8_0, or F16 if they do not fit that either.
    """
    if kind.upper() not in CONVERTED_TYPES:
        raise InputError(f"The type is {kind!r}. Choose one of {', '.join(CONVERTED_TYPES)}.")
    target, wanted = Path(path), container.BY_NAME[kind.upper()]
    publish.check_output(target, "model", force)  # Before a download
    config, generation, tokenizer, stored, folder = _open(os.fspath(model).removeprefix("hf://"))
    header = _header(config, model) | _vocabulary(tokenizer, config, model)
    header |= _end_tokens(generation, tokenizer, config)
    header["general.file_type"] = int(
        _MOSTLY_Q2_0 if wanted == Ternary.Q2_0 else LlamaFileType[f"MOSTLY_{wanted.name}"]
    )
    ours = architecture.skeleton(header)
    slots = architecture.slots(ours, config.model_type, lambda _, parameter: parameter in stored)
    if config.tie_word_embeddings:  # As in transformers, a head with other values is not tied.
        names = [slots[name].parameter for name in (EMBEDDING, HEAD)]
        both = (stored[name].get_tensor(name).float() for name in names)
        if not stored.keys() >= set(names) or torch.equal(*both):
            stored.pop(slots.pop(HEAD).parameter, None)
    shapes = {n: tuple(file.get_slice(n).get_shape()) for n, file in stored.items()}
    if odd := sorted(set(slots.values()) ^ {s for s in shapes.items() if "inv_freq" not in s[0]}):
        raise InputError(
            f"{model}: the tensor {odd[0][0]} is missing, unexpected or of another shape than "
            f"config.json implies. {_ELSEWHERE}"
        )
    layouts = {n: Layout(_type_of(n, s.shape, wanted), s.shape) for n, s in slots.items()}
    factors = _rope_factors(ours, config, model)
    if factors is not None:
        layouts[ROPE_FACTORS] = Layout(Type.F32, factors.shape)

    def contents() -> Iterator[NDArray[Any]]:
        for name, slot in slots.items():
            weights = stored[slot.parameter].get_tensor(slot.parameter).float()
            if (order := architecture.value_order(name, ours.config)) is not None:
                weights = weights[order.argsort()]
            own = layouts[name].kind
            if not weights.to(q1.FLOAT_TYPES.get(own, torch.float32)).isfinite().all():
                raise InputError(
                    f"{model}: {slot.parameter} has a NaN, or a weight too large for {own.name}. "
                    "Try the type BF16, or download the model again."
                )
            yield q1.quantise(weights.numpy(), own)
        if factors is not None:
            yield factors

    sources = [file for file in folder.iterdir() if file.is_file() and file.suffix != ".gguf"]
    with publish.publishing_gguf(target, "model", force, sources) as aside:
        container.write_gguf(aside, header, layouts, contents())
    return architecture.open_model(target)


def _open(model: str) -> tuple[Any, Any, Any, dict[str, Any], Path]:
    """Return both configurations, the tokenizer, the open file of each tensor, and their folder."""
    from safetensors import safe_open
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig
    from transformers.utils import cached_file

    optional = partial(cached_file, model, _raise_exceptions_for_missing_entries=False)
    try:
        if optional("adapter_config.json") and not optional("config.json"):
            raise unconverted(model, ["adapter_config.json"])
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        if config.model_type not in ("llama", "qwen2", "qwen3"):
            raise ValueError(f"its model_type is {config.model_type!r}")
        has_own = optional("generation_config.json")
        generation = GenerationConfig.from_pretrained(model) if has_own else config
        tokenizer = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        index = optional("model.safetensors.index.json")
        names = json.loads(Path(index).read_bytes())["weight_map"].values() if index else ()
        paths = [str(cached_file(model, name)) for name in set(names) or ["model.safetensors"]]
        files: list[Any] = [safe_open(path, "pt") for path in paths]
    except InputError:
        raise
    except Exception as error:  # transformers, the Hub's client and safetensors raise many kinds.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{model}: cannot be read as a llama, qwen2 or qwen3 model in safetensors ({cause}). "
            f"Name such a folder or Hub repository. Is it another kind? {_ELSEWHERE}"
        ) from error
    stored = {name: file for file in files for name in file.keys()}  # noqa: SIM118
    return config, generation, tokenizer, stored, Path(paths[0]).parent


def _end_tokens(generation: Any, tokenizer: Any, config: Any) -> dict[str, Any]:
    """Return the header's keys for the tokens besides EOS at which transformers stops."""
    listed = np.atleast_1d([] if generation.eos_token_id is None else generation.eos_token_id)
    ends = [int(x) for x in listed if x != tokenizer.eos_token_id and x in range(config.vocab_size)]
    keys = ("tokenizer.ggml.eot_token_id", "tokenizer.ggml.eom_token_id")
    return dict(zip(keys, ends, strict=False)) | ({END_TOKENS_KEY: ends} if ends[2:] else {})


def _header(config: Any, model: object) -> dict[str, Any]:
    plain = {"hidden_act": "silu", "quantization_config": None, "sliding_window": None}
    for key, value in plain.items():
        if getattr(config, key, value) != value:
            raise InputError(f"{model}: its config.json sets {key}. {_ELSEWHERE}")
    rope = config.rope_parameters
    if not getattr(config, "head_dim", None):
        config.head_dim = config.hidden_size // config.num_attention_heads
    sizes = {
        **{key: getattr(config, field) for key, field in architecture.SIZES.items()},
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": float(rope["rope_theta"]),
        "vocab_size": config.vocab_size,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        sizes["rope.scaling.type"] = rope["rope_type"]
        sizes["rope.scaling.factor"] = float(rope["factor"])
        if original := rope.get("original_max_position_embeddings"):
            sizes["rope.scaling.original_context_length"] = original
    return {
        "general.architecture": config.model_type,
        "general.name": Path(str(model)).name,
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
        **{f"{config.model_type}.{key}": value for key, value in sizes.items()},
    }


def _rope_factors(ours: Any, config: Any, model: object) -> NDArray[np.float32] | None:
    """Return Llama 3's factors, or None once the header alone is seen to give the same rope."""
    written, meant = (type(ours.model.rotary_emb)(one) for one in (ours.config, config))
    kind = config.rope_parameters["rope_type"]
    if (config.model_type, kind) == ("llama", "llama3"):
        return (written.inv_freq / meant.inv_freq).numpy()
    alike = torch.equal(written.inv_freq, meant.inv_freq) and kind in ("default", "linear", "yarn")
    if not alike or written.attention_scaling != meant.attention_scaling:
        raise InputError(f"{model}: its rope_parameters are {config.rope_parameters}. {_ELSEWHERE}")
    return None


def _vocabulary(tokenizer: Any, config: Any, model: object) -> dict[str, Any]:
    backend = tokenizer.backend_tokenizer
    rule, fits = split_rule(backend), len(tokenizer) <= config.vocab_size
    if not (rule and fits) or tokenizer.eos_token_id is None:
        raise InputError(
            f"{model}: its tokenizer is not a byte-level BPE of a known kind, with an end token "
            f"and at most the model's {config.vocab_size:,} tokens. {_ELSEWHERE}"
        )
    tokens = [backend.id_to_token(index) for index in range(config.vocab_size)]
    kinds = [TokenType.UNUSED if token is None else TokenType.NORMAL for token in tokens]
    for index, added in backend.get_added_tokens_decoder().items():
        control = added.special or (added.content[:2], added.content[-2:]) == ("<|", "|>")
        kinds[index] = TokenType.CONTROL if control else TokenType.USER_DEFINED
    template = tokenizer.chat_template
    values = {
        "ggml.model": "gpt2",
        "ggml.pre": rule,
        "ggml.tokens": [token or f"[PAD{index}]" for index, token in enumerate(tokens)],
        "ggml.token_type": list(map(int, kinds)),
        "ggml.merges": [" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]],
        "ggml.bos_token_id": tokenizer.bos_token_id,
        "ggml.eos_token_id": tokenizer.eos_token_id,
        "ggml.padding_token_id": tokenizer.pad_token_id,
        "ggml.add_bos_token": tokenizer("a").input_ids[0] == tokenizer.bos_token_id,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
    }
    return {f"tokenizer.{key}": value for key, value in values.items() if value is not None}


def _type_of(name: str, shape: tuple[int, ...], wanted: Kind) -> Kind:
    if len(shape) == 1:
        return Type.F32
    own = [] if name in (EMBEDDING, HEAD) and wanted not in q1.FLOAT_TYPES else [wanted]
    kinds = (*own, Type.Q8_0, Type.F16)
    return next(kind for kind in kinds if not shape[1] % BLOCK_SIZES[kind][0])
