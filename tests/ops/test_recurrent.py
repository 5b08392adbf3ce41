import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cas_lstm_plugins.nn.layer import RecurrentLayer
from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.recurrent import LayerWeights
from cas_lstm_plugins.ops.recurrent.program import compose

FAST = ["triton", "numba", "torch"]
only_numba = pytest.mark.parametrize("backend", ["numba"])
pytestmark = pytest.mark.usefixtures("device")


def draw(batch_sizes, m, d, cell_aware, dtype):
    """x, below, h0, c0, and the weights. All four rows of `mix` are random, which covers every variant at once."""
    n, b, width = sum(batch_sizes), batch_sizes[0], (5 if cell_aware else 4) * d
    tensors = [torch.randn(shape, dtype=dtype) for shape in [(n, m), (n, d), (b, d), (b, d)]]
    tensors += [torch.randn(k, width, dtype=dtype) / k**0.5 for k in (m, d)] + [torch.randn(width, dtype=dtype)]
    tensors += [torch.rand(4, d, dtype=dtype)] if cell_aware else []
    return [tensor.requires_grad_() for tensor in tensors]


def scan(backend, batch_sizes, x, below, h0, c0, w_input, w_hidden, bias, mix=None):
    return recurrent.scan(x, below, (h0, c0), LayerWeights(w_input, w_hidden, bias, mix), batch_sizes, backend)


def step_by_step(backend, batch_sizes, x, below, h0, c0, w_input, w_hidden, bias, mix=None):
    step = recurrent.stepper(LayerWeights(w_input, w_hidden, bias, mix), len(batch_sizes), len(h0), backend)
    states = [(h0, c0)]
    for x_t, below_t in zip(x.split(batch_sizes), below.split(batch_sizes), strict=True):
        states.append(step(x_t, below_t, states[-1]))
    return tuple(torch.cat(part) for part in zip(*states[1:], strict=True))


def assert_matches_reference(run, backend, batch_sizes, tensors):
    exact = [tensor.detach().double().requires_grad_() for tensor in tensors]
    expected, actual = scan("reference", batch_sizes, *exact), run(backend, batch_sizes, *tensors)
    cotangents = [torch.randn_like(part) for part in actual]
    expected += torch.autograd.grad(expected, exact, [part.double() for part in cotangents], materialize_grads=True)
    actual += torch.autograd.grad(actual, tensors, cotangents, materialize_grads=True)
    tolerance = 1e-11 if tensors[0].dtype == torch.float64 else 1e-5
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.double(), theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item()))


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(
    sizes=st.lists(st.integers(1, 35), min_size=1, max_size=6),
    m=st.integers(1, 9),
    d=st.integers(1, 70),
    cell_aware=st.booleans(),
)
def test_scan_matches_reference(backend, dtype, sizes, m, d, cell_aware):
    sizes = sorted(sizes, reverse=True)
    assert_matches_reference(scan, backend, sizes, draw(sizes, m, d, cell_aware, dtype))


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("cell_aware", [False, True])
@pytest.mark.parametrize(("b", "d", "dtype"), [(3, 5, torch.float64), (1, 1, torch.float32), (31, 131, torch.float32)])
@pytest.mark.short
def test_steps_match_reference(backend, cell_aware, b, d, dtype):
    assert_matches_reference(step_by_step, backend, [b] * 4, draw([b] * 4, 7, d, cell_aware, dtype))


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("d", [131, 701])
@pytest.mark.short
def test_large_sizes(backend, d, monkeypatch):
    sizes = [31, 31, 17, 2, 1]
    tensors = draw(sizes, 63, d, True, torch.float32)
    if backend == "numba":  # one size for each of its loops
        from cas_lstm_plugins.ops.recurrent import numba_backend

        monkeypatch.setattr(numba_backend, "_MOST_READS", 1 << 21)
        assert numba_backend.suits_loop(compose(tensors[4].t(), tensors[5].t(), [], "zigzag", False)) == (d == 131)
    assert_matches_reference(scan, backend, sizes, tensors)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("cell_aware", [False, True])
