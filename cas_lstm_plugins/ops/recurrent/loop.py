"""The time loop in Python, a product and a gate kernel a step, for any device, dtype and size."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from cas_lstm_plugins.ops.linear.products import RepeatedProduct
from cas_lstm_plugins.ops.recurrent.gates import GateKernels
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape


def schedule(batch_sizes: Sequence[int]) -> list[tuple[slice, slice | None]]:
    """Each step's rows, and the rows of the same sequences one step earlier (None: the initial state)."""
    starts = [0, *itertools.accumulate(batch_sizes)]
    return [
        (slice(starts[t], starts[t + 1]), slice(starts[t - 1], starts[t - 1] + size) if t else None)
        for t, size in enumerate(batch_sizes)
    ]


def forward(kernels: GateKernels, tape: Tape, w_hidden: Tensor, batch_sizes: Sequence[int]) -> None:
    """Fill the tape, for the recurrent weight [G * d, d]."""
    recur = RepeatedProduct(w_hidden, batch_sizes[0])
    _, c0, gates, below, mix, h, c, tanh_c = map(kernels.view, tape)
    for now, earlier in schedule(batch_sizes):
        z = gates[now]
        z += kernels.view(recur(tape.h0 if earlier is None else tape.h[earlier]))
        kernels.forward(z, c0 if earlier is None else c[earlier], below[now], mix, h[now], c[now], tanh_c[now])


def backward(
    kernels: GateKernels, tape: Tape, adjoints: Adjoints, w_hidden: Tensor, batch_sizes: Sequence[int]
) -> None:
    """Carry the gradients of h and c back through time."""
    recur = RepeatedProduct(w_hidden.t(), batch_sizes[0])
    _, c0, gates, below, mix, _, c, tanh_c = map(kernels.view, tape)
    d_h0, d_c0, d_gates, d_below, d_h, d_c = map(kernels.view, adjoints)
    for now, earlier in reversed(schedule(batch_sizes)):
        before, d_h_before, d_before = (c0, d_h0, d_c0) if earlier is None else (c[earlier], d_h[earlier], d_c[earlier])
        saved = (gates[now], before, below[now], mix, tanh_c[now])
        kernels.backward(*saved, d_h[now], d_c[now], d_gates[now], d_before, d_below[now])
        d_h_before += kernels.view(recur(adjoints.gates[now]))
