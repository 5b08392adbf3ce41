"""The layer as its equations, under autograd. Every fast path is tested against this."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, Round, State


def mogrify(x: Tensor, h: Tensor, maps: Sequence[Callable[[Tensor], Tensor]], variant: str) -> State:
    """x [B, m], h [B, d] and each round's affine map -> the x and h that the gates read."""
    if variant == "mlstm":
        return x, maps[0](h) * maps[1](x)
    first_x, first_h, zigzag = x, h, variant == "zigzag"
    for z, affine in enumerate(maps, 1):
        if z % 2:
            x = 2 * torch.sigmoid(affine(h if zigzag else first_h)) * x
        else:
            h = 2 * torch.sigmoid(affine(x if zigzag else first_x)) * h
    return x, h


def affine(weights: Round, x: Tensor) -> Tensor:
    return (functools.reduce(torch.matmul, weights.matrices, x.to(weights.bias.dtype)) + weights.bias).to(x.dtype)


class Gates(NamedTuple):
    i: Tensor
    f: Tensor
    u: Tensor
    o: Tensor
    g: Tensor | None


def gates(x: Tensor, h: Tensor, c: Tensor, below: Tensor | None, weights: LayerWeights) -> Gates:
    """Each [B, d], from x and h as the rounds have left them."""
    dtype = weights.input.dtype
    z = x.to(dtype) @ weights.input + h.to(dtype) @ weights.hidden + weights.bias
    z_i, z_f, z_u, z_o, *z_g = z.to(x.dtype).split(h.size(1), dim=1)
    i, f, u, o = torch.sigmoid(z_i), torch.sigmoid(z_f), torch.tanh(z_u), torch.sigmoid(z_o)
    if weights.capped:
        i = torch.where(i > 1 - f, 1 - f, i)
    if weights.mix is None:
        return Gates(i, f, u, o, None)
    _, _, peep_own, peep_below = weights.mix
    return Gates(i, f, u, o, torch.sigmoid(z_g[0] + peep_own * c + peep_below * below))


def step(x: Tensor, below: Tensor | None, state: State, weights: LayerWeights) -> State:
    """x [B, m], the lower layer's cell [B, d], (h, c) [B, d] -> the next (h, c)."""
    h, c = state
    x, h = mogrify(x, h, [functools.partial(affine, own) for own in weights.rounds], weights.variant)
    i, f, u, o, g = gates(x, h, c, below, weights)
    if weights.mix is None:
        c = i * u + f * c
    else:
        keep, lift, _, _ = weights.mix
        c = i * u + keep * f * c + lift * g * below
    return o * torch.tanh(c), c


def scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    mask: Tensor | None,
) -> State:
    """`step` over packed rows: x [N, m], below [N, d], (h, c) and mask [B, d] -> (h, c) [N, d]."""
    h, c = state
    hidden, cells, start = [], [], 0
    for size in batch_sizes:
        rows = slice(start, start + size)
        seen = h[:size] if mask is None else h[:size] * mask[:size]
        h, c = step(x[rows], None if below is None else below[rows], (seen, c[:size]), weights)
        hidden.append(h)
        cells.append(c)
        start += size
    return torch.cat(hidden), torch.cat(cells)
