"""A whole layer as one autograd node.

Only the recurrent product and the gates stay in the time loop. The input projection comes before it and the weight
gradients after it, each as one large product.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.linear.products import product, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype
from cas_lstm_plugins.ops.recurrent import loop
from cas_lstm_plugins.ops.recurrent.gates import gate_kernels, mix_gradient, vertical_inputs
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape
from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, State


def _time_loops(backend: str, w_hidden: Tensor, x: Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
    if backend == "numba":
        from cas_lstm_plugins.ops.recurrent import loop_numba

        if x.dtype == w_hidden.dtype and loop_numba.suits(w_hidden):
            return loop_numba.forward, loop_numba.backward
    kernels = gate_kernels(backend)
    return functools.partial(loop.forward, kernels), functools.partial(loop.backward, kernels)


def _one_step_earlier(initial: Tensor, states: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    if batch_sizes[-1] == len(initial):
        return torch.cat([initial, states[: -len(initial)]])
    return torch.cat([initial if earlier is None else states[earlier] for _, earlier in loop.schedule(batch_sizes)])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        below: Tensor,
        h0: Tensor,
        c0: Tensor,
        w_input: Tensor,
        w_hidden: Tensor,
        bias: Tensor,
        mix: Tensor,
        batch_sizes: Sequence[int],
        backend: str,
    ) -> State:
        h, c, tanh_c = (x.new_empty(len(x), h0.size(1)) for _ in range(3))
        tape = Tape(h0, c0, product(x, w_input, bias), below, mix, h, c, tanh_c)
        run_forward, ctx.run_backward = _time_loops(backend, w_hidden, x)
        run_forward(tape, w_hidden, batch_sizes)
        ctx.save_for_backward(x, w_input, w_hidden, *tape)
        ctx.batch_sizes = batch_sizes
        return h, c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        x, w_input, w_hidden, *saved = ctx.saved_tensors
        tape, sizes = Tape(*saved), ctx.batch_sizes
        d_h, d_c = (gradient.clone(memory_format=torch.contiguous_format) for gradient in (d_h, d_c))
        d_h0, d_c0 = torch.zeros_like(tape.h0), torch.zeros_like(tape.c0)
        d_gates, d_below = torch.empty_like(tape.gates), torch.empty_like(tape.below)
        ctx.run_backward(tape, Adjoints(d_h0, d_c0, d_gates, d_below, d_h, d_c), w_hidden, sizes)

        needs_x, _, _, _, needs_input, needs_hidden, needs_bias, needs_mix, _, _ = ctx.needs_input_grad
        d_x = product(d_gates, w_input.t()) if needs_x else None
        d_input = weight_gradient(d_gates, x, w_input.dtype) if needs_input else None
        d_bias = d_gates.sum(0) if needs_bias else None
        d_hidden = d_mix = None
        if needs_hidden:
            d_hidden = weight_gradient(d_gates, _one_step_earlier(tape.h0, tape.h, sizes), w_hidden.dtype)
        if needs_mix:
            d_mix = mix_gradient(tape.gates, _one_step_earlier(tape.c0, tape.c, sizes), tape.below, d_c, d_gates)
        return d_x, d_below, d_h0, d_c0, d_input, d_hidden, d_bias, d_mix, None, None


def fused_scan(
    x: Tensor, below: Tensor | None, state: State, weights: LayerWeights, batch_sizes: Sequence[int], backend: str
) -> State:
    """The same function as `reference.scan`."""
    below, mix = vertical_inputs(x, below, weights.mix)
    h0, c0 = (part.to(x.dtype).contiguous() for part in state)
    dtype = product_dtype(weights.input)
    narrow = (weight.to(dtype) for weight in (weights.input.t(), weights.hidden.t(), weights.bias))
    with no_autocast(x):
        return _Scan.apply(x, below, h0, c0, *narrow, mix, batch_sizes, backend)
