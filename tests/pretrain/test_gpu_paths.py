"""What GPUs and several processes need, as far as a CPU can show it."""

import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nawah_lib import Method, mask_tokens, masked_loss, run_pretraining
from nawah_lib.pretrain import heldout
from nawah_lib.pretrain import job as pretrain_job
from nawah_lib.runs.errors import InputError
from nawah_lib.stages.pretrain import job as stage_job
from nawah_lib.stages.pretrain import launch
from nawah_lib.training import devices, world
from nawah_lib.training.loop import Stepper, train
from tests.pretrain.test_job import EXACT, job_for, needs_gpu
from tests.pretrain.test_resume import outcome, unbroken

BY_CHUNK = replace(EXACT, mask_version=2)


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_rank_reads_and_masks_only_its_share_of_the_same_step(ranks, tiny, monkeypatch):
    job, masked, opened = job_for(tiny, BY_CHUNK, micro_batch=2), [], []
    whole, open_file, read = job.prepare(3), Path.open, job.data.stream.read
    job.method = Method(mask=lambda ids, *rest: masked.append(len(ids)) or mask_tokens(ids, *rest))
    monkeypatch.setattr(job.data.stream, "read", lambda ids: masked.append(len(ids)) or read(ids))
    monkeypatch.setattr(Path, "open", lambda path, *a: opened.append(path) or open_file(path, *a))
    monkeypatch.setattr(world, "size", lambda: ranks)
    for rank in range(ranks):
        monkeypatch.setattr(world, "rank", lambda rank=rank: rank)
        masked.clear(), opened.clear()
        share = job.prepare_share(3)
        assert list(share) == list(range(rank, 4, ranks))
        assert sum(masked) == 2 * 8 // ranks and len(opened) == len(set(opened)) > 0
        for place, batch in share.items():
            assert all(torch.equal(batch[key], whole[place][key]) for key in ("ids", "labels"))


def test_short_chunks_keep_the_masks_of_version_1(tiny):
    job = job_for(tiny)
    rng = np.random.default_rng([tiny.seed, 1, 3])
    expected, _ = mask_tokens(job.data.batch(3), 0.3, job.data.vocabulary, rng)
    assert np.array_equal(job.prepare(3)[0]["ids"], expected)
    assert job_for(tiny, seq_len=1024, holdout_chunks=0).mask_version == 2


def test_a_checkpoint_resumes_with_its_own_masks(tiny, interrupt, monkeypatch):
    monkeypatch.setattr("nawah_lib.stages.pretrain.stage.dry_step", lambda *_: {})
    expected = unbroken(tiny)
    interrupt(tiny)
    # As in a release that had only version 1, and no dry step
    monkeypatch.setattr(pretrain_job, "_LONG_CHUNK", 32)
    assert run_pretraining(tiny).metrics["mask_version"] == 1
    torch.testing.assert_close(outcome(tiny), expected, rtol=0, atol=0)
    fresh = tiny.replace(run_dir=f"{tiny.run_dir}-fresh")
    interrupt(fresh)
    assert run_pretraining(fresh).metrics["mask_version"] == 2
    assert outcome(fresh)[1] != expected[1]


def test_a_gpu_scores_in_large_batches_with_the_same_result(tiny):
    job, sizes, scores = job_for(tiny), [], []
    tokens = job.data.stream.read(job.data.stream.training[:200])
    for kind in ("cpu", "cuda"):
        predict = lambda ids, labels: sizes.append(len(ids)) or job.logits(ids, labels)  # noqa: E731
        score = heldout.masked_score(predict, tokens, job.data.vocabulary, None, torch.device(kind))
        scores.append(score["loss"])
    assert sizes == [48, 48, 48, 48, 8, 200]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


@pytest.mark.release
def test_a_worker_that_raises_ends_the_run_with_its_error(tiny):
    def loss(model, batch):
        if world.rank():
            raise ZeroDivisionError("only in the second process")
        time.sleep(600 * (world.size() > 1))  # As if it waited for NCCL, which does not notice
        return masked_loss(model, batch)

    with pytest.raises(InputError, match=r"(?s)Process 1 failed.*only in the second process"):
        run_pretraining(tiny.replace(nproc=2), Method(loss=loss))


DEAF_RANK_0 = """
import signal, time, types
from pathlib import Path
from nawah_lib.training import processes
processes._GRACE = 0.1
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
with processes._watching([types.SimpleNamespace(exitcode=3, kill=int)], Path()):
    time.sleep(600)
"""


@pytest.mark.release
def test_a_rank_0_that_cannot_be_interrupted_ends_all_the_same():
    done = subprocess.run([sys.executable, "-c", DEAF_RANK_0], capture_output=True, timeout=120)
    assert done.returncode == 1 and b"Process 1" in done.stderr


