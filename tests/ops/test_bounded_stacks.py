"""The windowed nondeterministic stack, and the superposition stack of bounded depth."""

import gc
import math

import numpy as np
import pytest
import torch

from cas_lstm_plugins import UserError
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

pytestmark = pytest.mark.usefixtures("device")
every_backend = pytest.mark.parametrize("backend", BACKENDS)
fast_backends = pytest.mark.parametrize("backend", ["triton", "numba", "torch"])
every_kind = pytest.mark.parametrize("kind", KINDS)


def short(*case):
    return pytest.param(*case, marks=pytest.mark.short)


def new_state(inputs, backend, bound, saved=None):
    bottom = inputs[2].expand(len(inputs[0]), -1) if len(inputs) == 3 else None
    return StackState(bottom, backend, bound, saved)


def held_bytes(root):
    """The size of all the tensors that an object keeps alive."""
    storages, seen, waiting = {}, set(), [root]
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, torch.Tensor):
            storages[thing.untyped_storage().data_ptr()] = thing.untyped_storage().nbytes()
        elif id(thing) not in seen and not callable(thing):
            seen.add(id(thing))
            waiting += gc.get_referents(thing)
    return sum(storages.values())


@every_backend
@pytest.mark.parametrize(
    ("states", "symbols", "steps", "window"),
    [short(1, 1, 7, 4), short(1, 1, 3, 1), (1, 1, 7, 5), (1, 2, 5, 3), (1, 2, 4, 2), (2, 1, 5, 3), (2, 2, 3, 3)],
)
@pytest.mark.parametrize(("spread", "forbidden"), [(1.0, 0.0), (3.0, 0.3), (1000.0, 0.0)])
def test_the_windowed_stack_equals_the_sum_over_its_runs(backend, states, symbols, steps, window, spread, forbidden):
    inputs = random_inputs("nondeterministic", 1, steps, states, symbols, 2, spread)
    banned = torch.rand(inputs[0].shape) < forbidden
    banned[..., 0] = False  # some run always goes on
    inputs[0] = inputs[0].detach().masked_fill(banned, -torch.inf).requires_grad_()
    expected = with_gradients(enumerate_runs(inputs[0][0], inputs[1][0], inputs[2], window)[None], inputs)
    assert_same(with_gradients(stack(*inputs, bound=window, backend=backend), inputs), expected)


@every_backend
@pytest.mark.parametrize("depth", [1, short(2), 3])
def test_the_stack_of_bounded_depth_equals_the_sum_over_its_runs(backend, depth):
    logits = torch.randn(1, 6, 3, dtype=torch.float64, requires_grad=True)
    values = torch.randn(1, 6, 2, dtype=torch.float64, requires_grad=True)
    expected = enumerate_superposition(logits.softmax(2)[0], values[0], depth)[None]
    ours = stack(logits.softmax(2), values, bound=depth, backend=backend)
    assert_same(with_gradients(ours, [logits, values]), with_gradients(expected, [logits, values]))


@every_backend
def test_the_authors_vectors(shared, backend):
    paths = list(shared.glob("vectors/windowed/*.npz"))
    assert len(paths) >= 4
    for path in paths:
        arrays = {name: torch.tensor(array) for name, array in np.load(path).items()}
        actions = torch.cat([arrays[f"log_{kind}"].flatten(3) for kind in ("push", "replace", "pop")], dim=3)
        inputs = [actions[None], arrays["log_pushed"].exp()[None], arrays["log_bottom"].exp()]
        inputs = [tensor.requires_grad_() for tensor in inputs]
        ours, expected = (
            with_gradients(stack(*inputs, bound=int(arrays["window"]), backend=name), inputs)
            for name in (backend, "reference")
        )
        assert_same(ours, [arrays["readings"][None], *expected[1:]], 1e-12)


@fast_backends
@pytest.mark.parametrize(
    ("case", "bound"),
    [
        (("superposition", 3, 70, 1, 1, 19), 35),
        (("superposition", 2, 64, 1, 1, 1), 5),
        (("nondeterministic", 3, 26, 3, 3), 11),
        (("nondeterministic", 2, 9, 4, 5), 4),
    ],
)
def test_fast_back_ends_equal_the_reference(backend, case, bound, poisoned_buffers):
    inputs = random_inputs(*case)
    ours, expected = (
        with_gradients(torch.cat(stack(*inputs, bound=bound, return_weights=True, backend=name), dim=-1), inputs)
        for name in (backend, "reference")
    )
    assert_same(ours, expected)


