"""A recurrent layer as one autograd node, with backpropagation through time written by hand.

Only what depends on the last step stays in the time loop. The weight gradients come after it, each as one large
product, and so does the input projection before it unless rounds change the input.

The time loop here is in Python, a few products and a gate kernel a step, for any device, dtype and size. Numba has a
compiled one for small layers. `fused_update`, at the end, is a single step for decoders that feed back their output.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.ops.linear import RepeatedProduct, product, weight_gradient
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast, product_dtype
from cas_lstm_plugins.ops.recurrent.program import (
    FIRST_RESULT,
    GATE,
    H_SLOT,
    REPLACE,
    X_SLOT,
    Adjoints,
    GateKernels,
    Instruction,
    Program,
    RoundKernels,
    Tape,
    compose,
    gate_kernels,
    mix_gradient,
    round_kernels,
    vertical_inputs,
)
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights, State, group_rounds


class _Setting(NamedTuple):
    """What the node needs besides the tensors that have gradients."""

    batch_sizes: Sequence[int]
    backend: str
    mask: Tensor
    rounds: int
    variant: str
    capped: bool

    def program(self, w_input: Tensor, w_hidden: Tensor, *round_tensors: Tensor) -> Program:
        return compose(w_input, w_hidden, group_rounds(round_tensors, self.rounds), self.variant, self.capped)


def _time_loops(backend: str, program: Program, x: Tensor) -> tuple[Callable[..., None], Callable[..., None]]:
    """The forward and backward loops: compiled whole if Numba can take the layer, and otherwise in Python."""
    if backend == "numba":
        from cas_lstm_plugins.ops.recurrent import numba_backend  # Numba is optional, and slow to import

        if x.dtype == program.w_hidden.dtype and numba_backend.suits_loop(program):
            return numba_backend.loop_forward, numba_backend.loop_backward
    return functools.partial(_loop_forward, backend), functools.partial(_loop_backward, backend)


def _one_step_earlier(initial: Tensor, states: Tensor, batch_sizes: Sequence[int]) -> Tensor:
    """initial [B, d] and states [N, d] -> the state that each row started from [N, d]."""
    if batch_sizes[-1] == len(initial):
        return torch.cat([initial, states[: -len(initial)]])
    return torch.cat([initial if earlier is None else states[earlier] for _, earlier in _schedule(batch_sizes)])


def _round_buffers(x: Tensor, program: Program) -> tuple[Tensor, Tensor, Tensor]:
    """The tape's `slots`, `factors` and `inner`."""
    rows, input_size = x.shape
    hidden_size = program.w_hidden.size(1)
    count = len(program.rounds)
    width = max(input_size, hidden_size) if count else hidden_size
    slots = x.new_empty(FIRST_RESULT + count, rows, width)
    if count:
        slots[X_SLOT, :, :input_size] = x
    return slots, x.new_empty(count, rows, width), x.new_empty(count, rows, program.rank)


def _new_adjoints(tape: Tape, x: Tensor, d_h: Tensor, d_c: Tensor) -> Adjoints:
    has_rounds = len(tape.factors) > 0
    return Adjoints(
        h0=torch.zeros_like(tape.h0),
        c0=torch.zeros_like(tape.c0),
        gates=torch.empty_like(tape.gates),
        below=torch.empty_like(tape.below),
        h=d_h.clone(memory_format=torch.contiguous_format),
        c=d_c.clone(memory_format=torch.contiguous_format),
        x=x.new_empty(len(x), x.size(1) if has_rounds else 0),
        factors=torch.empty_like(tape.factors),
        inner=torch.empty_like(tape.inner),
    )


def _input_gradient(program: Program, adjoints: Adjoints) -> Tensor:
    if program.changes_x:  # the loop has followed every path
        return adjoints.x
    through_gates = product(adjoints.gates, program.w_input.t())
    return through_gates.add_(adjoints.x) if program.rounds else through_gates


