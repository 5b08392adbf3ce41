"""A whole layer as one autograd node.

Only the recurrent product and the gates stay in the time loop. The input projection comes before it and the weight
gradients after it, each as one large product.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.linear.products import RepeatedProduct, product, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype
from cas_lstm_plugins.ops.recurrent.gates import GateKernels, mix_gradient, vertical_inputs
from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, State

# A step's rows, and the rows of the same sequences one step earlier (None: the initial state).
_Rows = tuple[slice, slice | None]


def _schedule(batch_sizes: Sequence[int]) -> list[_Rows]:
    starts = [0, *itertools.accumulate(batch_sizes)]
    return [
        (slice(starts[t], starts[t + 1]), slice(starts[t - 1], starts[t - 1] + size) if t else None)
        for t, size in enumerate(batch_sizes)
    ]


def _one_step_earlier(initial: Tensor, states: Tensor, schedule: list[_Rows]) -> Tensor:
    return torch.cat([initial if earlier is None else states[earlier] for _, earlier in schedule])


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
        schedule: list[_Rows],
        kernels: GateKernels,
    ) -> State:
        gates = product(x, w_input, bias)
        h, c, tanh_c = (x.new_empty(len(x), h0.size(1)) for _ in range(3))
        recur = RepeatedProduct(w_hidden, len(h0))
        gates_, below_, mix_, c0_, h_, c_, tanh_c_ = map(kernels.view, (gates, below, mix, c0, h, c, tanh_c))
        for now, earlier in schedule:
            z = gates_[now]
            z += kernels.view(recur(h0 if earlier is None else h[earlier]))
            before = c0_ if earlier is None else c_[earlier]
            kernels.forward(z, before, below_[now], mix_, h_[now], c_[now], tanh_c_[now])
        ctx.save_for_backward(x, below, h0, c0, w_input, w_hidden, mix, gates, h, c, tanh_c)
        ctx.schedule, ctx.kernels = schedule, kernels
        return h, c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        x, below, h0, c0, w_input, w_hidden, mix, gates, h, c, tanh_c = ctx.saved_tensors
        schedule, kernels = ctx.schedule, ctx.kernels
        d_h, d_c = (gradient.clone(memory_format=torch.contiguous_format) for gradient in (d_h, d_c))
        d_gates, d_below, d_c0 = torch.empty_like(gates), torch.empty_like(below), torch.zeros_like(c0)
        recur = RepeatedProduct(w_hidden.t(), len(h0))
        gates_, below_, mix_, c0_, c_, tanh_c_ = map(kernels.view, (gates, below, mix, c0, c, tanh_c))
        d_h_, d_c_, d_c0_, d_gates_, d_below_ = map(kernels.view, (d_h, d_c, d_c0, d_gates, d_below))
        for now, earlier in reversed(schedule):
            before, d_before = (c0_, d_c0_) if earlier is None else (c_[earlier], d_c_[earlier])
            saved = (gates_[now], before, below_[now], mix_, tanh_c_[now])
            kernels.backward(*saved, d_h_[now], d_c_[now], d_gates_[now], d_before, d_below_[now])
            if earlier is not None:
                d_earlier = d_h_[earlier]
                d_earlier += kernels.view(recur(d_gates[now]))

        needs_x, _, needs_h0, _, needs_input, needs_hidden, needs_bias, needs_mix, _, _ = ctx.needs_input_grad
        return (
            product(d_gates, w_input.t()) if needs_x else None,
            d_below,
            recur(d_gates[: len(h0)]) if needs_h0 else None,
            d_c0,
            weight_gradient(d_gates, x, w_input.dtype) if needs_input else None,
            weight_gradient(d_gates, _one_step_earlier(h0, h, schedule), w_hidden.dtype) if needs_hidden else None,
            d_gates.sum(0) if needs_bias else None,
            mix_gradient(gates, _one_step_earlier(c0, c, schedule), below, d_c, d_gates) if needs_mix else None,
            None,
            None,
        )


def fused_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    kernels: GateKernels,
) -> State:
    """The same function as `reference.scan`."""
    below, mix = vertical_inputs(x, below, weights.mix)
    h0, c0 = (part.contiguous() for part in state)
    dtype = product_dtype(weights.input)
    narrow = (weight.to(dtype) for weight in (weights.input, weights.hidden, weights.bias))
    with no_autocast(x):
        return _Scan.apply(x, below, h0, c0, *narrow, mix, _schedule(batch_sizes), kernels)