@every_backend
@pytest.mark.parametrize(("kind", "enough"), [("nondeterministic", 8), ("superposition", 7)])
def test_a_bound_that_holds_the_whole_sequence_changes_nothing(backend, kind, enough):
    inputs = random_inputs(kind, 2, 7)
    readings, weights = stack(*inputs, return_weights=True, backend="reference")
    expected = with_gradients(readings, inputs)
    for bound in (enough, 20):
        ours, band = stack(*inputs, bound=bound, return_weights=True, backend=backend)
        assert_same(with_gradients(ours, inputs), expected)
        if kind == "superposition":
            assert_same([band], [weights])
        else:  # the band of step t ends with that step's element
            assert band.size(-1) == bound
            assert_same([band[:, 3, ..., -5:], band[:, 6, ..., -8:]], [weights[:, 3, ..., :5], weights[:, 6]])


@every_kind
def test_a_long_sequence_goes_in_chunks_to_the_same_result(kind, monkeypatch):
    inputs = random_inputs(kind, 2, 11)
    mask = torch.rand(2, 11) < 0.3

    def run():
        parts = stack(*inputs, bound=4, padding_mask=mask, return_weights=True)
        return with_gradients(torch.cat(parts, dim=-1), inputs)

    at_once = run()
    monkeypatch.setattr("cas_lstm_plugins.ops.stack.sequence._CHUNK", 3)
    assert_same(run(), at_once)


def test_a_window_of_n_is_not_enough():
    inputs = random_inputs("nondeterministic", 1, 4)
    assert not torch.allclose(stack(*inputs, bound=4), stack(*inputs))


@every_kind
@every_backend
@pytest.mark.parametrize("steps", [short(6), 15])
def test_padding_anywhere_uses_none_of_the_bound(kind, backend, steps, poisoned_buffers):
    mask = torch.zeros(4, steps, dtype=torch.bool)
    mask[0, :2] = mask[1, 1::3] = mask[2] = True
    inputs = random_inputs(kind, 4, steps, 1, 2)
    spoilt = [tensor.masked_fill(mask.view(4, steps, *[1] * (tensor.dim() - 2)), torch.nan) for tensor in inputs[:2]]
    readings, weights = stack(*spoilt, *inputs[2:], bound=3, padding_mask=mask, return_weights=True, backend=backend)
    expected = torch.zeros_like(readings)
    for row, real in enumerate(~mask):
        alone = (tensor[row : row + 1, real] for tensor in inputs[:2])
        expected[row, real] = stack(*alone, *inputs[2:], bound=3, backend="reference")[0]
    assert not weights[mask].any() and weights[~mask].flatten(1).any(1).all()
    assert_same(with_gradients(readings, inputs), with_gradients(expected, inputs))


CASES = {
    "superposition": lambda: random_inputs("superposition", 3, 24),
    "nondeterministic": lambda: random_inputs("nondeterministic", 3, 24),
    "comeback": lambda: comeback([900, 10, 3000]),
}
every_case = pytest.mark.parametrize("case", CASES)


@every_backend
@every_case
def test_chunks_equal_the_whole_sequence_with_gradients_and_padding(backend, case, poisoned_buffers):
    inputs = CASES[case]()
    mask = torch.zeros(3, 24, dtype=torch.bool)
    mask[1, :3] = mask[1, 9:15:2] = mask[2, 20] = True
    state = new_state(inputs, backend, 5)
    sizes = [1, 1, 7, *[1] * 11, 4]
    chunks = zip(inputs[0].split(sizes, 1), inputs[1].split(sizes, 1), mask.split(sizes, 1), strict=True)
    pieces = [state.advance(actions, values, padding_mask=part)[0] for actions, values, part in chunks]
    whole = stack(*inputs, bound=5, padding_mask=mask, backend="reference").view(3, 24, -1, 4)
    for used in (len(pieces), 11):  # and then with no gradient for the last steps
        ours, expected = (
            [part, *torch.autograd.grad(part.sin().sum(), inputs, retain_graph=True)]
            for part in (torch.cat(pieces[:used], dim=1), whole[:, : sum(sizes[:used])])
        )
        assert_same(ours, expected)


@fast_backends
@every_case
def test_steps_with_and_without_gradients_can_alternate(backend, case):
    inputs = CASES[case]()
    results = []
    for name in (backend, "reference"):
        state = new_state(inputs, name, 5)
        pieces = []
        for number, chunk in enumerate(zip(inputs[0].split(6, 1), inputs[1].split(6, 1), strict=True)):
            with torch.set_grad_enabled(number != 1):
                pieces.append(state.advance(*chunk)[0])
        results.append(with_gradients(torch.cat(pieces, dim=1), inputs))
    assert_same(*results)


