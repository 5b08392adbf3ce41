"""What is particular to the Triton kernels: compiling them, their barriers, and their self-checks."""

import collections
import importlib
import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from cas_lstm_plugins import UserError
from cas_lstm_plugins.nn import CASLSTM
from cas_lstm_plugins.ops import backends, nondeterministic_stack, superposition_stack
from cas_lstm_plugins.ops.recurrent import dispatch
from cas_lstm_plugins.ops.recurrent.dispatch import gate_check
from cas_lstm_plugins.ops.stack import StackState, guard
from cas_lstm_plugins.ops.stack.dispatch import SUPERPOSITION, chart_class, stack_check

pytest.importorskip("triton")
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent import Case
from cas_lstm_plugins.ops.recurrent.triton_backend.persistent_plan import LayerShape

pytestmark = [pytest.mark.short, pytest.mark.parametrize("backend", ["triton"]), pytest.mark.usefixtures("device")]


@pytest.fixture
def kernels(pytestconfig):
    """Every kernel in the package, by its full name."""
    from cas_lstm_plugins.ops.launching import Kernel

    root = pytestconfig.rootpath
    files = [path.relative_to(root) for path in root.glob("cas*/**/*.py") if "@kernel(warps" in path.read_text("utf-8")]
    names = [".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files]
    found = {f"{name}.{key}": value for name in names for key, value in vars(importlib.import_module(name)).items()}
    return {name: value for name, value in found.items() if isinstance(value, Kernel)}


@pytest.fixture
def watch(device, monkeypatch):
    if device.type != "cpu":
        pytest.skip("watches the interpreter")
    from tests.helpers.memory_watch import MemoryWatch

    return MemoryWatch(monkeypatch)


@pytest.fixture
def unchecked():
    for cached in (backends.fault, backends.passes):
        cached.cache_clear()
    yield
    for cached in (backends.fault, backends.passes):
        cached.cache_clear()


@pytest.fixture
def compile_kernels(pytestconfig, tmp_path):
    """Runs tools/compile_kernels.py with these arguments, and returns its report on each binary."""
    root = pytestconfig.rootpath
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path), "PYTHONPATH": str(root)}

    def run(*arguments):
        command = [sys.executable, root / "tools/compile_kernels.py", *arguments]
        return [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]

    return run


def test_every_kernel_compiles_once_for_each_gpu_dtype_and_automaton(backend, kernels, compile_kernels):
    compiled = collections.Counter((binary["kernel"], binary["gpu"]) for binary in compile_kernels())
    variants = {
        name: 2 if "recurrent.triton_backend._" in name or "nondeterministic" in name else 1 for name in kernels
    }
    assert len(kernels) == 14
    assert compiled == {(name, gpu): variants[name] for name in kernels for gpu in ("sm_80", "sm_90")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "count"),
    [(["stacks"], 8), (["bfloat16"], 80), *(([name, "wmt", "ptb"], 8) for name in ("float16", "tf32", "float32"))],
    ids=str,
)
def test_no_registers_spill_at_the_papers_sizes(backend, compile_kernels, arguments, count):
    binaries = compile_kernels(*arguments)
    assert len(binaries) == count
    allowed_bytes = 8 if arguments[0] == "float32" else 0  # docs/internals/gpu-kernels.md says why
    assert [binary for binary in binaries if binary["spilt"] > allowed_bytes] == []
    assert max(binary["shared"] for binary in binaries) <= 99 * 1024  # the least of any GPU since Ampere


def test_no_kernel_races_or_strays(backend, kernels, watch, device, poisoned_buffers, monkeypatch):
    for check in (gate_check(torch.float64), *map(stack_check, [SUPERPOSITION, (3, 3, 21)])):
        assert check.error(backend, device) < 1e-12
    for shape in (SUPERPOSITION, (3, 3, 21)):
        assert stack_check(shape, bounded=True).error(backend, device) < 1e-12
    with monkeypatch.context() as patch:  # the persistent scan with a GPU's tiles, all in one program
        patch.setattr(backends, "processors", lambda device: 132)
        patch.setattr("cas_lstm_plugins.ops.recurrent.triton_backend.persistent.most_tiles", lambda plan, sequences: 1)
        for rounds in (0, 3):
            shape = LayerShape(5, 17, gates=5, rounds=rounds, rank=3, capped=True, dtype=torch.float32, tf32=False)
            case = Case(shape, sequences=4, packed=True, fallback=backend, device=device)
            assert case.check().error("persistent", device) < 1e-5
    assert watch.kernels == set(kernels.values())
    # In pieces, and with many configurations.
    for kind, shape in [("superposition", (3,)), ("nondeterministic", (2, 9, 38))]:
        actions, results = torch.rand(2, 4, *shape, dtype=torch.float64, requires_grad=True), []
        for chart in (chart_class(kind, name)() for name in (backend, "reference")):
            loss = sum(chart.advance(piece).sin().sum() for piece in actions.split([2, 1, 1], dim=1))
            results.append((loss, *torch.autograd.grad(loss, actions)))
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("check", [gate_check(torch.float64), stack_check((3,)), stack_check((2, 2, 10))])
def test_the_watch_sees_a_missing_barrier(backend, check, watch, device, monkeypatch):
    monkeypatch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_barrier", lambda builder: None)
    with pytest.raises(Exception, match="no barrier"):
        check.outcome(backend, device)


