"""The chart, which is the dynamic programme's table that turns a stack's actions into attention weights.

`Chart` is the interface, and `Recorded` joins a chart that is filled in place to autograd. The classes after those are
the storage that the two unbounded stacks share, one for each back end.
"""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.precision import handwritten_backward

Lengths = Sequence[int] | Tensor | None
Adjoint = list[Any]
Array = np.ndarray[Any, Any]
Tensors = Sequence[Tensor]


class Chart(Protocol):
    """The past of a batch of stacks. It can be advanced by a whole sequence, or by any number of steps at a time."""

    def advance(self, actions: Tensor, lengths: Lengths = None) -> Tensor:
        """The actions [B, k, ...] of the next k steps -> their weights [B, k, S, elements pushed so far].

        The superposition stack has S = 1; the nondeterministic one has the bottom element first.

        `lengths` are only for a chart that is advanced once. As a list they are in descending order, and steps beyond
        them are not read and have zero weights. As a tensor [B], which the host need not wait for, they are in any
        order, and a chart is free to take the steps beyond them.
        """

    def reorder(self, order: Tensor) -> None:
        """Let row i continue from the old row order[i]. Gradients do not flow across this."""


def active_rows(batch: int, steps: int, lengths: Lengths) -> list[int]:
    """How many sequences take each step, up to the last step that any takes."""
    if lengths is None or isinstance(lengths, Tensor):
        return [batch] * steps
    return [sum(n > step for n in lengths) for step in range(lengths[0])]


def per_step(mask: Tensor, like: Tensor) -> Tensor:
    """mask [B, k] or [B], with axes of size 1 added until it broadcasts against like [B, k, ...]."""
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))


def cleared(steps: Tensor, padding: Tensor) -> Tensor:
    """steps [B, k, ...] with zeros where padding [B, k] is true."""
    return steps.masked_fill(per_step(padding, steps), 0)


def last_steps(steps: Tensor, count: int, lengths: Tensor | None) -> Tensor:
    """steps [B, count + k, ...] -> a copy of each row's last `count`, where only lengths [B] of the k are real."""
    if lengths is None:
        return steps[:, -count:].clone()
    rows = torch.arange(steps.size(0), device=steps.device)[:, None]
    return steps[rows, lengths[:, None] + torch.arange(count, device=steps.device)]


class _Advance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, actions: Tensor, link: Tensor | None, chart: "Recorded", lengths: Lengths) -> Any:
        weights = chart.forward(actions, lengths)
        ctx.chart = copy.copy(chart)
        ctx.lengths = lengths
        ctx.save_for_backward(actions, weights)
        ctx.set_materialize_grads(False)
        return weights, actions.new_empty(0)

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor | None, d_link: Tensor | None) -> Any:
        return _backward(ctx, torch.zeros_like(ctx.saved_tensors[1]) if d_weights is None else d_weights, d_link)


@handwritten_backward
def _backward(ctx: Any, d_weights: Tensor, d_link: Tensor | None) -> Any:
    actions, weights = ctx.saved_tensors
    chart = ctx.chart
    if d_link is None:  # no later step takes part in this backward pass
        chart.adjoint[:] = chart.new_adjoint()
    d_actions = chart.backward(actions, ctx.lengths, weights, d_weights)
    if not ctx.needs_input_grad[1]:
        chart.adjoint.clear()
    return d_actions, actions.new_empty(0) if ctx.needs_input_grad[1] else None, None, None


