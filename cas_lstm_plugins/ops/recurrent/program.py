"""What the fast back ends of a recurrent layer share: one form of its step, its buffers, and the kernels' signatures.

A step's vectors sit in numbered slots: x, then the last h, then the result of each Mogrifier round. A round maps its
source slot to a vector `a`, and fills its own slot from that and its target slot.

All buffers are contiguous. B, N, m and d are as in this package's `__init__.py`. G is the number of gates, R that of
rounds, and k their rank. Vectors of m or d units take the first columns of w = max(m, d).
"""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from cas_lstm_plugins.ops.recurrent.reference import Round

X_SLOT, H_SLOT, FIRST_RESULT = 0, 1, 2
GATE, SCALE, REPLACE = 0, 1, 2  # the result is 2 sigmoid(a) * target, a * target, or a


class Instruction(NamedTuple):
    """One round."""

    kind: int
    source: int
    target: int
    matrices: Sequence[Tensor]  # [out, in], or [k, in] and [out, k]
    bias: Tensor  # [out]

    @property
    def inputs(self) -> int:
        return self.matrices[0].size(1)

    @property
    def outputs(self) -> int:
        return len(self.bias)


class Program(NamedTuple):
    """One step: the rounds, and then the gates."""

    rounds: Sequence[Instruction]
    last_x: int  # the slots that the gates read
    last_h: int
    w_input: Tensor  # [G * d, m]
    w_hidden: Tensor  # [G * d, d]
    capped: bool

    @property
    def changes_x(self) -> bool:
        """If not, the input projection of all steps is one product outside the loop."""
        return self.last_x != X_SLOT

    @property
    def reads(self) -> list[tuple[int, Tensor]]:
        """The slots that the loop multiplies into the gates, with their weights."""
        return [(self.last_h, self.w_hidden), *([(self.last_x, self.w_input)] if self.changes_x else [])]

    @property
    def rank(self) -> int:
        """0 for whole matrices."""
        return len(self.rounds[0].matrices[0]) if self.rounds and len(self.rounds[0].matrices) > 1 else 0


def _wiring(variant: str, count: int) -> tuple[list[tuple[int, int, int]], int, int]:
    """Each round's (kind, source, target), and the slots of the x and h that the gates read."""
    if variant == "mlstm":
        return [(REPLACE, H_SLOT, H_SLOT), (SCALE, X_SLOT, FIRST_RESULT)], X_SLOT, FIRST_RESULT + 1
    zigzag = variant == "zigzag"
    wiring = []
    last_x = X_SLOT
    last_h = H_SLOT
    for index in range(count):
        if index % 2 == 0:  # h gates x
            wiring.append((GATE, last_h if zigzag else H_SLOT, last_x))
            last_x = FIRST_RESULT + index
        else:  # x gates h
            wiring.append((GATE, last_x if zigzag else X_SLOT, last_h))
            last_h = FIRST_RESULT + index
    return wiring, last_x, last_h


def compose(w_input: Tensor, w_hidden: Tensor, rounds: Sequence[Round], variant: str, capped: bool) -> Program:
    """The program of a layer. All matrices, those of `rounds` included, are [out, in] here."""
    wiring, last_x, last_h = _wiring(variant, len(rounds))
    instructions = [
        Instruction(kind=kind, source=source, target=target, matrices=round_.matrices, bias=round_.bias)
        for (kind, source, target), round_ in zip(wiring, rounds, strict=True)
    ]
    return Program(rounds=instructions, last_x=last_x, last_h=last_h, w_input=w_input, w_hidden=w_hidden, capped=capped)


class Tape(NamedTuple):
    """What the forward loop reads and fills."""

    h0: Tensor  # [B, d]
    c0: Tensor  # [B, d]
    mask: Tensor  # [B, d], on h where the next step reads it
    gates: Tensor  # [N, G * d]: the part of the pre-activations known before the loop, the activations after it
    below: Tensor  # [N, d], or no columns for a plain LSTM layer
    mix: Tensor  # [4, d], or no columns
    h: Tensor  # [N, d]
    c: Tensor  # [N, d]
    tanh_c: Tensor  # [N, d]
    slots: Tensor  # [2 + R, N, w]; x is there only if there are rounds
    factors: Tensor  # [R, N, w]: what each round multiplied its target by
    inner: Tensor  # [R, N, k]: each round's vector between its two matrices