@every_backend
@every_case
@torch.no_grad()
def test_reordered_stacks_continue_their_ancestors(backend, case):
    actions, values, *_ = inputs = CASES[case]()
    expected = stack(*inputs, bound=5, backend="reference").view(3, 24, -1, 4)
    state = new_state(inputs, backend, 5)
    sources = torch.arange(3)
    for step in range(0, 24, 2):
        chunk = slice(step, step + 2)
        assert_same([state.advance(actions[sources, chunk], values[sources, chunk])[0]], [expected[sources, chunk]])
        order = torch.cat([torch.randperm(len(sources)), torch.tensor([0])])[: 5 if step < 18 else 2]
        state.reorder(order)
        sources = sources[order]


@every_backend
@every_case
def test_a_saved_state_goes_on_and_a_zeroed_row_starts_afresh(backend, case):
    actions, values, *bottom = inputs = CASES[case]()
    state = new_state(inputs, backend, 5)
    state.advance(actions[:, :13], values[:, :13])
    saved = state.save()
    assert not saved.requires_grad and (backend == "reference" or saved.isfinite().all())
    saved[1] = 0
    ours = new_state(inputs, backend, 5, saved).advance(actions[:, 13:], values[:, 13:])[0]
    constant_past = [torch.cat([tensor[:, :13].detach(), tensor[:, 13:]], dim=1) for tensor in (actions, values)]
    expected = stack(*constant_past, *(part.detach() for part in bottom), bound=5, backend="reference")[:, 13:].clone()
    expected[1] = stack(actions[1:2, 13:], values[1:2, 13:], *bottom, bound=5, backend="reference")[0]
    assert_same(with_gradients(ours, inputs), with_gradients(expected.view_as(ours), inputs))


@every_kind
@every_backend
@torch.no_grad()
def test_the_state_does_not_grow(kind, backend):
    actions, values, *_ = inputs = random_inputs(kind, 2, 30, 1, 2)
    state = new_state(inputs, backend, 4)
    sizes = []
    for step in range(30):
        state.advance(actions[:, step : step + 1], values[:, step : step + 1])
        sizes.append(held_bytes(state))
    assert len(set(sizes)) == 1 and sizes[0] > 0


@fast_backends
@pytest.mark.parametrize("steps", [short(8), 60])
def test_a_run_that_comes_back_long_after_the_window_is_not_lost(backend, steps):
    inputs = comeback([10, 1200, 200], steps)
    guard.counts.clear()
    ours = with_gradients(stack(*inputs, bound=3, backend=backend), inputs)
    assert guard.counts == {"sequences": 3, "redone": 1}
    assert_same(ours, with_gradients(stack(*inputs, bound=3, backend="reference"), inputs))
    assert ours[0][1, -1, 1].abs().sum() > 1e6 * ours[0][1, -1, 0].abs().sum()


@fast_backends
def test_a_run_that_is_lost_inside_the_window_while_alpha_is_sound_is_not_lost(backend):
    """Replacing costs 900 nats at step 2, and so the bottom is hardly ever on top. Step 4 then pays for popping."""
    actions = torch.zeros(1, 5, 1, 1, 3, dtype=torch.float64)
    actions[0, :, 0, 0] = torch.tensor([[0, 0, 0], [0, -900, -900], [0, -900, -900], [0, 0, 900], [0, 0, 1800]])
    inputs = [actions.requires_grad_(), *random_inputs("nondeterministic", 1, 5)[1:]]
    expected = enumerate_runs(inputs[0][0], inputs[1][0], inputs[2], 5)[None]
    assert_same(with_gradients(stack(*inputs, bound=5, backend=backend), inputs), with_gradients(expected, inputs))


@fast_backends
@pytest.mark.parametrize("spread", [60.0, 200.0])
def test_weights_at_the_edge_of_the_range(backend, spread):
    inputs = random_inputs("nondeterministic", 128, 14, 2, 2, spread=spread)
    assert_same(*(with_gradients(stack(*inputs, bound=6, backend=name), inputs) for name in (backend, "reference")))


