"""Publishing deletes or overwrites only what it wrote and what is unchanged since."""

import itertools
import os
import random
from pathlib import Path

import pytest

from nawah_lib.runs.file_sets import discard, finish_publishing, publishing, publishing_file
from nawah_lib.runs.fingerprint import fingerprint_file

NAMES = ["a", "b.json", "model/weights", "model/README.md", "model/deep/c", "a/inner", "model"]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def put(folder, files, name="set", **options):
    with publishing(folder, name, durable=False, **options) as out:
        write(out, files)


def content(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and ".nawah" not in path.parts]
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_a_new_set_replaces_the_old_one_around_the_users_files(tmp_path, capsys):
    put(tmp_path, {"a": "1", "gone/b": "2", "model/w": "3", "model/README.md": "4", "c": "5"})
    put(tmp_path, {"other": "6"}, name="another set")
    users = {"model/model.onnx": "u", "model/.git/HEAD": "v", "a_001": "w"}
    write(tmp_path, users | {"model/README.md": "edited", "c": "damaged", "new": "foreign"})
    new = {"a": "7", "model/w": "8", "model/README.md": "9", "new": "10"}
    put(tmp_path, new)
    aside = {"model/README.md": "edited", "c": "damaged", "new": "foreign"}
    aside = {f"set-aside/{name}": text for name, text in aside.items()}
    assert content(tmp_path) == {**new, **users, **aside, "other": "6"}
    assert not (tmp_path / "gone").exists()
    warnings = capsys.readouterr().err.splitlines()
    assert len(warnings) == 3 and all(any(name in one for one in warnings) for name in aside)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_user_does_nothing_of_theirs_is_lost(tmp_path, seed):
    rng, numbers, users = random.Random(seed), itertools.count(), set()
    for _ in range(6):
        for name in rng.sample(NAMES, 2):
            path = tmp_path / name
            if not path.is_dir() and not any(parent.is_file() for parent in path.parents):
                users.discard(path.read_text() if path.exists() else None)
                write(tmp_path, {name: (text := f"user {next(numbers)}")})
                users.add(text)
        names = rng.sample(NAMES, 3)
        files = [name for name in names if not any(n.startswith(f"{name}/") for n in names)]
        new = {name: f"ours {next(numbers)}" for name in files}
        put(tmp_path, new, last=files[: rng.randrange(2)])
        assert new.items() <= content(tmp_path).items()
        assert sorted(content(tmp_path).values()) == sorted([*users, *new.values()])


@pytest.mark.parametrize("last", [[], ["index"]])
def test_a_kill_at_any_moment_leaves_the_old_set_or_the_new(tmp_path, monkeypatch, last):
    old = {"index": "old", "a": "old", "gone": "old", "model/w": "old", "model/README.md": "old"}
    new = {"index": "new", "a": "new", "b": "new", "model/w": "new", "model/README.md": "new"}
    edited, outcomes = {"model/README.md": "edited"}, []

    for moment in itertools.count():
        folder, calls = tmp_path / str(moment), itertools.count()
        put(folder, old)
        write(folder, edited)

        def dying(call, moment=moment, calls=calls):
            def step(*arguments, **options):
                if next(calls) >= moment:  # A dead process does not clean up either.
                    raise SystemExit
                return call(*arguments, **options)

            return step

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                put(folder, new, last=last)
                break
            except SystemExit:
                pass
        whole = [old | edited, new | {"set-aside/model/README.md": "edited"}]
        if last and (folder / "index").exists():
            assert content(folder) in whole
        finish_publishing(folder, "set")
        outcomes.append(whole.index(content(folder)))
        put(folder, {"a": "third"})
        assert sorted(content(folder).values()) == ["edited", "third"]
    assert outcomes == sorted(outcomes) and outcomes.count(1) > 8 and 0 in outcomes


def test_a_failure_publishes_nothing(tmp_path):
    put(tmp_path, {"a": "old"})
    with pytest.raises(ZeroDivisionError), publishing_file(tmp_path / "a") as partial:
        partial.write_text("half")
        raise ZeroDivisionError
    assert content(tmp_path) == {"a": "old"}


def test_nothing_is_deleted_through_a_link_or_outside_the_folder(tmp_path):
    folder = tmp_path / "run"
    put(folder, {"model/w": "old", "model/gone": "old"})
    (folder / "model").rename(tmp_path / "best")
    (folder / "model").symlink_to(tmp_path / "best")
    digest = fingerprint_file(tmp_path / "best/w")
    outside = {"../best/w": digest, str(tmp_path / "best/w"): digest, "model/w": digest}
    discard(folder, outside)
    put(folder, {"model/w": "new"}, earlier=outside)
    assert content(tmp_path / "best") == {"w": "old", "gone": "old"}
    assert (folder / "model/w").read_text() == "new"
    assert Path(folder, "set-aside/model").is_symlink()


def test_files_that_are_left_belong_to_the_user(tmp_path):
    put(tmp_path, {"first.csv": "1"})
    put(tmp_path, {"second.csv": "2"}, leave=["first.csv"])
    put(tmp_path, {"third.csv": "3"})
    assert content(tmp_path) == {"first.csv": "1", "third.csv": "3"}
