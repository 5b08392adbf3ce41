import multiprocessing
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.data.iterators import EpochBatchIterator

from cas_lstm_plugins.plugin import stopping
from cas_lstm_plugins.plugin.patches import hooks


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who sent a signal")
@pytest.mark.parametrize("name", ["TERM", "INT"])
def test_loader_workers_outlast_a_signal_from_outside_but_obey_their_parent(name):
    hooks.install()
    others = set(multiprocessing.active_children())
    dataset = torch.utils.data.TensorDataset(torch.arange(20))
    batches = EpochBatchIterator(dataset, len, [[index] for index in range(20)], num_workers=1).next_epoch_itr()
    assert next(batches) == 1
    [worker] = set(multiprocessing.active_children()) - others

    subprocess.run(["sh", "-c", f"kill -{name} {worker.pid}"], check=True)
    assert list(batches) == [1] * 19

    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_outside_fairseqs_training_script_no_stop_rule_is_obeyed():
    import fairseq_cli.train

    stock = fairseq_cli.train.validate_and_save
    assert not stopping.take_over_stopping()
    assert fairseq_cli.train.validate_and_save is stock


@pytest.mark.parametrize(
    ("best", "maximize", "save_interval", "expected"),
    [(None, False, 1000, True), (3.0, False, 1000, True), (1.0, False, 1000, False), (1.0, True, 1000, True),
     (3.0, True, 1000, False), (1.0, False, 0, True)],
)  # fmt: skip
def test_between_scheduled_saves_only_a_new_best_is_written(monkeypatch, best, maximize, save_interval, expected):
    monkeypatch.setattr(checkpoint_utils.save_checkpoint, "best", best, raising=False)
    options = {"maximize_best_checkpoint_metric": maximize, "save_interval_updates": save_interval}
    cfg = SimpleNamespace(checkpoint=SimpleNamespace(keep_best_checkpoints=-1, **options))
    assert stopping._is_worth_saving(cfg, score=2.0) == expected
