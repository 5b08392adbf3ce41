"""Inputs for the tests of the stacks, and their definitions as sums over all runs."""

import itertools
import math

import numpy as np
import torch

from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack


def random_inputs(kind, batch, steps, states=2, symbols=3, width=4, spread=1.0, dtype=torch.float64):
    if kind == "superposition":
        inputs = [(spread * torch.randn(batch, steps, 3)).softmax(2), torch.randn(batch, steps, width)]
    else:
        actions = spread * torch.randn(batch, steps, states, symbols, states * (2 * symbols + 1))
        inputs = [actions, torch.randn(batch, steps, width), torch.randn(width)]
    return [tensor.to(dtype).requires_grad_() for tensor in inputs]


def stack(*inputs, bound=None, **options):
    if len(inputs) == 2:
        return superposition_stack(*inputs, depth=bound, **options)
    return nondeterministic_stack(*inputs, window=bound, **options)


def with_gradients(readings, inputs):
    d_readings = torch.tensor(np.random.default_rng(1).standard_normal(readings.shape))
    return [readings, *torch.autograd.grad(readings, inputs, d_readings.to(readings.dtype), materialize_grads=True)]


def assert_same(ours, expected, tolerance=1e-10):
    for one, other in zip(ours, expected, strict=True):
        assert one.shape == other.shape
        assert (one.double() - other).abs().max() <= tolerance * max(1, other.abs().max())


def enumerate_runs(actions, values, bottom, window=math.inf):
    """The definition: every run of the automaton over one sequence, with its whole stack of (symbol, step pushed)."""
    _, states, symbols, _ = actions.shape
    vectors = torch.cat([bottom[None], values])
    runs = [(0, ((0, 0),), actions.new_zeros(()))]
    readings = []
    for step, moves in enumerate(actions, 1):
        longer = []
        for state, cells, weight in runs:
            options = moves[state, cells[-1][0]]
            for n, (new, symbol) in enumerate(itertools.product(range(states), range(symbols))):
                longer.append((new, (*cells, (symbol, step)), weight + options[n]))
                longer.append((new, (*cells[:-1], (symbol, cells[-1][1])), weight + options[states * symbols + n]))
            for new in range(states) if len(cells) > 1 else ():
                longer.append((new, cells[:-1], weight + options[2 * states * symbols + new]))
        runs = [run for run in longer if run[2] > -math.inf and step - run[1][-1][1] < window]
        shares = torch.stack([weight for _, _, weight in runs]).softmax(0)
        slots = torch.tensor([state * symbols + cells[-1][0] for state, cells, _ in runs])
        tops = shares[:, None] * vectors[[cells[-1][1] for _, cells, _ in runs]]
        readings.append(values.new_zeros(states * symbols, len(bottom)).index_add(0, slots, tops))
    return torch.stack(readings).unflatten(1, (states, symbols))


def enumerate_superposition(probabilities, values, depth=10**6):
    """Every sequence of actions, each on an ordinary stack that reads zeros when empty."""
    runs = [((), 1)]
    readings = []
    for (push, pop, keep), value in zip(probabilities, values, strict=True):
        runs = [
            (cells, weight * p)
            for old, weight in runs
            for cells, p in (((*old, value)[-depth:], push), (old[:-1], pop), (old, keep))
        ]
        readings.append(sum(weight * cells[-1] for cells, weight in runs if cells))
    return torch.stack(readings)


def comeback(gaps, steps=24):
    """Runs keep to the state that they first choose. State 1 falls a row's gap behind, and then wins by as much."""
    actions, values, bottom = random_inputs("nondeterministic", len(gaps), steps, 2, 1)
    actions = actions.detach()
    actions[:, 1:, 0, :, 1::2] = actions[:, 1:, 1, :, 0::2] = -torch.inf
    drift = torch.tensor(gaps, dtype=torch.float64)[:, None, None, None] / (steps // 2 - 1)
    actions[:, 1 : steps // 2, 1] -= drift
    actions[:, steps // 2 :, 1] += 2 * drift
    return [actions.requires_grad_(), values, bottom]
