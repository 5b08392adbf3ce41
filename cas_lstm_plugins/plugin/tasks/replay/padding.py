"""Padding batches to a few shapes, without changing their loss or their gradients."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cas_lstm_plugins.text.vocabularies.subwords import PAD

Batch = dict[str, Tensor]  # the model's tensor arguments, "target", and a stream's "states"

_TOKENS = ("src_tokens", "prev_output_tokens")
_SMALLEST_LENGTH_STEP = 4


def round_up(size: int, smallest_step: int = 1) -> int:
    """To one of four sizes in each doubling: 1, 2, ..., 8, 10, 12, 14, 16, 20, 24, 28, 32, 40 and so on."""
    step = max(smallest_step, (1 << size.bit_length()) // 8)
    return math.ceil(size / step) * step


@dataclass(frozen=True)
class Padding:
    """How far a model's batches may be padded."""

    length_limit: int  # the model's longest sequence
    filler_rows: bool  # false if rows are counted, as by batch norm and the L2 penalty

    def pad(self, sample: dict[str, Any]) -> Batch:
        """The tensors of a fairseq sample, padded on the right and with filler rows below."""
        inputs = sample["net_input"]
        batch = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        batch["target"] = sample["target"]
        if "memory" in inputs:  # all windows of a stream have one shape, and padding would move its state on
            return batch | {"states": inputs["memory"].states}
        batch = self._pad_lengths(batch)
        return _pad_rows(batch) if self.filler_rows else batch

    def _pad_lengths(self, batch: Batch) -> Batch:
        names = [name for name in _TOKENS if name in batch]
        if batch["target"].dim() > 1:  # else it holds labels
            names.append("target")
        longest = max(batch[name].size(-1) for name in names)
        padded = dict(batch)
        for name in names:
            length = batch[name].size(-1)
            # Sides of similar length share one, or every pair of lengths would need a graph.
            wanted = round_up(longest if 2 * length >= longest else length, _SMALLEST_LENGTH_STEP)
            extra = max(0, min(wanted, self.length_limit) - length)
            padded[name] = F.pad(batch[name], (0, extra), value=PAD)
        return padded


def _pad_rows(batch: Batch) -> Batch:
    """A filler row has no target. It repeats the first row's input, since attention over nothing gives NaN."""
    rows = len(batch["target"])
    extra = round_up(rows) - rows
    if not extra:
        return batch
    padded = {}
    for name, tensor in batch.items():
        filler = tensor[:1].expand(extra, *tensor.shape[1:])
        padded[name] = torch.cat([tensor, torch.full_like(filler, PAD) if name == "target" else filler])
    return padded
