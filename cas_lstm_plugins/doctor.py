"""Checks that this installation computes what it should. torch is imported late, so that a broken one is a finding."""

from __future__ import annotations

import functools
import os
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import cas_lstm_plugins
from cas_lstm_plugins import devices
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.environment import FAIRSEQ_DISTRIBUTIONS, versions
from cas_lstm_plugins.plugin import calls

if TYPE_CHECKING:
    import torch

    from cas_lstm_plugins.ops.backends import SelfCheck
    from cas_lstm_plugins.ops.fast_paths import Comparison

_Check = tuple[str, Callable[[], str]]  # a name, and a function that returns the detail or raises the fault
_CPU_BACKENDS = ["numba", "torch", "reference"]


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


def _check_fairseq() -> str:
    installed = [name for name in FAIRSEQ_DISTRIBUTIONS if name in versions()]
    if len(installed) > 1:
        raise RuntimeError(f"{' and '.join(installed)} overwrite each other. Uninstall them all, then install one.")
    if missing := ARCHITECTURES.keys() - calls.check_installation():
        raise RuntimeError(f"{', '.join(sorted(missing))} did not register. Reinstall cas-lstm-plugins.")
    return f"{len(ARCHITECTURES)} architectures registered"


def _check_device() -> str:
    import torch

    from cas_lstm_plugins.ops.recurrent import backend_in_use

    gpus = devices.find_gpus()
    if gpus.problem:
        raise RuntimeError(gpus.problem)
    names = ", ".join(torch.cuda.get_device_name(index) for index in gpus.usable)
    backend = backend_in_use(torch.device(f"cuda:{gpus.usable[0]}" if gpus.usable else "cpu"))
    return f"{names or f'no GPU, {torch.get_num_threads()} CPU threads'}; the back end in use is {backend}"


def _sample_pass(backend: str, device: str) -> Callable[[], Sequence[torch.Tensor]]:
    """A forward and backward pass through both stacks and both cells, the same for every back end."""
    import torch

    from cas_lstm_plugins.nn import MogrifierLSTM, StackAttention
    from cas_lstm_plugins.ops.stack import KINDS

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        stacks = [StackAttention(37, kind, backend=backend) for kind in KINDS]
        model = torch.nn.Sequential(*stacks, MogrifierLSTM(37, 100, 2, rank=9, cell="cas", backend=backend)).to(device)
        x = torch.randn(9, 17, 37).to(device)

    def run() -> Sequence[torch.Tensor]:
        output = model(x)[0]
        gradients = torch.autograd.grad(output.square().sum(), list(model.parameters()))
        return *gradients, output.detach().cpu()  # the copy waits for a GPU

    return run


def _check_backend(backend: str, device: str) -> str:
    import torch

    run = _sample_pass(backend, device)
    pairs = zip(run(), _sample_pass("reference", device)(), strict=True)
    error = torch.tensor([(ours - plain).norm().item() / plain.norm().item() for ours, plain in pairs]).max()
    if not error < 1e-4:
        raise RuntimeError(f"differs from the reference by {error:.1e}. Set CAS_BACKEND=reference, and report this.")
    taken = f"{1e3 * min(timeit.repeat(run, number=1, repeat=3)):,.1f} ms"
    return taken if backend == "reference" else f"{taken}; outputs and gradients within {error:.0e} of the reference"


def _run_self_check(check: SelfCheck, backend: str, device: str) -> str:
    import torch

    from cas_lstm_plugins.ops.backends import fault

    if cause := fault(check, backend, torch.device(device)):
        needs = " Triton needs a C compiler, such as gcc, and Python's header Python.h." if backend == "triton" else ""
        raise RuntimeError(f"{cause} A slower back end runs instead.{needs}")
    return "agrees with the portable back end"


def _check_fast_path(name: str, compare: Callable[[], Comparison | None]) -> str:
    """One case of it. Training decides for itself, at the model's own sizes."""
    from cas_lstm_plugins.ops.backends import root_cause
    from cas_lstm_plugins.ops.fast_paths import disabled_paths

    if name in disabled_paths():
        return "turned off by CAS_DISABLE"
    remedy = f"The plain path runs instead; CAS_DISABLE={name} skips the attempt."
    try:
        comparison = compare()
    except Exception as error:  # compilers and drivers raise all kinds
        raise RuntimeError(f"failed with {root_cause(error)}. {remedy}") from error
    if comparison is None:
        return "not used on a GPU of this age"
    if not comparison.error <= comparison.tolerance:
        raise RuntimeError(f"differs from the plain path by {comparison.error:.1e}. {remedy}")
    speed = "" if comparison.speedup is None else f", at {comparison.speedup:.1f} times its speed"
    return f"within {comparison.error:.0e} of the plain path{speed}"


