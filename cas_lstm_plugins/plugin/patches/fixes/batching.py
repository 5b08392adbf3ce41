"""Which sentences get into a batch."""

from typing import Any

import numpy as np
from fairseq.data import data_utils

from cas_lstm_plugins.plugin.patches.patching import replace, require


def keep_last_batch() -> None:
    """fairseq drops a last batch whose size is no multiple of 8, and so the longest sentences, even from a test set."""
    stock = require(data_utils, "batch_by_size")

    def batch_by_size(indices: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(indices, np.ndarray):
            indices = np.fromiter(indices, np.int64)
        batches = stock(indices, *args, **kwargs)
        dropped = indices[sum(map(len, batches)) :]
        return [*batches, dropped] if len(dropped) else batches

    replace(data_utils, "batch_by_size", batch_by_size)
