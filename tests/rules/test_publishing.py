"""Rule 1: every stage and command publishes whole, and loses nothing."""

from pathlib import Path

import pytest

from nawah_lib import InputError, cli
from nawah_lib.runs.files import folder_lock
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
