"""What an evaluation keeps, reuses and shares."""

import itertools
import shutil
from pathlib import Path

import pytest
import transformers
from transformers.models.bert.modeling_bert import BertOutput

from nawah_lib.evaluate import evaluate_encoder, finetune, load_predictor, methods
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.runs.publish import publishing
from tests.evaluate.toys import LIGHT, save_encoder, write_english

pytestmark = pytest.mark.usefixtures("no_png")
TUNED = LIGHT.replace(methods=["finetune"])
FLAGS = ["--methods", "finetune", "--seeds", 1, "--epochs", 1]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """The toy task, in a project of its own."""
    (project := tmp_path / "project").mkdir()
    monkeypatch.chdir(project)
    monkeypatch.setenv("NAWAH_ROOT", str(project))
    monkeypatch.setattr(methods, "PROBE_GRID", (1.0,))
    return write_english(tmp_path)


@pytest.fixture
def tuned(monkeypatch):
    """The seeds of the fine-tunes that were made."""
    seeds, real = [], finetune.fine_tune
    monkeypatch.setattr(
        finetune, "fine_tune", lambda *a, **k: seeds.append(k["seed"]) or real(*a, **k)
    )
    return seeds


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_a_saved_classifier_is_replaced_only_with_force_and_is_then_kept(
    knowing, files, nawah, tuned
):
    command = ["evaluate", knowing, "--tasks", *files, *FLAGS, "--save", "saved"]
    nawah(*command)
    first = weights("saved/toy-en")
    tuned.clear()
    nawah(*command)
    printed = nawah(*command, "--seed", 7, status=1)
    assert "--force" in printed and "seed was 1234" in printed
    assert weights("saved/toy-en") == first and not tuned
    nawah(*command, "--seed", 7, "--force")
    assert weights("saved/set-aside/toy-en") == first != weights("saved/toy-en")


def test_force_replaces_neither_the_model_that_is_read_nor_another_folder(knowing, files):
    evaluate_encoder(knowing, files, TUNED, save_to=Path("saved"))
    first = weights("saved/toy-en")
    with pytest.raises(InputError, match="the input saved/toy-en"):
        evaluate_encoder("saved/toy-en", files, TUNED, save_to=Path("saved"), force=True)
    shutil.copytree(knowing, "mine/toy-en")
    with pytest.raises(InputError, match="mine/toy-en"):
        evaluate_encoder(knowing, files, TUNED, save_to=Path("mine"), force=True)
    assert (weights("saved/toy-en"), weights("mine/toy-en")) == (first, weights(knowing))


