"""The Numba back end of a recurrent layer, for the CPU: `GateKernels`, the Mogrifier rounds, and a compiled time loop.

Each inner loop writes one array, which keeps LLVM's overlap checks few enough for it to vectorise.

The compiled time loop is for float32 layers whose weights stay in cache. Sequences are independent, so each thread
takes every `parts`-th one from start to end and never waits for another. A single step is too short for threads.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, kernel, parallel_for, parallel_kernel
from cas_lstm_plugins.ops.jit.matmul import matmul, pack_all, packed_at, padded
from cas_lstm_plugins.ops.jit.vectors import sigmoid, tanh
from cas_lstm_plugins.ops.recurrent.program import FIRST_RESULT, GATE, H_SLOT, REPLACE, X_SLOT, Adjoints, Program, Tape

_ZERO, _HALF, _ONE, _TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)
# Every thread reads every weight at every step. Beyond this many reads, splitting the products is faster.
_MOST_READS = 1 << 24
_MOST_THREADS_COUNTED = 8  # a weight that fits this many times is small enough for the cores' own caches


def view(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


@kernel
def _forward_row(
    capped: bool, z: Array, before: Array, below: Array, mix: Array, h: Array, c: Array, tanh_c: Array
) -> None:
    """`forward` for one row, whose gates are `z`."""
    d = len(c)
    i, f, u, o, g = z[:d], z[d : 2 * d], z[2 * d : 3 * d], z[3 * d : 4 * d], z[4 * d :]
    for j in range(len(g)):
        g[j] += mix[2, j] * before[j] + mix[3, j] * below[j]
    for block in (z[: 2 * d], z[3 * d :]):
        for j in range(len(block)):
            block[j] = sigmoid(block[j])
    for j in range(d):
        u[j] = tanh(u[j])
    for j in range(d):
        room = _ONE - f[j]
        c[j] = (room if capped & (i[j] > room) else i[j]) * u[j]
    if len(g):
        for j in range(d):
            c[j] += mix[0, j] * f[j] * before[j] + mix[1, j] * g[j] * below[j]
    else:
        for j in range(d):
            c[j] += f[j] * before[j]
    for j in range(d):
        tanh_c[j] = tanh(c[j])
    for j in range(d):
        h[j] = o[j] * tanh_c[j]


@kernel
def _backward_row(
    capped: bool,
    z: Array,
    before: Array,
    below: Array,
    mix: Array,
    tanh_c: Array,
    d_h: Array,
    d_c: Array,
    d_z: Array,
    d_before: Array,
    d_below: Array,
) -> None:
    """`backward` for one row, whose gates are `z`."""
    d = len(d_c)
    i, f, u, o, g = z[:d], z[d : 2 * d], z[2 * d : 3 * d], z[3 * d : 4 * d], z[4 * d :]
    d_i, d_f, d_u, d_o, d_g = d_z[:d], d_z[d : 2 * d], d_z[2 * d : 3 * d], d_z[3 * d : 4 * d], d_z[4 * d :]
    for j in range(d):
        d_c[j] += d_h[j] * o[j] * (_ONE - tanh_c[j] * tanh_c[j])
    for j in range(d):
        d_o[j] = d_h[j] * tanh_c[j] * o[j] * (_ONE - o[j])
    for j in range(d):
        d_i[j] = d_c[j] * u[j] * i[j] * (_ONE - i[j])
    for j in range(d):
        d_u[j] = d_c[j] * i[j] * (_ONE - u[j] * u[j])
    for j in range(d):
        d_f[j] = d_c[j] * before[j] * f[j] * (_ONE - f[j])
    if len(g):
        for j in range(d):
            d_f[j] *= mix[0, j]
        for j in range(d):
            d_g[j] = d_c[j] * mix[1, j] * below[j] * g[j] * (_ONE - g[j])
        for j in range(d):
            d_before[j] += d_c[j] * mix[0, j] * f[j] + d_g[j] * mix[2, j]
        for j in range(d):
            d_below[j] = d_c[j] * mix[1, j] * g[j] + d_g[j] * mix[3, j]
    else:
        for j in range(d):
            d_before[j] += d_c[j] * f[j]
    if capped:  # where the cap binds, 1 - f stands in for i
        for j in range(d):
            room = _ONE - f[j]
            without_cap = d_u[j]
            with_cap = d_c[j] * room * (_ONE - u[j] * u[j])
            d_u[j] = with_cap if i[j] > room else without_cap
        for j in range(d):
            room = _ONE - f[j]
            without_cap = d_f[j]
            with_cap = without_cap - d_c[j] * u[j] * f[j] * room
            d_f[j] = with_cap if i[j] > room else without_cap
        for j in range(d):
            d_i[j] *= _ZERO if i[j] > _ONE - f[j] else _ONE


@kernel
def forward(
    capped: bool, gates: Array, before: Array, below: Array, mix: Array, h: Array, c: Array, tanh_c: Array
) -> None:
    for b in range(len(gates)):
        _forward_row(capped, gates[b], before[b], below[b], mix, h[b], c[b], tanh_c[b])


@kernel
def backward(
    capped: bool,
    gates: Array,
    before: Array,
    below: Array,
    mix: Array,
    tanh_c: Array,
    d_h: Array,
    d_c: Array,
    d_gates: Array,
    d_before: Array,
    d_below: Array,
) -> None:
    for b in range(len(gates)):
        saved = (gates[b], before[b], below[b], mix, tanh_c[b])
        _backward_row(capped, *saved, d_h[b], d_c[b], d_gates[b], d_before[b], d_below[b])


def rounds_as_arrays(program: Program, backward: bool) -> tuple[Array, Array, Array, Array]:
    """The rounds as arrays: instructions [R, 5], biases [R, w], and the matrices from `pack_all`."""
    rows = [(round_.kind, round_.source, round_.target, round_.inputs, round_.outputs) for round_ in program.rounds]
    biases = np.zeros((len(rows), max((round_.outputs for round_ in program.rounds), default=0)), np.float32)
    for row, round_ in zip(biases, program.rounds, strict=True):
        row[: round_.outputs] = round_.bias.detach().numpy()
    matrices = [matrix if backward else matrix.t() for round_ in program.rounds for matrix in round_.matrices]
    return np.array(rows, np.intp).reshape(-1, 5), biases, *pack_all(matrices)


@kernel
def rounds_forward(
    rows: tuple[int, int, int], rounds: tuple[Array, ...], tape: tuple[Array, ...], scratch: Array
) -> None:
    """All rounds of one step. `rows` is one thread's range of the tape, and `scratch` holds any product of them."""
    first, end, stride = rows
    instructions, biases, panels, places = rounds
    slots, factors, inner = tape
    rank = inner.shape[2]
    for z in range(len(instructions)):
        kind, source, target, _, width = instructions[z]
        if rank:
            matmul(slots[source, first:end:stride], packed_at(panels, places, 2 * z), scratch, False)
            for k, r in enumerate(range(first, end, stride)):
                for j in range(rank):
                    inner[z, r, j] = scratch[k, j]
            matmul(inner[z, first:end:stride], packed_at(panels, places, 2 * z + 1), scratch, False)
        else:
            matmul(slots[source, first:end:stride], packed_at(panels, places, z), scratch, False)
        for k, r in enumerate(range(first, end, stride)):
            a = scratch[k]
            bias = biases[z]
            old = slots[target, r]
            result = slots[FIRST_RESULT + z, r]
            factor = result if kind == REPLACE else factors[z, r]
            for j in range(width):
                factor[j] = a[j] + bias[j]
            if kind == GATE:
                for j in range(width):
                    factor[j] = _TWO * sigmoid(factor[j])
            if kind != REPLACE:
                for j in range(width):
                    result[j] = factor[j] * old[j]


