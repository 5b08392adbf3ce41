"""A plain LSTM layer through torch's own operator, which on a GPU is cuDNN's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cas_lstm_plugins.ops.packing import last_rows
from cas_lstm_plugins.ops.precision import no_autocast
from cas_lstm_plugins.ops.recurrent.weights import LayerWeights, State


def suits(weights: LayerWeights, mask: Tensor | None) -> bool:
    return weights.mix is None and not weights.capped and not weights.rounds and mask is None


def _flattened(weights: LayerWeights, dtype: torch.dtype) -> list[Tensor]:
    """Views of one buffer in cuDNN's order; it would otherwise warn, and copy them again."""
    parts = (weights.input.t(), weights.hidden.t(), weights.bias, torch.zeros_like(weights.bias))
    pieces = torch.cat([part.flatten() for part in parts]).to(dtype).split([part.numel() for part in parts])
    return [piece.view(part.shape) for piece, part in zip(pieces, parts, strict=True)]


def scan(x: Tensor, state: State, weights: LayerWeights, batch_sizes: Sequence[int]) -> State:
    """As `reference.scan`, but c is NaN before each sequence's last step: cuDNN keeps those cells to itself.

    It runs in x's dtype, since narrow weights would make cuDNN's cells narrow too.
    """
    initial = [part.to(x.dtype).contiguous()[None] for part in state]
    sizes = torch.tensor(batch_sizes, device="cpu")
    with no_autocast(x):
        options = (initial, _flattened(weights, x.dtype), True, 1, 0.0, torch.is_grad_enabled(), False)
        if batch_sizes[0] == batch_sizes[-1]:
            h, _, c = torch.lstm(x.unflatten(0, (len(batch_sizes), -1)), *options, False)
        else:
            h, _, c = torch.lstm(x, sizes, *options)
    h, last = h.flatten(0, -2), last_rows(sizes).to(x.device, non_blocking=True)
    return h, torch.full_like(h, torch.nan).index_copy(0, last, c[0])
