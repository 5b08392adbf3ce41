"""What every test shares. With this, those in ops/ need torch, numpy, pytest and hypothesis, and nothing else."""

import importlib.util
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from cas_lstm_plugins.ops import linear
from cas_lstm_plugins.ops.backends import usable_backends

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.register_profile("fuzz", deadline=None, database=None, max_examples=2000, derandomize=False)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", type=torch.device, default="cpu", help="where the operators' tests run")
    parser.addoption("--slow", action="store_true", help="also run the tests that are marked slow")


def pytest_configure(config):
    if config.getoption("device").type == "cpu":
        os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")  # or trainings would be interpreted too
        if importlib.util.find_spec("triton"):
            interpreter = importlib.import_module("tests.helpers.quick_interpreter")
            interpreter.speed_up()
            interpreter.mend_comparisons()
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # for `poisoned_buffers`
    linear._tokens_announced = 1 << 30  # as in a process that has worked for a while, whichever test comes first
    if importlib.util.find_spec("fairseq"):  # only now: it imports Triton, which reads that variable once
        config.pluginmanager.import_plugin("tests.helpers.trained")


def pytest_collection_modifyitems(config, items):
    """Leaves out slow tests, back ends that cannot run, and on the CPU all but the short cases of Triton."""
    usable = {*usable_backends(config.getoption("device")), None}
    interpreted = config.getoption("device").type == "cpu" and os.environ.get("CAS_BACKEND") != "triton"

    def wanted(item):
        if item.get_closest_marker("slow") and not config.getoption("slow"):
            return False
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "triton" and interpreted and not item.get_closest_marker("short"):
            return False
        return backend in usable

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture
def device(pytestconfig):
    """Makes --device the default one, with full float32 precision."""
    device = pytestconfig.getoption("device")
    if device.type == "cpu":
        yield device
        return
    with device, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield torch.empty(0).device


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """The folder of reference vectors and real corpora."""
    if not os.environ.get("CAS_TEST_DATA"):
        pytest.skip("CAS_TEST_DATA does not name a folder of reference vectors and corpora")
    return Path(os.environ["CAS_TEST_DATA"])


@pytest.fixture
def poisoned_buffers():
    """Fills uninitialised tensors with NaN, so that a kernel that skips an element cannot pass."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
