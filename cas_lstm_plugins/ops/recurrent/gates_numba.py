"""`GateKernels` compiled by Numba, for the CPU.

Each inner loop writes one array, which keeps LLVM's overlap checks few enough for it to vectorise. The kernels use
one thread: a step is too short to share out, and Numba's pool would fight torch's. The activations live in this file
because Numba's cache notices changes to a kernel's own file only.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload
from torch import Tensor

Array = np.ndarray[Any, Any]

# No other fast-math flag: NaN must come through, and `_exp_parts` depends on the order of its sums.
_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}
_F = np.float32
_ONE = _F(1)
_ROUNDER = _F(1.5 * 2**23)


def _kernel(function: Callable[..., None]) -> Callable[..., None]:
    try:
        return numba.njit(cache=True, nogil=True, **_OPTIONS)(function)
    except RuntimeError:  # no folder is writable for the cache
        return numba.njit(nogil=True, **_OPTIONS)(function)


@numba.njit(**_OPTIONS)
def _exp_parts(x: Any) -> tuple[Any, Any]:
    """float32 (s, p) with exp(x) = s * (1 + p) and s a power of two. Unlike libm's exp, this vectorises."""
    x = _F(-80) if x < _F(-80) else x
    x = _F(80) if x > _F(80) else x
    shifted = _F(x * _F(1 / math.log(2)) + _ROUNDER)  # leaves round(x / ln 2) in the low bits
    n = shifted - _ROUNDER
    r = x - n * _F(355 / 512) - n * _F(math.log(2) - 355 / 512)  # ln 2 in two parts, the first product exact
    tail = _F(1 / 24) + r * (_F(1 / 120) + r * (_F(1 / 720) + r * _F(1 / 5040)))
    p = r + r * r * (_F(1 / 2) + r * (_F(1 / 6) + r * tail))
    return np.int32((shifted.view(np.int32) + 127) << 23).view(_F), p


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x))


def _tanh(x: Any) -> Any:
    return math.tanh(x)


def _sigmoid32(x: Any) -> Any:
    s, p = _exp_parts(-x)
    return _ONE / (_ONE + s + s * p)


def _tanh32(x: Any) -> Any:
    s, p = _exp_parts(x + x)
    expm1 = s * p + (s - _ONE)  # stays accurate near 0
    return expm1 / (expm1 + _F(2))


@overload(_sigmoid, jit_options=_OPTIONS, strict=False)
def _compile_sigmoid(x: Any) -> Callable[[Any], Any]:
    return _sigmoid32 if x == numba.float32 else _sigmoid


@overload(_tanh, jit_options=_OPTIONS, strict=False)
def _compile_tanh(x: Any) -> Callable[[Any], Any]:
    return _tanh32 if x == numba.float32 else _tanh


def view(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


@_kernel
def forward(gates: Array, before: Array, below: Array, mix: Array, h: Array, c: Array, tanh_c: Array) -> None:
    rows, d = c.shape
    for b in range(rows):
        z = gates[b]
        i, f, u, o, g = z[:d], z[d : 2 * d], z[2 * d : 3 * d], z[3 * d : 4 * d], z[4 * d :]
        for j in range(len(g)):
            g[j] += mix[2, j] * before[b, j] + mix[3, j] * below[b, j]
        for block in (z[: 2 * d], z[3 * d :]):
            for j in range(len(block)):
                block[j] = _sigmoid(block[j])
        for j in range(d):
            u[j] = _tanh(u[j])
        if len(g):
            for j in range(d):
                c[b, j] = i[j] * u[j] + mix[0, j] * f[j] * before[b, j] + mix[1, j] * g[j] * below[b, j]
        else:
            for j in range(d):
                c[b, j] = i[j] * u[j] + f[j] * before[b, j]
        for j in range(d):
            tanh_c[b, j] = _tanh(c[b, j])
        for j in range(d):
            h[b, j] = o[j] * tanh_c[b, j]


@_kernel
def backward(
    gates: Array,
    before: Array,
    below: Array,
    mix: Array,
    tanh_c: Array,
    d_h: Array,
    d_c: Array,
    d_gates: Array,
    d_before: Array,
    d_below: Array,
) -> None:
    rows, d = d_c.shape
    for b in range(rows):
        z, d_z = gates[b], d_gates[b]
        i, f, u, o, g = z[:d], z[d : 2 * d], z[2 * d : 3 * d], z[3 * d : 4 * d], z[4 * d :]
        d_i, d_f, d_u, d_o, d_g = d_z[:d], d_z[d : 2 * d], d_z[2 * d : 3 * d], d_z[3 * d : 4 * d], d_z[4 * d :]
        for j in range(d):
            d_c[b, j] += d_h[b, j] * o[j] * (_ONE - tanh_c[b, j] * tanh_c[b, j])
        for j in range(d):
            d_o[j] = d_h[b, j] * tanh_c[b, j] * o[j] * (_ONE - o[j])
        for j in range(d):
            d_i[j] = d_c[b, j] * u[j] * i[j] * (_ONE - i[j])
        for j in range(d):
            d_u[j] = d_c[b, j] * i[j] * (_ONE - u[j] * u[j])
        for j in range(d):
            d_f[j] = d_c[b, j] * before[b, j] * f[j] * (_ONE - f[j])
        if len(g):
            for j in range(d):
                d_f[j] *= mix[0, j]
            for j in range(d):
                d_g[j] = d_c[b, j] * mix[1, j] * below[b, j] * g[j] * (_ONE - g[j])
            for j in range(d):
                d_before[b, j] += d_c[b, j] * mix[0, j] * f[j] + d_g[j] * mix[2, j]
            for j in range(d):
                d_below[b, j] = d_c[b, j] * mix[1, j] * g[j] + d_g[j] * mix[3, j]
        else:
            for j in range(d):
                d_before[b, j] += d_c[b, j] * f[j]
