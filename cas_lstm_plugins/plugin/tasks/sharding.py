"""Sharing an epoch's batches among the ranks."""

import math
from typing import Any

import numpy as np
from fairseq.data import data_utils
from fairseq.data.iterators import EpochBatchIterator, ShardedIterator


class ShardedBatchIterator(EpochBatchIterator):
    """Cuts each batch into `pieces` before sharding, so that more ranks than batches can share one update.

    A rank takes `per_update` pieces for an update; a checkpoint counts its place in the epoch by that.
    """

    def __init__(self, dataset: Any, batches: Any, pieces: int, per_update: int, **options: Any) -> None:
        super().__init__(dataset, dataset.collater, batches, persistent_workers=False, **options)
        self.pieces = pieces
        self.per_update = per_update

    def __len__(self) -> int:
        return math.ceil(len(self.frozen_batches) * self.pieces / self.num_shards)

    def ordered_batches(self, epoch: int, fix_batches_to_gpus: bool, shuffle: bool) -> list[Any]:
        if self.pieces == 1:
            return super().ordered_batches(epoch, fix_batches_to_gpus, shuffle)
        batches = list(self.frozen_batches)
        if shuffle:
            with data_utils.numpy_seed(self.seed + epoch):  # the order that uncut batches get
                np.random.shuffle(batches)
        pieces = [batch[first :: self.pieces] for batch in batches for first in range(self.pieces)]
        shard = list(ShardedIterator(pieces, self.num_shards, self.shard_id, fill_value=[]))
        if self._supports_prefetch:
            self.dataset.prefetch([index for piece in shard for index in piece])
        return shard
