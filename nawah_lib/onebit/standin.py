"""Models with random weights: a small one to try things on, and the shapes of the real ones."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import LlamaFileType, TokenType
from numpy.random import Generator
from numpy.typing import NDArray
from tokenizers import Tokenizer, models, trainers
from tokenizers.pre_tokenizers import ByteLevel

from nawah_lib.onebit import architecture, container
from nawah_lib.onebit.bpe import splitters
from nawah_lib.onebit.container import EMBEDDING, HEAD, GGUFFile, Kind, Layout, StoredTensor
from nawah_lib.onebit.q1 import quantise

END = "<|endoftext|>"
Draw = Callable[[Generator, tuple[int, ...], float], NDArray[Any]]


@dataclass(frozen=True)
class Shape:
    """The sizes of a model. `key_heads` and what follows it concern qwen35's recurrent blocks."""

    architecture: str
    blocks: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    key_heads: int = 0
    value_heads: int = 0
    state_size: int = 0


STAND_IN = Shape("qwen35", 64, 128, 256, 2, 1, 64, 1024, False, 2, 4, 32)
SHAPES = {
    "1.7B": Shape("qwen3", 28, 2048, 6144, 16, 8, 128, 151_936, True),
    "27B": Shape("qwen35", 64, 5120, 17_408, 24, 4, 256, 248_320, False, 16, 48, 128),
}


def header(shape: Shape, merges: Sequence[tuple[str, str]] = ()) -> dict[str, Any]:
    """Return a model's metadata. Its tokens are the bytes, the merges, unused ones and END."""
    sizes: dict[str, Any] = {
        "block_count": shape.blocks,
        "context_length": 4096,
        "embedding_length": shape.hidden,
        "feed_forward_length": shape.ffn,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.architecture == "qwen35":
        third = -(-shape.head_size // 24)  # A quarter of a head turns, in pairs, on three axes.
        sizes |= {
            "rope.dimension_count": shape.head_size // 4,
            "rope.dimension_sections": [third, third, shape.head_size // 8 - 2 * third, 0],
            "full_attention_interval": 4,
            "ssm.conv_kernel": 4,
            "ssm.state_size": shape.state_size,
            "ssm.group_count": shape.key_heads,
            "ssm.time_step_rank": shape.value_heads,
            "ssm.inner_size": shape.value_heads * shape.state_size,
        }
    tokens = list(dict.fromkeys([*sorted(ByteLevel.alphabet()), *(a + b for a, b in merges)]))
    unused = [f"[PAD{index}]" for index in range(len(tokens), shape.vocabulary - 1)]
    kinds = [TokenType.NORMAL] * len(tokens) + [TokenType.UNUSED] * len(unused)
    return {
        "general.architecture": shape.architecture,
        "general.name": "Nawah stand-in with random weights",
        "general.file_type": int(LlamaFileType.MOSTLY_Q1_0),
        **{f"{shape.architecture}.{key}": value for key, value in sizes.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen35" if shape.architecture == "qwen35" else "qwen2",
        "tokenizer.ggml.tokens": [*tokens, *unused, END],
        "tokenizer.ggml.token_type": [*map(int, kinds), int(TokenType.CONTROL)],
        "tokenizer.ggml.merges": [f"{a} {b}" for a, b in merges],
        "tokenizer.ggml.bos_token_id": shape.vocabulary - 1,
        "tokenizer.ggml.eos_token_id": shape.vocabulary - 1,
        "tokenizer.ggml.add_bos_token": False,
    }


def learn_merges(texts: Iterable[str], vocabulary: int) -> list[tuple[str, str]]:
    """Learn byte-level merges that fill a vocabulary, under Qwen's rule for splitting text."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = splitters()["qwen35"]
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary - 1, initial_alphabet=ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return [(a, b) for a, b in json.loads(tokenizer.to_str())["model"]["merges"]]


@cache
def layouts(shape: Shape, kind: Kind = Type.Q1_0) -> dict[str, Layout]:
    """List a model's tensors: its matrices of `kind`, and the rest in float32."""
    slots = architecture.slots(architecture.skeleton(header(shape)), shape.architecture)
    return {
        name: Layout(kind if len(size) == 2 and "conv1d" not in name else Type.F32, size)
        for name, (_, size) in slots.items()
        if not (name == HEAD and shape.tied)
    }


def memory_table(model: GGUFFile) -> list[dict[str, Any]]:
    """Return what the weights of a model, and of `SHAPES`, take as stored and expanded."""
    listed = {"This model": [Layout(one.kind, one.shape) for one in model.tensors.values()]}
    listed |= {f"{name} shape": [*layouts(shape).values()] for name, shape in SHAPES.items()}
    return [
        {
            "model": name,
            "weights": (weights := sum(prod(one.shape) for one in tensors)),
            "packed_bytes": sum(one.nbytes for one in tensors),
            "bfloat16_bytes": 2 * weights,
            "float32_bytes": 4 * weights,
        }
        for name, tensors in listed.items()
    ]


def _normal(random: Generator, size: tuple[int, ...], spread: float) -> NDArray[np.float32]:
    return random.standard_normal(size, np.float32) * spread


def write_random_model(
    path: Path,
    shape: Shape,
    merges: Sequence[tuple[str, str]],
    seed: int,
    draw: Draw = lambda *drawn: quantise(_normal(*drawn)),
    kind: Kind = Type.Q1_0,
) -> None:
    """Write a model that llama.cpp opens. `draw` gives each matrix's stored bytes, of `kind`."""
    contents = random_tensors(shape, seed, draw)
    container.write_gguf(path, header(shape, merges), layouts(shape, kind), contents)


def tiny_model(family: str) -> GGUFFile:
    """Return a model of an architecture, in memory and in float32, so that it needs no kernel."""
    shape = Shape(family, 4 if family == "qwen35" else 1, 32, 64, 2, 1, 64, 257, False, 1, 2, 16)
    tensors = {
        name: StoredTensor(Type.F32, one.shape, np.atleast_2d(one).view(np.uint8))
        for name, one in zip(layouts(shape), random_tensors(shape, 0, _normal), strict=True)
    }
    return GGUFFile(Path("stand-in"), header(shape), tensors)


def random_tensors(shape: Shape, seed: int, draw: Draw) -> Iterator[NDArray[Any]]:
    """Yield the contents of the tensors that `layouts` lists. `draw` gives each matrix's."""
    random = np.random.default_rng(seed)
    for name, (_, size) in layouts(shape).items():
        if name.endswith("ssm_a"):
            yield -random.uniform(0.05, 2, size).astype(np.float32)
        elif name.endswith("norm.weight"):
            yield random.uniform(0.8, 1.2, size).astype(np.float32)
        elif name.endswith(("ssm_dt.bias", "ssm_conv1d.weight")):
            yield random.normal(0, 0.5, size).astype(np.float32)
        else:
            spread = 1.0 if name == EMBEDDING and not shape.tied else size[1] ** -0.5
            # Small steps keep a token recognisable after all the blocks have added to it.
            if name.endswith(("ffn_down.weight", "ssm_out.weight", "attn_output.weight")):
                spread *= (2 * shape.blocks) ** -0.5
            yield draw(random, size, spread)
