"""Runs a stack over a batch of whole sequences, so that padding and length cost as little as they can.

The arguments are those of `api.run_stack`, with `mask` for `padding_mask` and `weigh` for `return_weights`.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.modes import needs_builtin_ops
from cas_lstm_plugins.ops.stack.chart import Lengths, cleared
from cas_lstm_plugins.ops.stack.guard import deferred_range_checks
from cas_lstm_plugins.ops.stack.state import StackState, check_length, check_padding_mask

_SHORT = 64  # steps; up to here, a second group of sequences costs more than the padding that it saves
_CHUNK = 1024  # steps of a bounded stack at once, so that its temporary tensors do not grow with the length


def _groups(mask: Tensor, backend: str) -> Iterator[tuple[Tensor, int, Lengths]]:
    """Rows of similar length, the steps that they need, and their lengths.

    So one long sequence does not size the charts of the rest. A GPU takes all rows together instead: they run side by
    side there, and reading their lengths would make the host wait.
    """
    counts = (~mask).sum(1)
    if not mask.is_cpu or choose_backend(backend, mask.device) == "triton":
        yield torch.arange(len(mask), device=mask.device), mask.size(1), counts
        return
    lengths = counts.tolist()
    rows = sorted((row for row, length in enumerate(lengths) if length), key=lambda row: -lengths[row])
    while rows:
        longest = lengths[rows[0]]
        size = sum(longest <= _SHORT or 2 * lengths[row] > longest for row in rows)
        yield torch.tensor(rows[:size], device=mask.device), longest, [lengths[row] for row in rows[:size]]
        rows = rows[size:]


def _run_padded(
    actions: Tensor, values: Tensor, bottom: Tensor | None, mask: Tensor, weigh: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    """`run_stack` with no bound, where padding would cost cubic time. Groups of rows run on their real steps alone."""
    batch, steps, _ = values.shape
    bottoms = int(bottom is not None)
    readings, weights = zero_results(actions, values, bottom, weigh, bound=None)
    readings = readings.flatten(0, 1)
    weights = None if weights is None else weights.flatten(0, 1)
    for rows, longest, lengths in _groups(mask, backend):
        is_padding, places = (part[:, :longest] for part in mask[rows].sort(dim=1, stable=True))
        index = (rows[:, None] * steps + places).flatten()
        packed_actions, packed_values = (
            cleared(tensor.flatten(0, 1).index_select(0, index).unflatten(0, places.shape), is_padding)
            for tensor in (actions, values)
        )
        state = StackState(None if bottom is None else bottom[rows], backend)
        group_readings, group_weights = state.advance(packed_actions, packed_values, lengths)
        assert group_weights is not None
        if isinstance(lengths, Tensor):  # the chart may have taken the steps of padding
            group_readings = cleared(group_readings, is_padding)
            group_weights = cleared(group_weights, is_padding) if weigh else group_weights
        readings = readings.index_copy(0, index, group_readings.flatten(0, 1))
        if weights is not None:
            columns = F.pad(places + bottoms, (bottoms, 0))[:, None, None].expand_as(group_weights)
            spread = group_weights.new_zeros(*group_weights.shape[:3], bottoms + steps)
            weights = weights.index_copy(0, index, spread.scatter(3, columns, group_weights).flatten(0, 1))
    return readings.unflatten(0, (batch, steps)), None if weights is None else weights.unflatten(0, (batch, steps))


def _run_bounded(
    actions: Tensor, values: Tensor, bottom: Tensor | None, mask: Tensor | None, weigh: bool, backend: str, bound: int
) -> tuple[Tensor, Tensor | None]:
    batch, steps, _ = values.shape
    used = min(bound, steps + 1)  # any more would never be filled
    state = StackState(bottom, backend, used)
    chunks = [actions.split(_CHUNK, dim=1), values.split(_CHUNK, dim=1)]
    masks = [None] * len(chunks[0]) if mask is None else mask.split(_CHUNK, dim=1)
    pieces = []
    bands = []
    for chunk_actions, chunk_values, chunk_mask in zip(*chunks, masks, strict=True):
        piece, band = state.advance(chunk_actions, chunk_values, padding_mask=chunk_mask)
        pieces.append(piece)
        if weigh and band is not None:
            bands.append(band)
    readings = torch.cat(pieces, dim=1)
    if not weigh:
        return readings, None
    if bands:
        return readings, F.pad(torch.cat(bands, dim=1), (bound - used, 0))
    # The weights of a stack of bounded depth are its readings when step t pushes the t-th unit vector.
    units = torch.eye(steps, dtype=values.dtype, device=values.device).expand(batch, -1, -1)
    return readings, StackState(None, backend, used).advance(actions, units, padding_mask=mask)[0]


def _run_builtin(
    actions: Tensor, values: Tensor, bottom: Tensor | None, mask: Tensor | None, weigh: bool, bound: int | None
) -> tuple[Tensor, Tensor | None]:
    """`run_stack` by torch's own operators, with no branch on the data: the reference, in float64 throughout."""
    dtype = _result_dtype(actions, values)
    actions = actions.double()
    values = values.double()
    with deferred_range_checks():  # never read: all that they could ask of the reference is float64
        if bound is None:
            readings, weights = StackState(bottom, "reference").advance(actions, values, padding_mask=mask)
        else:
            readings, weights = _run_bounded(actions, values, bottom, mask, weigh, "reference", bound)
    return readings.to(dtype), weights.to(dtype) if weigh and weights is not None else None


