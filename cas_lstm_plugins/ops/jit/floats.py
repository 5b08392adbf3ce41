"""Vectors of 16 float32 for Numba kernels, with +, - and *, on any processor.

LLVM's own vectoriser may not reorder a sum, and gives up on a maximum that must cope with NaN. Kernels that reduce
rows therefore say what goes in each lane. A number that meets a vector stands for itself in every lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from cas_lstm_plugins.ops.jit.compiling import helper
from cas_lstm_plugins.ops.jit.matmul import broadcast, call

LANES = 16
_INT = ir.IntType(32)
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INTS = ir.VectorType(_INT, LANES)
_LOWEST_EXPONENT = -87.0  # below this, exp leaves the normal numbers
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in the low bits


class _FloatsType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__(name="Floats")


_floats = _FloatsType()
register_model(_FloatsType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _VECTOR))


def _vectors(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    return [
        value if kind == _floats else broadcast(builder, context.cast(builder, value, kind, numba.float32), LANES)
        for kind, value in zip(signature.args, arguments, strict=True)
    ]


def _pairwise(emit: Callable[..., Any], result: Any = _floats) -> Any:
    """An intrinsic of two vectors or numbers, from `emit(builder, a, b)`."""

    @intrinsic
    def function(typing: Any, a: Any, b: Any) -> Any:
        return result(a, b), lambda context, builder, *rest: emit(builder, *_vectors(context, builder, *rest))

    return function


def _define(operators: tuple[Any, Any], instruction: str) -> None:
    function = _pairwise(lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",)))
    for each in operators:
        overload(each)(lambda a, b: (lambda a, b: function(a, b)) if _floats in (a, b) else None)


_define((operator.add, operator.iadd), "fadd")
_define((operator.sub, operator.isub), "fsub")
_define((operator.mul, operator.imul), "fmul")
_define((operator.truediv, operator.itruediv), "fdiv")


def _emit_maximum(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _emit_any_above(builder: Any, a: Any, b: Any) -> Any:
    lanes = builder.bitcast(builder.fcmp_unordered(">", a, b), ir.IntType(LANES))
    return builder.icmp_unsigned("!=", lanes, lanes.type(0))


maximum = _pairwise(_emit_maximum)  # of NaN and b, it is b
any_above = _pairwise(_emit_any_above, numba.boolean)  # NaN counts as above


@intrinsic
def spread(typing: Any, value: Any) -> Any:
    """One number in every lane."""
    return _floats(value), lambda *emitting: _vectors(*emitting)[0]


def _address(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any, Any]:
    """For (array, row, start, count): the vector's address, whether all its lanes count, and which do."""
    _, row, start, count = arguments[:4]
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    first = cgutils.get_item_pointer(context, builder, signature.args[0], array, [row, start])
    wanted = builder.icmp_signed("<", _INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, _INT), LANES))
    return builder.bitcast(first, _VECTOR.as_pointer()), builder.icmp_signed(">=", count, count.type(LANES)), wanted


@intrinsic
def load(typing: Any, array: Any, row: Any, start: Any, count: Any, fill: Any) -> Any:
    """array[row, start : start + LANES], unchecked. Lanes from `count` on are not read, and hold `fill`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address, is_whole, wanted = _address(context, builder, signature, arguments)
        result = cgutils.alloca_once(builder, _VECTOR)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with partial:
                rest = broadcast(builder, arguments[4], LANES)
                builder.store(
                    call(builder, "llvm.masked.load.v16f32.p0", _VECTOR, address, _INT(4), wanted, rest), result
                )
        return builder.load(result)

    return _floats(numba.float32[:, ::1], *[numba.intp] * 3, numba.float32), generate


@intrinsic
def store(typing: Any, array: Any, row: Any, start: Any, count: Any, value: Any) -> Any:
    """array[row, start : start + LANES] = value, unchecked. Lanes from `count` on are not written."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address, is_whole, wanted = _address(context, builder, signature, arguments)
        with builder.if_else(is_whole, likely=True) as (whole, partial):
            with whole:
                builder.store(arguments[4], address, align=4)
            with partial:
                call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), arguments[4], address, _INT(4), wanted)

    return numba.void(numba.float32[:, ::1], *[numba.intp] * 3, _floats), generate


def _swapped(builder: Any, value: Any, distance: int) -> Any:
    return builder.shuffle_vector(value, value, _INTS([lane ^ distance for lane in range(LANES)]))


@intrinsic
def fold(typing: Any, value: Any, period: Any) -> Any:
    """In each lane, the sum of all lanes whose number is the same modulo `period`, which is a power of two."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, period = arguments
        for distance in (8, 4, 2, 1):
            is_needed = builder.icmp_signed("<=", period, period.type(distance))
            value = builder.select(is_needed, builder.fadd(value, _swapped(builder, value, distance)), value)
        return value

    return _floats(_floats, numba.intp), generate


def _reduction(emit: Callable[..., Any]) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        [value] = arguments
        for distance in (8, 4, 2, 1):
            value = emit(builder, value, _swapped(builder, value, distance))
        return builder.extract_element(value, _INT(0))

    return intrinsic(lambda typing, value: (numba.float32(_floats), generate))


total = _reduction(ir.IRBuilder.fadd)
greatest = _reduction(_emit_maximum)


@intrinsic
def _scaled(typing: Any, value: Any, rounded: Any, x: Any) -> Any:
    """value * 2^n, for the n that `rounded` has in its low bits; or 0 where x is very low."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value, rounded, x = arguments
        bits = builder.shl(builder.add(builder.bitcast(rounded, _INTS), _INTS([127] * LANES)), _INTS([23] * LANES))
        is_low = builder.fcmp_ordered("<", x, _VECTOR([_LOWEST_EXPONENT] * LANES))
        return builder.select(is_low, _VECTOR(None), builder.fmul(value, builder.bitcast(bits, _VECTOR)))

    return _floats(_floats, _floats, _floats), generate


@helper
def exp(x: Any) -> Any:
    """For lanes up to 0, right to a few units in the last place. It is exactly 0 for very low ones."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * (355 / 512) - n * (math.log(2) - 355 / 512)  # ln 2 in two parts, the first product exact
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return _scaled(series, rounded, x)
