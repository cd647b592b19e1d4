"""What `nawah run`, `status`, the report and a live notebook make of changed code and places."""

import json
import shlex
from pathlib import Path

import nbformat
import pytest

from nawah_lib.pipeline.executed import executing, run_status, write_executed
from nawah_lib.pipeline.plan import prepare
from nawah_lib.pipeline.project import entry_function
from nawah_lib.runs import code
from nawah_lib.runs.errors import Stopped
from nawah_lib.runs.files import folder_lock
from nawah_lib.runs.manifest import read_manifest
from tests.pipeline.conftest import ROOT, standin_notebook
from tests.pipeline.standins import Words, list_words, train

pytestmark = pytest.mark.usefixtures("project")
RUN = Path("outputs/quick")


def states():
    return {one.stage[:2]: one.state for one in run_status(RUN.absolute())}


def edit(stage, old, new):
    path = Path("notebooks", f"{stage}.ipynb")
    notebook = nbformat.read(path, 4)
    assert old in notebook.cells[-1].source
    notebook.cells[-1].source = notebook.cells[-1].source.replace(old, new)
    nbformat.write(notebook, path)


def test_an_edited_library_marks_every_result_until_it_is_forced(
    nawah, executions, built, monkeypatch
):
    nawah("run")
    built()
    monkeypatch.setattr(code, "_library_source", lambda: "edited")
    monkeypatch.setattr(code, "_IMPORTED", "edited")
    for said in (nawah("status"), nawah("run"), nawah("run")):
        assert said.count("made by other code") == 4 and "up to date" not in said
    stages = "01_tokenizer, 02_bins, 04_pretrain, 06_lora_probe"
    assert f"{stages} were made by other code" in (RUN / "report.html").read_text()
    assert built() == [] and set(states().values()) == {"done"}
    nawah("run", "--force")
    assert built() == ["01", "02", "04", "06"]
    said = nawah("run", "--force") + nawah("status") + (RUN / "report.html").read_text()
    assert built() == [] and "other code" not in said
    assert said.count("It was made on") == said.count("force runs it again") == 4


@pytest.mark.release
def test_an_edited_code_cell_marks_a_result_and_a_comment_does_not(nawah, shell, built, project):
    sources = shlex.quote(f"{ROOT}:{ROOT / 'launcher'}")
    shell(f"PYTHONPATH={sources} papermill notebooks/06_lora_probe.ipynb", project)
    assert built() == ["06"]
    edit("06_lora_probe", "prepare(settings)", "prepare(settings)  # A comment")
    assert "other code" not in nawah("status")
    edit("06_lora_probe", "prepare(settings)", "prepare(settings); standins.PATTERN = '.'")
    for said in (nawah("status"), nawah("run", "06"), (RUN / "report.html").read_text()):
        assert "made by other code" in said and "code cells changed" in said
        assert "up to date" not in said
    assert built() == []


def test_a_function_from_a_users_file_is_checked_on_every_run(
    nawah, executions, built, monkeypatch
):
    from nawah_lib.pipeline import kernel

    loss, plain = (lambda: 1), kernel.execute

    def execute(settings):
        if settings.stage != "04_pretrain":
            plain(settings)
            return
        executions.append("04")
        train(settings, loss)
        write_executed(settings.folder, "finished", standin_notebook(settings.stage))

    monkeypatch.setattr(kernel, "execute", execute)
    nawah("run")
    built(), executions.clear()
    nawah("run", "--force")
    assert (executions, built()) == (["04"], [])
    loss = lambda: 2  # noqa: E731
    assert "its function loss" in nawah("run", status=1)
    nawah("run", "--force")
    assert built() == ["04"]


def test_a_renamed_corpus_folder_rebuilds_nothing_and_is_followed(nawah, executions, built):
    Path("old").mkdir()
    Path("old/a.txt").write_text("a b b")
    nawah("run", "--corpus", "ar=old", "--corpus", "en=old/a.txt")
    built()
    Path("old").rename("new")
    nawah("run", "--corpus", "ar=new", "--corpus", "en=new/a.txt")
    assert built() == [] and set(states().values()) == {"done"}
    assert read_manifest(RUN / "01_tokenizer").settings["corpora"]["ar"] == ["new"]
    Path("new/a.txt").write_text("c")
    assert states()["04"] == "stale"


@pytest.mark.parametrize(("name", "text"), [("b.txt", "other words"), ("a.csv", "a b b")])
def test_other_text_or_another_format_is_no_move(nawah, executions, name, text):
    Path("a.txt").write_text("a b b")
    nawah("run", "--corpus", "ar=a.txt")
    Path(name).write_text(text)
    assert "corpora was" in nawah("run", "--corpus", f"ar={name}", status=1)


