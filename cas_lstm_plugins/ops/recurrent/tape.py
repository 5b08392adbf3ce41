"""The buffers that a time loop works on. All are contiguous."""

from typing import NamedTuple

from torch import Tensor


class Tape(NamedTuple):
    """What the forward loop reads and fills."""

    h0: Tensor  # [B, d]
    c0: Tensor  # [B, d]
    gates: Tensor  # [N, G * d]: the input projection before the loop, the activations after it
    below: Tensor  # [N, d], or no columns for a plain LSTM layer
    mix: Tensor  # [4, d], or no columns
    h: Tensor  # [N, d]
    c: Tensor  # [N, d]
    tanh_c: Tensor  # [N, d]


class Adjoints(NamedTuple):
    """Gradients of the tape. The backward loop fills `gates` (pre-activation) and `below`, and adds to the rest."""

    h0: Tensor
    c0: Tensor
    gates: Tensor
    below: Tensor
    h: Tensor
    c: Tensor
