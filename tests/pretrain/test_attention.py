import pytest
import torch

from nawah_lib.pretrain import attention


def plain(query, key, value):
    scores = torch.einsum("bqhd,bkhd->bhqk", query.double(), key.double()) / 8
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), value.double())


@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "heads", "scale"),
    [(1, 1, 64, 1, 1), (3, 37, 128, 2, 1), (2, 130, 320, 3, 1), (1, 64, 64, 2, 6)],
)
def test_bfloat16_attention_equals_the_formula(
    native, batch, queries, keys, heads, scale, monkeypatch
):
    if not native:
        monkeypatch.setattr(attention, "native_kernel", lambda: None)
    elif attention.native_kernel() is None:
        pytest.skip("needs AVX512-BF16 and a C compiler")
    torch.manual_seed(0)
    query = (scale * torch.randn(batch, queries, heads, 64)).bfloat16().requires_grad_()
    both = (scale * torch.randn(batch, keys, 2, heads, 64)).bfloat16().requires_grad_()
    slope = torch.randn_like(query)
    results = []
    for function in (attention.attend, plain):
        out = function(query, *both.unbind(2))
        results.append([out, *torch.autograd.grad(out, (query, both), slope.to(out.dtype))])
    for ours, expected in zip(*results, strict=True):
        assert (ours.double() - expected).norm() < 0.015 * expected.double().norm()


def test_without_a_compiler_there_is_no_kernel_and_no_error(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert attention.native_kernel.__wrapped__() is None


def test_recomputed_dropout_has_the_gradient_of_its_own_forward_pass(monkeypatch):
    monkeypatch.setattr(attention, "_KEPT_SCORES", 0)

    def attend(tensor):
        torch.manual_seed(0)
        return attention.attend(tensor, tensor, tensor, 0.5)

    assert torch.autograd.gradcheck(attend, torch.randn(2, 3, 1, 4).double().requires_grad_())