@pytest.mark.parametrize("shape", [(3,), (2, 1, 6)])
@pytest.mark.parametrize("bound", [None, 3])
def test_launches_do_not_grow_with_length(backend, shape, bound, monkeypatch):
    def run(steps):
        actions = torch.rand(2, steps, *shape, requires_grad=True)
        state = StackState(None if shape == (3,) else torch.ones(2, 1), backend, bound)
        with guard.deferred_range_checks():  # with no kernels, a window's check would fail
            state.advance(actions, torch.ones(2, steps, 1))[0].sum().backward()

    run(1)  # the check
    counts, launches = [], []
    monkeypatch.setattr("cas_lstm_plugins.ops.launching.Kernel.__call__", lambda *given, **more: launches.append(1))
    for steps in (2, 6):
        launches.clear()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            run(steps)
        counts.append((len(launches), len(profile.events())))
    has_ceiling = bound is not None and shape != (3,)
    assert counts[0] == counts[1] and counts[0][0] == 2 + has_ceiling


def test_nothing_is_made_on_the_default_device(backend, device):
    actions, x = torch.randn(2, 3, 2, 1, 6, requires_grad=True), torch.randn(2, 3, 3, requires_grad=True)
    mask, rnn = (
        torch.arange(3) >= torch.tensor([[3], [2]]),
        [CASLSTM(3, 4, 2, cell=cell, backend=backend) for cell in ("cas", "lstm")],
    )
    with torch.device("meta"):
        results = [superposition_stack(x, x, padding_mask=mask, backend=backend), *(one(x)[0] for one in rnn)]
        results.append(nondeterministic_stack(actions, x, x[0, 0], padding_mask=mask, backend=backend))
        results.append(nondeterministic_stack(actions, x, x[0, 0], window=2, padding_mask=mask, backend=backend))
        results.append(superposition_stack(x, x, depth=2, padding_mask=mask, backend=backend))
        results += torch.autograd.grad(sum(part.sum() for part in results), (actions, x))
    assert all(part.device == device and part.isfinite().all() for part in results)


@pytest.mark.parametrize(("cell", "layers"), [("lstm", 3), ("cas", 0)])
def test_layers_whose_cells_stay_put_fall_back_to_cudnn(backend, cell, layers, monkeypatch):
    monkeypatch.setenv("CAS_DISABLE", "persistent-scan")
    model, calls, scan = CASLSTM(3, 4, 3, cell=cell, backend=backend), [], dispatch.cudnn_scan
    model(torch.randn(2, 2, 3))  # the check
    monkeypatch.setattr(dispatch, "cudnn_scan", lambda *arguments: calls.append(1) or scan(*arguments))
    assert model(torch.randn(5, 2, 3))[1][1].isfinite().all() and len(calls) == layers


def wrong_gradient(launch):
    def run(kernel, programs, *arguments):
        launch(kernel, programs, *arguments)
        if len(arguments) == 10:  # the superposition stack's backward pass
            arguments[7].mul_(1 + 1e-6)

    return run


def no_compiler(launch):
    def run(*arguments):
        raise ValueError("at 3:4:\n  ^") from RuntimeError("Failed to find C compiler.\nSet CC.")

    return run


@pytest.mark.parametrize(("spoil", "cause"), [(wrong_gradient, "disagreed .* by 1.0e-06"), (no_compiler, "C compiler")])
def test_a_faulty_kernel_is_dropped_or_if_forced_refused(backend, spoil, cause, unchecked, monkeypatch, caplog, device):
    from cas_lstm_plugins.ops.launching import Kernel

    monkeypatch.setattr(Kernel, "__call__", spoil(Kernel.__call__))
    monkeypatch.delenv("CAS_BACKEND", raising=False)
    x = torch.rand(1, 2, 3)
    with pytest.raises(UserError, match=f"superposition stack .*{cause}"):
        superposition_stack(x, x, backend=backend)
    error = backends.SelfCheck.error  # what a GPU would be asked, this device answers
    monkeypatch.setattr(backends.SelfCheck, "error", lambda check, name, gpu: error(check, name, device))
    gpu, check = torch.device("cuda", 0), stack_check(SUPERPOSITION)
    assert [backends.choose_backend("auto", gpu, check) for _ in range(2)] == ["torch", "torch"]
    assert len(caplog.records) == 1 and "cuda:0" in caplog.text and "casctl doctor" in caplog.text


def test_a_self_check_is_unseen_by_its_caller(backend, unchecked):
    x, random_state = torch.randn(3, 2, 3, requires_grad=True), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast(x.device.type):
        superposition_stack(x.detach(), x.detach(), backend=backend)
    assert torch.equal(random_state, torch.get_rng_state())
    model = CASLSTM(3, 4, 2, backend=backend)
    gradients = [torch.autograd.grad(y.sum(), x) for y in (checkpoint(model, x, use_reentrant=False)[0], model(x)[0])]
    torch.testing.assert_close(*gradients)
