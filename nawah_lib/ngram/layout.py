"""The shape of a memory: its configuration, and its tables' sizes, offsets and multipliers."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields
from itertools import accumulate, islice
from math import isqrt
from numbers import Integral
from typing import Any

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import NewerFormatError
from nawah_lib.runs.machine import GIB, available_memory_gib, format_bytes

FORMAT_VERSION = 1  # Of table files, and of a memory in a model's configuration
ID_LIMIT = 2**16  # With 31-bit multipliers, a hash stays below 2**47 on every device
PRIME_STRIDE = 4099  # The least by which a table is larger than the one before
HASH_SEED = 0x6B696D6F
MIX_SHIFT = 29
MAX_ORDER = 64
LIMITS = {"heads_per_order": 256, "table_rows": 2**40, "embedding_dim": 2**16, "kernel_size": 64}
SHAPE_FIELDS = ("orders", "heads_per_order", "table_rows", "embedding_dim")


@dataclass(frozen=True)
class NGramLayout:
    """The shape of a stack of hashed tables: all heads of the first order, then the next."""

    orders: tuple[int, ...]
    heads_per_order: int
    table_rows: tuple[int, ...]
    multipliers: tuple[tuple[int, ...], ...]  # (tables, max_order)
    embedding_dim: int
    pad_token_id: int  # The BOS id: what is read before the start of a sequence
    table_offsets: tuple[int, ...] = field(default=(), kw_only=True)  # Given ones are checked.

    def __post_init__(self) -> None:
        rows = whole_numbers("table_rows", self.table_rows, 1, 2 * LIMITS["table_rows"])
        offsets = tuple(accumulate(rows[:-1], initial=0))
        if tuple(self.table_offsets or ()) not in ((), offsets):
            raise InputError(f"table_offsets must be the running sum of table_rows, {offsets}.")
        multipliers = (whole_numbers("multipliers", one, 0, 2**31 - 1) for one in self.multipliers)
        vars(self).update(
            orders=whole_numbers("orders", self.orders, 1, MAX_ORDER),
            table_rows=rows,
            table_offsets=offsets,
            multipliers=tuple(multipliers),
            embedding_dim=whole_number("embedding_dim", self.embedding_dim, 1, 2**16),
            pad_token_id=whole_number("bos_token_id", self.pad_token_id, 0, ID_LIMIT - 1),
        )
        count = len(self.table_orders)
        if len(rows) != count or list(map(len, self.multipliers)) != [self.max_order] * count:
            raise InputError(
                f"These orders and heads need {count} table_rows, and {count} rows of "
                f"{self.max_order} multipliers. NGramLayout.from_config makes them."
            )

    @staticmethod
    def from_config(config: Any) -> "NGramLayout":
        """Build the layout from any object that has these five attributes."""
        names = [*(f"ngram_{name}" for name in SHAPE_FIELDS), "bos_token_id"]
        values: list[Any] = [getattr(config, name, None) for name in names]
        return NGramLayout.build(*values)

    @staticmethod
    def build(
        orders: Any, heads_per_order: int, table_rows: int, embedding_dim: int, bos_token_id: int
    ) -> "NGramLayout":
        """Build the layout; each table gets a prime size a little above `table_rows`."""
        return MemoryConfig(orders, heads_per_order, table_rows, embedding_dim).layout(bos_token_id)

    @property
    def table_count(self) -> int:
        return len(self.table_rows)

    @property
    def table_orders(self) -> tuple[int, ...]:
        return tuple(order for order in self.orders for _ in range(self.heads_per_order))

    @property
    def total_rows(self) -> int:
        return sum(self.table_rows)

    @property
    def max_order(self) -> int:
        return max(self.orders)

    @property
    def memory_dim(self) -> int:
        """The width of one token's rows, joined."""
        return self.table_count * self.embedding_dim

    @property
    def training_bytes(self) -> int:
        """The size of the tables with their optimiser and EMA."""
        return self.total_rows * (3 * 4 * self.embedding_dim + 4)

    def metadata_tensors(self) -> dict[str, Any]:
        """Return the int64 tensors by which a table file says how it is addressed."""
        from torch import tensor

        return {"table_rows": tensor(self.table_rows), "hash_multipliers": tensor(self.multipliers)}

    def check_metadata(self, tensors: Mapping[str, Any], source: object) -> None:
        """Refuse the `metadata_tensors` of another layout; `source` says where they are from."""
        for name, wanted in self.metadata_tensors().items():
            found = tensors[name].tolist() if name in tensors else None
            require_layout(source, name, found, wanted.tolist())


