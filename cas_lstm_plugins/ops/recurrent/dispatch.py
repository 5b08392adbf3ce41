"""Chooses the back end that runs a recurrent layer, and has the self-checks that those of a GPU must pass.

Compilers and exports see the whole choice as one operator, `torch.ops.cas_lstm_plugins.scan`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.backends import Draw, SelfCheck, asked_for, choose_backend, passes
from cas_lstm_plugins.ops.modes import define_operator
from cas_lstm_plugins.ops.packing import BatchSizes, batch_size_list, last_rows
from cas_lstm_plugins.ops.precision import autocast_dtype, autocast_to
from cas_lstm_plugins.ops.recurrent import reference
from cas_lstm_plugins.ops.recurrent.fused import fused_scan
from cas_lstm_plugins.ops.recurrent.reference import LayerWeights, Round, State, group_rounds
from cas_lstm_plugins.ops.recurrent.torch_backend import cudnn_scan, suits_cudnn

# Exported programs store their calls in this form, so it must stay compatible between releases.
_SCHEMA = (
    "Tensor x, Tensor? below, Tensor h0, Tensor c0, Tensor? batch_sizes, Tensor? mask, "
    "Tensor input_weight, Tensor hidden_weight, Tensor bias, Tensor? mix, Tensor[] round_weights, "
    "int rounds, str variant, bool capped, bool all_cells, str backend, ScalarType? autocast"
)
# The self-checks' layer, which takes more than one block of a kernel.
_SIZES = (9, 9, 2)
_INPUTS = 43
_UNITS = 37


def dispatch_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: Sequence[int],
    backend: str,
    mask: Tensor | None,
    all_cells: bool,
) -> State:
    """`scan` by the best implementation that `backend` allows. `x`, `below` and `state` are at least float32."""
    name = choose_backend(backend, x.device, gate_check(x.dtype))
    if name == "reference":
        return reference.scan(x, below, state, weights, batch_sizes, mask)
    may_use_cudnn = name == "triton" or (x.is_cuda and asked_for(backend) == "auto")
    wants_cudnn = may_use_cudnn and not all_cells and suits_cudnn(weights, mask)
    fallback = "cudnn" if wants_cudnn and passes(cudnn_check(x.dtype), "cudnn", x.device) else name
    if name == "triton":
        from cas_lstm_plugins.ops.recurrent.triton_backend.persistent import try_persistent_scan  # Triton is optional

        if result := try_persistent_scan(x, below, state, weights, batch_sizes, mask, fallback):
            return result
    if fallback == "cudnn":
        return cudnn_scan(x, state, weights, batch_sizes)
    return fused_scan(x, below, state, weights, batch_sizes, mask, name)


def _run(
    x: Tensor,
    below: Tensor | None,
    h0: Tensor,
    c0: Tensor,
    batch_sizes: Tensor | None,
    mask: Tensor | None,
    input_weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor,
    mix: Tensor | None,
    round_weights: Sequence[Tensor],
    rounds: int,
    variant: str,
    capped: bool,
    all_cells: bool,
    backend: str,
    autocast: torch.dtype | None,
) -> State:
    if x.size(1) != len(input_weight):  # a traced module has no checks of its own, and the kernels have none
        raise UserError(f"The input has {x.size(1)} features, but input_size is {len(input_weight)}.")
    weights = LayerWeights(
        input=input_weight,
        hidden=hidden_weight,
        bias=bias,
        mix=mix,
        capped=capped,
        rounds=group_rounds(round_weights, rounds),
        variant=variant,
    )
    sizes = batch_size_list(batch_sizes, rows=len(x), batch=len(h0))
    with autocast_to(autocast, x):
        return dispatch_scan(x, below, (h0, c0), weights, sizes, backend, mask, all_cells)


def _fake(x: Tensor, below: Tensor | None, h0: Tensor, *others: Any) -> State:
    shape = (x.size(0), h0.size(1))
    return x.new_empty(shape), x.new_empty(shape)


_operator = define_operator("scan", _SCHEMA, _run, _fake)


def opaque_scan(
    x: Tensor,
    below: Tensor | None,
    state: State,
    weights: LayerWeights,
    batch_sizes: BatchSizes,
    backend: str,
    mask: Tensor | None,
    all_cells: bool,
) -> State:
    """`dispatch_scan` as one operator, which chooses its back end only when it runs."""
    if batch_sizes is not None:
        batch_sizes = torch.as_tensor(batch_sizes, device="cpu")
    h, c = _operator(
        x,
        below,
        *state,
        batch_sizes,
        mask,
        weights.input,
        weights.hidden,
        weights.bias,
        weights.mix,
        weights.round_tensors(),
        len(weights.rounds),
        weights.variant,
        weights.capped,
        all_cells,
        backend,
        autocast_dtype(x),
    )
    return h, c


def _layer(draw: Draw, gates: int, variant: str = "zigzag", maps: tuple[tuple[int, int], ...] = ()) -> LayerWeights:
    def matrix(*shape: int) -> Tensor:
        return draw(*shape) / shape[0] ** 0.5

    rounds = tuple(Round((matrix(*shape),), draw(shape[1])) for shape in maps)
    mix = draw(4, _UNITS) if gates == 5 else None
    return LayerWeights(
        input=matrix(_INPUTS, gates * _UNITS),
        hidden=matrix(_UNITS, gates * _UNITS),
        bias=draw(gates * _UNITS),
        mix=mix,
        rounds=rounds,
        variant=variant,
    )


def _run_gates(backend: str, draw: Draw) -> list[Tensor]:
    x = draw(sum(_SIZES), _INPUTS)
    below = draw(sum(_SIZES), _UNITS)
    state = (draw(_SIZES[0], _UNITS), draw(_SIZES[0], _UNITS))
    # The cap goes where its gradient cannot jump with rounding: no product comes before it that the kernels could sway.
    capped = _layer(draw, 4)._replace(capped=True)
    layers = (
        _layer(draw, 5, "zigzag", ((_UNITS, _INPUTS), (_INPUTS, _UNITS))),
        _layer(draw, 4, "mlstm", ((_UNITS, _UNITS), (_INPUTS, _UNITS))),
    )
    results = [part for layer in layers for part in fused_scan(x, below, state, layer, _SIZES, None, backend)]
    return [*results, *fused_scan(x[: _SIZES[0]], None, state, capped, _SIZES[:1], None, backend)]


def _run_cudnn(backend: str, draw: Draw) -> list[Tensor]:
    layer = _layer(draw, 4)
    state = (draw(_SIZES[0], _UNITS), draw(_SIZES[0], _UNITS))
    results = []
    for sizes in (_SIZES, _SIZES[:2]):
        x = draw(sum(sizes), _INPUTS)
        if backend == "cudnn":
            h, c = cudnn_scan(x, state, layer, sizes)
        else:
            h, c = fused_scan(x, None, state, layer, sizes, None, backend)
        results += [h, c[last_rows(torch.tensor(sizes, device="cpu"))]]
    return results


def gate_check(dtype: torch.dtype) -> SelfCheck:
    """Of the kernels that the step-by-step loop launches."""
    return SelfCheck("Triton kernels of the recurrent cells", _run_gates, dtype)


def backend_in_use(device: torch.device) -> str:
    """What "auto" runs on `device`, for a log. Triton counts only if it can compile and run a kernel there."""
    return choose_backend("auto", device, gate_check(torch.float32))


def cudnn_check(dtype: torch.dtype) -> SelfCheck:
    """Of plain layers on cuDNN, packed and not."""
    return SelfCheck("cuDNN LSTM", _run_cudnn, dtype)