def _round_gradients(program: Program, tape: Tape, adjoints: Adjoints) -> Iterator[Tensor]:
    """In the order of `LayerWeights.round_tensors`."""
    for index, instruction in enumerate(program.rounds):
        source = tape.slots[instruction.source, :, : instruction.inputs]
        d_a = adjoints.factors[index, :, : instruction.outputs]
        dtype = instruction.bias.dtype
        if program.rank:
            yield weight_gradient(adjoints.inner[index], source, dtype)
            yield weight_gradient(d_a, tape.inner[index], dtype)
        else:
            yield weight_gradient(d_a, source, dtype)
        yield d_a.sum(0)


class _Scan(torch.autograd.Function):
    """`weights` are the input matrix, the hidden matrix and the rounds' tensors, with all matrices as [out, in]."""

    @staticmethod
    def forward(
        ctx: Any,
        setting: _Setting,
        x: Tensor,
        below: Tensor,
        h0: Tensor,
        c0: Tensor,
        mix: Tensor,
        bias: Tensor,
        *weights: Tensor,
    ) -> State:
        program = setting.program(*weights)
        h, c, tanh_c = (x.new_empty(len(x), h0.size(1)) for _ in range(3))
        gates = bias.to(x.dtype).repeat(len(x), 1) if program.changes_x else product(x, program.w_input, bias)
        tape = Tape(h0, c0, setting.mask, gates, below, mix, h, c, tanh_c, *_round_buffers(x, program))
        run_forward, ctx.run_backward = _time_loops(setting.backend, program, x)
        run_forward(tape, program, setting.batch_sizes)
        ctx.save_for_backward(x, *tape, *weights)
        ctx.setting = setting
        return h, c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        x, *saved = ctx.saved_tensors
        tape = Tape(*saved[: len(Tape._fields)])
        program = ctx.setting.program(*saved[len(Tape._fields) :])
        adjoints = _new_adjoints(tape, x, d_h, d_c)
        ctx.run_backward(tape, adjoints, program, ctx.setting.batch_sizes)

        _, needs_x, _, _, _, needs_mix, needs_bias, needs_input, needs_hidden, *needs_rounds = ctx.needs_input_grad
        gates_x = tape.slots[program.last_x, :, : x.size(1)] if program.changes_x else x
        gates_h = tape.slots[program.last_h, :, : d_h.size(1)]
        dtype = program.w_hidden.dtype
        d_mix = None
        if needs_mix:
            c_before = _one_step_earlier(tape.c0, tape.c, ctx.setting.batch_sizes)
            d_mix = mix_gradient(tape.gates, c_before, tape.below, adjoints.c, adjoints.gates)
        d_rounds = _round_gradients(program, tape, adjoints) if any(needs_rounds) else [None] * len(needs_rounds)
        return (
            None,
            _input_gradient(program, adjoints) if needs_x else None,
            adjoints.below,
            adjoints.h0,
            adjoints.c0,
            d_mix,
            adjoints.gates.sum(0) if needs_bias else None,
            weight_gradient(adjoints.gates, gates_x, dtype) if needs_input else None,
            weight_gradient(adjoints.gates, gates_h, dtype) if needs_hidden else None,
            *d_rounds,
        )


def fused_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    mask: Tensor | None,
    backend: str,
) -> State:
    """The same function as `reference.scan`."""
    below, mix = vertical_inputs(x, below, weights.mix)
    h0, c0 = (part.to(x.dtype).contiguous() for part in state)
    setting = _Setting(
        batch_sizes=batch_sizes,
        backend=backend,
        mask=torch.ones_like(h0) if mask is None else mask.to(x.dtype).contiguous(),
        rounds=len(weights.rounds),
        variant=weights.variant,
        capped=weights.capped,
    )
    dtype = product_dtype(weights.input)
    parameters = (weights.bias, weights.input, weights.hidden, *weights.round_tensors())
    with no_autocast(x):
        return _Scan.apply(setting, x, below, h0, c0, mix, *(tensor.t().to(dtype) for tensor in parameters))


