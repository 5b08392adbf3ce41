"""Capturing CUDA graphs: for real with `--device cuda`, and on a CPU against a stand-in for `torch.cuda`."""

import contextlib
import weakref
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins.ops import graphs

GIB = 2**30


@pytest.fixture
def gpu(device):
    if device.type != "cuda":
        pytest.skip("needs --device cuda")
    return device


def test_a_graph_reads_new_inputs_and_draws_as_eager_code_does(gpu):
    x = torch.ones(1000)

    def work():
        return torch.nn.functional.dropout(x, 0.5)

    torch.manual_seed(1)
    replay = graphs.new_recorder(gpu).capture(work)
    x.fill_(3)
    found = [replay().clone() for _ in range(2)]
    torch.manual_seed(1)
    assert_close(found, [work(), work()])


def test_the_gpu_still_works_after_a_failed_capture(gpu):
    x = torch.ones(1000)
    with pytest.raises(RuntimeError, match="synchroniz"):
        graphs.new_recorder(gpu).capture(lambda: torch.nn.functional.dropout(x, 0.5).sum().item())
    assert 0 < torch.nn.functional.dropout(x, 0.5).count_nonzero().item() < 1000
    assert graphs.new_recorder(gpu).capture(lambda: x + 1)().sum().item() == 2000


class FakeCuda:
    """A card of 10 GiB, on which each capture reserves 3 more."""

    def __init__(self):
        self.reserved, self.sync_mode, self.capturing = 0, 0, False
        self.default_generators = [mock.Mock()]
        self.Stream = self.CUDAGraph = self.graph_pool_handle = self.current_stream = mock.Mock()

    def stream(self, stream):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def graph(self, graph, pool, stream, capture_error_mode):
        self.capturing = True
        try:
            yield
            self.reserved += 3 * GIB
        finally:
            self.capturing = False

    def memory_reserved(self, device):
        return self.reserved

    def mem_get_info(self, device):
        return 10 * GIB - self.reserved, 10 * GIB

    def get_sync_debug_mode(self):
        return self.sync_mode

    def set_sync_debug_mode(self, mode):
        self.sync_mode = mode


@pytest.fixture
def cuda(monkeypatch):
    fake = FakeCuda()
    monkeypatch.setattr(graphs, "torch", mock.Mock(cuda=fake))
    monkeypatch.setattr(graphs, "preserved_random_state", lambda device: contextlib.nullcontext())
    return fake


def test_only_the_warm_up_may_wait_for_the_gpu(cuda):
    seen = []
    graphs.new_recorder(torch.device("cuda:0")).capture(lambda: seen.append((cuda.capturing, cuda.sync_mode)))
    assert seen == [(False, 0), (True, "error")] and cuda.sync_mode == 0


def test_a_failed_capture_restores_the_generator_and_allows_waiting_again(cuda):
    def work():
        if cuda.capturing:
            raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(RuntimeError, match="synchronizing"):
        graphs.new_recorder(torch.device("cuda:0")).capture(work)
    [generator] = cuda.default_generators
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())
    assert cuda.sync_mode == 0


@pytest.mark.parametrize(("spare_gib", "fitting"), [(0, 2), (1, 1), (4, 0)])
def test_graphs_leave_room_for_an_eager_call(cuda, spare_gib, fitting):
    recorder = graphs.new_recorder(torch.device("cuda:0"), spare_bytes=spare_gib * GIB)
    for _ in range(fitting):
        recorder.capture(lambda: None)
    with pytest.raises(MemoryError, match="GiB"):
        recorder.capture(lambda: None)


def test_a_cpu_has_no_graphs():
    assert graphs.new_recorder(torch.device("cpu")) is None


@pytest.mark.parametrize(
    ("packed", "is_replayed", "wins"), [(False, False, True), (False, True, False), (True, True, True)]
)
def test_the_scan_races_the_loop_as_training_would_run_it(cuda, monkeypatch, packed, is_replayed, wins):
    """Launched from Python the loop takes 10 times as long as the scan, and from a graph half as long."""
    pytest.importorskip("triton")
    from cas_lstm_plugins.ops.recurrent.triton_backend import persistent

    seconds = {"persistent": (2, 2), "triton": (20, 1)}
    check = mock.Mock(error=lambda backend, device: 0, workload=lambda backend, device: lambda: seconds[backend])
    device = torch.device("cuda:0")

    def best_seconds(work, device):
        eager, replayed = work()
        return replayed if work in graphs._timed_graphs else eager

    monkeypatch.setattr(persistent.Case, "check", lambda case: check)
    monkeypatch.setattr("cas_lstm_plugins.ops.fast_paths.best_seconds", best_seconds)
    monkeypatch.setattr(graphs, "_timed_graphs", [])
    monkeypatch.setattr(graphs, "_recorders", weakref.WeakKeyDictionary())
    recorder = graphs.new_recorder(device)
    if not is_replayed:
        del recorder  # as when replay gives up
    case = persistent.Case(mock.Mock(precision="float32"), sequences=8, packed=packed, fallback="triton", device=device)
    assert (case.compare().speedup > 1) == wins