class Adjoints(NamedTuple):
    """Gradients of the tape. The backward loop adds to those of the states, and fills the rest."""

    h0: Tensor
    c0: Tensor
    gates: Tensor  # before the activations
    below: Tensor
    h: Tensor
    c: Tensor
    x: Tensor  # [N, m], through what the loop computes; no columns if there are no rounds
    factors: Tensor  # before the activations
    inner: Tensor


class GateKernels(Protocol):
    """The elementwise work of one step. All arguments are contiguous results of `view`, or row slices of them.

    `gates` and `d_gates` are [B, G * d], `mix` is [4, d], and the rest are [B, d]. For a plain LSTM layer, `below`,
    `d_below` and `mix` have no columns. The input gate is stored as it was before any cap. The rows of `mix` are those
    of `LayerWeights`: keep (1 - λ), lift (λ) and the two peepholes.
    """

    def view(self, tensor: Tensor) -> Any:
        """The same memory in the form that the kernels take. It supports slicing."""

    def forward(self, capped: bool, gates: Any, before: Any, below: Any, mix: Any, h: Any, c: Any, tanh_c: Any) -> None:
        """Turn `gates` from pre-activations into activations, and fill `h`, `c` and `tanh_c`."""

    def backward(
        self,
        capped: bool,
        gates: Any,
        before: Any,
        below: Any,
        mix: Any,
        tanh_c: Any,
        d_h: Any,
        d_c: Any,
        d_gates: Any,
        d_before: Any,
        d_below: Any,
    ) -> None:
        """Add the path through h to `d_c`, add to `d_before`, and fill `d_gates` (pre-activation) and `d_below`."""


class RoundKernels(Protocol):
    """The elementwise work of one Mogrifier round. All arguments are [B, w].

    `a` and `d_result` are contiguous. The rest are the first columns of tensors of one width.
    """

    def round_forward(self, gated: bool, a: Tensor, target: Tensor, factor: Tensor, result: Tensor) -> None:
        """Fill `factor` with 2 sigmoid(a) if `gated` and else with a, and `result` with that times `target`."""

    def round_backward(self, gated: bool, d_result: Tensor, target: Tensor, factor: Tensor, d_a: Tensor) -> Tensor:
        """Fill `d_a`, and return the gradient of `target`."""


def gate_kernels(backend: str) -> GateKernels:
    """The module `NAME_backend`, which is imported only now because Numba and Triton are optional."""
    return cast(GateKernels, importlib.import_module(f"{__package__}.{backend}_backend"))


def round_kernels(backend: str) -> RoundKernels:
    """Numba's rounds are part of its compiled loop, so outside that it takes the portable ones."""
    return cast(RoundKernels, gate_kernels("torch" if backend == "numba" else backend))


def vertical_inputs(like: Tensor, below: Tensor | None, mix: Tensor | None) -> tuple[Tensor, Tensor]:
    """`below` and `mix` as the kernels take them, for rows like `like` [N, any]."""
    if below is None or mix is None:
        return like.new_empty(len(like), 0), like.new_empty(4, 0)
    return below.to(like.dtype).contiguous(), mix.to(like.dtype).contiguous()


def mix_gradient(gates: Tensor, before: Tensor, below: Tensor, d_c: Tensor, d_gates: Tensor) -> Tensor:
    """The gradient [4, d] of `mix`, from the buffers of any number of rows after `backward`."""
    _, f, _, _, g = gates.chunk(5, dim=1)
    d_zg = d_gates.chunk(5, dim=1)[4]
    terms = (d_c * f * before, d_c * g * below, d_zg * before, d_zg * below)
    return torch.stack([term.sum(0) for term in terms])
