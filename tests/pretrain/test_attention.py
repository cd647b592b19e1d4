import pytest
import torch

from nawah_lib.pretrain import attention


def plain(query, key, value):
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) / 8
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), value.double())


@pytest.mark.parametrize("kernel", ["keeps its weights", "recomputes them", "torch's"])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.015), (torch.float32, 2e-5)])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "scale"),
    [(1, 1, 64, 1, 1), (3, 37, 128, 2, 1), (2, 130, 320, 3, 1), (1, 64, 64, 2, 6)],
)
def test_attention_equals_the_formula(
    kernel, dtype, error, batch, queries, keys, heads, scale, monkeypatch
):
    if kernel == "recomputes them":
        monkeypatch.setattr(attention, "_KEPT_SCORES", 0)
    if kernel == "torch's":
        monkeypatch.setattr(attention, "native_kernel", lambda dtype: None)
    elif attention.native_kernel(dtype) is None:
        pytest.skip("needs a processor with this type, and a C compiler")
    torch.manual_seed(0)
    query = (scale * torch.randn(batch, queries, heads, 64)).to(dtype).requires_grad_()
    both = (scale * torch.randn(batch, keys, 2, heads, 64)).to(dtype).requires_grad_()
    slope = torch.randn_like(query)
    results = []
    for function in (attention.attend, plain):
        out = function(query, *both.unbind(2))
        results.append([out, *torch.autograd.grad(out, (query, both), slope.to(out.dtype))])
    for ours, expected in zip(*results, strict=True):
        assert (ours.double() - expected).norm() < error * expected.double().norm()


def test_a_nan_is_not_hidden():
    query, key, value = torch.randn(3, 1, 64, 1, 64)
    key[0, 5] = torch.nan
    assert attention.attend(query, key, value).isnan().all()


def test_without_a_compiler_there_is_no_kernel_and_no_error(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert attention.native_kernel.__wrapped__(torch.float32) is None


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_every_vector_width_gives_the_same_and_is_compiled_once(lanes, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if attention.build_kernel(f"-O1 -DLANES={lanes}") is None:
        pytest.skip("needs a C compiler with OpenMP")
    monkeypatch.setattr(attention.subprocess, "run", None)
    cached = attention.build_kernel(f"-O1 -DLANES={lanes}")
    monkeypatch.setattr(attention, "native_kernel", lambda dtype: cached)
    torch.manual_seed(0)
    inputs = [(3 * torch.randn(2, size, 2, 64)).requires_grad_() for size in (70, 128, 128)]
    outputs = [function(*inputs) for function in (attention.attend, plain)]
    assert "Native" in outputs[0].grad_fn.name()
    ours, theirs = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs)
    for one, expected in zip(ours, theirs, strict=True):
        assert (one.double() - expected).norm() < 1e-5 * expected.norm()


def test_recomputed_dropout_has_the_gradient_of_its_own_forward_pass(monkeypatch):
    monkeypatch.setattr(attention, "_KEPT_SCORES", 0)

    def attend(tensor):
        torch.manual_seed(0)
        return attention.attend(tensor, tensor, tensor, 0.5)

    assert torch.autograd.gradcheck(attend, torch.randn(2, 3, 1, 4).double().requires_grad_())
