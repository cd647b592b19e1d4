import os
import struct
import tracemalloc

import numpy as np
import pytest

from nawah_lib.bins import index as indexes
from nawah_lib.bins.cuts import plan_shards
from nawah_lib.bins.index import bin_path, idx_path, read_index, write_index
from nawah_lib.bins.records import Provenance, read_provenance, write_provenance
from nawah_lib.bins.shards import merge_datasets
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.runs.errors import InputError
from nawah_lib.tokenizer.bpe import assemble
from nawah_lib.tokenizer.folder import save_tokenizer, tokenizer_fingerprint
from tests.bins.datasets import split
from tests.bins.megatron_oracle import (
    TYPES,
    IndexedDataset,
    build,
    contents,
    random_documents,
    read,
)

GIB = 2**30


def plain_split(documents, num_splits, max_tokens, by_documents):
    """The rule, one item at a time. Returns each shard's documents."""
    numbered = [[(number, one) for one in document] for number, document in enumerate(documents)]
    items = numbered if by_documents else [[pair] for pair in sum(numbered, [])]
    most, shards, tokens = -(-len(items) // (num_splits or 1)), [], 0
    for item in items:
        size = sum(len(sequence) for _, sequence in item)
        if not shards or len(shards[-1]) == most or tokens + size > max_tokens:
            shards.append([])
            tokens = 0
        shards[-1].append(item)
        tokens += size
    flat = [sum(shard, []) for shard in shards]
    return [
        [[s for n, s in one if n == number] for number in sorted({n for n, _ in one})]
        for one in flat
    ]


def same_bytes(one, other):
    return all(path(one).read_bytes() == path(other).read_bytes() for path in (bin_path, idx_path))


@pytest.mark.parametrize("multimodal", [False, True])
@pytest.mark.parametrize("dtype", TYPES)
def test_shards_follow_the_rule_for_every_type(tmp_path, monkeypatch, dtype, multimodal):
    monkeypatch.setattr(indexes, "BLOCK", 4)
    seed = 2 * TYPES.index(dtype) + multimodal
    rng, documents = np.random.default_rng(seed), random_documents(seed)
    source = build(tmp_path / "data", documents, dtype, multimodal)
    for by_documents in (False, True, False, True):
        num_splits, max_tokens = [None, 1, 3, 5, 99][rng.integers(5)], int(rng.choice([9, 50, 999]))
        shards = split(
            source,
            tmp_path / "out",
            num_splits=num_splits,
            max_split_size_gb=max_tokens * np.dtype(dtype).itemsize / GIB,
            split_by_documents=by_documents,
            multimodal=multimodal,
        )
        expected = plain_split(documents, num_splits, max_tokens, by_documents)
        assert [read(shard, multimodal) for shard in shards] == expected
        assert len(contents(tmp_path / "out")) == 2 * len(expected)
        merge_datasets(shards, tmp_path / "merged")
        assert read(tmp_path / "merged", multimodal) == sum(expected, [])
        assert not by_documents or same_bytes(tmp_path / "merged", source)


@pytest.mark.parametrize("seed", range(12))
def test_empty_documents_and_sequences_survive(tmp_path, seed):
    documents = [[], [[]], *random_documents(seed, 8, least=0), [[1]], *[[]] * (seed % 3)]
    source = build(tmp_path / "data", documents)
    options = {"num_splits": 1 + seed, "max_split_size_gb": [2, 30, 999][seed % 3] / GIB}
    shards = split(source, tmp_path / "out", split_by_documents=True, **options)
    assert sum(map(read, shards), []) == documents
    merge_datasets(shards, tmp_path / "merged")
    assert same_bytes(tmp_path / "merged", source)

    parts = sum(map(read, split(source, tmp_path / "out", **options)), [])
    assert sum(parts, []) == sum(documents, [])
    assert parts.count([]) == documents.count([])
    assert set(np.cumsum([*map(len, documents)])) <= set(np.cumsum([*map(len, parts)]))


@pytest.mark.parametrize("seed", range(25))
def test_balance_gives_exactly_n_even_shards_within_the_size(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(0, 30, 25) * rng.choice([0, 1, 1, 1, 9], 25), [1] * 8)
    rng.shuffle(lengths)
    index = read_index(build(tmp_path / "data", [[[1] * n] for n in lengths], "uint8"))
    asked = int(rng.integers(1, 9))
    sizes = [
        len(s.bytes) for s in plan_shards(index, max_bytes=GIB, num_splits=asked, balance=True)
    ]
    assert len(sizes) == asked and min(sizes) > 0 and sum(sizes) == lengths.sum()
    assert np.abs(sizes - np.mean(sizes)).max() <= lengths.max()

    limit = int(rng.integers(20, 300))
    parts = plan_shards(index, max_bytes=limit, num_splits=asked, balance=True)
    assert [n for part in parts for n in part.sequences] == list(range(len(lengths)))
    assert len(parts) == max(
        asked, len(plain_split([[[1] * n] for n in lengths if n], 1, limit, True))
    )
    for part in parts:
        assert 0 < len(part.bytes) <= limit or np.count_nonzero(lengths[part.sequences]) == 1


def test_the_command_says_when_shards_are_not_as_asked(nawah, tmp_path):
    source = build(tmp_path / "data", [[[1, 2]]] * 9, multimodal=True)
    command = ["split", "--input-prefix", source, "--output-dir", tmp_path / "out", "--num-splits"]
    for flags, count, said in [
        ([4, "--max-split-size-gb", 8 / GIB], 5, "size limit of 8 bytes wins"),
        ([4], 3, "fewer than the 4 asked"),
        ([4, "--balance"], 4, "modes are carried"),
        ([1, "--max-split-size-gb", 3 / GIB], 9, "a shard to itself"),
    ]:
        assert said in nawah(*command, *flags)
        names = [f"split_{n:03d}.{end}" for n in range(count) for end in ("bin", "idx")]
        assert list(contents(tmp_path / "out")) == names
        assert read(tmp_path / "out" / "split_000", multimodal=True)[0] == [[1, 2]]


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--num-splits", 0], "num_splits"),
        (["--max-split-size-gb", "nan"], "max_split_size_gb"),
        (["--balance"], "num_splits"),
        (["--balance", "--num-splits", 3], "only 2 of its items"),
        (["--multimodal"], "no modes"),
        (["--output-prefix", "../up"], "output_prefix"),
        (["--input-prefix", "nowhere"], "nowhere.idx: no such file"),
    ],
)
def test_a_wrong_request_writes_nothing(nawah, tmp_path, flags, said):
    source = build(tmp_path / "data", [[[1], [2]]])
    command = ["split", "--input-prefix", source, "--output-dir", tmp_path / "out"]
    assert said in nawah(*command, *flags, status=1)
    assert not (tmp_path / "out").exists()


