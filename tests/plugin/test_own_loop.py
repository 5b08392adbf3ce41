"""Our tasks in a training loop that is not fairseq's."""

import signal

import fairseq_cli.train  # noqa: F401 (having imported the script must not count as running it)
import pytest
import torch

from cas_lstm_plugins.plugin.stopping import StopRule
from cas_lstm_plugins.plugin.tasks.training import TrainingConfig, TrainingTask

SIGNALS = (signal.SIGINT, signal.SIGTERM)


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


def test_signals_are_left_to_the_loops_owner():
    before = handlers()
    TrainingTask(TrainingConfig()).begin_epoch(1, torch.nn.Linear(1, 1))
    assert handlers() == before


def test_a_stop_rule_gives_the_signals_back():
    before, rule = handlers(), StopRule()
    rule.listen_for_signals()
    try:
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
    finally:
        rule.stop_listening()
    assert rule.interrupted and handlers() == before


@pytest.mark.parametrize("tf32", [False, True])
def test_tf32_is_allowed_only_once_training_begins(tf32):
    task = TrainingTask(TrainingConfig(tf32=tf32))
    assert not torch.backends.cuda.matmul.allow_tf32
    try:
        task.begin_epoch(1, torch.nn.Linear(1, 1))
        assert torch.backends.cuda.matmul.allow_tf32 == tf32
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False
