"""The equations of the nondeterministic stack, in log space under autograd. Its fast back ends must match these."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.stack.chart import ReferenceChart
from cas_lstm_plugins.ops.stack.nondeterministic import log_sum


def nondeterministic_start(actions: Tensor) -> list[Tensor]:
    """gamma and alpha before any step, for actions like these [B, Q, G, 2QG + Q]."""
    batch, states, symbols, _ = actions.shape
    # log 1 for state 0 with symbol 0, and log 0 for the rest
    start = torch.eye(1, states * symbols, dtype=actions.dtype, device=actions.device).log().view(states, symbols)
    gamma = start[:, :, None, None] + start
    return [gamma.expand(batch, 1, 1, -1, -1, -1, -1), start.expand(batch, 2, -1, -1)]


def nondeterministic_step(actions: Tensor, gamma: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One step in log space. Returns the longer gamma and alpha, and the step's weights [B, S, elements].

    gamma[b, k, j, q, x, r, y] weighs the runs that push element j from (q, x) at step j, and have it on top as (r, y)
    after step k. alpha[b, j, q, x] weighs the runs that are in (q, x) just before step j.

    With push, replace and pop for the exponentials of step t's actions, and v_j for the vector that step j pushed:

        gamma_t[t] = push
        gamma_t[j][q,x -> r,y] = sum over s,z of gamma_{t-1}[j][q,x -> s,z] * replace[s,z -> r,y]
                               + sum over k,u of gamma_k[j][q,x -> u,y] * uncover[k][u,y -> r]
        uncover[k][u,y -> r] = sum over s,z of gamma_{t-1}[k+1][u,y -> s,z] * pop[s,z -> r]      for k up to t - 2
        top[j][r,y] = sum over q,x of alpha[j][q,x] * gamma_t[j][q,x -> r,y]
        alpha[t+1] = sum over j of top[j]
        reading_t[r,y] = sum over j of top[j][r,y] * v_j, divided by the sum of all of top

    A replacement keeps its element's vector, so gamma alone decides the weights. The paper's second table, which has a
    copy of this recurrence for each unit of the vectors, is gamma_t[j] * v_j.
    """
    shape = actions.shape[1:3]
    push, replace, pop = actions.split([shape.numel(), shape.numel(), shape[0]], dim=3)
    push = push.unflatten(3, shape)
    replace = replace.unflatten(3, shape)
    last = gamma[:, -1]
    column = log_sum(last[..., None, None] + replace[:, None, None, None], (4, 5))
    if gamma.size(1) > 1:
        # [B, k, u, y, r]: from (u, y) after step k, push an element that this step pops into state r.
        uncover = log_sum(last[:, 1:, ..., None] + pop[:, None, None, None], (4, 5))
        popped = log_sum(gamma[:, :-1, ..., None] + uncover[:, :, None, None, None], (1, 5)).transpose(4, 5)
        column = log_sum(torch.stack([column, popped]), 0)
    column = torch.cat([column, push[:, None]], dim=1)
    top = log_sum(alpha[..., None, None] + column, (2, 3))  # [B, j, r, y]
    gamma = torch.cat([F.pad(gamma, (0, 0) * 4 + (0, 1), value=-torch.inf), column[:, None]], dim=1)
    alpha = torch.cat([alpha, log_sum(top, 1)[:, None]], dim=1)
    return gamma, alpha, top.flatten(1).softmax(1).view_as(top).flatten(2).mT


class NondeterministicReference(ReferenceChart):
    """In log space."""

    _start = staticmethod(nondeterministic_start)
    _step = staticmethod(nondeterministic_step)


CHART = NondeterministicReference
