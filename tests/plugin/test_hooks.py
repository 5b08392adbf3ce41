import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from fairseq import checkpoint_utils, utils
from fairseq.data.iterators import EpochBatchIterator
from fairseq.trainer import Trainer
from omegaconf import MissingMandatoryValue, OmegaConf

from cas_lstm_plugins.plugin import stopping
from cas_lstm_plugins.plugin.patches import hooks


def wait_until_signals_are_taken(pid):
    """Linux drops a signal while another of its kind is pending."""
    for _ in range(6000):
        if f"ShdPnd:\t{'0' * 16}" in Path(f"/proc/{pid}/status").read_text():
            return
        time.sleep(0.01)
    pytest.fail("The worker never took its signal.")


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
    wait_until_signals_are_taken(worker.pid)
    assert list(batches) == [1] * 19

    worker.terminate()
    worker.join(60)
    assert worker.exitcode == 0


def test_an_update_on_the_cpu_has_the_seed_that_fairseq_gives_it():
    hooks.install()
    cfg = SimpleNamespace(common=SimpleNamespace(seed=3))
    Trainer._set_seed(SimpleNamespace(device=torch.device("cpu"), cfg=cfg, get_num_updates=lambda: 4))
    drawn = torch.rand(3)
    utils.set_torch_seed(7)
    assert torch.equal(drawn, torch.rand(3))


def test_settings_are_read_as_omegaconf_resolves_them():
    hooks.install()
    part = {"count": 2, "rate": 0.5, "on": False, "none": None, "name": "x", "list": [1], "link": "${part.count}"}
    cfg = OmegaConf.create({"part": part | {"missing": "???"}, "alias": "${part}"})
    cfg.part.count = 3
    for section in (cfg.part, cfg.alias):
        assert [getattr(section, name) for name in part] == [3, 0.5, False, None, "x", [1], 3]
    with pytest.raises(MissingMandatoryValue):
        _ = cfg.part.missing
    OmegaConf.set_struct(cfg, True)
    assert not hasattr(cfg.part, "other")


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
