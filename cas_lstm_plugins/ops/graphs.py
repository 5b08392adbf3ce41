"""CUDA graphs: a function's launches are recorded once, and then repeated without running its Python.

A captured function must not wait for the GPU or copy from the host, and its shapes are fixed. It reads the same
tensors at every replay, so new inputs are copied into those. Its results are overwritten by the next replay of any
graph from the same recorder, so they are copied out first.
"""

import contextlib
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from cas_lstm_plugins.ops.fast_paths import Work, best_seconds

_Result = TypeVar("_Result")
_EAGER_HEADROOM = 1.25  # times the memory of the largest graph


def default_generator(device: torch.device) -> torch.Generator:
    """The generator that dropout draws from on `device`."""
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def preserved_random_state(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """A context after which the CPU's generator and that of `device` are as they were before."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes torch raise before it waits for the GPU. The wait itself would leave the capture broken."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class GraphRecorder:
    """Captures graphs on one GPU. They share one pool of memory, so they must not run at the same time.

    Args:
        device: the GPU.
        spare_bytes: memory that must stay free besides that for one eager call, such as an optimiser's future state.
    """

    def __init__(self, device: torch.device, spare_bytes: int = 0) -> None:
        self._device = device
        self._spare_bytes = spare_bytes
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._largest_graph_bytes = 0

    def capture(self, work: Callable[[], _Result]) -> Callable[[], _Result]:
        """A function that repeats `work()` on the GPU.

        `work` first runs once as a warm-up, whose side effects the caller must undo, all but its random draws. After
        an exception, drop this recorder and its graphs.
        """
        graph = torch.cuda.CUDAGraph()
        main_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        try:
            with preserved_random_state(self._device), torch.cuda.stream(self._stream):
                work()  # compiling kernels and making library handles are not allowed during a capture
                result = self._record(graph, work)
        finally:
            main_stream.wait_stream(self._stream)
        self._check_headroom()

        def replay() -> _Result:
            graph.replay()
            return result

        return replay

    def _record(self, graph: torch.cuda.CUDAGraph, work: Callable[[], _Result]) -> _Result:
        try:
            # "thread_local" lets NCCL's watchdog and the data loader go on calling CUDA from their threads.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                reserved_before = torch.cuda.memory_reserved(self._device)
                with _refusing_to_wait():
                    result = work()
        except Exception:
            self._leave_capture_mode()
            raise
        growth = torch.cuda.memory_reserved(self._device) - reserved_before
        self._largest_graph_bytes = max(self._largest_graph_bytes, growth)
        return result

    def _leave_capture_mode(self) -> None:
        """If CUDA itself rejects a capture, torch may leave its generator and its allocator waiting for the end."""
        generator = default_generator(self._device)
        generator.graphsafe_set_state(generator.clone_state())
        with contextlib.suppress(RuntimeError, AttributeError):  # the allocator has usually been told already
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)

    def _check_headroom(self) -> None:
        """Eager code cannot borrow the pool's memory, and validation and repeated batches still run eagerly."""
        free_bytes, _ = torch.cuda.mem_get_info(self._device)
        if free_bytes < _EAGER_HEADROOM * self._largest_graph_bytes + self._spare_bytes:
            raise MemoryError(f"the graphs would leave only {free_bytes / 2**30:.1f} GiB of the GPU's memory free")


def speedup(eager: Work, replayed: Work, device: torch.device) -> float:
    """How many times as fast the second is as the first."""
    return best_seconds(eager, device) / best_seconds(replayed, device)


_recorders: weakref.WeakKeyDictionary[GraphRecorder, torch.device] = weakref.WeakKeyDictionary()
_timed_graphs: list[Work] = []  # never dropped: that would free the cuBLAS workspace of every graph of their stream


def new_recorder(device: torch.device, spare_bytes: int = 0) -> GraphRecorder | None:
    """None for a device that has no graphs."""
    if device.type != "cuda":
        return None
    recorder = GraphRecorder(device, spare_bytes)
    _recorders[recorder] = device
    return recorder


def as_training_runs(work: Work, device: torch.device) -> Work:
    """`work` from a graph if training on `device` is replayed, where a loop of many launches costs far less."""
    if device not in _recorders.values():
        return work
    _timed_graphs.append(GraphRecorder(device).capture(work))
    return _timed_graphs[-1]
