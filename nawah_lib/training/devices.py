"""Choose the device and the precision, and set them up for training."""

import ctypes
import os
import platform
import random
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from nawah_lib.runs.errors import InputError

_DEVICE_FILES = Path("/dev")
_SHORT = 128  # Tokens
_REMEDY = (
    "Update the driver (CUDA 13 needs 580), install another build of torch as docs/running.md "
    "describes, or set device to cpu."
)


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into this process's device.

    Choosing a GPU turns cuDNN's attention off, except in `fixed_shapes`: it builds a plan for
    each new shape, and batches of texts have hundreds of shapes.
    """
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        _refuse_idle_gpu()
        if name == "auto":
            return torch.device("cpu")
    kind, _, number = name.partition(":")
    if kind not in ("auto", "cuda") or not (number or "0").isdigit():
        raise InputError(f"Parameter device is {name!r}. Use auto, cpu, cuda or cuda:N.")
    index, present = int(number or 0) + local_rank, torch.cuda.device_count()
    if index >= present:
        raise InputError(
            f"Parameter device is {name!r} and this process needs GPU {index}, but torch sees "
            f"{present} CUDA devices. Set device to cpu, or use no more processes than GPUs."
        )
    try:
        _try_a_kernel(index)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise InputError(
                f"Out of memory on GPU {index} before any work. Stop what fills it (see "
                "nvidia-smi), or set device to another GPU or to cpu."
            ) from None
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"GPU {index} cannot run torch's kernels ({cause}). {_REMEDY}") from None
    torch.backends.cuda.enable_cudnn_sdp(False)
    return torch.device("cuda", index)


@contextmanager
def fixed_shapes() -> Iterator[None]:
    """Let torch use cuDNN's attention inside the block, whose few shapes repay their plans."""
    before = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(True)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(before)


def short_text_attention(input_ids: torch.Tensor) -> AbstractContextManager[object]:
    """Choose plain products for short texts on a CPU, whose fused attention takes longer."""
    plain = input_ids.is_cpu and input_ids.shape[1] <= _SHORT
    return sdpa_kernel(SDPBackend.MATH) if plain else nullcontext()


@cache
def _try_a_kernel(index: int) -> None:
    torch.ones(1, device=f"cuda:{index}").item()


def _refuse_idle_gpu() -> None:
    """Taking the CPU beside a GPU that torch cannot use would turn hours into months."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return
    cause = "this build of torch has no CUDA"
    if version := torch.version.cuda:
        cause = f"its driver does not start CUDA {version}, which this torch is built for"
    raise InputError(f"This machine has an NVIDIA GPU, but {cause}. {_REMEDY}")


def has_bf16(device: torch.device) -> bool:
    """Say whether torch multiplies bfloat16 in hardware here; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    # oneDNN may be held to AVX2, and it also counts its emulation on plain AVX-512 as support.
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()


def tune(device: torch.device) -> None:
    """Set what makes a training step quick on this device. It holds for the whole process."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc hands each freed tensor back to the kernel, and the next step pays a
        # page fault for every 4 KiB of it.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


@contextmanager
def allowing_tf32(allowed: bool) -> Iterator[None]:
    """Inside the block, let a GPU multiply float32 as TF32, or forbid it."""
    before = torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def why_not_compile() -> str:
    """Name what Triton lacks to build its launchers here; the empty string if nothing."""
    if not any(map(shutil.which, os.environ.get("CC", "gcc clang").split())):
        return "a C compiler, such as gcc"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers, as in the package python3-dev"
    return "" if find_spec("triton") else "the package triton"


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators inside the block, and give the caller theirs back afterwards."""
    used = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(used):
            set_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def set_seed(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch, with that of the GPU in use."""
    random.seed(int(seed))
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def wait_for(device: torch.device) -> None:
    """Return once the device has done all that it was given, so that a clock can be read."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation on any device."""
    # torch's CPU allocator, CUDA and cuBLAS raise a RuntimeError that only its text tells apart.
    signs = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    )


@contextmanager
def explaining_out_of_memory(message: str) -> Iterator[None]:
    """Turn a failed allocation inside the block into an `InputError` with this message."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(message) from None
