import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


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
