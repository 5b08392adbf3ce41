"""The two stacks over whole, padded sequences."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.stack.chart import Lengths, cleared
from cas_lstm_plugins.ops.stack.state import StackState

_SHORT = 64  # steps; up to here, a second group of sequences costs more than the padding that it saves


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


def run_stack(
    actions: Tensor, values: Tensor, bottom: Tensor | None, mask: Tensor | None, weigh: bool, backend: str
) -> tuple[Tensor, Tensor | None]:
    """`StackState.advance` from empty stacks, skipping the steps where mask [B, n] is true. Weights only if `weigh`."""
    batch, steps, width = values.shape
    if mask is not None and (mask.dtype != torch.bool or mask.shape != (batch, steps)):
        raise UserError(
            f"padding_mask is {mask.dtype} {list(mask.shape)}. Give a bool tensor {[batch, steps]}, true at padding."
        )
    if mask is not None and mask.device != values.device:
        raise UserError(f"padding_mask is on {mask.device} and the values on {values.device}. Move it with .to().")
    if batch and steps and (mask is None or (mask.is_cpu and not mask.any())):
        return StackState(bottom, backend).advance(actions, values)

    groups = list(_groups(mask, backend)) if mask is not None and batch and steps else []
    size, bottoms = actions.shape[2:-1].numel(), int(bottom is not None)
    dtype = torch.promote_types(torch.promote_types(actions.dtype, values.dtype), torch.float32)
    readings = values.new_zeros(batch * steps, size, width, dtype=dtype)
    if not groups:  # sums of nothing keep such a batch attached to the graph
        readings = readings + sum(tensor[:0].sum() for tensor in (actions, values, bottom) if tensor is not None)
    weights = values.new_zeros(batch * steps, size, bottoms + steps, dtype=dtype) if weigh else None
    for rows, longest, lengths in groups:
        assert mask is not None
        is_padding, places = (part[:, :longest] for part in mask[rows].sort(dim=1, stable=True))
        index = (rows[:, None] * steps + places).flatten()
        packed_actions, packed_values = (
            cleared(tensor.flatten(0, 1).index_select(0, index).unflatten(0, places.shape), is_padding)
            for tensor in (actions, values)
        )
        state = StackState(None if bottom is None else bottom[rows], backend)
        read, weighed = state.advance(packed_actions, packed_values, lengths)
        if isinstance(lengths, Tensor):  # the chart may have taken the steps of padding
            read, weighed = cleared(read, is_padding), cleared(weighed, is_padding) if weigh else weighed
        readings = readings.index_copy(0, index, read.flatten(0, 1).to(dtype))
        if weights is not None:
            columns = F.pad(places + bottoms, (bottoms, 0))[:, None, None].expand_as(weighed)
            spread = weighed.new_zeros(*weighed.shape[:3], bottoms + steps).scatter(3, columns, weighed)
            weights = weights.index_copy(0, index, spread.flatten(0, 1).to(dtype))
    return readings.unflatten(0, (batch, steps)), None if weights is None else weights.unflatten(0, (batch, steps))


def _result(
    parts: tuple[Tensor, Tensor | None], actions: Tensor, values: Tensor, weigh: bool
) -> Tensor | tuple[Tensor, Tensor]:
    dtype = torch.promote_types(actions.dtype, values.dtype)
    readings, weights = parts
    readings = readings.view(*actions.shape[:-1], readings.size(-1)).to(dtype)
    if not weigh or weights is None:
        return readings
    return readings, weights.view(*actions.shape[:-1], weights.size(-1)).to(dtype)


def _check(name: str, actions: Tensor, values: Tensor, well_shaped: bool, shape: str) -> None:
    if not well_shaped:
        raise UserError(f"{name} is {list(actions.shape)}; it must be {shape}.")
    if values.dim() != 3 or values.shape[:2] != actions.shape[:2]:
        raise UserError(f"values is {list(values.shape)}; it must be [{actions.size(0)}, {actions.size(1)}, m].")
    if not (actions.is_floating_point() and values.is_floating_point()):
        raise UserError(f"{name} is {actions.dtype} and values is {values.dtype}. Give floating-point tensors.")


def superposition_stack(
    probabilities: Tensor,
    values: Tensor,
    *,
    padding_mask: Tensor | None = None,
    return_weights: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The top of a stack that blends three actions at each step.

    probabilities [B, n, 3], as push, pop and no-op; values [B, n, m] -> readings [B, n, m].

    Steps where `padding_mask` [B, n] is true leave the stack alone, and read zeros. `return_weights` adds weights
    [B, n, n]: the share of each step's vector in each reading. What a row lacks of 1 is the empty stack.
    """
    _check("probabilities", probabilities, values, probabilities.shape[2:] == (3,), "[B, n, 3]")
    parts = run_stack(probabilities, values, None, padding_mask, return_weights, backend)
    return _result(parts, probabilities, values, return_weights)


def nondeterministic_stack(
    actions: Tensor,
    values: Tensor,
    bottom: Tensor,
    *,
    padding_mask: Tensor | None = None,
    return_weights: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The expected top of the stack over all runs of a vector pushdown automaton (DuSell and Chiang, 2024).

    actions [B, n, Q, G, 2QG + Q], values [B, n, m], bottom [m] or [B, m] -> readings [B, n, Q, G, m].

    `actions` are unnormalised log-weights from each state and top symbol: QG pushes and QG replacements, both by new
    state and then symbol, and Q pops. Minus infinity forbids an action; if no run is left, the readings are NaN.

    Steps where `padding_mask` [B, n] is true leave the stack alone, and read zeros. `return_weights` adds weights
    [B, n, Q, G, 1 + n]: the probability of each state, top symbol and top element, the bottom one first.
    """
    shape = actions.shape
    fits = len(shape) == 5 and shape[4] == shape[2] * (2 * shape[3] + 1) and shape[2] * shape[3] > 0
    _check("actions", actions, values, fits, "[B, n, Q, G, 2QG + Q]")
    batch, _, width = values.shape
    if bottom.shape not in ((width,), (batch, width)):
        raise UserError(f"bottom is {list(bottom.shape)}; it must be [{width}] or [{batch}, {width}].")
    bottoms = bottom.expand(batch, width)
    parts = run_stack(actions, values, bottoms, padding_mask, return_weights, backend)
    return _result(parts, actions, values, return_weights)
