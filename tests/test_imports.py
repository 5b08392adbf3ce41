import subprocess
import sys

import pytest

REGISTERED = "from fairseq.models import ARCH_MODEL_REGISTRY as known; assert 'cas_lstm_small' in known"


@pytest.mark.parametrize(
    "script",
    [
        "import casctl.app; assert not {'torch', 'fairseq', 'numba'} & set(sys.modules)",
        "import cas_lstm_plugins.nn, cas_lstm_plugins.ops; assert 'fairseq' not in sys.modules",
        f"import cas_lstm_plugins as c; c.register(); c.register(); {REGISTERED}; assert not logging.root.handlers",
        f"import fairseq, cas_lstm_plugins.nn; {REGISTERED}; assert logging.root.level == logging.INFO",
    ],
    ids=["help needs no torch", "nn needs no fairseq", "plugin first", "fairseq first"],
)
def test_import_order(script, pytestconfig):
    prelude = "import logging, sys; sys.path.insert(1, 'cli'); "
    subprocess.run([sys.executable, "-c", prelude + script], cwd=pytestconfig.rootpath, check=True)
