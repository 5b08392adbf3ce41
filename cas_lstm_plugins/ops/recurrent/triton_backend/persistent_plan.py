"""The persistent scan's plan: which layers it suits, the tiles that its kernels are compiled for, and their buffers.

Shapes: B sequences, N rows, d hidden units, G gates, R rounds; and, padded with zeros, D hidden units, a rank of K, and
W columns for x and h side by side. The operands of products are padded and have the products' dtype. The rest are
float32, and mostly keep their true widths. A tensor that a layer has no use for is None.

Rounds come in pairs. The first of a pair scales x and the second h, so a pair fills all W columns of its buffers.
Each pair makes the next version of x and h. With an odd number of rounds h starts at version 1, so that the last
version always holds what the gates read.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.ops.precision import product_dtype
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights

_SMALLEST_TILE = 16  # of a matrix product; widths are padded to its multiples, which also aligns every row
_LARGEST_RANK = 256
_TERMS_AT_ONCE = 1024  # numbers in each row; more would not fit the registers
_STAGE_BYTES = 28 * 1024  # the stages of a product then fit the shared memory of any GPU since Ampere
_AMPERE = (8, 0)  # the compute capability
OptionalTensor = Any  # a Tensor or None; the plan says which


class LayerShape(NamedTuple):
    """All that the kernels need to know of a layer, apart from the values of its weights."""

    inputs: int
    hidden: int
    gates: int  # 4, or 5 in a cell-aware layer
    rounds: int
    rank: int
    capped: bool
    dtype: torch.dtype  # of the products
    tf32: bool

    @property
    def precision(self) -> str:
        return "tf32" if self.tf32 else str(self.dtype).removeprefix("torch.")


class Plan(NamedTuple):
    """A kernel's constants. A row of x and a row of h lie side by side, each padded with zeros."""

    hidden: int
    x_width: int  # padded, as are the next three
    h_width: int
    width: int  # x_width + h_width
    rank: int
    gates: int
    rounds: int
    capped: bool
    precision: str  # of float32 products
    first_read: int  # the first column that the gates read in the kernel; without rounds, x is projected beforehand
    # The tiles of the gates' product, and how much of its inner dimension is taken at a time.
    rows: int
    units: int
    depth: int
    # The same for that product's backward pass.
    back_columns: int
    back_depth: int
    # The tiles of a round.
    round_rows: int
    round_columns: int
    round_blocks: int  # the most tiles in a row of x or of h
    blocks_at_once: int  # how many of their terms of an inner vector are loaded together
    rank_tile: int
    warps: int


def fits_device(device: torch.device) -> bool:
    """Whether the kernels' tiles fit its shared memory, which on a T4 they do not."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device.index) >= _AMPERE


def layer_shape(x: Tensor, weights: LayerWeights) -> LayerShape | None:
    """The layer's shape, or None if only the step-by-step loop can run it."""
    dtype = product_dtype(weights.input)
    if x.dtype != torch.float32 or dtype == torch.float64 or not x.numel() or not fits_device(x.device):
        return None
    rank = weights.rounds[0].matrices[0].size(1) if weights.rounds else 0
    for one in weights.rounds:
        low_rank = len(one.matrices) == 2 and one.matrices[0].size(1) == rank <= _LARGEST_RANK
        if weights.variant != "zigzag" or not low_rank:
            return None
    return LayerShape(
        inputs=weights.input.size(0),
        hidden=weights.hidden.size(0),
        gates=4 if weights.mix is None else 5,
        rounds=len(weights.rounds),
        rank=rank,
        capped=weights.capped,
        dtype=dtype,
        tf32=dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32",
    )


def blocks(length: int, block: int) -> int:
    """How many blocks cover `length`."""
    return (length + block - 1) // block


def _power_of_two(length: int) -> int:
    return 1 << (length - 1).bit_length()


def _tile_size(length: int) -> int:
    """The smallest power of two that covers `length` and can be a side of a product."""
    return max(_SMALLEST_TILE, _power_of_two(length))


def batch_bound(sequences: int) -> int:
    """The batch size that stands for this one in plans and self-checks, so that there are few of either."""
    return min(_tile_size(sequences), 512)


def _padded(width: int) -> int:
    return blocks(width, _SMALLEST_TILE) * _SMALLEST_TILE


def _depth(vectors: int, length: int, item_bytes: int) -> int:
    """How much of each of these vectors a stage of a product holds."""
    depth = _tile_size(length)
    while depth > _SMALLEST_TILE and vectors * depth * item_bytes > _STAGE_BYTES:
        depth //= 2
    return depth