def test_an_empty_dataset_gives_a_warning_and_no_shard(tmp_path, capsys):
    split(build(tmp_path / "data", [[[1]]]), tmp_path / "out")
    assert split(build(tmp_path / "data", []), tmp_path / "out", num_splits=2) == []
    assert "empty" in capsys.readouterr().err
    assert contents(tmp_path / "out") == {}


@pytest.mark.parametrize("by_documents", [False, True])
def test_offsets_pass_2_to_the_31_and_32(tmp_path, by_documents):
    lengths = np.array([2**30 + 1, 2**30, 2**31 - 1, 3, 2], "int32")
    starts = [0, 2**31 + 2, 2**32 + 2, 2**33, 2**33 + 6]
    source = tmp_path / "huge"
    with bin_path(source).open("wb") as file:
        for mark, start in enumerate(starts, start=1):
            file.seek(start)
            file.write(struct.pack("<2H", mark, mark))
    write_index(source, "uint16", lengths)
    assert IndexedDataset(str(source)).index.sequence_pointers.tolist() == starts
    shards = split(source, tmp_path / "out", num_splits=2, split_by_documents=by_documents)
    first, second = (IndexedDataset(str(shard)) for shard in shards)
    assert [first.get(place, length=3).tolist() for place in range(3)] == [
        [n, n, 0] for n in (1, 2, 3)
    ]
    assert [second[place].tolist() for place in range(2)] == [[4, 4, 0], [5, 5]]
    merge_datasets(shards, tmp_path / "merged")
    assert (tmp_path / "merged.idx").read_bytes() == idx_path(source).read_bytes()
    assert open_tokens(tmp_path / "merged").read(2**32 + 2, 3).tolist() == [0, 5, 5]
    assert len(split(source, tmp_path / "out", max_split_size_gb=4.01)) == 2


