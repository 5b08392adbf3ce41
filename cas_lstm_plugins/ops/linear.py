"""Linear layers on faster matrix products. The reference for all of them is `torch.nn.functional.linear`.

`torch.nn.LSTM` runs on oneDNN, while `torch.mm` runs on MKL, which reaches half the speed on recent AMD processors
and packs the weight again on every call. So `product` goes through oneDNN where that helps, and `linear` adds autograd.

`stepwise_linear` is for loops in which each input depends on the last output. Plain autograd would form and add up a
whole weight gradient at every step. There each step hands its output gradient to one shared node, which forms the
weight gradient in a single product.

`PackedLinear` is for inference on a CPU, on this package's own products. They are the only ones that have int8: after
`use_int8`, every function here multiplies by those weights in int8, unless gradients are on.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.ops.backends import asked_for, choose_backend
from cas_lstm_plugins.ops.modes import is_eager
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype, under_autocast

# Multiply-adds below which oneDNN's cost per call outweighs its speed.
_WORTHWHILE = 1 << 20
_WORK_FOR_A_THREAD = 1 << 23  # multiply-adds
_TOKENS_BEFORE_COMPILING = 512  # for fewer, plain torch is done before Numba has loaded

Array = np.ndarray[Any, np.dtype[np.float32]]

_tokens_announced = 0
# The memory of each int8 weight, with those views of it that have been packed.
_int8_weights: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, "PackedLinear"]]
_int8_weights = weakref.WeakKeyDictionary()


def use_int8(weights: Iterable[Tensor]) -> None:
    """From here on, multiply by these float32 CPU weights in int8. They must not change afterwards."""
    for weight in weights:
        _int8_weights[weight.untyped_storage()] = {}


def is_int8(weight: Tensor) -> bool:
    """Whether this is a weight that `use_int8` was given, or a view of one."""
    return bool(_int8_weights) and not torch.is_grad_enabled() and weight.untyped_storage() in _int8_weights


def kernels_pay(weight: Tensor, tokens: int = 0) -> bool:
    """Whether inference with this weight should run on compiled kernels. `tokens` announces so much more work.

    Loading Numba takes longer than translating a line, and compiling takes far longer. So a process keeps to plain
    torch until its work adds up, unless it has asked for int8 or for Numba by name.
    """
    global _tokens_announced
    if not (is_eager() and weight.is_cpu and weight.dtype == torch.float32):
        return False
    if torch.is_grad_enabled() or under_autocast(weight):
        return False
    _tokens_announced += tokens
    is_due = _tokens_announced >= _TOKENS_BEFORE_COMPILING or asked_for("auto") == "numba"
    return is_int8(weight) or (is_due and choose_backend("auto", weight.device) == "numba")


def new_array(rows: int, columns: int) -> Array:
    """An empty float32 array. A large one comes from torch, which starts it on a cache line but is slower to call."""
    if rows < 32:
        return np.empty((rows, columns), np.float32)
    return torch.empty(rows, columns, dtype=torch.float32, device="cpu").numpy()


class PackedLinear:
    """A linear layer for use where `kernels_pay`. A row's result does not depend on the other rows, to the last bit.

    Args:
        weight: [out, in].
        bias: [out].
        int8: whether to multiply in int8; by default, whether `is_int8(weight)`.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, int8: bool | None = None) -> None:
        from cas_lstm_plugins.ops.jit import compiling, matmul

        self.int8 = is_int8(weight) if int8 is None else int8
        self.panels = matmul.pack_linear(weight.detach(), None if bias is None else bias.detach(), self.int8)
        self._outputs, self._inputs = weight.shape
        self._serial = matmul.multiply
        self._parallel = functools.partial(compiling.parallel_for, matmul.multiply, matmul.multiply_in_parallel)

    def multiply(self, x: Array, relu: bool = False) -> Array:
        """Contiguous x [N, in] -> [N, out]."""
        rows, inputs = x.shape
        assert inputs == self._inputs and x.dtype == np.float32 and x.flags.c_contiguous  # the kernel checks nothing
        out = new_array(rows, self._outputs)
        floor = 0.0 if relu else -math.inf
        threads = max(rows, 4) * inputs * self._outputs // _WORK_FOR_A_THREAD  # a few rows take as long as one
        if threads < 2:
            self._serial(0, 1, x, self.panels, self.int8, out, floor)
        else:
            self._parallel(threads, x, self.panels, self.int8, out, floor)
        return out

    def __call__(self, x: Tensor) -> Tensor:
        """x [..., in] -> [..., out]."""
        rows = np.ascontiguousarray((x.detach() if x.requires_grad else x).numpy())
        out = self.multiply(rows.reshape(-1, rows.shape[-1]))
        return torch.from_numpy(out.reshape(*rows.shape[:-1], self._outputs))


def _int8_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    packed = _int8_weights[weight.untyped_storage()]
    view = (weight.storage_offset(), weight.shape, weight.stride())
    if view not in packed:
        packed[view] = PackedLinear(weight)
    out = packed[view](x)
    return out if bias is None else out.add_(bias)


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
    if is_int8(weight):
        return _int8_product(x, weight, bias)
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
    if is_int8(weight):
        return _int8_product(x, weight, bias)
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
    if backend in ("auto", "numba") and kernels_pay(weight):
        return PackedLinear(weight, bias)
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
