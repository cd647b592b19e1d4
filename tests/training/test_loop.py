import json
import pickle
import signal
from functools import partial

import pytest
import torch

from nawah_lib.runs.errors import InputError
from nawah_lib.training import checkpoints, processes, world
from nawah_lib.training import loop as budget
from nawah_lib.training.dry_step import dry_step
from nawah_lib.training.job import Job
from nawah_lib.training.loop import train
from nawah_lib.training.optimizers import Muon, adamw


class Toy(Job):
    def __init__(self, fail_at=None, failure=KeyboardInterrupt):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Dropout(0.3), torch.nn.Linear(8, 4))
        super().__init__(model, [adamw([model[1].bias], 0.1), Muon([model[1].weight], 0.1)], 10)
        self.fail_at, self.failure, self.prepared = fail_at, failure, []

    def prepare(self, step):
        self.prepared.append(step)
        x = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(step))
        if step == self.fail_at:
            if self.failure is not None:
                raise self.failure
            x[0] = torch.nan
        return [{"x": part} for part in x]

    def loss(self, batch):
        return (self.model(batch["x"]) - 1).square().mean()

    def rate(self, step):
        return 1 - step / 10

    def evaluate(self):
        return [{"loss": self.loss({"x": torch.ones(8)}).item()}]


def run(job, folder, **options):
    history = train(job, checkpoints=folder, save_steps=3, eval_steps=2, **options)
    return [row[:3] for row in history.steps], history.evaluations, job.model[1].weight.tolist()


@pytest.fixture
def stopped(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Toy(fail_at=8), tmp_path, identity={"rate": 1})
    return tmp_path


def test_a_resumed_run_equals_an_unbroken_one(stopped):
    job = Toy()
    assert run(job, stopped, identity={"rate": 1}) == run(Toy(), None)
    assert job.prepared == [6, 7, 8, 9]
    assert sorted(path.name for path in stopped.iterdir()) == ["step-00000009", "step-00000010"]


@pytest.mark.parametrize("name", ["state.safetensors", "checkpoint.json"])
@pytest.mark.parametrize("harm", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(stopped, name, harm, capsys):
    path = stopped / "step-00000006" / name
    data = bytearray(path.read_bytes())
    data[-40] ^= 1
    path.unlink()
    if harm != "delete":
        path.write_bytes(data if harm == "flip" else data[:50])
    job = Toy()
    assert run(job, stopped, identity={"rate": 1}) == run(Toy(), None)
    assert job.prepared[0] == 3 and "step-00000006 is damaged" in capsys.readouterr().err


def test_a_save_that_stops_half_way_is_never_taken_for_a_checkpoint(stopped, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoints, "write_json", lambda *_: 1 / 0)
        run(Toy(), stopped, identity={"rate": 1})
    assert checkpoints.find_checkpoint(stopped, {"rate": 1}).name == "step-00000006"


def test_another_run_is_refused_by_name_unless_forced(stopped):
    with pytest.raises(InputError, match="rate was 1 and is now 2"):
        run(Toy(), stopped, identity={"rate": 2})
    job = Toy()
    run(job, stopped, identity={"rate": 2}, force=True)
    assert job.prepared[0] == 0 and (stopped / "set-aside/step-00000006").is_dir()


def test_a_later_format_is_refused_and_left_alone(stopped):
    path = stopped / "step-00000006/checkpoint.json"
    path.write_text(json.dumps({"format_version": checkpoints.FORMAT_VERSION + 1}))
    with pytest.raises(InputError, match="Upgrade"):
        run(Toy(), stopped, identity={"rate": 1})
    assert path.exists()


def test_a_loss_that_is_not_finite_stops_and_keeps_the_good_checkpoint(tmp_path):
    with pytest.raises(InputError, match="loss is nan at step 6"):
        run(Toy(fail_at=5, failure=None), tmp_path)
    assert run(Toy(), tmp_path) == run(Toy(), None)


class Averaging(Toy):
    """Keeps a moving average of its weights, and a count."""

    def step(self, step):
        numbers, weight = super().step(step), self.model[1].weight.detach()
        self.state["mean"] = 0.9 * self.state.get("mean", 0) + 0.1 * weight
        self.state["steps"] = [*self.state.get("steps", []), step]
        return numbers


def test_a_jobs_state_is_saved_with_its_checkpoints(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        run(Averaging(fail_at=8), tmp_path)
    resumed, whole = Averaging(), Averaging()
    assert run(resumed, tmp_path) == run(whole, None) and resumed.prepared[0] == 6
    assert resumed.state["mean"].equal(whole.state["mean"])
    assert resumed.state["steps"] == list(range(10))


def test_state_that_cannot_be_saved_is_refused_at_the_first_step(tmp_path):
    (job := Toy()).state["teacher"] = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="job.state/teacher"):
        run(job, tmp_path)
    assert job.prepared == [0]


def test_an_old_checkpoint_that_holds_a_users_file_is_set_aside(stopped):
    (stopped / "step-00000003/why.txt").write_text("mine")
    run(Toy(), stopped, identity={"rate": 1})
    assert (stopped / "set-aside/step-00000003/why.txt").read_text() == "mine"


@pytest.mark.release
def test_a_worker_that_is_killed_ends_the_run():
    task = pickle.dumps(partial(signal.raise_signal, signal.SIGKILL))
    with pytest.raises(InputError, match="Process 1 .* SIGKILL"), processes.workers(2, task):
        world.gather(None)


def test_out_of_memory_gives_the_jobs_advice():
    with pytest.raises(InputError, match="Out of memory on cpu. Use a smaller micro-batch"):
        run(Toy(fail_at=0, failure=torch.OutOfMemoryError()), None)


def test_a_budget_weighs_each_kind_of_step_by_its_share(monkeypatch):
    job = Toy()
    clock = lambda: sum(1 / 64 if step < 8 else 6 / 64 for step in job.prepared)  # noqa: E731
    monkeypatch.setattr(budget, "time", type("Clock", (), {"perf_counter": clock}))
    assert budget.steps_within(job, 10.01, lambda step: step < 8) == 320


def test_a_dry_step_has_the_gradients_norm_before_clipping():
    job = Toy()
    job.model.eval()
    sum(map(job.loss, job.prepare(0))).backward()
    norm = torch.cat([p.grad.flatten() for p in job.model.parameters()]).norm().item()
    assert norm > job.clip and dry_step(Toy)["grad_norm"] == pytest.approx(norm)
