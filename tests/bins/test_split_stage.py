import shutil
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from nawah_lib import NGramSettings, run_ablation, run_pretraining
from nawah_lib.bins.copying import write_datasets
from nawah_lib.bins.cuts import SequenceRange
from nawah_lib.bins.index import read_index
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.pretrain.data import make_data, open_bins
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.split import stage
from nawah_lib.stages.split.settings import SplitSettings
from nawah_lib.stages.split.stage import conclusion, planned_shards, preview, split_bins
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from tests.bins.megatron_oracle import build, random_documents, read


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    build_tokenizer(TokenizerSettings(run_dir=folder, vocab_size=400))
    build_bins(BinsSettings(run_dir=folder))
    split_bins(SplitSettings(run_dir=folder, num_splits=3))
    return folder


def test_the_shards_of_each_language_hold_its_bins(run_dir):
    table = read_csv(run_dir / "03_split" / "shards.csv")
    assert list(table.shard) == [f"{code}_{n:03d}" for code in ("ar", "en") for n in range(3)]
    for language, rows in table.groupby("dataset"):
        whole = np.fromfile(run_dir / "02_bins" / f"{language}.bin", "<u2")
        shards = open_tokens(run_dir / "03_split" / language)
        assert np.array_equal(shards.read(0, len(shards)), whole)
        assert list(rows.tokens) == [sum(len(d[0]) for d in read(one)) for one in shards.prefixes]


def test_pretraining_sees_the_same_chunks_in_shards(run_dir):
    stems = {language: run_dir / "03_split" / language for language in ("ar", "en")}
    whole = PretrainSettings(run_dir=run_dir)
    passes = []
    for settings, files in [(whole, 1), (whole.replace(bins=stems), 3)]:
        sources = open_bins(settings)
        assert [len(tokens.prefixes) for tokens in sources.values()] == [files, files]
        stream = make_data(settings, sources).stream
        passes.append(stream.read(np.concatenate([stream.training, stream.held_out])))
    assert np.array_equal(*passes)


def test_nothing_trains_or_scores_on_a_shard_with_zeroed_bytes(nawah, run_dir, tmp_path):
    shutil.copytree(run_dir, copy := tmp_path / "run")
    with (copy / "03_split" / "ar_001.bin").open("r+b") as file:
        file.seek(100)
        file.write(bytes(1000))  # Ids that are valid, in a file of the right size
    bins = {"ar": copy / "03_split" / "ar"}
    for run, settings in [(run_pretraining, PretrainSettings), (run_ablation, NGramSettings)]:
        with pytest.raises(InputError, match="ar_001.bin: "):
            run(settings(run_dir=copy, bins=bins, max_steps=2))
    model, out = copy / "01_tokenizer" / "tokenizer", tmp_path / "scores"
    said = nawah("evaluate", model, "--bins", bins["ar"], "--out", out, status=1)
    assert "ar_001.bin: " in said and not out.exists()


def test_gpt_dataset_draws_samples_from_our_shards(run_dir):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

    shard = str(run_dir / "03_split" / "ar_001")
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=32,
        blend=([shard], None),
        split="1,0,0",
        path_to_cache=str(run_dir / "gpt"),
        tokenizer=SimpleNamespace(eod=2, pad=3, vocab_size=400, unique_identifiers={}),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
    )
    train, *_ = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()
    texts = ["".join(map(chr, sequence)) for (sequence,) in read(shard)]
    assert len(train) == (sum(map(len, texts)) - 1) // 32 > 0
    for place in range(0, len(train), 7):
        sample = train[place]
        assert len(sample["tokens"]) == 32
        assert sample["tokens"][1:].tolist() == sample["labels"][:-1].tolist()
        # Documents are shuffled, so a sample is pieces of them with EOS between.
        for part in "".join(map(chr, sample["tokens"].tolist())).split("\2"):
            assert any(part in text for text in texts)


def test_a_new_split_of_anyones_dataset_leaves_no_shard_of_the_old(tmp_path):
    documents = random_documents(1)
    source = build(tmp_path / "data.v2", documents, "float32", multimodal=True)
    settings = SplitSettings(run_dir=tmp_path, input_prefix=source, multimodal=True, num_splits=6)
    assert settings.needs() == () and preview(settings).length[0] == len(documents[0][0])
    split_bins(settings)
    result = split_bins(settings.replace(num_splits=2, split_by_documents=True))
    shards = sorted(file.with_suffix("") for file in result.folder.rglob("*.idx"))
    assert [read(shard, True) for shard in shards] == [documents[:6], documents[6:]]
    assert "from 2 shards" in conclusion(result)
    with pytest.raises(InputError, match="split_000"):
        split_bins(settings.replace(input_prefix=shards[0], force=True))
    assert read(shards[0], True) == documents[:6]


