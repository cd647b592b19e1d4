import os
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from nawah_lib.ngram import (
    NGramLayout,
    TableReader,
    copy_rows_from_file,
    load_table_file,
    read_table_metadata,
    save_table_file,
    tensorfile,
)
from nawah_lib.runs.errors import InputError

LAYOUT = NGramLayout.build([2, 3], 1, 7, 2, 2)
CANONICAL = torch.tensor([0, 1, 2, 3, 3, 5])
TABLES = torch.randn(LAYOUT.total_rows, 2, generator=torch.Generator().manual_seed(0))
READERS = [read_table_metadata, load_table_file, TableReader]


@pytest.fixture
def path(tmp_path):
    save_table_file(tmp_path / "t.safetensors", TABLES, LAYOUT, CANONICAL)
    return tmp_path / "t.safetensors"


def test_the_golden_file_loads_and_saves_to_the_same_tensors(shared, tmp_path):
    golden = shared / "golden/ngram/ngram_tables.safetensors"
    tables, canonical = load_table_file(golden, LAYOUT)
    save_table_file(tmp_path / "copy", tables, LAYOUT, canonical)
    torch.testing.assert_close(load_file(tmp_path / "copy"), load_file(golden), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_safetensors_reads_what_we_write_in_blocks_and_back(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(tensorfile, "LOAD_CHUNK_ROWS", 1000)
    path, tables = tmp_path / "t", TABLES.to(dtype)
    save_table_file(path, tables.T.contiguous().T, LAYOUT, CANONICAL)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"format_version": "1", "orders": "[2,3]", "bos_token_id": "2"}
        assert torch.equal(file.get_tensor("tables"), tables)
        assert file.get_tensor("table_rows").tolist() == [4111, 8219]
    loaded, canonical = load_table_file(path, LAYOUT, dtype=torch.float64)
    assert torch.equal(loaded, tables.double()) and torch.equal(canonical, CANONICAL)
    rows = torch.tensor([[12329, 0], [7, 7]])
    assert torch.equal(TableReader(path, LAYOUT).read(rows), tables[rows])
    assert TableReader(path, LAYOUT).read([]).shape == (0, 2)


def test_out_is_filled_in_place_and_nothing_stays_mapped(path):
    out = torch.nn.Parameter(torch.zeros_like(TABLES))
    assert load_table_file(path, LAYOUT, out=out)[0] is out
    reader = TableReader(path, LAYOUT)
    assert torch.equal(out, TABLES) and torch.equal(reader.read([5]), TABLES[[5]])
    if (maps := Path("/proc/self/maps")).exists():
        assert str(path) not in maps.read_text()


def test_a_file_without_metadata_still_loads(path):
    save_file({name: tensor.clone() for name, tensor in load_file(path).items()}, path)
    assert torch.equal(load_table_file(path, LAYOUT)[0], TABLES)
    with pytest.raises(InputError, match="table_rows"):
        load_table_file(path, NGramLayout.build([2, 3], 1, 70, 2, 2))
    with pytest.raises(InputError, match="hash_multipliers"):
        load_table_file(path, NGramLayout.build([2, 4], 1, 7, 2, 2))


@pytest.mark.parametrize("reader", READERS)
def test_another_layout_or_tokenizer_is_refused(path, reader):
    for arguments, message in [
        (([3, 2], 1, 7, 2, 2), "orders"),
        (([2, 3], 1, 7, 2, 1), "bos_token_id"),
        (([2, 3], 2, 7, 2, 2), "table_rows"),
        (([2, 3], 1, 7, 3, 2), "embedding_dim"),
    ]:
        with pytest.raises(ValueError, match=message):
            reader(path, NGramLayout.build(*arguments))
    for other in (torch.arange(6), CANONICAL[:5]):
        with pytest.raises(InputError, match="another tokenizer"):
            reader(path, LAYOUT, expected_canonical=other)


@pytest.mark.parametrize("reader", READERS)
def test_a_truncated_missing_or_newer_file_is_refused(path, reader):
    whole = path.read_bytes()
    for size in (0, 5, 100, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(InputError, match=path.name):
            reader(path, LAYOUT)
    path.write_bytes(whole.replace(b'"format_version":"1"', b'"format_version":"2"'))
    with pytest.raises(InputError, match="Upgrade"):
        reader(path, LAYOUT)
    with pytest.raises(InputError, match="none.*missing"):
        reader(path.with_name("none"), LAYOUT)


def test_a_reader_outlives_a_new_save_but_reports_truncation(path):
    reader = TableReader(path, LAYOUT)
    save_table_file(path, TABLES + 1, LAYOUT, CANONICAL)
    assert torch.equal(reader.read([9]), TABLES[[9]])
    reader = TableReader(path, LAYOUT)
    os.truncate(path, 1000)
    with pytest.raises(InputError, match=path.name):
        reader.read([12000])


def test_wrong_shapes_are_refused_and_the_file_is_kept(path):
    with pytest.raises(ValueError, match="shape"):
        save_table_file(path, TABLES[1:], LAYOUT, CANONICAL)
    with pytest.raises(ValueError, match="shape"):
        copy_rows_from_file(path, "tables", torch.empty(5, 2))
    with pytest.raises(ValueError, match="no tensor"):
        copy_rows_from_file(path, "other", torch.empty(5, 2))
    destination = torch.empty_like(TABLES)
    copy_rows_from_file(path, "tables", destination, expected_canonical=CANONICAL)
    assert torch.equal(destination, TABLES)
