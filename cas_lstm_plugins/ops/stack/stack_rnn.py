"""The stack RNN, an LSTM that drives a stack, as one Numba loop over whole sequences on the CPU.

    h_t = LSTM([x_t; r_{t-1}], h_{t-1})
    actions_t = W_a h_t + b_a           (through a softmax, for the superposition stack)
    v_t = sigmoid(W_v h_t + b_v)
    r_t = the stack's reading after it has taken actions_t with the vector v_t

The RNS-RNN has no W_v: its vectors are all the number 1, and its first step can only push.

`models.stack_rnn` has the same recurrence a step at a time, which is the reference and runs everywhere else. Here each
sequence goes through all its steps while its chart is in the cache. `scan`, at the end, is the entry point.

There are d units, A actions at a step, and readings of R = Sm numbers. P is 1 + n rounded up to whole vectors.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.vectors import (
    LANES,
    aligned_zeros,
    fma,
    load,
    padded,
    sigmoid,
    spread,
    store,
    tanh,
    total,
)
from cas_lstm_plugins.ops.precision import handwritten_backward
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.ops.stack.chart import aligned_buffer
from cas_lstm_plugins.ops.stack.nondeterministic import numba_backend as nondeterministic
from cas_lstm_plugins.ops.stack.nondeterministic.numba_backend import (
    ChartArrays,
    Layout,
    NumbaNondeterministic,
    Scratch,
    center,
    exponentiate,
    fill,
    new_work,
    work_layout,
)
from cas_lstm_plugins.ops.stack.superposition import numba_backend as superposition

_ONE = np.float32(1)  # a plain 1 would turn float32 arithmetic into float64
_GROUP = 4  # columns of a nondeterministic chart that have one width


class Controller(NamedTuple):
    """The LSTM's weights, and what it computed. The backward pass gets both matrices transposed."""

    recurrent: Array  # [R + d, 4d]
    control: Array  # [d, A + m]
    states: Array  # [B, 1 + n, R + d]: the reading, and then h
    cells: Array  # [B, 1 + n, d]
    gates: Array  # [B, n, 4d]: first the inputs' share, and in the end the activations
    controls: Array  # [B, n, A + m]: first the inputs' share, and in the end the logits of the actions and the vector


class Stacks(NamedTuple):
    """A batch of stacks of either kind, in float64."""

    is_nondeterministic: bool
    cells: Array  # [B, the size of a chart]
    columns: Array  # [1 + n]: where each column starts in a chart
    alpha: Array  # [B, (n + 2) S and room for a last group]
    moves: Array  # [B, n, S, A / S]: the actions as weights or probabilities
    scales: Array  # [B, n]
    growth: Array  # [B]
    values: Array  # [B, m, P]: the bottom vector, and then those that were pushed
    weights: Array  # [B, n, S, P]; [B, n, 0, P] in the RNS-RNN, whose reading is a row of alpha


class Gradients(NamedTuple):
    """Of the arrays that have these names above."""

    states: Array  # given, and then added to
    last_cell: Array  # [B, d]; given, and then used up
    gates: Array  # of their logits
    controls: Array
    values: Array


@helper
def _add_product(x: Array, matrix: Array, out: Array) -> None:
    """out [N] += x [K] @ matrix [K, N]. Taking four rows at a time saves loads and stores of `out`."""
    whole = len(x) - len(x) % 4
    for k in range(0, whole, 4):
        a, b, c, d = x[k], x[k + 1], x[k + 2], x[k + 3]
        for n in range(len(out)):
            out[n] += (a * matrix[k, n] + b * matrix[k + 1, n]) + (c * matrix[k + 2, n] + d * matrix[k + 3, n])
    for k in range(whole, len(x)):
        a = x[k]
        for n in range(len(out)):
            out[n] += a * matrix[k, n]


@helper
def _update_cell(gates: Array, before: Array, c: Array, h: Array) -> None:
    """Turn the gates' logits [4d] into their activations, and write c and h."""
    d = len(c)
    i, f, u, o = gates[:d], gates[d : 2 * d], gates[2 * d : 3 * d], gates[3 * d :]
    for n in range(d):
        i[n] = sigmoid(i[n])
        f[n] = sigmoid(f[n])
        u[n] = tanh(u[n])
        o[n] = sigmoid(o[n])
    for n in range(d):
        c[n] = i[n] * u[n] + f[n] * before[n]
        h[n] = o[n] * tanh(c[n])


