"""Checks that this installation computes what it should."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import cas_lstm_plugins
from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.pipeline.environment import FAIRSEQ_DISTRIBUTIONS, versions


@dataclass(frozen=True)
class Finding:
    name: str
    ok: bool
    detail: str


def _fairseq() -> str:
    installed = [name for name in FAIRSEQ_DISTRIBUTIONS if name in versions()]
    if len(installed) > 1:
        raise RuntimeError(f"{' and '.join(installed)} overwrite each other. Uninstall them all, then install one.")
    cas_lstm_plugins.register()
    from fairseq.data.data_utils_fast import batch_by_size_vec  # noqa: F401 (compiled, and needed by every training)
    from fairseq.models import ARCH_MODEL_REGISTRY

    if missing := ARCHITECTURES.keys() - ARCH_MODEL_REGISTRY.keys():
        raise RuntimeError(f"{', '.join(sorted(missing))} did not register. Reinstall cas-lstm-plugins.")
    return f"{len(ARCHITECTURES)} architectures registered"


def _device() -> str:
    import torch

    from cas_lstm_plugins.ops.backends import choose_backend

    gpus = [torch.cuda.get_device_name(n) for n in range(torch.cuda.device_count())]
    backend = choose_backend("auto", torch.device("cuda" if gpus else "cpu"))
    return f"{', '.join(gpus) or f'no GPU, {torch.get_num_threads()} CPU threads'}; the back end in use is {backend}"


def _agrees(backend: str, device: str) -> str:
    import torch

    from cas_lstm_plugins.nn import CASLSTM, StackAttention
    from cas_lstm_plugins.ops.stack import KINDS

    results = []
    for name in (backend, "reference"):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            stacks = (StackAttention(37, kind, backend=name) for kind in KINDS)
            model = torch.nn.Sequential(*stacks, CASLSTM(37, 100, 2, backend=name)).to(device)
            x = torch.randn(9, 17, 37).to(device)
        output = model(x)[0]
        results.append((output, *torch.autograd.grad(output.square().sum(), list(model.parameters()))))
    error = torch.stack([(ours - plain).norm() / plain.norm() for ours, plain in zip(*results, strict=True)]).max()
    if not error < 1e-4:
        raise RuntimeError(f"differs from the reference by {error:.1e}. Set CAS_BACKEND=reference, and report this.")
    return f"outputs and gradients within {error:.0e} of the reference"


def _checks() -> Iterator[tuple[str, Callable[[], str]]]:
    yield "fairseq", _fairseq
    yield "device", _device
    for backend in ("numba", "torch"):
        yield f"{backend} back end, CPU", functools.partial(_agrees, backend, "cpu")
    try:
        import torch
    except ImportError:  # the checks above have said so
        return
    if torch.cuda.is_available():
        yield "torch back end, GPU", functools.partial(_agrees, "torch", "cuda")


def diagnose() -> Iterator[Finding]:
    for name, check in _checks():
        try:
            yield Finding(name, True, check())
        except Exception as error:  # whatever went wrong is the finding
            yield Finding(name, False, str(error) or type(error).__name__)
