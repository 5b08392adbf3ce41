"""A corpus as parallel streams of tokens, a window at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cas_lstm_plugins.corpora.subwords import EOS, PAD

Tokens = np.ndarray[Any, Any]


@dataclass(frozen=True)
class Streams:
    """`count` streams that start evenly spaced. Each window's targets are its inputs one token on.

    By default every token is a target exactly once, the first after an end-of-sentence, and a stream that has reached
    the next one's start is padded. With `wrap`, streams start `shift` tokens on and all windows are full.
    """

    tokens: Tokens  # [N], each line followed by its end-of-sentence
    count: int
    window: int
    wrap: bool = False
    shift: int = 0

    def __len__(self) -> int:
        return -(-len(self.tokens) // (self.count * self.window))

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        return map(self.window_at, range(len(self)))

    def window_at(self, index: int, rows: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """Inputs and targets [rows, at most `window`]."""
        total, offset = len(self.tokens), index * self.window
        bounds = np.arange(self.count + 1) * total // self.count + self.shift
        width = self.window if self.wrap else min(self.window, -(-total // self.count) - offset)
        places = bounds[:-1][rows, None] + offset + np.arange(width)
        inputs, targets = (self.tokens[at % total].astype(np.int64) for at in (places - 1, places))
        inputs[places % total == 0] = EOS
        if not self.wrap:
            targets[places >= bounds[1:][rows, None]] = PAD
        return torch.from_numpy(inputs), torch.from_numpy(targets)
