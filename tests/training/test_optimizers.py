import pytest
import torch
from transformers import get_cosine_schedule_with_warmup

from nawah_lib.training import optimizers
from nawah_lib.training.schedules import warmup_cosine, warmup_hold_decay


@pytest.mark.parametrize("bf16", [True, False])
def test_muon_moves_weights_as_torchs_does(bf16, monkeypatch):
    monkeypatch.setattr(optimizers, "has_bf16", lambda _: bf16)
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in ((16, 48), (16, 48), (48, 16))]
    ours, theirs = ([torch.nn.Parameter(w.clone()) for w in start] for _ in range(2))
    pair = optimizers.Muon(ours, 0.02, 0.1), torch.optim.Muon(theirs, 0.02, 0.1)
    for _ in range(4):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        for optimizer in pair:
            optimizer.step()
    for first, a, b in zip(start, ours, theirs, strict=True):
        assert (a - b).norm() < 0.03 * (b - first).norm()


@pytest.mark.parametrize(
    ("processor", "onednn", "dtype"),
    [(True, True, torch.bfloat16), (True, False, torch.float32), (False, True, torch.float32)],
)
def test_muon_iterates_in_bf16_only_if_torch_can_use_it(processor, onednn, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: processor)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: onednn)
    assert optimizers.orthogonalise(torch.ones(1, 2, 4)).dtype == dtype


def test_the_cosine_is_that_of_transformers():
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    theirs = get_cosine_schedule_with_warmup(optimizer, 2000, 38_130).lr_lambdas[0]
    for step in (0, 1, 1999, 2000, 2001, 20_000, 38_129):
        assert warmup_cosine(step, 38_130, 2000) == pytest.approx(theirs(step))


def test_the_held_rate_rises_holds_and_falls():
    rates = [warmup_hold_decay(step, 10, 1, 0.4) for step in range(10)]
    assert rates == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