class Recorded:
    """A chart that is filled in place, and whose backward pass fills one adjoint for all calls.

    Memory therefore does not depend on how many calls made it. Entries that a backward pass needs never change once
    written, and attributes are replaced rather than changed, so a shallow copy is a snapshot.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.adjoint: Adjoint = []  # shared by all snapshots
        self._link: Tensor | None = None  # makes autograd visit the calls in reverse order

    def records(self, actions: Tensor) -> bool:
        """Whether autograd would record a call with these actions."""
        return torch.is_grad_enabled() and (actions.requires_grad or self._link is not None)

    def advance(self, actions: Tensor, lengths: Lengths = None) -> Tensor:
        if not self.records(actions):
            self.detach()
            with torch.no_grad():
                return self.forward(actions, lengths)
        link = self._link
        self._link = None  # or the snapshot would hold it
        weights, self._link = _Advance.apply(actions, link, self, lengths)
        return weights

    def detach(self) -> None:
        """Let no gradient pass from later calls to those so far."""
        self._link = None
        self.adjoint = []

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        """`advance` outside autograd."""
        raise NotImplementedError

    def new_adjoint(self) -> Adjoint:
        """Zero gradients for the chart, as the backward pass of the last call starts with them."""
        raise NotImplementedError

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        """Undo the last `forward`: add to the adjoint of earlier steps, and return the gradient of the actions."""
        raise NotImplementedError

    def reorder(self, order: Tensor) -> None:
        raise NotImplementedError


class ReferenceChart:
    """A `Chart` under plain autograd, in float64. With no bound, its memory is cubic in length."""

    def __init__(self) -> None:
        self._past: list[Tensor] = []

    def advance(self, actions: Tensor, lengths: Lengths = None) -> Tensor:
        batch, steps = actions.shape[:2]
        weights = []
        for step, rows in enumerate(active_rows(batch, steps, lengths)):
            now = actions[:rows, step].double()
            *self._past, top = self._step(now, *(part[:rows] for part in self._past or self._start(now)))
            weights.append(F.pad(top, (0, steps - 1 - step, 0, 0, 0, batch - rows)))
        return torch.stack(weights, dim=1).to(actions.dtype)

    def reorder(self, order: Tensor) -> None:
        self._past = [part[order] for part in self._past]

    _start: Any  # actions -> the past before any step
    _step: Any  # actions and the past -> the longer past, and the weights


class TorchChart(Recorded):
    """A batched PyTorch step over a dense chart, differentiated by taking each step again.

    Steps count from 1. Subclasses lay the chart out, and define the step.
    """

    _dtype: torch.dtype | None = None
    _bottoms = 0

    def __init__(self) -> None:
        super().__init__()
        self._buffers: Tensors = ()
        self._capacity = 0

    def _allocate(self, actions: Tensor, capacity: int) -> Tensors:
        """An empty chart for the batch of `actions`, with room for `capacity` steps."""
        raise NotImplementedError

    def _before(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        """Views of all that step t reads."""
        raise NotImplementedError

    def _slots(self, buffers: Tensors, rows: int, t: int) -> Tensors:
        """Views of what step t writes."""
        raise NotImplementedError

    def _step(self, actions: Tensor, past: Tensors) -> tuple[Tensors, Tensor, Any]:
        """What goes in the slots, the weights [B, S, elements], and notes for `_keep`."""
        raise NotImplementedError

    def _keep(self, notes: list[Any], steps: int) -> None:
        """Receives the notes of each step of a call."""

    def forward(self, actions: Tensor, lengths: Lengths) -> Tensor:
        batch, steps = actions.shape[:2]
        first = self.steps + 1
        exact = actions.to(self._dtype)
        self.steps += steps
        if self.steps > self._capacity:
            old = self._buffers
            self._capacity = max(self.steps, self._capacity * 3 // 2)
            self._buffers = self._allocate(exact, self._capacity)
            if old:
                views = (self._before(buffers, batch, first) for buffers in (self._buffers, old))
                for view, kept in zip(*views, strict=True):
                    view.copy_(kept)
        weights = actions.new_zeros(batch, steps, actions.shape[2:-1].numel(), self.steps + self._bottoms)
        notes = []
        for step, rows in enumerate(active_rows(batch, steps, lengths)):
            new, top, note = self._step(exact[:rows, step], self._before(self._buffers, rows, first + step))
            for slot, value in zip(self._slots(self._buffers, rows, first + step), new, strict=True):
                slot.copy_(value)
            weights[:rows, step, :, : top.size(2)] = top
            notes.append(note)
        self._keep(notes, steps)
        return weights

    def new_adjoint(self) -> Adjoint:
        return [torch.zeros_like(buffer) for buffer in self._buffers]

    def backward(self, actions: Tensor, lengths: Lengths, weights: Tensor, d_weights: Tensor) -> Tensor:
        batch, steps = actions.shape[:2]
        d_actions = torch.zeros_like(actions)
        for step, rows in reversed(list(enumerate(active_rows(batch, steps, lengths)))):
            t = self.steps - steps + step + 1
            inputs = (actions[:rows, step].to(self._dtype), *self._before(self._buffers, rows, t))
            inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
            with torch.enable_grad():
                new, top, _ = self._step(inputs[0], inputs[1:])
            d_outputs = (*self._slots(self.adjoint, rows, t), d_weights[:rows, step, :, : top.size(2)].to(top.dtype))
            d_now, *d_past = torch.autograd.grad((*new, top), inputs, d_outputs, materialize_grads=True)
            d_actions[:rows, step] = d_now
            for view, gradient in zip(self._before(self.adjoint, rows, t), d_past, strict=True):
                view += gradient
        return d_actions

    def reorder(self, order: Tensor) -> None:
        self._buffers = [buffer[order] for buffer in self._buffers]


def as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


def aligned_buffer(*shape: int) -> Array:
    """An empty float64 array that starts on a cache line, as numpy's own do not."""
    return torch.empty(shape, dtype=torch.float64, device="cpu").numpy()


