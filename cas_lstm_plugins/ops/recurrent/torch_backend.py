"""The portable back end of a recurrent layer: `GateKernels` and `RoundKernels` in batched PyTorch, for any device.

A plain LSTM layer can also go whole through torch's own operator, which on a GPU is cuDNN's.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from cas_lstm_plugins.ops.packing import last_rows
from cas_lstm_plugins.ops.precision import no_autocast
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights, State

_through_sigmoid = torch.ops.aten.sigmoid_backward.grad_input
_through_tanh = torch.ops.aten.tanh_backward


def view(tensor: Tensor) -> Tensor:
    return tensor.detach()


def forward(
    capped: bool, gates: Tensor, before: Tensor, below: Tensor, mix: Tensor, h: Tensor, c: Tensor, tanh_c: Tensor
) -> None:
    d = c.size(1)
    i, f, u, o, *vertical = gates.split(d, dim=1)
    if vertical:
        vertical[0].addcmul_(before, mix[2]).addcmul_(below, mix[3])
    gates[:, : 2 * d].sigmoid_()
    u.tanh_()
    gates[:, 3 * d :].sigmoid_()
    torch.mul(f, before, out=c)
    if vertical:
        c.mul_(mix[0]).addcmul_(vertical[0] * below, mix[1])
    c.addcmul_(torch.minimum(i, 1 - f) if capped else i, u)
    torch.tanh(c, out=tanh_c)
    torch.mul(o, tanh_c, out=h)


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
    d = d_c.size(1)
    i, f, u, o, *vertical = gates.split(d, dim=1)
    d_i, d_f, d_u, d_o, *d_vertical = d_gates.split(d, dim=1)
    d_c += _through_tanh(d_h * o, tanh_c)
    _through_sigmoid(d_h * tanh_c, o, grad_input=d_o)
    d_kept = d_c * mix[0] if vertical else d_c
    admitted = i
    d_admitted = d_c * u
    d_forget = d_kept * before
    if capped:  # where the cap binds, 1 - f stands in for i
        admitted = torch.minimum(i, 1 - f)
        d_room = d_admitted * (i > 1 - f)
        d_admitted -= d_room
        d_forget -= d_room
    _through_sigmoid(d_admitted, i, grad_input=d_i)
    _through_tanh.grad_input(d_c * admitted, u, grad_input=d_u)
    _through_sigmoid(d_forget, f, grad_input=d_f)
    d_before.addcmul_(d_kept, f)
    if vertical:
        g = vertical[0]
        d_g = d_vertical[0]
        d_lifted = d_c * mix[1]
        _through_sigmoid(d_lifted * below, g, grad_input=d_g)
        d_before.addcmul_(d_g, mix[2])
        torch.mul(d_lifted, g, out=d_below).addcmul_(d_g, mix[3])


def round_forward(gated: bool, a: Tensor, target: Tensor, factor: Tensor, result: Tensor) -> None:
    factor.copy_(a.sigmoid_().mul_(2) if gated else a)
    torch.mul(factor, target, out=result)


def round_backward(gated: bool, d_result: Tensor, target: Tensor, factor: Tensor, d_a: Tensor) -> Tensor:
    d_target = d_result * factor
    torch.mul(d_target if gated else d_result, target, out=d_a)
    if gated:  # the derivative of g = 2 sigmoid is g (1 - g / 2)
        d_a.addcmul_(d_a, factor, value=-0.5)
    return d_target


def suits_cudnn(weights: LayerWeights, mask: Tensor | None) -> bool:
    """Whether this is a plain LSTM layer with no state dropout."""
    return weights.mix is None and not weights.capped and not weights.rounds and mask is None


def _flattened(weights: LayerWeights, dtype: torch.dtype) -> list[Tensor]:
    """Views of one buffer in cuDNN's order; it would otherwise warn, and copy them again."""
    parts = (weights.input.t(), weights.hidden.t(), weights.bias, torch.zeros_like(weights.bias))
    pieces = torch.cat([part.flatten() for part in parts]).to(dtype).split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def cudnn_scan(x: Tensor, state: State, weights: LayerWeights, batch_sizes: Sequence[int]) -> State:
    """As `reference.scan`, but c is NaN before each sequence's last step: cuDNN keeps those cells to itself.

    It runs in x's dtype, since narrow weights would make cuDNN's cells narrow too.
    """
    initial = [part.to(x.dtype).contiguous()[None] for part in state]
    parameters = _flattened(weights, x.dtype)
    options = {"has_biases": True, "num_layers": 1, "dropout": 0.0, "bidirectional": False}
    lstm = functools.partial(torch.lstm, hx=initial, params=parameters, train=torch.is_grad_enabled(), **options)
    cells = x.new_full((len(x), weights.hidden.size(0)), torch.nan)
    with no_autocast(x):
        if batch_sizes[0] == batch_sizes[-1]:  # with no copy from the host, which a CUDA graph could not capture
            h, _, c = lstm(x.unflatten(0, (len(batch_sizes), -1)), batch_first=False)
            return h.flatten(0, 1), torch.cat([cells[batch_sizes[0] :], c[0]])
        sizes = torch.tensor(batch_sizes, device="cpu")
        h, _, c = lstm(x, sizes)
    return h, cells.index_copy(0, last_rows(sizes).to(x.device, non_blocking=True), c[0])
