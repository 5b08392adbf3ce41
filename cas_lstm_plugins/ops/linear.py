"""Linear layers on faster matrix products. The reference for all of them is `torch.nn.functional.linear`.

`torch.nn.LSTM` runs on oneDNN, while `torch.mm` runs on MKL, which reaches half the speed on recent AMD processors
and packs the weight again on every call. So `product` goes through oneDNN where that helps, and `linear` adds autograd.

`stepwise_linear` is for loops in which each input depends on the last output. Plain autograd would form and add up a
whole weight gradient at every step. There each step hands its output gradient to one shared node, which forms the
weight gradient in a single product.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.modes import is_eager
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype, under_autocast

# Multiply-adds below which oneDNN's cost per call outweighs its speed.
_WORTHWHILE = 1 << 20


def _onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def _onednn_pack(weight: Tensor, rows: int) -> Tensor:
    return torch.ops.mkldnn._reorder_linear_weight(weight, rows)


@functools.cache
def _onednn_works() -> bool:
    """Whether this build has the operators, and they agree with `torch.mm`: they are not public torch API."""
    if not torch.backends.mkldnn.is_available() or not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    x = torch.arange(15, dtype=torch.float32, device="cpu").view(3, 5)
    weight = torch.arange(20, dtype=torch.float32, device="cpu").view(5, 4).t()
    try:
        with torch.autocast("cpu", enabled=False):
            forms = (weight, weight.contiguous(), _onednn_pack(weight, 3))
            return all(torch.equal(_onednn_linear(x, form, None), x @ weight.t()) for form in forms)
    except (AttributeError, RuntimeError):
        return False


def suits_onednn(weight: Tensor, rows: int) -> bool:
    """Whether a product of `rows` rows with `weight` [out, in] goes through oneDNN."""
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and rows * weight.numel() >= _WORTHWHILE
        and bool(torch.backends.mkldnn.enabled)
        and _onednn_works()
    )


def _dense(weight: Tensor) -> Tensor:
    # oneDNN has fast kernels for these two layouts only.
    return weight if weight.t().is_contiguous() else weight.contiguous()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x [N, in], weight [out, in], bias [out] -> [N, out]. Multiplies in the weight's dtype, and returns x's."""
    if x.dtype != weight.dtype:
        return product(x.to(weight.dtype), weight, bias).to(x.dtype)
    if suits_onednn(weight, len(x)):
        return _onednn_linear(x.contiguous(), _dense(weight), None if bias is None else bias.contiguous())
    return F.linear(x, weight, bias)


@functools.cache
def _is_intel() -> bool:
    """False too if torch is too old to say."""
    return hasattr(torch.cpu, "get_capabilities") and "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")


def weight_gradient(d_y: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """d_y [N, out], x [N, in] -> the gradient [out, in] of the weight in `product`."""
    d_y = d_y.to(dtype)
    x = x.to(dtype)
    multiply = F.linear if x.is_cpu and _is_intel() else product  # MKL needs no copy, and is as fast there
    # The left operand is copied to transpose it, so that should be the narrower one.
    if x.size(1) < d_y.size(1) and suits_onednn(d_y, x.size(1)):
        return multiply(x.t(), d_y.t()).t()
    return multiply(d_y.t(), x.t())


class RepeatedProduct:
    """`product` with one weight [out, in] for many inputs of about `rows` rows; the weight is packed once."""

    def __init__(self, weight: Tensor, rows: int, bias: Tensor | None = None) -> None:
        self._weight = weight
        self._bias = bias
        self._packed = _onednn_pack(_dense(weight), rows) if suits_onednn(weight, rows) else None
        self._transposed = weight.t() if self._packed is None and bias is None else None

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed is None or x.dtype != torch.float32:
            return product(x, self._weight, self._bias)
        return _onednn_linear(x.contiguous(), self._packed, self._bias)

    def into(self, out: Tensor, x: Tensor) -> Tensor:
        """Write the product to `out`. Like `add_to`, this saves a GPU a launch where it can."""
        if self._transposed is None or x.dtype != self._transposed.dtype:
            return out.copy_(self(x))
        return torch.mm(x, self._transposed, out=out)

    def add_to(self, out: Tensor, x: Tensor) -> Tensor:
        """Add the product to `out`."""
        if self._transposed is None or x.dtype != self._transposed.dtype:
            return out.add_(self(x))
        return out.addmm_(x, self._transposed)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad
        return (
            product(d_y, weight.t()) if needs_x else None,
            weight_gradient(d_y, x, weight.dtype) if needs_weight else None,
            d_y.sum(0) if needs_bias else None,
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, backend: str = "auto") -> Tensor:
    """x [..., in], weight [out, in], bias [out] -> [..., out]."""
    if not is_eager():
        return F.linear(x, weight, bias)
    rows = x.numel() // x.size(-1)
    if not suits_onednn(weight, rows) or under_autocast(x) or choose_backend(backend, x.device) == "reference":
        return F.linear(x, weight, bias)
    return _Linear.apply(x.reshape(rows, -1), weight, bias).view(*x.shape[:-1], -1)


class _Shared(torch.autograd.Function):
    """Gives each step a placeholder shaped like its output, whose gradient is that output's gradient."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor | None, inputs: list[Tensor], steps: int, rows: int
    ) -> tuple[Tensor, ...]:
        ctx.inputs = inputs
        ctx.dtype = weight.dtype
        return tuple(weight.new_zeros(()).expand(rows, len(weight)) for _ in range(steps))

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, *d_steps: Tensor) -> tuple[Tensor | None, ...]:
        d_y = torch.cat(d_steps[: len(ctx.inputs)])
        d_bias = d_y.sum(0) if ctx.needs_input_grad[1] else None
        return weight_gradient(d_y, torch.cat(ctx.inputs), ctx.dtype), d_bias, None, None, None


class _Step(torch.autograd.Function):
    """One step's product. It passes its output's gradient to its placeholder, and forms only that of its input."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, placeholder: Tensor, repeated: RepeatedProduct, transposed: Callable[[], RepeatedProduct]
    ) -> Tensor:
        ctx.transposed = transposed
        return repeated(x)

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.transposed()(d_y), d_y, None, None


def stepwise_linear(
    weight: Tensor, bias: Tensor | None, steps: int, rows: int, backend: str = "auto"
) -> Callable[[Tensor], Tensor]:
    """A function x [rows, in] -> [rows, out] in x's dtype, for weight [out, in] and bias [out].

    It takes up to `steps` calls. If made under `torch.no_grad()`, it takes any number of calls and of rows.
    """
    if not is_eager() or choose_backend(backend, weight.device) == "reference":
        return lambda x: F.linear(x.to(weight.dtype), weight, bias).to(x.dtype)

    dtype = product_dtype(weight)
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    repeated = RepeatedProduct(weight.detach(), rows, None if bias is None else bias.detach())
    if not torch.is_grad_enabled():
        return lambda x: repeated(x).to(x.dtype)

    transposed = functools.cache(lambda: RepeatedProduct(weight.detach().t(), rows))  # packed only if it is needed
    inputs: list[Tensor] = []
    placeholders = _Shared.apply(weight, bias, inputs, steps, rows)

    def step(x: Tensor) -> Tensor:
        inputs.append(x.detach())
        with no_autocast(x):
            return _Step.apply(x, placeholders[len(inputs) - 1], repeated, transposed)

    return step
