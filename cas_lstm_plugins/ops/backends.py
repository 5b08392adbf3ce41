"""Chooses an operator's back end, and checks a GPU back end on a small case before it is first used on a device."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError, unknown_choice

BACKENDS = ("triton", "numba", "torch", "reference")
logger = logging.getLogger(__name__)

Draw = Callable[..., Tensor]
_Result = TypeVar("_Result")
# In float32, cuDNN and the products between our kernels may round to TF32.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-3}
_may_compile = ContextVar("may_compile", default=True)


class SelfCheck(NamedTuple):
    """`run(backend, draw, *case)` gives an operator's results, for inputs that it gets from `draw(*shape)`.

    They are compared with those of the back end `baseline`, by default the portable one.
    """

    name: str
    run: Callable[..., Sequence[Tensor]]
    dtype: torch.dtype
    case: tuple[Hashable, ...] = ()
    baseline: str = "torch"

    def outcome(self, backend: str, device: torch.device) -> list[Tensor]:
        """The results, and the gradients of all inputs."""
        return self._forward_and_backward(backend, device, self._noise(device))

    def error(self, backend: str, device: torch.device) -> float:
        """The largest relative difference from the baseline."""
        pairs = zip(self.outcome(backend, device), self.outcome(self.baseline, device), strict=True)
        errors = [(actual - expected).norm() / expected.norm() for actual, expected in pairs]
        return torch.stack(errors).max().item()

    def workload(self, backend: str, device: torch.device) -> Callable[[], object]:
        """The work of `outcome`, for timing: only its first call draws inputs."""
        return functools.partial(self._forward_and_backward, backend, device, functools.cache(self._noise(device)))

    def _noise(self, device: torch.device) -> Callable[[tuple[int, ...]], Tensor]:
        generator = torch.Generator().manual_seed(0)
        return lambda shape: torch.randn(shape, generator=generator, dtype=self.dtype, device="cpu").to(device)

    def _forward_and_backward(
        self, backend: str, device: torch.device, noise: Callable[[tuple[int, ...]], Tensor]
    ) -> list[Tensor]:
        inputs = []

        def draw(*shape: int) -> Tensor:
            inputs.append(noise(shape).detach().requires_grad_())
            return inputs[-1]

        # A new thread starts on GPU 0, which may be another rank's. The index -1 selects nothing.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            results = self.run(backend, draw, *self.case)
            loss = torch.stack([(result * noise(result.shape)).sum() for result in results]).sum()
            return [*results, *torch.autograd.grad(loss, inputs)]


def isolated(function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Call `function` in a new thread, which is free of the caller's no_grad, autocast and checkpointing."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


def root_cause(failure: BaseException) -> str:
    """The first error of a chain, on one line.

    Triton wraps an error once for each function that it passes through, and quotes the source before it.
    """
    while failure.__cause__:
        failure = failure.__cause__
    message = " ".join(str(getattr(failure, "error_message", None) or failure).split())
    return f"{type(failure).__name__}: {message[:300].rstrip('.')}"


@functools.cache
def fault(check: SelfCheck, backend: str, device: torch.device) -> str | None:
    """What is wrong with `backend` on `device`, or None if it passes the check."""
    try:
        error = isolated(check.error, backend, device)
    except Exception as failure:  # compilers and drivers raise all kinds
        return f"The {check.name} failed on {device} with {root_cause(failure)}."
    if error < _TOLERANCES[check.dtype]:
        return None
    return f"The {check.name} disagreed with the portable back end on {device}, by {error:.1e}."


@functools.cache
def passes(check: SelfCheck, backend: str, device: torch.device) -> bool:
    """Whether `backend` passes the check on `device`. Warns the first time that it says no."""
    if cause := fault(check, backend, device):
        logger.warning("%s A slower back end runs instead; `casctl doctor` repeats this check.", cause)
    return not cause


@functools.cache
def _numba_works() -> bool:
    try:
        importlib.import_module("numba")
    except ImportError as error:
        logger.warning("Numba cannot be imported (%s), so the slower 'torch' back end runs.", error)
        return False
    return True


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextlib.contextmanager
def without_compiling(is_small: bool = True) -> Iterator[None]:
    """Let "auto" choose the portable back end on a CPU, for work that takes less time than Numba needs to start.

    An operator that finds its work is not small after all can undo that for itself.
    """
    token = _may_compile.set(not is_small)
    try:
        yield
    finally:
        _may_compile.reset(token)


def _best(device: torch.device, check: SelfCheck | None) -> str:
    if device.type == "cpu" and _may_compile.get() and _numba_works():
        return "numba"
    if device.type == "cuda" and _has_triton() and (check is None or passes(check, "triton", device)):
        return "triton"
    return "torch"


def _obstacle(name: str, device: torch.device) -> str | None:
    if name == "numba" and device.type != "cpu":
        return f"runs on the CPU only, not on {device}"
    if name == "numba" and not _numba_works():
        return "needs Numba, which cannot be imported"
    if name == "triton" and not _has_triton():
        return "needs Triton, which comes with torch's CUDA builds for Linux"
    if name == "triton" and device.type != "cuda" and (device.type, os.environ.get("TRITON_INTERPRET")) != ("cpu", "1"):
        return f"runs on a GPU, not on {device}"
    return None


def processors(device: torch.device) -> int:
    """How many programs of a Triton kernel are sure to run at once. The interpreter runs one after another."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def usable_backends(device: torch.device) -> list[str]:
    """Those of `BACKENDS` that can run on `device` with what is installed."""
    return [name for name in BACKENDS if not _obstacle(name, device)]


def asked_for(requested: str) -> str:
    """`CAS_BACKEND` replaces "auto"."""
    return (os.environ.get("CAS_BACKEND") or "auto") if requested == "auto" else requested


def choose_backend(requested: str, device: torch.device, check: SelfCheck | None = None) -> str:
    """One of `BACKENDS`. A back end that was asked for by name runs or raises.

    An operator with Triton kernels gives the `check` that they must pass.
    """
    name = asked_for(requested)
    if name == "auto":
        name = _best(device, check)
    else:
        _require(name, requested, device, check)
    if requested == "auto" and name != "triton" and device.type == "cuda":
        _keep_torch_off_triton()
    return name


@functools.cache
def _keep_torch_off_triton() -> None:
    """torch sends some of its own products to Triton, with no fallback, so they would crash where it cannot compile."""
    native = getattr(torch.backends, "python_native", None)  # older versions of torch have no such kernels
    if native is not None and "triton" in native.available_dsls:
        native.triton.enabled = False


def _require(name: str, requested: str, device: torch.device, check: SelfCheck | None) -> None:
    """Raise `UserError` unless the back end `name` can run on `device`."""
    if name not in BACKENDS:
        raise unknown_choice("CAS_BACKEND" if requested == "auto" else "back end", name, ("auto", *BACKENDS))
    if obstacle := _obstacle(name, device):
        raise UserError(f"The '{name}' back end {obstacle}. Use 'auto' or 'torch'.")
    if name == "triton" and check and (cause := fault(check, name, device)):
        raise UserError(f"{cause} Use the back end 'auto' or 'torch', and report this.")
