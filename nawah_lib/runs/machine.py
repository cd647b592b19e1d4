"""What this machine has to give: cores, memory and disk."""

import os
import platform
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from nawah_lib.runs.errors import InputError

GIB = 2**30


def cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor() -> str:
    """Return the processor's name."""
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def peak_memory_gib() -> float:
    """Return the most memory that this process has held, mapped files included."""
    # On Linux getrusage starts from the parent's peak, and this figure does not.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024 / GIB
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / GIB


def available_memory_gib() -> float:
    """Return the memory that a new job can have without swapping."""
    import psutil

    return psutil.virtual_memory().available / GIB


def require_disk(folder: Path, needed_bytes: int, purpose: str) -> None:
    """Refuse a job that the disk under `folder` cannot hold. The folder need not exist."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed_bytes > free:
        raise InputError(
            f"{folder}: {purpose} needs about {needed_bytes / GIB:,.2f} GiB, but only "
            f"{free / GIB:,.2f} GiB is free. Free some space, or choose a folder on another disk."
        )
