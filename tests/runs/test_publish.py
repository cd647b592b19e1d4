"""A result is replaced whole, and nothing that cannot be rebuilt is deleted."""

import itertools
import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nawah_lib.runs.errors import InputError, ProtectedError
from nawah_lib.runs.publish import finish_publishing, is_intact, publishing, publishing_file, retire

OLD, NEW = {"a": "1", "model/w": "2"}, {"b": "3", "model/w": "4"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def put(folder, files, **options):
    with publishing(folder, "scores", durable=False, **options) as out:
        write(out, files)


def put_file(path, text, **options):
    with publishing_file(path, durable=False, **options) as partial:
        partial.write_text(text)


def content(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".nawah" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


@pytest.mark.parametrize("users", [{}, {"a": "edited"}, {"model/.git/HEAD": "mine"}])
def test_the_old_folder_is_set_aside_whole_unless_it_is_as_written(tmp_path, users):
    put(tmp_path / "out", OLD)
    write(tmp_path / "out", users)
    put(tmp_path / "out", NEW)
    assert content(tmp_path / "out") == NEW and is_intact(tmp_path / "out", "scores")
    assert content(tmp_path / "set-aside/out") == (OLD | users if users else {})


def test_a_costly_result_needs_force_and_is_then_set_aside(tmp_path):
    put(tmp_path / "out", OLD, protect="a classifier")
    with pytest.raises(ProtectedError, match="--force"):
        put(tmp_path / "out", NEW, protect="a classifier")
    put(tmp_path / "out", NEW, protect="a classifier", force=True)
    assert (content(tmp_path / "set-aside/out"), content(tmp_path / "out")) == (OLD, NEW)


def test_force_applies_to_no_input_and_to_no_folder_of_the_users(tmp_path, monkeypatch):
    put(tmp_path / "ours", OLD)
    write(tmp_path / "theirs", OLD)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    before = content(tmp_path)
    for name in ("ours", "theirs", "theirs/a", "here"):
        with pytest.raises(InputError, match=name):
            put(tmp_path / name, NEW, force=True, inputs=[tmp_path / "ours/model"])
    for name in ("theirs", "theirs/a"):
        with pytest.raises(InputError, match=name):
            put_file(tmp_path / name, "new", inputs=[tmp_path / "theirs/a"])
    assert content(tmp_path) == before


def test_a_failure_leaves_the_old_result(tmp_path):
    put(tmp_path / "out", OLD)
    with pytest.raises(ZeroDivisionError), publishing(tmp_path / "out", "scores") as out:
        write(out, NEW)
        raise ZeroDivisionError
    assert content(tmp_path) == {f"out/{name}": text for name, text in OLD.items()}


@pytest.mark.parametrize("protect", ["", "a model"])
def test_after_a_kill_at_any_rename_one_result_is_whole(tmp_path, killed_at_rename, protect):
    for number in itertools.count():
        put(folder := tmp_path / str(number) / "out", OLD)
        with killed_at_rename(number) as kill:
            put(folder, NEW, protect=protect, force=True)
        finish_publishing(folder)
        assert content(folder) in (OLD, NEW) and is_intact(folder, "scores")
        assert not protect or OLD in (content(folder), content(folder.parent / "set-aside/out"))
        if not kill.happened:
            break
    assert number > 3 and content(folder) == NEW


def test_writers_at_once_leave_one_whole_result(tmp_path):
    def both(number):
        put(tmp_path / "out", dict.fromkeys("abc", str(number)))
        put_file(tmp_path / "out.csv", str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(both, range(8)))
    assert len(set(content(tmp_path / "out").values())) == 1
    assert sorted(content(tmp_path)) == ["out.csv", "out/a", "out/b", "out/c"]


def test_a_file_replaces_only_our_own_unchanged_one(tmp_path):
    write(tmp_path, {"out.csv": "foreign"})
    for text in "12":
        put_file(tmp_path / "out.csv", text)
    write(tmp_path, {"out.csv": "edited"})
    put_file(tmp_path / "out.csv", "3")
    retire(tmp_path / "out.csv")
    assert content(tmp_path) == {"set-aside/out.csv": "foreign", "set-aside/out-2.csv": "edited"}


def test_nothing_is_deleted_through_a_link(tmp_path):
    put(tmp_path / "out", OLD)
    (tmp_path / "out/model").rename(tmp_path / "elsewhere")
    os.symlink(tmp_path / "elsewhere", tmp_path / "out/model")  # noqa: PTH211
    put(tmp_path / "out", NEW)
    assert content(tmp_path / "elsewhere") == {"w": "2"}
    assert (tmp_path / "set-aside/out/model").is_symlink()


def test_a_result_that_the_second_release_left_half_moved_is_completed(tmp_path):
    journal = json.dumps({"format_version": 1, "files": dict.fromkeys(NEW, "")})
    waiting = {"model/w": "4", ".journal.json": journal}
    write(tmp_path, {"b": "3"} | {f".nawah/scores.incoming/{k}": v for k, v in waiting.items()})
    finish_publishing(tmp_path)
    assert content(tmp_path) == NEW