@dataclass(frozen=True)
class MemoryConfig:
    """A model's memory. In a transformers configuration, each name has the prefix `ngram_`."""

    orders: tuple[int, ...] = (2, 3)
    heads_per_order: int = 4
    table_rows: int = 65_536
    embedding_dim: int = 16
    layer: int = 1  # The memory joins the residual stream before this layer, counted from 0
    kernel_size: int = 4
    read_right: bool = False  # Also read the n-grams that start at a token; masked models only
    one_row: bool = False  # The control: all n-grams of a table share one row

    def __post_init__(self) -> None:
        vars(self)["orders"] = whole_numbers("orders", self.orders, 1, MAX_ORDER)
        for name, most in LIMITS.items():
            vars(self)[name] = whole_number(name, getattr(self, name), 1, most)

    def layout(self, bos_token_id: int) -> NGramLayout:
        """Return the layout of the tables."""
        size, stream = self.table_rows, _multiplier_stream()
        rows: Any = []
        for _ in range(len(self.orders) * self.heads_per_order):
            size = 1 if self.one_row else _first_prime_from(size + PRIME_STRIDE)
            rows.append(size)
        multipliers = tuple(tuple(islice(stream, max(self.orders))) for _ in rows)
        return NGramLayout(
            self.orders, self.heads_per_order, rows, multipliers, self.embedding_dim, bos_token_id
        )

    def as_attributes(self) -> dict[str, Any]:
        """Return what a transformers configuration holds of this one."""
        values = asdict(self) | {"orders": list(self.orders), "format_version": FORMAT_VERSION}
        return {f"ngram_{name}": value for name, value in values.items()}

    @classmethod
    def from_attributes(cls, config: Any) -> "MemoryConfig":
        """Read it back from a transformers configuration."""
        require_version("The model's n-gram memory", getattr(config, "ngram_format_version", 1))
        values: Any = {f.name: getattr(config, f"ngram_{f.name}", f.default) for f in fields(cls)}
        return cls(**values)


def require_layout(source: object, name: str, found: Any, wanted: Any) -> None:
    """Refuse stored tables whose `name` is not that of the layout."""
    if found != wanted:
        raise InputError(
            f"{source} has another layout. Its {name}: {found!s:.60}, not {wanted!s:.60}. Use the "
            "orders, heads_per_order, table_rows, embedding_dim and BOS id that it was made with."
        )


def require_version(source: object, version: int | str) -> None:
    """Refuse a format that this release cannot read."""
    if str(version) != str(FORMAT_VERSION):
        raise NewerFormatError(
            f"{source} has format version {version}, not {FORMAT_VERSION}. Upgrade Nawah."
        )


def check_room(layout: NGramLayout, copies: int = 1) -> None:
    """Refuse tables of which the free memory cannot hold `copies` in training."""
    if (needed := copies * layout.training_bytes) > (free := available_memory_gib() * GIB):
        raise InputError(
            f"The n-gram tables with their optimiser and EMA need {format_bytes(needed)}, but "
            f"only {format_bytes(free)} of memory is free. Lower table_rows or embedding_dim."
        )


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def whole_numbers(name: str, values: Any, low: int, high: int) -> tuple[int, ...]:
    """Like `whole_number`, for a list or an array that is not empty."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or not values:
        raise InputError(f"{name} must be a list of whole numbers, not {values!r}.")
    return tuple(whole_number(f"Each of {name}", one, low, high) for one in values)


def _first_prime_from(number: int) -> int:
    number |= 1
    while any(number % divisor == 0 for divisor in range(3, isqrt(number) + 1, 2)):
        number += 2
    return number


def _multiplier_stream() -> Iterator[int]:
    """Odd 31-bit numbers from splitmix64."""
    state, mask = HASH_SEED, 2**64 - 1
    while True:
        state = (state + 0x9E3779B97F4A7C15) & mask
        value = ((state ^ state >> 30) * 0xBF58476D1CE4E5B9) & mask
        value = ((value ^ value >> 27) * 0x94D049BB133111EB) & mask
        yield (value ^ value >> 31) >> 33 | 2**30 | 1