def _schedule(batch_sizes: Sequence[int]) -> list[tuple[slice, slice | None]]:
    """Each step's rows, and the rows of the same sequences one step earlier (None: the initial state)."""
    starts = [0, *itertools.accumulate(batch_sizes)]
    return [
        (slice(starts[t], starts[t + 1]), slice(starts[t - 1], starts[t - 1] + size) if t else None)
        for t, size in enumerate(batch_sizes)
    ]


def _loop_forward(backend: str, tape: Tape, program: Program, batch_sizes: Sequence[int]) -> None:
    """Fill the tape."""
    rows, d = tape.h0.shape
    kernels = gate_kernels(backend)
    products = [
        (tape.slots[slot, :, : weight.size(1)], RepeatedProduct(weight, rows)) for slot, weight in program.reads
    ]
    rounds = [
        _RoundForward(round_kernels(backend), index, instruction, tape)
        for index, instruction in enumerate(program.rounds)
    ]
    masked_h = tape.slots[H_SLOT, :, :d]
    _, c0, _, gates, below, mix, h, c, tanh_c, *_ = map(kernels.view, tape)
    for now, earlier in _schedule(batch_sizes):
        h_before = tape.h0 if earlier is None else tape.h[earlier]
        torch.mul(h_before, tape.mask[: now.stop - now.start], out=masked_h[now])
        for run_round in rounds:
            run_round(now)
        for vectors, repeated in products:
            repeated.add_to(tape.gates[now], vectors[now])
        before = c0 if earlier is None else c[earlier]
        kernels.forward(program.capped, gates[now], before, below[now], mix, h[now], c[now], tanh_c[now])


def _loop_backward(backend: str, tape: Tape, adjoints: Adjoints, program: Program, batch_sizes: Sequence[int]) -> None:
    """Carry the gradients of h and c back through time."""
    kernels = gate_kernels(backend)
    products = {slot: RepeatedProduct(weight.t(), len(tape.h0)) for slot, weight in program.reads}
    rounds = [
        _RoundBackward(round_kernels(backend), index, instruction, tape, adjoints)
        for index, instruction in enumerate(program.rounds)
    ]
    _, c0, _, gates, below, mix, _, c, tanh_c, *_ = map(kernels.view, tape)
    _, d_c0, d_gates, d_below, d_h, d_c, *_ = map(kernels.view, adjoints)
    for now, earlier in reversed(_schedule(batch_sizes)):
        before = c0 if earlier is None else c[earlier]
        d_before = d_c0 if earlier is None else d_c[earlier]
        saved = (gates[now], before, below[now], mix, tanh_c[now])
        kernels.backward(program.capped, *saved, d_h[now], d_c[now], d_gates[now], d_before, d_below[now])
        d_slots = {slot: repeated(adjoints.gates[now]) for slot, repeated in products.items()}
        for run_round in reversed(rounds):
            run_round(now, d_slots)
        if rounds:
            adjoints.x[now] = d_slots[X_SLOT]
        d_h_before = adjoints.h0 if earlier is None else adjoints.h[earlier]
        d_h_before.addcmul_(d_slots[H_SLOT], tape.mask[: now.stop - now.start])


