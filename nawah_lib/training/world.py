"""The processes that train one model together: which one this is, and how they exchange values."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

_alone: ContextVar[bool] = ContextVar("alone", default=False)


def size() -> int:
    """Return the number of processes."""
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def rank() -> int:
    """Return this process's number. Only rank 0 writes and prints."""
    return dist.get_rank() if dist.is_initialized() and not _alone.get() else 0


def local_rank() -> int:
    """Return this process's number on its machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only process inside the block, so that nothing waits for the others."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def broadcast(value: Any = None) -> Any:
    """Return rank 0's `value` in every process."""
    box = [value]
    if size() > 1:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    return box[0]


def gather(value: Any) -> list[Any]:
    """Return every process's `value`, in every process."""
    values = [value] * size()
    if size() > 1:
        dist.all_gather_object(values, value)
    return values


def share(count: int) -> range:
    """Return which of `count` pieces of work are this process's."""
    return range(rank(), count, size())
