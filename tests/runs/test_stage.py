import json
import shutil

import pytest

from nawah_lib.corpus.sample import sample_corpora
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.manifest import read_manifest, stale_reasons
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


def build(source, protect="", **values):
    """Return whether any work was done."""
    settings = Copy(run_dir=source.parent, **values)
    with open_stage(settings, {"text": source}, protect=protect) as stage:
        if stage.finished:
            return False
        (stage.out / settings.name).mkdir()
        shutil.copy(source, stage.out / settings.name / "text")
        stage.finish({"size": 3})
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
