import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.recurrent import VARIANTS, LayerWeights, Round
from tests.helpers.random_layer import RandomLayer

FAST = ["triton", "numba", "torch"]
pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(("backend", "dtype"), [("numba", torch.float64), *((name, torch.float32) for name in FAST)])
@given(
    sizes=st.lists(st.integers(1, 19), min_size=1, max_size=4),
    m=st.integers(1, 70),
    d=st.integers(1, 40),
    rounds=st.integers(0, 6),
    rank=st.sampled_from([0, 1, 5, 33, 170]),
    switches=st.tuples(st.booleans(), st.booleans(), st.booleans()),
)
def test_scan_matches_reference(variant, backend, dtype, sizes, m, d, rounds, rank, switches):
    case = RandomLayer(sorted(sizes, reverse=True), m, d, rounds, rank, variant, *switches)
    case.check(case.scan, backend, dtype)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("variant", "rank"), [("zigzag", 3), ("zigzag", 0), ("no-zigzag", 3), ("mlstm", 0)])
def test_steps_match_reference(backend, variant, rank):
    case = RandomLayer([3] * 4, 7, 5, 3, rank, variant, cell_aware=True, masked=False)
    case.check(case.steps, backend, torch.float64)


@pytest.mark.short
@pytest.mark.usefixtures("poisoned_buffers")
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("variant", "rank"), [("zigzag", 3), ("no-zigzag", 0), ("mlstm", 0)])
@pytest.mark.parametrize(("m", "d"), [(1, 1), (63, 5), (7, 67)])
def test_awkward_sizes(backend, variant, rank, m, d):
    case = RandomLayer([5, 4, 1], m, d, 3, rank, variant, cell_aware=d > 5)
    case.check(case.scan, backend, torch.float64)


@pytest.mark.parametrize("backend", ["numba"])
def test_a_layer_too_large_for_the_compiled_loop(backend, monkeypatch):
    monkeypatch.setattr("cas_lstm_plugins.ops.recurrent.numba_backend._MOST_READS", 1 << 21)
    monkeypatch.setattr("cas_lstm_plugins.ops.recurrent.numba_backend.loop_forward", None)
    case = RandomLayer([17, 17, 2], 520, 523, 3, 130, capped=False)
    case.check(case.scan, backend, torch.float32)


@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(("variant", "rank"), [("zigzag", 2), ("no-zigzag", 0), ("mlstm", 0)])
def test_gradcheck(backend, variant, rank):
    case = RandomLayer([2, 2, 1], 2, 3, 3, rank, variant, cell_aware=True)
    assert torch.autograd.gradcheck(lambda *inputs: case.scan(backend, *inputs), case.leaves(torch.float64))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-5)])
@pytest.mark.parametrize("count", [1, 4, 5])
@pytest.mark.short
def test_vectors_of_a_public_port(shared, backend, dtype, tolerance, count):
    arrays = np.load(shared / "vectors" / f"mogrifier_layer_r{count}.npz")
    v = {key: torch.tensor(arrays[key], dtype=dtype) for key in arrays.files}
    steps, batch, d = v["h"].shape
    w_input, w_hidden, bias = (torch.cat([v[f"{name}_{gate}"] for gate in "ifjo"]).t() for name in "WUb")
    rounds = tuple(Round((v[f"M_{z}"].t(),), v[f"b_{z}"]) for z in range(1, count + 1))
    x, zero = v["x"].flatten(0, 1).requires_grad_(), torch.zeros(batch, d, dtype=dtype)
    weights = LayerWeights(w_input, w_hidden, bias, None, rounds=rounds)
    h, c = recurrent.scan(x, None, (zero, zero), weights, [batch] * steps, backend)
    (d_x,) = torch.autograd.grad(h, x, v["grad_h"].flatten(0, 1))
    for ours, key in ((h, "h"), (c[-batch:], "c_last"), (d_x, "grad_x")):
        assert_close(ours, v[key].view_as(ours), rtol=tolerance, atol=tolerance)


@pytest.mark.short
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("run", ["scan", "steps"])
def test_narrow_inputs_keep_wide_states(backend, dtype, run):
    case = RandomLayer([3] * 4, 7, 5, 3, 2, capped=False, cell_aware=True, masked=False)
    narrow = case.leaves(dtype)
    exact = [tensor.detach().double().requires_grad_() for tensor in narrow]
    ours, expected = getattr(case, run)(backend, *narrow), case.scan("reference", *exact)
    assert {part.dtype for part in ours} == {torch.float32}
    ours += torch.autograd.grad(torch.cat(ours).sin().sum(), narrow)
    expected += torch.autograd.grad(torch.cat(expected).sin().sum(), exact)
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).norm() <= 4 * torch.finfo(dtype).eps * other.norm()


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cap_keeps_cells_within_one(backend):
    """c is then a weighted mean of the last c and a tanh, with weights that sum to at most 1."""
    largest = {}
    for capped in (True, False):
        weights = LayerWeights(torch.randn(3, 8), torch.randn(2, 8), torch.full((8,), 2.0), None, capped)
        zero = torch.zeros(4, 2)
        largest[capped] = (
            recurrent.scan(torch.randn(200, 3), None, (zero, zero), weights, [4] * 50, backend)[1].abs().max()
        )
    assert largest[True] <= 1 < largest[False]