def test_memory_does_not_grow_with_the_index(tmp_path):
    source, count = tmp_path / "data", 2_000_000  # an index of 40 MB
    write_index(source, "uint8", np.ones(count, "int32"))
    bin_path(source).write_bytes(bytes(count))
    tracemalloc.start()
    try:
        split(source, tmp_path / "out", num_splits=2)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(InputError, match="limit is 100,000"):
        split(source, tmp_path / "out", max_split_size_gb=1e-9)


def test_copying_works_without_the_kernels_help(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "copy_file_range", raising=False)
    documents = random_documents(0)
    shards = split(
        build(tmp_path / "data", documents), tmp_path / "out", num_splits=3, split_by_documents=True
    )
    assert sum(map(read, shards), []) == documents


def test_the_tokenizers_fingerprint_is_carried_and_compared(nawah, tmp_path):
    source = build(tmp_path / "data", [[[1, 2]], [[3]], [[4]]])
    write_provenance(source, Provenance(4, "abc"))
    shards = split(source, tmp_path / "out", num_splits=2)
    assert [read_provenance(one) for one in shards] == [Provenance(3, "abc"), Provenance(1, "abc")]
    as_a_shell_lists_them = sorted((tmp_path / "out").glob("split_*"))
    nawah("merge", "--output-prefix", tmp_path / "all", *as_a_shell_lists_them)
    assert same_bytes(tmp_path / "all", source)
    assert read_provenance(tmp_path / "all") == Provenance(4, "abc")

    other = build(tmp_path / "other", [[[9]]])
    assert f"Warning: {other}" in nawah(
        "merge", "--output-prefix", tmp_path / "all", other, source, other
    )
    assert read(tmp_path / "all") == [[[9]], *read(source), [[9]]]
    assert read_provenance(tmp_path / "all") is None
    write_provenance(other, Provenance(1, "xyz"))
    with pytest.raises(InputError, match="different tokenizers"):
        merge_datasets([source, other], tmp_path / "all")


def test_merge_refuses_mixed_types_and_modes_and_passes_over_empty_datasets(tmp_path):
    plain, none = build(tmp_path / "plain", [[[1]]]), build(tmp_path / "none", [])
    with pytest.raises(InputError, match="wide have different token types"):
        merge_datasets([plain, build(tmp_path / "wide", [[[1]]], "int32")], tmp_path / "all")
    modal = build(tmp_path / "modal", [[[1]]], multimodal=True)
    with pytest.raises(InputError, match="modal have different modes"):
        merge_datasets([plain, modal], tmp_path / "all")
    merge_datasets([none, modal, none], tmp_path / "all")
    assert same_bytes(tmp_path / "all", modal)


def test_verify_checks_every_dataset_and_its_ids(nawah, tmp_path):
    folder = tmp_path / "tokenizer"
    save_tokenizer(assemble([]), folder)  # 261 ids, and EOS is 2
    good = build(tmp_path / "good", [[], [[1, 9], [260, 2]], [[1, 2], []]])
    write_provenance(good, Provenance(6, tokenizer_fingerprint(folder)))
    said = nawah("verify", good, "--tokenizer", folder)
    assert "ok, 4 sequences, 3 documents, 6 tokens" in said and "Warning" not in said
    said = nawah("verify", build(tmp_path / "eos", [[[9, 7]]] * 3), "--tokenizer", folder)
    assert "3 of 3 documents" in said and "EOS" in said

    for token, dtype in [(261, "uint16"), (-1, "int16"), (1.5, "float32"), (np.nan, "float64")]:
        nawah("verify", bad := build(tmp_path / "bad", [[[1, token, 2]]], dtype))
        said = nawah("verify", bad, good, "--tokenizer", folder, status=1)
        assert f"bad.bin: token 1 has the id {token}" in said and "good: ok" in said

    write_provenance(good, Provenance(6, "another"))
    assert "another tokenizer" in nawah("verify", good, "--tokenizer", folder, status=1)