def test_a_full_disk_leaves_the_saved_classifier(knowing, files, full_disk):
    evaluate_encoder(knowing, files, TUNED, save_to=Path("saved"))
    first = weights("saved/toy-en")
    with full_disk(len(first) // 2), pytest.raises(InputError, match="Free some space"):
        evaluate_encoder(knowing, files, TUNED, seed=7, save_to=Path("saved"), force=True)
    assert weights("saved/toy-en") == first


def test_a_classifier_loads_after_a_kill_at_any_of_the_last_renames(
    knowing, files, killed_at_rename
):
    evaluate_encoder(knowing, files, TUNED, save_to=Path())
    shutil.copytree("toy-en", "copy")
    expected, missing = load_predictor("copy").predict(["w1 w4"]), 0
    for number in itertools.count():
        saving = publishing(Path("toy-en"), "classifier", protect="a classifier", force=True)
        with killed_at_rename(number) as kill, saving as partial:
            shutil.copytree("copy", partial, dirs_exist_ok=True)
        missing += not Path("toy-en").exists()
        assert load_predictor("toy-en").predict(["w1 w4"]).equals(expected)
        if not kill.happened:
            break
    assert missing


@pytest.mark.parametrize("flags", [[], ["--out", "out"], ["--out", "."]])
def test_scoring_another_task_keeps_the_first_ones_scores(knowing, files, nawah, flags):
    other = shutil.copy(files[0], files[0].with_name("other.csv"))
    for tasks in (files, [other], [other]):
        nawah("evaluate", knowing, "--tasks", *tasks, "--methods", "majority", *flags)
    found = {read_csv(path).task[0]: path for path in Path().rglob("downstream*.csv")}
    assert set(found) == {"toy", "other"} and len(list(Path().rglob("downstream*.csv"))) == 2
    if flags:
        assert (
            found["other"] == Path(flags[1], "downstream.csv") and "set-aside" in found["toy"].parts
        )
    else:
        assert [path.parent.name for path in found.values()] == list(found)


def test_classifiers_and_tasks_inside_the_output_folder_stay_there(knowing, files, nawah):
    Path("out").mkdir()
    inside = [shutil.copy(file, "out") for file in files]
    command = ["evaluate", knowing, *FLAGS, "--out", "out"]
    nawah(*command, "--tasks", *files, "--save", "out/saved")
    first = weights("out/saved/toy-en")
    nawah(*command, "--tasks", *inside, "--seed", 7)
    assert weights("out/saved/toy-en") == first and all(Path(file).is_file() for file in inside)
    assert set(read_csv(Path("out/predictions.csv")).seed) == {7}


def test_text_and_tasks_are_one_result(knowing, files, nawah):
    model = shutil.copytree(knowing, "model")
    transformers.AutoTokenizer.from_pretrained(model, mask_token="ك0").save_pretrained(model)
    text = ["--text", f"news={files[0]}"]
    nawah("evaluate", model, "--tasks", *files, *text, "--methods", "majority")
    (folder,) = Path().glob("outputs/evaluate/*/toy-text-news")
    assert {"loss.csv", "downstream.csv", "downstream.json"} <= {p.name for p in folder.iterdir()}
    Path("tags.txt").write_text("".join(f"w{n}\tA\nw1\tB\n\n" for n in range(10)), "utf-8")
    tags = ["--tasks", "tags.txt", "--file-format", "conll"]  # Which no text can be
    nawah("evaluate", model, *tags, *text, "--methods", "majority")


def test_a_stopped_evaluation_repeats_no_finished_fine_tune(
    knowing, files, nawah, tuned, monkeypatch
):
    command = ["evaluate", knowing, "--tasks", *files, *FLAGS, "--seeds", 3]
    command += ["--learning-rates", 0.001, 0.01]
    nawah(*command, "--out", "whole/out", "--save", "whole/saved")
    tuned.clear()
    real = finetune.fine_tune

    def stopped(*arguments, **options):
        if options["seed"] == 1236:
            raise KeyboardInterrupt
        real(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(finetune, "fine_tune", stopped)
        nawah(*command, "--out", "out", "--save", "saved", status=130)
    assert set(tuned) == {1234, 1235}
    tuned.clear()
    nawah(*command, "--out", "out", "--save", "saved")
    assert tuned == [1236]
    for name in ("out/predictions.csv", "out/downstream.csv", "saved/toy-en/model.safetensors"):
        assert Path(name).read_bytes() == Path("whole", name).read_bytes()


def test_a_run_is_made_again_only_when_what_it_depends_on_changes(
    knowing, files, tmp_path, monkeypatch
):
    made, compute = [], methods.Methods._compute
    monkeypatch.setattr(
        methods.Methods, "_compute", lambda *a: made.append(a[1].method) or compute(*a)
    )
    everything = ["tfidf", "probe", "probe_untrained"]
    settings = LIGHT.replace(methods=everything)

    def remade(model=knowing, settings=settings, **options):
        made.clear()
        evaluate_encoder(model, files, settings, cache=Path("cache"), **options)
        return list(made)

    assert (remade(), remade(shutil.copytree(knowing, "moved"))) == (everything, [])
    assert remade(save_encoder(tmp_path / "other weights")) == ["probe"]
    assert remade(settings=settings.replace(max_length=4)) == everything[1:]
    assert (
        remade(loader=lambda name: transformers.AutoModel.from_pretrained(name)) == everything[1:]
    )
    with monkeypatch.context() as patch:
        patch.setattr(BertOutput, "forward", lambda self, _, states: self.LayerNorm(states))
        assert remade() == everything[1:]
    for path in Path("cache").rglob("*.json"):
        path.write_text(path.read_text()[:-9])
    assert remade() == everything
    write_english(tmp_path, shift=1)
    assert remade() == everything
    monkeypatch.setattr(methods, "current_code", lambda: {"library": "changed"})
    assert remade() == everything


def test_nothing_shared_names_a_private_folder_or_quotes_a_text(knowing, tmp_path, nawah):
    (home := tmp_path / "alice smith").mkdir()
    model, (train, test) = shutil.copytree(knowing, home / "encoder"), write_english(home, shift=1)
    further = shutil.copy(test, home / "gulf.csv")
    command = ["evaluate", "../alice smith/encoder", "--tasks", train, test, *FLAGS, "--out", "out"]
    nawah(*command, "--tests", f"gulf={further}", "--save", "saved")
    shared = [path for path in Path().rglob("*") if path.is_file()]
    assert not [path for path in shared if b"alice" in path.read_bytes()]
    assert f"Fine-tuned from …/{model.name}." in Path("saved/toy-en/README.md").read_text("utf-8")
    surest = read_csv(Path("out/errors.csv")).text[0]
    assert [path.name for path in shared if surest.encode() in path.read_bytes()] == ["errors.csv"]
    nawah(*command, "--with-examples")
    assert read_csv(Path("out/errors.csv")).text[0] in Path("out/report.html").read_text("utf-8")


def test_task_is_no_flag(knowing, files, nawah):
    assert "--task" in nawah("evaluate", knowing, "--task", *files, status=2)
