"""Tokens to the sum of all layers' outputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from cas_lstm_plugins.models.mogrifier.config import MogrifierConfig
from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import State


def by_layer(states: Tensor) -> list[State]:
    """[B, L, 2, d] -> each layer's h and c [B, d]."""
    return [(layer[:, 0], layer[:, 1]) for layer in states.unbind(1)]


def _sum_of_outputs(layers: Sequence[State]) -> Tensor:
    outputs = [h for h, _ in layers]
    return sum(outputs[1:], start=outputs[0])


def _stacked_states(layers: Sequence[State], rows: Tensor | slice) -> Tensor:
    return torch.stack([torch.stack([h[rows], c[rows]], dim=1) for h, c in layers], dim=1)


class Reader(nn.Module):
    """Embeddings and the recurrent layers. States are [B, L, 2, d]: each layer's h and c."""

    def __init__(self, config: MogrifierConfig, symbols: int, width: int) -> None:
        super().__init__()
        embed_dim = config.embed_dim(width)
        self.width = width
        self.dropout = config.input_dropout
        self.embed = nn.Embedding(symbols, embed_dim)
        nn.init.normal_(self.embed.weight, std=embed_dim**-0.5)
        self.rnn = MultilayerRNN(
            embed_dim,
            width,
            config.num_layers,
            cell=config.cell,
            lam=config.cas_lambda,
            residual=False,
            dropout=config.inter_layer_dropout,
            state_dropout=config.state_dropout,
            mogrification=config.mogrification(),
            init="mogrifier",
        )

    def zero_states(self, batch: int) -> Tensor:
        return upcast(self.embed.weight.new_zeros(batch, len(self.rnn.layers), 2, self.width))

    def forward(self, tokens: Tensor, states: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """tokens [B, T] -> outputs [B, T, d], and the states after all of them, or after each row's `lengths` [B]."""
        batch, steps = tokens.shape
        x = dropout(self.embed(tokens.t().flatten()), self.dropout, self.training)
        _, layers = self.rnn(x, by_layer(states), [batch] * steps, all_cells=lengths is not None)
        last_rows: Tensor | slice = slice(-batch, None)
        if lengths is not None:
            last_rows = (lengths - 1) * batch + torch.arange(batch, device=lengths.device)
        outputs = _sum_of_outputs(layers).unflatten(0, (steps, batch)).transpose(0, 1)
        return outputs, _stacked_states(layers, last_rows)

    def stepper(self, rows: int) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """For decoding: (tokens [B], states) -> (output [B, d], states), with no dropout and no gradient."""
        with torch.no_grad():
            run_layers = self.rnn.stepper(1, rows)

        @torch.no_grad()
        def step(tokens: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
            _, layers = run_layers(self.embed(tokens), by_layer(states))
            return _sum_of_outputs(layers), _stacked_states(layers, slice(None))

        return step