def _compare_persistent_scan(device: torch.device) -> Comparison | None:
    import torch

    from cas_lstm_plugins.ops.recurrent.triton_backend.persistent import Case
    from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import LayerShape, fits_device

    if not fits_device(device):
        return None
    shape = LayerShape(inputs=48, hidden=64, gates=5, rounds=2, rank=8, capped=True, dtype=torch.float32, tf32=False)
    return Case(shape=shape, sequences=16, packed=False, fallback="triton", device=device).compare()


def _compare_spread_stack(device: torch.device) -> Comparison:
    from cas_lstm_plugins.ops.stack.nondeterministic.triton_backend import SpreadCase

    return SpreadCase(states=3, symbols=3, steps=32, device=device).compare()


def _compare_fused_optimizer(device: torch.device) -> Comparison:
    cas_lstm_plugins.register()
    from cas_lstm_plugins.plugin.optim.adam import compare_with_plain

    return compare_with_plain([7, 1000], device)


def _compare_replay(device: torch.device) -> Comparison:
    """A cell's forward and backward pass from a graph, on other inputs than it was captured with."""
    import torch

    from cas_lstm_plugins.nn import CASLSTM
    from cas_lstm_plugins.ops import graphs
    from cas_lstm_plugins.ops.fast_paths import Comparison

    with graphs.preserved_random_state(device):
        model = CASLSTM(32, 32, 2).to(device)
        x, other_x = torch.randn(2, 10, 4, 32, device=device)

    def gradients() -> torch.Tensor:
        parts = torch.autograd.grad(model(x)[0].square().sum(), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    gradients()  # the kernels check themselves here, which they cannot do during a capture
    replay = graphs.GraphRecorder(device).capture(gradients)
    x.copy_(other_x)
    expected = gradients()
    error = ((replay() - expected).norm() / expected.norm()).item()
    return Comparison(error=error, tolerance=1e-4, speedup=graphs.speedup(gradients, replay, device))


def _fast_path_checks(device_name: str, has_triton: bool) -> Iterator[_Check]:
    import torch

    device = torch.device(device_name)
    comparisons: dict[str, Callable[[torch.device], Comparison | None]] = {"fused-optimizer": _compare_fused_optimizer}
    if device.type == "cuda":
        if has_triton:
            comparisons |= {"persistent-scan": _compare_persistent_scan, "spread-stack": _compare_spread_stack}
        comparisons["replay"] = _compare_replay  # last, since a capture that fails can upset what follows
    for name, compare in comparisons.items():
        yield f"{name}, {device}", functools.partial(_check_fast_path, name, functools.partial(compare, device))


def _checks_on(device: str) -> Iterator[_Check]:
    import torch

    from cas_lstm_plugins.ops.backends import usable_backends
    from cas_lstm_plugins.ops.recurrent.dispatch import cudnn_check, gate_check
    from cas_lstm_plugins.ops.stack.dispatch import SUPERPOSITION, stack_check

    backends = usable_backends(torch.device(device))
    if device == "cpu":  # Triton's interpreter only if it is in use, and Numba even if it is broken
        interpreting = os.environ.get("CAS_BACKEND") == "triton" and "triton" in backends
        backends = ["triton", *_CPU_BACKENDS] if interpreting else _CPU_BACKENDS
    self_checks = [] if device == "cpu" else [(cudnn_check(torch.float32), "cudnn")]
    if "triton" in backends:
        self_checks.append((gate_check(torch.float32), "triton"))
        for shape in (SUPERPOSITION, (3, 3, 21)):
            self_checks += [(stack_check(shape, bounded), "triton") for bounded in (False, True)]
    for check, backend in self_checks:
        yield f"{check.name}, {device}", functools.partial(_run_self_check, check, backend, device)
    for backend in backends:
        yield f"{backend} back end, {device}", functools.partial(_check_backend, backend, device)
    yield from _fast_path_checks(device, has_triton="triton" in backends)


def _checks() -> Iterator[_Check]:
    yield "fairseq", _check_fairseq
    yield "device", _check_device
    try:
        import torch
    except ImportError:  # the checks above have said so
        return
    yield from _checks_on("cpu")
    first_of_each_kind: dict[str, int] = {}
    for index in devices.find_gpus().usable:
        first_of_each_kind.setdefault(torch.cuda.get_device_name(index), index)
    for index in first_of_each_kind.values():
        with torch.cuda.device(index):
            yield from _checks_on(f"cuda:{index}")


def diagnose() -> Iterator[Finding]:
    """Run every check, on the CPU and on one usable GPU of each kind."""
    for name, check in _checks():
        try:
            yield Finding(name=name, ok=True, detail=check())
        except Exception as error:  # whatever went wrong is the finding
            yield Finding(name=name, ok=False, detail=str(error) or type(error).__name__)
