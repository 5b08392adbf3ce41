"""Running a recurrent stack over a padded batch without packing it; and packing an encoder's weights for inference.

Packing needs the lengths on the host, which a CUDA graph cannot wait for. Here every row takes every step instead, with
its real tokens first, so that the steps of padding come too late to change a result.
"""

from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from cas_lstm_plugins.models.base import with_packed_weights
from cas_lstm_plugins.nn.multilayer_rnn import keep_packed
from cas_lstm_plugins.nn.stacked_lstm import StackedLSTM

_Module = TypeVar("_Module", bound=nn.Module)


class PaddedOutput(NamedTuple):
    """L is the number of layers, and e the width of all directions together."""

    outputs: Tensor  # [B, T, e], at the positions of their tokens; arbitrary at padding
    hidden: Tensor  # [B, L, e], after each direction's last real token
    cells: Tensor  # [B, L, e]


def with_packed_layers(encoder: _Module) -> _Module:
    """A twin for inference. It shares the encoder's weights, and its recurrent layers pack theirs once."""
    twin = with_packed_weights(encoder, rows=1)
    keep_packed(twin, for_any_batch=True)
    return twin


def reading_order(padding: Tensor, backwards: bool) -> Tensor:
    """padding [B, T] -> for each step and then each row, the flat position [T * B] that it reads."""
    batch, length = padding.shape
    positions = torch.arange(length, device=padding.device).expand(batch, length)
    turns = (-positions if backwards else positions).masked_fill(padding, length)
    row_starts = length * torch.arange(batch, device=padding.device)
    return (turns.argsort(dim=1, stable=True).t() + row_starts).flatten()


def run_padded(rnn: StackedLSTM, x: Tensor, padding: Tensor, with_cells: bool = True) -> PaddedOutput:
    """What `rnn` gives for the packed form of x [B, T, m], where padding [B, T] may be true on either side.

    Without `with_cells` the final cells may be NaN, which lets plain layers run on cuDNN.
    """
    batch, length = padding.shape
    last_rows = ((~padding).sum(1) - 1) * batch + torch.arange(batch, device=x.device)
    zeros = x.new_zeros(batch, rnn.hidden_size)
    initial = [(zeros, zeros)] * rnn.num_layers
    outputs, hidden, cells = [], [], []
    for index, direction in enumerate(rnn.directions):
        order = reading_order(padding, backwards=index == 1)
        rows = x.flatten(0, 1).index_select(0, order)
        output, layers = direction(rows, initial, [batch] * length, all_cells=with_cells)
        outputs.append(torch.zeros_like(output).index_copy(0, order, output).unflatten(0, (batch, length)))
        hidden.append(torch.stack([h.index_select(0, last_rows) for h, _ in layers], dim=1))
        cells.append(torch.stack([c.index_select(0, last_rows) for _, c in layers], dim=1))
    return PaddedOutput(
        outputs=torch.cat(outputs, dim=2).to(x.dtype),
        hidden=torch.cat(hidden, dim=2).to(x.dtype),
        cells=torch.cat(cells, dim=2).to(x.dtype),
    )
