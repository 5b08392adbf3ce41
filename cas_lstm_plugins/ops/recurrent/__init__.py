"""One LSTM or cell-aware layer, with or without Mogrifier rounds, over a whole packed batch or a step at a time.

Shapes: B sequences, N = their total length, m input units, d hidden units. Rows are packed as in
`torch.nn.utils.rnn.PackedSequence`: step after step, longest sequence first. States are at least float32.

    reference       the equations of the CAS-LSTM and the Mogrifier, in plain PyTorch; start here
    dispatch        which implementation runs a layer, and the operator that compilers see
    fused           a layer as one autograd node, with a hand-written backward pass
    packed          a layer for inference on the CPU, with its weights packed once
    program         the form of a step, the buffers and the kernels' signatures, which the fast back ends share
    *_backend       the kernels of each back end
"""

import functools
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.linear import stepwise_linear
from cas_lstm_plugins.ops.modes import is_eager, needs_builtin_ops, needs_custom_op
from cas_lstm_plugins.ops.packing import BatchSizes, batch_size_list
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.recurrent import reference
from cas_lstm_plugins.ops.recurrent.dispatch import backend_in_use, dispatch_scan, gate_check, opaque_scan
from cas_lstm_plugins.ops.recurrent.fused import fused_update
from cas_lstm_plugins.ops.recurrent.program import gate_kernels
from cas_lstm_plugins.ops.recurrent.reference import VARIANTS, LayerWeights, Round, State

__all__ = ["VARIANTS", "LayerWeights", "Round", "State", "Step", "backend_in_use", "scan", "stepper"]


class Step(Protocol):
    """One step of one layer."""

    def __call__(self, x: Tensor, below: Tensor | None, state: State, known: Tensor | None = None) -> State:
        """x [B, m], below [B, d], (h, c) [B, d] -> the next (h, c). Any `known` [B, G * d] is added to the bias."""


def scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: BatchSizes,
    backend: str = "auto",
    mask: Tensor | None = None,
    all_cells: bool = True,
) -> State:
    """Run one layer over a packed batch.

    Args:
        x: the input [N, m].
        below: the lower layer's cells [N, d]. A plain LSTM layer ignores them.
        state: the initial (h, c), each [B, d].
        weights: the layer's parameters and variant.
        batch_sizes: the number of rows at each step, or None if all B sequences have the same length.
        backend: "auto" or one of `BACKENDS`. Under `torch.func` and for ONNX, the reference runs in any case.
        mask: a constant [B, d] that multiplies h wherever the next step reads it.
        all_cells: if false, c may be NaN before each sequence's last step, which lets a plain layer run on cuDNN.

    Returns:
        Every row's (h, c), each [N, d].
    """
    x = upcast(x)
    below = None if below is None else upcast(below)
    state = (upcast(state[0]), upcast(state[1]))
    if needs_custom_op():
        return opaque_scan(x, below, state, weights, batch_sizes, backend, mask, all_cells)
    sizes = batch_size_list(batch_sizes, rows=x.size(0), batch=state[0].size(0))
    if needs_builtin_ops():
        return reference.scan(x, below, state, weights, sizes, mask)
    return dispatch_scan(x, below, state, weights, sizes, backend, mask, all_cells)


def _stepwise_round(weights: Round, steps: int, rows: int, backend: str) -> Callable[[Tensor], Tensor]:
    last = stepwise_linear(weights.matrices[-1].t(), weights.bias, steps, rows, backend)
    if len(weights.matrices) == 1:
        return last
    first = stepwise_linear(weights.matrices[0].t(), None, steps, rows, backend)
    return lambda x: last(first(x))


def _reference_step(
    weights: LayerWeights, x: Tensor, below: Tensor | None, state: State, known: Tensor | None = None
) -> State:
    if known is not None:
        weights = weights._replace(bias=weights.bias + known)
    return reference.step(upcast(x), below, state, weights)


def stepper(weights: LayerWeights, steps: int, rows: int, backend: str = "auto") -> Step:
    """The layer a step at a time, for inputs that are not known ahead.

    `steps` and `rows` are as for `stepwise_linear`. Compilers and `torch.func` get the reference step.
    """
    state_dtype = torch.promote_types(weights.input.dtype, torch.float32)
    name = choose_backend(backend, weights.input.device, gate_check(state_dtype)) if is_eager() else "reference"
    if name == "reference":
        return functools.partial(_reference_step, weights)
    kernels = gate_kernels(name)
    project = stepwise_linear(torch.cat([weights.input, weights.hidden]).t(), weights.bias, steps, rows, name)
    maps = [_stepwise_round(round_, steps, rows, name) for round_ in weights.rounds]

    def step(x: Tensor, below: Tensor | None, state: State, known: Tensor | None = None) -> State:
        x, h = reference.mogrify(upcast(x), upcast(state[0]), maps, weights.variant)
        pre_activations = project(torch.cat([x, h], dim=1))
        if known is not None:
            pre_activations = pre_activations + known
        return fused_update(pre_activations, upcast(state[1]), below, weights, kernels)

    return step
