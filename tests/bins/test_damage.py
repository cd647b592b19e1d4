"""A missing shard, a changed byte and a damaged sidecar are refused wherever bins are used."""

import json
import shutil

import pytest

from nawah_lib import InputError, NGramSettings, PretrainSettings, SplitSettings, split_bins
from nawah_lib.bins import merge_datasets, open_tokens
from nawah_lib.bins.records import Provenance, read_provenance
from nawah_lib.runs import fingerprint
from tests.bins.datasets import dataset, flip, split
from tests.bins.megatron_oracle import build

# Between them, these have each kind of record alone: the folder's list, sidecars and a manifest.
WRITERS = ["command, no sidecars", "command, copied", "03, no sidecars"]


def four_shards(tmp_path, writer="command"):
    source = dataset(tmp_path / "data", sidecar="no sidecars" not in writer)
    if "03" in writer:
        return split_bins(SplitSettings(run_dir=tmp_path, input_prefix=source)).folder
    folder = split(source, tmp_path / "out", num_splits=4)[0].parent
    if "copied" in writer:
        shutil.rmtree(folder / ".nawah")
    return folder


def without(folder, numbers, target):
    shutil.copytree(folder, target)
    for number in numbers:
        for file in target.glob(f"split_{number:03d}.*"):
            file.unlink()
    return target


@pytest.mark.parametrize("writer", [*WRITERS, "command, no sidecars, copied"])
def test_a_missing_shard_is_refused_however_the_split_is_named(nawah, tmp_path, writer):
    whole = four_shards(tmp_path, writer)
    assert len(open_tokens(whole / "split")) == 16
    # With no record at all, only a gap shows.
    for place, lost in enumerate([[0], [1], [3], [1, 2, 3]] if writer in WRITERS else [[1], [2]]):
        folder, said = without(whole, lost, tmp_path / str(place)), f"split_{lost[0]:03d}: "
        expanded = [sorted(folder.glob(pattern)) for pattern in ("split_*", "*.idx")]
        for names in [[folder / "split"], [folder], [folder / "split_*"], *expanded]:
            with pytest.raises(InputError, match=said):
                open_tokens(names)
    assert said in nawah("verify", folder, status=1)
    assert said in nawah("merge", "--output-prefix", tmp_path / "all", folder, status=1)
    assert not (tmp_path / "all.bin").exists()
    for settings in (PretrainSettings, NGramSettings):
        with pytest.raises(InputError, match=said):
            settings(run_dir=tmp_path, bins={"ar": folder / "split"}).check()


def test_a_stages_folder_that_lost_all_of_a_split_is_refused(tmp_path):
    folder = without(four_shards(tmp_path, "03"), range(4), tmp_path / "some")
    dataset(folder / "en")
    assert len(open_tokens(folder / "en")) == 16
    with pytest.raises(InputError, match="split_000: "):
        open_tokens(folder)


def test_some_shards_can_be_named_on_purpose(nawah, tmp_path, capsys):
    whole = four_shards(tmp_path)
    assert len(open_tokens([whole / "split_000.bin", whole / "split_002.bin"])) == 8
    assert len(open_tokens(whole / "split_001")) == 4 and not capsys.readouterr().err
    folder = without(whole, [3], tmp_path / "some")
    assert len(open_tokens(folder / "split_001")) == 4 and "not whole" in capsys.readouterr().err
    for names in [[folder / "split_000", folder / "split_002"], [folder / "split_00[02]"]]:
        assert open_tokens(names).read(0, 8).tolist() == [0, 2, 1, 2, 4, 2, 5, 2]
        nawah("merge", "--output-prefix", tmp_path / "all", *names)


def test_numbered_datasets_that_are_no_split_open_as_they_are(tmp_path):
    for name in ("part_001", "part_003", "news_2024"):
        dataset(tmp_path / name, sidecar=name == "news_2024")
    assert len(open_tokens(tmp_path)) == 48
    for name in ("half_000", "half_001", "es_419"):
        merge_datasets(tmp_path / "part_001", tmp_path / "merged" / name)
    assert len(open_tokens(tmp_path / "merged")) == 48
    assert len(open_tokens(tmp_path / "merged" / "half")) == 32