@kernel
def _rounds_backward(
    rows: tuple[int, int, int], rounds: tuple[Array, ...], tape: tuple[Array, ...], d_slots: Array, scratch: Array
) -> None:
    """`d_slots` [2 + R, rows, w or more] has the gradients so far of this step's slots."""
    first, end, stride = rows
    instructions, _, panels, places = rounds
    slots, factors, d_factors, d_inner = tape
    rank = d_inner.shape[2]
    for z in range(len(instructions) - 1, -1, -1):
        kind, source, target, inputs, width = instructions[z]
        for k, r in enumerate(range(first, end, stride)):
            d_result = d_slots[FIRST_RESULT + z, k]
            d_old = d_slots[target, k]
            d_a = d_factors[z, r]
            factor = factors[z, r]
            old = slots[target, r]
            if kind == REPLACE:
                for j in range(width):
                    d_a[j] = d_result[j]
                continue
            for j in range(width):
                d_old[j] += d_result[j] * factor[j]
            for j in range(width):
                d_a[j] = d_result[j] * old[j]
            if kind == GATE:
                for j in range(width):
                    d_a[j] *= factor[j] * (_ONE - _HALF * factor[j])
        if rank:
            matmul(d_factors[z, first:end:stride], packed_at(panels, places, 2 * z + 1), scratch, False)
            for k, r in enumerate(range(first, end, stride)):
                for j in range(rank):
                    d_inner[z, r, j] = scratch[k, j]
            matmul(d_inner[z, first:end:stride], packed_at(panels, places, 2 * z), scratch, False)
        else:
            matmul(d_factors[z, first:end:stride], packed_at(panels, places, z), scratch, False)
        for k in range(len(range(first, end, stride))):
            d_source = d_slots[source, k]
            term = scratch[k]
            for j in range(inputs):
                d_source[j] += term[j]


