import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cas_lstm_plugins import UserError
from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.stack import KINDS, StackState, guard
from tests.helpers.stack_cases import (
    assert_same,
    comeback,
    enumerate_runs,
    enumerate_superposition,
    random_inputs,
    stack,
    with_gradients,
)

FAST = ("triton", "numba", "torch")
pytestmark = pytest.mark.usefixtures("device")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_backend
@given(
    st.sampled_from([(1, 1, 7), (1, 2, 5), (2, 1, 4), (2, 2, 3), (3, 2, 2), (1, 4, 3), (4, 1, 3), (5, 4, 1)]),
    st.sampled_from([0.3, 3.0, 40.0, 1000.0]),
    st.sampled_from([0.0, 0.4]),
    st.integers(0, 10**6),
)
def test_nondeterministic_equals_the_sum_over_all_runs(backend, shape, spread, forbidden, seed):
    torch.manual_seed(seed)
    states, symbols, steps = shape
    inputs = random_inputs("nondeterministic", 1, steps, states, symbols, 2, spread)
    banned = torch.rand(inputs[0].shape) < forbidden
    banned[..., 0] = False  # some run always goes on
    inputs[0] = inputs[0].detach().masked_fill(banned, -torch.inf).requires_grad_()
    expected = with_gradients(enumerate_runs(inputs[0][0], inputs[1][0], inputs[2])[None], inputs)
    assert_same(with_gradients(stack(*inputs, backend=backend), inputs), expected)


@every_backend
@given(st.integers(1, 5), st.integers(0, 10**6))
def test_superposition_equals_the_sum_over_all_runs(backend, steps, seed):
    torch.manual_seed(seed)
    logits, values = (torch.randn(1, steps, 3, dtype=torch.float64, requires_grad=True) for _ in range(2))
    expected = with_gradients(enumerate_superposition(logits.softmax(2)[0], values[0])[None], [logits, values])
    ours = superposition_stack(logits.softmax(2), values, backend=backend)
    assert_same(with_gradients(ours, [logits, values]), expected)


@every_backend
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float64, 1e-9), pytest.param(torch.float32, 3e-4, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("short", [pytest.param(True, marks=pytest.mark.short), False])
def test_the_authors_vectors(shared, backend, dtype, tolerance, short):
    paths = [*shared.glob("vectors/dvpda_*.npz"), *shared.glob("vectors/sup_*.npz")]
    paths = [path for path in paths if (int(path.stem.split("_")[1][1:]) < 10) == short]
    assert len(paths) >= (13 if short else 18)
    for path in paths:
        arrays = {name: torch.tensor(array) for name, array in np.load(path).items()}
        names = ["logits", "pushed"] if "logits" in arrays else ["actions", "log_pushed", "log_bottom"]
        first, *rest = inputs = [arrays[name].to(dtype).requires_grad_() for name in names]
        given = [first.softmax(2), *rest] if "logits" in arrays else [first, *(tensor.exp() for tensor in rest)]
        readings = stack(*given, backend=backend)
        gradients = torch.autograd.grad(readings, inputs, arrays["grad_readings"].to(dtype))
        assert_same([readings, *gradients], [arrays["readings"], *(arrays[f"grad_{n}"] for n in names)], tolerance)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    "case", [("superposition", 3, 37), ("nondeterministic", 3, 19, 3, 3), ("nondeterministic", 2, 9, 4, 5)]
)
def test_fast_back_ends_equal_the_reference(backend, case, poisoned_buffers):
    inputs = random_inputs(*case)
    results = []
    for name in (backend, "reference"):
        readings, weights = stack(*inputs, return_weights=True, backend=name)
        results.append([*with_gradients(torch.cat([readings, weights], dim=-1), inputs)])
    assert_same(*results)


@every_kind
@pytest.mark.parametrize("backend", FAST)
def test_gradcheck(kind, backend):
    inputs = random_inputs(kind, 2, 5, 2, 2, 2)
    assert torch.autograd.gradcheck(lambda *inputs: stack(*inputs, backend=backend), inputs, fast_mode=True)


