"""The windowed stack's portable back end: the unwindowed stack's step over the last columns, in either semiring."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import cleared, per_step
from cas_lstm_plugins.ops.stack.nondeterministic import LOG, Semiring
from cas_lstm_plugins.ops.stack.nondeterministic.torch_backend import next_column, weigh_column
from cas_lstm_plugins.ops.stack.windowed import Call, Columns, WindowedChart, ring_index


def _next_column(moves: Tensor, cells: Tensor, semiring: Semiring, floor: float) -> Tensor:
    """moves [B, S, 2S + Q] and the last columns [B, D, S, DS] -> the next one as [B, D, (q, x), (r, y)], unscaled."""
    batch, window, size, _ = cells.shape
    states = moves.size(2) - 2 * size
    # Line the columns up by element. Column k has element j at place j + D - 1 - k, and no element after its own.
    numbers = torch.arange(window, device=cells.device)
    places = (numbers + numbers.flip(0)[:, None]).clamp(max=window)
    by_place = F.pad(cells, (0, size), value=semiring.zero).unflatten(3, (window + 1, size))
    aligned = by_place.gather(3, places[:, None, :, None].expand(batch, -1, size, -1, size))
    gamma = aligned.unflatten(2, (states, size // states)).permute(0, 3, 4, 5, 1, 2)  # as the unwindowed chart has it
    return next_column(moves, gamma[..., :-1, :], gamma[..., -1, :], semiring, floor)[:, 1:]


def _as_rows(column: Tensor) -> Tensor:
    """[B, D, (q, x), (r, y)] -> [B, S, DS]."""
    return column.flatten(1, 2).mT


class TorchWindowed(WindowedChart):
    """Every row takes every step, and only the real ones are kept, so the host never waits."""

    def _step(self, moves: Tensor, past: Columns) -> tuple[Columns, Tensor, Tensor]:
        """The next column, its weights [B, S, D] and its scale [B]."""
        column = _next_column(moves, past.cells, self.semiring, self.floor)
        column, alpha, weights, scale = weigh_column(column, past.alpha, self.semiring, self.floor)
        return Columns(_as_rows(column), alpha), weights, scale

    def _fill(self, call: Call, weights: Tensor) -> None:
        for step in range(weights.size(1)):
            is_padding = step >= call.counts
            last = call.starts + call.counts.clamp(max=step)
            new, top, scale = self._step(call.moves[:, step], self._gather(self._ring, last))
            index = ring_index(last + 1, 1, self._ring.alpha.size(1))  # after a row's last step, this place is free
            for part, column in zip(self._ring, new, strict=True):
                part[index] = column[:, None]
            weights[:, step] = cleared(top, is_padding)
            call.scales[:, step] = scale.masked_fill(is_padding, self.semiring.one)

    def _fill_adjoint(self, call: Call, adjoint: Columns, weights: Tensor, d_weights: Tensor, d_moves: Tensor) -> None:
        for step in reversed(range(weights.size(1))):
            is_padding = step >= call.counts
            last = call.starts + call.counts.clamp(max=step)
            inputs = [
                tensor.detach().requires_grad_() for tensor in (call.moves[:, step], *self._gather(self._ring, last))
            ]
            with torch.enable_grad():
                new, top, _ = self._step(inputs[0], Columns(*inputs[1:]))
            new_index = ring_index(last + 1, 1, self._window + 1)
            d_new = [part[new_index][:, 0] for part in adjoint]
            d_moves[:, step], *d_past = torch.autograd.grad((*new, top), inputs, (*d_new, d_weights[:, step]))
            past_index = ring_index(last, self._window, self._window + 1)
            for part, used, gradient in zip(adjoint, d_new, d_past, strict=True):
                part[new_index] = torch.where(per_step(is_padding, used), used, 0)[:, None]
                part[past_index] += cleared(gradient, is_padding)


class LogWindowed(TorchWindowed):
    """The same in log space, where no run is lost."""

    semiring = LOG

    def _moves(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        return actions, actions.new_zeros(actions.shape[:2])

    @classmethod
    def after(cls, moves: Tensor, alpha: Tensor) -> "LogWindowed":
        """The chart whose last D steps had these scaled log-weights [B, D, S, 2S + Q] and this log alpha [B, D, S].

        No cell that a later step reads depends on anything else.
        """
        batch, window, size = alpha.shape
        cells = alpha.new_full((batch, window, size, window * size), LOG.zero)
        for step in moves.unbind(1):
            column = _as_rows(_next_column(step, cells, LOG, 0.0))
            cells = torch.cat([cells[:, 1:], column[:, None]], dim=1)
        return cls(Columns(cells, alpha))


CHART = TorchWindowed
