"""SIMD arithmetic for Numba kernels: short float64 vectors that stay in registers, and a fast sigmoid and tanh.

LLVM's own vectoriser spends most of a short loop on overlap checks and remainders, and may not reorder a sum. Nor can
it vectorise libm's exp, so the float32 activations have their own, which is right to a few units in the last place.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from cas_lstm_plugins.ops.jit.compiling import OPTIONS, Array, helper

LANES = 16
_VECTOR = ir.VectorType(ir.DoubleType(), LANES)
_INT = ir.IntType(32)
_F = np.float32
_ONE = _F(1)
_ROUNDER = _F(1.5 * 2**23)


class _LanesType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()
register_model(_LanesType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), _VECTOR.as_pointer())


@intrinsic
def load(typing: Any, array: Any, start: Any) -> Any:
    """array[start : start + LANES], unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments), align=8)

    return _lanes(numba.float64[::1], numba.intp), generate


@intrinsic
def store(typing: Any, array: Any, start: Any, value: Any) -> Any:
    """array[start : start + LANES] = value, unchecked."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments), align=8)

    return numba.void(numba.float64[::1], numba.intp, _lanes), generate


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    """One number in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], _INT(0))
        return builder.shuffle_vector(first, first, ir.VectorType(_INT, LANES)(None))

    return _lanes(numba.float64), generate


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c"""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f64"), arguments
        )

    return _lanes(_lanes, _lanes, _lanes), generate


@intrinsic
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = arguments[0]
        half = LANES // 2
        while half:
            masks = (ir.VectorType(_INT, half)(list(range(start, start + half))) for start in (0, half))
            low, high = (builder.shuffle_vector(value, value, mask) for mask in masks)
            value = builder.fadd(low, high)
            half //= 2
        return builder.extract_element(value, _INT(0))

    return numba.float64(_lanes), generate


@helper
def padded(size: int) -> int:
    """`size` rounded up to whole vectors."""
    return (size + LANES - 1) & -LANES


@helper
def aligned_zeros(size: int) -> Array:
    """Zeros that start on a cache line; a vector that straddles two loads at half the speed."""
    block = np.zeros(size + 8)
    start = -(numba.intp(block.ctypes.data) // 8) % 8
    return block[start : start + size]


@helper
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
