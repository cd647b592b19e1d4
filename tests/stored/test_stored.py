"""What earlier releases stored opens whole, stays done, and resumes. `make.py` wrote it."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from gguf import GGUFReader
from safetensors.torch import load_file

import nawah_lib
from nawah_lib import ngram
from nawah_lib.bins.tokens import open_tokens
from nawah_lib.pipeline.executed import run_status
from nawah_lib.runs.manifest import read_manifest

RELEASES = ("8de3197", "962b4d0")
ENTRIES = {
    "01_tokenizer": ("TokenizerSettings", "build_tokenizer"),
    "02_bins": ("BinsSettings", "build_bins"),
    "03_split": ("SplitSettings", "split_bins"),
    "04_pretrain": ("PretrainSettings", "run_pretraining"),
    "05_ngram": ("NGramSettings", "run_ablation"),
    "06_lora_probe": ("ProbeSettings", "run_lora_probe"),
    "07_tables": ("TablesSettings", "build_tables"),
}
FINISHED = [*(f"smoke/{stage}" for stage in ENTRIES), "memory/04_pretrain"]
UNFINISHED = [
    *("stopped/04_pretrain", "stopped-memory/04_pretrain"),
    *("stopped-ablation/05_ngram", "stopped-adapter/06_lora_probe"),
]
only_second = pytest.mark.parametrize("cases", RELEASES[1:], indirect=True)
with_vectors = pytest.mark.parametrize("cases", ["962b4d0-vectors"], indirect=True)


@pytest.fixture(params=RELEASES)
def cases(request, tmp_path, monkeypatch):
    """Unpack a release's project into the current folder, and return its `cases.json`."""
    with tarfile.open(Path(__file__).with_name(f"{request.param}.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NAWAH_ROOT", raising=False)
    # The archives were trained in float32 on a CPU. Training prefers bfloat16 and a GPU.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    return json.loads(Path("cases.json").read_text())


def in_each_release(names, *only_in_second):
    pairs = [(release, name) for release in RELEASES for name in names]
    pairs += [(RELEASES[1], name) for name in only_in_second]
    return pytest.mark.parametrize(("cases", "name"), pairs, indirect=["cases"])


def build(case):
    settings, entry = (getattr(nawah_lib, name) for name in ENTRIES[case["stage"]])
    options = {}
    if case["mask"]:
        options["method"] = nawah_lib.Method(mask=runpy.run_path("my_mask.py")["heavier_mask"])
    return entry(settings(**case["settings"]), **options)


def contents(folder):
    """Return the bytes of each file that a user sees; locks and records are hidden."""
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {p: p.read_bytes() for p in paths if not any(part[0] == "." for part in p.parts)}


def weights(path):
    if path.suffix == ".gguf":
        return {one.name: torch.tensor(one.data) for one in GGUFReader(path).tensors}
    # Attention ignores most of its keys' bias, so Adam moves that by magnified rounding errors.
    ignored = ("k_proj.bias", "self.key.bias")
    return {name: one for name, one in load_file(path).items() if not name.endswith(ignored)}


def assert_same_numbers(path, expected):
    """Processors round differently, but one step of training moves a weight far more than that."""
    if path.suffix == ".csv":
        ours, theirs = (pd.read_csv(one).drop(columns="seconds") for one in (path, expected))
        pd.testing.assert_frame_equal(ours[theirs.columns], theirs, rtol=1e-4)
        return
    torch.testing.assert_close(weights(path), weights(expected), rtol=1e-3, atol=5e-5)


def test_an_archive_holds_no_folder_of_the_machine_that_made_it(cases):
    folders = re.compile(rb"/(tmp|home|root|work|opt|Users)/")
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert files and [path for path in files if folders.search(path.read_bytes())] == []


@in_each_release(FINISHED, "mask/04_pretrain")
def test_a_finished_result_is_not_rebuilt_and_no_file_changes(cases, name):
    before = contents("outputs")
    assert build(cases["finished"][name]).metrics["headline"]
    after = contents("outputs")
    assert [path for path in before | after if before.get(path) != after.get(path)] == []


def test_every_stage_of_a_whole_run_is_done_and_is_reported(cases, nawah):
    states = {one.stage: (one.state, one.reasons) for one in run_status(Path("outputs/smoke"))}
    assert states == dict.fromkeys(ENTRIES, ("done", []))
    nawah("report", "outputs/smoke", "-o", "again.html")
    page = Path("again.html").read_text(encoding="utf-8")
    assert all(stage in page for stage in ENTRIES)


@in_each_release(UNFINISHED, "stopped-mask/04_pretrain")
def test_an_unfinished_run_resumes_to_the_released_weights(cases, name, capsys):
    folder, expected = Path("outputs", name), Path("expected", name)
    saved = [int(path.name[5:]) for path in folder.rglob("step-*")]
    # 8de3197 kept no checkpoint or chunk's loss in 05, so those runs are trained again.
    times = [json.loads(path.read_text())["seconds"] for path in folder.glob(".work/*/run-*.json")]
    build(cases["unfinished"][name])
    # A run that began again would end on the same weights, but would not say so or keep its times.
    if saved:
        steps = re.findall(r"step (\d+)", capsys.readouterr().out)
        assert int(steps[0]) == max(saved)
    if times:
        assert set(times) <= set(pd.read_csv(folder / "ablation.csv").seconds)
    files = [path for path in expected.rglob("*") if path.is_file()]
    assert files and read_manifest(folder)
    for path in files:
        assert_same_numbers(folder / path.relative_to(expected), path)
    assert not (folder.parent / "set-aside").exists()


@with_vectors
@pytest.mark.parametrize("run", ["embed", "taught"])
def test_a_model_that_copied_a_word_table_stays_done_and_keeps_its_vectors(cases, run, nawah):
    before, name = contents("outputs"), f"{run}/04_pretrain"
    vectors = build(cases["finished"][name]).embed(cases["texts"])
    assert np.allclose(vectors, cases["vectors"][name], atol=1e-5) and contents("outputs") == before
    assert {one.stage: one.state for one in run_status(Path("outputs", run))}[
        "04_pretrain"
    ] == "done"
    nawah("report", f"outputs/{run}", "-o", "again.html")


@with_vectors
@pytest.mark.parametrize("run", ["embed", "taught"])
def test_a_run_that_copied_a_word_table_resumes_with_vectors_from_its_layers(cases, run, capsys):
    result = build(cases["unfinished"][f"stopped-{run}/04_pretrain"])
    assert re.findall(r"step (\d+)", capsys.readouterr().out)[0] == "3"
    assert result.has_masked_head == (run == "embed")
    unbroken = torch.tensor(cases["vectors"][f"{run}/04_pretrain"])
    assert (result.embed(cases["texts"]) * unbroken).sum(1).min() > 0.9
    assert build(cases["unfinished"][f"stopped-{run}/04_pretrain"]) == result


def test_shards_and_a_merged_dataset_hold_the_tokens_of_their_source(cases, nawah):
    source = open_tokens("outputs/smoke/02_bins/en")
    for prefix in ("shards/split", "merged/en"):
        nawah("verify", prefix, "--tokenizer", "outputs/smoke/01_tokenizer/tokenizer")
        tokens = open_tokens(prefix)
        assert np.array_equal(tokens.read(0, len(tokens)), source.read(0, len(source)))


@pytest.mark.parametrize("folder", ["outputs/smoke/05_ngram", "memory-model"])
def test_a_model_with_a_memory_gives_the_released_logits(cases, folder):
    with torch.no_grad():
        logits = ngram.load_memory_model(folder)(input_ids=torch.arange(10, 22)[None]).logits
    expected = torch.tensor(json.loads(Path("expected/memory-logits.json").read_text()))
    torch.testing.assert_close(logits[0, :, :8], expected, rtol=1e-4, atol=1e-5)


@only_second
def test_a_sweep_keeps_its_runs(cases):
    case, before = cases["sweep"], contents("outputs/swept/sweep/runs")
    study = nawah_lib.sweep(nawah_lib.PretrainSettings(**case["settings"]), case["arms"], seeds=1)
    assert set(study.summary.arm) == set(case["arms"])
    assert before.items() <= contents("outputs/swept/sweep/runs").items()
    assert len(list(Path("outputs/swept").rglob("model.safetensors"))) == len(case["arms"])


@only_second
def test_classifiers_and_exports_give_the_released_predictions(cases, nawah):
    for number, folder in enumerate(cases["classifiers"]):
        nawah("predict", folder, "data/new.csv", "-o", f"{number}.csv")
        ours, theirs = pd.read_csv(f"{number}.csv"), pd.read_csv(f"expected/{folder}.csv")
        ours["prediction"] = ours.best_label  # That release named a rejected text's label too.
        # It truncated two of the texts to 16 tokens, which are now read whole, in windows.
        short = ours.windows == 1
        assert list(short) == [False, True, False, True]
        pd.testing.assert_frame_equal(ours[theirs.columns][short], theirs[short], atol=2e-3)


@only_second
def test_a_tagger_gives_the_released_logits(cases):
    from transformers import AutoModelForTokenClassification, AutoTokenizer

    folder, text, expected = cases["tagger"].values()
    inputs = AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt")
    with torch.no_grad():
        logits = AutoModelForTokenClassification.from_pretrained(folder)(**inputs).logits
    torch.testing.assert_close(logits[0], torch.tensor(expected), rtol=1e-4, atol=1e-5)
