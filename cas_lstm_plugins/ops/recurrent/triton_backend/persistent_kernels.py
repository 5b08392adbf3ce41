"""The persistent scan's Triton kernels, `forward` and `backward`, and the tiles and products that they are made of.

A step is a few phases, each a function with a loop over tiles. In a phase, the kernel's programs divide tiles of rows
and columns among them, and then meet at a barrier. Sums are taken in a fixed order, so results are deterministic. The
weights' gradients are formed after the backward kernel, as whole products. `PLAN` is always a `persistent_plan.Plan`.

The kernels' loops have `disable_licm`: the compiler would otherwise work out the addresses of every phase ahead of the
first step, and run out of registers to keep them in.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cas_lstm_plugins.ops.launching import grid_barrier, kernel
from cas_lstm_plugins.ops.recurrent.triton_backend import tanh
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import Gradients, Tape, Weights, Workspace

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
STAGES = tl.constexpr(4)  # of the loop in a product, which reads nothing that its own phase writes


class Batch(NamedTuple):
    offsets: tl.tensor  # [steps + 1], read only if `packed`
    packed: tl.tensor
    steps: tl.tensor
    sequences: tl.tensor
    rows: tl.tensor  # 64 bits wide, as is every offset of a whole step


class Step(NamedTuple):
    start: tl.tensor  # its first row
    size: tl.tensor


class Tile(NamedTuple):
    """A block of one step's rows. Its columns count from the start of x or of h."""

    rows: tl.tensor  # [r, 1]
    columns: tl.tensor  # [c]
    live_rows: tl.tensor  # [r, 1]
    live_columns: tl.tensor  # [c]
    block: tl.tensor  # its place among the tiles of its rows


@triton.jit
def step_at(batch: Batch, t: tl.tensor) -> Step:
    """Step t. Before the first step and after the last there are no rows."""
    this = tl.maximum(t, 0)
    following = tl.minimum(t + 1, batch.steps)
    start = tl.load(batch.offsets + this, batch.packed != 0, this.to(tl.int64) * batch.sequences)
    end = tl.load(batch.offsets + following, batch.packed != 0, following.to(tl.int64) * batch.sequences)
    return Step(start, (end - start).to(tl.int32))


