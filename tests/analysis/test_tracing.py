import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins.analysis.probing import trace
from cas_lstm_plugins.nn import MogrifierLSTM


def traced(rnn, x):
    [stack], zeros = rnn.directions, [(torch.zeros(1, 5), torch.zeros(1, 5))] * rnn.num_layers
    return trace(stack.eval(), x, zeros), stack(x, zeros, [1] * len(x), all_cells=True)[1]


@pytest.mark.parametrize("lam", [0.3, "peephole"])
def test_the_gates_are_those_that_made_the_states(lam):
    rnn = MogrifierLSTM(4, 5, 3, rounds=3, rank=2, cell="cas", lam=lam, residual=True)
    with torch.no_grad():  # with i and f shut, the top cell is only what comes up through g
        rnn.directions[0].layers[2].bias[:10] = -100
    layers, states = traced(rnn, torch.randn(7, 4))
    for layer, (h, c) in zip(layers, states, strict=True):
        assert_close(layer.output_gate * c.tanh(), h)
    assert layers[0].vertical_gate is None
    assert_close((lam if lam == 0.3 else 1) * layers[2].vertical_gate * states[1][1], states[2][1])


def test_the_factors_turn_the_mogrifier_into_an_lstm():
    rnn, cell, x = MogrifierLSTM(4, 5, 1, rounds=3), torch.nn.LSTMCell(4, 5), torch.randn(7, 4)
    [layer], [(h, c)] = traced(rnn, x)
    plain = rnn.directions[0].layers[0]
    first, second, third = layer.factors
    weights = {"weight_ih": plain.input_weight.t(), "weight_hh": plain.hidden_weight.t(), "bias_ih": plain.bias}
    cell.load_state_dict(weights | {"bias_hh": torch.zeros(20)})
    assert_close(cell((x * first * third)[1:], (h[:-1] * second[1:], c[:-1])), (h[1:], c[1:]))
