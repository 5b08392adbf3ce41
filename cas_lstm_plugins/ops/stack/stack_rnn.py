"""An LSTM that drives a stack, over whole sequences in one call. It needs Numba, and tensors on the CPU.

`models.stack_rnn` has the same recurrence a step at a time, which is the reference and runs everywhere else.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array
from cas_lstm_plugins.ops.jit.lanes import LANES
from cas_lstm_plugins.ops.jit.threads import share_out
from cas_lstm_plugins.ops.precision import handwritten_backward
from cas_lstm_plugins.ops.stack import controlled_numba, guard
from cas_lstm_plugins.ops.stack.controlled_numba import Controller, Gradients, Stacks
from cas_lstm_plugins.ops.stack.packed import PackedNondeterministic


class ControllerWeights(NamedTuple):
    """For d units, A actions at a step, and readings of R = Sm numbers."""

    recurrent: Tensor  # [R + d, 4d]: from the last reading and the last h to the gates i, f, u and o
    control: Tensor  # [d, A + m]: from h to the logits of the actions and of the pushed vector
    bottom: Tensor  # [m]; zeros for the superposition stack


class Scan(NamedTuple):
    """Place 0 along a sequence is the state before the first step."""

    hidden: Tensor  # [B, 1 + n, d]
    readings: Tensor  # [B, 1 + n, R]
    last_cell: Tensor  # [B, d]


def _copy(tensor: Tensor) -> Array:
    return tensor.detach().clone(memory_format=torch.contiguous_format).numpy()


def _buffer(*shape: int) -> Array:
    return torch.empty(shape, dtype=torch.float64, device="cpu").numpy()  # unlike numpy's, it starts on a cache line


def _new_stacks(batch: int, steps: int, action_shape: torch.Size, bottom: Tensor) -> Stacks:
    size = action_shape[:-1].numel()
    elements = np.arange(1, steps + 2)
    column_sizes = size * ((elements * size + LANES - 1) & -LANES)
    places = (steps + LANES) & -LANES
    values = np.zeros((batch, len(bottom), places))
    values[:, :, 0] = bottom.detach().numpy()
    return Stacks(
        is_nondeterministic=len(action_shape) > 1,
        cells=_buffer(batch, int(column_sizes.sum())),
        columns=column_sizes.cumsum() - column_sizes,
        alpha=np.zeros((batch, (steps + 2) * size + LANES)),
        moves=_buffer(batch, steps, size, action_shape[-1]),
        scales=np.ones((batch, steps)),
        growth=np.zeros(batch),
        values=values,
        weights=_buffer(batch, steps, size, places),
    )


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stacks: Stacks, gate_inputs: Tensor, control_inputs: Tensor, *given: Tensor) -> Any:
        weights = ControllerWeights(*given)
        batch, steps, _ = gate_inputs.shape
        states = gate_inputs.new_zeros(batch, steps + 1, len(weights.recurrent))
        states[:, 0, : len(weights.bottom)] = weights.bottom
        cells = gate_inputs.new_zeros(batch, steps + 1, len(weights.control))
        lstm = Controller(
            recurrent=_copy(weights.recurrent),
            control=_copy(weights.control),
            states=states.numpy(),
            cells=cells.numpy(),
            gates=_copy(gate_inputs),
            controls=_copy(control_inputs),
        )
        share_out(controlled_numba.forward, controlled_numba.forward_all, batch, lstm, stacks)
        controls = torch.from_numpy(lstm.controls)
        ctx.lstm = lstm
        ctx.stacks = stacks
        ctx.save_for_backward(states, weights.recurrent, weights.control)
        ctx.mark_non_differentiable(controls)
        return states, cells[:, -1].clone(), controls

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_states: Tensor, d_last_cell: Tensor, unused: Tensor) -> Any:
        states, recurrent, control = ctx.saved_tensors
        lstm = ctx.lstm._replace(recurrent=_copy(recurrent.t()), control=_copy(control.t()))
        d_gates = states.new_empty(lstm.gates.shape)
        d_controls = states.new_empty(lstm.controls.shape)
        d = Gradients(
            states=_copy(d_states),
            last_cell=_copy(d_last_cell),
            gates=d_gates.numpy(),
            controls=d_controls.numpy(),
            values=np.zeros_like(ctx.stacks.values),
        )
        share_out(controlled_numba.backward, controlled_numba.backward_all, len(states), lstm, ctx.stacks, d)

        hidden = states[:, 1:, -len(control) :]
        d_recurrent = states[:, :-1].flatten(0, 1).t() @ d_gates.flatten(0, 1)
        d_control = hidden.flatten(0, 1).t() @ d_controls.flatten(0, 1)
        # The bottom vector is both an element of the stack and the start of the first reading.
        d_bottom = d.values[:, :, 0] + d.states[:, 0, : d.values.shape[1]]
        return None, d_gates, d_controls, d_recurrent, d_control, states.new_tensor(d_bottom.sum(0))


def scan(
    gate_inputs: Tensor, control_inputs: Tensor, weights: ControllerWeights, action_shape: torch.Size
) -> Scan | None:
    """Run the LSTM and its stack from their start. All tensors are float32, or all are float64.

    Args:
        gate_inputs: the share of the gates' logits that comes from the symbols and the bias, [B, n, 4d].
        control_inputs: the same for the logits of the actions and of the pushed vector, [B, n, A + m].
        weights: the rest of the model.
        action_shape: of one step of the stack, which tells its kind.

    Returns:
        None if the stack may have lost a run to underflow. The caller must then take the steps one at a time.
    """
    batch, steps, _ = gate_inputs.shape
    stacks = _new_stacks(batch, steps, action_shape, weights.bottom)
    states, last_cell, controls = _Scan.apply(stacks, gate_inputs, control_inputs, *weights)
    if stacks.is_nondeterministic:
        # A wrong reading would spoil the later actions, but the first step that loses a run still has the right ones.
        actions = controls[..., : action_shape.numel()].unflatten(2, action_shape)
        scales, growth = torch.from_numpy(stacks.scales), torch.from_numpy(stacks.growth)
        if not guard.vouch_for(PackedNondeterministic, actions, scales, growth):
            return None
    units = len(weights.control)
    return Scan(hidden=states[..., -units:], readings=states[..., :-units], last_cell=last_cell)
