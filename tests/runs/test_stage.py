import json
import os
import shutil

import pytest

from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs import code
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import describe_inputs, read_manifest, stale_reasons
from nawah_lib.runs.settings import StageSettings
from nawah_lib.runs.stage import open_stage


class Copy(StageSettings):
    stage = "copy"
    name: str = "a"


@pytest.fixture
def source(tmp_path):
    path = tmp_path / "run" / "source.txt"
    path.parent.mkdir()
    path.write_text("one")
    return path


def build(source, protect="", function=None, **values):
    """Return whether any work was done."""
    settings = Copy(run_dir=source.parent, **values)
    with open_stage(
        settings, {"text": source}, protect=protect, functions={"mask": function}
    ) as stage:
        if stage.finished:
            return False
        (stage.out / settings.name).mkdir()
        shutil.copy(source, stage.out / settings.name / "text")
        stage.finish({"size": 3, "rows": [{"loss": 0.5}]})
        return True


def test_a_stage_is_rebuilt_just_when_something_changed(source):
    folder = source.parent / "copy"
    assert build(source) and not build(source)
    source.write_text("one")
    assert not build(source)
    source.write_text("two")
    assert stale_reasons(read_manifest(folder)) == ["its input text changed"]
    assert build(source)
    (folder / "a/text").write_text("owt")
    assert stale_reasons(read_manifest(folder)) == ["its output a/text was altered"]
    assert build(source) and build(source, force=True)


def test_a_rebuild_removes_its_old_outputs_and_nothing_else(source):
    folder = source.parent / "copy"
    build(source)
    (folder / "notes.txt").write_text("mine")
    build(source, name="b")
    visible = {path.name for path in folder.glob("[!.]*")}
    assert visible == {"b", "notes.txt", "metrics.json", "manifest.json"}


def test_a_failed_rebuild_leaves_the_old_result_and_its_own_pieces(source):
    build(source)
    settings = Copy(run_dir=source.parent, name="b")
    with pytest.raises(ZeroDivisionError), open_stage(settings, {"text": source}) as stage:
        (stage.out / "half").touch()
        (stage.scratch / "piece").touch()
        raise ZeroDivisionError
    assert not build(source)
    with open_stage(settings, {"text": source}) as stage:
        assert (stage.scratch / "piece").exists() and not any(stage.out.iterdir())
    with open_stage(settings.replace(name="c"), {"text": source}) as stage:
        assert not any(stage.scratch.iterdir())


def test_a_protected_result_needs_force(source):
    build(source)
    with pytest.raises(InputError, match="a model.*name was 'a' and is now 'b'.*force"):
        build(source, protect="a model", name="b")
    assert build(source, protect="a model", name="b", force=True)


def test_two_runs_cannot_share_a_folder(source):
    with (
        open_stage(Copy(run_dir=source.parent), {}),
        pytest.raises(InputError, match="another run"),
    ):
        build(source)


def test_the_embedded_sample_is_recorded_without_the_place_of_the_install(tmp_path):
    with open_stage(Copy(run_dir=tmp_path), {"text": sample_corpora()["en"]}) as stage:
        manifest = stage.finish({})
    assert manifest.inputs["text"]["patterns"] == ["$NAWAH/corpus/sample/en.jsonl"]
    assert not stale_reasons(manifest)
    manifest.inputs["text"]["fingerprint"] = "of another release"
    assert stale_reasons(manifest) == ["its input text changed"]


