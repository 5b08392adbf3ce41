"""The persistent scan: a whole recurrent layer in one Triton launch each way, as one autograd node.

It runs only after each compiled kernel has been tried against the step-by-step loop, on random numbers and at the
layer's own sizes. A packed batch also needs the offsets of its steps, which are kept on the device.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.ops import backends
from cas_lstm_plugins.ops.backends import Draw, SelfCheck
from cas_lstm_plugins.ops.fast_paths import (
    Comparison,
    FastPath,
    LaunchError,
    as_launch_error,
    compare_backends,
    is_capturing,
)
from cas_lstm_plugins.ops.graphs import as_training_runs
from cas_lstm_plugins.ops.launching import COOPERATIVE, Kernel
from cas_lstm_plugins.ops.precision import handwritten_backward, no_autocast
from cas_lstm_plugins.ops.recurrent.fused import fused_scan
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights, Round, State
from cas_lstm_plugins.ops.recurrent.torch_backend import cudnn_scan
from cas_lstm_plugins.ops.recurrent.triton_backend import persistent_kernels
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import (
    Gradients,
    LayerShape,
    Plan,
    Tape,
    Weights,
    Workspace,
    batch_bound,
    lay_out_weights,
    layer_shape,
    make_plan,
    most_tiles,
    new_gradients,
    new_workspace,
    start_tape,
)

_MOST_RECENT = 256  # packed batches whose offsets are kept
_Key = tuple[tuple[int, ...], torch.device]
_recent: dict[_Key, Tensor] = {}  # the oldest comes first
_captured: dict[_Key, Tensor] = {}  # a CUDA graph reads these by their address, so they are never freed
PERSISTENT_SCAN = FastPath("persistent-scan", fallback="the step-by-step loop or cuDNN")
_TOLERANCES = {"float32": 2e-4, "tf32": 1e-2, "float16": 1e-2, "bfloat16": 6e-2}
_TIMED_STEPS = 32


def has_offsets(batch_sizes: Sequence[int], device: torch.device) -> bool:
    """False for new sizes while a CUDA graph is being captured, since a graph cannot copy them from the host."""
    key = (tuple(batch_sizes), device)
    return key in _recent or key in _captured or not is_capturing()


def step_offsets(batch_sizes: Sequence[int], device: torch.device) -> Tensor:
    """Rows per step [T] -> the first row of each step, and then the number of rows [T + 1]."""
    key = (tuple(batch_sizes), device)
    if key in _captured:
        return _captured[key]
    offsets = _recent.pop(key, None)
    if offsets is None:
        on_host = torch.tensor([0, *itertools.accumulate(batch_sizes)], device="cpu")
        offsets = on_host.to(device, non_blocking=True)
    store = _captured if is_capturing() else _recent
    store[key] = offsets
    for oldest in list(_recent)[:-_MOST_RECENT]:
        _recent.pop(oldest, None)
    return offsets


class _Setting(NamedTuple):
    """What the node needs besides the tensors that have gradients."""

    shape: LayerShape
    plan: Plan
    programs: int
    steps: int
    offsets: Tensor | None

    def launch(self, kernel: Kernel, weights: Weights, tape: Tape, outputs: Workspace | Gradients) -> None:
        arrivals = tape.c.new_zeros(1, dtype=torch.int64)
        packed = self.offsets is not None
        offsets = self.offsets if packed else arrivals  # unread, but the same compiled kernel serves both
        sizes = (int(packed), self.steps, len(tape.c0), len(tape.c))
        options = {"num_warps": self.plan.warps, **COOPERATIVE}
        with as_launch_error():
            kernel(self.programs, arrivals, offsets, *sizes, weights, tape, outputs, PLAN=self.plan, **options)


def _without_padding(by_gate: Tensor, plan: Plan) -> Tensor:
    """[..., G * D] -> [..., G * d]."""
    return by_gate.unflatten(-1, (plan.gates, plan.h_width))[..., : plan.hidden].flatten(-2)


def _round_gradients(shape: LayerShape, plan: Plan, tape: Tape, grads: Gradients) -> list[Tensor]:
    """For each round, the gradients of its two matrices and its bias. All the rounds that scale x go together."""
    x_columns = slice(0, plan.x_width)
    h_columns = slice(plan.x_width, plan.width)
    sides = [  # the versions that these rounds read, the columns that they scale, and the true widths of both
        (tape.versions[plan.rounds % 2 :, :, h_columns], x_columns, shape.hidden, shape.inputs),
        (tape.versions[1:, :, x_columns], h_columns, shape.inputs, shape.hidden),
    ]
    by_side = []
    for side, (sources, scaled, inputs, outputs) in enumerate(sides):
        d_inner = grads.inner[side::2]
        d_mapped = grads.factors[: len(d_inner), :, scaled]
        d_down = sources[: len(d_inner)].mT @ d_inner
        d_up = tape.inner[side::2].mT @ d_mapped
        d_bias = d_mapped[..., :outputs].sum(1, dtype=torch.float32)
        by_side.append((d_down[:, :inputs, : shape.rank], d_up[:, : shape.rank, :outputs], d_bias))
    return [stacked[z // 2] for z in range(plan.rounds) for stacked in by_side[z % 2]]


class _PersistentScan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        setting: _Setting,
        mask: Tensor | None,
        x: Tensor,
        below: Tensor | None,
        h0: Tensor,
        c0: Tensor,
        mix: Tensor | None,
        bias: Tensor,
        w_input: Tensor,
        w_hidden: Tensor,
        *of_rounds: Tensor,
    ) -> State:
        plan = setting.plan
        weights = lay_out_weights(plan, setting.shape.dtype, w_input, w_hidden, bias, mix, of_rounds)
        tape = start_tape(plan, setting.shape.dtype, x, below, h0, c0, mask)
        work = new_workspace(plan, weights, tape)
        setting.launch(persistent_kernels.forward, weights, tape, work)
        ctx.save_for_backward(*weights, *tape)
        ctx.setting = setting
        return work.h, tape.c

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_h: Tensor, d_c: Tensor) -> tuple[Tensor | None, ...]:
        shape = ctx.setting.shape
        plan = ctx.setting.plan
        saved = ctx.saved_tensors
        weights = Weights(*saved[: len(Weights._fields)])
        tape = Tape(*saved[len(Weights._fields) :])
        grads = new_gradients(plan, tape, d_h, d_c)
        transposed = weights.gates[:, plan.first_read :].t().contiguous()
        ctx.setting.launch(persistent_kernels.backward, weights._replace(gates=transposed), tape, grads)

        _, _, needs_x, _, _, _, needs_mix, needs_bias, needs_input, needs_hidden, *needs_rounds = ctx.needs_input_grad
        d_x = d_mix = d_bias = d_input = d_hidden = None
        if needs_x:
            padded = grads.x if plan.rounds else grads.gates @ weights.gates[:, : plan.x_width]
            d_x = padded[:, : shape.inputs]
        if needs_mix:
            d_mix = grads.mix.sum(0)
        if needs_bias:
            d_bias = _without_padding(grads.gates.sum(0, dtype=torch.float32), plan)
        if needs_input or needs_hidden:
            d_matrix = _without_padding(tape.versions[-1].t() @ grads.gates, plan)
            d_input = d_matrix[: shape.inputs]
            d_hidden = d_matrix[plan.x_width : plan.x_width + shape.hidden]
        d_rounds = _round_gradients(shape, plan, tape, grads) if any(needs_rounds) else [None] * len(needs_rounds)
        return None, None, d_x, grads.below, grads.h0, grads.c_before[0], d_mix, d_bias, d_input, d_hidden, *d_rounds


def persistent_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    mask: Tensor | None,
    shape: LayerShape,
) -> State:
    """The same function as `reference.scan`, for a layer of this `shape`. Raises `LaunchError` if a kernel fails."""
    offsets = None if batch_sizes[0] == batch_sizes[-1] else step_offsets(batch_sizes, x.device)
    processors = backends.processors(x.device)
    plan = make_plan(shape, batch_bound(batch_sizes[0]), processors)
    programs = min(processors, most_tiles(plan, batch_sizes[0]))
    setting = _Setting(shape=shape, plan=plan, programs=programs, steps=len(batch_sizes), offsets=offsets)
    below = None if weights.mix is None else below
    of_gates = (weights.mix, weights.bias, weights.input, weights.hidden)
    of_rounds = [tensor for one in weights.rounds for tensor in (*one.matrices, one.bias)]
    with no_autocast(x):
        return _PersistentScan.apply(setting, mask, x, below, *state, *of_gates, *of_rounds)


class Case(NamedTuple):
    """All that the compiled kernels, or their speed against `fallback`, depend on."""

    shape: LayerShape
    sequences: int
    packed: bool
    fallback: str  # "triton" for the loop, or "cudnn"
    device: torch.device

    def __str__(self) -> str:
        shape = self.shape
        kind = "a cell-aware" if shape.gates == 5 else "an LSTM"
        rounds = f" with {shape.rounds} rounds of rank {shape.rank}" if shape.rounds else ""
        layer = f"{kind} layer of {shape.inputs} inputs and {shape.hidden} units{rounds}"
        batches = f"{'packed batches' if self.packed else 'batches'} of about {self.sequences}"
        return f"{layer} ({batches}, {shape.precision}, {self.device})"

    def check(self) -> SelfCheck:
        """The self-check whose back end "persistent" runs these kernels."""
        return SelfCheck("persistent scan", _run_random_layer, torch.float32, (self,))

    def compare(self) -> Comparison:
        return compare_backends(
            self.check(),
            self.device,
            fast="persistent",
            plain=self.fallback,
            tolerance=_TOLERANCES[self.shape.precision],
            timed_as=lambda work: work if self.packed else as_training_runs(work, self.device),  # graphs never pack
        )


def _random_layer(draw: Draw, shape: LayerShape) -> LayerWeights:
    def weight(*size: int, scale: float) -> Tensor:
        return (scale * draw(*size)).to(shape.dtype)

    rounds = []
    for z in range(shape.rounds):
        inputs, outputs = (shape.inputs, shape.hidden) if z % 2 else (shape.hidden, shape.inputs)
        down = weight(inputs, shape.rank, scale=inputs**-0.5)
        up = weight(shape.rank, outputs, scale=0.5 * shape.rank**-0.5)
        rounds.append(Round(matrices=(down, up), bias=weight(outputs, scale=0.2)))

    # The cap's gradient jumps where i = 1 - f. Small weights and large biases keep each unit far to one side of that,
    # where rounding cannot move it across.
    bias = weight(shape.gates, shape.hidden, scale=0.1)
    bias[:2, 0::2] += 2
    bias[:2, 1::2] -= 2
    scale = 0.3 * (shape.inputs + shape.hidden) ** -0.5
    return LayerWeights(
        input=weight(shape.inputs, shape.gates * shape.hidden, scale=scale),
        hidden=weight(shape.hidden, shape.gates * shape.hidden, scale=scale),
        bias=bias.flatten(),
        mix=draw(4, shape.hidden).sigmoid() if shape.gates == 5 else None,
        capped=shape.capped,
        rounds=tuple(rounds),
    )


def _run_random_layer(backend: str, draw: Draw, case: Case) -> State:
    shape = case.shape
    sizes = [case.sequences] * (_TIMED_STEPS if case.device.type == "cuda" else 2)
    if case.packed:
        sizes[-1] = case.sequences // 2 - 1
    weights = _random_layer(draw, shape)
    x = draw(sum(sizes), shape.inputs)
    below = draw(sum(sizes), shape.hidden) if shape.gates == 5 else None
    state = (draw(case.sequences, shape.hidden).tanh(), draw(case.sequences, shape.hidden))
    mask = (state[1].detach() > -1).float()
    if backend == "persistent":
        return persistent_scan(x, below, state, weights, sizes, mask, shape)
    if backend == "cudnn":  # only timed
        return cudnn_scan(x, state, weights, sizes)
    return fused_scan(x, below, state, weights, sizes, mask, backend)


def try_persistent_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    mask: Tensor | None,
    fallback: str,
) -> State | None:
    """The same function as `reference.scan`, or None if `fallback` is to run instead."""
    shape = layer_shape(x, weights)
    packed = batch_sizes[0] != batch_sizes[-1]
    if shape is None or (packed and not has_offsets(batch_sizes, x.device)):
        return None
    case = Case(shape=shape, sequences=batch_bound(batch_sizes[0]), packed=packed, fallback=fallback, device=x.device)
    if not PERSISTENT_SCAN.approved(case, case.compare):
        return None
    try:
        return persistent_scan(x, below, state, weights, batch_sizes, mask, shape)
    except LaunchError as failure:
        PERSISTENT_SCAN.failed(case, failure)
        return None
