"""Texts from Parquet, reading only the row groups and the column that are needed."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nawah_lib.corpus.options import MIB, Fault, ReadOptions, find_key, missing_field, too_large
from nawah_lib.corpus.text import CutFileError, content, decode, decompressor, open_stored
from nawah_lib.runs.errors import InputError


@contextmanager
def _open(location: str) -> Iterator[pq.ParquetFile]:
    """Open a table; damage found on opening or while reading raises CutFileError."""
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_stored(location))
        if not file.seekable() or decompressor(file.peek(16)):
            # A table's index is at its end, so a stream has to be kept.
            stream, file = file, stack.enter_context(tempfile.TemporaryFile())
            file.writelines(content(stream))
        try:
            yield pq.ParquetFile(file, buffer_size=MIB, pre_buffer=False)
        except (pa.ArrowException, OSError) as error:
            raise CutFileError(
                f"the Parquet file is cut short or damaged ({str(error).splitlines()[0]}). "
                "Copy or download it again."
            ) from None


def _text_column(table: pq.ParquetFile, location: str, key: str) -> tuple[str, list[int]]:
    """Return the name of the column of texts, and its size in each row group."""
    if (name := find_key(table.schema_arrow.names, key)) is None:
        raise InputError(
            missing_field(0, {"text": [key]}, table.schema_arrow.names).describe(location)
        )
    kind = table.schema_arrow.field(name).type
    plain = str(kind.value_type if pa.types.is_dictionary(kind) else kind)
    if plain.removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise InputError(
            f"{location}: the column {name!r} holds {kind}, not text. "
            "Set text_key to the column that holds the text."
        )
    place = [column.path for column in table.schema].index(name)
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    return name, [group.column(place).total_uncompressed_size for group in groups]


def group_sizes(location: str, options: ReadOptions) -> list[int]:
    """Return the bytes of text in each row group; a damaged file has none."""
    try:
        with _open(location) as table:
            return _text_column(table, location, options.text_key)[1]
    except CutFileError:
        return []


def texts(
    location: str, options: ReadOptions, start: int = 0, stop: int | None = None
) -> Iterator[bytes | Fault]:
    """Yield the texts of the row groups `start:stop`. Faults count rows from the file's first."""
    row, limit = 0, options.max_document_bytes
    try:
        with _open(location) as table:
            name, sizes = _text_column(table, location, options.text_key)
            counts = [table.metadata.row_group(group).num_rows for group in range(len(sizes))]
            row = sum(counts[:start])
            for group in range(len(sizes))[start:stop]:
                mean = sizes[group] // max(counts[group], 1)
                # Rows come in pages, so only this average can tell of a giant without loading it.
                if mean > limit + 4096 and (options.on_error == "fail" or counts[group] == 1):
                    row += counts[group]
                    unit = "row" if counts[group] == 1 else f"rows {row - counts[group] + 1} to"
                    yield too_large(row, limit, unit)
                    continue
                rows = min(max(MIB // max(mean, 1), 1), 4096)
                for batch in table.iter_batches(rows, [group], [name], use_threads=False):
                    yield from _batch_texts(batch.column(0), row + 1, options)
                    row += len(batch)
    except CutFileError as error:
        yield Fault("cut_file", row + 1, str(error), "row")


def _batch_texts(column: pa.Array, first: int, options: ReadOptions) -> Iterator[bytes | Fault]:
    column = column.cast(pa.large_binary())
    try:
        column.view(pa.large_string()).validate(full=True)
        valid = True
    except pa.ArrowInvalid:
        valid = False
    for row, data in enumerate(column.to_pylist(), first):
        if len(data or b"") > options.max_document_bytes:
            yield too_large(row, options.max_document_bytes, "row")
        elif valid or not data:
            yield data or b""
        elif isinstance(text := decode(data, row, options.encoding), Fault):
            yield replace(text, unit="row")
        else:
            yield text.encode()


def row_records(location: str) -> Iterator[tuple[int, dict[str, Any]] | Fault]:
    """Yield each row, with all its columns, and its number from 1."""
    row = 0
    try:
        with _open(location) as table:
            for batch in table.iter_batches(1024, use_threads=False):
                yield from enumerate(batch.to_pylist(), row + 1)
                row += len(batch)
    except CutFileError as error:
        yield Fault("cut_file", row + 1, str(error), "row")
