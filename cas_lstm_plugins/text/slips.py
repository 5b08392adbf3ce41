"""Finding where the two sides of parallel text have slipped out of step, from the lengths of their lines alone.

A translation's length follows its source's (Gale and Church, 1993). So where each source fits the target some lines
away better than its own, the sides have slipped by that many lines. A stretch in which lengths do not fit at all is
found too, if they fit well elsewhere.
"""

import logging
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

logger = logging.getLogger(__name__)

_Floats = NDArray[np.float64]
_OFFSETS = [offset for offset in range(-8, 9) if offset]
_PAIRS_AT_ONCE = 20_000
_NEIGHBOURHOOD = 100  # pairs on either side, which give the usual ratio of lengths and the usual misfit
_FALSE_ALARMS = 0.01  # the most to expect in a text whose sides are unrelated in length
_SLOPE = 2.5  # of the log odds in the difference of two misfits, as a share of the usual one
# A translation misfits its source by 0.2 to 0.4 of what a neighbouring line does, and an unrelated line by 1.
_POOR_FIT = 0.6
_POOR_FIT_EVIDENCE = 8.0  # what about 20 unrelated pairs give
_UNRELATED = 0.4  # lengths that correlate by less
_GAP = 50  # pairs; stretches that lie closer are one
_SHOWN = 5


class Slip(NamedTuple):
    """A stretch of pairs that are out of step. Lines count from 1."""

    first: int
    last: int
    offset: int | None  # at its start, source line n belongs with target line n + offset; None if that is not known


def _local_mean(values: _Floats) -> _Floats:
    sums = np.concatenate([[0], values.cumsum()])
    places = np.arange(len(values))
    starts = np.maximum(places - _NEIGHBOURHOOD, 0)
    ends = np.minimum(places + _NEIGHBOURHOOD, len(values))
    return (sums[ends] - sums[starts]) / (ends - starts)


def _misfit(expected: _Floats, target: _Floats) -> _Floats:
    """How far each length is from the expected one. The root makes that alike for short and long lines."""
    return np.abs(target - expected) / np.sqrt(target + expected + 10)


def _stretches(evidence: _Floats, threshold: float) -> Iterator[tuple[int, int]]:
    """The start and end of each stretch whose evidence sums to over `threshold`, by Page's cumulative sum test."""
    sums = np.concatenate([[0], evidence.cumsum()])
    end = 0
    while (alarms := np.flatnonzero(sums[end:] - np.minimum.accumulate(sums[end:]) > threshold)).size:
        alarm = end + int(alarms[0])
        start = end + int(sums[end:alarm].argmin())
        is_over = np.maximum.accumulate(sums[alarm:]) - sums[alarm:] > threshold
        stop = alarm + int(is_over.argmax()) if is_over.any() else len(sums)
        end = alarm + int(sums[alarm:stop].argmax())
        yield start, end


def _correlation(first: _Floats, second: _Floats) -> float:
    spread = first.std() * second.std()
    return float(np.mean((first - first.mean()) * (second - second.mean())) / spread) if spread else 1.0


def _likeliest_offset(source: _Floats, target: _Floats) -> int:
    """The offset other than 0, however large, at which the lengths correlate best."""
    count = len(source)
    correlations = np.fft.irfft(np.fft.rfft(source).conj() * np.fft.rfft(target), count)
    offset = int(correlations[1:].argmax()) + 1
    return offset if offset <= count // 2 else offset - count