@triton.jit
def count_tiles(size: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return (size + ROWS - 1) // ROWS * ((width + COLUMNS - 1) // COLUMNS)


@triton.jit
def tile_at(index: tl.tensor, size: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Tile:
    """One of the tiles that cover `size` rows of `width` columns."""
    blocks = (width + COLUMNS - 1) // COLUMNS
    block = index % blocks
    rows = index // blocks * ROWS + tl.arange(0, ROWS)[:, None]
    columns = block * COLUMNS + tl.arange(0, COLUMNS)
    return Tile(rows, columns, rows < size, columns < width, block)


@triton.jit
def first_rows(tile: Tile, size: tl.tensor) -> Tile:
    """The same tile in a step of `size` rows."""
    return Tile(tile.rows, tile.columns, tile.rows < size, tile.live_columns, tile.block)


@triton.jit
def load(matrix: tl.tensor, first_row: tl.tensor, stride: tl.constexpr, tile: Tile) -> tl.tensor:
    """A tile of the step that starts at `first_row`, in float32, with zeros beyond its edges."""
    places = matrix + first_row * stride + (tile.rows * stride + tile.columns[None, :])
    return tl.load(places, tile.live_rows & tile.live_columns[None, :], 0.0).to(tl.float32)


@triton.jit
def store(matrix: tl.tensor, first_row: tl.tensor, stride: tl.constexpr, tile: Tile, values: tl.tensor) -> None:
    places = matrix + first_row * stride + (tile.rows * stride + tile.columns[None, :])
    tl.store(places, values, tile.live_rows & tile.live_columns[None, :])


@triton.jit
def load_row(vector: tl.tensor, tile: Tile) -> tl.tensor:
    """The tile's columns [1, c] of a vector that all rows share."""
    return tl.load(vector + tile.columns, tile.live_columns, 0.0)[None, :]


@triton.jit
def cells_before(tape: Tape, batch: Batch, t: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """Where the cells are that step t starts from."""
    return tl.where(t == 0, tape.c0, tape.c + step_at(batch, t - 1).start * PLAN.hidden)


@triton.jit
def _nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Float32 numbers rounded to 10 bits after the point. `tl.dot` would cut the rest off, which shrinks every sum."""
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)  # the carry could turn a NaN into a zero


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    """total + left @ right, multiplied in the dtype of `right` and summed in float32. `total` may be None."""
    left = left.to(right.dtype)
    if PLAN.precision == "tf32" and right.dtype == tl.float32:
        left = _nearest_tf32(left)
        right = _nearest_tf32(right)
    if _INTERPRETED:  # which would multiply the bits of bfloat16 numbers as integers
        left = left.to(tl.float32)
        right = right.to(tl.float32)
    return tl.dot(left, right, total, input_precision=PLAN.precision)


# A low-rank round is two products. Each tile contracts its own columns to a term of the inner vector, and after a
# barrier each tile of the next phase sums those terms and expands them. A round thus costs one barrier and not two.


@triton.jit
def scaled_side(z: tl.tensor, PLAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first column and the width of what round z scales, and which version of it: x if z is even, or else h."""
    is_h = z % 2
    width = PLAN.x_width + is_h * (PLAN.h_width - PLAN.x_width)
    return is_h * PLAN.x_width, width, z // 2 + is_h * (PLAN.rounds % 2)


@triton.jit
def load_round_matrix(
    matrices: tl.tensor, z: tl.tensor, first_column: tl.tensor, tile: Tile, PLAN: tl.constexpr
) -> tl.tensor:
    """The tile's part [c, K] of round z's `down` or `up`. After the last round, zeros."""
    ranks = tl.arange(0, PLAN.rank_tile)[None, :]
    places = matrices + (z // 2 * PLAN.width + first_column + tile.columns[:, None]) * PLAN.rank + ranks
    return tl.load(places, tile.live_columns[:, None] & (ranks < PLAN.rank) & (z < PLAN.rounds), 0.0)


@triton.jit
def contract(
    values: tl.tensor,
    matrix: tl.tensor,
    partials: tl.tensor,
    z: tl.tensor,
    batch: Batch,
    tile: Tile,
    PLAN: tl.constexpr,
) -> None:
    """Store values [r, c] @ matrix [c, K] as this tile's term of round z's inner vector."""
    ranks = tl.arange(0, PLAN.rank_tile)[None, :]
    term = partials + (z * PLAN.round_blocks + tile.block) * batch.sequences * PLAN.rank
    tl.store(
        term + tile.rows * PLAN.rank + ranks, dot(values, matrix, None, PLAN), tile.live_rows & (ranks < PLAN.rank)
    )


@triton.jit
def expand(
    partials: tl.tensor,
    matrix: tl.tensor,
    inner: tl.tensor,
    z: tl.tensor,
    contracted_width: tl.tensor,
    batch: Batch,
    step: Step,
    tile: Tile,
    PLAN: tl.constexpr,
) -> tl.tensor:
    """Round z's inner vector [r, K] @ the transpose of matrix [c, K]. The first tile also stores it in `inner`."""
    ranks = tl.arange(0, PLAN.rank_tile)[None, :]
    places = tile.rows * PLAN.rank + ranks
    live = tile.live_rows & (ranks < PLAN.rank)
    total = tl.full((PLAN.round_rows, PLAN.rank_tile), 0.0, tl.float32)
    for first_block in range(0, PLAN.round_blocks, PLAN.blocks_at_once):
        block = first_block + tl.arange(0, PLAN.blocks_at_once)[:, None, None]
        terms = (z * PLAN.round_blocks + block) * batch.sequences * PLAN.rank + places[None, :, :]
        written = block * PLAN.round_columns < contracted_width
        total += tl.sum(tl.load(partials + terms, written & live[None, :, :], 0.0), 0)
    tl.store(inner + (z * batch.rows + step.start) * PLAN.rank + places, total, live & (tile.block == 0))
    return dot(total, tl.trans(matrix), None, PLAN)


@triton.jit
def _start_rounds(weights: Weights, tape: Tape, work: Workspace, batch: Batch, step: Step, PLAN: tl.constexpr) -> None:
    """Contract h for the first round. For each later one, the round before does that."""
    tiles = count_tiles(step.size, PLAN.h_width, PLAN.round_rows, PLAN.round_columns)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile = tile_at(index, step.size, PLAN.h_width, PLAN.round_rows, PLAN.round_columns)
        down = load_round_matrix(weights.down, 0, PLAN.x_width, tile, PLAN)
        h = load(tape.versions + PLAN.x_width, PLAN.rounds % 2 * batch.rows + step.start, PLAN.width, tile)
        contract(h, down, work.partials, 0, batch, tile, PLAN)


@triton.jit
def _round(
    weights: Weights, tape: Tape, work: Workspace, batch: Batch, step: Step, z: tl.tensor, PLAN: tl.constexpr
) -> None:
    """Scale x or h by 2 sigmoid(an affine map of the other)."""
    first_column, width, version = scaled_side(z, PLAN)
    tiles = count_tiles(step.size, width, PLAN.round_rows, PLAN.round_columns)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile = tile_at(index, step.size, width, PLAN.round_rows, PLAN.round_columns)
        up = load_round_matrix(weights.up, z, first_column, tile, PLAN)
        next_down = load_round_matrix(weights.down, z + 1, first_column, tile, PLAN)
        bias = load_row(weights.round_bias + z // 2 * PLAN.width + first_column, tile)
        target = load(tape.versions + first_column, version * batch.rows + step.start, PLAN.width, tile)

        mapped = expand(work.partials, up, tape.inner, z, PLAN.width - width, batch, step, tile, PLAN)
        factor = 2 * tl.sigmoid(mapped + bias)
        result = factor * target
        store(tape.factors + first_column, z // 2 * batch.rows + step.start, PLAN.width, tile, factor)
        store(tape.versions + first_column, (version + 1) * batch.rows + step.start, PLAN.width, tile, result)
        if z + 1 < PLAN.rounds:
            contract(result, next_down, work.partials, z + 1, batch, tile, PLAN)


@triton.jit
def _gate_products(read: tl.tensor, matrix: tl.tensor, tile: Tile, PLAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile's rows of `read` times the weights of the gates i, f, u, o and g. The first four are one product."""
    columns = tl.arange(0, 4 * PLAN.units)[None, :]
    units = tile.block * PLAN.units + columns // 4
    weight_rows = columns % 4 * PLAN.h_width + units
    g_rows = 4 * PLAN.h_width + tile.columns[None, :]
    four = tl.full((PLAN.rows, 4 * PLAN.units), 0.0, tl.float32)
    g = tl.full((PLAN.rows, PLAN.units), 0.0, tl.float32)
    for start in tl.range(PLAN.first_read, PLAN.width, PLAN.depth, num_stages=STAGES):
        k = start + tl.arange(0, PLAN.depth)
        inside = k < PLAN.width
        left = tl.load(read + (tile.rows * PLAN.width + k[None, :]), tile.live_rows & inside[None, :], 0.0)
        right = tl.load(matrix + (weight_rows * PLAN.width + k[:, None]), (units < PLAN.hidden) & inside[:, None], 0.0)
        four = dot(left, right, four, PLAN)
        if PLAN.gates == 5:
            live = tile.live_columns[None, :] & inside[:, None]
            g = dot(left, tl.load(matrix + (g_rows * PLAN.width + k[:, None]), live, 0.0), g, PLAN)
    even, odd = tl.split(tl.reshape(four, (PLAN.rows, PLAN.units, 2, 2)))
    i, u = tl.split(even)
    f, o = tl.split(odd)
    return i, f, u, o, g


@triton.jit
def _known(
    weights: Weights, work: Workspace, step: Step, tile: Tile, GATE: tl.constexpr, PLAN: tl.constexpr
) -> tl.tensor:
    """The part of a gate's pre-activation that does not depend on earlier steps."""
    known = load_row(weights.bias + GATE * PLAN.hidden, tile)
    if PLAN.rounds == 0:
        known = known + load(work.projected + GATE * PLAN.h_width, step.start, PLAN.gates * PLAN.h_width, tile)
    return known


@triton.jit
def _cells(
    weights: Weights, tape: Tape, work: Workspace, batch: Batch, step: Step, t: tl.tensor, PLAN: tl.constexpr
) -> None:
    """The gates, the cells and h, and the masked h that the next step reads."""
    D: tl.constexpr = PLAN.hidden
    following = step_at(batch, t + 1)
    earlier = cells_before(tape, batch, t, PLAN)
    read = tape.versions + ((PLAN.rounds + 1) // 2 * batch.rows + step.start) * PLAN.width
    tiles = count_tiles(step.size, D, PLAN.rows, PLAN.units)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile = tile_at(index, step.size, D, PLAN.rows, PLAN.units)
        # These loads come first so that the product hides their latency.
        c_before = load(earlier, 0, D, tile)
        mask = load(tape.mask, 0, D, tile)
        known_i = _known(weights, work, step, tile, 0, PLAN)
        known_f = _known(weights, work, step, tile, 1, PLAN)
        known_u = _known(weights, work, step, tile, 2, PLAN)
        known_o = _known(weights, work, step, tile, 3, PLAN)

        z_i, z_f, z_u, z_o, z_g = _gate_products(read, weights.gates, tile, PLAN)
        i = tl.sigmoid(z_i + known_i)
        f = tl.sigmoid(z_f + known_f)
        u = tanh(z_u + known_u)
        o = tl.sigmoid(z_o + known_o)
        c = f * c_before
        if PLAN.gates == 5:
            below = load(tape.below, step.start, D, tile)
            peeps = load_row(weights.mix + 2 * D, tile) * c_before + load_row(weights.mix + 3 * D, tile) * below
            g = tl.sigmoid(z_g + _known(weights, work, step, tile, 4, PLAN) + peeps)
            c = load_row(weights.mix, tile) * c + load_row(weights.mix + D, tile) * g * below
            store(tape.gates + 4 * D, step.start, PLAN.gates * D, tile, g)
        if PLAN.capped:
            c += tl.where(i > 1 - f, 1 - f, i) * u
        else:
            c += i * u
        h = o * tanh(c)

        next_h = PLAN.rounds % 2 * batch.rows + following.start
        store(tape.versions + PLAN.x_width, next_h, PLAN.width, first_rows(tile, following.size), h * mask)
        store(work.h, step.start, D, tile, h)
        store(tape.c, step.start, D, tile, c)
        store(tape.gates, step.start, PLAN.gates * D, tile, i)
        store(tape.gates + D, step.start, PLAN.gates * D, tile, f)
        store(tape.gates + 2 * D, step.start, PLAN.gates * D, tile, u)
        store(tape.gates + 3 * D, step.start, PLAN.gates * D, tile, o)


@kernel(warps=8)
def forward(
    arrivals: tl.tensor,
    offsets: tl.tensor,
    packed: tl.tensor,
    steps: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    weights: Weights,
    tape: Tape,
    work: Workspace,
    PLAN: tl.constexpr,
) -> None:
    """Fill the tape and `work.h`."""
    batch = Batch(offsets, packed, steps, sequences, rows.to(tl.int64))
    for t in tl.range(steps, disable_licm=True):
        step = step_at(batch, t)
        if PLAN.rounds > 0:
            _start_rounds(weights, tape, work, batch, step, PLAN)
            grid_barrier(arrivals, tl.num_programs(0))
            for z in tl.range(PLAN.rounds, disable_licm=True):
                _round(weights, tape, work, batch, step, z, PLAN)
                grid_barrier(arrivals, tl.num_programs(0))
        _cells(weights, tape, work, batch, step, t, PLAN)
        grid_barrier(arrivals, tl.num_programs(0))


@triton.jit
def _through_gates(weights: Weights, grads: Gradients, step: Step, tile: Tile, PLAN: tl.constexpr) -> tl.tensor:
    """The gradient of a tile of what the gates read."""
    LENGTH: tl.constexpr = PLAN.gates * PLAN.h_width
    d_gates = grads.gates + step.start * LENGTH
    total = tl.full((PLAN.rows, PLAN.back_columns), 0.0, tl.float32)
    for start in tl.range(0, LENGTH, PLAN.back_depth, num_stages=STAGES):
        k = start + tl.arange(0, PLAN.back_depth)
        inside = k < LENGTH
        left = tl.load(d_gates + (tile.rows * LENGTH + k[None, :]), tile.live_rows & inside[None, :], 0.0)
        places = tile.columns[None, :] * LENGTH + k[:, None]
        right = tl.load(weights.gates + places, tile.live_columns[None, :] & inside[:, None], 0.0)
        total = dot(left, right, total, PLAN)
    return total


@triton.jit
def _through_step(
    weights: Weights, tape: Tape, grads: Gradients, batch: Batch, step: Step, tile: Tile, PLAN: tl.constexpr
) -> tl.tensor:
    """The gradient that `step`, whose other phases are done, gives to a tile of the h before it."""
    tile = first_rows(tile, step.size)
    mask = load(tape.mask, 0, PLAN.hidden, tile)
    if PLAN.rounds > 0:
        down = load_round_matrix(weights.down, 0, PLAN.x_width, tile, PLAN)
        d_read = load(grads.versions + PLAN.x_width, PLAN.rounds % 2 * batch.sequences, PLAN.width, tile)
        d_read += expand(grads.partials, down, grads.inner, 0, PLAN.x_width, batch, step, tile, PLAN)
    else:
        d_read = _through_gates(weights, grads, step, tile, PLAN)
    return tl.where(tile.live_rows, d_read * mask, 0.0)


@triton.jit
def _cells_back(
    weights: Weights,
    tape: Tape,
    grads: Gradients,
    batch: Batch,
    t: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PLAN: tl.constexpr,
) -> None:
    """From the gradients of h and c to those of the gates and of the cells that step t read."""
    D: tl.constexpr = PLAN.hidden
    D_GATES: tl.constexpr = PLAN.gates * PLAN.h_width
    step = step_at(batch, t)
    following = step_at(batch, t + 1)
    earlier = cells_before(tape, batch, t, PLAN)
    for index in tl.range(
        tl.program_id(0), count_tiles(step.size, D, ROWS, COLUMNS), tl.num_programs(0), disable_licm=True
    ):
        tile = tile_at(index, step.size, D, ROWS, COLUMNS)
        i = load(tape.gates, step.start, PLAN.gates * D, tile)
        f = load(tape.gates + D, step.start, PLAN.gates * D, tile)
        u = load(tape.gates + 2 * D, step.start, PLAN.gates * D, tile)
        o = load(tape.gates + 3 * D, step.start, PLAN.gates * D, tile)
        c = load(tape.c, step.start, D, tile)
        c_before = load(earlier, 0, D, tile)
        d_h = load(grads.h, step.start, D, tile)
        d_c = load(grads.c, step.start, D, tile)
        d_c += load(grads.c_before, (t + 1) % 2 * batch.sequences, D, first_rows(tile, following.size))

        d_h += _through_step(weights, tape, grads, batch, following, tile, PLAN)
        tanh_c = tanh(c)
        d_c += d_h * o * (1 - tanh_c * tanh_c)
        if PLAN.gates == 5:
            g = load(tape.gates + 4 * D, step.start, PLAN.gates * D, tile)
            below = load(tape.below, step.start, D, tile)
            d_kept = d_c * load_row(weights.mix, tile)
            d_lifted = d_c * load_row(weights.mix + D, tile)
            d_g = d_lifted * below * g * (1 - g)
            d_before = d_kept * f + d_g * load_row(weights.mix + 2 * D, tile)
            store(grads.below, step.start, D, tile, d_lifted * g + d_g * load_row(weights.mix + 3 * D, tile))
            store(grads.gates + 4 * PLAN.h_width, step.start, D_GATES, tile, d_g)
            store(grads.mix, step.start, 4 * D, tile, d_c * f * c_before)
            store(grads.mix + D, step.start, 4 * D, tile, d_c * g * below)
            store(grads.mix + 2 * D, step.start, 4 * D, tile, d_g * c_before)
            store(grads.mix + 3 * D, step.start, 4 * D, tile, d_g * below)
        else:
            d_kept = d_c
            d_before = d_c * f
        d_i = d_c * u
        d_f = d_kept * c_before
        d_u = d_c * i
        if PLAN.capped:
            binds = i > 1 - f  # there, 1 - f stands in for i
            d_f -= tl.where(binds, d_i, 0.0)
            d_i = tl.where(binds, 0.0, d_i)
            d_u = tl.where(binds, d_c * (1 - f), d_u)

        store(grads.gates, step.start, D_GATES, tile, d_i * i * (1 - i))
        store(grads.gates + PLAN.h_width, step.start, D_GATES, tile, d_f * f * (1 - f))
        store(grads.gates + 2 * PLAN.h_width, step.start, D_GATES, tile, d_u * (1 - u * u))
        store(grads.gates + 3 * PLAN.h_width, step.start, D_GATES, tile, d_h * tanh_c * o * (1 - o))
        store(grads.c_before, t % 2 * batch.sequences, D, tile, d_before)


@triton.jit
def _last_version(weights: Weights, grads: Gradients, batch: Batch, step: Step, PLAN: tl.constexpr) -> None:
    """From the gradient of the gates to that of x and h as the rounds left them."""
    tiles = count_tiles(step.size, PLAN.width, PLAN.rows, PLAN.back_columns)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile = tile_at(index, step.size, PLAN.width, PLAN.rows, PLAN.back_columns)
        d_read = _through_gates(weights, grads, step, tile, PLAN)
        store(grads.versions, (PLAN.rounds + 1) // 2 * batch.sequences, PLAN.width, tile, d_read)


@triton.jit
def _round_back(
    weights: Weights, tape: Tape, grads: Gradients, batch: Batch, step: Step, z: tl.tensor, PLAN: tl.constexpr
) -> None:
    """From the gradient of round z's result to those of its target and its inner vector."""
    first_column, width, version = scaled_side(z, PLAN)
    tiles = count_tiles(step.size, width, PLAN.round_rows, PLAN.round_columns)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), disable_licm=True):
        tile = tile_at(index, step.size, width, PLAN.round_rows, PLAN.round_columns)
        up = load_round_matrix(weights.up, z, first_column, tile, PLAN)
        next_down = load_round_matrix(weights.down, z + 1, first_column, tile, PLAN)
        factor = load(tape.factors + first_column, z // 2 * batch.rows + step.start, PLAN.width, tile)
        target = load(tape.versions + first_column, version * batch.rows + step.start, PLAN.width, tile)
        d_result = load(grads.versions + first_column, (version + 1) * batch.sequences, PLAN.width, tile)

        if z + 1 < PLAN.rounds:  # the next round read this result
            d_result += expand(
                grads.partials, next_down, grads.inner, z + 1, PLAN.width - width, batch, step, tile, PLAN
            )
        d_mapped = d_result * target * factor * (1 - 0.5 * factor)
        contract(d_mapped, up, grads.partials, z, batch, tile, PLAN)
        store(grads.factors + first_column, z // 2 * batch.rows + step.start, PLAN.width, tile, d_mapped)
        if z == 0:
            store(grads.x, step.start, PLAN.x_width, tile, d_result * factor)
        else:
            store(grads.versions + first_column, version * batch.sequences, PLAN.width, tile, d_result * factor)


@kernel(warps=8)
def backward(
    arrivals: tl.tensor,
    offsets: tl.tensor,
    packed: tl.tensor,
    steps: tl.tensor,
    sequences: tl.tensor,
    rows: tl.tensor,
    weights: Weights,
    tape: Tape,
    grads: Gradients,
    PLAN: tl.constexpr,
) -> None:
    """Fill `grads`, given its `h` and `c`."""
    # The tiles of h are those of the product by which its gradient arrives.
    ROWS: tl.constexpr = PLAN.round_rows if PLAN.rounds > 0 else PLAN.rows
    COLUMNS: tl.constexpr = PLAN.round_columns if PLAN.rounds > 0 else PLAN.back_columns
    batch = Batch(offsets, packed, steps, sequences, rows.to(tl.int64))
    for steps_done in tl.range(steps, disable_licm=True):
        t = steps - 1 - steps_done
        _cells_back(weights, tape, grads, batch, t, ROWS, COLUMNS, PLAN)
        grid_barrier(arrivals, tl.num_programs(0))
        if PLAN.rounds > 0:
            step = step_at(batch, t)
            _last_version(weights, grads, batch, step, PLAN)
            grid_barrier(arrivals, tl.num_programs(0))
            for rounds_done in tl.range(PLAN.rounds, disable_licm=True):
                _round_back(weights, tape, grads, batch, step, PLAN.rounds - 1 - rounds_done, PLAN)
                grid_barrier(arrivals, tl.num_programs(0))

    first = step_at(batch, 0)
    for index in tl.range(
        tl.program_id(0), count_tiles(sequences, PLAN.hidden, ROWS, COLUMNS), tl.num_programs(0), disable_licm=True
    ):
        tile = tile_at(index, sequences, PLAN.hidden, ROWS, COLUMNS)
        store(grads.h0, 0, PLAN.hidden, tile, _through_step(weights, tape, grads, batch, first, tile, PLAN))
