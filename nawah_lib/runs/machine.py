"""What this machine has to give: its system, cores, memory and disk."""

import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nawah_lib.runs.errors import InputError

GIB = 2**30
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of the limit and the use, and the keys of the file cache in memory.stat
_CGROUP_V1 = (
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_CGROUP_V2 = ("memory.max", "memory.current", ("inactive_file", "active_file"))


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
    """Return the memory that a new job can have without swapping or passing a cgroup's limit."""
    import psutil

    return min([psutil.virtual_memory().available, *_room_in_cgroups()]) / GIB


def _room_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under the limit of each control group that holds this process."""
    groups = []
    with suppress(OSError):
        groups = [line.split(":", 2) for line in _OWN_CGROUPS.read_text().splitlines()]
    for _, controllers, name in groups:
        if controllers and "memory" not in controllers.split(","):
            continue
        limit, used, cache = _CGROUP_V1 if controllers else _CGROUP_V2
        # Slurm limits a group above the job's own, and a container sees its own as the root.
        own = Path(name.lstrip("/"))
        for folder in (_CGROUP_ROOT / controllers / one for one in (own, *own.parents)):
            with suppress(OSError, ValueError):  # No such group, or its limit is "max"
                room = int((folder / limit).read_text()) - int((folder / used).read_text())
                stat = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                # Cached files count as used, but are given up on demand.
                yield max(0, room + sum(int(stat.get(key, 0)) for key in cache))


def require_disk(folder: Path, needed_bytes: int, purpose: str) -> None:
    """Refuse a job that the disk under `folder` cannot hold. The folder need not exist."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed_bytes > free:
        raise InputError(
            f"{folder}: {purpose} needs about {format_bytes(needed_bytes)}, but only "
            f"{format_bytes(free)} is free. Free some space, or choose a folder on another disk."
        )


def format_bytes(count: float) -> str:
    """Write a number of bytes in the unit that suits it."""
    for unit, size in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.2f} {unit}"
    return f"{count:.0f} B"


def require_supported_system() -> None:
    """Refuse a system that lacks the file calls or the build of torch that Nawah needs."""
    system, release = platform.system(), platform.release()
    if system == "Linux":
        return
    if system == "Darwin":
        system, release = "macOS", platform.mac_ver()[0]
        if platform.machine() == "arm64" and int(release.partition(".")[0] or 0) >= 14:
            return
    raise InputError(
        f"This is {system} {release} on {platform.machine()}. Nawah runs on Linux, and on macOS 14 "
        "or later with Apple silicon. On Windows use WSL 2, and elsewhere a Linux container."
    )