def suits_loop(program: Program) -> bool:
    """Whether this loop can run the layer, and is faster for it than the loop in Python."""
    weights = [weight for _, weight in program.reads] + [
        matrix for round_ in program.rounds for matrix in round_.matrices
    ]
    reads = sum(map(torch.numel, weights)) * min(torch.get_num_threads(), _MOST_THREADS_COUNTED)
    return program.w_hidden.dtype == torch.float32 and reads <= _MOST_READS


@kernel
def _forward_part(part: int, parts: int, *arguments: Any) -> None:
    """Run sequences `part`, `part + parts` and so on. `arguments` are those of `_arguments`, and then the tape."""
    starts, capped, reads, panels, places = arguments[:5]
    rounds = arguments[5:9]
    h0, c0, mask, gates, below, mix, h, c, tanh_c, slots, factors, inner = arguments[9:]
    widest = max(gates.shape[1], slots.shape[2], inner.shape[2])
    scratch = np.empty((len(h0) // parts + 1, padded(widest)), np.float32)
    for t in range(len(starts) - 1):
        first = starts[t] + part
        end = starts[t + 1]
        h_before, c_before = (h[starts[t - 1] :], c[starts[t - 1] :]) if t else (h0, c0)
        for r in range(first, end, parts):
            masked_h = slots[H_SLOT, r]
            last_h = h_before[r - starts[t]]
            kept = mask[r - starts[t]]
            for j in range(len(last_h)):
                masked_h[j] = last_h[j] * kept[j]
        rounds_forward((first, end, parts), rounds, (slots, factors, inner), scratch)
        for turn in range(len(reads)):
            n = len(reads) - 1 - turn if t % 2 else turn  # the last weight read is still in cache
            matmul(slots[reads[n], first:end:parts], packed_at(panels, places, n), scratch, t % 2 == 1)
            for k, r in enumerate(range(first, end, parts)):
                z = gates[r]
                term = scratch[k]
                for j in range(len(z)):
                    z[j] += term[j]
        for r in range(first, end, parts):
            _forward_row(capped, gates[r], c_before[r - starts[t]], below[r], mix, h[r], c[r], tanh_c[r])


@kernel
def _backward_part(part: int, parts: int, *arguments: Any) -> None:
    """As `_forward_part`, with the adjoints after the tape."""
    starts, capped, reads, panels, places = arguments[:5]
    rounds = arguments[5:9]
    _, c0, mask, gates, below, mix, _, c, tanh_c, slots, factors, _ = arguments[9:21]
    d_h0, d_c0, d_gates, d_below, d_h, d_c, d_x, d_factors, d_inner = arguments[21:]
    scratch = np.empty((len(c0) // parts + 1, padded(max(slots.shape[2], d_inner.shape[2]))), np.float32)
    d_slots = np.empty((len(slots), *scratch.shape), np.float32)
    for t in range(len(starts) - 2, -1, -1):
        first = starts[t] + part
        end = starts[t + 1]
        earlier = starts[max(t - 1, 0)]
        before, d_h_before, d_before = (c[earlier:], d_h[earlier:], d_c[earlier:]) if t else (c0, d_h0, d_c0)
        for r in range(first, end, parts):
            b = r - starts[t]
            saved = (gates[r], before[b], below[r], mix, tanh_c[r])
            _backward_row(capped, *saved, d_h[r], d_c[r], d_gates[r], d_before[b], d_below[r])
        if len(factors):
            d_slots.fill(0)
        for turn in range(len(reads)):
            n = len(reads) - 1 - turn if t % 2 else turn
            matmul(d_gates[first:end:parts], packed_at(panels, places, n), d_slots[reads[n]], t % 2 == 1)
        tape = (slots, factors, d_factors, d_inner)
        _rounds_backward((first, end, parts), rounds, tape, d_slots, scratch)
        for k, r in enumerate(range(first, end, parts)):
            d_last_h = d_h_before[r - starts[t]]
            d_masked_h = d_slots[H_SLOT, k]
            kept = mask[r - starts[t]]
            for j in range(len(d_last_h)):
                d_last_h[j] += d_masked_h[j] * kept[j]
            for j in range(d_x.shape[1]):
                d_x[r, j] = d_slots[X_SLOT, k, j]


@parallel_kernel
def _forward_parts(parts: int, *arguments: Any) -> None:
    for part in numba.prange(parts):
        _forward_part(numba.intp(part), parts, *arguments)


@parallel_kernel
def _backward_parts(parts: int, *arguments: Any) -> None:
    for part in numba.prange(parts):
        _backward_part(numba.intp(part), parts, *arguments)


def _arguments(program: Program, batch_sizes: Sequence[int], backward: bool) -> tuple[Any, ...]:
    """The first nine arguments of either kernel."""
    starts = np.array([0, *itertools.accumulate(batch_sizes)], np.intp)
    reads = np.array([slot for slot, _ in program.reads], np.intp)
    weights = pack_all([weight if backward else weight.t() for _, weight in program.reads])
    return starts, program.capped, reads, *weights, *rounds_as_arrays(program, backward)


def loop_forward(tape: Tape, program: Program, batch_sizes: Sequence[int]) -> None:
    """Fill the tape."""
    arrays = map(view, tape)
    arguments = _arguments(program, batch_sizes, backward=False)
    parallel_for(_forward_part, _forward_parts, batch_sizes[0], *arguments, *arrays)


def loop_backward(tape: Tape, adjoints: Adjoints, program: Program, batch_sizes: Sequence[int]) -> None:
    """Carry the gradients of h and c back through time."""
    arrays = map(view, (*tape, *adjoints))
    arguments = _arguments(program, batch_sizes, backward=True)
    parallel_for(_backward_part, _backward_parts, batch_sizes[0], *arguments, *arrays)
