"""Sigmoid and tanh for kernels: vectorisable in float32 to a few units in the last place, and libm's in float64."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba.extending import overload

from cas_lstm_plugins.ops.jit.compiling import OPTIONS

_F = np.float32
_ONE = _F(1)
_ROUNDER = _F(1.5 * 2**23)


@numba.njit(**OPTIONS)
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


def sigmoid(x: Any) -> Any:
    return 1 / (1 + math.exp(-x))


def tanh(x: Any) -> Any:
    return math.tanh(x)


def _sigmoid32(x: Any) -> Any:
    s, p = _exp_parts(-x)
    return _ONE / (_ONE + s + s * p)


def _tanh32(x: Any) -> Any:
    s, p = _exp_parts(x + x)
    expm1 = s * p + (s - _ONE)  # stays accurate near 0
    return expm1 / (expm1 + _F(2))


@overload(sigmoid, jit_options=OPTIONS, strict=False)
def _compile_sigmoid(x: Any) -> Callable[[Any], Any]:
    return _sigmoid32 if x == numba.float32 else sigmoid


@overload(tanh, jit_options=OPTIONS, strict=False)
def _compile_tanh(x: Any) -> Callable[[Any], Any]:
    return _tanh32 if x == numba.float32 else tanh
