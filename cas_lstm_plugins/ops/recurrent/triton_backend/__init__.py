"""The Triton back end of a recurrent layer, for GPUs.

This file has `GateKernels` and `RoundKernels` for the step-by-step loop: one launch for all the arithmetic between two
products. The variants are run-time branches, since these kernels take less time to run than to launch.

The `persistent*` files run a whole layer in one launch instead, where that proves faster.
"""

import triton
import triton.language as tl
from torch import Tensor

from cas_lstm_plugins.ops.launching import kernel

_BLOCK = tl.constexpr(256)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero, where 1 - exp(-2x) would cancel, this is a Padé approximant."""
    square = x * x
    decay = tl.exp(-2 * tl.abs(x))
    near = x * (945 + square * (105 + square)) / (945 + square * (420 + 15 * square))
    far = (1 - decay) / (1 + decay)
    return tl.where(square < 0.0625, near, tl.where(x < 0, -far, far))


@kernel(warps=4)
def _gates(
    gates: tl.tensor,
    before: tl.tensor,
    below: tl.tensor,
    mix: tl.tensor,
    h: tl.tensor,
    c: tl.tensor,
    tanh_c: tl.tensor,
    size: tl.tensor,
    d: tl.tensor,
    cell_aware: tl.tensor,
    capped: tl.tensor,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = at < size
    unit = at % d
    z = gates + at // d * (4 + cell_aware) * d + unit
    i = tl.sigmoid(tl.load(z, live))
    f = tl.sigmoid(tl.load(z + d, live))
    u = tanh(tl.load(z + 2 * d, live))
    o = tl.sigmoid(tl.load(z + 3 * d, live))
    c_before = tl.load(before + at, live)
    cell = f * c_before
    if cell_aware != 0:
        lower = tl.load(below + at, live)
        peeps = tl.load(mix + 2 * d + unit) * c_before + tl.load(mix + 3 * d + unit) * lower
        g = tl.sigmoid(tl.load(z + 4 * d, live) + peeps)
        cell = tl.load(mix + unit) * cell + tl.load(mix + d + unit) * g * lower
        tl.debug_barrier()  # the gates are overwritten
        tl.store(z + 4 * d, g, live)
    cell += tl.where((capped != 0) & (i > 1 - f), 1 - f, i) * u
    squashed = tanh(cell)
    tl.debug_barrier()
    tl.store(z, i, live)
    tl.store(z + d, f, live)
    tl.store(z + 2 * d, u, live)
    tl.store(z + 3 * d, o, live)
    tl.store(c + at, cell, live)
    tl.store(tanh_c + at, squashed, live)
    tl.store(h + at, o * squashed, live)


@kernel(warps=4)
def _gates_back(
    gates: tl.tensor,
    before: tl.tensor,
    below: tl.tensor,
    mix: tl.tensor,
    tanh_c: tl.tensor,
    d_h: tl.tensor,
    d_c: tl.tensor,
    d_gates: tl.tensor,
    d_before: tl.tensor,
    d_below: tl.tensor,
    size: tl.tensor,
    d: tl.tensor,
    cell_aware: tl.tensor,
    capped: tl.tensor,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = at < size
    unit = at % d
    z = at // d * (4 + cell_aware) * d + unit
    i = tl.load(gates + z, live)
    f = tl.load(gates + z + d, live)
    u = tl.load(gates + z + 2 * d, live)
    o = tl.load(gates + z + 3 * d, live)
    squashed = tl.load(tanh_c + at, live)
    d_hidden = tl.load(d_h + at, live)
    d_cell = tl.load(d_c + at, live) + d_hidden * o * (1 - squashed * squashed)
    d_kept = d_cell
    d_c_before = tl.load(d_before + at, live)
    tl.debug_barrier()  # d_c and d_before are overwritten
    if cell_aware != 0:
        g = tl.load(gates + z + 4 * d, live)
        d_lifted = d_cell * tl.load(mix + d + unit)
        d_g = d_lifted * tl.load(below + at, live) * g * (1 - g)
        tl.store(d_gates + z + 4 * d, d_g, live)
        tl.store(d_below + at, d_lifted * g + d_g * tl.load(mix + 3 * d + unit), live)
        d_kept = d_cell * tl.load(mix + unit)
        d_c_before += d_g * tl.load(mix + 2 * d + unit)
    binds = (capped != 0) & (i > 1 - f)  # there, 1 - f stands in for i
    d_forget = d_kept * tl.load(before + at, live) - tl.where(binds, d_cell * u, 0.0)
    tl.store(d_gates + z, tl.where(binds, 0.0, d_cell * u * i * (1 - i)), live)
    tl.store(d_gates + z + d, d_forget * f * (1 - f), live)
    tl.store(d_gates + z + 2 * d, d_cell * tl.where(binds, 1 - f, i) * (1 - u * u), live)
    tl.store(d_gates + z + 3 * d, d_hidden * squashed * o * (1 - o), live)
    tl.store(d_c + at, d_cell, live)
    tl.store(d_before + at, d_c_before + d_kept * f, live)


@kernel(warps=4)
def _round(
    a: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    result: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    gated: tl.tensor,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = at < size
    place = at // width * stride + at % width
    value = tl.load(a + at, live)
    value = tl.where(gated != 0, 2 * tl.sigmoid(value), value)
    tl.store(factor + place, value, live)
    tl.store(result + place, value * tl.load(target + place, live), live)


@kernel(warps=4)
def _round_back(
    d_result: tl.tensor,
    target: tl.tensor,
    factor: tl.tensor,
    d_a: tl.tensor,
    d_target: tl.tensor,
    size: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    gated: tl.tensor,
) -> None:
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    live = at < size
    place = at // width * stride + at % width
    gradient = tl.load(d_result + at, live)
    value = tl.load(factor + place, live)
    slope = tl.where(gated != 0, value * (1 - 0.5 * value), 1.0)
    tl.store(d_a + place, gradient * tl.load(target + place, live) * slope, live)
    tl.store(d_target + at, gradient * value, live)


def _programs(rows: Tensor) -> int:
    return triton.cdiv(rows.numel(), _BLOCK.value)


def view(tensor: Tensor) -> Tensor:
    return tensor.detach()


def forward(
    capped: bool, gates: Tensor, before: Tensor, below: Tensor, mix: Tensor, h: Tensor, c: Tensor, tanh_c: Tensor
) -> None:
    cell_aware = mix.numel() > 0
    vertical = (below, mix) if cell_aware else (c, c)  # unread, but an empty tensor has no address
    _gates(_programs(c), gates, before, *vertical, h, c, tanh_c, c.numel(), c.size(1), int(cell_aware), int(capped))


def backward(
    capped: bool,
    gates: Tensor,
    before: Tensor,
    below: Tensor,
    mix: Tensor,
    tanh_c: Tensor,
    d_h: Tensor,
    d_c: Tensor,
    d_gates: Tensor,
    d_before: Tensor,
    d_below: Tensor,
) -> None:
    cell_aware = mix.numel() > 0
    if not cell_aware:
        below = mix = d_below = d_c
    buffers = (gates, before, below, mix, tanh_c, d_h, d_c, d_gates, d_before, d_below)
    _gates_back(_programs(d_c), *buffers, d_c.numel(), d_c.size(1), int(cell_aware), int(capped))


def round_forward(gated: bool, a: Tensor, target: Tensor, factor: Tensor, result: Tensor) -> None:
    _round(_programs(a), a, target, factor, result, a.numel(), a.size(1), target.stride(0), int(gated))


def round_backward(gated: bool, d_result: Tensor, target: Tensor, factor: Tensor, d_a: Tensor) -> Tensor:
    d_target = d_result.new_empty(d_result.shape)
    sizes = (d_result.numel(), d_result.size(1), target.stride(0))
    _round_back(_programs(d_result), d_result, target, factor, d_a, d_target, *sizes, int(gated))
    return d_target
