import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cas_lstm_plugins.ops import linear as products
from cas_lstm_plugins.ops.linear import linear, stepwise_linear


def parameters(n_out, n_in, transposed=False):
    weight = torch.randn(n_in, n_out).t() if transposed else torch.randn(n_out, n_in)
    return (weight / n_in**0.5).requires_grad_(), torch.randn(n_out, requires_grad=True)


@pytest.mark.parametrize(("n_out", "n_in"), [(3, 2), (501, 63), (63, 501)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("with_bias", [False, True])
def test_linear_matches_torch(n_out, n_in, transposed, with_bias):
    x = torch.randn(9, 11, n_in).transpose(0, 1).requires_grad_()
    inputs = (x, *parameters(n_out, n_in, transposed)[: 1 + with_bias])
    d_y = torch.randn(11, 9, n_out)
    results = [(y, *torch.autograd.grad(y, inputs, d_y)) for y in (linear(*inputs), F.linear(*inputs))]
    assert_close(*results, rtol=1e-4, atol=1e-4)


def test_stepwise_gradients_survive_unused_steps_and_repeated_backward():
    weight, bias = parameters(200, 200)
    x = torch.randn(33, 200, requires_grad=True)

    def gradients(step):
        outputs = [x]
        for _ in range(4):
            outputs.append(torch.tanh(step(outputs[-1])))
        torch.autograd.grad(outputs[4].sum(), x, retain_graph=True)
        return torch.autograd.grad(outputs[2].square().sum(), (x, weight, bias))

    expected = gradients(lambda rows: F.linear(rows, weight, bias))
    assert_close(gradients(stepwise_linear(weight, bias, steps=6, rows=33)), expected, rtol=1e-4, atol=1e-4)


def test_onednn_is_dropped_when_it_gives_a_wrong_product(monkeypatch):
    monkeypatch.setattr(products, "_onednn_linear", lambda x, weight, bias: x.new_zeros(len(x), len(weight)))
    products._onednn_works.cache_clear()
    try:
        x, weight = torch.randn(200, 200), torch.randn(200, 200)
        assert_close(products.product(x, weight), x @ weight.t())
    finally:
        products._onednn_works.cache_clear()
