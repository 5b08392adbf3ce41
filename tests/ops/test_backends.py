from types import SimpleNamespace

import pytest
import torch

from cas_lstm_plugins import UserError, doctor
from cas_lstm_plugins.ops import backends
from cas_lstm_plugins.ops.backends import choose_backend
from cas_lstm_plugins.ops.recurrent.dispatch import backend_in_use, gate_check
from tests.helpers.gpu_mocks import H100, pretend_gpus

CPU, GPU, META = map(torch.device, ("cpu", "cuda", "meta"))


@pytest.mark.parametrize(("installed", "expected"), [(True, ["numba", "triton", "torch"]), (False, ["torch"] * 3)])
def test_each_device_gets_the_best_that_is_installed(monkeypatch, installed, expected):
    monkeypatch.delenv("CAS_BACKEND", raising=False)
    for name in ("_has_triton", "_numba_works"):
        monkeypatch.setattr(backends, name, lambda: installed)
    assert [choose_backend("auto", device) for device in (CPU, GPU, META)] == expected


def test_a_back_end_that_is_named_runs_or_raises(monkeypatch):
    monkeypatch.setenv("CAS_BACKEND", "reference")
    assert (choose_backend("auto", CPU), choose_backend("torch", CPU)) == ("reference", "torch")
    monkeypatch.setenv("CAS_BACKEND", "nunba")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    for name, device, installed, message in [
        ("auto", CPU, True, "Did you mean 'numba'"),
        ("numba", META, True, "CPU only"),
        ("triton", CPU, True, "runs on a GPU, not on cpu"),
        ("triton", GPU, False, "needs Triton"),
    ]:
        monkeypatch.setattr(backends, "_has_triton", lambda installed=installed: installed)
        with pytest.raises(UserError, match=message):
            choose_backend(name, device)


@pytest.fixture
def gpu_with_no_compiler(monkeypatch):
    """Triton is installed, and fails as it does in a container with no gcc."""

    def no_compiler(check, backend, device):
        raise RuntimeError("Failed to find C compiler")

    def forget():
        for cached in (backends.fault, backends.passes, backends._keep_torch_off_triton):
            cached.cache_clear()

    monkeypatch.delenv("CAS_BACKEND", raising=False)
    monkeypatch.setattr(backends, "_has_triton", lambda: True)
    monkeypatch.setattr(backends.SelfCheck, "error", no_compiler)
    forget()
    yield torch.device("cuda", 0)
    forget()


@pytest.mark.parametrize("asked", ["auto", "torch"])
def test_where_triton_does_not_run_torch_is_kept_off_it_too(monkeypatch, gpu_with_no_compiler, asked):
    native = SimpleNamespace(available_dsls=["triton"], triton=SimpleNamespace(enabled=True))
    monkeypatch.setattr(backends, "torch", SimpleNamespace(backends=SimpleNamespace(python_native=native)))
    monkeypatch.setenv("CAS_BACKEND", asked)
    assert choose_backend("torch", gpu_with_no_compiler) == "torch"
    assert native.triton.enabled  # one module's choice is not the whole program's
    assert backend_in_use(gpu_with_no_compiler) == "torch"
    assert not native.triton.enabled


def test_the_doctor_names_what_runs_and_the_compiler(monkeypatch, gpu_with_no_compiler):
    pretend_gpus(monkeypatch, [H100])
    assert doctor._check_device().endswith("the back end in use is torch")
    with pytest.raises(RuntimeError, match=r"gcc.*Python\.h"):
        doctor._run_self_check(gate_check(torch.float32), "triton", "cuda:0")