def test_a_moved_run_stays_fresh(source, tmp_path):
    build(source)
    source.parent.rename(tmp_path / "moved")
    assert stale_reasons(read_manifest(tmp_path / "moved/copy")) == []


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), (json.dumps({"format_version": 99}), "Upgrade")]
)
def test_an_unreadable_manifest_is_named(tmp_path, text, message):
    (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(InputError, match=f"manifest.json.*{message}"):
        read_manifest(tmp_path)


def test_a_damaged_key_or_a_wrong_type_anywhere_is_named(source):
    def damaged(value):
        """Yield copies, each with one key misspelt or one value of another type."""
        yield 7 if isinstance(value, str | None) else "seven"
        if isinstance(value, dict):
            for key, inner in value.items():
                yield {f"{key}x" if name == key else name: one for name, one in value.items()}
                yield from ({**value, key: one} for one in damaged(inner))
        elif isinstance(value, list) and value:
            yield from ([one, *value[1:]] for one in damaged(value[0]))

    build(source)
    path = source.parent / "copy/manifest.json"
    sound = json.loads(path.read_text())
    for record in damaged(sound | {"versions": {}}):
        path.write_text(json.dumps(record))
        try:
            reasons = stale_reasons(read_manifest(path.parent), Copy(run_dir=source.parent))
        except InputError as error:
            assert f"{path}: damaged" in str(error) and "Delete it" in str(error)
        else:  # Names of inputs and outputs are free, and a setting is compared with today's.
            assert (
                reasons or list(record["inputs"]) == ["textx"] or record["settings"]["profile"] == 7
            )


@pytest.fixture
def edit_library(monkeypatch):
    def edit():
        monkeypatch.setattr(code, "_library_source", lambda: "edited")
        monkeypatch.setattr(code, "_IMPORTED", "edited")

    return edit


def changes(source):
    """Yield the arguments that change a setting, a function and an input, and what is said."""
    yield {"name": "b"}, "name was 'a' and is now 'b'"
    yield {}, "name was 'b' and is now 'a'"
    yield {"function": lambda: 1}, "function mask was the default and is now your own"
    yield {"function": lambda: 2}, "function mask, or a value that it names, changed"
    yield {}, "function mask was your own and is now the default"
    source.write_text("two")
    yield {}, "its input text changed"


def test_a_stage_that_trains_nothing_is_rebuilt_for_a_setting_function_or_input(source, capsys):
    build(source)
    for change, why in changes(source):
        assert build(source, **change) and not build(source, **change)
        assert why in capsys.readouterr().out


def test_a_trained_result_is_refused_for_a_setting_function_or_input(source):
    build(source)
    for change, why in changes(source):
        before = read_manifest(source.parent / "copy")
        with pytest.raises(InputError, match=f"{why}.*force"):
            build(source, "a model", **change)
        assert read_manifest(before.folder) == before
        assert build(source, "a model", force=True, **change)


@pytest.mark.parametrize("protect", ["", "a model"])
def test_a_result_of_other_code_is_kept_and_marked_until_forced(
    source, capsys, edit_library, protect
):
    build(source, protect)
    edit_library()
    assert not build(source, protect)
    said = capsys.readouterr().out
    assert "made by other code (the library's source changed)" in said and "up to date" not in said
    assert build(source, protect, force=True) and not build(source, protect)
    said = capsys.readouterr().out
    assert "is up to date" in said and "force runs it again" in said and "other code" not in said


@pytest.mark.parametrize("protect", ["", "a model"])
def test_a_result_of_format_1_is_kept(source, capsys, edit_library, protect):
    build(source, protect)
    folder = source.parent / "copy"
    shutil.rmtree(folder / ".nawah")
    record = json.loads((folder / "manifest.json").read_text())
    record = {k: v for k, v in record.items() if k not in ("functions", "code", "made", "editable")}
    (folder / "manifest.json").write_text(json.dumps(record | {"format_version": 1}))
    os.utime(folder / "manifest.json", (0, 1_700_000_000 - 40_000))
    edit_library()
    assert not build(source, protect)
    assert "is up to date.\n  It was made on 2023-11-14" in capsys.readouterr().out
    # It was made with no function of the user's, and its files are known to be ours.
    assert build(source, function=lambda: 1, name="b")
    assert {path.name for path in folder.glob("[!.]*")} == {"b", "metrics.json", "manifest.json"}


@pytest.mark.parametrize("force", [False, True])
def test_work_resumed_under_other_code_is_marked_or_with_force_dropped(source, edit_library, force):
    settings = Copy(run_dir=source.parent)
    with open_stage(settings, {}) as stage:
        (stage.scratch / "piece").touch()
    edit_library()
    with open_stage(settings, {}):
        pass  # A second attempt that is cut short does not make the piece its own.
    with open_stage(settings.replace(force=force), {}) as stage:
        assert (stage.scratch / "piece").exists() != force
        assert bool(stage.finish({}).mark()) != force


def test_unfinished_work_belongs_to_its_function(source):
    settings = Copy(run_dir=source.parent)
    with open_stage(settings, {}, functions={"mask": lambda: 1}) as stage:
        (stage.scratch / "piece").touch()
    with open_stage(settings, {}, functions={"mask": lambda: 2}) as stage:
        assert "function mask" in stage.identity() and not any(stage.scratch.iterdir())


def write_model(settings, text):
    with open_stage(settings, {}) as stage:
        if stage.finished:
            return stage.manifest
        (stage.out / "model").mkdir()
        for name in ("weights", "README.md", "notes"):
            (stage.out / "model" / name).write_text(text)
        return stage.finish({}, editable=["model/notes"])


def test_edited_cards_and_added_files_outdate_nothing_and_are_not_lost(tmp_path):
    settings = Copy(run_dir=tmp_path)
    model = write_model(settings, "first").folder / "model"
    read = describe_inputs({"model": model}, tmp_path)
    for name in ("README.md", "notes", "model.onnx"):
        (model / name).write_text("mine")
    assert stale_reasons(read_manifest(settings.folder)) == []
    assert describe_inputs({"model": model}, tmp_path) == read

    with open_stage(settings.replace(name="b"), {}) as stage:
        stage.reuse("model")
        assert [path.name for path in (stage.out / "model").iterdir()] == ["weights"]
    write_model(settings.replace(force=True), "second")
    assert describe_inputs({"model": model}, tmp_path) != read
    for name in ("set-aside/model/README.md", "set-aside/model/notes", "model/model.onnx"):
        assert (settings.folder / name).read_text() == "mine"


def test_a_stage_killed_while_it_publishes_is_whole_for_the_next_reader(tmp_path, monkeypatch):
    settings, rename = Copy(run_dir=tmp_path), os.replace
    write_model(settings, "first")

    def dying(source, target):
        if target == settings.folder / "model/notes":
            raise SystemExit
        rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "replace", dying)
        write_model(settings.replace(name="b"), "second")
    assert not (settings.folder / "manifest.json").exists()
    assert stale_reasons(read_manifest(settings.folder), settings.replace(name="b")) == []
    assert (settings.folder / "model/weights").read_text() == "second"
