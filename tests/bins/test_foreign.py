"""Someone else's shards: showing a document, and mending shards that have no document ends."""

import numpy as np
import pytest
import torch

from nawah_lib import BinsSettings, TokenizerSettings, build_bins, build_tokenizer
from nawah_lib.corpus.read import documents
from nawah_lib.corpus.sample import sample_corpora
from tests.bins.megatron_oracle import IndexedDatasetBuilder, build, random_documents, read

EOS = 777


def without_ends(prefix, sequences):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", np.uint16)
    for sequence in sequences:
        builder.add_item(torch.tensor(sequence))
    builder.finalize(f"{prefix}.idx")


@pytest.mark.parametrize("seed", range(3))
def test_shards_with_no_document_ends_are_named_and_mended_on_request(nawah, tmp_path, seed):
    whole = [[*one[:-1], [*one[-1], EOS]] for one in random_documents(seed)]
    whole[5].insert(0, [5])  # The cut falls inside this document.
    halves = [[*sum(whole[:5], []), [5]], sum(whole[5:], [])[1:]]
    for number, sequences in enumerate(halves):
        without_ends(tmp_path / f"cut_00{number}", sequences)
    first = tmp_path / "cut_000"
    merge = ["merge", tmp_path / "cut", "--output-prefix"]
    split = ["split", "--input-prefix", first, "--output-dir", tmp_path / "out", "--num-splits", 2]
    for command in (["verify", first], [*merge, tmp_path / "no"], split):
        printed = nawah(*command, status=1)
        assert "end_document" in printed and "--mend" in printed and "Copy" not in printed

    nawah(*merge, tmp_path / "each", "--mend")
    assert read(tmp_path / "each") == [[sequence] for sequence in sum(halves, [])]
    nawah(*merge, tmp_path / "ended", "--eos-id", EOS)
    build(tmp_path / "original", whole)
    for suffix in (".bin", ".idx"):
        ours, theirs = (tmp_path / f"{name}{suffix}" for name in ("ended", "original"))
        assert ours.read_bytes() == theirs.read_bytes()
    nawah(*split, "--eos-id", EOS, "--split-by-documents")
    assert read(tmp_path / "out/split_000") + read(tmp_path / "out/split_001") == [
        *whole[:5],
        [[5]],
    ]
    assert "no sequence ends with" in nawah(*merge, tmp_path / "one", "--eos-id", 778, status=1)
    assert "stay as they are" in nawah(
        "merge", tmp_path / "original", "--output-prefix", tmp_path / "same", "--mend"
    )


def test_show_prints_whole_documents_through_all_shards(nawah, tmp_path):
    wanted = random_documents(0, least=0)
    build(tmp_path / "part_000", wanted[:7])
    build(tmp_path / "part_001", wanted[7:])
    for number, document in enumerate(wanted):
        printed = nawah("show", tmp_path / "part", number, "--ids")
        assert list(map(int, printed.split())) == sum(document, [])
    for number in (12, -1):
        assert "has 12 documents" in nawah("show", tmp_path / "part", number, status=1)
    assert "--tokenizer" in nawah("show", tmp_path / "part", 0, status=1)


def test_show_gives_the_text_back_with_the_runs_own_tokenizer(nawah, tmp_path):
    build_tokenizer(TokenizerSettings(run_dir=tmp_path, vocab_size=300, normal_form="lossless"))
    bins = build_bins(BinsSettings(run_dir=tmp_path)).folder
    assert nawah("show", bins / "ar", 3) == list(documents(sample_corpora()["ar"]))[3] + "\n"
    stranger = build(tmp_path / "stranger", [[[7, 300]]])
    printed = nawah("show", stranger, 0, "--tokenizer", tmp_path / "01_tokenizer", status=1)
    assert "the id 300" in printed
