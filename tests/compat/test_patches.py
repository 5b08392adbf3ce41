import argparse
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from fairseq.data import TokenBlockDataset, data_utils
from fairseq.data.indexed_dataset import MMapIndexedDataset, MMapIndexedDatasetBuilder
from fairseq.file_io import PathManager

from cas_lstm_plugins.compat import allocator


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
        target.write(b"n")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(shutil, "copyfileobj", cut_short)
        PathManager.copy(str(new), str(last), overwrite=True)
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["new", "old"]
    assert PathManager.copy(str(new), str(last), overwrite=True)
    assert last.read_text() == "new"


@pytest.mark.skipif(sys.platform != "linux", reason="glibc only")
def test_allocator_is_tuned_unless_the_user_has_done_so(monkeypatch):
    calls = []
    monkeypatch.setattr(allocator.platform, "libc_ver", lambda: ("glibc", "2.36"))
    monkeypatch.setattr(allocator.ctypes, "CDLL", lambda _: types.SimpleNamespace(mallopt=lambda *a: calls.append(a)))
    monkeypatch.delenv("MALLOC_MMAP_THRESHOLD_", raising=False)
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1")
    allocator.keep_freed_memory()
    assert not calls
    monkeypatch.delenv("MALLOC_TRIM_THRESHOLD_")
    allocator.keep_freed_memory()
    assert len(calls) == 2
