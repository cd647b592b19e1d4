import json
import os
import shutil

import pytest

from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs import code
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import describe_inputs, read_manifest, stale_reasons
from nawah_lib.runs.settings import Location, StageSettings
from nawah_lib.runs.stage import open_stage

FORMAT_1 = ("stage", "settings", "inputs", "outputs", "metrics", "seconds", "needs", "versions")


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


def test_the_old_folder_is_deleted_only_if_it_is_as_written_and_cheap(source):
    folder, aside = source.parent / "copy", source.parent / "set-aside"
    build(source)
    build(source, name="b")
    assert not aside.exists()
    (folder / "notes.txt").write_text("mine")
    build(source, name="c")
    assert {path.name for path in folder.glob("[!.]*")} == {"c", "metrics.json", "manifest.json"}
    assert (aside / "copy/notes.txt").read_text() == "mine" and read_manifest(aside / "copy")
    build(source, protect="a model", force=True)
    assert (aside / "copy-2/c/text").read_text() == "one"


def test_what_was_published_separately_is_carried_into_the_new_folder(source):
    folder = source.parent / "copy"
    with open_stage(Copy(run_dir=source.parent), {}, protect="a model") as stage:
        (folder / "checkpoints").mkdir()
        for path in ("checkpoints/last", "train.csv"):
            (folder / path).write_text("live")
        (stage.out / "train.csv").write_text("final")
        stage.finish({}, carry=[folder / name for name in ("checkpoints", "train.csv", "none")])
    assert (folder / "checkpoints/last").read_text() == "live"
    assert (folder / "train.csv").read_text() == "final"
    assert not (source.parent / "set-aside").exists()


def test_force_does_not_replace_an_input(source):
    build(source)
    inside = {"text": source.parent / "copy/a/text"}
    with (
        pytest.raises(InputError, match="a/text"),
        open_stage(Copy(run_dir=source.parent, force=True), inside),
    ):
        pass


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
            changed = {key for key in record if record[key] != sound[key]} - {"versions"}
            assert reasons or changed <= {"settings", "inputs", "metrics", "code"}, changed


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
    yield {"function": lambda: 2}, "function mask changed in the code of <lambda>"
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
    record = json.loads((folder / "manifest.json").read_text())
    record = {k: v for k, v in record.items() if k in FORMAT_1}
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
        for name in ("weights", "README.md"):
            (stage.out / "model" / name).write_text(text)
        return stage.finish({})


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
    for name in ("README.md", "notes", "model.onnx"):
        assert (tmp_path / "set-aside/copy/model" / name).read_text() == "mine"


def test_an_unfinished_protected_run_of_other_settings_needs_force(source):
    settings = Copy(run_dir=source.parent)
    with open_stage(settings, {"text": source}, protect="a model") as stage:
        (stage.scratch / "piece").touch()
    with pytest.raises(InputError, match="unfinished.*name was 'a'"):
        build(source, "a model", name="b")
    assert (stage.scratch / "piece").exists()
    assert build(source, "a model", name="b", force=True)


@pytest.mark.parametrize(("loss", "is_same"), [(2.00001, True), (2.01, False)])
def test_a_dry_step_counts_within_a_tolerance(tmp_path, loss, is_same):
    settings = Copy(run_dir=tmp_path)
    with open_stage(settings, {}, dry_step=lambda: {"masks": "m", "loss": 2.0}) as stage:
        stage.finish({})
    with open_stage(settings, {}, dry_step=lambda: {"masks": "m", "loss": loss}) as stage:
        assert stage.finished == is_same


class Located(Copy):
    located = frozenset({"text"})
    text: Location = ""

    def inputs(self):
        return {"text": self.text}


def test_an_input_counts_by_its_content_and_extension_wherever_it_lies(source, tmp_path):
    def is_reused(path):
        settings = Located(run_dir=source.parent, text=path)
        before = read_manifest(settings.folder)
        with open_stage(settings, settings.inputs()) as stage:
            assert not before or stage.reasons == stale_reasons(before, settings)
            return stage.finished or not stage.finish({})

    assert not is_reused(source)
    assert is_reused(moved := source.rename(tmp_path / "moved.txt"))
    assert read_manifest(tmp_path / "run/copy").settings["text"] == str(moved)
    assert not is_reused(moved.rename(tmp_path / "moved.csv"))
    (tmp_path / "other.csv").write_text("two")
    assert not is_reused(tmp_path / "other.csv")
