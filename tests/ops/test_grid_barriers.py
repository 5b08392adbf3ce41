"""Kernels whose programs meet at barriers: the persistent scan and the spread stack, with several programs."""

import sys

import numpy as np
import pytest
import torch

from cas_lstm_plugins.ops import nondeterministic_stack
from cas_lstm_plugins.ops.fast_paths import LaunchError

pytest.importorskip("triton")
from cas_lstm_plugins.ops.recurrent.triton_backend import persistent_kernels
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent import Case
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import LayerShape
from cas_lstm_plugins.ops.stack.nondeterministic import triton_backend

pytestmark = [pytest.mark.short, pytest.mark.parametrize("backend", ["triton"])]
CPU = torch.device("cpu")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture
def launches(device, monkeypatch, poisoned_buffers):
    """The number of programs in each launch that ran as processes."""
    if device.type != "cpu":
        pytest.skip("on a GPU, every other test has several programs")
    from tests.helpers.program_processes import use_processes

    return use_processes(monkeypatch, processors=3)


@pytest.fixture
def small_tiles(monkeypatch):
    """With small tiles, so that every program has some, and a cell changes hands between phases."""
    constants = triton_backend.constants
    monkeypatch.setattr(triton_backend, "constants", lambda *sizes: constants(*sizes) | {"SPAN": 8, "ELEMENTS": 1})
    triton_backend.SPREAD_STACK.reset()
    yield
    triton_backend.SPREAD_STACK.reset()


def scan_error(inputs=70, hidden=66, gates=5, rounds=3, sequences=6):
    shape = LayerShape(inputs, hidden, gates, rounds, rank=5, capped=True, dtype=torch.float32, tf32=False)
    return Case(shape, sequences, packed=True, fallback="triton", device=CPU).check().error("persistent", CPU)


def stack_error(lengths=(4,), members=3):
    actions = torch.randn(len(lengths), lengths[0], 2, 2, 10, dtype=torch.float64, requires_grad=True)
    outcomes = []
    for chart in (
        triton_backend.TritonNondeterministic(members=members),
        triton_backend.TritonNondeterministic(members=1),
    ):
        weights = chart.advance(actions, lengths)
        outcomes.append(torch.cat([weights.flatten(), torch.autograd.grad(weights.sin().sum(), actions)[0].flatten()]))
    return (outcomes[0] - outcomes[1]).abs().max().item()


def remove_barrier(monkeypatch, module, name, function, place):
    """Skip one of the calls of the barrier `name` in the source of `function`. They count in the order first met."""
    barrier = getattr(module, name)
    lines = []

    def all_but_one(*arguments):
        caller = sys._getframe(1)
        if caller.f_code.co_name == function and caller.f_lineno not in lines:
            lines.append(caller.f_lineno)
        if lines[place : place + 1] != [caller.f_lineno]:
            barrier(*arguments)

    monkeypatch.setattr(module, name, all_but_one)


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"inputs": 5, "hidden": 40, "gates": 4, "rounds": 0},
        slow({"inputs": 130, "hidden": 20, "gates": 4, "rounds": 2, "sequences": 70}),
        slow({"inputs": 9, "hidden": 130, "rounds": 1, "sequences": 18}),
        slow({"inputs": 5, "hidden": 40, "rounds": 0, "sequences": 70}),
    ],
    ids=str,
)
def test_the_scan_agrees_with_the_loop(backend, launches, sizes):
    assert scan_error(**sizes) < 1e-5
    assert launches == [3, 3]


@pytest.mark.parametrize(
    ("kernel", "place"),
    [("forward", 1), slow("forward", 0), slow("forward", 2), *(slow("backward", place) for place in range(3))],
)
def test_the_scan_needs_each_barrier(backend, launches, monkeypatch, kernel, place):
    remove_barrier(monkeypatch, persistent_kernels, "grid_barrier", kernel, place)
    assert not scan_error() < 1e-3


@pytest.mark.parametrize(("lengths", "members"), [((4,), 3), slow((11, 3), 2)])
def test_the_spread_stack_agrees_with_one_program(backend, launches, small_tiles, lengths, members):
    assert stack_error(lengths, members) < 1e-13
    assert launches == [len(lengths) * members] * 2


