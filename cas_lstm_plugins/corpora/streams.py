"""A corpus as parallel streams of tokens, a window at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.text.vocabularies.subwords import EOS, PAD

Tokens = np.ndarray[Any, Any]

# fairseq's `.idx` file has a code for the type of the numbers in the `.bin`, after its signature and its version.
_TYPE_CODE_AT = 17
_TYPES = {4: np.int32, 5: np.int64, 8: np.uint16, 9: np.uint32}


def read_tokens(prefix: Path) -> Tokens:
    """The tokens of a binary split end to end, left on disk. `prefix` is the path of its files less their endings."""
    index = Path(f"{prefix}.idx")
    if not (index.is_file() and index.with_suffix(".bin").is_file()):
        raise UserError(f"{prefix}.bin does not exist. Give a split of a folder from `casctl preprocess lm`.")
    [code] = np.fromfile(index, np.uint8, count=1, offset=_TYPE_CODE_AT)
    return np.memmap(index.with_suffix(".bin"), _TYPES[code], "r")


@dataclass(frozen=True)
class Streams:
    """A corpus cut into streams that start evenly spaced. Each window's targets are its inputs one token on.

    By default every token is a target exactly once, the first of them after an end-of-sentence. A stream that has
    reached the next one's start is padded.

    Args:
        tokens: The corpus [N], with an end-of-sentence after each line.
        count: The number of streams.
        window: The number of steps in a window.
        wrap: Whether streams run on, and round the corpus's end, so that every window is full.
        shift: With `wrap`, every stream starts this many tokens later.

    Example:
        >>> inputs, targets = Streams(np.array([4, 5, 6, EOS]), count=2, window=2).window_at(0)
        >>> inputs.tolist(), targets.tolist()
        ([[2, 4], [5, 6]], [[4, 5], [6, 2]])
    """

    tokens: Tokens
    count: int
    window: int
    wrap: bool = False
    shift: int = 0

    def __len__(self) -> int:
        """The number of windows."""
        return math.ceil(len(self.tokens) / (self.count * self.window))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.window_at, range(len(self)))

    def window_at(self, index: int, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The inputs and targets of one window, each [streams, at most `window`], for the streams in `rows`."""
        total = len(self.tokens)
        boundaries = np.arange(self.count + 1) * total // self.count + self.shift
        starts = boundaries[:-1][rows, None]
        ends = boundaries[1:][rows, None]
        offset = index * self.window
        longest_stream = math.ceil(total / self.count)
        width = self.window if self.wrap else min(self.window, longest_stream - offset)
        positions = starts + offset + np.arange(width)

        inputs = self.tokens[(positions - 1) % total].astype(np.int64)
        inputs[positions % total == 0] = EOS
        targets = self.tokens[positions % total].astype(np.int64)
        if not self.wrap:
            targets[positions >= ends] = PAD
        return torch.from_numpy(inputs), torch.from_numpy(targets)