def _block_slips(source: _Floats, target: _Floats, threshold: float, good_misfits: list[float]) -> Iterator[Slip]:
    """The slips in one block of lengths. `good_misfits` gains the mean misfit of its pairs that are in step."""
    expected = source * _local_mean(target + 1) / _local_mean(source + 1)
    own = _misfit(expected, target)
    offsets = [*_OFFSETS, _likeliest_offset(source, target)]
    others = {offset: _misfit(expected, np.roll(target, -offset)) for offset in offsets}
    unrelated = np.mean(list(others.values()), axis=0)
    usual = _local_mean(unrelated) + 1e-9
    for offset, other in others.items():
        # A fair bet on which target fits better: with no slip, it multiplies the stake by K only once in K times.
        log_odds = np.clip(_SLOPE * (own - other) / usual, -2, 2)
        for start, end in _stretches(math.log(2) - np.log1p(np.exp(-log_odds)), threshold):
            yield Slip(start + 1, end, offset)

    poor = list(_stretches(np.clip((own - _POOR_FIT * unrelated) / usual, -1, 1), _POOR_FIT_EVIDENCE))
    in_step = np.ones(len(own), bool)
    for start, end in poor:
        in_step[start:end] = False
    if in_step.sum() >= _GAP and own[in_step].mean() < 0.5 * unrelated[in_step].mean():
        good_misfits.append(own[in_step].mean())
    for start, end in poor:
        # Lines of about one length, as in a sorted file or a word list, fit their neighbours too, but fit well.
        fits_badly = good_misfits and own[start:end].mean() > 2 * good_misfits[-1]
        if fits_badly and _correlation(source[start:end], target[start:end]) < _UNRELATED:
            yield Slip(start + 1, end, None)


def _joined(slips: Iterable[Slip]) -> list[Slip]:
    joined: list[Slip] = []
    for slip in sorted(slips, key=lambda slip: slip.first):
        if not joined or slip.first > joined[-1].last + _GAP:
            joined.append(slip)
            continue
        earlier = joined[-1]
        is_more_exact = earlier.offset is None and slip.offset and slip.first <= earlier.first + _GAP
        joined[-1] = (slip if is_more_exact else earlier)._replace(last=max(earlier.last, slip.last))
    return joined


def find_slips(source_lengths: Sequence[int], target_lengths: Sequence[int]) -> list[Slip]:
    """The stretches in which two sides are out of step, from each line's length in characters."""
    count = len(source_lengths)
    if count <= len(_OFFSETS):
        return []
    threshold = math.log(count * len(_OFFSETS) / _FALSE_ALARMS)
    good_misfits: list[float] = []
    slips = []
    block_size = math.ceil(count / math.ceil(count / _PAIRS_AT_ONCE))  # even, so that the last is no stub
    for start in range(0, count, block_size):
        source, target = (
            np.array(side[start : start + block_size], float) for side in (source_lengths, target_lengths)
        )
        for first, last, offset in _block_slips(source, target, threshold, good_misfits):
            slips.append(Slip(start + first, start + last, offset))
    return _joined(slips)


def _describe(slip: Slip, count: int) -> str:
    extent = "to the end" if slip.last > count - _GAP else f"to about line {slip.last}"
    if slip.offset is None:
        return f"near line {slip.first}, {extent}"
    lines = "1 line" if abs(slip.offset) == 1 else f"{abs(slip.offset)} lines"
    return f"near line {slip.first} (translations come {lines} too {'late' if slip.offset > 0 else 'early'}), {extent}"


def watch_for_slips(pairs: Iterable[tuple[str, str]], name: str) -> Iterator[tuple[str, str]]:
    """Pass pairs through, and after the last warn if their sides slip. `name` is their file's or files'."""
    source_lengths, target_lengths = array("I"), array("I")
    for pair in pairs:
        source_lengths.append(len(pair[0]))
        target_lengths.append(len(pair[1]))
        yield pair
    if slips := find_slips(source_lengths, target_lengths):
        places = [_describe(slip, len(source_lengths)) for slip in slips[:_SHOWN]]
        if len(slips) > _SHOWN:
            places.append(f"and in {len(slips) - _SHOWN:,} more places")
        logger.warning(
            "The two sides of %s seem to fall out of step %s. Pairs there are misaligned, to judge by their lengths. "
            "Look for a line that is missing, split or joined on one side.",
            name,
            "; ".join(places),
        )


def warn_of_slips(sources: Iterable[str], references: Iterable[str], name: str) -> None:
    """`watch_for_slips` for text that is at hand."""
    for _ in watch_for_slips(zip(sources, references, strict=True), name):
        pass
