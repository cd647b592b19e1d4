import pytest
import torch
from torch.nn.functional import cross_entropy, linear

from nawah_lib.training.blocked import IGNORE, blocked_cross_entropy, frozen_head_cross_entropy


@pytest.fixture
def case():
    torch.manual_seed(0)
    labels = torch.randint(50, (37,))
    labels[::5] = IGNORE
    return [torch.randn(shape, requires_grad=True) for shape in ((37, 16), (50, 16), (50,))], labels


@pytest.mark.parametrize("rows", [1, 8, 100])
@pytest.mark.parametrize("with_bias", [True, False])
def test_loss_and_gradients_equal_torchs(case, rows, with_bias):
    inputs, labels = case
    inputs = inputs if with_bias else inputs[:2]
    ours = 0.3 * blocked_cross_entropy(*inputs[:2], inputs[2] if with_bias else None, labels, rows)
    plain = 0.3 * cross_entropy(linear(*inputs), labels, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, inputs), torch.autograd.grad(plain, inputs)
    )


def test_a_head_that_needs_its_own_output_keeps_it():
    hidden, labels = torch.randn(5, 7, requires_grad=True), torch.tensor([0, 6, IGNORE, 2, 2])
    ours = frozen_head_cross_entropy(hidden, torch.tanh, labels, 2)
    theirs = torch.nn.functional.cross_entropy(hidden.tanh(), labels, reduction="sum")
    torch.testing.assert_close(*((x, *torch.autograd.grad(x, hidden)) for x in (ours, theirs)))


def test_a_frozen_head_passes_the_same_gradient(case):
    (hidden, weight, bias), labels = case
    ours = frozen_head_cross_entropy(hidden, lambda x: linear(x, weight, bias), labels, 8)
    plain = cross_entropy(linear(hidden, weight, bias), labels, reduction="sum")
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(
        torch.autograd.grad(ours, hidden), torch.autograd.grad(plain, hidden)
    )


def test_a_nan_is_not_hidden(case):
    (hidden, weight, bias), labels = case
    assert blocked_cross_entropy(hidden * torch.nan, weight, bias, labels).isnan()
