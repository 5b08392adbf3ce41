import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence
from torch.testing import assert_close

from cas_lstm_plugins import UserError
from cas_lstm_plugins.nn import MogrifierLSTM
from cas_lstm_plugins.nn.softmaxes import Softmaxes
from cas_lstm_plugins.ops.backends import BACKENDS


def as_torch_cell(layer):
    cell = torch.nn.LSTMCell(len(layer.input_weight), layer.hidden_size, dtype=torch.float64)
    weights = {"weight_ih": layer.input_weight.t(), "weight_hh": layer.hidden_weight.t()}
    cell.load_state_dict(weights | {"bias_ih": layer.bias, "bias_hh": 0 * layer.bias})
    return cell


@pytest.mark.parametrize("backend", BACKENDS)
def test_zero_rounds_are_torchs_lstm(backend):
    ours, theirs = MogrifierLSTM(3, 5, 2, rounds=0, backend=backend).double(), torch.nn.LSTM(3, 5, 2).double()
    cells = map(as_torch_cell, ours.directions[0].layers)
    theirs.load_state_dict({f"{name}_l{n}": w for n, cell in enumerate(cells) for name, w in cell.state_dict().items()})
    x, *state = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(6, 4, 3), *[(2, 4, 5)] * 2])
    results = [module(x, tuple(state)) for module in (ours, theirs)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(y.sin().sum() + c.sum(), [x, *state]) for y, (_, c) in results))


@pytest.mark.parametrize("variant", ["zigzag", "no-zigzag", "mlstm"])
def test_rounds_then_torchs_cell(variant):
    """Each round has its own weights, and the cell reads what they made. Only the cell's result is carried on."""
    rnn = MogrifierLSTM(3, 5, rounds=3, rank=2, variant=variant).double()
    layer, inputs = rnn.directions[0].layers[0], torch.randn(4, 2, 3, dtype=torch.float64)
    for one in layer.rounds if variant != "mlstm" else ():
        torch.nn.init.normal_(one.bias)

    def gate(z, source):
        return 2 * torch.sigmoid(
            source @ (layer.rounds[z].matrices[0] @ layer.rounds[z].matrices[1]) + layer.rounds[z].bias
        )

    h = c = torch.zeros(2, 5, dtype=torch.float64)
    for x, output in zip(inputs, rnn(inputs)[0], strict=True):
        if variant == "zigzag":
            x = gate(0, h) * x
            h = gate(1, x) * h
            x = gate(2, h) * x
        elif variant == "no-zigzag":
            x, h = gate(0, h) * gate(2, h) * x, gate(1, x) * h
        else:
            h = (h @ layer.rounds[0].matrices[0]) * (x @ layer.rounds[1].matrices[0])
        h, c = as_torch_cell(layer)(x, (h, c))
        assert_close(output, h)


def test_packed_and_batch_first_equal_each_sequence_alone():
    rnn = MogrifierLSTM(3, 4, 2, batch_first=True, bidirectional=True, rank=2, cell="cas", cap_input_gate=True).double()
    sequences = [torch.randn(length, 3, dtype=torch.float64) for length in (2, 5, 1)]
    output, (h_n, c_n) = rnn(pack_sequence(sequences, enforce_sorted=False))
    for b, (x, rows) in enumerate(zip(sequences, pad_packed_sequence(output, batch_first=True)[0], strict=True)):
        assert_close((rows[None, : len(x)], (h_n[:, b : b + 1], c_n[:, b : b + 1])), rnn(x[None]))


def test_state_dropout_keeps_one_mask_for_a_sequence():
    rnn = MogrifierLSTM(2, 200, rounds=2, rank=3, state_dropout=0.3)
    x = torch.randn(9, 1, 2)
    rnn(x)[0].sum().backward()
    # A unit that is dropped at every step is never read, so its rows of the weights get no gradient.
    layer = rnn.directions[0].layers[0]
    unread = [weight.grad.abs().sum(1) == 0 for weight in (layer.hidden_weight, layer.rounds[0].matrices[0])]
    assert torch.equal(*unread) and 40 < unread[0].sum() < 80
    assert not torch.equal(*rnn(x.expand(9, 2, 2))[0].unbind(1))
    assert torch.equal(rnn.eval()(x)[0], rnn(x)[0])


def test_starting_weights_are_the_papers():
    rnn = MogrifierLSTM(300, 200, rank=50)
    rnn.reset_parameters()
    layer, cut = rnn.directions[0].layers[0], 0.8796  # the deviation of a unit normal that is cut at 2
    scales = [(layer.input_weight, (1.3 / 300) ** 0.5), (layer.hidden_weight, (1.3 / 200) ** 0.5)]
    scales += [
        (matrix, (fan_in * 50) ** -0.25) for z, fan_in in ((0, 200), (1, 300)) for matrix in layer.rounds[z].matrices
    ]
    for weight, scale in scales:
        assert weight.std().item() == pytest.approx(cut * scale, rel=0.03) and weight.abs().max() <= 2 * scale + 1e-6
    assert_close(layer.bias.view(4, -1).mean(1), torch.tensor([0.0, 1, 0, 0]), atol=0.03, rtol=0)
    assert not layer.rounds[0].bias.any()


def test_autocast_stays_close_and_trains_every_weight():
    rnn, x = MogrifierLSTM(8, 8, 2, rank=3), torch.randn(5, 3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        output = rnn(x)[0]
    output.sum().backward()
    assert_close(output, rnn(x)[0], atol=0.03, rtol=0)
    assert all(weight.grad.abs().sum() > 0 for weight in rnn.parameters())


@pytest.mark.parametrize("options", [{"rounds": -1}, {"variant": "zig"}, {"state_dropout": 2}])
def test_refusals(options):
    with pytest.raises(UserError, match=next(iter(options))):
        MogrifierLSTM(2, 2, **options)


def test_a_mixture_of_softmaxes_follows_its_equation():
    excluded = torch.tensor([-torch.inf, 0, 0, 0, 0, 0])
    head = Softmaxes(5, torch.nn.Parameter(torch.randn(6, 3)), excluded, parts=2, dropout=0.5).eval()
    for bias in (head.bias, head.projection.bias):
        torch.nn.init.normal_(bias)
    y = torch.randn(4, 5)
    vectors = torch.tanh(y @ head.projection.weight.t() + head.projection.bias).chunk(2, dim=1)
    parts = [(0.9 * (v @ head.weight.t() + head.bias) + excluded).softmax(1) for v in vectors]
    shares = (y @ head.mixture.weight.t()).softmax(1)
    assert_close(head(y, 0.9).exp(), shares[:, :1] * parts[0] + shares[:, 1:] * parts[1])
    head(y).log_softmax(1)[:, 2].sum().backward()
    assert all(weight.grad.isfinite().all() for weight in head.parameters())
