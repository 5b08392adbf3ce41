"""What counts as a gain on the validation set, for both early stopping and the plateau schedule."""

import math


def is_gain(score: float, best: float | None, maximize: bool, min_gain: float) -> bool:
    """Whether `score` beats `best` by more than the share `min_gain` of it."""
    if best is None:
        return True
    if not math.isfinite(best):  # such as a perplexity that overflowed, of which no share can be taken
        return math.isfinite(score)
    gain = score - best if maximize else best - score
    return gain > min_gain * abs(best)
