"""A float32 matrix product that kernels can call inside their own loops.

BLAS would pack the weight again at every step. Here it is packed once into panels of `_PANEL` columns, and a tile of
the result stays in vector registers while a panel streams past.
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

from cas_lstm_plugins.ops.jit.compiling import Array, helper

# The largest tile whose sums fit in registers: 32 of 16 floats with AVX-512, and 16 of 8 floats with AVX2.
_WIDE = "+avx512f" in (numba.config.CPU_FEATURES or binding.get_host_cpu_features().flatten())
_ROWS, _PANEL = (8, 32) if _WIDE else (4, 24)
_LANES = 16 if _WIDE else 8
_CACHE_LINE = 64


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


def _tile(rows: int) -> Any:
    """An intrinsic for out[:rows, :P] = x[:rows, :K] @ panel. It takes addresses, and row strides in bytes.

    It also prefetches the panel that lies `ahead` bytes on, which need not exist.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        x, x_stride, panel, depth, out, out_stride, ahead = arguments
        index = x.type
        scalar = ir.FloatType()
        int32 = ir.IntType(32)
        vector = ir.VectorType(scalar, _LANES)
        fma = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{_LANES}f32"
        )

        byte = ir.IntType(8).as_pointer()
        prefetch = builder.module.declare_intrinsic(
            "llvm.prefetch", [byte], ir.FunctionType(ir.VoidType(), [byte, int32, int32, int32])
        )

        def pointer(kind: Any, base: Any, stride: Any, count: Any, offset: int = 0) -> Any:
            address = builder.add(builder.add(base, builder.mul(stride, count)), index(offset))
            return builder.inttoptr(address, kind.as_pointer())

        offsets = range(0, 4 * _PANEL, 4 * _LANES)
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in offsets] for _ in range(rows)]
        starts = [pointer(scalar, x, x_stride, index(row)) for row in range(rows)]
        first = builder.inttoptr(panel, vector.as_pointer())
        with cgutils.for_range(builder, depth) as loop:
            line = builder.gep(first, [builder.mul(loop.index, index(len(offsets)))])
            weights = [builder.load(builder.gep(line, [index(n)]), align=4) for n in range(len(offsets))]
            for offset in range(0, 4 * _PANEL, _CACHE_LINE):  # for reading, into the second level, as data
                later = pointer(byte.pointee, builder.add(panel, ahead), index(4 * _PANEL), loop.index, offset)
                builder.call(prefetch, [later, int32(0), int32(2), int32(1)])
            for start, row_sums in zip(starts, sums, strict=True):
                lane = builder.insert_element(vector(None), builder.load(builder.gep(start, [loop.index])), int32(0))
                spread = builder.shuffle_vector(lane, lane, ir.VectorType(int32, _LANES)(None))
                for weight, total in zip(weights, row_sums, strict=True):
                    builder.store(builder.call(fma, [spread, weight, builder.load(total)]), total)
        for row, row_sums in enumerate(sums):
            for offset, total in zip(offsets, row_sums, strict=True):
                builder.store(builder.load(total), pointer(vector, out, out_stride, index(row), offset), align=4)

    @intrinsic
    def tile(typing: Any, x: Any, x_stride: Any, panel: Any, depth: Any, out: Any, out_stride: Any, ahead: Any) -> Any:
        return numba.void(*[numba.intp] * 7), generate

    return tile


_full_tile = _tile(_ROWS)
_four_rows = _tile(4)
_two_rows = _tile(2)
_one_row = _tile(1)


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
        row = 0
        while row < len(x):
            source = numba.intp(x.ctypes.data) + row * x_stride
            target = numba.intp(out.ctypes.data) + row * out_stride + p * _PANEL * 4
            left = len(x) - row
            if left >= _ROWS:
                _full_tile(source, x_stride, panel, depth, target, out_stride, ahead)
                row += _ROWS
            elif left >= 4:
                _four_rows(source, x_stride, panel, depth, target, out_stride, ahead)
                row += 4
            elif left >= 2:
                _two_rows(source, x_stride, panel, depth, target, out_stride, ahead)
                row += 2
            else:
                _one_row(source, x_stride, panel, depth, target, out_stride, ahead)
                row += 1
