"""Comparing replay with the eager pass, on the first batch of a run."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.ops import graphs
from cas_lstm_plugins.ops.fast_paths import Comparison, relative_error
from cas_lstm_plugins.plugin.tasks.replay.padding import Batch
from cas_lstm_plugins.plugin.tasks.replay.passes import (
    PassGraphs,
    PassResult,
    as_sample,
    run_pass,
    without_side_effects,
)

# Other shapes get other kernels, which round otherwise, and that can tip a maximum or a ReLU. A fault gives about 1.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-2, torch.float16: 5e-2, torch.bfloat16: 0.15}
_LOSS_SCALE = 1 / 8  # the run's first scale may well overflow in float16


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Batch norm stays in training mode, and so does the model itself, which the L2 penalty asks."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        if module is not model and not isinstance(module, nn.BatchNorm1d):
            module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _with_own_memory(sample: dict[str, Any]) -> dict[str, Any]:
    """A copy whose pass leaves the stream's states where they are."""
    inputs = dict(sample["net_input"])
    if "memory" in inputs:
        inputs["memory"] = Memory(inputs["memory"].states)
    return sample | {"net_input": inputs}


def _error(found: PassResult, expected: PassResult) -> float:
    def groups(result: PassResult) -> list[list[Tensor]]:
        gradients = [gradient for gradient in result.gradients if gradient is not None]
        return [[result.loss], gradients] if result.states is None else [[result.loss], gradients, [result.states]]

    return sum(relative_error(ours, theirs) for ours, theirs in zip(groups(found), groups(expected), strict=True))


def compare_with_eager(
    model: nn.Module, criterion: nn.Module, passes: PassGraphs, sample: dict[str, Any], batch: Batch
) -> Comparison:
    """Captures the graph of `batch`, which is `sample` padded, and compares loss, states and all gradients.

    Padding changes dropout's masks, so the comparison has two steps: the padded pass against the plain one without
    dropout, and then the graph against the padded pass with the same masks.
    """
    graph = passes.capture(batch)
    passes.loss_scale.fill_(_LOSS_SCALE)

    def plain() -> PassResult:
        return run_pass(model, criterion, _with_own_memory(sample), passes.loss_scale)

    def padded() -> PassResult:
        return run_pass(model, criterion, as_sample(batch, model), passes.loss_scale)

    def replayed() -> PassResult:
        return graph.replay(batch)

    def once(run: Callable[[], PassResult]) -> PassResult:
        with without_side_effects(model):
            return run()

    with _without_dropout(model):
        padding_error = _error(once(padded), once(plain))
    graph_error = _error(once(replayed), once(padded))

    weight = next(model.parameters())
    with without_side_effects(model):
        speedup = graphs.speedup(plain, replayed, weight.device)
    is_tf32 = weight.dtype == torch.float32 and weight.is_cuda and torch.backends.cuda.matmul.allow_tf32
    tolerance = _TOLERANCES[torch.float16 if is_tf32 else weight.dtype]  # TF32 has float16's mantissa
    return Comparison(padding_error + graph_error, tolerance, speedup)
