"""Optional fast paths, each of which must earn its place on the device where it is to run.

On first use a fast path is compared with the plain one, and it is used only if it agrees and is faster. The
environment variable `CAS_DISABLE` turns any of them off, as in `CAS_DISABLE=replay,persistent-scan`.
"""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.ops.backends import SelfCheck, isolated, root_cause

FAST_PATHS = ("persistent-scan", "spread-stack", "replay", "fused-optimizer")
Work = Callable[[], object]
_NOISE_SHARE = 0.01
logger = logging.getLogger(__name__)


def disabled_paths() -> list[str]:
    """The names in `CAS_DISABLE`. Raises `UserError` for one that is not in `FAST_PATHS`."""
    listed = [name.strip() for name in os.environ.get("CAS_DISABLE", "").split(",")]
    names = [name for name in listed if name]
    for name in names:
        if name not in FAST_PATHS:
            raise unknown_choice("name in CAS_DISABLE", name, FAST_PATHS)
    return names


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured, during which nothing may wait for the GPU."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def best_seconds(work: Work, device: torch.device, repeats: int = 3) -> float:
    """The shortest wall-clock time of `work()`, including what it leaves queued on `device`."""
    times = []
    for _ in range(repeats):
        _wait_for(device)
        start = time.perf_counter()
        work()
        _wait_for(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@torch.no_grad()
def relative_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest difference between a pair of tensors, as a share of the expected one's norm. NaN if any is NaN.

    A hundredth of the norm of them all is added to each norm. Some gradients, such as that of a bias before batch norm,
    are zero but for rounding, and no two implementations agree on those.
    """
    pairs = zip(found, expected, strict=True)
    differences = torch.stack([(ours.double() - theirs.double()).norm() for ours, theirs in pairs])
    norms = torch.stack([tensor.double().norm() for tensor in expected])
    return (differences / (norms + _NOISE_SHARE * norms.norm())).max().item()


class Comparison(NamedTuple):
    """How a fast path did against the plain one."""

    error: float  # the largest relative difference
    tolerance: float
    speedup: float | None = None  # the plain path's time over the fast path's; None where nothing was timed


def compare_backends(
    check: SelfCheck,
    device: torch.device,
    fast: str,
    plain: str,
    tolerance: float,
    timed_as: Callable[[Work], Work] = lambda work: work,
) -> Comparison:
    """The error of `fast` against the check's baseline, and on a GPU its speed against `plain`.

    `timed_as` turns each one's work into the form in which it would really run.
    """

    def seconds(backend: str) -> float:
        work = check.workload(backend, device)
        work()  # compiles, and draws the inputs
        return best_seconds(timed_as(work), device)

    error = isolated(check.error, fast, device)
    if device.type != "cuda":  # the time of Triton's interpreter says nothing
        return Comparison(error, tolerance)
    return Comparison(error, tolerance, speedup=isolated(seconds, plain) / isolated(seconds, fast))


class LaunchError(RuntimeError):
    """A kernel of a fast path could not be compiled or launched."""


@contextlib.contextmanager
def as_launch_error() -> Iterator[None]:
    """Tells a kernel's failures from those that the plain path would meet too, such as running out of memory."""
    try:
        yield
    except Exception as failure:  # compilers and drivers raise all kinds
        raise LaunchError(root_cause(failure)) from failure


class FastPath:
    """Remembers for which cases one fast path runs, and logs it. It warns once, however many cases fail.

    Args:
        name: its name in `CAS_DISABLE`.
        fallback: what runs in its place, in words.

    Example:
        >>> replay = FastPath("replay", fallback="the eager update")
        >>> replay.approved("batches of 64 on cuda:0", lambda: Comparison(error=1e-7, tolerance=1e-4, speedup=3.0))
        True
    """

    def __init__(self, name: str, fallback: str) -> None:
        self.name = name
        self.fallback = fallback
        self._verdicts: dict[Hashable, bool] = {}
        self._warned = False
        self._reported_off = False

    def enabled(self) -> bool:
        """False if `CAS_DISABLE` names this path."""
        if self.name not in disabled_paths():
            return True
        if not self._reported_off:
            logger.info("%s is turned off by CAS_DISABLE, so %s runs.", self.name, self.fallback)
            self._reported_off = True
        return False

    def approved(self, case: Hashable, compare: Callable[[], Comparison]) -> bool:
        """Whether the fast path runs for `case`, whose `str` is for the log. `compare` is called once for each case.

        An exception from `compare` counts against the fast path, unless it is a `UserError`.
        """
        if not self.enabled():
            return False
        if case not in self._verdicts:
            if is_capturing():
                return False
            try:
                self._judge(case, compare())
            except UserError:
                raise
            except Exception as failure:  # compilers and drivers raise all kinds
                self.failed(case, failure)
        return self._verdicts[case]

    def failed(self, case: Hashable, failure: BaseException) -> None:
        """Give up the fast path for `case`, even if it was approved before."""
        self._reject(case, f"failed with {root_cause(failure)}")

    def reset(self) -> None:
        """Forget every verdict, as if the process had just started."""
        self._verdicts.clear()
        self._warned = False
        self._reported_off = False

    def _judge(self, case: Hashable, comparison: Comparison) -> None:
        if not comparison.error <= comparison.tolerance:  # NaN fails too
            self._reject(case, f"disagreed with {self.fallback} by {comparison.error:.1e}")
            return
        faster = comparison.speedup is None or comparison.speedup > 1
        self._verdicts[case] = faster
        speed = "" if comparison.speedup is None else f", at {comparison.speedup:.1f} times the speed"
        if faster:
            logger.info("%s runs for %s: it agrees with %s%s.", self.name, case, self.fallback, speed)
        else:
            logger.info("%s is no faster for %s, so %s runs.", self.name, case, self.fallback)

    def _reject(self, case: Hashable, cause: str) -> None:
        self._verdicts[case] = False
        level = logging.INFO if self._warned else logging.WARNING
        self._warned = True
        message = "%s for %s %s. Instead %s runs; CAS_DISABLE=%s skips the attempt."
        logger.log(level, message, self.name, case, cause, self.fallback, self.name)
