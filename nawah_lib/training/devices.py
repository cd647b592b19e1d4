"""Choose the device and the precision, and set them up for training."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nawah_lib.runs.errors import InputError


def choose_device(name: str = "auto", local_rank: int = 0) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into this process's device."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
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
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    """Say whether the hardware multiplies bfloat16 itself; emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def tune(device: torch.device) -> None:
    """Set what makes a training step quick on this device. It holds for the whole process."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.set_float32_matmul_precision("high")  # TF32
    elif platform.libc_ver()[0] == "glibc":
        # By default glibc hands each freed tensor back to the kernel, and the next step pays a
        # page fault for every 4 KiB of it.
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators inside the block, and give the caller theirs back afterwards."""
    used = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(used):
        set_seed(seed)
        yield


def set_seed(seed: int) -> None:
    """Seed the CPU's generator, and that of the GPU in use."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def wait_for(device: torch.device) -> None:
    """Return once the device has done all that it was given, so that a clock can be read."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognise a failed allocation on any device."""
    # torch's CPU allocator raises a plain RuntimeError, which only its text tells apart.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and "can't allocate memory" in str(error)
    )