@pytest.mark.parametrize(
    ("kernel", "place"),
    [("forward", 1), slow("forward", 0), slow("forward", 2), *(slow("backward", place) for place in range(3))],
)
def test_the_spread_stack_needs_each_barrier(backend, launches, small_tiles, monkeypatch, kernel, place):
    remove_barrier(monkeypatch, triton_backend, "_team_barrier", kernel, place)
    assert not stack_error(lengths=(5,), members=2) < 1e-9


def test_programs_that_would_hang_are_reported(backend, launches, small_tiles, monkeypatch):
    barrier = triton_backend.grid_barrier
    monkeypatch.setattr(triton_backend, "grid_barrier", lambda arrivals, members: barrier(arrivals, members + 1))
    with pytest.raises(LaunchError, match="for ever"):
        stack_error()


@pytest.mark.parametrize("name", ["n003_q2g3_std1", slow("n008_q2g3_std20"), slow("n007_q2g2_std1")])
def test_the_spread_stack_matches_the_authors_vectors(backend, shared, launches, small_tiles, monkeypatch, name):
    monkeypatch.setattr(triton_backend, "_team_size", lambda actions, steps: 2)
    arrays = {key: torch.tensor(array) for key, array in np.load(shared / "vectors" / f"dvpda_{name}.npz").items()}
    keys = ["actions", "log_pushed", "log_bottom"]
    actions, log_pushed, log_bottom = inputs = [arrays[key].double().requires_grad_() for key in keys]
    monkeypatch.setattr("cas_lstm_plugins.ops.backends.fault", lambda *_: None)  # long, and tested elsewhere
    readings = nondeterministic_stack(actions, log_pushed.exp(), log_bottom.exp(), backend=backend)
    gradients = torch.autograd.grad(readings, inputs, arrays["grad_readings"].double())
    expected = [arrays["readings"], *(arrays[f"grad_{key}"] for key in keys)]
    torch.testing.assert_close([readings, *gradients], expected, rtol=1e-9, atol=1e-9)
    assert launches


def test_a_small_batch_is_spread_once_the_check_has_passed(backend, launches, small_tiles, monkeypatch, caplog):
    monkeypatch.setattr("cas_lstm_plugins.ops.backends.processors", lambda device: 4)
    caplog.set_level("INFO")

    def programs(batch):
        launches.clear()
        triton_backend.TritonNondeterministic().advance(torch.randn(batch, 3, 1, 3, 7))
        return list(launches)

    assert programs(1) == [4, 4, 4]  # the first two are the check's
    assert "spread-stack runs for a nondeterministic stack of 1 states and 3 symbols" in caplog.text
    assert programs(2) == [4]
    assert programs(3) == []
    monkeypatch.setenv("CAS_DISABLE", "spread-stack")
    assert programs(1) == []


@pytest.mark.parametrize("approved", [False, True], ids=["in the check", "later"])
def test_a_stack_that_cannot_be_spread_takes_one_program(backend, small_tiles, monkeypatch, caplog, approved):
    from cas_lstm_plugins.ops.fast_paths import Comparison
    from cas_lstm_plugins.ops.launching import Kernel

    launch = Kernel.__call__

    def refuse_cooperative(kernel, *arguments, **constants):
        if constants.get("launch_cooperative_grid"):
            raise RuntimeError("too many blocks in cooperative launch")
        launch(kernel, *arguments, **constants)

    monkeypatch.setattr(Kernel, "__call__", refuse_cooperative)
    monkeypatch.setattr("cas_lstm_plugins.ops.backends.processors", lambda device: 4)
    if approved:
        monkeypatch.setattr(triton_backend.SpreadCase, "compare", lambda case: Comparison(error=0, tolerance=1))
    actions = torch.randn(1, 2, 1, 2, 5)
    expected = triton_backend.TritonNondeterministic(members=1).advance(actions)
    for _ in range(2):
        assert torch.equal(triton_backend.TritonNondeterministic().advance(actions), expected)
    assert len(caplog.records) == 1 and "too many blocks" in caplog.text
