import itertools

import pytest
import torch

from cas_lstm_plugins.ops import nondeterministic_stack
from cas_lstm_plugins.ops.stack.viterbi import Move, best_run, expected_actions, from_band


def all_runs(actions, window):
    """After each step, every run as (log-weight, moves, state, stack of (symbol, step pushed))."""
    _, states, symbols, _ = actions.shape
    size = states * symbols
    runs = [(0.0, (), 0, ((0, 0),))]
    for t, step in enumerate(actions.tolist(), 1):
        longer = []
        for weight, moves, q, stack in runs:
            top, pushed_at = stack[-1]
            options = []
            for r, y in itertools.product(range(states), range(symbols)):
                options += [
                    ("push", r, (*stack, (y, t)), r * symbols + y),
                    ("replace", r, (*stack[:-1], (y, pushed_at)), size + r * symbols + y),
                ]
            options += [("pop", r, stack[:-1], 2 * size + r) for r in range(states) if len(stack) > 1]
            longer += [
                (weight + step[q][top][n], (*moves, Move(kind, r, after[-1][0])), r, after)
                for kind, r, after, n in options
                if window is None or t - after[-1][1] < window
            ]
        runs = longer
        yield runs


@pytest.mark.parametrize(
    ("steps", "states", "symbols"), [(1, 2, 2), (4, 2, 2), (3, 3, 2), (6, 1, 2), (5, 2, 1), (9, 1, 1)]
)
@pytest.mark.parametrize(("seed", "window"), [(0, None), (1, None), (2, None), (3, None), (0, 2), (1, 3), (2, 4)])
def test_the_best_run_and_the_expected_actions_are_those_of_all_runs(steps, states, symbols, seed, window):
    torch.manual_seed(seed)
    actions = 2 * torch.randn(steps, states, symbols, states * (2 * symbols + 1), dtype=torch.float64)
    actions[..., -states:] += 2 * seed  # so that the best run pops
    values = torch.zeros(1, steps, 1, dtype=torch.float64)
    [weights] = nondeterministic_stack(
        actions[None], values, values[0, 0], window=window, return_weights=True, backend="torch"
    )[1]
    weights = from_band(weights) if window else weights
    for runs, found in zip(all_runs(actions, window), expected_actions(actions, weights, window), strict=True):
        shares = torch.tensor([run[0] for run in runs], dtype=torch.float64).softmax(0)
        kinds = torch.tensor([("push", "replace", "pop").index(run[1][-1].action) for run in runs])
        torch.testing.assert_close(found, torch.zeros_like(found).index_add(0, kinds, shares))
    for backend in ("numba", "reference"):
        assert tuple(best_run(actions, window, backend)) == max(runs)[1]


@pytest.mark.parametrize("window", [None, 1, 7])
def test_the_compiled_best_run_of_a_long_string_is_the_references(window):
    torch.manual_seed(0)
    actions = 2 * torch.randn(40, 2, 3, 14)
    actions[..., -2:] += 1
    run = best_run(actions, window, "reference")
    assert best_run(actions, window, "numba") == run
    assert window == 1 or {move.action for move in run} == {"push", "replace", "pop"}
