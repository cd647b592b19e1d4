"""A trained model or an unfinished run is reused only if the same code would train it again."""

import json
import random
import runpy
import shutil
import sys
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import pytest
import torch
from transformers.models.bert.modeling_bert import BertLayer, BertOutput

from nawah_lib import (
    IGNORE,
    BinsSettings,
    InputError,
    Method,
    PretrainSettings,
    SplitSettings,
    bert,
    build_bins,
    load_data,
    mask_tokens,
    run_pretraining,
    split_bins,
)
from nawah_lib.corpus.sample import sample_tasks
from nawah_lib.pipeline.project import notebook_path
from nawah_lib.pretrain.recipes import FAST, RECIPES
from nawah_lib.runs.code import refuse_redefined
from nawah_lib.runs.errors import ProtectedError
from nawah_lib.runs.identity import differences
from nawah_lib.stages.pretrain.stage import dry_step

STOCK_FORWARD = BertOutput.forward
MASK = """
import numpy as np
from nawah_lib import IGNORE

def weighted(tokens, rate, vocabulary, rng):
    rates = rate * CONFIG.scale * WEIGHTS[tokens] * np.load(FILE)[tokens]
    picked = rng.random(tokens.shape) < rates
    return np.where(picked, vocabulary.specials.mask, tokens), np.where(picked, tokens, IGNORE)
"""


@pytest.fixture
def script(tmp_path):
    """The names of a user's file, whose mask reads an array, an object and a file."""
    np.save(file := tmp_path / "rates.npy", np.ones(32_000))
    (tmp_path / "mine.py").write_text(MASK)
    given = {"CONFIG": SimpleNamespace(scale=1.0), "WEIGHTS": np.ones(32_000), "FILE": str(file)}
    return runpy.run_path(str(tmp_path / "mine.py"), given)["weighted"].__globals__


def change_one_number(file, token=417, value=1.3):
    rates = np.ones(32_000)
    rates[token] = value
    np.save(file, rates)


def is_same(first, second):
    return not differences({"dry step": first}, {"dry step": second})


@pytest.mark.parametrize("finished", [True, False])
def test_what_the_mask_reads_and_a_patch_each_refuse_the_run(
    tiny, script, finished, interrupt, monkeypatch
):
    method = Method(mask=script["weighted"])
    (run_pretraining if finished else interrupt)(tiny, method)

    def assert_refused(words, settings=tiny):
        with pytest.raises(ProtectedError, match=words):
            run_pretraining(settings, method)

    script["WEIGHTS"][7] = 2
    assert_refused("WEIGHTS")
    script["WEIGHTS"][7], script["CONFIG"].scale = 1, 1.01
    assert_refused("CONFIG")
    script["CONFIG"].scale = 1.0
    change_one_number(script["FILE"])
    assert_refused("masks")
    assert_refused("masks", tiny.replace(tasks=sample_tasks()[2:]))  # Which alone would be fine
    change_one_number(script["FILE"], value=1)
    with monkeypatch.context() as patch:
        patch.setattr(BertOutput, "forward", lambda *given: STOCK_FORWARD(*given) * 1.01)
        assert_refused("dry step")
    with monkeypatch.context() as patch:
        patch.setitem(RECIPES, "fast", replace(FAST, decay_fraction=0.4))
        assert_refused("decay_fraction")
    assert run_pretraining(tiny.replace(micro_batch=2), method).metrics["steps"] == 9
    assert not Path(tiny.run_dir, "set-aside").exists()


def test_one_number_among_32000_shows_in_the_masks(tiny, script):
    settings = tiny.replace(bench=1, bins={}, seq_len=128, chunks_per_step=32)
    given = settings, Method(mask=script["weighted"]), load_data(settings)
    before = dry_step(*given)
    for token in (5, 12_345, 31_999):
        change_one_number(script["FILE"], token, 2)
        assert dry_step(*given)["masks"] != before["masks"]