class _RoundForward:
    """Mogrifier round number `index`, whose weights are packed once. A call fills one step's rows of the tape."""

    def __init__(self, kernels: RoundKernels, index: int, instruction: Instruction, tape: Tape) -> None:
        self.kernels = kernels
        self.kind = instruction.kind
        self.source = tape.slots[instruction.source, :, : instruction.inputs]
        self.target = tape.slots[instruction.target, :, : instruction.outputs]
        self.result = tape.slots[FIRST_RESULT + index, :, : instruction.outputs]
        self.factor = tape.factors[index, :, : instruction.outputs]
        self.inner = tape.inner[index]
        batch = len(tape.h0)
        matrices = instruction.matrices
        self.first = RepeatedProduct(matrices[0], batch) if len(matrices) > 1 else None
        self.last = RepeatedProduct(matrices[-1], batch, instruction.bias)

    def __call__(self, now: slice) -> None:
        vectors = self.source[now]
        if self.first:
            vectors = self.first.into(self.inner[now], vectors)
        a = self.last(vectors)
        if self.kind == REPLACE:
            self.result[now] = a
        else:
            self.kernels.round_forward(self.kind == GATE, a, self.target[now], self.factor[now], self.result[now])


class _RoundBackward:
    """The backward pass of `_RoundForward`."""

    def __init__(
        self, kernels: RoundKernels, index: int, instruction: Instruction, tape: Tape, adjoints: Adjoints
    ) -> None:
        self.kernels = kernels
        self.index = index
        self.instruction = instruction
        self.target = tape.slots[instruction.target, :, : instruction.outputs]
        self.factor = tape.factors[index, :, : instruction.outputs]
        self.d_a = adjoints.factors[index, :, : instruction.outputs]
        self.d_inner = adjoints.inner[index]
        batch = len(tape.h0)
        matrices = instruction.matrices
        self.first = RepeatedProduct(matrices[0].t(), batch)
        self.second = RepeatedProduct(matrices[1].t(), batch) if len(matrices) > 1 else None

    def __call__(self, now: slice, d_slots: dict[int, Tensor]) -> None:
        """Add to `d_slots`, which has the gradients so far of this step's slots."""
        kind, source, target, _, _ = self.instruction
        d_result = d_slots[FIRST_RESULT + self.index]
        d_a = self.d_a[now]
        if kind == REPLACE:
            d_a.copy_(d_result)
        else:
            d_target = self.kernels.round_backward(kind == GATE, d_result, self.target[now], self.factor[now], d_a)
            d_slots[target] = d_slots[target].add_(d_target) if target in d_slots else d_target
        d_product = self.second.into(self.d_inner[now], d_a) if self.second else d_a
        d_slots[source] = self.first.add_to(d_slots[source], d_product) if source in d_slots else self.first(d_product)


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, z: Tensor, before: Tensor, below: Tensor, mix: Tensor, capped: bool, kernels: GateKernels
    ) -> State:
        gates = z.clone(memory_format=torch.contiguous_format)
        h, c, tanh_c = (torch.empty_like(before) for _ in range(3))
        kernels.forward(capped, *map(kernels.view, (gates, before, below, mix, h, c, tanh_c)))
        ctx.save_for_backward(gates, before, below, mix, tanh_c)
        ctx.capped = capped
        ctx.kernels = kernels
        return h, c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        gates, before, below, mix, tanh_c = ctx.saved_tensors
        d_c = d_c.clone(memory_format=torch.contiguous_format)
        d_gates = torch.empty_like(gates)
        d_before = torch.zeros_like(before)
        d_below = torch.empty_like(below)
        buffers = (gates, before, below, mix, tanh_c, d_h.contiguous(), d_c, d_gates, d_before, d_below)
        ctx.kernels.backward(ctx.capped, *map(ctx.kernels.view, buffers))
        d_mix = mix_gradient(gates, before, below, d_c, d_gates) if ctx.needs_input_grad[3] else None
        return d_gates, d_before, d_below, d_mix, None, None


def fused_update(z: Tensor, before: Tensor, below: Tensor | None, weights: LayerWeights, kernels: GateKernels) -> State:
    """Pre-activations [B, G * d], the layer's last cell and the lower layer's cell [B, d] -> the next (h, c)."""
    below, mix = vertical_inputs(z, below, weights.mix)
    return _Update.apply(z, before.contiguous(), below, mix, weights.capped, kernels)
