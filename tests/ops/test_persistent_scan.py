"""The persistent scan: its results, its launches, and when it steps aside."""

import collections
from unittest import mock

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from cas_lstm_plugins.nn import CASLSTM, MogrifierLSTM
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.fast_paths import Comparison
from cas_lstm_plugins.ops.recurrent import LayerWeights, Round
from tests.helpers.gpu_mocks import H100, T4, pretend_gpus
from tests.helpers.random_layer import RandomLayer

pytest.importorskip("triton")
from cas_lstm_plugins.ops.recurrent.triton_backend import persistent
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import LayerShape, layer_shape, make_plan

pytestmark = [pytest.mark.short, pytest.mark.parametrize("backend", ["triton"]), pytest.mark.usefixtures("device")]


@pytest.fixture(autouse=True)
def _forget_verdicts(monkeypatch):
    monkeypatch.delenv("CAS_DISABLE", raising=False)
    persistent.PERSISTENT_SCAN.reset()
    yield
    persistent.PERSISTENT_SCAN.reset()


@pytest.fixture
def unchecked(monkeypatch):
    """The persistent scan runs with no first-use check, which could hide a fault by falling back."""
    monkeypatch.setattr(persistent.Case, "compare", lambda case: Comparison(error=0, tolerance=1))


@pytest.fixture
def launched(monkeypatch):
    """The names of the persistent kernels, as they are launched."""
    from cas_lstm_plugins.ops.launching import Kernel

    launch = Kernel.__call__
    names = []

    def record(kernel, *arguments, **constants):
        launch(kernel, *arguments, **constants)
        if "PLAN" in constants:
            names.append(kernel.function.fn.__name__)

    monkeypatch.setattr(Kernel, "__call__", record)
    return names


