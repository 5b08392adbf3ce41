"""Streams as fairseq's batches, and the states that pass from each to the next."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, read_tokens
from cas_lstm_plugins.text.vocabularies.subwords import PAD

_MOST_LINES_SHIFTED = 100


class Corpus(FairseqDataset):
    """A split's tokens end to end, left on disk."""

    def __init__(self, prefix: Path) -> None:
        self.tokens = read_tokens(prefix)
        index = MMapIndexedDataset.Index(f"{prefix}.idx")
        self.sizes = np.array(index.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def random_shift(self, seed: int, epoch: int) -> int:
        """The tokens in up to 100 lines, forwards or backwards from the start."""
        most = min(_MOST_LINES_SHIFTED, len(self))
        lines = np.random.default_rng([seed, epoch]).integers(-most, most + 1)
        if lines >= 0:
            return int(self.sizes[:lines].sum())
        return -int(self.sizes[lines:].sum())


class Windows(FairseqDataset):
    """Each item is a batch: one window of one of `groups` runs of streams, in the order (window, group).

    fairseq gives batches to ranks in turn, so if `groups` is a multiple of their number, each stays with one rank.
    A stream starts afresh in its first window, and in any other with probability `reset`.
    """

    def __init__(self, streams: Streams, groups: int, reset: float = 0.0, seed: tuple[int, ...] = ()) -> None:
        self.streams = streams
        self.groups = groups
        self.reset = reset
        self.seed = seed

    def __len__(self) -> int:
        return len(self.streams) * self.groups

    def __getitem__(self, index: int) -> dict[str, Any]:
        window, group = divmod(index, self.groups)
        count = self.streams.count
        rows = slice(math.ceil(count * group / self.groups), math.ceil(count * (group + 1) / self.groups))
        if rows.start == rows.stop:
            return {}
        inputs, targets = self.streams.window_at(window, rows)
        # Drawn for all streams at once, so that how they are grouped changes nothing.
        draws = np.random.default_rng([*self.seed, window]).random(count)
        fresh = draws < (self.reset if window else 1)
        return {
            "id": torch.arange(rows.start, rows.stop),
            "nsentences": len(inputs),
            "ntokens": int(targets.ne(PAD).sum()),
            "net_input": {"src_tokens": inputs},
            "target": targets,
            "first_stream": rows.start,
            "fresh": torch.from_numpy(fresh[rows]),
        }

    def collater(self, samples: list[dict[str, Any]]) -> dict[str, Any]:
        return samples[0] if samples else {}


class CarriedStates:
    """The states [rows, ...] of this rank's groups of streams, by each group's first stream."""

    def __init__(self, gathered: Tensor | None = None) -> None:
        self._by_group: dict[int, Tensor] = {}
        self.gathered = gathered  # the states of all ranks' streams, as of the last `gather`

    def before(self, sample: dict[str, Any]) -> Tensor | None:
        """The states from which this batch starts. None is all zeros."""
        first = sample["first_stream"]
        fresh = sample["fresh"]
        states = self._by_group.get(first)
        if states is None and self.gathered is not None:
            states = self.gathered[first : first + len(fresh)].to(fresh.device)
        if states is None or len(states) != len(fresh):  # a resumed run may have more streams
            return None
        return states.masked_fill(fresh.view(-1, *[1] * (states.dim() - 1)), 0)

    def keep(self, sample: dict[str, Any], states: Tensor | None) -> None:
        """Note the states in which this batch ended."""
        if states is not None:
            self._by_group[sample["first_stream"]] = states

    def gather(self) -> None:
        """Fill in `gathered`. All ranks must call this together."""
        local = {first: states.cpu() for first, states in self._by_group.items()}
        by_rank: list[Any] = [local]
        if torch.distributed.is_initialized():
            by_rank = [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(by_rank, local)
        groups = {first: states for of_rank in by_rank for first, states in of_rank.items()}
        if groups:
            self.gathered = torch.cat([groups[first] for first in sorted(groups)])
