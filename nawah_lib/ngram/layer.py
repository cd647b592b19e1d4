"""The gated memory layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nawah_lib.ngram import addressing
from nawah_lib.ngram.files import TableReader
from nawah_lib.ngram.layout import MemoryConfig
from nawah_lib.ngram.store import NEVER_APPLIED, HostStore
from nawah_lib.runs.errors import InputError

TABLE_LEARNING_RATE_SCALE = 5.0  # Times the model's learning rate, as in Engram
_MOST_WAITING = 1024  # Micro-batches in a step


class NGramMemory(nn.Module):
    """Adds the looked-up rows to the hidden state, as far as a gate finds that they fit it.

    The tables are no parameter of this module, so no optimiser moves them. In any model, call
    `hidden = memory(hidden, memory.fetch(input_ids))`, and after each step `memory.update(lr)`.
    """

    def __init__(
        self, config: MemoryConfig, hidden_size: int, canonical: Any, bos_token_id: int
    ) -> None:
        super().__init__()
        self.config, self.layout = config, config.layout(bos_token_id)
        self.canonical = addressing.canonical_map(canonical)  # Stays on the host, beside the tables
        self.tables: HostStore | TableReader | None = None
        self.trains_tables = True  # Whether the rows that it fetches from a store get gradients
        self._sums: list[float] | None = None  # Of each weight, at the last forward pass
        width = self.layout.memory_dim * (2 if config.read_right else 1)
        self.key = nn.Linear(width, hidden_size)
        self.value = nn.Linear(width, hidden_size)
        # With tables of zeros, a new memory changes nothing. The key's bias stays random, because
        # a key of zeros has no direction to normalise.
        nn.init.zeros_(self.value.bias)
        self.gate_weight = nn.Parameter(torch.ones(hidden_size))
        self.convolution = nn.Parameter(torch.zeros(config.kernel_size, 1, hidden_size))

    def use_tables(self, tables: HostStore | TableReader) -> None:
        """Read rows from `tables`, which must have this layout and these canonical ids."""
        if tables.layout != self.layout or not torch.equal(tables.canonical, self.canonical):
            raise InputError("These tables have another layout or tokenizer than the memory.")
        self.tables = tables

    def canonical_ids(self, input_ids: Any, attention_mask: Tensor | None = None) -> Tensor:
        """Return the canonical ids on the CPU; padding reads as BOS, like the edge of a text."""
        tokens = addressing.integer_tensor("Token ids", input_ids, len(self.canonical))
        ids = self.canonical[tokens.cpu()]
        if attention_mask is None:
            return ids
        return ids.masked_fill(attention_mask.cpu() == 0, self.layout.pad_token_id)

    def address(self, input_ids: Any, attention_mask: Tensor | None = None) -> Tensor:
        """Return the rows [batch, length, slots] for the ids that the model is given.

        In a masked model these must be the corrupted ids: the original ones hold the answer.
        """
        return self.address_canonical(self.canonical_ids(input_ids, attention_mask))

    def address_canonical(self, ids: Tensor) -> Tensor:
        """Like `address`, for ids that are canonical already."""
        layout, length = self.layout, ids.shape[-1]
        if self.config.read_right:
            ids = functional.pad(ids, (0, layout.max_order - 1), value=layout.pad_token_id)
        # Each sequence is a start by itself, as its first ids have only BOS before them.
        distance = addressing.document_distance(ids, layout.pad_token_id)
        rows = addressing.ngram_row_indices(ids, layout, distance=distance)
        if not self.config.read_right:
            return rows
        # The n-gram that starts here is the one that ends order - 1 places on: the same row.
        by_order = zip(layout.orders, rows.split(layout.heads_per_order, -1), strict=True)
        right = [part.narrow(-2, order - 1, length) for order, part in by_order]
        return torch.cat([rows[..., :length, :], *right], dim=-1)

    def read(self, rows: Tensor) -> Tensor:
        """Return the joined embeddings of `rows` from `tables`, without gradients."""
        if self.tables is None:
            raise InputError("The memory has no tables: give it a store or a file with use_tables.")
        return self.tables.read(rows).flatten(-2).to(self.gate_weight)

    def fetch(self, input_ids: Any, attention_mask: Tensor | None = None) -> Tensor:
        """Return the joined embeddings for [batch, length] ids; a store's collect gradients."""
        return self.fetch_rows(self.address(input_ids, attention_mask))

    def fetch_rows(self, rows: Tensor) -> Tensor:
        """Like `fetch`, for the rows that `address` gave."""
        if isinstance(self.tables, HostStore) and self.trains_tables and torch.is_grad_enabled():
            return self.tables.gather(rows).embeddings().to(self.gate_weight)
        return self.read(rows)

    def update(self, learning_rate: float) -> None:
        """Apply the gradients of all fetched rows, given the model's learning rate in this step."""
        if not isinstance(self.tables, HostStore):
            raise InputError("Only a HostStore's tables can be trained. Give one to use_tables.")
        self.tables.update(None, TABLE_LEARNING_RATE_SCALE * learning_rate)

    @torch.no_grad()
    def _require_applied(self, saving: bool = False) -> None:
        """Notice that an optimiser has moved the layer, and left the tables' gradients behind."""
        if not (isinstance(self.tables, HostStore) and self.trains_tables):
            return
        # By value, since fused optimisers do not count their changes in a tensor's version.
        sums = torch.stack([weight.sum().float() for weight in self.parameters()]).tolist()
        # A layer that is frozen, or compiled, does not show the optimiser's steps.
        waiting, moved = len(self.tables.unapplied), self._sums not in (None, sums)
        if waiting and (moved or waiting > _MOST_WAITING or (saving and not self.tables.step)):
            for lookup in list(self.tables.unapplied):
                lookup.take_gradients()  # So that the loop can run again once it is fixed
            raise InputError(NEVER_APPLIED)
        self._sums = sums

    def _save_to_state_dict(self, *given: Any) -> None:  # type: ignore[override]
        self._require_applied(saving=True)
        super()._save_to_state_dict(*given)

    def gate(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        """Return [batch, length, 1]: how far each token lets its memory in, from 0 to 1."""
        key = self.key(embeddings)
        # Normalising the product, and not its factors, saves two passes over the activations.
        product = (hidden * key) @ self.gate_weight[:, None]
        lengths = _length(hidden) * _length(key)
        return torch.sigmoid(product * hidden.shape[-1] ** 0.5 / lengths.clamp_min(1e-8))

    def forward(self, hidden: Tensor, embeddings: Tensor) -> Tensor:
        """Return `hidden` [batch, length, hidden_size] with the memory added."""
        return self.continue_from(None, hidden, embeddings)[0]

    def continue_from(
        self, tail: Tensor | None, hidden: Tensor, embeddings: Tensor, keep: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Like `forward`, after the tokens that left `tail`; also return the new tail.

        `keep` [batch, length] is 0 at padding, which then leaves no trace in its neighbours.
        """
        if not torch.compiler.is_compiling():
            self._require_applied()
        gate = self.gate(hidden, embeddings)
        gated = (gate if keep is None else gate * (keep[..., None] != 0)) * self.value(embeddings)
        reach, length = len(self.convolution) - 1, hidden.shape[1]
        if tail is None:
            tail = gated.new_zeros(len(gated), reach, gated.shape[-1])
        window = torch.cat([tail, gated], dim=1)
        result = hidden + gated
        for tap, weight in enumerate(self.convolution):  # Depthwise and causal
            result = torch.addcmul(result, window[:, tap : tap + length], weight)
        return result.to(hidden.dtype), window[:, length:]


def _length(vectors: Tensor) -> Tensor:
    return torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
