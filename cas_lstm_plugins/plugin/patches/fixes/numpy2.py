"""What numpy 2 changed under fairseq."""

import types
from typing import Any

import numpy as np
from fairseq.data.indexed_dataset import MMapIndexedDatasetBuilder

from cas_lstm_plugins.plugin.patches.patching import replace, require


def restore_compat_long() -> None:
    """fairseq's language-model data reads `np.compat.long`, which is gone."""
    if not hasattr(np, "compat"):
        vars(np)["compat"] = types.SimpleNamespace(long=int)


def widen_index_offsets() -> None:
    """Sizes merged from several workers stay int32, so the offsets into a data file above 2 GiB turn negative."""
    stock = require(MMapIndexedDatasetBuilder, "finalize")

    def finalize(self: Any, index_file: str) -> None:
        self._sizes = [int(size) for size in self._sizes]
        stock(self, index_file)

    replace(MMapIndexedDatasetBuilder, "finalize", finalize)