@helper
def _undo_cell(gates: Array, before: Array, c: Array, d_h: Array, d_c: Array, d_gates: Array) -> None:
    """Fill the gradient of the gates' logits, and turn d_c into that of the cell before."""
    d = len(c)
    i, f, u, o = gates[:d], gates[d : 2 * d], gates[2 * d : 3 * d], gates[3 * d :]
    d_i, d_f, d_u, d_o = d_gates[:d], d_gates[d : 2 * d], d_gates[2 * d : 3 * d], d_gates[3 * d :]
    for n in range(d):
        squashed = tanh(c[n])
        d_o[n] = d_h[n] * squashed * o[n] * (_ONE - o[n])
        d_c[n] += d_h[n] * o[n] * (_ONE - squashed * squashed)
    for n in range(d):
        d_i[n] = d_c[n] * u[n] * i[n] * (_ONE - i[n])
        d_u[n] = d_c[n] * i[n] * (_ONE - u[n] * u[n])
    for n in range(d):
        d_f[n] = d_c[n] * before[n] * f[n] * (_ONE - f[n])
        d_c[n] *= f[n]


@helper
def _read(weights: Array, values: Array, t: int, reading: Array) -> None:
    """reading [S * m] = weights [S, P] @ values [m, P]^T, over the elements up to t."""
    width = len(values)
    for s in range(len(weights)):
        row = weights[s]
        for unit in range(width):
            vectors = values[unit]
            sums = spread(0.0)
            for at in range(0, t + 1, LANES):
                sums = fma(load(row, at), load(vectors, at), sums)
            reading[s * width + unit] = total(sums)


@helper
def _undo_read(weights: Array, values: Array, t: int, d_reading: Array, d_weights: Array, d_values: Array) -> None:
    """Fill d_weights, and add to d_values."""
    width = len(values)
    for s in range(len(weights)):
        row, d_row = weights[s], d_weights[s]
        fill(d_row, 0, t + 1, 0.0)
        for unit in range(width):
            vectors, d_vectors = values[unit], d_values[unit]
            d_unit = spread(np.float64(d_reading[s * width + unit]))
            for at in range(0, t + 1, LANES):
                store(d_row, at, fma(d_unit, load(vectors, at), load(d_row, at)))
                store(d_vectors, at, fma(d_unit, load(row, at), load(d_vectors, at)))


@helper
def _undo_alpha(alpha: Array, start: int, d_reading: Array, d_alpha: Array) -> None:
    """For a reading that is alpha from `start` on: add to d_alpha the gradient from before their total divided them."""
    mean = 0.0
    for s in range(len(d_reading)):
        mean += alpha[start + s] * d_reading[s]
    for s in range(len(d_reading)):
        d_alpha[start + s] += d_reading[s] - mean


@helper
def _step_stack(stacks: Stacks, b: int, t: int, logits: Array, work: Array, layout: Layout) -> None:
    """Take step t of sequence b from its actions' logits [A], and write its weights."""
    cells, moves, weights = stacks.cells[b], stacks.moves[b, t - 1], stacks.weights[b, t - 1]
    most = exponentiate(logits.reshape(moves.shape), moves, 0.0)
    if stacks.is_nondeterministic:
        chart = ChartArrays(cells, stacks.columns, stacks.alpha[b])
        scale = nondeterministic.take_step(chart, t, moves, work, layout, weights, 0.0)
        stacks.scales[b, t - 1] = scale
        stacks.growth[b] += math.log(most / scale)
        for s in range(len(weights)):
            for j in range(padded(t + 1)):
                weights[s, j] = weights[s, j] * (1 / scale) if j <= t else 0.0
    else:
        for choice in range(3):
            moves[0, choice] /= most  # their total, since there is one configuration
        superposition.take_step(cells, stacks.columns, t, moves[0])
        for at in range(0, t + 1, LANES):
            store(weights[0], at, load(cells, stacks.columns[t] + at))


