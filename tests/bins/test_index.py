import pickle
import struct
import tracemalloc

import numpy as np
import pytest

from nawah_lib.bins import index as indexes
from nawah_lib.bins.index import bin_path, idx_path, read_index, token_type, write_index
from nawah_lib.bins.names import find_datasets
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.runs.errors import InputError
from tests.bins.megatron_oracle import TYPES, build, random_documents

SMALL = [[[1, 2, 3], [4]], [[5, 6]], [[7, 8, 9, 10]]]  # lengths at 34, offsets 50, boundaries 82


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_our_index_has_megatrons_bytes(tmp_path, monkeypatch, dtype, multimodal):
    monkeypatch.setattr(indexes, "BLOCK", 5)
    documents = random_documents(3, least=0)
    theirs = build(tmp_path / "theirs.v1", documents, dtype, multimodal)
    lengths = np.array([len(sequence) for document in documents for sequence in document])
    boundaries = np.cumsum([0, *map(len, documents)])
    write_index(tmp_path / "ours", dtype, lengths, boundaries, lengths % 5 if multimodal else None)
    assert (tmp_path / "ours.idx").read_bytes() == idx_path(theirs).read_bytes()
    index = read_index(theirs)
    assert (index.dtype, index.tokens, index.documents) == (dtype, lengths.sum(), len(documents))
    assert bool(index.modes) == multimodal


def test_each_sequence_is_a_document_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "BLOCK", 2)
    theirs = build(tmp_path / "theirs", [[[1] * length] for length in (3, 0, 2, 5)])
    write_index(tmp_path / "ours", "uint16", np.array([3, 0, 2, 5]))
    assert (tmp_path / "ours.idx").read_bytes() == idx_path(theirs).read_bytes()


def test_ids_above_65535_get_int32():
    assert (token_type(65_536), token_type(65_537)) == (np.uint16, np.int32)


@pytest.mark.parametrize(
    ("at", "layout", "value", "field"),
    [
        (0, "c", b"X", "magic"),
        (9, "<Q", 2, "version"),
        (17, "B", 9, "token type"),
        (18, "<Q", 2**62, "lengths"),
        (18, "<Q", 500_000_000, "lengths"),
        (18, "<Q", 3, "modes"),
        (26, "<Q", 2**64 - 1, "boundaries"),
        (38, "<i", -1, "lengths: sequence 1"),
        (38, "<i", 2, "offsets: sequence 2"),
        (50, "<q", 2, "offsets: sequence 0"),
        (74, "<q", 12 - 2**32, "offsets: sequence 3"),
        (82, "<q", 1, "boundaries"),
        (90, "<q", 4, "boundaries"),
        (106, "<q", 3, "boundaries"),
    ],
)
def test_a_damaged_index_names_the_field(tmp_path, monkeypatch, at, layout, value, field):
    monkeypatch.setattr(indexes, "BLOCK", 2)
    path = idx_path(build(tmp_path / "data", SMALL))
    damaged = bytearray(path.read_bytes())
    struct.pack_into(layout, damaged, at, value)
    path.write_bytes(damaged)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"data.idx: .*{field}"):
            read_index(tmp_path / "data")
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_an_index_truncated_anywhere_is_refused(tmp_path):
    path = idx_path(build(tmp_path / "data", SMALL))
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        field = ["header", "lengths", "offsets", "boundaries"][sum(size >= e for e in (34, 50, 82))]
        with pytest.raises(InputError, match=f"data.idx: {field}"):
            read_index(tmp_path / "data")


def test_an_eos_written_but_not_counted_is_refused(tmp_path):
    np.array([7, 8, 2, 9, 2], "uint16").tofile(tmp_path / "data.bin")
    write_index(tmp_path / "data", "uint16", np.array([2, 1]))
    with pytest.raises(InputError, match=r"data.bin: its size is 10 bytes.* 6 bytes"):
        read_index(tmp_path / "data")


def test_tokens_read_across_shards_and_raw_bins(tmp_path):
    build(tmp_path / "part_000", [[[0, 1, 2]], [[3]]])
    (tmp_path / "part_001.bin").touch()
    np.arange(4, 9, dtype="uint16").tofile(tmp_path / "part_002.bin")
    build(tmp_path / "part_003", [[[9, 70_000]]], "int32")
    expected = [*range(10), 70_000]
    for name in ("part", "part_*", "part_00?", "*.bin", "."):
        tokens = pickle.loads(pickle.dumps(open_tokens(tmp_path / name)))
        assert tokens.read(0, len(tokens)).tolist() == expected
    for start in range(11):
        for count in range(12 - start):
            assert tokens.read(start, count).tolist() == expected[start : start + count]
    with pytest.raises(IndexError):
        tokens.read(10, 2)
    tokens.check_ids(70_001)
    with pytest.raises(InputError, match="part_003.bin: token 1 has the id 70000"):
        tokens.check_ids(70_000)


def test_shards_are_found_in_numeric_order_and_a_gap_is_refused(tmp_path):
    names = [f"s_{number:03d}" for number in range(1002)]
    for name in [*names, "s_extra", "s_000_000"]:
        bin_path(tmp_path / name).touch()
    assert [prefix.name for prefix in find_datasets(tmp_path / "s")] == names
    as_a_shell_lists_them = [tmp_path / f"s_007.{suffix}" for suffix in ("bin", "idx", "json")]
    assert find_datasets(as_a_shell_lists_them) == [tmp_path / "s_007"]
    (tmp_path / "s_000.bin").unlink()
    with pytest.raises(InputError, match="s_000: this shard is missing"):
        find_datasets(tmp_path / "s")
    with pytest.raises(InputError, match="no dataset there"):
        find_datasets(tmp_path / "t")


def test_a_raw_bin_must_have_its_declared_size(tmp_path):
    prefix = tmp_path / "raw"
    bin_path(prefix).write_bytes(bytes(7))
    with pytest.raises(InputError, match="odd"):
        open_tokens(prefix)
    bin_path(prefix).write_bytes(bytes(8))
    write_provenance(prefix, Provenance(5))
    with pytest.raises(InputError, match="declares 5 uint16 tokens"):
        open_tokens(prefix)
    write_provenance(prefix, Provenance(2, "abc", "int32"))
    assert len(open_tokens(prefix)) == 2
