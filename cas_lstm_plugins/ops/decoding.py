"""Numba kernels for what a decoding step does between its products, and with its logits. Import it late.

Arrays of numbers are contiguous float32, and those of indices are int64. Nothing is checked. Each row is worked out on
its own, in one order, so its result does not depend on its batch.

Shapes: N rows, V symbols, and B sentences with K hypotheses each.
"""

import math
from typing import Any

import numpy as np

from cas_lstm_plugins.ops.jit.compiling import Array, helper, kernel
from cas_lstm_plugins.ops.jit.floats import LANES, any_above, exp, fold, greatest, load, maximum, spread, store, total

_STRETCH = 4 * LANES  # long loops take four vectors at a time, so that no sum waits for the one before


@helper
def _load_stretch(array: Array, row: int, start: int) -> tuple[Any, Any, Any, Any]:
    return (
        load(array, row, start, LANES, 0),
        load(array, row, start + LANES, LANES, 0),
        load(array, row, start + 2 * LANES, LANES, 0),
        load(array, row, start + 3 * LANES, LANES, 0),
    )


@helper
def _stretch_maximum(array: Array, row: int, start: int) -> Any:
    a, b, c, d = _load_stretch(array, row, start)
    return maximum(maximum(a, b), maximum(c, d))


@kernel
def add_and_normalise(x: Array, update: Array, norm: Array, epsilon: float, out: Array) -> None:
    """x += update, and out = LayerNorm(x). All are [N, d], and `norm` [2, d] has the weights over the biases."""
    rows, width = x.shape
    for n in range(rows):
        sums = spread(0)
        for k in range(0, width, LANES):
            values = load(x, n, k, width - k, 0) + load(update, n, k, width - k, 0)
            store(x, n, k, width - k, values)
            sums += values
        mean = np.float32(total(sums) / width)
        squares = spread(0)
        for k in range(0, width, LANES):
            centred = load(x, n, k, width - k, mean) - mean
            squares += centred * centred
        factor = 1 / math.sqrt(total(squares) / width + epsilon)
        for k in range(0, width, LANES):
            normal = (load(x, n, k, width - k, 0) - mean) * factor
            store(out, n, k, width - k, normal * load(norm, 0, k, width - k, 0) + load(norm, 1, k, width - k, 0))


@kernel
def attend(
    queries: Array, memory: Array, places: Array, groups: Array, lengths: Array, heads: int, weights: Array, out: Array
) -> None:
    """Each head of each query reads softmax(q k^T) v.

    The heads are interleaved, so that each keeps to its own lanes: with P the least power of two that is at least
    `heads`, feature j belongs to head j mod P. P is at most 16.

    Args:
        queries: [N, at least D], of which the first D count.
        memory: [M, at least 2 D]. Each row ends with a key and a value.
        places: [G, T], the rows of `memory` that each group of queries reads, or -1 for padding.
        groups: [N], each query's row of `places`.
        lengths: [N], how many of those places each query reads.
        heads: their number.
        weights: [N, T] receives the heads' mean weights, unless it is empty.
        out: [N, D].
    """
    width = out.shape[1]
    keys = memory.shape[1] - 2 * width
    values = keys + width
    unrolled = width - width % _STRETCH
    period = 1
    while period < heads:
        period *= 2
    shares = np.empty((places.shape[1], LANES), np.float32)
    for n in range(len(out)):
        group = groups[n]
        length = lengths[n]
        highest = spread(-np.inf)
        for t in range(length):
            place = places[group, t]
            scores = spread(-np.inf if place < 0 else 0)
            if place >= 0:
                for k in range(0, unrolled, _STRETCH):
                    q0, q1, q2, q3 = _load_stretch(queries, n, k)
                    k0, k1, k2, k3 = _load_stretch(memory, place, keys + k)
                    scores += (q0 * k0 + q1 * k1) + (q2 * k2 + q3 * k3)
                for k in range(unrolled, width, LANES):
                    scores += load(queries, n, k, width - k, 0) * load(memory, place, keys + k, width - k, 0)
            scores = fold(scores, period)
            store(shares, t, 0, LANES, scores)
            highest = maximum(scores, highest)
        sums = spread(0)
        for t in range(length):
            share = exp(load(shares, t, 0, LANES, 0) - highest)
            store(shares, t, 0, LANES, share)
            sums += share
        factor = 1 / sums
        for k in range(0, unrolled, _STRETCH):
            r0 = r1 = r2 = r3 = spread(0)
            for t in range(length):
                place = places[group, t]
                if place >= 0:
                    share = load(shares, t, 0, LANES, 0)
                    v0, v1, v2, v3 = _load_stretch(memory, place, values + k)
                    r0, r1, r2, r3 = r0 + share * v0, r1 + share * v1, r2 + share * v2, r3 + share * v3
            store(out, n, k, LANES, r0 * factor)
            store(out, n, k + LANES, LANES, r1 * factor)
            store(out, n, k + 2 * LANES, LANES, r2 * factor)
            store(out, n, k + 3 * LANES, LANES, r3 * factor)
        for k in range(unrolled, width, LANES):
            reading = spread(0)
            for t in range(length):
                place = places[group, t]
                if place >= 0:
                    reading += load(shares, t, 0, LANES, 0) * load(memory, place, values + k, width - k, 0)
            store(out, n, k, width - k, reading * factor)
        if len(weights):
            for t in range(length):
                weights[n, t] = total(load(shares, t, 0, heads, 0) * factor) / heads


