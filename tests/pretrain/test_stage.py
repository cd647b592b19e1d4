import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import pipeline

from nawah_lib.bins.records import Provenance, write_provenance
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.pretrain import launch as run
from nawah_lib.stages.pretrain import settings as checks
from nawah_lib.stages.pretrain.results import conclusion
from nawah_lib.stages.pretrain.stage import run_pretraining


def snapshot(folder):
    files = (
        path
        for path in folder.rglob("*")
        if path.is_file() and not {".nawah", ".work"} & {*path.parts}
    )
    return {path: path.read_bytes() for path in files}


def test_a_run_learns_both_languages_and_stock_transformers_loads_it(tiny, monkeypatch):
    monkeypatch.undo()  # It draws its figure.
    result = run_pretraining(
        tiny.replace(max_steps=60, eval_steps=60, recipe="reference", learning_rate=5e-3)
    )
    scores = read_csv(result.folder / "eval.csv").pivot(index="step", columns="language").loss
    assert list(scores) == ["ar", "en"] and (scores.loc[60] < scores.loc[0] - 0.3).all()
    assert "Arabic held-out loss fell" in conclusion(result)
    assert any((result.folder / "tensorboard").iterdir()) and "loss.png" in result.outputs
    fill = pipeline("fill-mask", model=str(result.folder / "model"))
    name = type(fill.model).__name__
    score = fill("The city is one<mask> the oldest in the world.")[0]["score"]
    ours = read_csv(result.folder / "fills.csv").set_index("hidden").first_guess_probability["of"]
    assert name == "BertForMaskedLM" and float(score) == pytest.approx(ours, abs=1e-4)


def test_a_finished_model_is_kept_rescored_or_replaced_only_by_force(tiny, scoring, monkeypatch):
    first = run_pretraining(tiny)
    before = snapshot(tiny.folder)
    with monkeypatch.context() as patch:
        patch.setattr(run, "Training", None)
        assert run_pretraining(tiny.replace(micro_batch=2)) == first
        with pytest.raises(InputError, match="max_steps was 9 and is now 6.*force"):
            run_pretraining(tiny.replace(max_steps=6))
        assert snapshot(tiny.folder) == before
        scored = run_pretraining(tiny.replace(**scoring))
    assert scored.outputs["model/model.safetensors"] == first.outputs["model/model.safetensors"]
    assert list((tiny.folder / "checkpoints").glob("step-*"))
    assert not Path(tiny.run_dir, "set-aside").exists()
    assert "probe" in set(read_csv(tiny.folder / "downstream.csv").method)
    assert run_pretraining(tiny.replace(max_steps=6, force=True)).metrics["steps"] == 6
    assert not (tiny.folder / "downstream.csv").exists()


def test_a_bench_times_the_whole_model_and_touches_nothing_else(tiny, capsys):
    run_pretraining(tiny)
    before = snapshot(tiny.folder)
    run_pretraining(tiny.replace(bench=2, hidden_size=128, num_layers=8, chunks_per_step=2))
    row = read_csv(tiny.folder / "bench.csv").iloc[0]
    assert (row.parameters, row.ids) == (5_993_600, "bins") and row.peak_memory_gib > 0.1
    assert row.tokens_per_second == pytest.approx(2 * 2 * 32 / row.seconds)
    assert "10B tokens would take" in capsys.readouterr().out
    (tiny.folder / "bench.csv").unlink()
    assert snapshot(tiny.folder) == before


def test_a_bench_needs_no_bins_and_says_so(tiny, capsys):
    run_pretraining(tiny.replace(bench=1, bins={}, tokenizer_dir=""))
    assert "generated ids" in capsys.readouterr().out
    assert list(snapshot(Path(tiny.run_dir))) == [tiny.folder / "bench.csv"]


def odd_size(path):
    path.write_bytes(path.read_bytes()[:-1])


def large_id(path):
    path.write_bytes(path.read_bytes() + np.array([600], "<u2").tobytes())


def other_tokenizer(path):
    write_provenance(path.with_suffix(""), Provenance(path.stat().st_size // 2, "0" * 64))


@pytest.mark.parametrize(
    ("harm", "changes", "message"),
    [
        (odd_size, {}, r"ar\.bin: its size.*is odd"),
        (large_id, {}, r"ar\.bin: token .* has the id 600"),
        (other_tokenizer, {}, r"ar\.bin: it was made by another tokenizer"),
        (Path.unlink, {}, r"ar\.bin: no dataset"),
        (None, {"bin_tokens": {"ar": 5}}, r"ar\.bin: its size gives .* declares 5"),
        (None, {"holdout_chunks": 10**6, "sampling": "start"}, "No chunk is left to train on"),
        (None, {"chunks_per_step": 10**5}, "a step takes 100,000"),
        (None, {"micro_batch": 3}, "micro_batch 3 .* does not fit a step of 8"),
        (None, {"micro_batch": 4, "grad_accum": 4}, "a divisor of 8"),
        (None, {"share": 1.5}, "share"),
        (None, {"share": {"ar": 0, "en": 0}}, "share"),
        (None, {"share": {"ar": -1, "en": 2}}, "share"),
        (None, {"hidden_size": 100}, "multiple of 64"),
        (None, {"nproc": 3}, "does not divide among 3"),
        (None, {"device": "cuda:99"}, "needs GPU 99"),
        (None, {"tasks": ["nowhere.csv"]}, "nowhere.csv: no such file"),
        (None, {"task_options": {"epoch": 1}}, "Did you mean 'epochs'"),
        (None, {"recipy": "fast"}, "Did you mean 'recipe'"),
    ],
)
def test_bad_input_is_named_and_costs_nothing(tiny, tmp_path, harm, changes, message):
    path = Path(shutil.copy(tiny.bins["ar"][0], tmp_path))
    if harm:
        harm(path)
    (tiny.folder / "checkpoints").mkdir(parents=True)
    (tiny.folder / "checkpoints/earlier").write_text("whole")
    before = snapshot(tiny.folder)
    with pytest.raises(InputError, match=message):
        run_pretraining(tiny.replace(bins={**tiny.bins, "ar": path}, force=True, **changes))
    assert snapshot(tiny.folder) == before


def test_a_micro_batch_beyond_the_memory_names_one_that_fits(tiny, monkeypatch):
    monkeypatch.setattr(checks, "available_memory_gib", lambda: 4.0)
    large = tiny.replace(seq_len=2048, hidden_size=128, num_layers=8, chunks_per_step=128)
    with pytest.raises(InputError, match="Set micro_batch to 24 or less"):
        large.replace(micro_batch=128).check()


def test_max_minutes_measures_once_and_stores_the_steps(tiny, monkeypatch):
    settings = tiny.replace(max_minutes=0.005, save_steps=1000)
    first = run_pretraining(settings)
    plan = json.loads((tiny.folder / "checkpoints/plan.json").read_text())
    assert plan["steps"] == first.metrics["steps"] == len(read_csv(tiny.folder / "train.csv"))
    (tiny.folder / "manifest.json").unlink()
    shutil.rmtree(next((tiny.folder / "checkpoints").glob("step-*")))
    monkeypatch.setattr(run, "steps_within", None)
    again = run_pretraining(settings)
    assert again.outputs["model/model.safetensors"] == first.outputs["model/model.safetensors"]
