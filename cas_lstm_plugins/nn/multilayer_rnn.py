"""Recurrent layers on top of each other, reading in one direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.nn.layer import LAMBDA_NAMES, NO_ROUNDS, Mogrification, RecurrentLayer, check_lambda
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.packing import BatchSizes
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import State

CELLS = ("lstm", "cas")


def check_probability(name: str, rate: float) -> None:
    """Raise `UserError` unless the argument called `name` is from 0 to 1."""
    if not 0 <= rate <= 1:
        raise UserError(f"{name} is {rate}; it must be a probability from 0 to 1.")


class MultilayerRNN(nn.Module):
    """The layers of every recurrent model here. Its arguments are those of `MogrifierLSTM` and `RecurrentLayer`."""

    # Called with each input and its initial states. A forward hook would miss the calls through `stepper`.
    observer: Callable[[Tensor, Sequence[State]], None] | None = None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int,
        *,
        cell: str,
        lam: float | str,
        residual: bool,
        dropout: float,
        state_dropout: float = 0.0,
        mogrification: Mogrification = NO_ROUNDS,
        init: str = "cas",
        bias: bool = True,
        backend: str = "auto",
        **factory: Any,
    ) -> None:
        super().__init__()
        for name, size in (("input_size", input_size), ("hidden_size", hidden_size), ("num_layers", num_layers)):
            if size < 1:
                raise UserError(f"{name} is {size}; it must be at least 1.")
        check_probability("dropout", dropout)
        check_probability("state_dropout", state_dropout)
        if cell not in CELLS:
            raise unknown_choice("cell", cell, CELLS)
        if backend not in ("auto", *BACKENDS):
            raise unknown_choice("back end", backend, ("auto", *BACKENDS))
        lam = check_lambda(lam, names=(*LAMBDA_NAMES, "scaled"))
        self.residual = residual
        self.dropout = dropout
        self.state_dropout = state_dropout
        self.backend = backend

        def new_layer(inputs: int, lam: float | str | None, upper: bool) -> RecurrentLayer:
            return RecurrentLayer(inputs, hidden_size, lam, upper, bias, mogrification, init, **factory)

        self.layers = nn.ModuleList([new_layer(input_size, lam=None, upper=False)])
        for _ in range(num_layers - 1):
            self.layers.append(new_layer(hidden_size, lam=lam if cell == "cas" else None, upper=True))

    def weights(self) -> list[recurrent.LayerWeights]:
        """Each layer's parameters in the form that the operators take, from the bottom up."""
        return [layer.weights() for layer in self.layers if isinstance(layer, RecurrentLayer)]

    def run_layers(
        self, x: Tensor, states: Sequence[State], layers: Sequence[recurrent.Step]
    ) -> tuple[Tensor, list[State]]:
        """Pass x up through `layers`, with dropout and residuals: the same for a whole sequence as for one step."""
        if self.observer:
            self.observer(x, states)
        x, c = layers[0](x, None, states[0])
        results = [(x, c)]
        for layer, state in zip(layers[1:], states[1:], strict=True):
            h, c = layer(dropout(x, self.dropout, self.training), c, state)
            results.append((h, c))
            x = x + h if self.residual else h
        return x, results

    def forward(
        self, x: Tensor, states: Sequence[State], batch_sizes: BatchSizes, all_cells: bool = False
    ) -> tuple[Tensor, list[State]]:
        """Run all layers over a packed batch of B sequences with N rows in all.

        Args:
            x: the input [N, m].
            states: each layer's initial (h, c), each [B, d].
            batch_sizes: the number of rows at each step, or None if all sequences have the same length.
            all_cells: if false, c may be read only at each sequence's last step.

        Returns:
            The output [N, d], and each layer's (h, c), each [N, d].
        """
        layer_weights = self.weights()
        cell_aware = layer_weights[-1].mix is not None  # then each layer reads every cell of the one below
        layers = [
            functools.partial(
                recurrent.scan,
                weights=weights,
                batch_sizes=batch_sizes,
                backend=self.backend,
                mask=self._state_mask(states[0][0]),
                all_cells=all_cells or cell_aware,
            )
            for weights in layer_weights
        ]
        return self.run_layers(x, states, layers)

    def stepper(self, steps: int, rows: int) -> Callable[[Tensor, Sequence[State]], tuple[Tensor, list[State]]]:
        """`forward` for one step at a time, with N = B = `rows`, good for `steps` calls. No state dropout."""
        layers = [recurrent.stepper(weights, steps, rows, self.backend) for weights in self.weights()]
        return lambda x, states: self.run_layers(x, states, layers)

    def _state_mask(self, h: Tensor) -> Tensor | None:
        """One layer's mask [B, d] for state dropout, which holds for all steps."""
        if not (self.training and self.state_dropout):
            return None
        return dropout(torch.ones_like(upcast(h)), self.state_dropout, training=True)