@helper
def _row_maximum(logits: Array, n: int) -> float:
    symbols = logits.shape[1]
    unrolled = symbols - symbols % _STRETCH
    highest = spread(-np.inf)
    for k in range(0, unrolled, _STRETCH):
        highest = maximum(_stretch_maximum(logits, n, k), highest)
    for k in range(unrolled, symbols, LANES):
        highest = maximum(load(logits, n, k, symbols - k, -np.inf), highest)
    return greatest(highest)


@kernel
def log_sum_exp(logits: Array) -> Array:
    """[N, V] -> [N]."""
    rows, symbols = logits.shape
    out = np.empty(rows, np.float32)
    for n in range(rows):
        highest = _row_maximum(logits, n)
        sums = spread(0)
        for k in range(0, symbols, LANES):
            sums += exp(load(logits, n, k, symbols - k, -np.inf) - highest)
        out[n] = highest + math.log(total(sums))
    return out


@kernel
def best_sums(logits: Array, offsets: Array, count: int) -> tuple[Array, Array]:
    """The `count` greatest of each sentence's logits [B * K, V] plus their rows' offsets [B, K], the greatest first.

    Returns:
        The sums [B, count], and their places among the K * V. What is minus infinity has the place 0.
    """
    sentences, hypotheses = offsets.shape
    symbols = logits.shape[1]
    sums = np.empty((sentences, count), np.float32)
    places = np.empty((sentences, count), np.int64)
    for b in range(sentences):
        for rank in range(count):
            sums[b, rank] = -np.inf
            places[b, rank] = 0
        least = np.float32(-np.inf)
        found = 0
        for h in range(hypotheses):
            n = b * hypotheses + h
            offset = offsets[b, h]
            for k in range(0, symbols, _STRETCH):
                if k + _STRETCH <= symbols and not any_above(_stretch_maximum(logits, n, k) + offset, least):
                    continue
                for symbol in range(k, min(k + _STRETCH, symbols)):
                    value = logits[n, symbol] + offset
                    if value <= least or logits[n, symbol] == -np.inf:
                        continue
                    rank = min(found, count - 1)
                    while rank and sums[b, rank - 1] < value:
                        sums[b, rank] = sums[b, rank - 1]
                        places[b, rank] = places[b, rank - 1]
                        rank -= 1
                    sums[b, rank] = value
                    places[b, rank] = h * symbols + symbol
                    found += 1
                    least = sums[b, count - 1]
    return sums, places


@kernel
def draw(logits: Array, uniform: Array, factor: float) -> Array:
    """Symbols [N] from softmax(factor * logits [N, V]): the first whose running sum passes `uniform` [N]."""
    rows, symbols = logits.shape
    blocks = (symbols + LANES - 1) // LANES
    shares = np.empty((blocks, LANES), np.float32)
    running = np.empty(blocks + 1)
    drawn = np.empty(rows, np.int64)
    for n in range(rows):
        highest = _row_maximum(logits, n)
        running[0] = 0
        for block in range(blocks):
            share = exp((load(logits, n, block * LANES, symbols - block * LANES, -np.inf) - highest) * factor)
            store(shares, block, 0, LANES, share)
            running[block + 1] = running[block] + total(share)
        goal = uniform[n] * running[blocks]
        block = 0
        while block < blocks - 1 and running[block + 1] <= goal:
            block += 1
        so_far = running[block]
        drawn[n] = 0
        for lane in range(LANES):
            if shares[block, lane] > 0 and so_far <= goal:
                drawn[n] = block * LANES + lane
            so_far += shares[block, lane]
    return drawn