@pytest.mark.parametrize("hold", [folder_lock, executing])
def test_a_running_stage_is_called_running_whatever_its_last_attempt_did(nawah, hold):
    folder = (RUN / "06_lora_probe").absolute()
    write_executed(folder, "unfinished", standin_notebook(folder.name), "it broke")
    with hold(folder):
        assert states()["06"] == "running" and "failed" not in nawah("status")
    assert states()["06"] == "missing" and "failed: it broke" in nawah("status")


def test_changing_01_under_a_finished_run_says_so_while_it_can_be_kept(nawah, executions, capsys):
    def warning(settings):
        prepare(settings)
        return capsys.readouterr().err

    nawah("run")
    assert not warning(Words())
    said = warning(Words(vocab_size=1))
    assert "02_bins, 04_pretrain" in said and "vocab_size was 100 and is now 1" in said
    assert "choose another run_dir" in said and set(states().values()) == {"done"}
    list_words(Words(vocab_size=1))
    assert states() == {"01": "done", "02": "stale", "04": "stale", "06": "done"}
    capsys.readouterr()
    assert not warning(Words())  # Going back outdates nothing.
    list_words(Words())
    assert set(states().values()) == {"done"}


@pytest.mark.parametrize("name", ["06_lora_probe.ipynb", "06_lora_probe.unfinished.ipynb"])
@pytest.mark.parametrize("recorded", [True, False], ids=["recorded", "as first released"])
def test_an_executed_notebook_that_the_user_edited_is_set_aside(nawah, executions, name, recorded):
    nawah("run", "06")
    folder = (RUN / "06_lora_probe").absolute()
    write_executed(folder, "unfinished", standin_notebook(folder.name), "it broke")
    edited = (RUN / "executed" / name).read_text().replace("# 06_lora_probe", "# My notes")
    (RUN / "executed" / name).write_text(edited)
    if not recorded:
        (RUN / "executed/.nawah" / f"{name}.written").unlink()
    nawah("run", "06", "--force")
    assert [path.read_text() for path in RUN.glob("executed/set-aside/*")] == [edited]
    assert [path.name for path in RUN.glob("executed/0*")] == ["06_lora_probe.ipynb"]


@pytest.mark.parametrize("edited", [False, True])
def test_a_stopped_notebook_is_kept_and_set_aside_only_if_edited(nawah, monkeypatch, edited):
    def stopped(_source, on_notebook_start, **_):
        on_notebook_start(notebook=standin_notebook("06_lora_probe"))
        raise Stopped("Stopped.")

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute_notebook", stopped)
    nawah("run", "06", status=130)
    assert "failed" not in nawah("status")
    kept = RUN / "executed/06_lora_probe.unfinished.ipynb"
    kept.write_text(text := kept.read_text() + " " * edited)
    nawah("run", "06", status=130)
    assert [path.read_text() for path in RUN.glob("executed/set-aside/*")] == [text] * edited


@pytest.mark.parametrize(("stage", "name"), [("04", "max_steps"), ("01", "vocab_size")])
def test_a_cell_may_replace_a_setting(nawah, built, monkeypatch, stage, name):
    factor = 2

    def execute(settings):
        with code.headless(Path("notebooks", f"{settings.stage}.ipynb")):
            read = type(settings).from_notebook(settings.model_dump())
            if name in read.names():
                read = read.replace(**{name: factor * getattr(read, name)})
            entry_function(read.stage)(read)
        write_executed(settings.folder, "finished", standin_notebook(settings.stage))

    monkeypatch.setattr("nawah_lib.pipeline.kernel.execute", execute)
    monkeypatch.setattr("nawah_lib.runs.settings._last_read", None)
    nawah("run")
    assert built() == ["01", "02", "04", "06"]
    nawah("run"), nawah("run", "--force")
    (RUN / "executed/01_tokenizer.ipynb").unlink()
    nawah("run", "04")  # 01 is executed for it, and its cell must not double the value again.
    assert built() == [] and set(states().values()) == {"done"}
    assert f"{name} was" in nawah("run", "-p", name, "1", status=1)
    factor = 3
    edit({"04": "04_pretrain", "01": "01_tokenizer"}[stage], "prepare(settings)", "factor = 3")
    assert f"{name} was" in nawah("run", status=1) and built() == []
    nawah("run", "--force")
    assert stage in built()


def test_a_model_whose_notebook_imports_a_users_file_is_checked_on_every_run(nawah, executions):
    nawah("run", "04")
    path = RUN / "04_pretrain/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"dry_step": {"loss": 1.0}}))
    for line, again in (("import json", 0), ("import my_patch", 1)):
        notebook = standin_notebook("04_pretrain")
        notebook.cells[-1].source = line
        nbformat.write(notebook, "notebooks/04_pretrain.ipynb")
        nawah("run", "04")
        executions.clear()
        nawah("run", "04")
        assert executions == ["04"] * again