def test_03_keeps_documents_whole_and_the_command_counts_sequences(nawah, tmp_path):
    documents = [[[n, 1], [n, 2], [n, 3]] for n in range(5)]
    source = build(tmp_path / "data", documents)
    result = split_bins(SplitSettings(run_dir=tmp_path, input_prefix=source, num_splits=2))
    nawah("merge", "--output-prefix", tmp_path / "again", result.folder / "split")
    for suffix in ("bin", "idx"):
        again, first = (tmp_path / f"{name}.{suffix}" for name in ("again", "data"))
        assert again.read_bytes() == first.read_bytes()
    nawah("split", "--input-prefix", source, "--output-dir", tmp_path / "cli", "--num-splits", 2)
    assert read(tmp_path / "cli" / "split_000") == [*documents[:2], documents[2][:2]]


@pytest.mark.parametrize("by_documents", [False, True])
def test_the_plan_is_what_gets_written_and_cuts_of_ones_own_count(tmp_path, by_documents):
    documents = random_documents(2)
    source = build(tmp_path / "data", documents)
    items = documents if by_documents else [[one] for one in sum(documents, [])]
    ruled = SplitSettings(run_dir=tmp_path, input_prefix=source, split_by_documents=by_documents)
    own = ruled.replace(cuts={"data": np.array([1, 9])})
    assert list(planned_shards(own).cut) == [0, 1, 9] and not own.folder.exists()
    for settings in (ruled, own):
        plan, result = planned_shards(settings), split_bins(settings)
        assert result.table("shards").equals(plan.drop(columns="cut"))
        written = [sum(read(file.with_suffix("")), []) for file in sorted(own.folder.glob("*.idx"))]
        assert written == [sum(items[a:b], []) for a, b in pairwise([*plan.cut, None])]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"cuts": {"dta": [1]}}, "Did you mean 'data'"),
        ({"cuts": {"data": [2, 1]}}, "from 1 to 3"),
        ({"cuts": {"data": [0]}}, "from 1 to 3"),
        ({"cuts": {"data": [4]}}, "from 1 to 3"),
        ({"cuts": {"data": [10**30]}}, "from 1 to 3"),
        ({"cuts": {"data": [3]}}, "have 0 bytes"),
        ({"cuts": {"data": [2]}, "max_split_size_gb": 3 / 2**30}, "max_split_size_gb"),
    ],
)
def test_cuts_that_cannot_be_made_are_refused(tmp_path, change, said):
    source = build(tmp_path / "data", [[[1], [2], [3], []]])
    with pytest.raises(InputError, match=said):
        split_bins(
            SplitSettings(run_dir=tmp_path, input_prefix=source, split_by_documents=False, **change)
        )


def test_an_empty_dataset_finishes_with_no_shard(tmp_path):
    result = split_bins(SplitSettings(run_dir=tmp_path, input_prefix=build(tmp_path / "none", [])))
    assert read_csv(result.folder / "shards.csv").empty and "no shards" in conclusion(result)


@pytest.mark.parametrize(
    ("documents", "field"),
    [
        ([[[1, 2], [3]], [[5]]], "tokens"),
        ([[[1], [2, 3]], [[4]]], "lengths"),
        ([[[1, 2]], [[3], [4]]], "document boundaries"),
    ],
)
def test_reading_back_notices_a_wrong_shard(tmp_path, monkeypatch, documents, field):
    source = build(tmp_path / "data", [[[1, 2], [3]], [[4]]])
    wrong = [SequenceRange.whole(read_index(build(tmp_path / "wrong", documents)))]
    settings = SplitSettings(run_dir=tmp_path, input_prefix=source, num_splits=1)

    def miswrite(shards, work, is_split):
        return write_datasets([replace(one, parts=wrong) for one in shards], work, is_split)

    monkeypatch.setattr(stage, "write_datasets", miswrite)
    with pytest.raises(InputError, match=f"split_000: {field}"):
        split_bins(settings)
    assert not list(tmp_path.rglob("split_000.*"))