@pytest.mark.parametrize("part", ["model", "loss", "optimizers", "text_loss"])
def test_a_file_that_any_function_reads_shows_in_the_dry_step(tiny, tmp_path, part):
    def number():
        return float((tmp_path / "number").read_text())

    def model(settings, vocabulary):
        built = bert(settings, vocabulary)
        built.bert.encoder.layer[-1].output.dense.register_forward_hook(
            lambda module, _, out: out * number() if module.training else out
        )
        return built

    functions = {
        "model": model,
        "loss": lambda model, batch: number() * model(**batch).loss,
        "optimizers": lambda model, _: [torch.optim.Adam(model.parameters(), number() / 100)],
        "text_loss": lambda vectors, targets, _: (vectors @ targets.T * number()).exp().mean(),
    }
    settings, steps = tiny.replace(recipe="embed", num_layers=4), []
    for value in ("1", "1", "1.1"):
        (tmp_path / "number").write_text(value)
        steps.append(dry_step(settings, Method(**{part: functions[part]})))
    assert steps[0] == steps[1] and not is_same(steps[0], steps[2])


def test_the_dry_step_is_the_same_for_any_seed_machine_and_order_of_draws(tiny, monkeypatch):
    def drawing_first(settings, vocabulary):
        torch.rand(3)  # As another version of transformers might
        return bert(settings, vocabulary)

    for recipe in ("fast", "reference"):
        first = dry_step(tiny.replace(recipe=recipe))
        changes = {"seed": 5, "micro_batch": 2, "nproc": 2, "device": "cuda", "compile": True}
        with monkeypatch.context() as patch:
            patch.setattr("nawah_lib.training.optimizers.has_bf16", lambda device: True)
            assert dry_step(tiny.replace(recipe=recipe, **changes)) == first
        assert dry_step(tiny.replace(recipe=recipe), Method(model=drawing_first)) == first


def test_a_run_leaves_the_global_generators_alone(tiny):
    def careless(tokens, rate, vocabulary, rng):
        picked = np.random.random(tokens.shape) < rate * random.random()  # noqa: NPY002
        return tokens, np.where(picked, tokens, IGNORE)

    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()  # noqa: NPY002
    assert dry_step(tiny, Method(mask=careless)) == dry_step(tiny, Method(mask=careless))
    run_pretraining(tiny)
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[2]
    assert np.array_equal(np.random.get_state()[1], states[1])  # noqa: NPY002


def test_an_edit_of_the_recipe_differs_from_what_the_second_release_stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "stored/962b4d0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    case = json.loads(Path("cases.json").read_text())["finished"]["smoke/04_pretrain"]
    monkeypatch.setitem(RECIPES, "fast", replace(FAST, mask_rate=0.4))
    with pytest.raises(ProtectedError, match="mask_rate"):
        run_pretraining(PretrainSettings(**case["settings"]))


def test_the_users_code_meets_the_runs_own_shape_and_length_in_the_dry_step(tiny, monkeypatch):
    deep, rates = tiny.replace(hidden_size=128, num_layers=4), [1.0] * tiny.max_steps

    def loss(model, batch):
        output = model(**batch, output_hidden_states=True)
        return output.loss + (output.hidden_states[4] @ torch.ones(128)).mean()

    assert dry_step(deep, Method(loss=loss, schedule=lambda step, _: rates[step]))["loss"]
    stock, layers, found = BertLayer.forward, {}, []
    for factor in (1.0, 0.1):

        def forward(layer, hidden, *given, factor=factor, **more):
            is_last = layers.setdefault(layer, len(layers)) % 4 == 3
            return stock(layer, hidden + is_last * factor * hidden.roll(1, -1), *given, **more)

        layers.clear()
        monkeypatch.setattr(BertLayer, "forward", forward)
        found.append(dry_step(deep))
    assert not is_same(*found)


def test_a_name_that_a_later_cell_gives_to_another_function_is_refused(tiny, monkeypatch):
    def scaled(tokens, rate, vocabulary, rng, by):
        return mask_tokens(tokens, by * rate, vocabulary, rng)

    notebook = SimpleNamespace(In=["for by in (1, 2): ..."], mine=partial(scaled, by=1))
    monkeypatch.setitem(sys.modules, "__main__", notebook)
    method = Method(mask=notebook.mine)
    notebook.mine = partial(scaled, by=2)  # As the next turn of a loop would
    notebook.In.append("run_pretraining(settings, method)")
    refuse_redefined(method.own)
    notebook.In.append("mine = partial(scaled, by=2)")
    with pytest.raises(InputError, match="mine was redefined"):
        run_pretraining(tiny.replace(force=True), method)


