"""The numbers that `casctl inspect` draws, from a model's recorded stack actions and gates."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.analysis.probing import LayerTrace
from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack
from cas_lstm_plugins.ops.stack.viterbi import Move, best_run, expected_actions, from_band

View = dict[str, Any]
_BINS = 50


def _brackets(tokens: Sequence[str], run: Sequence[Move]) -> str:
    """Each is as in "\u27e8the dog\u27e9": it opens before a token that pushes, and closes after one that pops."""
    forms = {"push": "\u27e8{}", "replace": "{}", "pop": "{}\u27e9"}
    return " ".join(forms[move.action].format(token) for token, move in zip(tokens, run, strict=True))


def stack_view(actions: Tensor, tokens: Sequence[str], bound: int | None = None) -> View:
    """From one stack's logits [n, 3] or log-weights [n, Q, G, 2QG + Q]. Column 0 of "top" is the stack's bottom.

    `bound` is its window or depth.
    """
    actions = actions.double()
    values = actions.new_zeros(1, len(actions), 1)
    if actions.dim() == 2:
        probabilities = actions.softmax(1)
        [top] = superposition_stack(probabilities[None], values, depth=bound, return_weights=True)[1]
        empty = (1 - top.sum(1, keepdim=True)).clamp(min=0)
        return _stack_view(torch.cat([empty, top], dim=1), ("push", "pop", "no-op"), probabilities)
    [weights] = nondeterministic_stack(actions[None], values, values[0, 0], window=bound, return_weights=True)[1]
    if bound is not None:
        weights = from_band(weights)
    view = _stack_view(weights.sum((1, 2)), ("push", "replace", "pop"), expected_actions(actions, weights, bound))
    run = best_run(actions, bound)
    return view | {"best_run": [move._asdict() for move in run], "brackets": _brackets(tokens, run)}


def _stack_view(top: Tensor, action_names: Sequence[str], probabilities: Tensor) -> View:
    actions = dict(zip(action_names, probabilities.t().tolist(), strict=True))
    return {"view": "stack", "top": top.tolist(), "actions": actions}


def _by_token(rows: dict[str, Tensor], backwards: bool) -> View:
    """Rows [T, units] -> each one's mean and deviation over its units, in the order of the text."""
    ordered = [row.flip(0) if backwards else row for row in rows.values()]
    return {
        "rows": list(rows),
        "mean": [row.mean(1).tolist() for row in ordered],
        "deviation": [row.std(1, correction=0).tolist() for row in ordered],
    }


def recurrent_views(layers: Sequence[LayerTrace], backwards: bool) -> Iterator[View]:
    gates = {f"layer {n}": layer.vertical_gate for n, layer in enumerate(layers, 1) if layer.vertical_gate is not None}
    rounds = {
        f"layer {n}, round {z}: {'input' if z % 2 else 'state'}": factor
        for n, layer in enumerate(layers, 1)
        for z, factor in enumerate(layer.factors, 1)
    }
    for view, rows in (("gates", gates), ("rounds", rounds)):
        if rows:
            yield {"view": view} | _by_token(rows, backwards)


def gate_counts(layers: Sequence[LayerTrace]) -> dict[int, Tensor]:
    """By layer, the paper's three histograms [3, _BINS] from 0 to 1: g, its range at a step, and |g - o below|."""
    counts = {}
    for n, (below, layer) in enumerate(itertools.pairwise(layers), 2):
        if (g := layer.vertical_gate) is not None:
            values = (g, g.amax(1) - g.amin(1), (g - below.output_gate).abs())
            counts[n] = torch.stack([part.histc(_BINS, 0, 1) for part in values]).long()
    return counts
