"""A cheap search of a grid, for a score that has one peak along each axis."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

_MOST_SWEEPS = 3


def climb(axes: Sequence[Sequence[Any]], start: Sequence[int], score: Callable[..., float]) -> list[Any]:
    """From the indices `start`, move along each axis in turn for as long as `score(*values)` rises. NaN is lowest."""

    def values(place: tuple[int, ...]) -> list[Any]:
        return [axis[index] for axis, index in zip(axes, place, strict=True)]

    @functools.cache
    def height(place: tuple[int, ...]) -> float:
        found = score(*values(place))
        return -math.inf if math.isnan(found) else found

    place = tuple(start)
    for _ in range(_MOST_SWEEPS):
        for n, axis in enumerate(axes):
            for step in (-1, 1):
                while 0 <= place[n] + step < len(axis):
                    neighbour = (*place[:n], place[n] + step, *place[n + 1 :])
                    if height(neighbour) <= height(place) > -math.inf:
                        break
                    place = neighbour
    return values(place)