class NumbaChart(Recorded):
    """Float64 columns, one for each step of each sequence, packed into one array.

    A table gives each column's place. So a sequence takes only the room that its length needs, and beam search reorders
    the table while the columns stay where they are.
    """

    def __init__(self) -> None:
        super().__init__()
        self._cells = aligned_buffer(0)
        self._used = 0
        self._columns: Array = np.empty((0, 0), np.int64)  # [B, 1 + steps]; column 0 is the stack before any step

    def _extend(self, actions: Tensor, lengths: Lengths, size: int, lanes: int) -> None:
        """Make room for these steps. Column t has `size` rows of (t + 1) * `size` cells, padded to whole `lanes`."""
        batch, steps = actions.shape[:2]
        first = self._columns.shape[1]
        self._counts = np.full(batch, steps, np.int64) if lengths is None else np.array(lengths, np.int64)
        t = np.arange(first, self.steps + steps + 1)
        sizes = (size * (((t + 1) * size + lanes - 1) & -lanes)) * (t <= self.steps + self._counts[:, None])
        ends = self._used + sizes.cumsum().reshape(sizes.shape)
        used = int(ends[-1, -1])
        if used > len(self._cells):
            old = self._cells
            self._cells = aligned_buffer(max(used, 3 * len(old)))
            self._cells[: self._used] = old[: self._used]
        self._columns = np.concatenate([self._columns, ends - sizes], axis=1) if first else ends - sizes
        self._used = used
        self.steps += steps

    def _new_cells_adjoint(self) -> Adjoint:
        # Each thread zeroes its own sequences, which leaves them in its cache. The flags say which are still to do.
        return [aligned_buffer(self._used), np.ones(len(self._columns), np.bool_)]

    def reorder(self, order: Tensor) -> None:
        self._columns = self._columns[order.numpy()]


def as_float64(tensor: Tensor) -> Tensor:
    return tensor.detach().double().contiguous()


def with_stride(rows: Tensor) -> tuple[Tensor, int]:
    return rows, rows.stride(0)


def _cells_after(steps: int, size: int) -> int:
    """Column t has `size` rows of (t + 1) * `size` cells."""
    return size * size * (steps + 1) * (steps + 2) // 2


class TritonChart(Recorded):
    """For each sequence, float64 columns of growing length, one after another.

    A call is one launch each way and a fixed number of tensor operations, none of which waits for the device.
    """

    _cells: Tensor

    def _extend(self, actions: Tensor, lengths: Lengths, size: int) -> None:
        """Make room for these steps."""
        batch, steps = actions.shape[:2]
        used = _cells_after(self.steps, size)
        needed = _cells_after(self.steps + steps, size)
        if not self.steps:
            self._cells = actions.new_empty(batch, needed, dtype=torch.float64)
        elif needed > self._cells.size(1):
            old = self._cells
            self._cells = old.new_empty(batch, max(needed, 2 * used))
            self._cells[:, :used] = old[:, :used]
        if lengths is None:
            self._counts = actions.new_full((batch,), steps, dtype=torch.int32)
        else:
            self._counts = torch.as_tensor(lengths, dtype=torch.int32, device=actions.device)
        self._call = self.steps, steps  # how many steps were done before it, and how many it takes
        self.steps += steps

    def reorder(self, order: Tensor) -> None:
        self._cells = self._cells.index_select(0, order)
