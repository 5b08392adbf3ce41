"""Which sentences get into a batch."""

from typing import Any

import numpy as np
from fairseq.data import data_utils


def keep_last_batch() -> None:
    """fairseq drops a last batch whose size is no multiple of 8, and so the longest sentences, even from a test set."""
    stock = data_utils.batch_by_size

    def batch_by_size(indices: Any, *args: Any, **kwargs: Any) -> Any:
        indices = indices if isinstance(indices, np.ndarray) else np.fromiter(indices, np.int64)
        batches = stock(indices, *args, **kwargs)
        rest = indices[sum(map(len, batches)) :]
        return [*batches, rest] if len(rest) else batches

    data_utils.batch_by_size = batch_by_size
