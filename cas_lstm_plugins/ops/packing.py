"""Row arithmetic for packed batches, which hold step after step with the longest sequence first."""

import torch
from torch import Tensor


def _starts_and_lengths(batch_sizes: Tensor) -> tuple[Tensor, Tensor]:
    sequences = torch.arange(int(batch_sizes[0]), device=batch_sizes.device)
    return batch_sizes.cumsum(0) - batch_sizes, (batch_sizes[:, None] > sequences).sum(0)


def last_rows(batch_sizes: Tensor) -> Tensor:
    """Rows per step [T] -> the row of each sequence's last step [B]."""
    starts, lengths = _starts_and_lengths(batch_sizes)
    return starts[lengths - 1] + torch.arange(len(lengths), device=lengths.device)


def sequence_of_rows(batch_sizes: Tensor) -> Tensor:
    """Rows per step [T] -> the sequence that each row belongs to [N]."""
    step = torch.repeat_interleave(batch_sizes)
    return torch.arange(len(step), device=step.device) - (batch_sizes.cumsum(0) - batch_sizes)[step]


def mirrored_rows(batch_sizes: Tensor) -> Tensor:
    """Rows per step [T] -> the order [N] that reverses each sequence within its own length. It is its own inverse."""
    starts, lengths = _starts_and_lengths(batch_sizes)
    step, sequence = torch.repeat_interleave(batch_sizes), sequence_of_rows(batch_sizes)
    return starts[lengths[sequence] - 1 - step] + sequence
