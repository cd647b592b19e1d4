"""Rule 2: every stage reuses only what is the same."""

import json
import shutil

import pytest

from nawah_lib import load_data
from nawah_lib.pipeline.plan import check_plan, make_plan
from nawah_lib.runs import code
from nawah_lib.runs.errors import ProtectedError
from nawah_lib.runs.manifest import read_manifest, stale_reasons
from tests.rules.project import (
    CLASSIFIER,
    RUN,
    STAGES,
    TRAINED,
    build,
    commands,
    contents,
    home,
    settings,
)

pytestmark = pytest.mark.usefixtures("project")
each_stage = pytest.mark.parametrize("stage", STAGES)

OTHER_SETTING = {
    "01_tokenizer": {"vocab_size": 330},
    "02_bins": {"max_tokens": 2000},
    "03_split": {"num_splits": 3},
    "04_pretrain": {"max_steps": 3},
    "05_ngram": {"table_rows": 128},
    "06_lora_probe": {"rank": 4},
    "07_tables": {"vocab_sizes": [290]},
}


def assert_rebuilt_or_refused(stage, why, **changes):
    before = contents(RUN / stage)
    assert why in str(stale_reasons(read_manifest(RUN / stage), settings(stage, **changes)))
    if stage in TRAINED:
        with pytest.raises(ProtectedError, match=why):
            build(stage, **changes)
        assert contents(RUN / stage) == before
    else:
        assert stale_reasons(build(stage, **changes), settings(stage, **changes)) == []
        assert contents(RUN / stage) != before


@each_stage
def test_a_moved_run_with_moved_inputs_is_reused_and_a_library_edit_marks_it(stage, monkeypatch):
    monkeypatch.setattr(code, "_library_source", lambda: "edited")
    before = read_manifest(RUN / stage)
    # A task's path gives its name and language, so that one stays.
    same = {name: value for name, value in before.settings.items() if name == "tasks"}
    assert stale_reasons(before, settings(stage, **same)) == []
    after = build(stage, **same)
    assert (after.made, after.outputs) == (before.made, before.outputs) and after.mark()


@each_stage
def test_another_setting(stage):
    assert_rebuilt_or_refused(stage, *OTHER_SETTING[stage], **OTHER_SETTING[stage])


@each_stage
def test_an_input_with_other_content(stage):
    for name, record in (
        ("en", {"text": "One more."}),
        ("chats", {"prompt": "A", "response": "B"}),
    ):
        with (home() / f"{name}.jsonl").open("a") as file:
            file.write(f"\n{json.dumps(record)}")
    for upstream in {"01_tokenizer": [], "06_lora_probe": []}.get(stage, list(STAGES)[:2]):
        if upstream < stage:
            build(upstream)
    assert_rebuilt_or_refused(stage, "input")


@each_stage
def test_an_altered_output_makes_it_stale(stage):
    manifest = read_manifest(RUN / stage)
    name = max(manifest.outputs, key=lambda name: (RUN / stage / name).stat().st_size)
    with (RUN / stage / name).open("r+b") as file:
        file.write(b"altered")
    assert name in str(stale_reasons(manifest))


@pytest.mark.parametrize(
    ("stage", "changes"),
    [
        ("04_pretrain", {"device": "cpu", "micro_batch": 1}),
        ("05_ngram", {"device": "cpu"}),
        ("06_lora_probe", {"device": "cpu", "micro_batch": 1, "grad_accum": 2}),
    ],
)
def test_another_device_or_micro_batch_keeps_a_trained_result(stage, changes):
    before = read_manifest(RUN / stage)
    same = {name: value for name, value in before.settings.items() if name == "tasks"}
    assert build(stage, **changes, **same).made == before.made


def test_a_classifier_is_kept_under_another_version_of_the_code(nawah, monkeypatch):
    before = contents(CLASSIFIER)
    monkeypatch.setattr(code, "_library_source", lambda: "edited")
    nawah(*commands()["save"][0])
    assert contents(CLASSIFIER) == before


@pytest.mark.parametrize(
    ("old", "new"),
    [("b.dat", "b.jsonl"), ("b-test.jsonl", "b-train.jsonl"), ("b/x.jsonl", "test/x.jsonl")],
)
def test_a_new_name_that_changes_what_is_read_is_a_change(old, new):
    (folder := home() / "corpus").mkdir()
    shutil.copy(home() / "en.jsonl", folder / "a.jsonl")
    for name in (old, new):
        (folder / name).parent.mkdir(exist_ok=True)
    shutil.copy(home() / "ar.jsonl", folder / old)
    corpora = {"en": folder}
    made = build("01_tokenizer", corpora=corpora)
    (folder / "a.jsonl").rename(folder / "a2.jsonl")
    assert stale_reasons(made) == []
    (folder / old).rename(folder / new)
    assert_rebuilt_or_refused("01_tokenizer", "another extension or split", corpora=corpora)


def test_a_plan_does_not_replace_what_an_unfinished_run_reads():
    (RUN / "04_pretrain/manifest.json").unlink()
    check_plan(make_plan([settings("01_tokenizer"), settings("04_pretrain")]))
    with pytest.raises(ProtectedError, match="vocab_size"):
        check_plan(make_plan([settings("01_tokenizer", vocab_size=330), settings("04_pretrain")]))


def test_damaged_bins_in_a_start_models_ids_are_written_again():
    started = settings("04_pretrain", init_from="pretrained", hidden_size=128, num_layers=8)
    tokens = load_data(started).batch(0)
    for file in RUN.glob("cache/bins-*/tokens.bin"):
        file.write_bytes(bytes(file.stat().st_size))
    assert (load_data(started).batch(0) == tokens).all()