def _weighed_elements(steps: int, is_nondeterministic: bool, bound: int | None) -> int:
    """The size of the last axis of the weights."""
    if not is_nondeterministic:
        return steps
    return steps + 1 if bound is None else bound


def zero_results(
    actions: Tensor, values: Tensor, bottom: Tensor | None, weigh: bool, bound: int | None
) -> tuple[Tensor, Tensor | None]:
    """Zeros in the shapes and dtype of the results."""
    shape = (values.size(0), values.size(1), math.prod(actions.shape[2:-1]))
    dtype = _result_dtype(actions, values)
    readings = values.new_zeros(*shape, values.size(2), dtype=dtype)
    if not weigh:
        return readings, None
    elements = _weighed_elements(values.size(1), bottom is not None, bound)
    return readings, values.new_zeros(*shape, elements, dtype=dtype)


def _result_dtype(actions: Tensor, values: Tensor) -> torch.dtype:
    return torch.promote_types(torch.promote_types(actions.dtype, values.dtype), torch.float32)


def check_inputs(actions: Tensor, values: Tensor, bottom: Tensor | None, mask: Tensor | None) -> None:
    """Refuse tensors whose shapes or dtypes do not fit together. The messages use the public operators' names."""
    shape = actions.shape
    if bottom is None:
        name = "probabilities"
        expected = "[B, n, 3]"
        fits = shape[2:] == (3,)
    else:
        name = "actions"
        expected = "[B, n, Q, G, 2QG + Q]"
        fits = len(shape) == 5 and shape[4] == shape[2] * (2 * shape[3] + 1) and shape[2] * shape[3] > 0
    if not fits:
        raise UserError(f"{name} is {list(shape)}; it must be {expected}.")
    if values.dim() != 3 or values.shape[:2] != shape[:2]:
        raise UserError(f"values is {list(values.shape)}; it must be [{shape[0]}, {shape[1]}, m].")
    if not (actions.is_floating_point() and values.is_floating_point()):
        raise UserError(f"{name} is {actions.dtype} and values is {values.dtype}. Give floating-point tensors.")
    batch, _, width = values.shape
    if bottom is not None and bottom.shape != ((width,) if bottom.dim() == 1 else (batch, width)):
        raise UserError(f"bottom is {list(bottom.shape)}; it must be [{width}] or [{batch}, {width}].")
    check_padding_mask(mask, values)


def run_sequences(
    actions: Tensor,
    values: Tensor,
    bottom: Tensor | None,
    mask: Tensor | None,
    weigh: bool,
    backend: str,
    bound: int | None,
    length_limit: int | None,
) -> tuple[Tensor, Tensor | None]:
    """`run_stack` on real data, which decides what is skipped and what the range guard repeats."""
    check_inputs(actions, values, bottom, mask)
    batch, steps, width = values.shape
    check_length(steps, None if mask is None else mask.sum(1), length_limit, bottom is not None)
    bottom = None if bottom is None else bottom.expand(batch, width)
    if batch and steps and needs_builtin_ops():
        return _run_builtin(actions, values, bottom, mask, weigh, bound)
    if not (batch and steps) or (mask is not None and mask.is_cpu and mask.all()):
        readings, weights = zero_results(actions, values, bottom, weigh, bound)
        # Sums of nothing keep such a batch attached to the graph.
        return readings + sum(tensor[:0].sum() for tensor in (actions, values, bottom) if tensor is not None), weights
    if mask is not None and mask.is_cpu and not mask.any():
        mask = None
    if bound is not None:
        return _run_bounded(actions, values, bottom, mask, weigh, backend, bound)
    if mask is not None:
        return _run_padded(actions, values, bottom, mask, weigh, backend)
    readings, weights = StackState(bottom, backend).advance(actions, values)
    return readings, weights if weigh else None
