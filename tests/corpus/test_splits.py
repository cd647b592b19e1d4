"""Of rows that name their split, a corpus is those that are not held out."""

import json
from collections import Counter

import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

from nawah_lib.corpus import ReadOptions, documents, records
from nawah_lib.corpus.spans import divide, span_texts, survey
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.bins.settings import BinsSettings
from nawah_lib.stages.bins.stage import build_bins
from nawah_lib.stages.tokenizer.settings import TokenizerSettings
from nawah_lib.stages.tokenizer.stage import build_tokenizer
from tests.corpus.files import random_texts

TEXTS = random_texts(600)
NAMES = ["train", "Test", "unsupervised", "validation_matched", "train", "devtest"]
TRAIN, HELD_OUT = TEXTS[::2], TEXTS[1::2]
WRITERS = {
    "jsonl": lambda rows, path: rows.to_json(path, orient="records", lines=True),
    "json": lambda rows, path: rows.to_json(path, orient="records"),
    "csv": lambda rows, path: rows.to_csv(path, index=False),
    "parquet": lambda rows, path: rows.to_parquet(path, row_group_size=100),
    "arrow": lambda rows, path: pyarrow.feather.write_feather(pa.table(rows), path),
}


def write_rows(path, texts=TEXTS, splits=NAMES * 100, key="split"):
    WRITERS[path.suffix[1:]](pd.DataFrame({key: splits, "text": texts}), path)
    return str(path)


@pytest.mark.parametrize("key", ["split", "Split"])
@pytest.mark.parametrize("suffix", WRITERS)
def test_dev_and_test_rows_are_left_out_and_counted(tmp_path, suffix, key):
    path, options = write_rows(tmp_path / f"a.{suffix}", key=key), ReadOptions()
    assert list(documents(path, drops=(drops := Counter()))) == TRAIN
    assert drops == {"other_split": 300}
    assert list(documents(path, splits="held-out")) == HELD_OUT
    assert list(documents(path, splits="all")) == [x.text("text") for x in records(path)] == TEXTS
    assert [one.text("text") for one in records(path, splits="train")] == TRAIN
    # Spans this small do without the fast JSON parser.
    items = (
        x for s in divide(survey(path, options), options, 5000) for x in span_texts(s, options)
    )
    assert [item.decode() for item in items if isinstance(item, bytes)] == TRAIN


def test_a_file_of_one_split_can_be_held_out_but_test_rows_are_no_corpus(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", splits="train")
    assert list(documents(path, drops=(drops := Counter()), splits="held-out")) == TEXTS
    assert len(list(records(path, splits="held-out", drops=drops))) == 600 and not drops
    with pytest.raises(InputError, match="b.jsonl.*600 other_split.*dev or test"):
        list(documents(write_rows(tmp_path / "b.jsonl", splits="test")))


@pytest.mark.parametrize("cells", [[None] * 600, range(600), ["contest"] * 600])
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_a_column_that_names_no_split_drops_nothing(tmp_path, suffix, cells):
    assert list(documents(write_rows(tmp_path / f"a.{suffix}", splits=cells))) == TEXTS


@pytest.mark.usefixtures("no_drawing")
def test_the_tokenizer_and_the_bins_are_those_of_the_training_rows(tmp_path):
    def build(name, corpus, **more):
        run = {"run_dir": tmp_path / name}
        made = build_tokenizer(
            TokenizerSettings(**run, corpora={"ar": corpus}, vocab_size=280, **more)
        )
        return made, build_bins(BinsSettings(**run, workers=1))

    tokenizer, bins = build("mixed", write_rows(tmp_path / "all.jsonl"))
    clean = build("clean", write_rows(tmp_path / "clean.jsonl", TRAIN, "train"))
    assert tokenizer.outputs["dict.txt"] == clean[0].outputs["dict.txt"]
    assert bins.outputs["ar.bin"] == clean[1].outputs["ar.bin"]
    assert tokenizer.metrics["drops"]["ar"] == {"other_split": 300}
    assert bins.table("drops").set_index("reason").records["other_split"] == 300
    # A file of nothing but test rows is checked, and measured, as held-out text.
    test = write_rows(tmp_path / "b.jsonl", ["a held-out text"], "test")
    assert (
        build("valid", tmp_path / "all.jsonl", valid_corpora={"ar": test})[1].metrics[
            "held_out_texts"
        ]
        == 1
    )


@pytest.mark.usefixtures("no_drawing")
def test_bins_of_an_earlier_release_keep_their_test_rows_until_they_are_forced(
    tmp_path, monkeypatch
):
    build_tokenizer(TokenizerSettings(run_dir=tmp_path, vocab_size=280))
    settings = BinsSettings(run_dir=tmp_path, corpora={"ar": write_rows(tmp_path / "a.csv")})
    with monkeypatch.context() as patch:  # Such a release read every row.
        patch.setattr(ReadOptions, "wanted_splits", "all")
        old = build_bins(settings.replace(deduplicate=False, sampling="start"))
    record = json.loads((path := old.folder / "manifest.json").read_text())
    del record["resolved"], record["settings"]["sampling"]
    path.write_text(json.dumps(record))
    assert build_bins(settings).made == old.made
    (old.folder / "ar.bin").unlink()
    assert build_bins(settings).outputs["ar.bin"] == old.outputs["ar.bin"]
    assert list(build_bins(settings.replace(force=True)).table("bins").documents) == [300]


def test_pairs_leave_out_dev_and_test_rows_and_files(tmp_path):
    from nawah_lib.stages.pretrain.pairs import read_pairs
    from nawah_lib.stages.pretrain.settings import PretrainSettings

    pairs = [(f"sentence number {n}", f"الجملة رقم {n}") for n in range(6)]
    rows = pd.DataFrame(pairs, columns=["en", "ar"])
    (folder := tmp_path / "pairs").mkdir()
    rows[::2].to_csv(folder / "train.csv", index=False)
    rows[1::2].to_csv(folder / "test.csv", index=False)
    rows.assign(split=NAMES).to_csv(tmp_path / "mixed.csv", index=False)
    rows.assign(split="dev").to_csv(tmp_path / "held.csv", index=False)
    settings = PretrainSettings(run_dir=tmp_path / "run")
    for path in (folder, tmp_path / "mixed.csv"):
        assert read_pairs(settings.replace(pairs=path)) == pairs[::2]
    with pytest.raises(InputError, match="held.csv.*dev or test"):
        read_pairs(settings.replace(pairs=tmp_path / "held.csv"))