def test_without_pythons_headers_auto_warns_and_runs_eagerly(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(devices, "find_spec", lambda name: True)
    monkeypatch.setattr(devices.sysconfig, "get_path", lambda name: tmp_path)
    assert not stage_job._compiles(tiny, 10**7, "cuda")
    assert "python3-dev" in capsys.readouterr().err
    (tmp_path / "Python.h").touch()
    assert stage_job._compiles(tiny, 10**7, "cuda")


@pytest.mark.parametrize(("build", "cause"), [("13.0", "its driver"), (None, "has no CUDA")])
def test_a_gpu_that_torch_cannot_use_stops_the_run(build, cause, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices.choose_device("auto").type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(InputError, match=f"{cause}.*set device to cpu"):
        run_pretraining(tiny.replace(device="auto"))
    assert devices.choose_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device("auto").type == "cpu"


@pytest.mark.parametrize("recipe", ["fast", "embed"])
def test_a_long_run_says_its_duration_first_and_is_otherwise_the_same(
    recipe, tiny, monkeypatch, capsys
):
    expected = unbroken(tiny := tiny.replace(recipe=recipe))
    assert "expect about" not in capsys.readouterr().out
    monkeypatch.setattr(launch, "_LONG_RUN_TOKENS", 1)
    run_pretraining(tiny)
    printed = capsys.readouterr().out
    assert printed.index("for all 9 steps") < printed.index("Held-out loss at step 0")
    torch.testing.assert_close(outcome(tiny), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("precision", "allowed"), [("fp32", False), ("auto", True)])
def test_fp32_turns_tf32_off_and_the_setting_is_given_back(precision, allowed, tiny):
    with devices.allowing_tf32(not allowed):
        with Stepper(job_for(tiny, precision=precision)):
            assert torch.backends.cuda.matmul.allow_tf32 is allowed
        assert torch.backends.cuda.matmul.allow_tf32 is not allowed


def test_the_whole_loss_is_one_graph_of_fixed_shapes_and_trains_alike(tiny, monkeypatch):
    settings, graphs, compile_ = tiny.replace(micro_batch=4, precision="fp32"), [], torch.compile

    def counting(function, mode=None, **options):
        backend = lambda graph, _: graphs.append(mode) or graph  # noqa: E731
        return compile_(function, backend=backend, fullgraph=True, **options)

    monkeypatch.setattr(torch, "compile", counting)
    monkeypatch.setattr(pretrain_job, "_FUSING_DEVICES", ("cpu",))
    losses = []
    for compiled in (False, True):
        with Stepper(job := job_for(settings, compile=compiled)) as stepper:
            job.model.train()
            losses.append([stepper.run(step).item() for step in range(4)])
    assert graphs == ["reduce-overhead"] and job.graphed
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_each_job_of_a_sweep_is_compiled(tiny, monkeypatch):
    graphs, compile_ = [], torch.compile
    backend = lambda graph, _: graphs.append(1) or graph  # noqa: E731
    monkeypatch.setattr(torch, "compile", lambda one, **_: compile_(one, backend=backend))
    with torch._dynamo.config.patch(recompile_limit=1):
        for layers in (1, 2):
            graphs.clear()
            job = job_for(tiny, compile=True, num_layers=layers)
            job.model.train()
            job.loss(job.prepare(0)[0])
            assert graphs


def test_on_a_gpu_only_masked_chunks_use_cudnn_attention(tiny, monkeypatch):
    job, enabled, seen = job_for(tiny), torch.backends.cuda.cudnn_sdp_enabled, []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_try_a_kernel", int)
    job.network.bert.embeddings.LayerNorm.register_forward_hook(lambda *_: seen.append(enabled()))
    with devices.fixed_shapes():  # It restores the setting afterwards.
        assert devices.choose_device("auto").type == "cuda" and not enabled()
        job.loss(job.prepare(0)[0])
        assert seen == [True] and not enabled()


@pytest.mark.parametrize(("read_ahead", "seconds"), [(False, 100 + 8 * 20 + 3), (True, 8 * 20 + 3)])
def test_the_forecast_counts_the_preparation_and_the_update_once(
    read_ahead, seconds, tiny, monkeypatch
):
    job, clock = job_for(tiny, chunks_per_step=8, micro_batch=1), []
    prepare, loss = job.prepare_share, job.loss
    job.prepare_share = lambda step: clock.append(100) or prepare(step)
    job.loss = lambda batch: clock.append(20) or loss(batch)
    job.optimizers[0].register_step_post_hook(lambda *_: clock.append(3))
    with Stepper(job, read_ahead) as stepper, monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: sum(clock))
        assert stepper.forecast() == seconds


def test_the_forecast_weighs_each_kind_of_step_and_takes_only_the_first(tiny, monkeypatch):
    job, clock, taken = job_for(tiny, chunks_per_step=8, micro_batch=1), [], set()
    prepare, loss, step, late = job.prepare, job.loss, job.step, job.steps * 3 // 4
    job.prepare = lambda n: [one | {"cost": 10 if n < late else 50} for one in prepare(n)]
    job.loss = lambda batch: clock.append(batch["cost"]) or loss(batch)
    job.step = lambda n: taken.add(n) or step(n)
    with Stepper(job) as stepper, monkeypatch.context() as patch:
        patch.setattr("time.perf_counter", lambda: sum(clock))
        seconds = job.steps * stepper.forecast(lambda n: n < late)
    assert seconds == pytest.approx(8 * (10 * late + 50 * (job.steps - late))) and taken == {0}


@needs_gpu
def test_cuda_graphs_accumulate_the_gradients_of_eager_steps(tiny):
    settings = tiny.replace(device="cuda", hidden_size=128, micro_batch=2, precision="fp32")
    eager, graphed = (train(job_for(settings, compile=on)).steps for on in (False, True))
    assert [row[1] for row in graphed[:20]] == pytest.approx([r[1] for r in eager[:20]], rel=1e-2)
