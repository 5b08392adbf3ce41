import pytest
import torch

from cas_lstm_plugins.ops.dropout import dropout


@pytest.mark.parametrize("rate", [0.01, 0.3, 0.9])
def test_each_element_is_dropped_independently_at_the_rate_and_the_mean_is_kept(rate):
    x = torch.ones(100_001, 4, requires_grad=True)
    y = dropout(x, rate, training=True)
    dropped = (y == 0).double()
    assert dropped.mean(0).tolist() == pytest.approx([rate] * 4, abs=0.005)
    assert (torch.corrcoef(dropped.t()) - torch.eye(4)).abs().max() < 0.015
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_follows_torchs_seed_and_edge_cases():
    x, draws = torch.randn(3, 7), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(dropout(x, 0.5, True))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    assert torch.equal(dropout(x, 0.5, False), x) and torch.equal(dropout(x, 0, True), x)
    assert not dropout(x, 1, True).any()
