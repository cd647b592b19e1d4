import csv
import errno
import fcntl
import os
import resource
import socket
import subprocess

import numpy as np
import pytest
from safetensors.numpy import save_file

from nawah_lib.runs import fingerprint
from nawah_lib.runs.csvfile import read_csv, write_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.files import atomic_path, expand, explain_disk_errors, folder_lock, lock_holder


def test_folders_and_globs_expand_in_order_without_hidden_files(tmp_path):
    root = tmp_path / "data [1]"
    for name in ("b.txt", "a.txt", "in/c.txt", ".hidden", ".git/d.txt"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    assert expand(root) == [str(root / name) for name in ("a.txt", "b.txt", "in/c.txt")]
    assert expand(root / "*.txt") == [str(root / "a.txt"), str(root / "b.txt")]
    assert expand(root / "none*") == []


def test_a_full_disk_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(InputError, match="Free some space"), atomic_path(path) as partial:
        partial.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]


def test_a_sparse_file_has_the_fingerprint_of_its_bytes(tmp_path):
    sparse, dense = tmp_path / "sparse", tmp_path / "dense"
    with sparse.open("wb") as file:
        file.seek(3 * fingerprint.BLOCK - 1)
        file.write(b"xy")
        file.truncate(6 * fingerprint.BLOCK + 5)
    dense.write_bytes(sparse.read_bytes())
    assert fingerprint.fingerprint_file(sparse) == fingerprint.fingerprint_file(dense)
    dense.write_bytes(sparse.read_bytes()[:-1] + b"z")
    assert fingerprint.fingerprint_file(sparse) != fingerprint.fingerprint_file(dense)


def test_a_remembered_fingerprint_follows_an_edit(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "REMEMBER_FROM", 0)
    path, memo = tmp_path / "file", tmp_path / "memo"
    path.write_text("one")
    os.utime(path, (1, 1))
    before = fingerprint.fingerprint_file(path, memo)
    path.write_text("two")
    assert fingerprint.fingerprint_file(path, memo) == fingerprint.fingerprint_file(path) != before


def test_text_never_becomes_a_formula_and_reads_back_whole(tmp_path):
    texts = [
        "=1+1",
        "+a",
        "-1+1",
        "@x",
        " =a",
        "\t1",
        "'=a",
        "'plain",
        "NA",
        "null",
        "a,\nb",
        "كتاب",
    ]
    write_csv(tmp_path / "t.csv", [{"text": text, "number": -0.1} for text in texts])
    with (tmp_path / "t.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert not any(row["text"].lstrip(" ")[0] in "=+-@\t" for row in rows)
    assert {row["number"] for row in rows} == {"-0.1"}
    assert read_csv(tmp_path / "t.csv").text.tolist() == texts


def test_only_formulas_are_guarded_and_one_inside_a_cell_is_quoted(tmp_path):
    plain = ["+966501234567", "+966 (50) 123-4567", "-", "+", "-1.5e-3"]
    write_csv(tmp_path / "t.csv", [{"text": text} for text in plain])
    assert (tmp_path / "t.csv").read_text().splitlines() == ["text", *plain]
    write_csv(tmp_path / "t.csv", [{"text": "a;=1+1", "n": 1}, {"text": "'-", "n": None}])
    assert '"a;=1+1",1' in (tmp_path / "t.csv").read_text()
    table = read_csv(tmp_path / "t.csv")
    assert table.text.tolist() == ["a;=1+1", "'-"] and table.n.isna().tolist() == [False, True]


@pytest.mark.parametrize(
    "write", [lambda array, path: save_file({"a": array}, path), np.ndarray.tofile]
)
def test_a_write_that_comes_up_short_is_explained(tmp_path, write):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(InputError, match="Free some space"), explain_disk_errors(tmp_path):
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
        try:
            write(np.zeros(100_000), tmp_path / "file")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(KeyError), explain_disk_errors(tmp_path):
        raise KeyError("a bug")


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_a_killed_jobs_marker_is_dropped_or_named(tmp_path, monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    marker, tmp_path = tmp_path / ".nawah/run.lock-owner", tmp_path / "run"
    with folder_lock(tmp_path):
        assert f"process {os.getpid()} on {socket.gethostname()}" in lock_holder(tmp_path)
        ours = marker.read_text()
    assert not lock_holder(tmp_path)

    with subprocess.Popen(["true"]) as ended:
        dead = ours.replace(str(os.getpid()), str(ended.pid), 1)
    marker.write_text(dead)
    with folder_lock(tmp_path):
        assert marker.read_text() == ours

    marker.write_text(dead.replace(socket.gethostname(), "node7"))
    message = rf"\.lock-owner \(process {ended.pid} on node7.*delete it if"
    with pytest.raises(InputError, match=message), folder_lock(tmp_path, wait=0):
        pass
    marker.unlink()
    with folder_lock(tmp_path):
        assert marker.exists()
