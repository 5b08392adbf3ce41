"""Matrix products in float32 and int8 that kernels can call inside their own loops.

BLAS would pack the weight again at every step. Here it is packed once into panels of `_PANEL` columns, and a tile of
the result stays in vector registers while a panel streams past. Every sum runs in one order, so a row's result never
depends on the other rows.

In int8, each row of the input and each column of the weight is rounded to whole numbers from -127 to 127, with a scale
of its own. Several such numbers share a 32-bit *word*, which takes the place of one float in the same loop.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
import torch
import torch.nn.functional as F
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from torch import Tensor

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel, parallel_kernel

_FEATURES = (
    binding.get_host_cpu_features().flatten() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
)
# The largest tile whose sums fit in registers: 32 of 16 floats with AVX-512, and 16 of 8 floats with AVX2.
# One register stays free, or LLVM spills sums when it schedules for Intel's processors, which halves the speed.
_WIDE = "+avx512f" in _FEATURES
_ROWS, _PANEL = (8, 32) if _WIDE else (6, 16)
_LANES = 16 if _WIDE else 8
_CACHE_LINE = 64
_ROWS_IN_CACHE = 64 if _WIDE else 60  # of the input, while all panels pass

# VNNI multiplies four unsigned bytes by four signed ones, so the input is shifted. Other processors get two int16.
_HAS_VNNI = ("+avx512vnni" if _WIDE else "+avxvnni") in _FEATURES
_PER_WORD, _SHIFT, _INPUT_TYPE, _WEIGHT_TYPE = (
    (4, 128, np.uint8, torch.int8) if _HAS_VNNI else (2, 0, np.int16, torch.int16)
)
_GREATEST = 127
_INT8_ROWS = _ROWS if _HAS_VNNI or _WIDE else 5  # products and sums are separate, which takes one more register

_INT = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), _LANES)
_WORDS = ir.VectorType(_INT, _LANES)


def pack_all(weights: Sequence[Tensor]) -> tuple[Array, Array]:
    """Weights [K, N] -> one flat array of their panels [ceil(N / P), K, P], and where each is, for `packed_at`."""
    shapes = [(math.ceil(weight.size(1) / _PANEL), len(weight)) for weight in weights]
    starts = [0, *itertools.accumulate(count * depth * _PANEL for count, depth in shapes)]
    flat = torch.empty(starts[-1], dtype=torch.float32, device="cpu")
    for weight, shape, (start, end) in zip(weights, shapes, itertools.pairwise(starts), strict=True):
        missing = -weight.size(1) % _PANEL
        whole = F.pad(weight.detach(), (0, missing)) if missing else weight.detach()
        flat[start:end].view(*shape, _PANEL).copy_(whole.unflatten(1, (-1, _PANEL)).transpose(0, 1))
    places = [(start, *shape) for start, shape in zip(starts, shapes, strict=False)]
    return flat.numpy(), np.array(places, np.intp).reshape(-1, 3)


@helper
def packed_at(flat: Array, places: Array, n: int) -> Array:
    """The panels of weight number `n` in the result of `pack_all`."""
    start, count, depth = places[n]
    return flat[start : start + count * depth * _PANEL].reshape(count, depth, _PANEL)


@helper
def padded(columns: int) -> int:
    """The width that `matmul` writes for a weight with this many columns."""
    return columns + -columns % _PANEL


def pack_linear(weight: Tensor, bias: Tensor | None, int8: bool) -> Array:
    """weight [N, K] and bias [N] -> the panels for `multiply`.

    After its weights, a panel has a line of biases. In int8 two more follow: the scales, and where the sums start.
    """
    lines = [weight, weight.new_zeros(len(weight), 1) if bias is None else bias[:, None]]
    if int8:
        scales = weight.abs().amax(1, keepdim=True).clamp(min=1e-30) / _GREATEST
        whole = F.pad((weight / scales).round_(), (0, -weight.size(1) % _PER_WORD)).to(_WEIGHT_TYPE).contiguous()
        starts = -_SHIFT * whole.sum(1, keepdim=True, dtype=torch.int32)
        lines = [whole.view(torch.float32), lines[1], scales, starts.view(torch.float32)]
    flat, [(_, count, depth)] = pack_all([torch.cat(lines, dim=1).t()])
    return flat.reshape(count, depth, _PANEL)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emit a call of one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def broadcast(builder: Any, scalar: Any, lanes: int = _LANES) -> Any:
    """Emit a vector that has `scalar` in every lane."""
    first = builder.insert_element(ir.VectorType(scalar.type, lanes)(None), scalar, _INT(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT, lanes)(None))


def _add_float_products(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, x, weights, sums)


def _add_word_products(builder: Any, x: Any, weights: Any, sums: Any) -> Any:
    if _HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", _WORDS, sums, x, weights)
    x, weights = (builder.bitcast(words, ir.VectorType(ir.IntType(16), 2 * _LANES)) for words in (x, weights))
    if ("+avx512bw" if _WIDE else "+avx2") in _FEATURES:
        name = "llvm.x86.avx512.pmaddw.d.512" if _WIDE else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, call(builder, name, _WORDS, x, weights))
    products = builder.mul(x, weights)  # 127 * 127 fits
    for first in (0, 1):
        half = builder.shuffle_vector(products, products, _WORDS(list(range(first, 2 * _LANES, 2))))
        sums = builder.add(sums, builder.sext(half, _WORDS))
    return sums


def _tile(biased: bool, int8: bool) -> Any:
    """An intrinsic for out[:rows, :P] = x[:rows, :K] @ panel. It takes addresses, and row strides in bytes.

    It also prefetches the panel that lies `ahead` bytes on, which need not exist. With a bias, no result is less than
    `floor`. In int8, `scales` is the address of the rows' scales.
    """
    vector, add_products = (_WORDS, _add_word_products) if int8 else (_FLOATS, _add_float_products)
    offsets = range(0, 4 * _PANEL, 4 * _LANES)

    def generate_for(rows: int, builder: Any, arguments: Any) -> None:
        x, x_stride, panel, depth, out, out_stride, ahead, scales, floor = arguments
        index = x.type

        def pointer(kind: Any, base: Any, offset: int = 0) -> Any:
            return builder.gep(builder.inttoptr(base, kind.as_pointer()), [index(offset)])

        def line(kind: Any, number: Any, skipped: int = 0) -> list[Any]:
            first = builder.mul(builder.add(number, index(skipped)), index(len(offsets)))
            return [builder.load(builder.gep(pointer(kind, panel, n), [first]), align=4) for n in range(len(offsets))]

        def row_of(kind: Any, base: Any, stride: Any, row: int, offset: int = 0) -> Any:
            return pointer(kind, builder.add(base, builder.mul(stride, index(row))), offset)

        firsts = line(_WORDS, depth, 2) if int8 else [vector(None) for _ in offsets]
        sums = [[cgutils.alloca_once(builder, vector) for _ in offsets] for _ in range(rows)]
        for row_sums in sums:
            for first, total in zip(firsts, row_sums, strict=True):
                builder.store(first, total)
        starts = [row_of(vector.element, x, x_stride, row) for row in range(rows)]
        byte = ir.IntType(8)
        prefetch = builder.module.declare_intrinsic(
            "llvm.prefetch", [byte.as_pointer()], ir.FunctionType(ir.VoidType(), [byte.as_pointer(), _INT, _INT, _INT])
        )
        with cgutils.for_range(builder, depth) as loop:
            weights = line(vector, loop.index)
            later = builder.add(builder.add(panel, ahead), builder.mul(loop.index, index(4 * _PANEL)))
            for offset in range(0, 4 * _PANEL, _CACHE_LINE):  # for reading, into the second level, as data
                builder.call(prefetch, [pointer(byte, later, offset), _INT(0), _INT(2), _INT(1)])
            for start, row_sums in zip(starts, sums, strict=True):
                spread = broadcast(builder, builder.load(builder.gep(start, [loop.index])))
                for weight, total in zip(weights, row_sums, strict=True):
                    builder.store(add_products(builder, spread, weight, builder.load(total)), total)

        biases = line(_FLOATS, depth) if biased else []
        column_scales = line(_FLOATS, depth, 1) if int8 else []
        least = broadcast(builder, floor)
        for row, row_sums in enumerate(sums):
            for n, total in enumerate(row_sums):
                result = builder.load(total)
                if int8:
                    row_scale = broadcast(builder, builder.load(pointer(ir.FloatType(), scales, row)))
                    result = builder.fmul(builder.fmul(builder.sitofp(result, _FLOATS), row_scale), column_scales[n])
                if biased:
                    result = builder.fadd(result, biases[n])
                    result = builder.select(builder.fcmp_ordered(">", least, result), least, result)
                builder.store(result, row_of(_FLOATS, out, out_stride, row, n), align=4)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        for rows in range(1, (_INT8_ROWS if int8 else _ROWS) + 1):
            with builder.if_then(builder.icmp_signed("==", arguments[0], arguments[0].type(rows))):
                generate_for(rows, builder, arguments[1:])

    @intrinsic
    def tile(
        typing: Any,
        rows: Any,
        x: Any,
        x_stride: Any,
        panel: Any,
        depth: Any,
        out: Any,
        out_stride: Any,
        ahead: Any,
        scales: Any,
        floor: Any,
    ) -> Any:
        return numba.void(*[numba.intp] * 9, numba.float32), generate

    return tile


_plain_tile = _tile(biased=False, int8=False)
_float_tile = _tile(biased=True, int8=False)
_int8_tile = _tile(biased=True, int8=True)


@helper
def matmul(x: Array, panels: Array, out: Array, descending: bool) -> None:
    """out[:R, :N] = x [R, K] @ weight, for a packed weight [K, N] and `out` at least as wide as all panels.

    Rows of `x` may be strided. Alternating `descending` between calls starts with the panels still in cache.
    """
    count, depth, _ = panels.shape
    x_stride = x.strides[0]
    out_stride = out.strides[0]
    ahead = -panels.strides[0] if descending else panels.strides[0]
    for n in range(count):
        p = count - 1 - n if descending else n
        panel = numba.intp(panels.ctypes.data) + p * panels.strides[0]
        for row in range(0, len(x), _ROWS):
            source = numba.intp(x.ctypes.data) + row * x_stride
            target = numba.intp(out.ctypes.data) + row * out_stride + p * _PANEL * 4
            _plain_tile(min(_ROWS, len(x) - row), source, x_stride, panel, depth, target, out_stride, ahead, 0, 0.0)


@helper
def _round_rows(x: Array, first: int, count: int, whole: Array, scales: Array) -> None:
    """whole[r] * scales[r] = x[first + r], nearly, once the shift is taken off."""
    for r in range(count):
        bits = np.int32(
            0
        )  # as whole numbers, magnitudes keep their order, NaN is the greatest, and the loop vectorises
        for k in range(x.shape[1]):
            bits = max(bits, np.int32(np.float32(x[first + r, k]).view(np.int32) & 0x7FFFFFFF))
        scales[r] = np.int32(bits).view(np.float32) / np.float32(_GREATEST) + np.float32(1e-30)
        factor = np.float32(1) / scales[r]
        for k in range(x.shape[1]):
            whole[r, k] = np.int32(np.rint(x[first + r, k] * factor)) + _SHIFT


@kernel
def multiply(part: int, parts: int, x: Array, panels: Array, int8: bool, out: Array, floor: float) -> None:
    """out [R, N] = max(x [R, K] @ weight + bias, floor), or one of `parts` shares of its columns. All contiguous."""
    count, lines, _ = panels.shape
    depth = lines - (3 if int8 else 1)
    held = min(len(x), _ROWS_IN_CACHE) if int8 else 0
    whole = np.empty((held, depth * _PER_WORD), _INPUT_TYPE)  # any padding meets weights of 0
    scales = np.empty(held, np.float32)
    spare = np.empty((_ROWS, _PANEL), np.float32)  # takes the last panel's results, if `out` is too narrow for them
    ahead = panels.strides[0]
    tile_rows = _INT8_ROWS if int8 else _ROWS
    for first in range(0, len(x), _ROWS_IN_CACHE):
        size = min(_ROWS_IN_CACHE, len(x) - first)
        if int8:
            _round_rows(x, first, size, whole, scales)
        for p in range(count * part // parts, count * (part + 1) // parts):
            panel = numba.intp(panels.ctypes.data) + p * ahead
            columns = min(_PANEL, out.shape[1] - p * _PANEL)
            for r in range(0, size, tile_rows):
                rows = min(tile_rows, size - r)
                stride = 4 * out.shape[1]
                target = numba.intp(out.ctypes.data) + (first + r) * stride + 4 * p * _PANEL
                if columns < _PANEL:
                    target, stride = numba.intp(spare.ctypes.data), 4 * _PANEL
                if int8:
                    source = numba.intp(whole.ctypes.data) + 4 * r * depth
                    row_scales = numba.intp(scales.ctypes.data) + 4 * r
                    _int8_tile(rows, source, 4 * depth, panel, depth, target, stride, ahead, row_scales, floor)
                else:
                    source = numba.intp(x.ctypes.data) + 4 * (first + r) * depth
                    _float_tile(rows, source, 4 * depth, panel, depth, target, stride, ahead, 0, floor)
                if columns < _PANEL:
                    for row in range(rows):
                        for column in range(columns):
                            out[first + r + row, p * _PANEL + column] = spare[row, column]


@parallel_kernel
def multiply_in_parallel(parts: int, x: Array, panels: Array, int8: bool, out: Array, floor: float) -> None:
    """`multiply`, with a thread for each share."""
    for part in numba.prange(parts):
        multiply(numba.intp(part), parts, x, panels, int8, out, floor)
