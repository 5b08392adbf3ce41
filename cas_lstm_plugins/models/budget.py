"""`--parameter-budget`: the widest model that has at most a given number of parameters."""

import bisect
import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.config import Config

_MULTIPLES = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9}
_WIDEST = 1 << 17
_RANDOM_FILLS = {
    Tensor.normal_,
    Tensor.uniform_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
    nn.init.uniform_,
}


class NoInitialisation(TorchFunctionMode):
    """Inside its `with` block, weights get zeros in place of random numbers, and none are made orthogonal.

    Those steps take seconds at a paper's size, where counting the parameters or checking the options needs neither.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS:
            weight = args[0] if args else kwargs["tensor"]
            weight.detach().zero_()  # not left as it is: `trunc_normal_` draws again until all values are in range
            return weight
        if func is torch.linalg.qr:  # as `nn.init.orthogonal_` calls it, on a matrix that is at least as tall as wide
            matrix = args[0]
            return matrix, matrix[: matrix.size(1)]
        return func(*args, **kwargs)


def _parse(budget: str) -> int:
    match = re.fullmatch(r"(\d+\.?\d*(?:e\d)?)([kmb]?)", str(budget).lower())
    if not match:
        raise UserError(f"--parameter-budget is '{budget}'. Write it as in 24M, 500k or 3000000.")
    return round(float(match[1]) * _MULTIPLES[match[2]])


def widest_within(budget: str, parameters: Callable[[int], int], step: int = 1) -> int:
    """The greatest width at which a model keeps within a budget.

    Args:
        budget: A number of parameters, as in "24M", "500k" or "3000000".
        parameters: The model's number of parameters at a given width. It grows with the width, and exceeds its square.
        step: The width is a multiple of this.
    """
    limit = _parse(budget)
    widths = range(step, min(math.isqrt(limit) + 1, _WIDEST), step)
    steps = bisect.bisect_right(widths, limit, key=parameters)
    if not steps:
        raise UserError(
            f"--parameter-budget {budget} is below the {parameters(step):,} parameters that the narrowest model "
            "has with this vocabulary. Raise it."
        )
    return steps * step


def fit_to_budget(config: Config, build: Callable[[Config], nn.Module]) -> Config:
    """`config`, with its `budget_widths` scaled together until the model just keeps within any budget that it has.

    A stored model keeps its budget and not the widths that follow, so the result for a config must never change.

    Args:
        config: The model's options.
        build: Makes the model. It is called on the meta device, which allocates nothing.
    """
    budget = config.parameter_budget
    names = config.budget_widths()
    if budget is None or not names:
        return config

    def with_widths(widths: dict[str, Any]) -> Config:
        return dataclasses.replace(config, parameter_budget=None, **widths)

    def parameters(widths: dict[str, int]) -> int:
        with torch.device("meta"), NoInitialisation():
            model = build(with_widths(widths))
        return sum(weight.numel() for weight in model.parameters())

    def in_proportion(first_width: int) -> dict[str, int]:
        return {name: max(1, getattr(config, name) * first_width // getattr(config, names[0])) for name in names}

    step = config.width_step()
    widths = in_proportion(widest_within(budget, lambda width: parameters(in_proportion(width)), step))
    if step > 1:  # such steps are coarse, so the last width takes up what they leave
        last = names[-1]
        used = parameters(widths)
        for_each_unit = parameters(widths | {last: widths[last] + 1}) - used
        widths[last] += (_parse(budget) - used) // for_each_unit
    return with_widths(widths)