@pytest.mark.parametrize("backend", ["numba", "triton"])
def test_long_text_with_large_weights_needs_no_log_space(backend):
    inputs = random_inputs("nondeterministic", 2, 3000, 2, 2, spread=10.0, dtype=torch.float32)
    guard.counts.clear()
    assert all(part.isfinite().all() for part in with_gradients(stack(*inputs, bound=16, backend=backend), inputs))
    assert guard.counts["sequences"] == 2 and not guard.counts["redone"]


@pytest.mark.parametrize("backend", ["numba", "torch"])
@torch.no_grad()
def test_decoding_leaves_log_space_when_it_can(backend, monkeypatch):
    actions, values, _ = inputs = random_inputs("nondeterministic", 1, 16, 2, 1)
    actions[0, 4, :, :, 1::2] -= 900  # for one step, state 1 is all but out of reach
    expected = stack(*inputs, bound=4, backend="reference").view(1, 16, 2, 4)
    guard.counts.clear()
    state = new_state(inputs, backend, 4)
    for step in range(16):
        if step == 12:
            monkeypatch.setattr("cas_lstm_plugins.ops.stack.windowed.torch_backend.LogWindowed.advance", None)
        chunk = slice(step, step + 1)
        assert_same([state.advance(actions[:, chunk], values[:, chunk])[0]], [expected[:, chunk]])
    assert guard.counts["redone"] == 1


@every_backend
@pytest.mark.parametrize("value", [-torch.inf, torch.inf, torch.nan])
def test_a_step_with_no_answer_gives_nan_from_then_on_in_its_own_sequence_alone(backend, value):
    actions, *rest = random_inputs("nondeterministic", 2, 9)
    broken = actions.detach().clone()
    broken[0, 3] = value
    ours, sound = (stack(given, *rest, bound=3, backend=backend) for given in (broken, actions))
    assert ours[0, 3:].isnan().all()
    assert_same([ours[0, :3], ours[1]], [sound[0, :3], sound[1]])


@every_backend
@pytest.mark.parametrize(("dtype", "nats", "behind"), [(torch.float32, 88, 88), (torch.float64, 200, 760)])
def test_a_tiny_weight_on_a_huge_value_counts(backend, dtype, nats, behind):
    """Only state 1 has the value on top. It starts far behind, and then closes to exp(-nats)."""
    actions = torch.full((1, 2, 2, 1, 6), -torch.inf, dtype=dtype)
    actions[0, 0, 0, 0, 1] = -behind
    actions[0, 1, 1, 0, 3] = behind - nats
    actions[0, :, 0, 0, 2] = 0
    values = torch.tensor([[[math.exp(nats)], [0]]], dtype=dtype)
    readings = stack(actions, values, values.new_zeros(1), bound=3, backend=backend)
    assert readings.dtype == dtype and readings[0, 1].flatten().tolist() == pytest.approx([0, 1])


@every_kind
@fast_backends
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_narrow_inputs_lose_only_their_final_rounding_even_under_autocast(kind, backend, dtype):
    narrow = random_inputs(kind, 2, 12, spread=6.0, dtype=dtype)
    wide = [tensor.detach().double().requires_grad_() for tensor in narrow]
    with torch.autocast(narrow[0].device.type, torch.bfloat16):
        ours = with_gradients(stack(*narrow, bound=4, backend=backend), narrow)
    assert {tensor.dtype for tensor in ours} == {dtype}
    assert_same(ours, with_gradients(stack(*wide, bound=4, backend=backend), wide), 2 * torch.finfo(dtype).eps)


@pytest.mark.parametrize(("gap", "is_doubtful"), [(10, False), (1200, True)])
def test_the_range_check_can_be_put_off(gap, is_doubtful):
    before = guard.counts.copy()
    with guard.deferred_range_checks() as checks:
        stack(*comeback([10, gap], 8), bound=3, backend="torch")
    assert (bool(checks.any_doubtful()), checks.sequences, guard.counts) == (is_doubtful, 2, before)


@every_kind
@pytest.mark.parametrize(("batch", "steps"), [(0, 3), (2, 0)])
def test_nothing_to_read(kind, batch, steps):
    inputs = random_inputs(kind, batch, steps)
    readings, weights = stack(*inputs, bound=5, return_weights=True)
    assert readings.shape == (*inputs[0].shape[:-1], 4)
    assert weights.size(-1) == (5 if kind == "nondeterministic" else steps)


@every_kind
@pytest.mark.parametrize("bound", [0, -1, 2.5, True])
def test_a_bad_bound_is_named(kind, bound):
    with pytest.raises(UserError, match=f"(window|depth) is {bound}; it must be an integer"):
        stack(*random_inputs(kind, 1, 2), bound=bound)
