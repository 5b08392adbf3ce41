"""The state of a batch of stacks, which a decoder can advance any number of steps at a time.

`StackState` hands the work to a `Reader`, which turns a chart's weights into readings. Each kind of reader keeps the
pushed vectors that it needs, and skips padding.
"""

import logging

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.precision import no_autocast, upcast
from cas_lstm_plugins.ops.stack.chart import Lengths, cleared, last_steps, per_step
from cas_lstm_plugins.ops.stack.dispatch import new_bounded_depth_chart, new_chart, new_windowed_chart
from cas_lstm_plugins.ops.stack.guard import rows_needing_float64

KINDS = ("superposition", "nondeterministic")
logger = logging.getLogger(__name__)


def action_shape(kind: str, states: int, symbols: int) -> torch.Size:
    """Of one step of one stack."""
    return torch.Size((states, symbols, states * (2 * symbols + 1)) if kind == "nondeterministic" else (3,))


def check_padding_mask(mask: Tensor | None, steps: Tensor) -> None:
    """Refuse a mask that is not a bool [B, n] on the device of steps [B, n, ...]."""
    if mask is None:
        return
    if mask.dtype != torch.bool or mask.shape != steps.shape[:2]:
        raise UserError(
            f"padding_mask is {mask.dtype} {list(mask.shape)}. "
            f"Give a bool tensor {list(steps.shape[:2])}, true at padding."
        )
    if mask.device != steps.device:
        raise UserError(f"padding_mask is on {mask.device} and the values on {steps.device}. Move it with .to().")


def check_length(steps: int, padding: Tensor | None, limit: int | None, is_nondeterministic: bool) -> None:
    """Refuse a batch in which a row has more than `limit` real steps. padding [B] counts each row's other steps."""
    if limit is None or steps <= limit:
        return
    longest = steps if padding is None or not padding.numel() else steps - int(padding.min())
    if longest > limit:
        bound = "window" if is_nondeterministic else "depth"
        raise UserError(
            f"A sequence of {longest} steps is above the stack's length limit of {limit}. Give the stack a {bound}, as "
            f"in {bound}=32, which makes time linear in length and lifts the limit. Or split the sequence, or raise "
            "length_limit; time is then cubic in length."
        )


