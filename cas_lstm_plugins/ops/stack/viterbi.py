"""The Viterbi run of a nondeterministic stack, and its expected actions. They are for inspection, not for training."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.backends import asked_for, choose_backend
from cas_lstm_plugins.ops.stack.windowed import Columns, first_columns
from cas_lstm_plugins.ops.stack.windowed.torch_backend import LogWindowed


class Move(NamedTuple):
    """One step of a run."""

    action: str  # push, replace or pop
    state: int  # after it
    symbol: int  # on top after it


def _by_kind(actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[n, Q, G, 2QG + Q] -> push and replace [n, Q, G, Q, G], and pop [n, Q, G, Q]."""
    shape = actions.shape[1:3]
    push, replace, pop = actions.double().split([shape.numel(), shape.numel(), shape[0]], dim=3)
    return push.unflatten(3, shape), replace.unflatten(3, shape), pop


def from_band(band: Tensor) -> Tensor:
    """A windowed stack's weights [n, Q, G, D] -> the same over all elements [n, Q, G, 1 + n]."""
    steps = len(band)
    window = band.size(3)
    return torch.stack([F.pad(row, (t + 1 - window, steps - t)) for t, row in enumerate(band, 1)])


def expected_actions(actions: Tensor, weights: Tensor, window: int | None = None) -> Tensor:
    """Log-weights [n, Q, G, 2QG + Q] and the stack's weights [n, Q, G, 1 + n] -> [n, 3].

    Row t has the shares of the runs of t steps that end in a push, a replacement and a pop.
    """
    start = torch.zeros_like(weights[:1])
    start[0, 0, 0, 0] = 1
    before = torch.cat([start, weights[:-1]]).double()
    steps = torch.arange(1, len(actions) + 1, device=actions.device)
    ages = steps[:, None, None, None] - torch.arange(len(actions) + 1, device=actions.device)
    replaceable = before if window is None else before * (ages < window)
    able = (before.sum(3), replaceable.sum(3), before[..., 1:].sum(3))  # the bottom cannot be popped
    pairs = zip(able, _by_kind(actions), strict=True)
    totals = torch.stack([share.log() + kind.flatten(3).logsumexp(3) for share, kind in pairs], dim=1)
    totals = totals.flatten(2).logsumexp(2)
    if window is None:
        return totals.softmax(1)
    # Whether a pop counts depends on the age of what it uncovers, so pops get what is left of each step's total.
    chart = LogWindowed(Columns(*(part.log() for part in first_columns(actions[None], window))))
    chart.advance(actions.detach().double()[None])
    pushed_or_replaced = (totals[:, :2] - chart.log_scales[0, :, None]).exp()
    return torch.cat([pushed_or_replaced, (1 - pushed_or_replaced.sum(1, keepdim=True)).clamp(min=0)], dim=1)


def _best(scores: np.ndarray) -> tuple[float, list[int]]:
    """The highest score and its indices. `np.unravel_index` would take longer than the search."""
    place = int(scores.argmax())
    highest = scores.item(place)
    position = []
    for size in reversed(scores.shape):
        place, index = divmod(place, size)
        position.append(index)
    return highest, position[::-1]


def _best_chart(push: Tensor, replace: Tensor, pop: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """The reference's gamma [t, j, q, x, r, y] and alpha [j, q, x], with the maximum in place of the sum."""
    steps = len(push)
    gamma = push.new_full((steps + 1, steps + 1, *push.shape[1:]), -torch.inf)
    alpha = push.new_full((steps + 2, *push.shape[1:3]), -torch.inf)
    gamma[0, 0, 0, 0, 0, 0] = alpha[:2, 0, 0] = 0
    for t in range(1, steps + 1):
        last = gamma[t - 1, :t]
        column = (last[..., None, None] + replace[t - 1]).amax((3, 4))
        if t > 1:
            uncover = (last[1:, ..., None] + pop[t - 1]).amax((3, 4))  # [k, u, y, r]
            popped = (gamma[: t - 1, :t, ..., None] + uncover[:, None, None, None]).amax((0, 4))
            column = column.maximum(popped.transpose(3, 4))
        gamma[t, :t] = column
        gamma[t, t] = push[t - 1]
        if window is not None and t >= window:
            gamma[t, : t - window + 1] = -torch.inf
        alpha[t + 1] = (alpha[: t + 1, ..., None, None] + gamma[t, : t + 1]).amax((0, 1, 2))
    return gamma, alpha


def _compiled_best_chart(push: Tensor, replace: Tensor, pop: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
    """`_best_chart` on Numba."""
    from cas_lstm_plugins.ops.stack.nondeterministic.numba_backend import fill_best_chart

    steps, states, symbols = push.shape[:3]
    pairs = states * symbols
    gamma = push.new_full((steps + 1, pairs, (steps + 1) * pairs), -torch.inf)
    alpha = push.new_full((steps + 2, pairs), -torch.inf)
    by_pair = (kind.flatten(3).flatten(1, 2).contiguous().numpy() for kind in (push, replace, pop))
    fill_best_chart(*by_pair, window or steps + 1, gamma.numpy(), alpha.numpy())
    gamma = gamma.view(steps + 1, states, symbols, steps + 1, states, symbols).permute(0, 3, 4, 5, 1, 2)
    return gamma, alpha.view(steps + 2, states, symbols)


def best_run(actions: Tensor, window: int | None = None, backend: str = "auto") -> list[Move]:
    """Log-weights [n, Q, G, 2QG + Q] -> the n moves of the run with the largest weight. It is found on the CPU."""
    kinds = _by_kind(actions.detach().cpu())
    backend = asked_for(backend)
    is_compiled = backend != "triton" and choose_backend(backend, torch.device("cpu")) == "numba"
    chart = (_compiled_best_chart if is_compiled else _best_chart)(*kinds, window)
    gamma, alpha = (part.numpy() for part in chart)
    _, replace, pop = (kind.numpy() for kind in kinds)
    spans = []
    t = len(actions)
    r, y = _best(alpha[-1])[1]
    while t > 0:  # the elements that are left on the stack, from the top down
        j, q, x = _best(alpha[: t + 1] + gamma[t, : t + 1, :, :, r, y])[1]
        spans.append((j, t, q, x, r, y))
        t = j - 1
        r, y = q, x
    moves = {}
    while spans:
        j, t, q, x, r, y = spans.pop()
        if j == t:
            moves[t] = Move("push", r, y)
            continue
        kept, (s, z) = _best(gamma[t - 1, j, q, x] + replace[t - 1, :, :, r, y])
        moves[t] = Move("replace", r, y)
        parts = [(j, t - 1, q, x, s, z)]
        if j < t - 1:
            below = gamma[j : t - 1, j, q, x, :, y, None, None]
            popped, (k, u, s, z) = _best(below + (gamma[t - 1, j + 1 : t, :, y] + pop[t - 1, :, :, r]))
            if popped > kept:
                moves[t] = Move("pop", r, y)
                parts = [(j, j + k, q, x, u, y), (j + k + 1, t - 1, u, y, s, z)]
        spans += parts
    return [moves[t] for t in range(1, len(actions) + 1)]
