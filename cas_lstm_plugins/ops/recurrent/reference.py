"""The layer as its equations, under autograd. Every fast path is tested against this."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, State


def step(x: Tensor, below: Tensor | None, state: State, weights: LayerWeights) -> State:
    """x [B, m], the lower layer's cell [B, d], (h, c) [B, d] -> the next (h, c)."""
    h, c = state
    dtype = weights.input.dtype
    z = x.to(dtype) @ weights.input + h.to(dtype) @ weights.hidden + weights.bias
    z_i, z_f, z_u, z_o, *z_g = z.to(x.dtype).split(h.size(1), dim=1)
    i, f, u, o = torch.sigmoid(z_i), torch.sigmoid(z_f), torch.tanh(z_u), torch.sigmoid(z_o)
    if weights.mix is None:
        c = i * u + f * c
    else:
        keep, lift, peep_own, peep_below = weights.mix
        g = torch.sigmoid(z_g[0] + peep_own * c + peep_below * below)
        c = i * u + keep * f * c + lift * g * below
    return o * torch.tanh(c), c


def scan(x: Tensor, below: Tensor | None, state: State, weights: LayerWeights, batch_sizes: Sequence[int]) -> State:
    """`step` over packed rows: x [N, m], below [N, d], (h, c) [B, d] -> (h, c) [N, d]."""
    h, c = state
    hidden, cells, start = [], [], 0
    for size in batch_sizes:
        rows = slice(start, start + size)
        h, c = step(x[rows], None if below is None else below[rows], (h[:size], c[:size]), weights)
        hidden.append(h)
        cells.append(c)
        start += size
    return torch.cat(hidden), torch.cat(cells)
