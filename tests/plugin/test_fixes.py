import argparse
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq.data import TokenBlockDataset, data_utils
from fairseq.data.indexed_dataset import MMapIndexedDataset, MMapIndexedDatasetBuilder
from fairseq.data.iterators import BufferedIterator
from fairseq.distributed import utils as distributed_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer
from omegaconf import OmegaConf

from cas_lstm_plugins import UserError
from cas_lstm_plugins.plugin import patches
from cas_lstm_plugins.plugin.patches import fixes


def test_what_fairseq_stores_loads_without_pickle(tmp_path):
    torch.save([argparse.Namespace(a=1), np.arange(3), np.float64(0.5), np.ones(1, np.float32)], tmp_path / "file")
    namespace, counts, number, _ = torch.load(tmp_path / "file", weights_only=True)
    assert (namespace.a, counts.tolist(), number) == (1, [0, 1, 2], 0.5)


def test_sentence_blocks_can_be_built():
    sentences = [torch.tensor([5, 6, 2]), torch.tensor([7, 2])]
    blocks = TokenBlockDataset(sentences, [3, 2], block_size=9, pad=1, eos=2, break_mode="eos")
    assert [blocks[n].tolist() for n in range(2)] == [[5, 6, 2], [7, 2]]


@pytest.mark.parametrize("count", [5, 16, 20, 99])
def test_every_sentence_gets_into_a_batch(count):
    batches = data_utils.batch_by_size(
        iter(range(count)), lambda n: n + 1, max_tokens=400, required_batch_size_multiple=8
    )
    assert np.concatenate(batches).tolist() == list(range(count))
    assert all(len(batch) * (batch[-1] + 1) <= 400 for batch in batches)


def test_offsets_beyond_two_gibibytes(tmp_path):
    builder = MMapIndexedDatasetBuilder(str(tmp_path / "data.bin"), np.int32)
    builder._sizes = list(np.full(4, 2**28, np.int32))
    builder.finalize(str(tmp_path / "data.idx"))
    index = MMapIndexedDataset.Index(str(tmp_path / "data.idx"))
    assert [index[n][0] for n in range(4)] == [n * 2**30 for n in range(4)]


def test_a_copy_that_is_cut_short_leaves_the_old_checkpoint(tmp_path, monkeypatch):
    new, last = tmp_path / "new.pt", tmp_path / "last.pt"
    new.write_text("new")
    last.write_text("old")

    def cut_short(source, target):
        Path(target).write_text("n")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(shutil, "copyfile", cut_short)
        PathManager.copy(str(new), str(last), overwrite=True)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["new", "old"]
    assert PathManager.copy(str(new), str(last), overwrite=True)
    assert last.read_text() == "new"


def test_a_patch_that_has_nothing_to_patch_says_so(monkeypatch):
    monkeypatch.delattr(Trainer, "_check_grad_norms")
    with pytest.raises(UserError, match=r"no fairseq\.trainer\.Trainer\._check_grad_norms, .* ve-fairseq 0\.12\.3"):
        fixes.report_nan_as_divergence()
    assert not hasattr(Trainer, "_check_grad_norms")


def test_a_fairseq_that_lacks_a_patched_module_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "fairseq.optim.fp16_optimizer", None)
    monkeypatch.delitem(sys.modules, "cas_lstm_plugins.plugin.patches.fixes")
    monkeypatch.delattr(patches, "fixes")
    with pytest.raises(UserError, match=r"installed fairseq has no fairseq\.optim\.fp16_optimizer"):
        patches.apply.__wrapped__()


@pytest.mark.parametrize(
    ("norms", "message"),
    [([math.nan, math.nan], "gradients are Nan/Inf"), ([1.0, math.inf], "gradients are Nan/Inf"), ([1, 2], "inconsis")],
)
def test_on_several_gpus_a_gradient_that_is_not_finite_is_divergence(monkeypatch, norms, message):
    monkeypatch.setattr(distributed_utils, "all_reduce", lambda buffer, group: buffer.copy_(torch.tensor(norms)))
    trainer = SimpleNamespace(
        _grad_norm_buf=torch.zeros(2, dtype=torch.float64),
        data_parallel_rank=0,
        data_parallel_process_group=None,
        cfg=SimpleNamespace(common=SimpleNamespace(amp=False)),
    )
    with pytest.raises(FloatingPointError, match=message):
        Trainer._check_grad_norms(trainer, torch.tensor(norms[0]))


@pytest.mark.parametrize("cpu", [True, False])
def test_a_rank_of_a_cpu_run_touches_no_gpu(monkeypatch, cpu):
    touched = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", touched.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: touched.append("current_device"))
    monkeypatch.setattr(distributed_utils, "distributed_init", lambda cfg: 1)
    for name, value in {"MASTER_ADDR": "localhost", "MASTER_PORT": "1", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    ranks = {"distributed_world_size": 2, "distributed_init_method": None, "pipeline_model_parallel": False}
    cfg = OmegaConf.create({"common": {"cpu": cpu, "tpu": False}, "distributed_training": ranks | {"tpu": False}})
    batches = []

    distributed_utils.call_main(cfg, lambda cfg: batches.extend(BufferedIterator(2, ["a", "b"])))

    assert batches == ["a", "b"]
    assert touched == ([] if cpu else [1, 1, "current_device"])
    assert torch.cuda.is_available()
