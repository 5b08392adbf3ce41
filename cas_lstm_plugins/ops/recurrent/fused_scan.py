"""A whole layer as one autograd node.

Only what depends on the last step stays in the time loop. The weight gradients come after it, each as one large
product, and so does the input projection before it unless rounds change the input.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.ops.linear.products import product, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype
from cas_lstm_plugins.ops.recurrent import loop
from cas_lstm_plugins.ops.recurrent.gates import mix_gradient, vertical_inputs
from cas_lstm_plugins.ops.recurrent.program import FIRST_RESULT, X_SLOT, Program, compose
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape
from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, State


class _Setting(NamedTuple):
    """What the node needs besides the tensors that have gradients."""

    batch_sizes: Sequence[int]
    backend: str
    mask: Tensor
    rounds: int
    variant: str
    capped: bool

    def program(self, w_input: Tensor, w_hidden: Tensor, *of_rounds: Tensor) -> Program:
        each = len(of_rounds) // max(self.rounds, 1)
        rounds = [of_rounds[z * each : (z + 1) * each] for z in range(self.rounds)]
        return compose(w_input, w_hidden, rounds, self.variant, self.capped)


def _time_loops(backend: str, program: Program, x: Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
    if backend == "numba":
        from cas_lstm_plugins.ops.recurrent import loop_numba

        if x.dtype == program.w_hidden.dtype and loop_numba.suits(program):
            return loop_numba.forward, loop_numba.backward
    return functools.partial(loop.forward, backend), functools.partial(loop.backward, backend)


def _one_step_earlier(initial: Tensor, states: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    if batch_sizes[-1] == len(initial):
        return torch.cat([initial, states[: -len(initial)]])
    return torch.cat([initial if earlier is None else states[earlier] for _, earlier in loop.schedule(batch_sizes)])


def _round_buffers(x: Tensor, program: Program) -> tuple[Tensor, Tensor, Tensor]:
    """The tape's `slots`, `factors` and `inner`."""
    (rows, m), d, count = x.shape, program.w_hidden.size(1), len(program.rounds)
    slots = x.new_empty(FIRST_RESULT + count, rows, max(m, d) if count else d)
    if count:
        slots[X_SLOT, :, :m] = x
    return slots, x.new_empty(count, rows, slots.size(2)), x.new_empty(count, rows, program.rank)


def _round_gradients(program: Program, tape: Tape, adjoints: Adjoints) -> Iterator[Tensor]:
    for z, one in enumerate(program.rounds):
        source, d_a = tape.slots[one.source, :, : one.inputs], adjoints.factors[z, :, : one.outputs]
        pairs = [(adjoints.inner[z], source), (d_a, tape.inner[z])] if program.rank else [(d_a, source)]
        yield from (weight_gradient(d_y, x, one.bias.dtype) for d_y, x in pairs)
        yield d_a.sum(0)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        setting: _Setting,
        x: Tensor,
        below: Tensor,
        h0: Tensor,
        c0: Tensor,
        mix: Tensor,
        bias: Tensor,
        *weights: Tensor,
    ) -> State:
        program = setting.program(*weights)
        h, c, tanh_c = (x.new_empty(len(x), h0.size(1)) for _ in range(3))
        gates = bias.to(x.dtype).repeat(len(x), 1) if program.changes_x else product(x, program.w_input, bias)
        tape = Tape(h0, c0, setting.mask, gates, below, mix, h, c, tanh_c, *_round_buffers(x, program))
        run_forward, ctx.run_backward = _time_loops(setting.backend, program, x)
        run_forward(tape, program, setting.batch_sizes)
        ctx.save_for_backward(x, *tape, *weights)
        ctx.setting = setting
        return h, c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        (x, *saved), sizes = ctx.saved_tensors, ctx.setting.batch_sizes
        tape, program = Tape(*saved[: len(Tape._fields)]), ctx.setting.program(*saved[len(Tape._fields) :])
        d_h, d_c = (gradient.clone(memory_format=torch.contiguous_format) for gradient in (d_h, d_c))
        d_h0, d_c0 = torch.zeros_like(tape.h0), torch.zeros_like(tape.c0)
        d_gates, d_below, *d_rounds = map(torch.empty_like, (tape.gates, tape.below, tape.factors, tape.inner))
        d_x = x.new_empty(len(x), x.size(1) if program.rounds else 0)
        adjoints = Adjoints(d_h0, d_c0, d_gates, d_below, d_h, d_c, d_x, *d_rounds)
        ctx.run_backward(tape, adjoints, program, sizes)

        _, needs_x, _, _, _, needs_mix, needs_bias, needs_input, needs_hidden, *needs_rounds = ctx.needs_input_grad
        if needs_x and not program.changes_x:
            direct = product(d_gates, program.w_input.t())
            d_x = direct.add_(d_x) if program.rounds else direct
        last_x = tape.slots[program.last_x, :, : x.size(1)] if program.changes_x else x
        last_h, dtype = tape.slots[program.last_h, :, : d_h.size(1)], program.w_hidden.dtype
        d_mix = None
        if needs_mix:
            d_mix = mix_gradient(tape.gates, _one_step_earlier(tape.c0, tape.c, sizes), tape.below, d_c, d_gates)
        return (
            *(None, d_x if needs_x else None, d_below, d_h0, d_c0, d_mix),
            d_gates.sum(0) if needs_bias else None,
            weight_gradient(d_gates, last_x, dtype) if needs_input else None,
            weight_gradient(d_gates, last_h, dtype) if needs_hidden else None,
            *(_round_gradients(program, tape, adjoints) if any(needs_rounds) else [None] * len(needs_rounds)),
        )


def fused_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    mask: Tensor | None,
    backend: str,
) -> State:
    """The same function as `reference.scan`."""
    below, mix = vertical_inputs(x, below, weights.mix)
    h0, c0 = (part.to(x.dtype).contiguous() for part in state)
    mask = torch.ones_like(h0) if mask is None else mask.to(x.dtype).contiguous()
    setting = _Setting(batch_sizes, backend, mask, len(weights.rounds), weights.variant, weights.capped)
    of_rounds = (tensor for one in weights.rounds for tensor in (*one.matrices, one.bias))
    dtype = product_dtype(weights.input)
    narrow = [tensor.t().to(dtype) for tensor in (weights.bias, weights.input, weights.hidden, *of_rounds)]
    with no_autocast(x):
        return _Scan.apply(setting, x, below, h0, c0, mix, *narrow)
