"""One round of one step in the Python loop, each way. Its weights are packed once for all steps."""

from torch import Tensor

from cas_lstm_plugins.ops.linear.products import RepeatedProduct
from cas_lstm_plugins.ops.recurrent.gates import RoundKernels
from cas_lstm_plugins.ops.recurrent.program import FIRST_RESULT, GATE, REPLACE, Instruction
from cas_lstm_plugins.ops.recurrent.tape import Adjoints, Tape


class RoundAhead:
    def __init__(self, kernels: RoundKernels, z: int, instruction: Instruction, tape: Tape) -> None:
        self.kernels = kernels
        self.kind, source, target, (*first, last), bias = instruction
        self.source, self.inner = tape.slots[source, :, : instruction.inputs], tape.inner[z]
        self.target, self.result, self.factor = (
            rows[:, : len(bias)] for rows in (tape.slots[target], tape.slots[FIRST_RESULT + z], tape.factors[z])
        )
        self.first = RepeatedProduct(first[0], len(tape.h0)) if first else None
        self.last = RepeatedProduct(last, len(tape.h0), bias)

    def __call__(self, now: slice) -> None:
        a = self.source[now]
        a = self.last(self.first.into(self.inner[now], a) if self.first else a)
        if self.kind == REPLACE:
            self.result[now] = a
        else:
            self.kernels.round_forward(self.kind == GATE, a, self.target[now], self.factor[now], self.result[now])


class RoundBack:
    def __init__(self, kernels: RoundKernels, z: int, instruction: Instruction, tape: Tape, adjoints: Adjoints) -> None:
        self.kernels, self.z, self.instruction, self.d_inner = kernels, z, instruction, adjoints.inner[z]
        self.target, self.factor, self.d_a = (
            rows[:, : instruction.outputs]
            for rows in (tape.slots[instruction.target], tape.factors[z], adjoints.factors[z])
        )
        *first, self.last = (RepeatedProduct(matrix.t(), len(tape.h0)) for matrix in instruction.matrices)
        self.first = first[0] if first else None

    def __call__(self, now: slice, d_slots: dict[int, Tensor]) -> None:
        """`d_slots` has the gradients so far of this step's slots."""
        kind, source, target, _, _ = self.instruction
        d_result, d_a = d_slots[FIRST_RESULT + self.z], self.d_a[now]
        if kind == REPLACE:
            d_a.copy_(d_result)
        else:
            d_target = self.kernels.round_backward(kind == GATE, d_result, self.target[now], self.factor[now], d_a)
            d_slots[target] = d_slots[target].add_(d_target) if target in d_slots else d_target
        back, d_y = (self.first, self.last.into(self.d_inner[now], d_a)) if self.first else (self.last, d_a)
        d_slots[source] = back.add_to(d_slots[source], d_y) if source in d_slots else back(d_y)