@pytest.mark.usefixtures("poisoned_buffers", "unchecked")
@pytest.mark.parametrize(
    ("sizes", "m", "d", "rounds", "rank", "cell_aware"),
    [
        ([3, 3], 9, 37, 0, 0, False),
        ([19, 17, 2], 1, 1, 0, 0, True),
        ([1, 1], 7, 5, 1, 2, False),
        ([3, 1], 70, 37, 2, 20, False),
        ([19, 17, 2], 43, 70, 3, 9, True),
        pytest.param([5, 5, 4, 1], 300, 270, 6, 170, True, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients_match_the_reference(backend, launched, sizes, m, d, rounds, rank, cell_aware):
    layer = RandomLayer(sizes, m, d, rounds, rank, capped=rounds != 2, cell_aware=cell_aware, masked=d != 37)
    layer.check(layer.scan, backend, torch.float32)
    assert launched == ["forward", "backward"]


@pytest.mark.parametrize("count", [*(pytest.param(count, marks=pytest.mark.slow) for count in (1, 4)), 5])
def test_vectors_of_a_public_port_with_each_matrix_as_a_product(backend, shared, unchecked, launched, count):
    arrays = np.load(shared / "vectors" / f"mogrifier_layer_r{count}.npz")
    vectors = {key: torch.tensor(arrays[key], dtype=torch.float32) for key in arrays.files}
    steps, batch, d = vectors["h"].shape
    w_input, w_hidden, bias = (torch.cat([vectors[f"{name}_{gate}"] for gate in "ifjo"]).t() for name in "WUb")
    rank = max(len(w_input), d)
    rounds = []
    for z in range(1, count + 1):
        matrix = vectors[f"M_{z}"].t()
        identity = torch.eye(len(matrix), rank)
        rounds.append(Round((identity, identity.t() @ matrix), vectors[f"b_{z}"]))
    weights = LayerWeights(w_input, w_hidden, bias, None, rounds=tuple(rounds))
    x = vectors["x"].flatten(0, 1).requires_grad_()
    zero = torch.zeros(batch, d)
    h, c = recurrent.scan(x, None, (zero, zero), weights, [batch] * steps, backend)
    (d_x,) = torch.autograd.grad(h, x, vectors["grad_h"].flatten(0, 1))
    for actual, key in ((h, "h"), (c[-batch:], "c_last"), (d_x, "grad_x")):
        assert_close(actual, vectors[key].view_as(actual), rtol=2e-5, atol=2e-5)
    assert launched == ["forward", "backward"]


@pytest.mark.parametrize(("dtype", "rounds"), [(torch.bfloat16, 2), (torch.float16, 0)])
def test_autocast_narrows_only_the_products(backend, device, unchecked, launched, dtype, rounds):
    layer = RandomLayer([3, 2], 7, 5, rounds, 2, capped=False, cell_aware=True)
    inputs = layer.leaves(torch.float32)
    expected = layer.scan("reference", *inputs)
    with torch.autocast(device.type, dtype):
        actual = layer.scan(backend, *inputs)
    actual += torch.autograd.grad(torch.cat(actual).sin().sum(), inputs)
    expected += torch.autograd.grad(torch.cat(expected).sin().sum(), inputs)
    for narrow, wide in zip(actual, expected, strict=True):
        assert narrow.dtype == torch.float32
        assert 0 < (narrow - wide).norm() <= 6 * torch.finfo(dtype).eps * wide.norm()
    assert launched == ["forward", "backward"]


def test_products_follow_torchs_tf32_switch(backend):
    weights = LayerWeights(torch.zeros(3, 8), torch.zeros(2, 8), torch.zeros(8), None)
    try:
        for allowed, precision in ((False, "tf32x3"), (True, "tf32")):
            torch.backends.cuda.matmul.allow_tf32 = allowed
            assert make_plan(layer_shape(torch.zeros(1, 3), weights), 16, 132).precision == precision
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(("dropped_bits", "expected"), [(0.75, 1 + 2**-10), (0.25, 1.0), (torch.nan, torch.nan)])
def test_tf32_products_round_to_the_nearest(backend, dropped_bits, expected):
    shape = LayerShape(1, 1, gates=4, rounds=0, rank=0, capped=False, dtype=torch.float32, tf32=True)
    weights = LayerWeights(torch.zeros(1, 4), torch.ones(1, 4), torch.zeros(4), None)
    x = torch.zeros(1, 1)
    state = (x + 1 + dropped_bits * 2**-10, x)
    _, c = persistent.persistent_scan(x, None, state, weights, [1], None, shape)
    z = x + expected
    assert_close(c, z.sigmoid() * z.tanh(), rtol=1e-5, atol=0, equal_nan=True)


@pytest.mark.parametrize(("card", "tried"), [(T4, False), (H100, True)])
def test_it_is_not_tried_where_its_tiles_cannot_fit(backend, monkeypatch, card, tried):
    weights = LayerWeights(torch.zeros(3, 8), torch.zeros(2, 8), torch.zeros(8), None)
    pretend_gpus(monkeypatch, [card])
    x = mock.Mock(dtype=torch.float32, device=torch.device("cuda", 0))
    assert (layer_shape(x, weights) is not None) == tried


def test_a_narrow_input_is_not_padded_to_the_width_of_h(backend):
    shape = LayerShape(272, 1366, gates=4, rounds=6, rank=48, capped=True, dtype=torch.bfloat16, tf32=False)
    plan = make_plan(shape, 64, 132)
    assert (plan.x_width, plan.h_width, plan.rank) == (272, 1376, 48)


class OperationCount(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        self.counts[operation] += 1
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda backend: CASLSTM(3, 4, 2, cell="lstm", backend=backend),
        lambda backend: CASLSTM(3, 4, 2, backend=backend),
        lambda backend: MogrifierLSTM(3, 4, 2, rounds=5, rank=2, state_dropout=0.2, backend=backend),
    ],
    ids=["lstm", "cas", "mogrifier"],
)
def test_launches_do_not_grow_with_length(backend, unchecked, monkeypatch, make, packed):
    model = make(backend)
    recurrent.stepper(LayerWeights(torch.zeros(1, 4), torch.zeros(1, 4), torch.zeros(4), None), 1, 1, backend)  # checks
    launches = []
    monkeypatch.setattr("cas_lstm_plugins.ops.launching.Kernel.__call__", lambda *_, **__: launches.append(1))

    def count(steps):
        x = torch.randn(steps, 2, 3, requires_grad=True)
        given = torch.nn.utils.rnn.pack_padded_sequence(x.detach(), [steps, 2]) if packed else x
        launches.clear()
        model.zero_grad()
        with OperationCount() as operations:
            output = model(given)[0]
            (output.data if packed else output).sum().backward()
        return len(launches), operations.counts

    persistent._recent.clear()
    count(3)
    assert count(10) == count(70)
    assert len(launches) == 4


@pytest.mark.parametrize(
    ("variant", "rank", "dtype"),
    [
        ("zigzag", 0, torch.float32),
        ("no-zigzag", 2, torch.float32),
        ("mlstm", 0, torch.float32),
        ("zigzag", 2, torch.float64),
    ],
)
def test_other_layers_are_left_to_the_loop(backend, variant, rank, dtype):
    layer = RandomLayer([2], 3, 4, 2, rank, variant)
    x, _, _, _, *weights = layer.leaves(dtype)
    assert layer_shape(x, layer.weights(*weights)) is None


def test_it_is_checked_once_and_logged_and_can_be_turned_off(backend, launched, caplog, monkeypatch):
    seconds = iter([2, 1])  # so that a GPU finds it faster
    monkeypatch.setattr("cas_lstm_plugins.ops.fast_paths.best_seconds", lambda work, device: next(seconds))
    caplog.set_level("INFO")
    layer = RandomLayer([1, 1], 3, 4, 1, 2)

    def evaluate():
        launched.clear()
        with torch.inference_mode():
            layer.scan(backend, *layer.tensors)
        return list(launched)

    assert "backward" in evaluate()
    assert evaluate() == ["forward"]
    assert caplog.text.count("persistent-scan runs for an LSTM layer of 3 inputs and 4 units with 1 rounds") == 1
    monkeypatch.setenv("CAS_DISABLE", "replay,persistent-scan")
    assert evaluate() == []
    assert "turned off" in caplog.text


def cannot_compile(launch, kernel, *arguments, **constants):
    raise ValueError("at 3:4:\n  ^") from RuntimeError("ptxas failed")


def cannot_launch_backward(launch, kernel, *arguments, **constants):
    if kernel.function.fn.__name__ == "backward":
        raise RuntimeError("too many blocks in cooperative launch")
    launch(kernel, *arguments, **constants)


def wrong_gradient(launch, kernel, *arguments, **constants):
    launch(kernel, *arguments, **constants)
    if kernel.function.fn.__name__ == "backward":
        arguments[-1].h0.mul_(1.001)


@pytest.mark.parametrize(
    ("fault", "passed_before", "cause"),
    [
        (cannot_compile, False, "failed with RuntimeError: ptxas failed"),
        (cannot_launch_backward, False, "too many blocks"),
        (wrong_gradient, False, "disagreed with the step-by-step loop or cuDNN by 1.0e-03"),
        (cannot_compile, True, "ptxas failed"),
    ],
)
def test_a_fault_gives_one_warning_and_the_loop(backend, request, monkeypatch, caplog, fault, passed_before, cause):
    from cas_lstm_plugins.ops.launching import Kernel

    launch = Kernel.__call__

    def faulty(kernel, *arguments, **constants):
        if "PLAN" in constants:
            return fault(launch, kernel, *arguments, **constants)
        return launch(kernel, *arguments, **constants)

    if passed_before:
        request.getfixturevalue("unchecked")
    monkeypatch.setattr(Kernel, "__call__", faulty)
    for inputs in (3, 4):
        layer = RandomLayer([2], inputs, 4, 0, 0)
        layer.check(layer.scan, backend, torch.float32)
    assert len(caplog.records) == 1 and cause in caplog.text


def test_offsets_that_a_graph_reads_outlive_the_cache(backend, device, unchecked, launched, monkeypatch):
    monkeypatch.setattr(persistent, "_recent", {})
    monkeypatch.setattr(persistent, "_captured", {})
    layer = RandomLayer([2, 1], 3, 4, 0, 0)

    def run_while_capturing():
        launched.clear()
        with monkeypatch.context() as patch:
            patch.setattr(persistent, "is_capturing", lambda: True)
            patch.setattr(torch, "tensor", None)  # a copy from the host
            layer.scan(backend, *layer.tensors)
        return launched == ["forward"]

    recurrent.stepper(layer.weights(*layer.tensors[4:]), 1, 1, backend)  # runs the loop's check
    assert not run_while_capturing()
    seen = persistent.step_offsets([2, 1], device)
    assert run_while_capturing()
    for rows in range(3, 300):
        persistent.step_offsets([rows, 1], device)
    assert len(persistent._recent) == 256
    assert persistent.step_offsets([2, 1], device) is seen and seen.tolist() == [0, 2, 3]

    persistent._recent.clear()
    layer = RandomLayer([2, 2], 3, 4, 0, 0)
    assert run_while_capturing() and not persistent._recent
