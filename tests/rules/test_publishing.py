"""Rule 1: every stage and command publishes whole, and loses nothing."""

import shutil
from pathlib import Path

import pytest

from nawah_lib import InputError, build_tokenizer, cli, sweep
from nawah_lib.runs.files import expand, folder_lock
from nawah_lib.runs.manifest import read_manifest, stale_reasons
from nawah_lib.runs.publish import finish_publishing
from tests.rules.project import (
    CLASSIFIER,
    FILE_COMMANDS,
    FOLDER_COMMANDS,
    RUN,
    STAGES,
    build,
    commands,
    contents,
    home,
    settings,
)

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize("name", [*STAGES, *FOLDER_COMMANDS])
def test_a_kill_in_the_swap_loses_neither_the_old_folder_nor_the_new(name, killed_at_rename):
    arguments, folder = commands().get(name, ([], RUN / name))
    (folder / "notes.txt").write_text("mine")
    old = contents(folder)
    with killed_at_rename(folder) as kill:
        if name in STAGES:
            build(name, force=True)
        else:
            cli.main([*map(str, arguments), *["--seed", "2", "--force"] * (name == "save")])
    assert kill.happened and not folder.exists()
    finish_publishing(folder)
    assert contents(folder.parent / "set-aside" / folder.name) == old
    kept = {one for one in old if not one.startswith(("notes", "tensorboard"))}
    assert kept <= contents(folder).keys() and not (folder / "notes.txt").exists()
    assert name not in STAGES or stale_reasons(read_manifest(folder)) == []


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_that_is_being_written_is_refused(stage):
    with folder_lock(RUN / stage), pytest.raises(InputError, match=stage):
        build(stage, force=True)


@pytest.mark.parametrize("name", FILE_COMMANDS)
def test_an_edited_output_file_is_set_aside(name, nawah):
    arguments, file = commands()[name]
    file.write_text("mine")
    nawah(*arguments)
    assert (file.parent / "set-aside" / file.name).read_text() == "mine"
    assert file.read_bytes() != b"mine"


@pytest.mark.parametrize("name", [*FOLDER_COMMANDS, "predict", "report"])
def test_a_folder_of_the_users_is_never_replaced(name, nawah):
    (theirs := Path("thesis")).mkdir()
    (theirs / "chapter.tex").write_text("mine")
    arguments = [*commands()[name][0][:-1], theirs, *["--force"] * (name == "save")]
    # Scores go in as single files, and a classifier as a folder of its own.
    nawah(*arguments, status=0 if name in ("evaluate", "save") else 1)
    assert (theirs / "chapter.tex").read_text() == "mine"


@pytest.mark.parametrize("name", ["save", "export", "predict", "tokenizers"])
def test_an_input_is_never_replaced(name, nawah):
    command, source, *rest, out = commands()[name][0]
    if name == "save":
        source, rest = CLASSIFIER, ["--force", *rest]
    else:
        out = rest[0] if name == "predict" else source
    before = contents(Path.cwd().parent)
    assert str(out) in nawah(command, source, *rest, out, status=1)
    assert contents(Path.cwd().parent) == before


@pytest.mark.parametrize(
    ("stage", "command", "inside"),
    [
        ("01_tokenizer", "tokenizers --text en=../en.jsonl", "tokenizer"),
        ("02_bins", "verify", "en"),
        ("04_pretrain", "export -o new", "model"),
    ],
)
def test_a_reader_of_any_part_of_a_result_finishes_its_swap(
    stage, command, inside, nawah, killed_at_rename
):
    shutil.copy(home() / "en.jsonl", "..")
    with killed_at_rename(RUN / stage):
        build(stage, force=True)
    assert not (RUN / stage).exists()
    name, *options = command.split()
    nawah(name, RUN / stage / inside, *options)


def scoring(task, out):
    command, model, _, _, *options, _ = commands()["evaluate"][0]
    return [command, model, "--tasks", task, *options, out]