@every_kind
@every_backend
def test_a_reading_depends_on_no_later_step(kind, backend):
    inputs = random_inputs(kind, 2, 12)
    readings = stack(*inputs, backend=backend)
    assert_same([readings[:, :7]], [stack(inputs[0][:, :7], inputs[1][:, :7], *inputs[2:], backend=backend)])
    for gradient in torch.autograd.grad(readings[:, 6].square().sum(), inputs[:2]):
        assert gradient[:, 6].any()
        assert not gradient[:, 7:].any()


@every_backend
def test_weights_are_a_distribution_that_gives_the_readings(backend):
    actions, values, bottom = random_inputs("nondeterministic", 2, 9)
    readings, weights = nondeterministic_stack(actions, values, bottom, return_weights=True, backend=backend)
    assert weights.min() >= 0
    elements = torch.cat([bottom.expand(2, 1, -1), values], dim=1)
    assert_same(
        [weights.sum((2, 3, 4)), torch.einsum("btqgj,bjm->btqgm", weights, elements)], [torch.ones(2, 9), readings]
    )


@every_kind
@every_backend
def test_padding_anywhere_leaves_the_stack_alone(kind, backend, poisoned_buffers):
    steps = 70  # long enough for the short rows to form a group of their own
    mask = torch.ones(6, steps, dtype=torch.bool)
    mask[0, :5] = mask[1, -8:] = mask[2] = mask[3, 3:40:4] = mask[5, 2:60] = False
    inputs = random_inputs(kind, 6, steps, 1, 2)
    spoilt = [tensor.masked_fill(mask.view(6, steps, *[1] * (tensor.dim() - 2)), torch.nan) for tensor in inputs[:2]]
    readings, weights = stack(*spoilt, *inputs[2:], padding_mask=mask, return_weights=True, backend=backend)
    expected = torch.zeros_like(readings)
    for row, real in enumerate(~mask):
        alone = (tensor[row : row + 1, real] for tensor in inputs[:2])
        expected[row, real], own = (part[0] for part in stack(*alone, *inputs[2:], return_weights=True))
        columns = real if kind == "superposition" else torch.cat([torch.tensor([True]), real])
        assert torch.allclose(weights[row, real][..., columns], own)
        assert torch.isclose(weights[row].sum(), own.sum())
    assert_same(with_gradients(readings, inputs), with_gradients(expected, inputs))


@pytest.mark.short
@every_kind
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_a_short_padded_batch(kind, backend, dtype, poisoned_buffers):
    mask = torch.tensor([[0, 0, 0, 0, 0], [1, 0, 1, 0, 1], [1, 1, 1, 1, 1], [0, 0, 0, 1, 1]], dtype=torch.bool)
    inputs, results = random_inputs(kind, 4, 5, spread=3.0, dtype=dtype), []
    for name, own in ((backend, inputs), ("reference", [one.detach().double().requires_grad_() for one in inputs])):
        parts = stack(*own, padding_mask=mask, return_weights=True, backend=name)
        results.append(with_gradients(torch.cat(parts, dim=-1), own))
    assert_same(*results, max(1e-10, 2 * torch.finfo(dtype).eps))


@every_kind
@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0), (2, 3)])
def test_nothing_to_read(kind, batch, steps):
    inputs = random_inputs(kind, batch, steps)
    readings = stack(*inputs, padding_mask=torch.ones(batch, steps, dtype=torch.bool))
    assert readings.shape == (*inputs[0].shape[:-1], 4)
    assert not any(part.any() for part in with_gradients(readings, inputs))


@every_kind
@every_backend
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_inputs_lose_only_their_final_rounding(kind, backend, dtype):
    narrow = random_inputs(kind, 2, 14, spread=6.0, dtype=dtype)
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    ours = with_gradients(stack(*narrow, backend=backend), narrow)
    assert {tensor.dtype for tensor in ours} == {dtype}
    assert_same(ours, with_gradients(stack(*wide, backend=backend), wide), 2 * torch.finfo(dtype).eps)


