"""Split and merge lose nothing, whatever stops them."""

import json
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from nawah_lib.bins import copying
from nawah_lib.bins.index import read_index
from nawah_lib.bins.tokens import Provenance, open_tokens, write_provenance
from nawah_lib.cli import main
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import folder_lock
from nawah_lib.stages.split.settings import SplitSettings
from nawah_lib.stages.split.stage import split_bins
from tests.bins.megatron_oracle import build, contents, random_documents, read

KILLED_WHILE_COPYING = """
import os, sys
from nawah_lib.bins import copying
from nawah_lib.cli import main
copy, steps = copying._copy, iter(range(10**6))
def slowly(source, target, start, to, most):
    if next(steps) >= 30:
        os.kill(os.getpid(), 9)
    return copy(source, target, start, to, min(most, 101))
copying._copy = slowly
main(sys.argv[1:])
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "in").mkdir()
    prefix = build(tmp_path / "in" / "data", random_documents(0, 200))
    write_provenance(prefix, Provenance(read_index(prefix).tokens, "abc"))
    return prefix


def command(name, source, folder, count=3):
    if name == "merge":
        return ["merge", "--output-prefix", str(folder / "all"), *[str(source)] * count]
    return ["split", f"--input-prefix={source}", f"--output-dir={folder}", f"--num-splits={count}"]


@pytest.mark.parametrize("name", ["split", "merge"])
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_stopped_run_keeps_all_and_goes_on(tmp_path, source, monkeypatch, capsys, name, fault):
    out, clean = tmp_path / "out", tmp_path / "clean"
    assert main(command(name, source, clean)) == main(command(name, source, out, 5)) == 0
    before = contents(out), contents(source.parent)
    if fault == "kill":
        run = [sys.executable, "-c", KILLED_WHILE_COPYING, *command(name, source, out)]
        assert subprocess.run(run).returncode == -signal.SIGKILL
    else:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1001, limits[1]))
        try:
            status = main(command(name, source, out))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert status == 1 and "Free some space" in capsys.readouterr().err
    assert (contents(out), contents(source.parent)) == before
    assert {file.parent for file in out.rglob("*.[bi][id][nx]")} == {out}

    kept = sum(file.stat().st_size for file in out.rglob("*.bin.partial"))
    copy, counts = copying._copy, []
    monkeypatch.setattr(copying, "_copy", lambda *a: counts.append(n := copy(*a)) or n)
    assert main(command(name, source, out)) == 0
    assert contents(out) == contents(clean)
    assert 1000 < kept == sum(file.stat().st_size for file in out.glob("*.bin")) - sum(counts)
    assert not list(out.rglob("*.partial"))


@pytest.mark.parametrize("done", range(10))
def test_a_run_stopped_while_publishing_leaves_no_mixed_set_that_opens(
    tmp_path, source, monkeypatch, done
):
    out, replace, steps = tmp_path / "out", Path.replace, iter(range(99))
    assert main(command("split", source, out, 5)) == 0
    before = contents(out)

    def interrupted(path, target):
        if next(steps) == done:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", interrupted)
    assert main(command("split", source, out)) != 0
    # The first step only notes what is to be moved, and leaves the old set whole.
    assert (contents(out) == before) == (done == 0)
    assert main(["verify", str(out / "split")]) == (done > 0)
    assert main(command("split", source, out)) == 0
    assert len(open_tokens(out / "split")) == len(open_tokens(source))


def test_pieces_of_an_input_that_changed_since_are_not_used(tmp_path, monkeypatch):
    source, out = build(tmp_path / "data", [[[1, 2]]]), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        assert main(command("split", source, out)) != 0
    build(tmp_path / "next", [[[3, 4]]])
    (tmp_path / "next.bin").replace(tmp_path / "data.bin")
    assert main(command("split", source, out)) == 0
    assert read(out / "split_000") == [[[3, 4]]]


@pytest.mark.parametrize("name", ["split", "merge"])
def test_two_runs_cannot_write_one_folder(tmp_path, source, capsys, name):
    with folder_lock(tmp_path / "out"):
        assert main(command(name, source, tmp_path / "out")) == 1
    assert "another run" in capsys.readouterr().err
    assert contents(tmp_path / "out") == {}


def test_an_output_never_overwrites_its_input(tmp_path, source, capsys):
    out, link = tmp_path / "out", tmp_path / "link"
    assert main(command("split", source, out)) == main(command("merge", source, out)) == 0
    link.symlink_to(out)
    before = contents(out)
    for arguments in (
        command("split", out / "split_000", out),
        command("split", out / "split_002", link, 1),  # it would go as an earlier shard
        command("merge", out / "all", link),
    ):
        assert main(arguments) == 1
        assert "overwrite its input" in capsys.readouterr().err
    assert contents(out) == before


def test_files_that_are_no_shards_of_ours_stay(tmp_path, source, capsys):
    out = tmp_path / "out"
    out.mkdir()
    for name in ("split_2024.bin", "split_00.bin", "splits_000.bin", "split_007.json", "all.json"):
        (out / name).write_text("mine")
    before = contents(out)
    assert main(command("split", source, out)) == 0
    assert main(command("merge", source, out)) == 1
    assert "all.json: the output would overwrite this" in capsys.readouterr().err
    assert before.items() <= contents(out).items()
    with pytest.raises(InputError):
        read_index(out / "all")


def as_first_released(folder):
    """Take from a folder the records that the first release did not write."""
    shutil.rmtree(folder / ".nawah")
    for file in folder.glob("*_???.json"):
        record = json.loads(file.read_text())
        old = {key: record[key] for key in record if key not in ("digest", "shards", "split")}
        file.write_text(json.dumps(old, indent=2) + "\n")


def flip(file, place=0):
    data = bytearray(file.read_bytes())
    data[place] ^= 1
    file.write_bytes(data)
    return bytes(data)


def set_aside(folder):
    return {file.name: file.read_bytes() for file in folder.glob("set-aside*/*")}


@pytest.mark.parametrize("sidecars", [True, False])
@pytest.mark.parametrize("records", ["ours", "copied without them", "released"])
@pytest.mark.parametrize("name", ["split", "merge"])
def test_running_again_deletes_only_what_is_ours_and_unchanged(
    tmp_path, source, name, records, sidecars
):
    out, clean = tmp_path / "out", tmp_path / "clean"
    if not sidecars:
        source.with_suffix(".json").unlink()
    count = 5 if name == "split" else 1
    assert main(command(name, source, out, count)) == main(command(name, source, clean)) == 0
    if records == "released":
        as_first_released(out)
    elif records != "ours":
        shutil.rmtree(out / ".nawah")
    edited = out / ("split_003.bin" if name == "split" else "all.bin")
    data = flip(edited)
    build(out / "mycorpus_000", [[[1]]])
    build(out / "split_2024", [[[2]]])
    (out / "results_2024.json").write_text("{}")
    mine = {n: d for n, d in contents(out).items() if "2024" in n or "mycorpus" in n}
    assert main(command(name, source, out)) == 0
    assert contents(out) == contents(clean) | mine
    assert set_aside(out)[edited.name] == data
    assert {Path(one).stem for one in set_aside(out)} == {edited.stem}


def test_someone_elses_shards_of_the_same_name_are_set_aside_whole(tmp_path, source):
    (out := tmp_path / "out").mkdir()
    for number in range(4):
        build(out / f"split_{number:03d}", [[[number]]])
    theirs = contents(out)
    assert main(command("split", source, out)) == 0
    assert set_aside(out) == theirs and not (out / "split_003.bin").exists()


@pytest.mark.parametrize("released", [False, True])
def test_rebuilding_03_keeps_the_users_files(tmp_path, source, released):
    settings = SplitSettings(run_dir=tmp_path, input_prefix=source, num_splits=4)
    folder = split_bins(settings).folder
    if released:
        shutil.rmtree(folder / ".nawah")
    mine = dict.fromkeys(["results_2024.json", "mycorpus_000.bin", "split_007.json"], b"mine")
    for name, data in mine.items():
        (folder / name).write_bytes(data)
    edited = {name: flip(folder / name) for name in ("split_000.bin", "split_003.bin")}
    result = split_bins(settings.replace(num_splits=2))
    assert set(contents(folder)) == {*result.outputs, *mine, "manifest.json"}
    assert mine.items() <= contents(folder).items() and set_aside(folder) == edited
