"""A pretend CUDA device, which computes on the CPU and refuses what a real one would.

A tensor is "on the GPU" if its storage carries a mark. It then reports that device, and passes the mark on to results.
This finds tensors left on the wrong device, CPU-only kernels that are given GPU tensors, and waits in a captured graph.
As on a machine with no compiler, Triton fails its check and the portable back end runs. The device does not see into
backward passes, and says nothing of CUDA's kernels, memory or speed.
"""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from cas_lstm_plugins.ops import backends, graphs
from tests.helpers.called_graphs import CallRecorder, use_calls
from tests.helpers.gpu_mocks import H100, pretend_gpus

GPU = torch.device("cuda", 0)
_REPORTED = {"device": GPU, "is_cuda": True, "is_cpu": False}
_MOVES = {"to", "type_as", "cuda", "cpu"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}
# These leave each tensor where it is, and may be given tensors of both devices.
_NEUTRAL = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "backward", "_parse_to"}
# These may too, and their result is where their first argument is.
_LIKE_THE_FIRST = {"__getitem__", "__setitem__", "view_as", "expand_as", "lstm", "_pack_padded_sequence"}
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "unique", "bincount"}
_HOST_ONLY = ("numpy", "__array__", "_linear_pointwise", "_reorder_linear_weight", "qlinear")


class WrongDeviceError(BaseException):
    """Not an `Exception`, which a fast path's self-check would take as a reason to step aside."""


def _tensors(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, (tuple, list)) else []


def _is_marked(tensor):
    return tensor.layout == torch.strided and hasattr(tensor.untyped_storage(), "is_on_pretend_gpu")


def _mark(result):
    for tensor in _tensors(result):
        tensor.untyped_storage().is_on_pretend_gpu = True
    return result


def _names_the_gpu(device):
    return type(device) is int or torch.device(device).type == "cuda"


class PretendGPU(TorchFunctionMode):
    """Sees every call of torch's in its thread. `calls` counts those that ran on the GPU."""

    calls = 0
    capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return self._attribute(function, args[0])
        if name in _MOVES:
            return self._move(name, *args, **kwargs)
        if name in _NEUTRAL:
            if name == "copy_" and _is_marked(args[0]) != all(map(_is_marked, _tensors(args[1]))):
                self._wait("a copy between devices")
            return function(*args, **kwargs)

        tensors = _tensors((args, kwargs))
        on_gpu = any(map(_is_marked, tensors))
        if on_gpu:
            self._check(name, tensors, kwargs)
            on_gpu = name not in _LIKE_THE_FIRST or _is_marked(tensors[0])
        device = kwargs.get("device")
        if device is not None and str(device) != "meta":
            on_gpu, kwargs["device"] = _names_the_gpu(device), "cpu"
        result = function(*args, **kwargs)
        if name in _FROM_HOST_DATA and on_gpu != (bool(tensors) and _is_marked(tensors[-1]) and name != "new_tensor"):
            self._wait("a copy between devices")
            result = result.clone()  # it may share the memory of its source
        if on_gpu:
            self.calls += 1
            _mark(result[0] if name == "_pack_padded_sequence" else result)  # the batch sizes stay on the host
        return result

    def _attribute(self, getter, tensor):
        if not _is_marked(tensor):
            return getter(tensor)
        name = getattr(getter.__self__, "__name__", "")
        return _REPORTED[name] if name in _REPORTED else _mark(getter(tensor))

    def _move(self, name, tensor, *args, device=None, dtype=None, copy=False, **layout):
        to_gpu = {"cuda": True, "cpu": False}.get(name, _is_marked(tensor))
        for argument in (*args, device):
            if isinstance(argument, torch.Tensor):
                to_gpu, dtype = _is_marked(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif argument is not None and not isinstance(argument, bool):
                to_gpu = _names_the_gpu(argument)
        crosses = to_gpu != _is_marked(tensor)
        if crosses:
            self._wait("a copy between devices")
        result = tensor.to(dtype or tensor.dtype, copy=copy or crosses)
        return _mark(result) if to_gpu else result

    def _check(self, name, tensors, kwargs):
        """For a call that has a tensor of the GPU."""
        if name.startswith(_HOST_ONLY) and not kwargs.get("force"):
            raise WrongDeviceError(f"{name} needs tensors of the CPU")
        if kwargs.get("generator") is not None:
            raise WrongDeviceError(f"{name} was given a generator of the CPU")
        if name == "_pack_padded_sequence" and any(map(_is_marked, tensors[1:])):
            raise WrongDeviceError("packing needs the lengths on the CPU")
        has_host_tensor = any(tensor.dim() and not _is_marked(tensor) for tensor in tensors)  # scalars may be anywhere
        if has_host_tensor and not (name in _LIKE_THE_FIRST and _is_marked(tensors[0])):
            raise WrongDeviceError(f"{name} mixes devices")
        if name in _WAITS:
            self._wait(name)
        if name == "__getitem__" and (has_host_tensor or any(index.dtype == torch.bool for index in tensors[1:])):
            self._wait("indexing by a mask, or from the host")

    def _wait(self, cause):
        if self.capturing:
            raise WrongDeviceError(f"{cause} cannot be captured in a graph")


class _CheckingRecorder(CallRecorder):
    """After the warm-up, runs the work once more under the rules of a capture."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def capture(self, work):
        replay = super().capture(work)
        self._gpu.capturing = True
        try:
            with graphs.preserved_random_state(GPU):
                work()
        finally:
            self._gpu.capturing = False
        return replay


@contextlib.contextmanager
def pretend_gpu():
    """Within the block, this process has one H100. Gives its `PretendGPU`."""
    gpu = PretendGPU()
    properties = SimpleNamespace(name=H100[0], major=9, minor=0, total_memory=2**30, multi_processor_count=132)
    answers = {
        "get_device_properties": properties,
        "device": contextlib.nullcontext(),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        **dict.fromkeys(["current_device", "max_memory_allocated"], 0),
        **dict.fromkeys(["synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["manual_seed", "manual_seed_all", "get_rng_state", "set_rng_state"]),
    }
    with pytest.MonkeyPatch.context() as patch:
        pretend_gpus(patch, [H100])
        for name, answer in answers.items():
            patch.setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
        patch.delenv("CAS_BACKEND", raising=False)
        patch.setattr(backends, "_has_triton", lambda: True)
        patch.setattr(backends, "passes", lambda check, backend, device: backend != "triton")
        patch.setattr(backends, "_keep_torch_off_triton", lambda: None)
        patch.setattr(backends, "ThreadPoolExecutor", functools.partial(ThreadPoolExecutor, initializer=gpu.__enter__))
        patch.setattr(torch.cuda, "default_generators", (torch.default_generator,))
        patch.setattr(torch.accelerator, "is_available", lambda: False)  # or torch's CUDA build would pin memory
        use_calls(patch.setattr, _CheckingRecorder(gpu))
        with gpu:
            yield gpu


_for_good = contextlib.ExitStack()


def pretend_gpu_for_good():
    """For a trainer's own process."""
    _for_good.enter_context(pretend_gpu())