@functools.cache
def make_plan(shape: LayerShape, sequences: int, processors: int) -> Plan:
    """The plan for batches of this `batch_bound`, on a device that runs `processors` programs at once."""
    x_width = _padded(shape.inputs)
    h_width = _padded(shape.hidden)
    width = x_width + h_width
    widest = max(x_width, h_width)
    first_read = 0 if shape.rounds else x_width
    rank_tile = _tile_size(shape.rank)
    # Without TF32, each float32 number is multiplied as two TF32 parts, which take twice the registers.
    in_two_parts = shape.precision == "float32"
    item_bytes = shape.dtype.itemsize * (2 if in_two_parts else 1)

    # Small tiles put more processors to work. Once all are busy, taller ones read the weights less often.
    units = _SMALLEST_TILE
    rows = _SMALLEST_TILE
    while rows < min(sequences, 64) and blocks(sequences, rows) * blocks(h_width, units) > processors:
        rows *= 2
    back_columns = 2 * units if shape.rounds else units
    depth = _depth(rows + shape.gates * units, width - first_read, item_bytes)
    back_depth = _depth(rows + back_columns, shape.gates * h_width, item_bytes)
    round_rows = _SMALLEST_TILE
    # Wider tiles would leave fewer partial products to sum, but their backward pass does not fit the registers.
    round_columns = 64 if rank_tile * shape.dtype.itemsize <= 512 else 32

    if processors == 1:  # Triton's interpreter takes as long over a small tile as over a large one
        rows = round_rows = min(_tile_size(sequences), 256)
        units = back_columns = round_columns = depth = back_depth = min(_tile_size(width), 256)

    round_blocks = blocks(widest, round_columns)
    return Plan(
        hidden=shape.hidden,
        x_width=x_width,
        h_width=h_width,
        width=width,
        rank=_padded(shape.rank),
        gates=shape.gates,
        rounds=shape.rounds,
        capped=shape.capped,
        precision="tf32x3" if in_two_parts else "tf32",
        first_read=first_read,
        rows=rows,
        units=units,
        depth=depth,
        back_columns=back_columns,
        back_depth=back_depth,
        round_rows=round_rows,
        round_columns=round_columns,
        round_blocks=round_blocks,
        blocks_at_once=min(_power_of_two(round_blocks), _TERMS_AT_ONCE // rank_tile),
        rank_tile=rank_tile,
        warps=8 if shape.rounds or rows > _SMALLEST_TILE else 4,
    )


def most_tiles(plan: Plan, sequences: int) -> int:
    """The number of tiles in the largest phase. More programs than that would only make the barriers slower."""
    gate_tiles = blocks(sequences, plan.rows) * blocks(plan.hidden, plan.units)
    if not plan.rounds:
        return gate_tiles
    back_tiles = blocks(sequences, plan.rows) * blocks(plan.width, plan.back_columns)
    round_tiles = blocks(sequences, plan.round_rows) * plan.round_blocks
    return max(gate_tiles, back_tiles, round_tiles)


class Weights(NamedTuple):
    """A layer's weights, laid out for the kernels."""

    gates: Tensor  # [G * D, W]; in the backward pass, its transpose from the column `first_read` on
    bias: Tensor  # [G * d]
    mix: OptionalTensor  # [4, d]
    down: OptionalTensor  # [pairs, W, K]: each round's first matrix, in the rows of what it reads
    up: OptionalTensor  # [pairs, W, K]: its second, transposed, in the rows of what it scales
    round_bias: OptionalTensor  # [pairs, W]


class Tape(NamedTuple):
    """What the forward pass reads and writes that the backward pass needs too."""

    c0: Tensor  # [B, d]
    mask: Tensor  # [B, d]
    below: OptionalTensor  # [N, d]
    versions: Tensor  # [pairs + 1, N, W]
    factors: OptionalTensor  # [pairs, N, W]
    inner: OptionalTensor  # [R, N, K]: each round's product with its first matrix
    gates: Tensor  # [N, G * d], after their activations and before the cap
    c: Tensor  # [N, d]


class Workspace(NamedTuple):
    """What only the forward pass uses."""

    projected: OptionalTensor  # [N, G * D]: x times its weights, if there are no rounds
    partials: OptionalTensor  # [R, blocks, B, K]: `inner` as one term for each block of columns
    h: Tensor  # [N, d]


class Gradients(NamedTuple):
    """What only the backward pass uses. Those of B rows hold one step at a time."""

    h: Tensor  # [N, d], given
    c: Tensor  # [N, d], given
    h0: Tensor  # [B, d]
    c_before: Tensor  # [2, B, d], for even and odd steps; in the end the first is that of c0
    gates: Tensor  # [N, G * D], before their activations
    below: OptionalTensor  # [N, d]
    mix: OptionalTensor  # [N, 4, d], to be summed
    x: OptionalTensor  # [N, x_width], if there are rounds
    versions: OptionalTensor  # [pairs + 1, B, W]
    factors: OptionalTensor  # [pairs, N, W], before their sigmoids
    inner: OptionalTensor  # [R, N, K]
    partials: OptionalTensor  # [R, blocks, B, K]


def aligned_float(tensor: Tensor) -> Tensor:
    """`tensor` as contiguous float32 that starts at a multiple of 16 bytes."""
    tensor = tensor.float().contiguous()
    return tensor.clone() if tensor.storage_offset() % 4 else tensor


def first_columns(plan: Plan, z: int) -> tuple[int, int]:
    """Where the columns start that round z reads, and those that it scales."""
    return (0, plan.x_width) if z % 2 else (plan.x_width, 0)


def lay_out_weights(
    plan: Plan,
    dtype: torch.dtype,
    w_input: Tensor,
    w_hidden: Tensor,
    bias: Tensor,
    mix: Tensor | None,
    rounds: Sequence[Tensor],
) -> Weights:
    """Pad, transpose and cast a layer's weights. `rounds` has each round's two matrices and bias in turn."""
    gates = w_input.new_zeros(plan.gates, plan.h_width, plan.width, dtype=dtype)
    for start, matrix in ((0, w_input), (plan.x_width, w_hidden)):
        gates[:, : plan.hidden, start : start + len(matrix)] = matrix.t().unflatten(0, (plan.gates, plan.hidden))

    down = up = round_bias = None
    if plan.rounds:
        pairs = blocks(plan.rounds, 2)
        down, up = gates.new_zeros(2, pairs, plan.width, plan.rank)
        round_bias = gates.new_zeros(pairs, plan.width, dtype=torch.float32)
        for z in range(plan.rounds):
            first, second, shift = rounds[3 * z : 3 * z + 3]
            source, target = first_columns(plan, z)
            rank, outputs = second.shape
            down[z // 2, source : source + len(first), :rank] = first
            up[z // 2, target : target + outputs, :rank] = second.t()
            round_bias[z // 2, target : target + outputs] = shift

    return Weights(
        gates=gates.flatten(0, 1),
        bias=aligned_float(bias),
        mix=None if mix is None else aligned_float(mix),
        down=down,
        up=up,
        round_bias=round_bias,
    )


def start_tape(
    plan: Plan, dtype: torch.dtype, x: Tensor, below: Tensor | None, h0: Tensor, c0: Tensor, mask: Tensor | None
) -> Tape:
    """A tape that holds the first versions of x and h."""
    rows, inputs = x.shape
    pairs = blocks(plan.rounds, 2)
    versions = x.new_zeros(pairs + 1, rows, plan.width, dtype=dtype)
    versions[0, :, :inputs] = x
    first_h = versions[plan.rounds % 2, : len(h0), plan.x_width : plan.x_width + plan.hidden]
    first_h.copy_(h0 if mask is None else h0 * mask)
    return Tape(
        c0=aligned_float(c0),
        mask=x.new_ones(h0.shape) if mask is None else aligned_float(mask),
        below=None if below is None else aligned_float(below),
        versions=versions,
        factors=x.new_empty(pairs, rows, plan.width) if plan.rounds else None,
        inner=versions.new_empty(plan.rounds, rows, plan.rank) if plan.rounds else None,
        gates=x.new_empty(rows, plan.gates * plan.hidden),
        c=x.new_empty(rows, plan.hidden),
    )


def _new_partials(plan: Plan, tape: Tape) -> Tensor | None:
    return tape.c.new_empty(plan.rounds, plan.round_blocks, len(tape.c0), plan.rank) if plan.rounds else None


def new_workspace(plan: Plan, weights: Weights, tape: Tape) -> Workspace:
    """The forward pass's own buffers, with x projected if no round will change it."""
    projected = None
    if not plan.rounds:
        projected = tape.versions[0, :, : plan.x_width] @ weights.gates[:, : plan.x_width].t()
    return Workspace(projected=projected, partials=_new_partials(plan, tape), h=torch.empty_like(tape.c))


def new_gradients(plan: Plan, tape: Tape, d_h: Tensor, d_c: Tensor) -> Gradients:
    """The backward pass's own buffers."""
    rows = len(tape.c)
    sequences = len(tape.c0)
    cell_aware = tape.below is not None
    return Gradients(
        h=aligned_float(d_h),
        c=aligned_float(d_c),
        h0=torch.empty_like(tape.c0),
        c_before=tape.c.new_empty(2, sequences, plan.hidden),
        gates=tape.versions.new_zeros(rows, plan.gates * plan.h_width),
        below=torch.empty_like(tape.c) if cell_aware else None,
        mix=tape.c.new_empty(rows, 4, plan.hidden) if cell_aware else None,
        x=tape.c.new_empty(rows, plan.x_width) if plan.rounds else None,
        versions=tape.c.new_empty(len(tape.versions), sequences, plan.width) if plan.rounds else None,
        factors=tape.versions.new_empty(tape.factors.shape) if plan.rounds else None,
        inner=torch.empty_like(tape.inner) if plan.rounds else None,
        partials=_new_partials(plan, tape),
    )
