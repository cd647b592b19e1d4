"""One step's rows, on their way from the host store to the device and back as gradients."""

from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from nawah_lib.ngram.kernels import Indices, distinct_rows, sum_rows, take_rows

if TYPE_CHECKING:
    from nawah_lib.ngram.store import HostStore


class Lookup:
    """The distinct rows of one step. However early it was made, it gives their current values."""

    def __init__(self, store: "HostStore", indices: Tensor, fetcher: Executor | None) -> None:
        self._store = store
        if fetcher is None:
            self._fetching = None
            self._fetch(indices)
        else:
            self._fetching = fetcher.submit(self._fetch, indices.clone())

    @property
    def rows(self) -> Indices:
        """The distinct rows, in order of first appearance."""
        self._wait()
        return self._rows

    def embeddings(self, part: slice = slice(None)) -> Tensor:
        """Return [batch, ..., tables * embedding_dim] for `part` of the batch, with gradients."""
        self._wait()
        self._refresh()
        places = self._places[part]
        if places.device.type == "cpu":
            return _Expand.apply(self._values, places).flatten(-2)
        return torch.nn.functional.embedding(places, self._values).flatten(-2)

    def take_gradients(self) -> tuple[Indices, Tensor]:
        """Return the distinct rows with their summed gradients, and clear those."""
        self._wait()
        gradients, self._values.grad = self._values.grad, None
        return self._rows, torch.zeros_like(self._values) if gradients is None else gradients

    def _fetch(self, indices: Tensor) -> None:
        store = self._store
        self._seen = (store.loads, store.step)  # Before reading: see `_refresh`
        self._rows, places = distinct_rows(indices.contiguous().view(-1).numpy())
        host = [take_rows(store.tables, self._rows), places.reshape(indices.shape)]
        values, self._places = _to_device([torch.from_numpy(a) for a in host], store.device)
        self._values = values.requires_grad_()

    def _wait(self) -> None:
        if self._fetching is not None:
            self._fetching.result()
            self._fetching = None

    def _refresh(self) -> None:
        """Read again the rows that were updated after the fetch began, half-written ones too."""
        store, (loads, step) = self._store, self._seen
        if (loads, step) == (store.loads, store.step):
            return
        if loads != store.loads:
            stale = np.arange(len(self._rows))
        else:
            stale = np.flatnonzero(store.last_step[self._rows] > step)
        fresh = take_rows(store.tables, self._rows[stale])
        if store.device.type == "cpu":
            self._values.detach().numpy()[stale] = fresh
        else:
            places, values = _to_device([torch.from_numpy(a) for a in (stale, fresh)], store.device)
            self._values.detach().index_copy_(0, places, values)
        self._seen = (store.loads, store.step)


def _to_device(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    if device.type != "cuda":
        return [tensor.to(device) for tensor in tensors]
    # On a stream of its own, the copy overlaps the step that is running.
    with torch.cuda.device(device):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            copies = [tensor.pin_memory().to(device, non_blocking=True) for tensor in tensors]
        stream.synchronize()
        for copy in copies:
            copy.record_stream(torch.cuda.default_stream())
    return copies


class _Expand(torch.autograd.Function):
    """`values[places]` on the CPU, where torch's own backward pass is slow for narrow rows."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, places: Tensor) -> Tensor:
        ctx.places, ctx.count = places.reshape(-1).numpy(), len(values)
        expanded = take_rows(values.detach().numpy(), ctx.places)
        return torch.from_numpy(expanded).view(*places.shape, values.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        flat = gradient.contiguous().view(-1, gradient.shape[-1]).numpy()
        return torch.from_numpy(sum_rows(flat, ctx.places, ctx.count)), None