class StackState:
    """A batch of stacks, which start empty.

    Args:
        bottom: the bottom vectors [B, m] of nondeterministic stacks, or None for superposition stacks.
        backend: as for the operators.
        bound: the window of nondeterministic stacks, or the depth of superposition stacks. The state then has a
            fixed size.
        saved: for bounded stacks, what `save` gave. They go on from there, apart from rows that are all zeros.
    """

    _reader: "Reader"

    def __init__(
        self, bottom: Tensor | None = None, backend: str = "auto", bound: int | None = None, saved: Tensor | None = None
    ) -> None:
        self._bottom = None if bottom is None else upcast(bottom)
        self._backend = backend
        self._bound = bound
        self._saved = saved
        self._has_gradients = False
        self.steps = 0
        self.padding: Tensor | None = None  # [B]: how many of the steps were padding, if any call had a mask

    def _new_reader(self, actions: Tensor, values: Tensor) -> "Reader":
        if self._bound is None:
            return UnboundedReader(actions, self._bottom, self._backend)
        reader: BoundedReader
        if self._bottom is None:
            reader = BoundedDepthReader(actions, values, self._bound, self._backend)
        else:
            reader = WindowedReader(actions, self._bottom, self._bound, self._backend)
        if self._saved is not None:
            reader.restore(self._saved)
            self._saved = None
        return reader

    def save(self) -> Tensor:
        """Bounded stacks, after at least one step, as one float64 tensor [B, N] with no gradient."""
        assert isinstance(self._reader, BoundedReader)
        return self._reader.save()

    def advance(
        self, actions: Tensor, values: Tensor, lengths: Lengths = None, padding_mask: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Take the next k steps.

        Args:
            actions: [B, k, ...].
            values: [B, k, m].
            lengths: as in `Chart.advance`, for stacks with no bound.
            padding_mask: [B, k], in place of `lengths`. Steps where it is true leave the stack alone and read zeros.

        Returns:
            Readings [B, k, S, m] and weights [B, k, S, elements], both at least float32. The elements are all so far,
            or those in the window. A stack of bounded depth has no weights.
        """
        values = upcast(values)
        dtype = torch.promote_types(actions.dtype, values.dtype)
        actions = actions.to(dtype)
        with no_autocast(values):
            if not self.steps:
                self._reader = self._new_reader(actions, values)
            if padding_mask is None:
                readings, weights = self._reader.read(actions, values, lengths)
            else:
                readings, weights = self._reader.read_padded(actions, values, padding_mask)
                self.padding = self.padding_with(padding_mask)
        self.steps += actions.size(1)
        self._has_gradients |= (readings if weights is None else weights).requires_grad
        return readings.to(dtype), None if weights is None else weights.to(dtype)

    def step(self, actions: Tensor, values: Tensor) -> Tensor:
        """`advance` by one step: actions [B, ...] and values [B, m] -> readings [B, S, m]."""
        return self.advance(actions[:, None], values[:, None])[0][:, 0]

    def padding_with(self, padding_mask: Tensor | None) -> Tensor | None:
        """What `padding` will be after a call with this mask."""
        if padding_mask is None:
            return self.padding
        return padding_mask.sum(1) + (0 if self.padding is None else self.padding)

    def reorder(self, order: Tensor) -> None:
        """Let row i continue from the old row order[i], as beam search does."""
        if self._has_gradients:
            raise RuntimeError("Gradients cannot flow through a reordered stack. Decode under torch.no_grad().")
        if self.steps:
            self._reader.reorder(order)
        elif self._bottom is not None:
            self._bottom = self._bottom.index_select(0, order)
        if self.padding is not None:
            self.padding = self.padding.index_select(0, order)


def _idle_action(actions: Tensor) -> Tensor:
    """For actions like these [B, k, ...], one that changes nothing: a no-op, or replacing each symbol by itself."""
    if actions.dim() == 3:
        return torch.eye(3, dtype=actions.dtype, device=actions.device)[2]
    states, symbols = actions.shape[2:4]
    size = states * symbols
    replacements = torch.eye(size, dtype=actions.dtype, device=actions.device)
    return F.pad(replacements, (size, states)).log().unflatten(0, (states, symbols))


class Reader:
    """A chart with its vectors. `StackState.advance` has the shapes."""

    def read(self, actions: Tensor, values: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor | None]:
        """The readings and weights of the next steps."""
        raise NotImplementedError

    def read_padded(self, actions: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor | None]:
        """`read`, where the steps at which mask [B, k] is true leave the stack alone."""
        actions = torch.where(per_step(mask, actions), _idle_action(actions), actions)
        readings, weights = self.read(actions, cleared(values, mask), None)
        return cleared(readings, mask), None if weights is None else cleared(weights, mask)

    def reorder(self, order: Tensor) -> None:
        """Let row i continue from the old row order[i]."""
        raise NotImplementedError


class UnboundedReader(Reader):
    """Keeps every vector that was pushed."""

    def __init__(self, actions: Tensor, bottom: Tensor | None, backend: str) -> None:
        self._chart = new_chart(actions, backend)
        self._values = None if bottom is None else bottom[:, None]
        self._checked = 0  # how many of the values the guard has seen

    def read(self, actions: Tensor, values: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
        if self._values is not None:
            values = torch.cat([self._values, values], dim=1)
        weights = self._chart.advance(actions, lengths, rows_needing_float64(values.detach()[:, self._checked :]))
        self._values = values
        self._checked = values.size(1)
        readings = torch.bmm(weights.flatten(1, 2), values.to(weights.dtype))
        return readings.unflatten(1, weights.shape[1:3]), weights

    def reorder(self, order: Tensor) -> None:
        assert self._values is not None
        self._chart.reorder(order)
        self._values = self._values.index_select(0, order)


class BoundedReader(Reader):
    """A reader whose state has a fixed size, so that it can be saved and taken up again."""

    def tensors(self) -> list[Tensor]:
        """The state, as float64 tensors [B, ...]."""
        raise NotImplementedError

    def load(self, tensors: list[Tensor]) -> None:
        """Before the first step: go on from what `tensors` gave."""
        raise NotImplementedError

    def save(self) -> Tensor:
        """The state as one tensor [B, N], with no gradient. Its first column is 1."""
        return F.pad(torch.cat([part.detach().flatten(1) for part in self.tensors()], dim=1), (1, 0), value=1.0)

    def restore(self, saved: Tensor) -> None:
        """Before the first step: go on from what `save` gave. Where a row is all zeros, the stack stays empty."""
        empty = self.tensors()
        sizes = [part.shape[1:].numel() for part in empty]
        if saved.size(1) != 1 + sum(sizes):  # the reference back end has a state of its own
            logger.warning("The saved stacks are of another size or back end, so they start empty.")
            return
        is_saved = saved[:, 0] == 1
        pairs = zip(saved[:, 1:].split(sizes, dim=1), empty, strict=True)
        self.load([torch.where(per_step(is_saved, part), flat.reshape(part.shape), part) for flat, part in pairs])


class WindowedReader(BoundedReader):
    """Keeps the last `window` vectors of nondeterministic stacks. Its `lengths` are a tensor, and hold in any call."""

    def __init__(self, actions: Tensor, bottom: Tensor, window: int, backend: str) -> None:
        self._chart = new_windowed_chart(actions, window, backend)
        self._window = window
        self._values = F.pad(bottom.double()[:, None], (0, 0, window - 1, 0))

    def read(self, actions: Tensor, values: Tensor, lengths: Lengths) -> tuple[Tensor, Tensor]:
        assert lengths is None or isinstance(lengths, Tensor)
        values = torch.cat([self._values, values.double()], dim=1)
        self._values = last_steps(values, self._window, lengths)
        reachable = values[:, 1:]  # the oldest has left the window by the first of these steps
        weights = self._chart.advance(actions.double(), lengths, rows_needing_float64(reachable.detach()))
        return weights @ reachable.unfold(1, self._window, 1).mT, weights

    def read_padded(self, actions: Tensor, values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        # An idle action would use up the window, so each row's real steps move to the front instead.
        batch, steps = mask.shape
        places = (torch.arange(steps, device=mask.device) + steps * mask).argsort(1)  # ONNX has no stable sort
        rows = torch.arange(batch, device=mask.device)[:, None]
        is_padding = mask[rows, places]
        actions = cleared(actions[rows, places], is_padding)
        values = cleared(values[rows, places], is_padding)
        readings, weights = self.read(actions, values, (~mask).sum(1))
        back = places.argsort(1)
        return cleared(readings[rows, back], mask), weights[rows, back]

    def reorder(self, order: Tensor) -> None:
        self._chart.reorder(order)
        self._values = self._values.index_select(0, order)

    def tensors(self) -> list[Tensor]:
        return [self._values, *self._chart.tensors()]

    def load(self, tensors: list[Tensor]) -> None:
        self._values = tensors[0]
        self._chart.load(tensors[1:])


class BoundedDepthReader(BoundedReader):
    """For superposition stacks of bounded depth.

    No-ops can keep a vector on top for any number of steps, so the weights are no band. The chart therefore holds the
    cells themselves: it takes each step's vector after its three probabilities, and gives the top cell.
    """

    def __init__(self, actions: Tensor, values: Tensor, depth: int, backend: str) -> None:
        self._chart = new_bounded_depth_chart(actions, values, depth, backend)

    def read(self, actions: Tensor, values: Tensor, lengths: Lengths) -> tuple[Tensor, None]:
        return self._chart.advance(torch.cat([actions, values], dim=2)), None

    def reorder(self, order: Tensor) -> None:
        self._chart.reorder(order)

    def tensors(self) -> list[Tensor]:
        return self._chart.tensors()

    def load(self, tensors: list[Tensor]) -> None:
        self._chart.load(tensors)