@pytest.mark.parametrize(("run", "sizes"), [(scan, [3, 2, 2, 1]), (step_by_step, [2, 2, 2])])
def test_gradcheck(backend, cell_aware, run, sizes):
    tensors = draw(sizes, 2, 3, cell_aware, torch.float64)
    assert torch.autograd.gradcheck(lambda *inputs: run(backend, sizes, *inputs), tensors)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
@pytest.mark.parametrize(("name", "lam"), [("half", 0.5), ("none", "none"), ("trainable", "trainable")])
@pytest.mark.short
def test_vectors_of_the_authors_code(shared, backend, dtype, tolerance, name, lam):
    arrays = np.load(shared / "vectors" / f"cas_layer_{name}.npz")
    v = {key: torch.tensor(arrays[key], dtype=dtype) for key in arrays.files}
    steps, batch, d = v["h"].shape
    layer = RecurrentLayer(d, d, lam, upper=True, bias=True, dtype=dtype)
    stored = {"input_weight": "W", "hidden_weight": "U", "bias": "b"}
    state = {ours: torch.cat([v[f"{theirs}_{gate}"] for gate in "ifuog"]).t() for ours, theirs in stored.items()}
    layer.load_state_dict(state | ({"keep_logit": v["w"]} if lam == "trainable" else {}))
    inputs = [v[key].view(-1, d).requires_grad_() for key in ("h_below", "c_below")]
    zero = torch.zeros(batch, d, dtype=dtype)
    outputs = recurrent.scan(*inputs, (zero, zero), layer.weights(), [batch] * steps, backend)
    gradients = torch.autograd.grad(outputs, inputs, [v["grad_h"].view(-1, d), v["grad_c"].view(-1, d)])
    for ours, key in zip(outputs + gradients, ["h", "c", "grad_h_below", "grad_c_below"], strict=True):
        assert_close(ours, v[key].view(-1, d), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.short
def test_saturation_and_nan_come_through_as_in_the_reference(backend):
    values = torch.tensor(
        [-torch.inf, -1e30, -200, -80, -20, -1e-6, 0, 1e-20, 1e-3, 20, 88, 1e30, torch.inf, torch.nan]
    )
    x = torch.cat([values, torch.linspace(-12, 12, 999)])[:, None]
    zero = torch.zeros(len(x), 1)
    tensors = (x, None, zero, zero, torch.ones(1, 4), torch.zeros(1, 4), torch.zeros(4))
    expected = scan("reference", [len(x)], *tensors)
    assert_close(scan(backend, [len(x)], *tensors), expected, rtol=5e-6, atol=1e-30, equal_nan=True)


@only_numba
def test_python_threads_and_forked_workers_get_the_same_result(backend):
    tensors = [tensor.detach() for tensor in draw([4] * 5, 3, 8, True, torch.float32)]
    expected = scan(backend, [4] * 5, *tensors)[0]

    def agrees(_=None):
        return torch.equal(scan(backend, [4] * 5, *tensors)[0], expected)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, range(40)))

    def as_a_data_worker():
        torch.set_num_threads(1)
        os._exit(0 if agrees() else 1)

    child = multiprocessing.get_context("fork").Process(target=as_a_data_worker)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@only_numba
@pytest.mark.slow
def test_kernels_for_avx2_agree_and_leave_the_thread_count_alone(backend, pytestconfig, tmp_path):
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        pytest.skip("needs an x86 processor with AVX2")
    script = """
import torch
from cas_lstm_plugins.nn import MogrifierLSTM
torch.set_num_threads(2)
x, results = torch.randn(4, 15, 5, requires_grad=True), []
for backend in ("numba", "reference"):
    torch.manual_seed(0)
    y = MogrifierLSTM(5, 37, 2, rank=3, cell="cas", backend=backend)(x)[0]
    results.append((y, *torch.autograd.grad(y.square().sum(), x)))
torch.testing.assert_close(*results)
assert torch.get_num_threads() == 2
"""
    numba = {"CPU_NAME": "haswell", "CPU_FEATURES": "+avx2,+fma", "NUM_THREADS": "3", "CACHE_DIR": str(tmp_path)}
    environment = os.environ | {f"NUMBA_{key}": value for key, value in numba.items()}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=pytestconfig.rootpath, check=True)
