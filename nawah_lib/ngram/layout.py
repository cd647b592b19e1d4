"""The shape of a memory: its configuration, and its tables' sizes, offsets and multipliers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import accumulate, islice
from math import isqrt
from numbers import Integral
from typing import Any

from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import NewerFormatError
from nawah_lib.runs.machine import GIB, available_memory_gib, format_bytes

FORMAT_VERSION = 1  # Of table files, and of a memory in a model's configuration
ID_LIMIT = 2**16  # With 31-bit multipliers, a hash stays below 2**47 on every device
MAX_ORDER = 64
MAX_HEADS = 256
MAX_TABLE_ROWS = 2**40
PRIME_STRIDE = 4099  # The least by which a table is larger than the one before
HASH_SEED = 0x6B696D6F
MIX_SHIFT = 29
SHAPE_FIELDS = ("orders", "heads_per_order", "table_rows", "embedding_dim")
OTHER_LAYOUT = "Use the orders, heads_per_order, table_rows and BOS id that it was trained with."


@dataclass(frozen=True, init=False)
class NGramLayout:
    """The shape of a stack of hashed tables: all heads of the first order, then the next."""

    orders: tuple[int, ...]
    heads_per_order: int
    table_rows: tuple[int, ...]
    multipliers: tuple[tuple[int, ...], ...]  # (tables, max_order)
    embedding_dim: int
    pad_token_id: int  # The BOS id: what is read before the start of a sequence

    def __init__(
        self,
        orders: Sequence[int],
        heads_per_order: int,
        table_rows: Sequence[int],
        multipliers: Sequence[Sequence[int]],
        embedding_dim: int,
        pad_token_id: int,
        *,
        table_offsets: Sequence[int] | None = None,
    ) -> None:
        """`table_offsets` follow from `table_rows`, so given ones are only checked."""

        def numbers(name: str, values: Any, low: int, high: int) -> tuple[int, ...]:
            values = values.tolist() if hasattr(values, "tolist") else values
            return tuple(whole_number(f"Each of {name}", one, low, high) for one in values)

        vars(self).update(
            orders=numbers("orders", orders, 1, MAX_ORDER),
            heads_per_order=whole_number("heads_per_order", heads_per_order, 1, MAX_HEADS),
            table_rows=numbers("table_rows", table_rows, 1, 2 * MAX_TABLE_ROWS),
            multipliers=tuple(numbers("multipliers", row, 0, 2**31 - 1) for row in multipliers),
            embedding_dim=whole_number("embedding_dim", embedding_dim, 1, 2**16),
            pad_token_id=whole_number("pad_token_id", pad_token_id, 0, ID_LIMIT - 1),
        )
        count, longest = len(self.table_orders), max(self.orders, default=0)
        widths = list(map(len, self.multipliers))
        if not count or self.table_count != count or widths != [longest] * count:
            raise InputError(
                f"orders {self.orders} with {self.heads_per_order} heads need {count} table_rows, "
                f"and {count} rows of {longest} multipliers. NGramLayout.from_config makes them."
            )
        if table_offsets is not None and tuple(map(int, table_offsets)) != self.table_offsets:
            raise InputError(
                f"table_offsets must be the running sum of table_rows, {self.table_offsets}."
            )

    @classmethod
    def from_config(cls, config: Any) -> "NGramLayout":
        """Build the layout from any object that has these five attributes."""
        names = [*(f"ngram_{name}" for name in SHAPE_FIELDS), "bos_token_id"]
        if missing := [name for name in names if getattr(config, name, None) is None]:
            raise InputError(f"The configuration has no {', '.join(missing)}: set them.")
        return cls.build(*(getattr(config, name) for name in names))

    @classmethod
    def build(
        cls,
        orders: Any,
        heads_per_order: int,
        table_rows: int,
        embedding_dim: int,
        bos_token_id: int,
    ) -> "NGramLayout":
        """Build the layout; each table gets a prime size a little above `table_rows`."""
        if isinstance(orders, str) or not hasattr(orders, "__len__") or len(orders) == 0:
            raise InputError(f"orders is {orders!r}: list at least one n-gram length, like [2, 3].")
        orders = tuple(whole_number("Each of orders", order, 1, MAX_ORDER) for order in orders)
        heads = whole_number("heads_per_order", heads_per_order, 1, MAX_HEADS)
        size = whole_number("table_rows", table_rows, 1, MAX_TABLE_ROWS)
        bos = whole_number("bos_token_id", bos_token_id, 0, ID_LIMIT - 1)
        sizes, multipliers, stream = [], [], _multiplier_stream()
        for _ in range(len(orders) * heads):
            size = _first_prime_from(size + PRIME_STRIDE)
            sizes.append(size)
            multipliers.append(tuple(islice(stream, max(orders))))
        return cls(orders, heads, tuple(sizes), tuple(multipliers), embedding_dim, bos)

    @property
    def table_count(self) -> int:
        return len(self.table_rows)

    @property
    def table_offsets(self) -> tuple[int, ...]:
        return tuple(accumulate(self.table_rows[:-1], initial=0))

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

    def metadata_tensors(self) -> dict[str, Any]:
        """Return the int64 tensors by which a table file says how it is addressed."""
        from torch import tensor

        return {"table_rows": tensor(self.table_rows), "hash_multipliers": tensor(self.multipliers)}

    def check_metadata(self, tensors: Mapping[str, Any], source: object) -> None:
        """Refuse the `metadata_tensors` of another layout; `source` says where they are from."""
        for name, wanted in self.metadata_tensors().items():
            found = tensors.get(name)
            if found is None or found.tolist() != wanted.tolist():
                raise InputError(
                    f"{source} has another layout: its {name} are {_brief(found)}, "
                    f"not {_brief(wanted)}. {OTHER_LAYOUT}"
                )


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

    def layout(self, bos_token_id: int) -> NGramLayout:
        """Return the layout of the tables."""
        layout = NGramLayout.build(
            self.orders, self.heads_per_order, self.table_rows, self.embedding_dim, bos_token_id
        )
        return replace(layout, table_rows=(1,) * layout.table_count) if self.one_row else layout

    def as_attributes(self) -> dict[str, Any]:
        """Return what a transformers configuration holds of this one."""
        values = asdict(self) | {"orders": list(self.orders), "format_version": FORMAT_VERSION}
        return {f"ngram_{name}": value for name, value in values.items()}

    @classmethod
    def from_attributes(cls, config: Any) -> "MemoryConfig":
        """Read it back from a transformers configuration."""
        if (version := getattr(config, "ngram_format_version", 1)) > FORMAT_VERSION:
            raise NewerFormatError(
                f"The model's n-gram memory has format version {version}, but this Nawah reads "
                f"up to {FORMAT_VERSION}. Upgrade Nawah."
            )
        values = {f.name: getattr(config, f"ngram_{f.name}", f.default) for f in fields(cls)}
        return cls(**values | {"orders": tuple(values["orders"])})  # type: ignore[arg-type]


def _brief(values: Any) -> str:
    if values is None:
        return "missing"
    return f"{values.flatten()[:3].tolist()} and so on (shape {list(values.shape)})"


def check_room(layout: NGramLayout, copies: int = 1) -> None:
    """Refuse tables of which the free memory cannot hold `copies` in training."""
    needed = copies * layout.total_rows * (3 * 4 * layout.embedding_dim + 4)
    if needed > (free := available_memory_gib() * GIB):
        raise InputError(
            f"The n-gram tables with their optimiser and EMA need {format_bytes(needed)}, but "
            f"only {format_bytes(free)} of memory is free. Lower table_rows or embedding_dim."
        )


def whole_number(name: str, value: Any, low: int, high: int) -> int:
    """Return `value` as an int, or refuse it by name."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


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
