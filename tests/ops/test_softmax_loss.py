"""The blockwise and the sampled softmax, against cross-entropy on whole logits."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from cas_lstm_plugins.ops import softmax_loss as module
from cas_lstm_plugins.ops.softmax_loss import OutputLayer, sampling_chances, softmax_loss


def random_layer(rows, symbols, width, dtype=torch.float64, scale=1.0):
    shapes = ((rows, width), (symbols, width), (symbols,))
    return OutputLayer(*((scale * torch.randn(shape, dtype=dtype)).requires_grad_() for shape in shapes))


def with_gradients(layer, loss, plain):
    return loss, plain, *torch.autograd.grad(3 * loss, [part for part in layer if part is not None])


def reference(layer, targets, smoothing=0.0):
    logits = F.linear(*layer)
    plain = F.cross_entropy(logits, targets, reduction="sum")
    if not smoothing:
        return with_gradients(layer, plain, plain)
    wanted = torch.full_like(logits, smoothing / (logits.size(1) - 1)).scatter(1, targets[:, None], 1 - smoothing)
    return with_gradients(layer, F.cross_entropy(logits, wanted, reduction="sum"), plain)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("is_sampled", [False, True], ids=["whole", "every symbol drawn"])
@pytest.mark.parametrize(
    ("rows", "symbols", "dtype", "scale", "has_bias"),
    [
        (1, 2, torch.float64, 1, True),
        (300, 37, torch.float64, 30, False),  # the targets' probabilities underflow
        (300, 256, torch.float32, 0.3, True),  # large enough for oneDNN
    ],
)
def test_losses_and_gradients_are_the_references(
    monkeypatch, rows, symbols, dtype, scale, has_bias, is_sampled, smoothing
):
    monkeypatch.setattr(module, "_LOGITS_AT_ONCE", 1)
    layer = random_layer(rows, symbols, 40, dtype, scale)
    layer = layer if has_bias else layer._replace(bias=None)
    targets = torch.randint(symbols, (rows,))
    found = softmax_loss(layer, targets, smoothing, torch.ones(symbols) if is_sampled else None)
    tolerance = 1e-9 if dtype == torch.float64 else 1e-4
    assert_close(with_gradients(layer, *found), reference(layer, targets, smoothing), rtol=tolerance, atol=tolerance)
    with torch.no_grad():
        assert_close(softmax_loss(layer, targets, smoothing), found)


@pytest.mark.parametrize("chances", [None, torch.ones(9)])
def test_an_excluded_symbol_spoils_nothing(chances):
    layer = random_layer(5, 9, 3)
    layer.bias.data[:2] = -torch.inf
    targets = torch.arange(2, 7)
    assert_close(with_gradients(layer, *softmax_loss(layer, targets, chances=chances)), reference(layer, targets))


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_the_mean_of_many_samples_is_near_the_whole_softmax(smoothing):
    layer = random_layer(20, 600, 4, scale=0.5)
    targets = torch.randint(600, (20,))
    chances = sampling_chances(1000 / torch.arange(1, 601), 200)
    draws = [with_gradients(layer, *softmax_loss(layer, targets, smoothing, chances)) for _ in range(400)]
    for found, expected in zip(zip(*draws, strict=True), reference(layer, targets, smoothing), strict=True):
        assert (torch.stack(found).mean(0) - expected).norm() < 0.03 * expected.norm()
    d_bias = draws[0][-1]
    assert 150 < d_bias.count_nonzero() < 270 and d_bias[targets].all()


@pytest.mark.parametrize("counts", [torch.zeros(50), 1e6 / torch.arange(1, 51) ** 3, torch.arange(50)])
def test_chances_add_up_to_the_sample_and_leave_no_symbol_out(counts):
    chances = sampling_chances(counts, 20)
    assert chances.sum().item() == pytest.approx(20, rel=1e-5)
    assert 0 < chances.min() <= chances.max() <= 1
    assert (chances[counts.argsort()].diff() >= 0).all()
