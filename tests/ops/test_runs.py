import itertools

import pytest
import torch

from cas_lstm_plugins.ops import nondeterministic_stack
from cas_lstm_plugins.ops.stack.runs import Move, best_run, expected_actions


def all_runs(actions):
    """After each step, every run as (log-weight, moves, state, stack of symbols)."""
    _, states, symbols, _ = actions.shape
    runs = [(0.0, (), 0, (0,))]
    for step in actions.tolist():
        longer = []
        for weight, moves, q, stack in runs:
            own, size = step[q][stack[-1]], states * symbols
            options = []
            for r, y in itertools.product(range(states), range(symbols)):
                options += [
                    ("push", r, (*stack, y), r * symbols + y),
                    ("replace", r, (*stack[:-1], y), size + r * symbols + y),
                ]
            options += [("pop", r, stack[:-1], 2 * size + r) for r in range(states) if len(stack) > 1]
            longer += [(weight + own[n], (*moves, Move(kind, r, after[-1])), r, after) for kind, r, after, n in options]
        yield (runs := longer)


@pytest.mark.parametrize(
    ("steps", "states", "symbols"), [(1, 2, 2), (4, 2, 2), (3, 3, 2), (6, 1, 2), (5, 2, 1), (9, 1, 1)]
)
@pytest.mark.parametrize("seed", range(4))
def test_the_best_run_and_the_expected_actions_are_those_of_all_runs(steps, states, symbols, seed):
    torch.manual_seed(seed)
    actions = 2 * torch.randn(steps, states, symbols, states * (2 * symbols + 1), dtype=torch.float64)
    actions[..., -states:] += 2 * seed  # so that the best run pops
    values = torch.zeros(1, steps, 1, dtype=torch.float64)
    [weights] = nondeterministic_stack(actions[None], values, values[0, 0], return_weights=True, backend="torch")[1]
    for runs, found in zip(all_runs(actions), expected_actions(actions, weights), strict=True):
        shares = torch.tensor([run[0] for run in runs], dtype=torch.float64).softmax(0)
        kinds = torch.tensor([("push", "replace", "pop").index(run[1][-1].action) for run in runs])
        torch.testing.assert_close(found, torch.zeros_like(found).index_add(0, kinds, shares))
    assert tuple(best_run(actions)) == max(runs)[1]
