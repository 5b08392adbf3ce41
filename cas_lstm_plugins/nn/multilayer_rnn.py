"""Recurrent layers on top of each other, reading in one direction."""

import functools
import math
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.nn.layer import LAMBDA_NAMES, NO_ROUNDS, Mogrification, RecurrentLayer, check_lambda
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.dropout import dropout
from cas_lstm_plugins.ops.linear import is_int8, kernels_pay
from cas_lstm_plugins.ops.modes import is_eager
from cas_lstm_plugins.ops.packing import BatchSizes, batch_size_list
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import State

if TYPE_CHECKING:
    from cas_lstm_plugins.ops.recurrent.packed import PackedLayer

CELLS = ("lstm", "cas")
_FEW_ROWS = 256  # for more, the loop that training uses repays its packing, and shares the rows among threads
Layer = Callable[[Tensor, Tensor | None, State], State]  # x, the cells below and (h, c) -> the new (h, c)
RunLayers = Callable[..., tuple[Tensor, list[State]]]  # what `MultilayerRNN.stepper` gives
# Beside the modules and not in them, so that a copy or a pickle of a model has only its weights.
_packed: "weakref.WeakKeyDictionary[MultilayerRNN, tuple[object, list[PackedLayer]]]" = weakref.WeakKeyDictionary()


def check_probability(name: str, rate: float) -> None:
    """Raise `UserError` unless the argument called `name` is from 0 to 1."""
    if not 0 <= rate <= 1:
        raise UserError(f"{name} is {rate}; it must be a probability from 0 to 1.")


def select_rows(states: Sequence[State], rows: Tensor) -> list[State]:
    """Each layer's (h, c), with row i taken from the old row rows[i]."""
    return [(h.index_select(0, rows), c.index_select(0, rows)) for h, c in states]


class MultilayerRNN(nn.Module):
    """The layers of every recurrent model here. Its arguments are those of `MogrifierLSTM` and `RecurrentLayer`."""

    # Called with each input and its initial states. A forward hook would miss the calls through `stepper`.
    observer: Callable[[Tensor, Sequence[State]], None] | None = None
    _most_packed_rows = 0.0  # of a call that `keep_packed` applies to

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

    def run_layers(self, x: Tensor, states: Sequence[State], layers: Sequence[Layer]) -> tuple[Tensor, list[State]]:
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
        if packed := self._packed_layers(x.size(0)):
            sizes = batch_size_list(batch_sizes, rows=len(x), batch=len(states[0][0]))
            return self.run_layers(x, states, [functools.partial(layer.scan, batch_sizes=sizes) for layer in packed])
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

    def stepper(self, steps: int, rows: int) -> RunLayers:
        """`forward(x, states)` a step at a time, with N = B = `rows`, good for `steps` calls. No state dropout."""
        layers = [recurrent.stepper(weights, steps, rows, self.backend) for weights in self.weights()]
        return lambda x, states: self.run_layers(x, states, layers)

    def decoding_stepper(self, rows: int, skipped: int = 0) -> RunLayers:
        """`stepper` for any number of steps and rows. Make it and use it under `torch.no_grad()`.

        A first layer with no rounds can leave out its first `skipped` inputs. Their product with its weights then
        comes as a third argument [N, 4d], which a decoder may look up by the token.
        """
        bottom, *upper = self.weights()
        weights = [bottom._replace(input=bottom.input[skipped:]), *upper]
        steps: list[recurrent.Step]
        if self._suits_kernels():
            from cas_lstm_plugins.ops.recurrent.packed import PackedLayer  # Numba is optional, and slow to import

            steps = [PackedLayer(layer).step for layer in weights]
        else:
            steps = [recurrent.stepper(layer, 1, rows, self.backend) for layer in weights]

        def run(x: Tensor, states: Sequence[State], known: Tensor | None = None) -> tuple[Tensor, list[State]]:
            return self.run_layers(x, states, [functools.partial(steps[0], known=known), *steps[1:]])

        return run

    def _suits_kernels(self) -> bool:
        return self.backend in ("auto", "numba") and kernels_pay(next(self.parameters()))

    def keep_packed(self, for_any_batch: bool) -> None:
        """For inference on a CPU, pack the weights once and not at each call: for a few rows, or `for_any_batch`."""
        self._most_packed_rows = math.inf if for_any_batch else _FEW_ROWS

    def _packed_layers(self, rows: int) -> "list[PackedLayer] | None":
        if self.training or not is_eager() or torch.is_grad_enabled():
            return None
        if not ((rows <= self._most_packed_rows or is_int8(next(self.parameters()))) and self._suits_kernels()):
            return None
        from cas_lstm_plugins.ops.recurrent.packed import PackedLayer

        # Weights that were made under `torch.inference_mode` have no version.
        stamp = [(part.data_ptr(), part.is_inference() or part._version, is_int8(part)) for part in self.parameters()]
        if self not in _packed or _packed[self][0] != stamp:
            _packed[self] = stamp, [PackedLayer(weights) for weights in self.weights()]
        return _packed[self][1]

    def _state_mask(self, h: Tensor) -> Tensor | None:
        """One layer's mask [B, d] for state dropout, which holds for all steps."""
        if not (self.training and self.state_dropout):
            return None
        return dropout(torch.ones_like(upcast(h)), self.state_dropout, training=True)


def keep_packed(model: nn.Module, for_any_batch: bool = False) -> None:
    """`MultilayerRNN.keep_packed` for all of a model's recurrent layers."""
    for module in model.modules():
        if isinstance(module, MultilayerRNN):
            module.keep_packed(for_any_batch)