@every_kind
@every_backend
def test_autocast_changes_nothing(kind, backend):
    inputs = random_inputs(kind, 2, 9, dtype=torch.float32)
    with torch.autocast(inputs[0].device.type, torch.bfloat16):
        readings = stack(*inputs, backend=backend)
    assert_same(with_gradients(readings, inputs), with_gradients(stack(*inputs, backend=backend), inputs), 0)


@pytest.mark.parametrize("backend", FAST)
def test_only_sequences_that_lose_range_are_redone(backend):
    inputs = comeback([10, 1200, 100, 400, 900, 5000])
    mask = torch.arange(24) >= torch.tensor([24, 22, 24, 23, 12, 21])[:, None]  # the fifth ends before it catches up
    guard.counts.clear()
    ours = with_gradients(stack(*inputs, padding_mask=mask, backend=backend), inputs)
    assert guard.counts == {"sequences": 6, "checked": 2, "redone": 2}
    assert_same(ours, with_gradients(stack(*inputs, padding_mask=mask, backend="reference"), inputs))
    assert ours[0][1, 21, 1].abs().sum() > 1e6 * ours[0][1, 21, 0].abs().sum()


@pytest.mark.short
@pytest.mark.parametrize("backend", FAST)
def test_a_short_comeback(backend):
    inputs, mask = comeback([10, 1200, 900], 6), torch.arange(6) >= torch.tensor([[5], [6], [3]])
    guard.counts.clear()
    ours = with_gradients(stack(*inputs, padding_mask=mask, backend=backend), inputs)
    assert guard.counts["redone"] == 1
    assert_same(ours, with_gradients(stack(*inputs, padding_mask=mask, backend="reference"), inputs))


@pytest.mark.parametrize("backend", FAST)
def test_large_but_harmless_weights_need_no_log_space(backend):
    inputs = random_inputs("nondeterministic", 2, 40, 2, 2, spread=60.0)
    guard.counts.clear()
    ours = with_gradients(stack(*inputs, backend=backend), inputs)
    assert (guard.counts["checked"], guard.counts["redone"]) == (2, 0)
    assert_same(ours, with_gradients(stack(*inputs, backend="reference"), inputs))


@every_backend
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.short
def test_a_step_with_no_answer_gives_nan_in_its_own_sequence_alone(backend, value):
    actions, *rest = random_inputs("nondeterministic", 2, 6)
    broken = actions.detach().clone()
    broken[0, 3] = value
    ours, sound = stack(broken, *rest, backend=backend), stack(actions, *rest, backend=backend)
    assert ours[0, 3:].isnan().all()
    assert_same([ours[0, :3], ours[1]], [sound[0, :3], sound[1]])


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("seed", [30, 54, 64])
def test_weights_at_the_edge_of_the_range(backend, seed):
    torch.manual_seed(seed)
    inputs = random_inputs("nondeterministic", 256, 10, 2, 2, spread=200.0)
    assert_same(*(with_gradients(stack(*inputs, backend=name), inputs) for name in (backend, "reference")))


@every_backend
def test_the_weight_of_an_impossible_action_changes_nothing(backend):
    actions, *rest = random_inputs("nondeterministic", 1, 6)
    changed = actions.detach().clone()
    changed[0, 0, 0, 0, -1] = 1e30  # popping the bottom
    assert_same([stack(changed, *rest, backend=backend)], [stack(actions, *rest, backend=backend)])


@every_backend
@pytest.mark.parametrize(("dtype", "nats", "behind"), [(torch.float32, 88, 88), (torch.float64, 200, 760)])
@pytest.mark.short
def test_a_tiny_weight_on_a_huge_value_counts(backend, dtype, nats, behind):
    """Only state 1 has the value on top. It starts far behind, and then closes to exp(-nats)."""
    actions = torch.full((1, 2, 2, 1, 6), -torch.inf, dtype=dtype)
    actions[0, 0, 0, 0, 1], actions[0, 0, 0, 0, 2] = -behind, 0
    actions[0, 1, 1, 0, 3], actions[0, 1, 0, 0, 2] = behind - nats, 0
    values = torch.tensor([[[math.exp(nats)], [0]]], dtype=dtype)
    readings = stack(actions, values, values.new_zeros(1), backend=backend)
    assert readings.dtype == dtype and readings[0, 1].flatten().tolist() == pytest.approx([0, 1])


