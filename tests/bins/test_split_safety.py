"""Split and merge lose nothing, whatever stops them or lies in their folder."""

import os
import shutil
from itertools import count

import pytest

from nawah_lib.bins import copying, open_tokens, read_index
from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.runs.publish import retire
from tests.bins.datasets import flip, split
from tests.bins.megatron_oracle import build, contents, random_documents, read


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    prefix = build(tmp_path / "in" / "data", random_documents(0, 200))
    write_provenance(prefix, Provenance(read_index(prefix).tokens, "abc"))
    return prefix


def command(name, source, folder, count=3):
    if name == "merge":
        return ["merge", "--output-prefix", folder / "all", *[source] * count]
    return ["split", f"--input-prefix={source}", f"--output-dir={folder}", f"--num-splits={count}"]


def set_aside(folder):
    return {file.name: file.read_bytes() for file in folder.glob("set-aside/*")}


def counting_copies(monkeypatch, stop_after=None):
    """Count the kernel's copies, and interrupt the run after so many."""
    calls, copy = count(), os.copy_file_range

    def counted(*arguments):
        if next(calls) >= (stop_after or 99):
            raise KeyboardInterrupt
        return copy(*arguments)

    monkeypatch.setattr(os, "copy_file_range", counted)
    return calls


@pytest.mark.parametrize("name", ["split", "merge"])
def test_a_full_disk_leaves_the_earlier_result_whole(nawah, full_disk, tmp_path, source, name):
    out, clean = tmp_path / "out", tmp_path / "clean"
    nawah(*command(name, source, clean))
    nawah(*command(name, source, out, 5))
    before = contents(out), contents(source.parent)
    with full_disk(1001):
        assert "Free some space" in nawah(*command(name, source, out), status=1)
    assert (contents(out), contents(source.parent)) == before
    nawah(*command(name, source, out))
    assert contents(out) == contents(clean) and not list(out.rglob("*.partial"))


@pytest.mark.skipif(not hasattr(os, "copy_file_range"), reason="counts the kernel's copies")
@pytest.mark.parametrize(("change", "copies"), [("nothing", 3), ("a kept shard", 4), ("input", 5)])
def test_a_stopped_split_keeps_the_shards_that_it_finished(
    nawah, tmp_path, monkeypatch, change, copies
):
    source, out = build(tmp_path / "data", [[[n]] for n in range(5)]), tmp_path / "out"
    with monkeypatch.context() as patch:
        counting_copies(patch, stop_after=2)
        patch.setattr(copying, "cores", lambda: 1)
        nawah(*command("split", source, out, 5), status=130)
    assert contents(out) == {}
    if change == "a kept shard":
        flip(next(out.rglob("split_000.bin")))
    elif change == "input":
        build(tmp_path / "next", [[[n + 9]] for n in range(5)])
        (tmp_path / "next.bin").replace(tmp_path / "data.bin")
    calls = counting_copies(monkeypatch)
    shards = split(source, out, num_splits=5)
    assert sum(map(read, shards), []) == read(source) and next(calls) == copies


@pytest.mark.parametrize("sidecar", [True, False])
def test_a_split_killed_at_any_rename_opens_as_the_old_set_or_the_new(
    killed_at_rename, tmp_path, source, sidecar, monkeypatch
):
    def retire_after_a_rename(path, digest):  # So that a kill may come before each deletion too
        tmp_path.rename(tmp_path)
        retire(path, digest)

    monkeypatch.setattr("nawah_lib.runs.publish.retire", retire_after_a_rename)
    if not sidecar:
        source.with_suffix(".json").unlink()
    tokens, outcomes = source.with_suffix(".bin").read_bytes(), set()
    for step in count():
        split(source, out := tmp_path / str(step), num_splits=3)
        with killed_at_rename(step) as kill:
            split(source, out, num_splits=2)
        if not kill.happened:
            break
        found = open_tokens(out)
        assert found.read(0, len(found)).tobytes() == tokens
        outcomes.add(len(found.prefixes))
        assert len(split(source, out, num_splits=2)) == len(open_tokens(out).prefixes)
        assert not set_aside(out)
    assert outcomes == {3, 2}


def test_an_output_never_overwrites_its_input(nawah, tmp_path, source):
    out, link = tmp_path / "out", tmp_path / "link"
    nawah(*command("split", source, out))
    nawah(*command("merge", source, out))
    link.symlink_to(out)
    before = contents(out)
    for name, given, folder, number in [
        ("split", "split_000", out, 3),
        ("split", "split_002", link, 1),  # It would go as an earlier shard.
        ("merge", "all", link, 3),
    ]:
        assert f"{given}.bin" in nawah(*command(name, out / given, folder, number), status=1)
    assert contents(out) == before


@pytest.mark.parametrize("name", ["split", "merge"])
def test_running_again_deletes_only_what_is_ours_and_unchanged(nawah, tmp_path, source, name):
    out, clean = tmp_path / "out", tmp_path / "clean"
    nawah(*command(name, source, out, 5))
    nawah(*command(name, source, clean))
    edited = out / ("split_003.bin" if name == "split" else "all.bin")
    data = flip(edited)
    mine = ["split_2024.bin", "split_00.bin", "splits_000.bin", "split_007.json", "notes.txt"]
    for file in mine:
        (out / file).write_text("mine")
    nawah(*command(name, source, out))
    assert contents(out) == contents(clean) | dict.fromkeys(mine, b"mine")
    assert set_aside(out) == {edited.name: data}


def test_shards_that_no_record_lists_are_set_aside_and_never_read(tmp_path, source):
    out = split(source, tmp_path / "out", num_splits=5)[0].parent
    shutil.rmtree(out / ".nawah")
    build(out / "split_017", [[[1]]])
    theirs = contents(out)
    split(build(tmp_path / "other", [[[7]], [[8]]]), out, num_splits=2)
    assert set_aside(out) == theirs and len(contents(out)) == 4
    assert open_tokens(out).read(0, 2).tolist() == [7, 8]


def test_a_users_json_under_the_sidecars_name_is_kept(nawah, tmp_path, source):
    (out := tmp_path / "out").mkdir()
    (out / "all.json").write_text(corpus := '{"text": "my corpus"}\n')
    nawah(*command("merge", build(tmp_path / "plain", [[[1]]]), out))
    assert (out / "all.json").read_text() == corpus
    before = contents(out)
    assert "all.json: " in nawah(*command("merge", source, out), status=1)
    assert contents(out) == before and not set_aside(out)
