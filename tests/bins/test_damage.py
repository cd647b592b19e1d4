"""A missing shard, a flipped byte and a spoilt sidecar are noticed."""

import json
import shutil

import pytest

from nawah_lib.bins.index import bin_path
from nawah_lib.bins.tokens import Provenance, open_tokens, read_provenance, write_provenance
from nawah_lib.pipeline.plan import why_out_of_date
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.fingerprint import fingerprint_file
from nawah_lib.runs.manifest import read_manifest
from nawah_lib.runs.stage import open_stage
from nawah_lib.stages.ngram.settings import NGramSettings
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.split.settings import SplitSettings
from nawah_lib.stages.split.stage import split_bins
from tests.bins.megatron_oracle import build
from tests.bins.test_split import nawah, split
from tests.bins.test_split_safety import as_first_released, flip

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 180\n"
WRITERS = ["command", "command, no sidecars", "command, copied", "released 03"]


def dataset(prefix, start=0, sidecar=True):
    build(prefix, [[[start + n, 2]] for n in range(8)])
    if sidecar:
        write_provenance(prefix, Provenance(16, "abc"))
    return prefix


def four_shards(tmp_path, writer):
    source = dataset(tmp_path / "data", sidecar="no sidecars" not in writer)
    if "03" in writer:
        folder = split_bins(SplitSettings(run_dir=tmp_path, input_prefix=source)).folder
    else:
        folder = split(source, tmp_path / "out", num_splits=4)[0].parent
    if "released" in writer:
        as_first_released(folder)
    if "copied" in writer:
        shutil.rmtree(folder / ".nawah")
    if writer == "released 03":
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["outputs"] = {n: fingerprint_file(folder / n) for n in manifest["outputs"]}
        (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def without(folder, numbers, target):
    shutil.copytree(folder, target)
    for number in numbers:
        for file in target.glob(f"split_{number:03d}.*"):
            file.unlink()
    return target


@pytest.mark.parametrize("writer", [*WRITERS, "released command", "released command, no sidecars"])
def test_a_missing_shard_is_refused_however_the_split_is_named(tmp_path, capsys, writer):
    whole = four_shards(tmp_path, writer)
    assert nawah("verify", whole) == 0 and len(open_tokens(whole / "split")) == 16
    # The first release's command recorded no count, so there only a gap shows.
    losses = [[1], [2]] if "released command" in writer else [[0], [1], [3], [1, 2, 3]]
    for place, lost in enumerate(losses):
        folder = without(whole, lost, tmp_path / str(place))
        said = f"split_{lost[0]:03d}: this shard is missing"
        expanded = [sorted(folder.glob(pattern)) for pattern in ("split_*", "*.idx")]
        for names in [[folder / "split"], [folder], [folder / "split_*"], *expanded]:
            assert nawah("verify", *names) == 1
            assert nawah("merge", "--output-prefix", tmp_path / "all", *names) == 1
            assert capsys.readouterr().err.count(said) == 2
            with pytest.raises(InputError, match=said):
                open_tokens(names)
    assert not (tmp_path / "all.bin").exists()


def test_a_folder_that_lost_all_of_a_split_is_noticed(tmp_path, capsys):
    folder = four_shards(tmp_path, "03")
    split(dataset(tmp_path / "other"), folder, num_splits=2, output_prefix="en")
    assert nawah("verify", folder) == 0 and not capsys.readouterr().err
    some = without(folder, range(4), tmp_path / "some")
    assert nawah("verify", some) == nawah("merge", "--output-prefix", tmp_path / "all", some) == 1
    assert capsys.readouterr().err.count("split_000: it is missing") == 2
    assert nawah("verify", some / "en") == 0
    for file in folder.glob("en_*"):
        file.unlink()
    assert nawah("verify", folder) == 0
    assert "en_000 is gone, with all of its split" in capsys.readouterr().err


def test_some_shards_can_be_named_on_purpose(tmp_path, capsys):
    whole = four_shards(tmp_path, "command")
    assert len(open_tokens([whole / "split_000.bin", whole / "split_002.bin"])) == 8
    assert len(open_tokens(whole / "split_001")) == 4 and not capsys.readouterr().err
    folder = without(whole, [3], tmp_path / "some")
    assert len(open_tokens(folder / "split_001")) == 4 and "not whole" in capsys.readouterr().err
    for names in [[folder / "split_000", folder / "split_002"], [folder / "split_00[02]"]]:
        assert open_tokens(names).read(0, 8).tolist() == [0, 2, 1, 2, 4, 2, 5, 2]
        assert nawah("verify", *names) == 0
        assert nawah("merge", "--output-prefix", tmp_path / "all", *names) == 0


def test_numbered_datasets_that_are_no_split_open_as_they_are(tmp_path):
    for name in ("part_001", "part_003", "news_2024"):
        dataset(tmp_path / name, sidecar=name == "news_2024")
    assert len(open_tokens(tmp_path)) == 48


def test_shards_of_two_splits_are_not_taken_for_one(tmp_path, capsys):
    folder = four_shards(tmp_path, "command")
    dataset(folder / "split_2024", sidecar=False)
    assert len(open_tokens(folder / "split")) == 16
    assert "split_2024 is no part of the split" in capsys.readouterr().err
    split(dataset(tmp_path / "other", start=50), tmp_path / "others", num_splits=4)
    for file in (tmp_path / "others").glob("split_002.*"):
        shutil.copy(file, folder)
    with pytest.raises(InputError, match="split_002 and split_000 come from different splits"):
        open_tokens(folder / "split")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_flipped_byte_fails_verify_and_is_not_copied_on(tmp_path, capsys, writer):
    folder = four_shards(tmp_path, writer)
    assert nawah("merge", "--output-prefix", tmp_path / "all", folder / "split") == 0
    assert nawah("verify", folder, tmp_path / "all") == 0
    assert capsys.readouterr().out.count("digest as recorded") == 5
    flip(folder / "split_002.bin", 5)
    flip(tmp_path / "all.bin", 31)
    assert nawah("verify", folder, tmp_path / "all") == 1
    said = capsys.readouterr()
    assert said.out.count(": ok") == 3 and said.err.count("its bytes changed") == 2
    assert nawah("merge", "--output-prefix", tmp_path / "again", folder / "split") == 1
    assert "split_002.bin: its bytes changed" in capsys.readouterr().err
    with pytest.raises(InputError, match="all.bin: its bytes changed"):
        split(tmp_path / "all", tmp_path / "again")
    with pytest.raises(InputError, match="all.bin: its bytes changed"):
        split_bins(SplitSettings(run_dir=tmp_path / "run", input_prefix=tmp_path / "all"))


def test_a_record_does_not_count_for_a_dataset_that_was_since_replaced(tmp_path, capsys):
    folder = four_shards(tmp_path, "command, no sidecars")
    (folder / "manifest.json").write_text('["of another tool"]')
    folder = without(folder, [1, 2, 3], tmp_path / "theirs")
    dataset(folder / "split_000", sidecar=False)
    assert nawah("verify", folder) == 0 and "no digest recorded" in capsys.readouterr().out


def test_a_shard_that_lost_its_index_is_not_read_as_uint16(tmp_path):
    split(build(tmp_path / "data", [[[70_000]]] * 2, "int32"), tmp_path / "out", num_splits=2)
    (tmp_path / "out" / "split_001.idx").unlink()
    with pytest.raises(InputError, match="split_001.idx: it is missing"):
        open_tokens(tmp_path / "out" / "split")


def test_pretraining_and_the_ablation_refuse_a_split_without_its_last_shard(tmp_path):
    folder = without(four_shards(tmp_path, "command"), [3], tmp_path / "some")
    for settings in (PretrainSettings, NGramSettings):
        with pytest.raises(InputError, match="split_003: this shard is missing"):
            settings(run_dir=tmp_path, bins={"ar": folder / "split"}).check()


def test_a_spoilt_sidecar_is_refused_and_not_taken_for_none(tmp_path):
    prefix = dataset(tmp_path / "data")
    path, text = tmp_path / "data.json", Provenance(16, "abc").to_json()
    cut = [text[:size] for size in range(len(text) - 1)]
    for spoilt in [*cut, "\r\n", "\ufeff", "\0" * len(text), text.replace("uint16", "uint17")]:
        path.write_text(spoilt, encoding="utf-8")
        with pytest.raises(InputError, match="data.json: damaged"):
            open_tokens(prefix)
    path.write_text(LFS_POINTER)
    with pytest.raises(InputError, match="git lfs pull"):
        open_tokens(prefix)
    assert nawah("verify", prefix) == 1
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding=encoding, newline="\r\n")
        assert read_provenance(prefix) == Provenance(16, "abc")
    path.unlink()
    path.symlink_to("nowhere")  # As git-annex leaves a file that was not fetched
    with pytest.raises(InputError, match="data.json: damaged"):
        open_tokens(prefix)


@pytest.mark.parametrize("name", ["", "split", "split_*.bin", "split_001", "split_001.bin"])
def test_renamed_bins_outdate_no_trained_result_and_other_bins_do(tmp_path, name):
    def is_finished(folder):
        settings = NGramSettings(run_dir=tmp_path / "run", bins={"ar": folder / name})
        inputs = {"ar bins": [bin_path(one) for one in open_tokens(settings.bins["ar"]).prefixes]}
        planned = why_out_of_date(settings)
        with open_stage(settings, inputs, protect="trained tables") as stage:
            if not (finished := stage.finished):
                stage.finish({})
        return finished and not planned

    assert not is_finished(old := four_shards(tmp_path, "command"))
    assert is_finished(new := old.rename(tmp_path / "another name"))
    assert "another name" in read_manifest(tmp_path / "run/05_ngram").settings["bins"]["ar"][0]
    flip(new / "split_001.bin", 5)
    with pytest.raises(InputError, match="holds trained tables made otherwise: bins was"):
        is_finished(new.rename(tmp_path / "third"))
