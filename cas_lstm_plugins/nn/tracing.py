"""Records the gates of a multilayer RNN on one sequence, for pictures. The fast back ends never hand them out."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.recurrent import LayerWeights, State, reference


class LayerTrace(NamedTuple):
    """One layer's gates at each of T steps."""

    output_gate: Tensor  # [T, d]
    vertical_gate: Tensor | None  # [T, d]; None in a plain layer
    factors: list[Tensor]  # what each Mogrifier round multiplies by: [T, m] for the input, then [T, d], and so on


@torch.no_grad()
def trace(stack: MultilayerRNN, x: Tensor, states: Sequence[State]) -> list[LayerTrace]:
    """x [T, m] and each layer's initial (h, c) [1, d] -> each layer's gates. The stack must be in eval mode."""
    traces = []

    def layer(weights: LayerWeights, x: Tensor, below: Tensor | None, state: State) -> State:
        h, c = recurrent.scan(x, below, state, weights, [1] * len(x), stack.backend)
        logits: list[Tensor] = []

        def recording_affine(round_: recurrent.Round, source: Tensor) -> Tensor:
            logits.append(reference.affine(round_, source))
            return logits[-1]

        maps = [functools.partial(recording_affine, round_) for round_ in weights.rounds]
        # With every state known, the reference can take all steps at once, as if they were a batch.
        h_before = torch.cat([state[0], h[:-1]])
        c_before = torch.cat([state[1], c[:-1]])
        gated_x, gated_h = reference.mogrify(x, h_before, maps, weights.variant)
        gates = reference.gates(gated_x, gated_h, c_before, below, weights)
        factors = [] if weights.variant == "mlstm" else [2 * torch.sigmoid(logit) for logit in logits]
        traces.append(LayerTrace(output_gate=gates.o, vertical_gate=gates.g, factors=factors))
        return h, c

    stack.run_layers(x, states, [functools.partial(layer, weights) for weights in stack.weights()])
    return traces
