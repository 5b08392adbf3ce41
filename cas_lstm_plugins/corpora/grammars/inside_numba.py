"""The inside algorithm, in logarithms so that no string is too long or too unlikely."""

import math

import numpy as np

from cas_lstm_plugins.ops.jit.compiling import Array, kernel


@kernel
def fill_chart(chart: Array, reach: Array, offsets: Array, lefts: Array, rights: Array, log_weights: Array) -> None:
    """Sum over all the parses of one string.

    Args:
        chart: [n, n + 1, symbols]. Gets the log weight of each symbol between each start and end. It must come with
            the weights of the rules that yield a single token, at [i, i + 1].
        reach: [4, n + 1, symbols] integers, to work in.
        offsets: [symbols + 1]. Symbol s has the rules from `offsets[s]` up to `offsets[s + 1]`.
        lefts: [rules]. The first child. That of a unary rule has a lower number than its parent.
        rights: [rules]. The second child, or a negative number.
        log_weights: [rules].
    """
    size, _, symbols = chart.shape
    # Most symbols fit few spans. Knowing the nearest and farthest so far spares most of the split points.
    first_end, last_end, first_start, last_start = reach[0], reach[1], reach[2], reach[3]
    for position in range(size + 1):
        for symbol in range(symbols):
            first_end[position, symbol] = first_start[position, symbol] = size + 1
            last_end[position, symbol] = last_start[position, symbol] = -1

    for length in range(1, size + 1):
        for start in range(size + 1 - length):
            end = start + length
            for symbol in range(symbols):
                # The sum so far is total * exp(largest).
                largest = chart[start, end, symbol] if length == 1 else -np.inf
                total = 1.0
                for rule in range(offsets[symbol], offsets[symbol + 1]):
                    left = lefts[rule]
                    right = rights[rule]
                    first_split = last_split = end
                    if right >= 0:
                        first_split = max(first_end[start, left], first_start[end, right])
                        last_split = min(last_end[start, left], last_start[end, right])
                    for split in range(first_split, last_split + 1):
                        term = log_weights[rule] + chart[start, split, left]
                        if right >= 0:
                            term += chart[split, end, right]
                        if term > largest:
                            total = total * math.exp(largest - term) + 1
                            largest = term
                        elif term > -np.inf:
                            total += math.exp(term - largest)
                if largest == -np.inf:
                    chart[start, end, symbol] = largest
                    continue
                chart[start, end, symbol] = largest + math.log(total)
                first_end[start, symbol] = min(first_end[start, symbol], end)
                last_end[start, symbol] = end
                first_start[end, symbol] = start
                last_start[end, symbol] = max(last_start[end, symbol], start)