@pytest.mark.parametrize("sidecar", [True, False])
@pytest.mark.parametrize("stray", ["split_002", "split_004"])
def test_shards_of_two_splits_are_not_taken_for_one(tmp_path, sidecar, stray):
    folder = four_shards(tmp_path, "command, copied" if sidecar else "command, no sidecars")
    dataset(folder / "split_2024", sidecar=False)
    assert len(open_tokens(folder / "split")) == 16
    other = dataset(tmp_path / "other", start=50, sidecar=sidecar)
    split(other, tmp_path / "others", num_splits=8)
    for file in (tmp_path / "others").glob(f"{stray}.*"):
        shutil.copy(file, folder)
    with pytest.raises(InputError, match=stray):
        open_tokens(folder / "split")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_changed_byte_is_refused_and_not_copied_on(nawah, tmp_path, writer):
    folder = four_shards(tmp_path, writer)
    nawah("merge", "--output-prefix", tmp_path / "all", folder / "split")
    assert nawah("verify", folder, tmp_path / "all").count("digest as recorded") == 5
    flip(folder / "split_002.bin", 5)
    flip(tmp_path / "all.bin", 31)
    said = nawah("verify", folder, tmp_path / "all", status=1)
    assert said.count(": ok") == 3 and "split_002.bin: " in said and "all.bin: " in said
    merge = ["merge", "--output-prefix", tmp_path / "again", folder / "split"]
    assert "split_002.bin: " in nawah(*merge, status=1)
    with pytest.raises(InputError, match="split_002.bin: "):
        open_tokens(folder / "split")
    with pytest.raises(InputError, match="all.bin: "):
        split(tmp_path / "all", tmp_path / "again")
    with pytest.raises(InputError, match="all.bin: "):
        split_bins(SplitSettings(run_dir=tmp_path / "run", input_prefix=tmp_path / "all"))

    for suffix in ("bin", "idx"):  # The remedy that the message gives
        shutil.copy(tmp_path / f"all.{suffix}", tmp_path / f"mine.{suffix}")
    assert "no digest recorded" in nawah("verify", tmp_path / "mine")


def test_an_index_that_is_sound_but_not_the_recorded_one_is_refused(tmp_path):
    source = build(tmp_path / "data", [[[70_000]]] * 2, "int32", multimodal=True)
    shards = split(source, tmp_path / "out", num_splits=2)
    flip(tmp_path / "out" / "split_000.idx", -1)  # A mode
    (tmp_path / "out" / "split_001.idx").unlink()  # What is left would pass for raw uint16.
    for shard in shards:
        with pytest.raises(InputError, match=f"{shard.name}.idx: "):
            open_tokens(shard)


def test_a_large_file_is_read_once_until_it_changes_but_verify_always_reads(
    nawah, tmp_path, monkeypatch
):
    shard, read = four_shards(tmp_path) / "split_001", []
    hash_blocks = fingerprint._hash_blocks
    monkeypatch.setattr(fingerprint, "REMEMBER_FROM", 0)
    monkeypatch.setattr(fingerprint, "_hash_blocks", lambda *a: read.append(1) or hash_blocks(*a))
    assert len(open_tokens(shard)) == len(open_tokens(shard)) and len(read) == 2  # .bin and .idx
    nawah("verify", shard)
    assert len(read) == 4
    flip(shard.with_suffix(".bin"))
    with pytest.raises(InputError, match="split_001.bin: "):
        open_tokens(shard)


def test_a_damaged_sidecar_is_refused_and_someone_elses_json_is_ignored(tmp_path):
    prefix = dataset(tmp_path / "data")
    path, text = tmp_path / "data.json", Provenance(16, "abc").to_json()
    truncated = [text[:size] for size in range(0, len(text) - 1, 9)]
    pointer = "version https://git-lfs.github.com/spec/v1\n"
    newer = json.dumps({"format": "nawah-bins", "format_version": 2})
    for damaged in [*truncated, "\0" * len(text), text.replace("t16", "t17"), pointer, newer]:
        path.write_text(damaged, encoding="utf-8")
        with pytest.raises(InputError, match="data.json: "):
            open_tokens(prefix)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_provenance(prefix) == Provenance(16, "abc")
    (tmp_path / "manifest.json").write_text('["of another tool"]')
    for corpus in ('{"text": "one"}\n{"text": "two"}\n', '["one", "two"]', "{a: 1}", "نص"):
        path.write_text(corpus, encoding="cp1256")
        assert read_provenance(prefix) is None and len(open_tokens(prefix)) == 16
