"""The equations of the LSTM, the CAS-LSTM and the Mogrifier, in plain PyTorch under autograd.

`step` is the cell, and `mogrify` the rounds before it. Every fast back end is tested against this file.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

State = tuple[Tensor, Tensor]
VARIANTS = ("zigzag", "no-zigzag", "mlstm")


class Round(NamedTuple):
    """An affine map whose matrix may be a product."""

    matrices: tuple[Tensor, ...]  # [in, out], or [in, k] and [k, out]
    bias: Tensor  # [out]


class LayerWeights(NamedTuple):
    """Gate blocks are ordered i, f, u, o as in `torch.nn.LSTM`; a cell-aware layer has g as a fifth (G = 4 or 5).

    Every cell-aware variant is a choice of the four rows of `mix`, (keep, lift, peep_before, peep_below):

        g = sigmoid(z_g + peep_before * c_before + peep_below * c_below)
        c = i * u + keep * f * c_before + lift * g * c_below

    With the paper's λ, `keep` is 1 - λ, `lift` is λ, and the two peepholes are zero.

    The matrices are [in, out], the layout in which their gradients are cheapest to form.
    """

    input: Tensor  # [m, G * d]
    hidden: Tensor  # [d, G * d]
    bias: Tensor  # [G * d], fixed offsets included
    mix: Tensor | None  # [4, d]; None for a plain LSTM layer
    capped: bool = False  # min(i, 1 - f) takes the place of i
    rounds: tuple[Round, ...] = ()  # d -> m, m -> d and so on; for "mlstm", d -> d and m -> d
    variant: str = "zigzag"

    def round_tensors(self) -> list[Tensor]:
        """Each round's matrices and then its bias, in one flat list. `group_rounds` undoes this."""
        return [tensor for round_ in self.rounds for tensor in (*round_.matrices, round_.bias)]


def group_rounds(tensors: Sequence[Tensor], count: int) -> tuple[Round, ...]:
    """The `count` rounds in a list from `LayerWeights.round_tensors`."""
    if count == 0:
        return ()
    size = len(tensors) // count
    groups = [tensors[start : start + size] for start in range(0, len(tensors), size)]
    return tuple(Round(matrices=tuple(group[:-1]), bias=group[-1]) for group in groups)


def mogrify(x: Tensor, h: Tensor, maps: Sequence[Callable[[Tensor], Tensor]], variant: str) -> State:
    """x [B, m], h [B, d] and each round's affine map -> the x and h that the gates read.

    These are the rounds of the Mogrifier (Melis, Kočiský and Blunsom, 2020). Round z = 1, 2, ... has its own weights:

        x = 2 sigmoid(Q_z h + b_z) * x      if z is odd
        h = 2 sigmoid(R_z x + b_z) * h      if z is even

    In "zigzag" each sigmoid reads the latest x or h, and in "no-zigzag" the ones that were given. The multiplicative
    LSTM, "mlstm", leaves x alone and has (M_h h) * (M_x x) in place of h.
    """
    if variant == "mlstm":
        return x, maps[0](h) * maps[1](x)
    zigzag = variant == "zigzag"
    first_x = x
    first_h = h
    for index, affine in enumerate(maps):
        if index % 2 == 0:
            x = 2 * torch.sigmoid(affine(h if zigzag else first_h)) * x
        else:
            h = 2 * torch.sigmoid(affine(x if zigzag else first_x)) * h
    return x, h


def affine(weights: Round, x: Tensor) -> Tensor:
    """One round's map, x [B, in] -> [B, out]. Multiplies in the weights' dtype, and returns x's."""
    y = x.to(weights.bias.dtype)
    for matrix in weights.matrices:
        y = y @ matrix
    return (y + weights.bias).to(x.dtype)


class Gates(NamedTuple):
    """The input, forget, candidate, output and vertical gates. A plain LSTM layer has no vertical gate."""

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
    _, _, peep_before, peep_below = weights.mix
    return Gates(i, f, u, o, torch.sigmoid(z_g[0] + peep_before * c + peep_below * below))


def step(x: Tensor, below: Tensor | None, state: State, weights: LayerWeights) -> State:
    """x [B, m], the lower layer's cell [B, d], (h, c) [B, d] -> the next (h, c).

    This is the CAS-LSTM's cell (Choi, Kim and Lee, 2019). An upper layer's x is the h of the layer below it:

        i, f, o, g = sigmoid(W x + U h + b)      each with weights of its own
        u = tanh(W_u x + U_u h + b_u)
        c = i * u + (1 - λ) * f * c + λ * g * below
        h = o * tanh(c)

    A plain LSTM layer has no vertical forget gate g, and c = i * u + f * c. A Mogrifier runs `mogrify` first.
    """
    h, c = state
    x, h = mogrify(x, h, [functools.partial(affine, round_) for round_ in weights.rounds], weights.variant)
    i, f, u, o, g = gates(x, h, c, below, weights)
    if weights.mix is None:
        c = i * u + f * c
    else:
        keep, lift, _, _ = weights.mix  # 1 - λ and λ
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
    hidden = []
    cells = []
    start = 0
    for size in batch_sizes:
        rows = slice(start, start + size)
        masked_h = h[:size] if mask is None else h[:size] * mask[:size]
        h, c = step(x[rows], None if below is None else below[rows], (masked_h, c[:size]), weights)
        hidden.append(h)
        cells.append(c)
        start += size
    return torch.cat(hidden), torch.cat(cells)
