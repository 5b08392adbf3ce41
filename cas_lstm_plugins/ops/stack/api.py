"""The public functions that run a superposition or a nondeterministic stack over whole, padded sequences.

Compilers and exports see both as one operator, `torch.ops.cas_lstm_plugins.stack`. The choice of back end, the length
limit and the range guard all act inside it, on the data of each call.
"""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.backends import choose_backend, without_compiling
from cas_lstm_plugins.ops.modes import define_operator, needs_custom_op
from cas_lstm_plugins.ops.stack.dispatch import MANY_STEPS
from cas_lstm_plugins.ops.stack.sequence import check_inputs, run_sequences, zero_results
from cas_lstm_plugins.ops.stack.state import StackState

# Exported programs store their calls in this form, so it must stay compatible between releases.
_SCHEMA = (
    "Tensor actions, Tensor values, Tensor? bottom, Tensor? padding_mask, "
    "bool return_weights, str backend, int? bound, int? length_limit"
)


def run_stack(
    actions: Tensor,
    values: Tensor,
    bottom: Tensor | None,
    *,
    padding_mask: Tensor | None = None,
    return_weights: bool = False,
    backend: str = "auto",
    bound: int | None = None,
    length_limit: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Run either kind of stack from empty.

    Args:
        actions: [B, n, ...].
        values: [B, n, m].
        bottom: [m] or [B, m] for nondeterministic stacks, or None for superposition stacks.
        padding_mask: [B, n], true at the steps to skip.
        return_weights: whether to return weights.
        backend: "auto" or one of `BACKENDS`. Under `torch.func` and for ONNX, the reference runs in any case.
        bound: the window or the depth.
        length_limit: a row with more real steps is refused.

    Returns:
        Readings [B, n, S, m], and weights [B, n, S, elements] or None. Both are at least float32.
    """
    arguments = (actions, values, bottom, padding_mask, return_weights, backend, bound, length_limit)
    if not needs_custom_op():
        return run_sequences(*arguments)
    results = _operator(*arguments)
    return results[0], results[1] if return_weights else None


class Stacks(Protocol):
    """The stacks of a decoder's N hypotheses. They have no gradient and no padding."""

    def step(self, actions: Tensor, values: Tensor) -> Tensor:
        """actions [N, ...] and values [N, m] -> readings [N, S, m]."""

    def reorder(self, order: Tensor) -> None:
        """Let row i continue from the old row order[i]. The number of rows may change."""


def empty_stacks(
    rows: int, action_shape: torch.Size, width: int, bottom: Tensor | None, bound: int | None, backend: str, fused: bool
) -> Stacks:
    """Stacks for decoding. They may be `fused` on a CPU in float32. `bottom` is [rows, width], as for `run_stack`."""
    make_fused = functools.partial(_fused_stacks, rows, action_shape, width, bottom, bound)
    if fused:
        return make_fused()
    if bottom is not None and bound is None and bottom.is_cpu and bottom.dtype == torch.float32:
        return _FusedIfLong(StackState(bottom, backend), backend, make_fused)
    return StackState(bottom, backend, bound)


def _fused_stacks(rows: int, action_shape: torch.Size, width: int, bottom: Tensor | None, bound: int | None) -> Stacks:
    from cas_lstm_plugins.ops.stack import decoding  # Numba is optional, and slow to import

    if bottom is None and bound is not None:
        return decoding.SharedCells(rows, width, bound)
    return decoding.SharedCharts(rows, action_shape, width, bottom, bound)


class _FusedIfLong:
    """Nondeterministic `Stacks` that keep off Numba for a short line. In a long one, fused stacks take over."""

    def __init__(self, portable: Stacks, backend: str, make_fused: Callable[[], Stacks]) -> None:
        self._stacks = portable
        self._backend = backend
        self._make_fused = make_fused
        self._calls: list[Callable[[Stacks], object]] = []
        self._steps = 0

    def _remember(self, method: str, *arguments: Tensor) -> None:
        if self._steps <= MANY_STEPS:
            self._calls.append(operator.methodcaller(method, *(tensor.clone() for tensor in arguments)))

    def step(self, actions: Tensor, values: Tensor) -> Tensor:
        if self._steps == MANY_STEPS:
            with without_compiling(is_small=False):
                has_numba = choose_backend(self._backend, actions.device) == "numba"
            if has_numba:
                self._stacks = self._make_fused()
                for call in self._calls:
                    call(self._stacks)
        self._steps += 1
        self._remember("step", actions, values)
        return self._stacks.step(actions, values)

    def reorder(self, order: Tensor) -> None:
        self._remember("reorder", order)
        self._stacks.reorder(order)


def _result(parts: tuple[Tensor, Tensor | None], actions: Tensor, values: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    dtype = torch.promote_types(actions.dtype, values.dtype)
    readings, weights = parts
    readings = readings.view(*actions.shape[:-1], readings.size(-1)).to(dtype)
    if weights is None:
        return readings
    return readings, weights.view(*actions.shape[:-1], weights.size(-1)).to(dtype)


def check_bound(name: str, bound: int | None) -> None:
    """Refuse a window or depth that is not a positive integer."""
    if bound is not None and (isinstance(bound, bool) or not isinstance(bound, numbers.Integral) or bound < 1):
        raise UserError(f"{name} is {bound!r}; it must be an integer of at least 1, or None for no bound.")


def superposition_stack(
    probabilities: Tensor,
    values: Tensor,
    *,
    depth: int | None = None,
    padding_mask: Tensor | None = None,
    return_weights: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The top of a stack that blends three actions at each step.

    Args:
        probabilities: [B, n, 3], for push, pop and no-op.
        values: [B, n, m], the vector that each step pushes.
        depth: keep only this many cells, which makes time and memory linear in n. A push drops the cell that falls off
            the bottom, and a pop brings zeros in. A depth of n or more changes nothing.
        padding_mask: [B, n]. Steps where it is true leave the stack alone, and read zeros.
        return_weights: also return weights [B, n, n], the share of each step's vector in each reading. What a row
            lacks of 1 is the empty stack. They take quadratic memory at any depth.
        backend: "auto", "triton", "numba", "torch" or "reference".

    Returns:
        Readings [B, n, m].

    Example:
        >>> superposition_stack(torch.randn(2, 100, 3).softmax(2), torch.randn(2, 100, 8), depth=32).shape
        torch.Size([2, 100, 8])
    """
    check_bound("depth", depth)
    parts = run_stack(
        probabilities,
        values,
        None,
        padding_mask=padding_mask,
        return_weights=return_weights,
        backend=backend,
        bound=depth,
    )
    return _result(parts, probabilities, values)


def nondeterministic_stack(
    actions: Tensor,
    values: Tensor,
    bottom: Tensor,
    *,
    window: int | None = None,
    padding_mask: Tensor | None = None,
    return_weights: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """The expected top of the stack over all runs of a vector pushdown automaton (DuSell and Chiang, 2024).

    Args:
        actions: [B, n, Q, G, 2QG + Q], unnormalised log-weights from each state and top symbol: QG pushes and QG
            replacements, both by new state and then symbol, and Q pops. Minus infinity forbids an action; if no run is
            left, the readings are NaN.
        values: [B, n, m], the vector that each step pushes.
        bottom: [m] or [B, m], the vector that the stack starts with.
        window: D, which makes time and memory linear in n. Only the runs count whose top element was always pushed in
            the last D steps; the bottom counts as pushed at step 0. A window of n + 1 or more changes nothing.
        padding_mask: [B, n]. Steps where it is true leave the stack alone, use none of the window, and read zeros.
        return_weights: also return weights [B, n, Q, G, 1 + n], the probability of each state, top symbol and top
            element, the bottom one first. With a window they are [B, n, Q, G, D], over the elements of the last D
            real steps, the oldest first.
        backend: "auto", "triton", "numba", "torch" or "reference".

    Returns:
        Readings [B, n, Q, G, m].

    Example:
        >>> actions = torch.randn(2, 100, 2, 3, 14)
        >>> nondeterministic_stack(actions, torch.randn(2, 100, 8), torch.zeros(8), window=32).shape
        torch.Size([2, 100, 2, 3, 8])
    """
    check_bound("window", window)
    parts = run_stack(
        actions, values, bottom, padding_mask=padding_mask, return_weights=return_weights, backend=backend, bound=window
    )
    return _result(parts, actions, values)


def _as_list(readings: Tensor, weights: Tensor | None) -> list[Tensor]:
    return [readings] if weights is None else [readings, weights]


def _run(*arguments: Any) -> list[Tensor]:
    return _as_list(*run_sequences(*arguments))


def _fake(
    actions: Tensor,
    values: Tensor,
    bottom: Tensor | None,
    mask: Tensor | None,
    weigh: bool,
    backend: str,
    bound: int | None,
    length_limit: int | None,
) -> list[Tensor]:
    check_inputs(actions, values, bottom, mask)
    return _as_list(*zero_results(actions, values, bottom, weigh, bound))


# Takes the arguments of `run_sequences`, and returns [readings] or [readings, weights].
_operator = define_operator("stack", _SCHEMA, _run, _fake)