@helper
def _undo_stack(
    stacks: Stacks,
    b: int,
    t: int,
    adjoint: ChartArrays,
    scratch: Scratch,
    layout: Layout,
    d_logits: Array,
) -> None:
    """From the gradient of step t's weights, which is in `scratch`, add to the adjoint and fill d_logits [A]."""
    cells, moves = stacks.cells[b], stacks.moves[b, t - 1]
    d_weights = scratch.d_top
    d_moves = scratch.d_moves
    mean = 0.0
    if stacks.is_nondeterministic:
        center(stacks.weights[b, t - 1], d_weights, 0, t + 1, d_weights)
        chart = ChartArrays(cells, stacks.columns, stacks.alpha[b])
        nondeterministic.undo_step(chart, adjoint, t, moves, stacks.scales[b, t - 1], scratch, layout)
    else:
        d_cells = adjoint.cells
        for j in range(1, t + 1):
            d_cells[stacks.columns[t] + j] += d_weights[0, j]
        superposition.undo_step(cells, d_cells, stacks.columns, t, moves[0], d_moves[0])
        for choice in range(3):
            mean += moves[0, choice] * d_moves[0, choice]
    size, choices = moves.shape
    for s in range(size):
        for choice in range(choices):
            d_logits[s * choices + choice] = (d_moves[s, choice] - mean) * moves[s, choice]


@helper
def _move_first_pushes(logits: Array, source: int, target: int, rest: float) -> None:
    """In each row of logits [S, choices], move S numbers from `source` on to `target` on. Others become `rest`."""
    size = len(logits)
    moved = logits[:, source : source + size].copy()
    logits[:] = rest
    logits[:, target : target + size] = moved


@kernel
def _forward(part: int, parts: int, lstm: Controller, stacks: Stacks) -> None:
    batch, steps, size, choices = stacks.moves.shape
    actions = size * choices
    width = stacks.values.shape[1]
    layout = work_layout(stacks.moves, steps, 0, _GROUP)
    work = new_work(layout)
    learnt_units = lstm.controls.shape[2] - actions  # none in the RNS-RNN
    for b in range(part, batch, parts):
        fill(stacks.cells[b], 0, size * padded(_GROUP * size), 0.0)
        if stacks.is_nondeterministic:
            stacks.cells[b, 0] = stacks.alpha[b, 0] = stacks.alpha[b, size] = 1
        values = stacks.values[b]
        for t in range(1, steps + 1):
            gates, controls = lstm.gates[b, t - 1], lstm.controls[b, t - 1]
            reading, h = lstm.states[b, t, : size * width], lstm.states[b, t, size * width :]
            _add_product(lstm.states[b, t - 1], lstm.recurrent, gates)
            _update_cell(gates, lstm.cells[b, t - 1], lstm.cells[b, t], h)
            _add_product(h, lstm.control, controls)
            for unit in range(learnt_units):
                values[unit, t] = sigmoid(np.float64(controls[actions + unit]))
            if t == 1 and not learnt_units:
                _move_first_pushes(controls.reshape(size, choices), 0, size, -np.inf)
            _step_stack(stacks, b, t, controls[:actions], work, layout)
            if learnt_units:
                _read(stacks.weights[b, t - 1], values, t, reading)
            else:
                for s in range(size):
                    reading[s] = stacks.alpha[b, (t + 1) * size + s]


@kernel
def _backward(part: int, parts: int, lstm: Controller, stacks: Stacks, d: Gradients) -> None:
    batch, steps, size, choices = stacks.moves.shape
    actions = size * choices
    width = stacks.values.shape[1]
    layout = work_layout(stacks.moves, steps, 0, _GROUP)
    d_weights = np.empty(stacks.weights.shape[2:])
    scratch = Scratch(new_work(layout), new_work(layout), d_weights, np.empty((size, choices)))
    learnt_units = lstm.controls.shape[2] - actions
    d_cells = aligned_zeros(stacks.cells.shape[1])
    d_alpha = aligned_zeros(stacks.alpha.shape[1])
    for b in range(part, batch, parts):
        values, d_values = stacks.values[b], d.values[b]
        for t in range(steps, 0, -1):
            d_gates, d_controls = d.gates[b, t - 1], d.controls[b, t - 1]
            d_reading, d_h = d.states[b, t, : size * width], d.states[b, t, size * width :]
            if learnt_units:
                _undo_read(stacks.weights[b, t - 1], values, t, d_reading, d_weights, d_values)
            else:
                _undo_alpha(stacks.alpha[b], (t + 1) * size, d_reading, d_alpha)
            _undo_stack(stacks, b, t, ChartArrays(d_cells, stacks.columns, d_alpha), scratch, layout, d_controls)
            for unit in range(learnt_units):
                d_controls[actions + unit] = d_values[unit, t] * values[unit, t] * (1 - values[unit, t])
            if t == 1 and not learnt_units:
                _move_first_pushes(d_controls.reshape(size, choices), size, 0, 0.0)
            _add_product(d_controls, lstm.control, d_h)
            _undo_cell(lstm.gates[b, t - 1], lstm.cells[b, t - 1], lstm.cells[b, t], d_h, d.last_cell[b], d_gates)
            _add_product(d_gates, lstm.recurrent, d.states[b, t - 1])
        fill(d_cells, 0, len(d_cells), 0.0)
        d_alpha[:] = 0


