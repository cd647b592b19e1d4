"""Attention by the quickest kernel that the device has.

On x86 CPUs `attention.c` is built with the system's C compiler, if there is one, and replaces
torch's flash kernel, which is slower there. It also builds for NEON, where nobody has timed it, so
there it needs NAWAH_ATTENTION=native. NAWAH_ATTENTION=torch turns it off anywhere.
"""

import ctypes
import functools
import math
import os
import platform
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_value
from nawah_lib.training.devices import has_bf16

HEAD_WIDTH = 64
_FLAGS = "-O3 -shared -fPIC -fopenmp -fno-strict-aliasing -ffp-contract=fast"
_VECTOR_FLAGS = {"AVX512": "-mfma -mavx512f -mavx512bw -mavx512dq", "AVX2": "-mfma -mavx2"}
_KEPT_SCORES = 2**24  # A layer keeps this many weights for the backward pass; more are recomputed.


class _Strided(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("batch", ctypes.c_int64), ("row", ctypes.c_int64)]


def _has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported()


def _flags(dtype: torch.dtype) -> str | None:
    """Return the compiler's flags for this processor, or None where torch's kernel is to run."""
    if (choice := os.environ.get("NAWAH_ATTENTION", "")) not in ("", "native", "torch"):
        raise InputError(f"NAWAH_ATTENTION is {choice!r}. Set it to native or torch, or unset it.")
    vectors = torch.backends.cpu.get_cpu_capability()
    if choice == "torch":
        return None
    if dtype == torch.float32:
        return _VECTOR_FLAGS.get(vectors, "" if choice else None)
    # With AMX, torch's own kernel uses the matrix unit.
    if dtype == torch.bfloat16 and has_bf16(torch.device("cpu")) and not _has_amx():
        return f"{_VECTOR_FLAGS['AVX512']} -mavx512bf16 -DBF16"
    return None


def build_kernel(flags: str) -> ctypes.CDLL | None:
    """Load the kernel from the user's cache, where it is compiled once; None if that fails."""
    source = Path(__file__).with_suffix(".c")
    command = [*os.environ.get("CC", "cc").split(), *f"{_FLAGS} {flags}".split()]
    key = fingerprint_value([source.read_text("utf-8"), command, platform.platform()])
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nawah").expanduser()
    cached = cache / f"attention-{key[:16]}.so"
    with suppress(OSError):
        return ctypes.CDLL(str(cached))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        built = f"{scratch}/attention.so"
        try:
            subprocess.run([*command, source, "-o", built, "-lm"], check=True, capture_output=True)
            library = ctypes.CDLL(built)
        except (OSError, subprocess.CalledProcessError):
            return None
        with suppress(OSError):  # A home may be read-only, and other processes may be here too.
            cache.mkdir(parents=True, exist_ok=True)
            Path(shutil.copy(built, cache / f".{Path(scratch).name}")).replace(cached)
        return library


@functools.cache
def native_kernel(dtype: torch.dtype) -> ctypes.CDLL | None:
    """Return our kernel, or None where it cannot run."""
    return None if (flags := _flags(dtype)) is None else build_kernel(flags)


def runs_native(dtype: torch.dtype, keys: int, width: int) -> bool:
    """Tell whether our kernel serves attention of this shape on a CPU, without dropout."""
    return width == HEAD_WIDTH and keys % 64 == 0 and native_kernel(dtype) is not None


def _call(name: str, tensors: list[Tensor], normaliser: Tensor, kept: list[Tensor]) -> None:
    (batch, queries, heads, _), keys = tensors[0].shape, tensors[1].shape[1]
    failed = getattr(native_kernel(tensors[0].dtype), name)(
        *(_Strided(t.data_ptr(), t.stride(0), t.stride(1)) for t in tensors),
        ctypes.c_void_p(normaliser.data_ptr()),
        (ctypes.c_void_p * len(kept))(*(t.data_ptr() for t in kept)) if kept else None,
        *map(ctypes.c_int64, (batch, heads, queries, keys)),
        torch.get_num_threads(),
    )
    if failed:
        raise MemoryError("attention")


def _rows_whole(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride()[2:] == (HEAD_WIDTH, 1) else tensor.contiguous()


def _room_for_weights(query: Tensor, keys: int) -> list[Tensor]:
    """Return a buffer for each head of each sequence, or none if the weights are to be recomputed.

    Reading them is quicker than a product in float32. One buffer for all would be too large for
    the allocator to reuse.
    """
    batch, queries, heads, _ = query.shape
    size = 64 * math.ceil(queries / 64) * keys
    worthwhile = query.dtype == torch.float32 and query.requires_grad
    if worthwhile and batch * heads * size <= _KEPT_SCORES:
        return [query.new_empty(size) for _ in range(batch * heads)]
    return []


class _NativeAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        kept = _room_for_weights(query, key.shape[1])
        inputs = [_rows_whole(tensor) for tensor in (query, key, value)]
        out = query.new_empty(query.shape)
        normaliser = torch.empty(query.shape[:3].numel(), dtype=torch.float32)
        _call("forward", [*inputs, out], normaliser, kept)
        ctx.save_for_backward(*inputs, out, normaliser, *kept)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, out, normaliser, *kept = ctx.saved_tensors
        gradients = [tensor.new_empty(tensor.shape) for tensor in (query, key, value)]
        tensors = [query, key, value, out, _rows_whole(gradient), *gradients]
        _call("backward", tensors, normaliser, kept)
        return tuple(gradients)


def _torch_attention(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> Tensor:
    query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return scaled_dot_product_attention(query, key, value, dropout_p=dropout).transpose(1, 2)


def attend(query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0) -> Tensor:
    """Let each query attend to all keys. Tensors are [batch, length, heads, width]."""
    if query.device.type != "cpu":
        return _torch_attention(query, key, value, dropout)
    # With dropout a CPU has no flash kernel, and would keep all weights.
    if dropout and query.shape[:3].numel() * key.shape[1] > 2 * _KEPT_SCORES:
        rows = zip(query.split(1), key.split(1), value.split(1), strict=True)
        again = functools.partial(checkpoint, _torch_attention, use_reentrant=False)
        return torch.cat([again(*row, dropout) for row in rows])
    if dropout or torch.compiler.is_compiling():
        return _torch_attention(query, key, value, dropout)
    if runs_native(query.dtype, key.shape[1], query.shape[3]):
        return _NativeAttention.apply(query, key, value)
    if query.dtype == torch.bfloat16 and not _has_amx():
        with torch.autocast("cpu", enabled=False):
            return _torch_attention(query.float(), key.float(), value.float(), 0.0).bfloat16()
    return _torch_attention(query, key, value, 0.0)
