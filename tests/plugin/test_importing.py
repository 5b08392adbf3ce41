"""What importing the package does to the program around it. Each test needs an interpreter of its own."""

import subprocess
import sys

import pytest

PRELUDE = """
import builtins, gc, logging, signal, sys

def settings():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return logging.root.level, list(logging.root.handlers), handlers, gc.isenabled(), builtins.__import__
"""
REGISTERED = """
from fairseq.models import ARCH_MODEL_REGISTRY
assert "cas_lstm_small" in ARCH_MODEL_REGISTRY
"""


@pytest.fixture
def run_script(pytestconfig):
    def run_script(script):
        subprocess.run([sys.executable, "-c", PRELUDE + script + REGISTERED], cwd=pytestconfig.rootpath, check=True)

    return run_script


def test_after_fairseq_the_users_logging_and_signals_stay(run_script):
    run_script("""
logging.basicConfig(level=logging.DEBUG)
import fairseq.trainer
before = settings()
stock_train_step = fairseq.trainer.Trainer.train_step
from cas_lstm_plugins.nn import CASLSTM
assert settings() == before and logging.root.level == logging.DEBUG
assert fairseq.trainer.Trainer.train_step is stock_train_step, "only our tasks switch the hooks on"
""")


def test_before_fairseq_they_stay_too_and_slow_libraries_load_on_first_use(run_script):
    run_script("""
before = settings()
import cas_lstm_plugins.nn
assert settings() == before
cas_lstm_plugins.register()
cas_lstm_plugins.register()
assert settings() == before and not logging.root.handlers
assert not {"sklearn", "scipy.stats", "tensorboard", "torch._dynamo"} & set(sys.modules)

from fairseq.criterions.sentence_prediction import pearson_and_spearman
from fairseq.tasks.audio_classification import sklearn_metrics
assert pearson_and_spearman([1, 2, 3], [1, 4, 9])["spearmanr"] == 1
assert sklearn_metrics.auc([0, 1], [0, 1]) == 0.5
""")
