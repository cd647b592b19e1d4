"""Texts and records from Parquet and Arrow. For texts, only the needed column is read."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from nawah_lib.corpus.fields import field_names, find_path, missing_field, value_at
from nawah_lib.corpus.options import MIB, Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.streams import Source, refuse_bomb
from nawah_lib.corpus.text import decode, encoding_of, refuse_binary
from nawah_lib.runs.errors import InputError

BATCH_ROWS = 4096


@contextmanager
def _damage(kind: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        found = str(error).partition("\n")[0]
        raise truncated(
            f"the {kind} file is truncated or damaged ({found}). Copy or download it again."
        ) from None


@contextmanager
def _parquet(source: Source, footer: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    """Open a table; damage found on opening or while reading raises UnreadableError.

    The parts of a divided file come with its `footer`, so that each fetches only its own rows.
    """
    with nullcontext(source.file) if footer else source.seekable() as file, _damage("Parquet"):
        # Parquet asks for exact ranges, to which a buffer of ours would only add. Its own buffer
        # is small for a whole file, of which often just the start is wanted.
        buffer = 8 * MIB if footer else MIB
        table = pq.ParquetFile(file.raw, metadata=footer, buffer_size=buffer, pre_buffer=False)
        refuse_bomb(source.name, file.raw.seek(0, 2), 8 * table.metadata.num_rows)
        yield table


def _batches(source: Source, kind: str) -> Iterator[pa.RecordBatch]:
    """Yield all the columns of Parquet, of an Arrow file, or of the stream of `save_to_disk`."""
    if kind == "parquet":
        with _parquet(source) as table:
            yield from table.iter_batches(1024, use_threads=False)
        return
    indexed = source.head.startswith(b"ARROW1")
    with source.seekable() if indexed else source.stream() as file, _damage("Arrow"):
        if indexed:
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for batch in batches:
            refuse_bomb(source.name, batch.nbytes, 8 * len(batch))
            batch.validate(full=True)  # Arrow trusts the offsets that a file gives it.
            yield from (batch.slice(at, BATCH_ROWS) for at in range(0, len(batch), BATCH_ROWS))


def _types(fields: Iterable[pa.Field]) -> dict[str, Any]:
    return {f.name: _types(f.type) if pa.types.is_struct(f.type) else f.type for f in fields}


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _text_path(schema: pa.Schema, location: str, key: str) -> list[str]:
    """Return the names that lead to the column of texts, or of lists of paragraphs."""
    types = _types(schema)
    if not (path := find_path(types, key)):
        raise InputError(missing_field(0, {"text": [key]}, field_names(types)).describe(location))
    kind = value_at(types, path)
    plain = kind.value_type if _is_list(kind) or isinstance(kind, pa.DictionaryType) else kind
    if str(plain).removeprefix("large_").removesuffix("_view") not in ("string", "binary", "null"):
        raise InputError(
            f"{location}: the column {key!r} holds {kind}, not text. "
            "Set text_key to the column that holds the text."
        )
    return path


def _group_sizes(table: pq.ParquetFile, path: list[str]) -> list[int]:
    prefix = ".".join([*path, ""])
    place = next(n for n, leaf in enumerate(table.schema) if f"{leaf.path}.".startswith(prefix))
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    return [group.column(place).total_uncompressed_size for group in groups]


def row_groups(source: Source, options: ReadOptions) -> tuple[pq.FileMetaData | None, list[int]]:
    """Return a file's footer, and the bytes of text in each row group; a damaged file has none."""
    try:
        with _parquet(source) as table:
            path = _text_path(table.schema_arrow, source.name, options.text_key)
            return table.metadata, _group_sizes(table, path)
    except UnreadableError:
        return None, []


def parquet_texts(
    source: Source, options: ReadOptions, groups: slice, footer: pq.FileMetaData | None
) -> Iterator[bytes | Fault]:
    """Yield the texts of some row groups. Faults count rows from the file's first."""
    limit = options.max_document_bytes
    with _parquet(source, footer) as table:
        path = _text_path(table.schema_arrow, source.name, options.text_key)
        sizes = _group_sizes(table, path)
        counts = [table.metadata.row_group(group).num_rows for group in range(len(sizes))]
        row = sum(counts[: groups.start])
        for group in range(len(sizes))[groups]:
            mean = sizes[group] // max(counts[group], 1)
            # Rows come in pages, so only this average can tell of a giant without loading it.
            if mean > limit + 4096 and (options.on_error == "fail" or counts[group] == 1):
                row += counts[group]
                unit = "row" if counts[group] == 1 else f"rows {row - counts[group] + 1} to"
                yield too_large(row, limit, unit)
                continue
            rows = min(max(MIB // max(mean, 1), 1), BATCH_ROWS)
            for batch in table.iter_batches(rows, [group], [".".join(path)], use_threads=False):
                yield from _batch_texts(batch, path, row + 1, options)
                row += len(batch)


def arrow_texts(source: Source, options: ReadOptions) -> Iterator[bytes | Fault]:
    """Yield the texts of an Arrow stream or file."""
    row = 1
    for batch in _batches(source, "arrow"):
        path = _text_path(batch.schema, source.name, options.text_key)
        yield from _batch_texts(batch, path, row, options)
        row += len(batch)


def _batch_texts(
    batch: pa.RecordBatch, path: list[str], first: int, options: ReadOptions
) -> Iterator[bytes | Fault]:
    column = batch.column(batch.schema.names.index(path[0]))
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]
    is_bytes = "binary" in str(column.type)
    if _is_list(column.type):
        lists = column.cast(pa.large_list(pa.large_binary())).to_pylist()
        joined = [b"\n".join(part for part in parts or [] if part is not None) for parts in lists]
        column = pa.array(joined, pa.large_binary())
    column = column.cast(pa.large_binary())
    if not is_bytes:
        column.view(pa.large_string()).validate(full=True)
    for row, data in enumerate(column.to_pylist(), first):
        if len(data or b"") > options.max_document_bytes:
            yield too_large(row, options.max_document_bytes, "row")
        else:
            yield _cell_text(data, row, options).encode() if is_bytes and data else data or b""


def _cell_text(data: bytes, row: int, options: ReadOptions) -> str:
    try:
        refuse_binary(data, row)
        return decode(data, row, encoding_of(b"", options))
    except UnreadableError as error:
        raise UnreadableError(replace(error.fault, line=row, unit="row")) from None


def row_records(source: Source, kind: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each row, with all its columns, and its number from 1."""
    row = 1
    for batch in _batches(source, kind):
        with _damage(kind.title()):
            yield from enumerate(batch.to_pylist(), row)
        row += len(batch)