@pytest.mark.parametrize("name", ["predictions.csv", "errors.csv"])
def test_scores_never_replace_their_task(name, nawah):
    shutil.copy(home() / "tickets.csv", task := Path("made", name))
    before = contents(Path("made"))
    assert name in nawah(*scoring(task, "made"), status=1)
    assert contents(Path("made")) == before


def test_scores_in_a_shared_folder_are_set_aside_together(nawah, killed_at_rename):
    (theirs := Path("thesis")).mkdir()
    (theirs / "chapter.tex").write_text("mine")
    nawah(*scoring(home() / "tickets.csv", theirs))
    first = contents(theirs)
    shutil.copy(home() / "tickets.csv", "other.csv")
    with killed_at_rename(theirs / "report.html") as kill:
        cli.main(list(map(str, scoring("other.csv", theirs))))
    assert kill.happened
    finish_publishing(theirs / "downstream.csv")
    assert contents(theirs / "set-aside/scores") | {"chapter.tex": b"mine"} == first
    now = contents(theirs)
    assert first.keys() <= now.keys() and b"other" in now["downstream.json"]
    nawah(*scoring("other.csv", theirs))
    assert contents(theirs).keys() == now.keys()


def test_scores_do_not_go_into_a_stage(nawah):
    folder = RUN / "04_pretrain"
    assert "04_pretrain" in nawah(*scoring(home() / "tickets.csv", folder), status=1)
    assert stale_reasons(read_manifest(folder)) == []


def test_a_sweep_with_other_seeds_has_a_folder_of_its_own():
    base, arms = settings("04_pretrain", tasks=[], holdout_seed=1), {"a": {}, "b": {"max_steps": 1}}
    first, second = (sweep(base.replace(seed=seed), arms, 1).folder for seed in (1, 50))
    assert first != second and (first / "summary.csv").exists()


def test_what_was_set_aside_is_not_read_as_data():
    for name in ("data/a.csv", "data/set-aside/a.csv"):
        Path(name).parent.mkdir()
        Path(name).touch()
    assert expand("data") == expand("data/**/*.csv") == ["data/a.csv"]
    assert expand("data/set-aside") == expand("data/set-aside/*") == ["data/set-aside/a.csv"]


def test_unfinished_work_is_no_empty_folder(nawah):
    (work := Path("mine/.work")).mkdir(parents=True)
    (work / "notes.txt").write_text("mine")
    nawah(*commands()["export"][0][:-1], "mine", status=1)
    assert (work / "notes.txt").exists()


def test_an_input_that_a_glob_names_is_never_replaced(nawah):
    shutil.copy(home() / "en.jsonl", "made/tokenizers")
    options = "--text", "en=made/*/en.jsonl", "-o", "made/tokenizers"
    assert "en.jsonl" in nawah("tokenizers", home() / "encoder", *options, status=1)


def test_a_stage_does_not_replace_the_current_folder(monkeypatch):
    forced = settings("01_tokenizer", force=True)
    monkeypatch.chdir(forced.folder)
    with pytest.raises(InputError, match="current folder"):
        build_tokenizer(forced)


def test_an_edited_card_leaves_a_classifier_up_to_date(nawah):
    (CLASSIFIER / "README.md").write_text("mine")
    nawah(*commands()["save"][0])
    assert (CLASSIFIER / "README.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("stage", "figure"), [("04_pretrain", "loss.png"), ("05_ngram", "gates.png")]
)
def test_a_lost_figure_is_drawn_again_with_no_training(stage, figure, monkeypatch):
    before = read_manifest(RUN / stage)
    (RUN / stage / figure).unlink()
    monkeypatch.setattr("nawah_lib.ablation.study.train", None)
    monkeypatch.setattr("nawah_lib.stages.pretrain.launch.train", None)
    after = build(stage, **{name: one for name, one in before.settings.items() if name == "tasks"})
    weights = [name for name in before.outputs if name.endswith(".safetensors")]
    assert weights and all(after.outputs[name] == before.outputs[name] for name in weights)
    assert (RUN / stage / figure).exists()