@parallel_kernel
def _forward_all(parts: int, lstm: Controller, stacks: Stacks) -> None:
    for part in numba.prange(parts):
        _forward(numba.intp(part), parts, lstm, stacks)


@parallel_kernel
def _backward_all(parts: int, lstm: Controller, stacks: Stacks, d: Gradients) -> None:
    for part in numba.prange(parts):
        _backward(numba.intp(part), parts, lstm, stacks, d)


class ControllerWeights(NamedTuple):
    """For d units, A actions at a step, and readings of R = Sm numbers."""

    recurrent: Tensor  # [R + d, 4d]: from the last reading and the last h to the gates i, f, u and o
    control: Tensor  # [d, A + m]: from h to the logits of the actions and of the pushed vector; [d, A] in the RNS-RNN
    bottom: Tensor  # [m]; zeros for the superposition stack


class Scan(NamedTuple):
    """Place 0 along a sequence is the state before the first step."""

    hidden: Tensor  # [B, 1 + n, d]
    readings: Tensor  # [B, 1 + n, R]
    last_cell: Tensor  # [B, d]


def _copy(tensor: Tensor) -> Array:
    return tensor.detach().clone(memory_format=torch.contiguous_format).numpy()


def _new_stacks(batch: int, steps: int, action_shape: torch.Size, bottom: Tensor, has_vectors: bool) -> Stacks:
    size = action_shape[:-1].numel()
    elements = (np.arange(steps + 1) | (_GROUP - 1)) + 1  # that each column has room for
    column_sizes = size * ((elements * size + LANES - 1) & -LANES)
    places = (steps + LANES) & -LANES
    values = np.zeros((batch, len(bottom), places))
    values[:, :, 0] = bottom.detach().numpy()
    return Stacks(
        is_nondeterministic=len(action_shape) > 1,
        cells=aligned_buffer(batch, int(column_sizes.sum())),
        columns=column_sizes.cumsum() - column_sizes,
        alpha=np.zeros((batch, (steps + 1 + _GROUP) * size + LANES)),
        moves=aligned_buffer(batch, steps, size, action_shape[-1]),
        scales=np.ones((batch, steps)),
        growth=np.zeros(batch),
        values=values,
        weights=aligned_buffer(batch, steps, size if has_vectors else 0, places),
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
        parallel_for(_forward, _forward_all, batch, lstm, stacks)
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
        parallel_for(_backward, _backward_all, len(states), lstm, ctx.stacks, d)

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
    has_vectors = weights.control.size(1) > action_shape.numel()
    stacks = _new_stacks(batch, steps, action_shape, weights.bottom, has_vectors)
    states, last_cell, controls = _Scan.apply(stacks, gate_inputs, control_inputs, *weights)
    if stacks.is_nondeterministic:
        # A wrong reading would spoil the later actions, but the first step that loses a run still has the right ones.
        actions = controls[..., : action_shape.numel()].unflatten(2, action_shape)
        scales, growth = torch.from_numpy(stacks.scales), torch.from_numpy(stacks.growth)
        if not guard.no_underflow(NumbaNondeterministic, actions, scales, growth):
            return None
    units = len(weights.control)
    return Scan(hidden=states[..., -units:], readings=states[..., :-units], last_cell=last_cell)