@pytest.mark.parametrize("changes", [{"force": True}, {"bench": 1}])
def test_a_mask_that_was_redefined_is_refused(tiny, script, changes, tmp_path):
    method = Method(mask=script["weighted"])
    (cell := tmp_path / "cell.py").write_text(MASK.replace("< rates", "> rates"))
    exec(compile(cell.read_text(), cell, "exec"), script)
    with pytest.raises(InputError, match="weighted was redefined"):
        run_pretraining(tiny.replace(**changes), method)


@pytest.mark.parametrize(
    "cell",
    [
        "method = Method(mask=mine)",
        "%time x = 1\nmethod = Method()\nmethod = replace(method, loss=mine)",
        "from mine import method",
        "modeling_bert.BertOutput.forward = mine\nmethod = Method()",
        "setattr(BertOutput, 'forward', mine)\nmethod = Method()",
        "RECIPES['fast'] = mine\nmethod = Method()",
        "def train_step(job, step):\n    return {}\nmethod = Method(step=train_step)",
        "from mine import train_step\nmethod = Method(step=train_step)",
        "method = Method()\nrun_pretraining(settings, Method(mine))",
    ],
)
def test_nawah_pretrain_refuses_a_notebook_that_passes_a_method(cell, nawah, tmp_path, monkeypatch):
    notebook = nbformat.read(notebook_path("04_pretrain"), 4)
    (own,) = (one for one in notebook.cells if one.source.startswith("method = "))
    monkeypatch.setenv("NAWAH_ROOT", str(tmp_path))
    (tmp_path / "notebooks").mkdir()
    unedited = own.source
    # A method that is only shown is fine, so this gets as far as its wrong micro-batch.
    for own.source, words in [
        (cell, "nawah run 04"),
        (unedited, "micro_batch"),
        ("method = Method()\nshown = Method(mask=mine)\nos.environ['A'] = '1'", "micro_batch"),
    ]:
        nbformat.write(notebook, tmp_path / "notebooks/04_pretrain.ipynb")
        assert words in nawah("pretrain", "--micro-batch", 7, status=1)
    assert not list(tmp_path.rglob("manifest.json"))


def test_nawah_pretrain_does_not_take_a_model_of_another_method_for_its_own(tiny, script, nawah):
    run_pretraining(tiny := tiny.replace(max_steps=1), Method(mask=script["weighted"]))
    values = tiny.model_dump(exclude_defaults=True).items()
    options = [part for name, value in values for part in ("-p", name, json.dumps(value))]
    printed = nawah("pretrain", *options, status=1)
    assert "function mask" in printed and "nawah run 04" in printed


def test_a_shard_with_10_kb_zeroed_is_not_trained_on(tiny):
    shutil.copytree(Path(tiny.tokenizer_dir).parent, Path(tiny.run_dir, "01_tokenizer"))
    build_bins(BinsSettings(run_dir=tiny.run_dir))
    shards = sorted(split_bins(SplitSettings(run_dir=tiny.run_dir)).folder.glob("ar*.bin"))
    settings = tiny.replace(bins={"ar": shards}, max_steps=1)
    assert load_data(settings).stream.counts["ar"]
    with shards[1].open("r+b") as file:
        file.write(bytes(10_000))
    with pytest.raises(InputError, match=shards[1].stem):
        run_pretraining(settings)
    assert not settings.folder.exists()


def test_no_shared_file_names_the_folder_of_a_teacher_or_a_start(
    tiny, foreign_model, scoring, tmp_path
):
    home = tmp_path / "home-of-someone"
    named = {name: shutil.copytree(foreign_model, home / name) for name in ("teacher", "init_from")}
    settings = tiny.replace(hidden_size=128, num_layers=8, max_minutes=0.001, **named)
    run_pretraining(settings.replace(max_minutes=0, max_steps=1))
    result = run_pretraining(settings.replace(force=True, **scoring))
    files = [path for path in result.folder.rglob("*") if path.is_file()]
    assert {"config.json", "checkpoint.json", "plan.json", "earlier.json"} <= {
        p.name for p in files
    }
    assert [path for path in files if tmp_path.parent.name.encode() in path.read_bytes()] == []
    assert "teacher" in result.metrics["lineage"][0]
