import json
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nawah_lib.bins.tokens import Tokens
from nawah_lib.pretrain import PretrainJob
from nawah_lib.runs.csvfile import read_csv
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.pretrain.data import make_data, open_bins
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.stage import run_pretraining
from nawah_lib.training.checkpoints import History, save_checkpoint
from nawah_lib.training.loop import train

KILLED_IN_A_SAVE = """
import json, os, signal, sys
from nawah_lib.pretrain import PretrainJob
from nawah_lib.stages.pretrain.job import make_job
from nawah_lib.stages.pretrain.settings import PretrainSettings
from nawah_lib.stages.pretrain.stage import run_pretraining

def die(self, folder):
    if "00006" in folder.name:
        os.kill(os.getpid(), signal.SIGKILL)

PretrainJob.save_extra = die
run_pretraining(PretrainSettings(**json.loads(sys.argv[1])))
"""


def outcome(settings):
    weights = load_file(settings.folder / "model/model.safetensors")
    log = read_csv(settings.folder / "train.csv")
    assert log.step.tolist() == list(range(1, 10)) and log.seconds.is_monotonic_increasing
    return weights, log.loss.tolist(), read_csv(settings.folder / "eval.csv").loss.tolist()


def unbroken(settings):
    settings = settings.replace(run_dir=f"{settings.run_dir}-unbroken")
    run_pretraining(settings)
    return outcome(settings)


@pytest.mark.release
def test_killed_in_a_save_the_same_call_ends_with_the_same_bits(tiny):
    command = [sys.executable, "-c", KILLED_IN_A_SAVE, json.dumps(tiny.model_dump())]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    assert not (tiny.folder / "manifest.json").exists()
    run_pretraining(tiny)
    torch.testing.assert_close(outcome(tiny), unbroken(tiny), rtol=0, atol=0)
    assert sorted(path.name for path in (tiny.folder / "checkpoints").iterdir()) == [
        "step-00000006",
        "step-00000009",
    ]


def test_dropout_resumes_exactly(tiny, interrupt):
    settings = tiny.replace(recipe="reference")
    interrupt(settings)
    run_pretraining(settings)
    torch.testing.assert_close(outcome(settings), unbroken(settings), rtol=0, atol=0)


def test_other_data_or_settings_do_not_resume_but_another_micro_batch_does(
    tiny, tmp_path, interrupt, capsys
):
    interrupt(tiny)
    with pytest.raises(InputError, match="seq_len was 32 and is now 16"):
        run_pretraining(tiny.replace(seq_len=16))
    edited = np.fromfile(tiny.bins["ar"][0], "<u2")
    edited[100] ^= 1
    edited.tofile(tmp_path / "edited.bin")
    with pytest.raises(InputError, match="input ar bins"):
        run_pretraining(tiny.replace(bins={**tiny.bins, "ar": tmp_path / "edited.bin"}))
    moved = shutil.copy(tiny.bins["ar"][0], tmp_path)
    run_pretraining(tiny.replace(micro_batch=2, bins={**tiny.bins, "ar": moved}))
    assert "Resuming from step 3" in capsys.readouterr().out
    # TensorBoard's own reader shows each step once, from the two runs' event files.
    board = EventAccumulator(str(tiny.folder / "tensorboard")).Reload()
    logged, log = board.Scalars("train/loss"), read_csv(tiny.folder / "train.csv")
    assert [one.step for one in logged] == log.step.tolist()
    assert [one.value for one in logged] == pytest.approx(log.loss.tolist())
    assert [one.step for one in board.Scalars("loss/ar")] == [0, 3, 6, 9]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("size", [200, 50_000], ids=["in the log", "in the weights"])
def test_a_full_disk_is_one_message(tiny, full_disk, size):
    with full_disk(size), pytest.raises(InputError, match="Free some space"):
        run_pretraining(tiny)


def test_step_38000_of_ten_billion_tokens_reads_nothing_that_came_before(
    tiny, tmp_path, monkeypatch
):
    bins = {language: tmp_path / f"{language}.bin" for language in ("ar", "en")}
    for path in bins.values():
        with path.open("wb") as file:
            file.truncate(10**10)
    shape = {"seq_len": 2048, "chunks_per_step": 128, "holdout_chunks": 2048}
    settings = tiny.replace(bins=bins, recipe="reference", sampling="start", **shape)
    data = make_data(settings, open_bins(settings))
    history = History([(step, 1.0, 1.0, 1.0) for step in range(1, 38_001)])
    save_checkpoint(tmp_path / "checkpoints", make_job(settings, data, 38_130), history, {})
    starts, read = [], Tokens.read
    monkeypatch.setattr(Tokens, "read", lambda self, a, n: starts.append(a) or read(self, a, n))
    monkeypatch.setattr(PretrainJob, "loss", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(make_job(settings, data, 38_130), checkpoints=tmp_path / "checkpoints")
    each = 5 * 10**9 // 2048
    order = np.random.default_rng(1234).permutation(2 * each)
    assert starts == (order[38_000 * 128 : 38_001 * 128] % each * 2048).tolist()


def test_two_processes_resume_from_one_and_match_it(tiny, interrupt):
    # With the same micro-batch, even the dropout is the same. They share masking and scoring.
    options = {"recipe_options": {"mask_version": 2}, "holdout_chunks": 200}
    settings = tiny.replace(recipe="reference", micro_batch=2, **options)
    interrupt(settings)
    run_pretraining(settings.replace(nproc=2))
    torch.testing.assert_close(outcome(settings), unbroken(settings), rtol=1e-4, atol=1e-5)


@pytest.mark.release
def test_torchrun_on_two_nodes_matches_one_process(tiny, monkeypatch):
    settings = tiny.replace(precision="fp32")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    values = settings.model_dump(exclude_defaults=True)
    parameters = [
        part for name, value in values.items() for part in ("-p", name, json.dumps(value))
    ]
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    nodes = [
        subprocess.Popen(
            [*launch, f"--node-rank={rank}", "-m", "nawah_lib", "pretrain", *parameters]
        )
        for rank in range(2)
    ]
    try:
        assert [node.wait(240) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    (weights, *losses), (expected, *expected_losses) = outcome(settings), unbroken(settings)
    torch.testing.assert_close(losses, expected_losses, rtol=1e-3, atol=0)
    # Muon iterates in bfloat16, and Adam blows up gradients that are only rounding error.
    for name in (name for name in weights if "key.bias" not in name):
        torch.testing.assert_close(weights[name], expected[name], rtol=0, atol=1e-3)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_match_one(tiny):
    settings = tiny.replace(device="cuda", precision="fp32")
    run_pretraining(settings.replace(nproc=2))
    torch.testing.assert_close(outcome(settings)[1:], unbroken(settings)[1:], rtol=1e-2, atol=0)
