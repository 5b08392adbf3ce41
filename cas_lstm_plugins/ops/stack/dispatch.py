"""Chooses the back end of a stack and makes its chart, and has the self-checks that Triton's kernels must pass."""

import contextlib
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.ops.backends import Draw, SelfCheck, asked_for, choose_backend, without_compiling
from cas_lstm_plugins.ops.stack.bounded_depth import BoundedDepthChart
from cas_lstm_plugins.ops.stack.bounded_depth.reference import BoundedDepthReference
from cas_lstm_plugins.ops.stack.guard import Float64Fallback, Guarded
from cas_lstm_plugins.ops.stack.windowed import first_columns
from cas_lstm_plugins.ops.stack.windowed.guard import WindowGuard
from cas_lstm_plugins.ops.stack.windowed.reference import WindowedReference

SUPERPOSITION = (3,)  # the shape of one step's actions; the other stack's is (Q, G, 2QG + Q)
_MOST_CONFIGURATIONS = 64  # QG; above that, a kernel's tile outgrows the shared memory of many GPUs
MANY_STEPS = 48  # of a nondeterministic stack with no window; its cubic time then repays starting Numba


@functools.cache
def chart_class(stack: str, backend: str) -> Callable[..., Any]:
    """The `CHART` of a back end's file in the folder `stack`, imported late because Numba and Triton are optional."""
    file = "reference" if backend == "reference" else f"{backend}_backend"
    return importlib.import_module(f"{__package__}.{stack}.{file}").CHART


def new_chart(actions: Tensor, backend: str) -> Guarded | Float64Fallback:
    """An empty chart with no bound, for actions like these [B, k, ...]."""
    if actions.shape[2:] == SUPERPOSITION:
        return Float64Fallback(chart_class("superposition", _choose(actions, backend, bounded=False))())
    with without_compiling(is_small=False) if actions.size(1) > MANY_STEPS else contextlib.nullcontext():
        name = _choose(actions, backend, bounded=False)
    make = chart_class("nondeterministic", name)
    return Float64Fallback(make()) if name == "reference" else Guarded(make)  # the reference is in log space already


def new_windowed_chart(actions: Tensor, window: int, backend: str) -> WindowGuard | WindowedReference:
    """An empty chart of the windowed stack, for actions like these [B, k, ...]."""
    name = _choose(actions, backend, bounded=True)
    make = chart_class("windowed", name)
    return make(actions, window) if name == "reference" else WindowGuard(make, actions, window)


def new_bounded_depth_chart(
    actions: Tensor, values: Tensor, depth: int, backend: str
) -> BoundedDepthChart | BoundedDepthReference:
    """An empty chart of the superposition stack of bounded depth, for steps like these [B, k, 3] and [B, k, m]."""
    return chart_class("bounded_depth", _choose(actions, backend, bounded=True))(values, depth)


def _choose(actions: Tensor, backend: str, bounded: bool) -> str:
    shape = tuple(actions.shape[2:])
    if math.prod(shape[:2]) > _MOST_CONFIGURATIONS and actions.is_cuda and asked_for(backend) == "auto":
        backend = "torch"
    return choose_backend(backend, actions.device, stack_check(shape, bounded))


def stack_check(shape: tuple[int, ...], bounded: bool = False) -> SelfCheck:
    """The self-check for actions of this shape at each step, since the kernels are compiled for it."""
    if shape == SUPERPOSITION:
        stack = "superposition stack of bounded depth" if bounded else "superposition stack"
        run = _run_bounded_depth if bounded else _run_superposition
    else:
        stack = "windowed stack" if bounded else "nondeterministic stack"
        run = _run_windowed if bounded else _run_nondeterministic
    return SelfCheck(f"Triton kernels of the {stack}", run, torch.float64, shape)


# Each case is long enough to need more than one tile. Those of bounded stacks fill them, and take two calls.


def _run_superposition(backend: str, draw: Draw, *shape: int) -> list[Tensor]:
    return [chart_class("superposition", backend)().advance(draw(2, 37, *shape).softmax(2), [37, 4])]


def _run_nondeterministic(backend: str, draw: Draw, *shape: int) -> list[Tensor]:
    chart = chart_class("nondeterministic", backend)()
    return [chart.advance(draw(2, 9, *shape), [9, 2]), chart.scales, chart.growth]


def _run_bounded_depth(backend: str, draw: Draw, *shape: int) -> list[Tensor]:
    values = draw(1, 36, 17)
    # Mostly pushes, so that the deepest cells count.
    probabilities = (draw(1, 36, *shape) + 4 * torch.eye(3, device=values.device)[0]).softmax(2)
    steps = torch.cat([probabilities, values], dim=2)
    chart = chart_class("bounded_depth", backend)(values, 33)
    return [chart.advance(steps[:, :34]), chart.advance(steps[:, 34:]), *chart.tensors()]


def _run_windowed(backend: str, draw: Draw, *shape: int) -> list[Tensor]:
    actions = draw(2, 10, *shape)
    chart = chart_class("windowed", backend)(first_columns(actions, 8))
    lengths = torch.tensor([9, 2], device=actions.device)
    return [chart.advance(actions[:, :9], lengths), chart.advance(actions[:, 9:]), chart.log_scales]
