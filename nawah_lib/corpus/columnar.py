"""Texts and records through Arrow, which lets other threads run and makes no `str` of a text."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import pyarrow as pa
import pyarrow.json as pj
import pyarrow.parquet as pq

from nawah_lib.corpus import fields
from nawah_lib.corpus.fields import SPLIT_KEYS, Numbered
from nawah_lib.corpus.options import MIB, Fault, ReadOptions, UnreadableError, too_large, truncated
from nawah_lib.corpus.streams import Source, refuse_bomb
from nawah_lib.runs.errors import InputError

BATCH_ROWS = 4096
_DAMAGE = (pa.ArrowException, OSError, UnicodeDecodeError)


@contextmanager
def _parquet(source: Source, footer: Any = None) -> Iterator[pq.ParquetFile]:
    """Open a table. A divided file's parts come with its `footer`, and fetch only their rows."""
    try:
        with nullcontext(source.file) if footer else source.seekable() as file:
            # Parquet asks for exact ranges, to which a buffer of ours would only add. Its own
            # buffer is small for a whole file, of which often just the start is wanted.
            buffer = 8 * MIB if footer else MIB
            table = pq.ParquetFile(file.raw, metadata=footer, buffer_size=buffer, pre_buffer=False)
            refuse_bomb(source.name, file.raw.seek(0, 2), 8 * table.metadata.num_rows)
            yield table
    except _DAMAGE:
        raise truncated("Parquet file") from None


def _types(schema: Iterable[pa.Field]) -> dict[str, Any]:
    return {f.name: _types(f.type) if pa.types.is_struct(f.type) else f.type for f in schema}


def _text_column(table: pq.ParquetFile, name: str, key: str) -> tuple[list[str], list[int]]:
    """Return the names that lead to the column `key`, and its bytes in each row group."""
    if not (path := fields.find_path(types := _types(table.schema_arrow), key)):
        raise InputError(fields.missing_field(0, {"text": [key]}, types).describe(name))
    prefix = ".".join([*path, ""])
    place = next(n for n, leaf in enumerate(table.schema) if f"{leaf.path}.".startswith(prefix))
    groups = map(table.metadata.row_group, range(table.num_row_groups))
    return path, [group.column(place).total_uncompressed_size for group in groups]


def row_groups(source: Source, options: ReadOptions) -> tuple[Any, list[int]]:
    """Return a file's footer, and the bytes of text in each row group; a damaged file has none."""
    with suppress(UnreadableError), _parquet(source) as table:
        return table.metadata, _text_column(table, source.name, options.text_key)[1]
    return None, []


def parquet_texts(
    source: Source, options: ReadOptions, groups: slice, footer: Any
) -> Iterator[bytes | Fault]:
    """Yield the texts of some row groups. Faults count rows from the file's first."""
    limit = options.max_document_bytes
    with _parquet(source, footer) as table:
        path, sizes = _text_column(table, source.name, options.text_key)
        counts = [table.metadata.row_group(group).num_rows for group in range(len(sizes))]
        columns = [".".join(path), *(x for x in SPLIT_KEYS if x in table.schema_arrow.names)]
        for group in range(len(sizes))[groups]:
            row, mean = sum(counts[:group]) + 1, sizes[group] // max(counts[group], 1)
            # Rows come in pages, so only this average can tell of a giant without loading it.
            if mean > limit + 4096 and (options.on_error == "fail" or counts[group] == 1):
                yield too_large(row, limit)
                continue
            rows = min(max(MIB // max(mean, 1), 1), BATCH_ROWS)
            for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                flat = pa.Table.from_batches([batch])
                for _ in path[1:]:
                    flat = flat.flatten()
                yield from _plain_texts(flat, columns[0], options) or (
                    fields.text_of(one, options) for one in enumerate(flat.to_pylist(), row)
                )
                row += len(batch)


def json_texts(lines: bytes, options: ReadOptions) -> list[bytes]:
    """Return the texts of some JSON Lines, or none if any line needs a closer look."""
    schema = pa.schema(dict.fromkeys([options.text_key, *SPLIT_KEYS], pa.string()))
    reading = pj.ReadOptions(use_threads=False, block_size=len(lines) + 1)
    parsing = pj.ParseOptions(schema, unexpected_field_behavior="ignore")
    with suppress(pa.ArrowInvalid):
        if lines.startswith(b"{"):
            table = pj.read_json(pa.BufferReader(lines), reading, parsing)
            return _plain_texts(table, options.text_key, options)
    return []


def _plain_texts(table: pa.Table, key: str, options: ReadOptions) -> list[bytes]:
    """Return a column as UTF-8, or nothing unless each row holds a text that is to be read."""
    column, splits = table[key], [table[x] for x in SPLIT_KEYS if x in table.column_names]
    cells = (cell for one in splits if one.null_count < len(one) for cell in one.to_pylist())
    is_text = column.type in (pa.string(), pa.large_string()) and not column.null_count
    if not is_text or fields.other_split(cells, 0, options.wanted_splits):
        return []
    table.validate(full=True)
    texts = column.cast(pa.large_binary()).to_pylist()
    return texts if max(map(len, texts), default=0) <= options.max_document_bytes else []


def row_records(source: Source, kind: str) -> Iterator[Numbered]:
    """Yield each row, with all its columns, and its number from 1."""
    try:
        rows = (row for batch in _batches(source, kind) for row in batch.to_pylist())
        yield from enumerate(rows, 1)
    except _DAMAGE:
        raise truncated(f"{kind.title()} file") from None


def _batches(source: Source, kind: str) -> Iterator[pa.RecordBatch]:
    if kind == "parquet":
        with _parquet(source) as table:
            yield from table.iter_batches(1024, use_threads=False)
        return
    indexed = source.head.startswith(b"ARROW1")  # A file, and not the stream of `save_to_disk`
    with source.seekable() if indexed else source.stream() as file:
        reader = pa.ipc.open_file(file) if indexed else pa.ipc.open_stream(file)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader:
            refuse_bomb(source.name, batch.nbytes, 8 * len(batch))
            batch.validate(full=True)  # Arrow trusts the offsets that a file gives it.
            yield from (batch.slice(at, BATCH_ROWS) for at in range(0, len(batch), BATCH_ROWS))
