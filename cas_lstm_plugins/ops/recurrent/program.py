"""A layer's step in the one form that the time loops run, whatever its variant.

A step's vectors sit in numbered slots: x, then the last h, then the result of each round. A round maps its source
slot to a vector `a`, and fills its own slot from that and its target slot.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

X_SLOT, H_SLOT, FIRST_RESULT = 0, 1, 2
GATE, SCALE, REPLACE = 0, 1, 2  # the result is 2 sigmoid(a) * target, a * target, or a


class Instruction(NamedTuple):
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


def compose(w_input: Tensor, w_hidden: Tensor, rounds: Sequence[Sequence[Tensor]], variant: str, cap: bool) -> Program:
    """Each of `rounds` is its matrices, then its bias."""
    wiring: list[tuple[int, int, int]] = []
    latest = [X_SLOT, H_SLOT]
    if variant == "mlstm":
        wiring, latest[1] = [(REPLACE, H_SLOT, H_SLOT), (SCALE, X_SLOT, FIRST_RESULT)], FIRST_RESULT + 1
    else:
        for z in range(len(rounds)):
            side, other = z % 2, 1 - z % 2
            wiring.append((GATE, latest[other] if variant == "zigzag" else other, latest[side]))
            latest[side] = FIRST_RESULT + z
    instructions = [Instruction(*wires, own[:-1], own[-1]) for wires, own in zip(wiring, rounds, strict=True)]
    return Program(instructions, latest[0], latest[1], w_input, w_hidden, cap)
