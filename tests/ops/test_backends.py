import pytest
import torch

from cas_lstm_plugins import UserError
from cas_lstm_plugins.ops import backends
from cas_lstm_plugins.ops.backends import choose_backend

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