def new_state(inputs, backend):
    bottom = inputs[2].expand(len(inputs[0]), -1) if len(inputs) == 3 else None
    return StackState(bottom, backend)


STEPPED = {
    "superposition": lambda: random_inputs("superposition", 3, 24),
    "nondeterministic": lambda: random_inputs("nondeterministic", 3, 24),
    "comeback": lambda: comeback([900, 10, 3000]),
}


@every_backend
@pytest.mark.parametrize("case", STEPPED)
def test_steps_equal_the_whole_sequence_with_gradients(backend, case, poisoned_buffers):
    inputs = STEPPED[case]()
    state, sizes = new_state(inputs, backend), [1, 1, 3, *[1] * 15, 4]
    pieces = [
        state.advance(*piece)[0] for piece in zip(inputs[0].split(sizes, 1), inputs[1].split(sizes, 1), strict=True)
    ]
    whole = stack(*inputs, backend="reference").view(3, 24, -1, 4)
    for used in (len(pieces), len(pieces), 17):  # again, and then with no gradient for the last steps
        ours, expected = torch.cat(pieces[:used], dim=1), whole[:, : sum(sizes[:used])]
        results = [
            [part, *torch.autograd.grad(part.sin().sum(), inputs, retain_graph=True)] for part in (ours, expected)
        ]
        assert_same(*results)


@every_backend
@pytest.mark.parametrize("case", STEPPED)
@torch.no_grad()
def test_reordered_stacks_continue_their_ancestors(backend, case):
    actions, values, *bottom = inputs = STEPPED[case]()
    state, sources = new_state(inputs, backend), torch.arange(3)
    pushed = values[:, :0]
    for step in range(24):
        new = torch.randn(len(sources), 1, 4, dtype=torch.float64)
        pushed = torch.cat([pushed, new], dim=1)
        ours = state.advance(actions[sources, step : step + 1], new)[0]
        if step % 4 == 3:
            expected = stack(actions[sources, : step + 1], pushed, *bottom, backend="reference")[:, -1]
            assert_same([ours.view_as(expected)], [expected])
        order = torch.cat([torch.randperm(len(sources)), torch.tensor([0])])[: 6 if step < 20 else 2]
        state.reorder(order)
        sources, pushed = sources[order], pushed[order]


@pytest.mark.short
@every_kind
@pytest.mark.parametrize("backend", FAST)
@torch.no_grad()
def test_a_short_reordering(kind, backend):
    actions, values, *bottom = inputs = random_inputs(kind, 2, 5)
    state, order = new_state(inputs, backend), torch.tensor([1, 1, 0])
    state.advance(actions[:, :3], values[:, :3])
    state.reorder(order)
    ours = state.advance(actions[order, 3:], values[order, 3:])[0]
    assert_same([ours], [stack(actions, values, *bottom, backend="reference")[order, 3:].view_as(ours)])


def test_the_back_ends_refuse_what_they_cannot_differentiate():
    inputs = random_inputs("nondeterministic", 2, 3)
    state = new_state(inputs, "auto")
    readings = state.advance(*inputs[:2])[0]
    with pytest.raises(RuntimeError, match="no_grad"):
        state.reorder(torch.tensor([1, 0]))
    [gradient] = torch.autograd.grad(readings.square().sum(), inputs[:1], create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.square().sum().backward()


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 4), (2, 3, 5)], {}, r"must be \[B, n, 3\]"),
        ([(2, 3, 3), (2, 4, 5)], {}, r"values is \[2, 4, 5\]"),
        ([(2, 3, 2, 2, 9), (2, 3, 5), (5,)], {}, r"2QG \+ Q"),
        ([(2, 3, 2, 2, 10), (2, 3, 5), (4,)], {}, r"bottom is \[4\]"),
        ([(2, 3, 3), (2, 3, 5)], {"padding_mask": torch.ones(2, 3)}, "bool tensor"),
        ([(2, 3, 3), (2, 3, 5)], {"backend": "nmba"}, "numba"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    with pytest.raises(UserError, match=message):
        stack(*map(torch.zeros, shapes), **options)
