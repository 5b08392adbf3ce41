"""One round of one step in batched PyTorch, each way. Its weights are packed once for all steps."""

import torch
from torch import Tensor

from cas_lstm_plugins.ops.linear.products import RepeatedProduct
from cas_lstm_plugins.ops.recurrent.program import FIRST_RESULT, GATE, REPLACE, Instruction
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape


class RoundAhead:
    def __init__(self, z: int, instruction: Instruction, tape: Tape) -> None:
        self.kind, source, target, (*first, last), bias = instruction
        self.source, self.inner = tape.slots[source, :, : instruction.inputs], tape.inner[z]
        self.target, self.result, self.factor = (
            rows[:, : len(bias)] for rows in (tape.slots[target], tape.slots[FIRST_RESULT + z], tape.factors[z])
        )
        self.first = RepeatedProduct(first[0], len(tape.h0)) if first else None
        self.last = RepeatedProduct(last, len(tape.h0), bias)

    def __call__(self, now: slice) -> None:
        a = self.source[now]
        a = self.last(self.inner[now].copy_(self.first(a)) if self.first else a)
        if self.kind == REPLACE:
            self.result[now] = a
            return
        factor = self.factor[now].copy_(a.sigmoid_().mul_(2) if self.kind == GATE else a)
        torch.mul(factor, self.target[now], out=self.result[now])


class RoundBack:
    def __init__(self, z: int, instruction: Instruction, tape: Tape, adjoints: Adjoints) -> None:
        self.z, self.instruction, self.d_inner = z, instruction, adjoints.inner[z]
        self.target, self.factor, self.d_a = (
            rows[:, : instruction.outputs]
            for rows in (tape.slots[instruction.target], tape.factors[z], adjoints.factors[z])
        )
        *first, self.last = (RepeatedProduct(matrix.t(), len(tape.h0)) for matrix in instruction.matrices)
        self.first = first[0] if first else None

    def __call__(self, now: slice, d_slots: dict[int, Tensor]) -> None:
        """`d_slots` has the gradients so far of this step's slots."""
        kind, source, target, _, _ = self.instruction
        d_result, d_a, factor = d_slots[FIRST_RESULT + self.z], self.d_a[now], self.factor[now]
        if kind == REPLACE:
            d_a.copy_(d_result)
        else:
            d_target = d_result * factor
            torch.mul(d_target if kind == GATE else d_result, self.target[now], out=d_a)
            if kind == GATE:  # the derivative of g = 2 sigmoid is g (1 - g / 2)
                d_a.addcmul_(d_a, factor, value=-0.5)
            _add(d_slots, target, d_target)
        d_source = self.last(d_a)
        _add(d_slots, source, self.first(self.d_inner[now].copy_(d_source)) if self.first else d_source)


def _add(d_slots: dict[int, Tensor], slot: int, term: Tensor) -> None:
    d_slots[slot] = d_slots[slot].add_(term) if slot in d_slots else term
