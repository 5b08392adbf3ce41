"""Streams as fairseq's batches, and the states that pass from each to the next."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, Tokens
from cas_lstm_plugins.corpora.subwords import PAD
from cas_lstm_plugins.errors import UserError

_MOST_LINES_SHIFTED = 100


class Corpus(FairseqDataset):
    """A split's tokens end to end, left on disk."""

    def __init__(self, prefix: Path) -> None:
        if not MMapIndexedDataset.exists(str(prefix)):
            raise UserError(f"{prefix}.bin does not exist. Give a split of a folder from `casctl preprocess lm`.")
        index = MMapIndexedDataset.Index(f"{prefix}.idx")
        self.sizes = np.array(index.sizes)
        self.tokens: Tokens = np.memmap(f"{prefix}.bin", index.dtype, "r")

    def __len__(self) -> int:
        return len(self.sizes)

    def random_shift(self, seed: int, epoch: int) -> int:
        """The tokens in up to 100 lines, forwards or backwards from the start."""
        most = min(_MOST_LINES_SHIFTED, len(self))
        lines = np.random.default_rng([seed, epoch]).integers(-most, most + 1)
        return int(self.sizes[:lines].sum() if lines >= 0 else -self.sizes[lines:].sum())


class Windows(FairseqDataset):
    """Each item is a batch: one window of one of `groups` runs of streams, in the order (window, group).

    fairseq deals batches to ranks in turn, so if `groups` is a multiple of their number, each stays with one rank.
    A stream starts afresh in its first window, and in any other with probability `reset`.
    """

    def __init__(self, streams: Streams, groups: int, reset: float = 0.0, seed: tuple[int, ...] = ()) -> None:
        self.streams, self.groups, self.reset, self.seed = streams, groups, reset, seed

    def __len__(self) -> int:
        return len(self.streams) * self.groups

    def __getitem__(self, index: int) -> dict[str, Any]:
        (window, group), count = divmod(index, self.groups), self.streams.count
        rows = slice(*(-(-count * n // self.groups) for n in (group, group + 1)))
        if rows.start == rows.stop:
            return {}
        inputs, targets = self.streams.window_at(window, rows)
        # Drawn for all streams at once, so that how they are grouped changes nothing.
        fresh = np.random.default_rng([*self.seed, window]).random(count) < (self.reset if window else 1)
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

    def __init__(self, everyone: Tensor | None = None) -> None:
        self._own: dict[int, Tensor] = {}
        self.everyone = everyone  # all streams' states, as last gathered

    def before(self, sample: dict[str, Any]) -> Tensor | None:
        first, fresh = sample["first_stream"], sample["fresh"]
        states = self._own.get(first)
        if states is None and self.everyone is not None:
            states = self.everyone[first : first + len(fresh)].to(fresh.device)
        if states is None or len(states) != len(fresh):  # a resumed run may have more streams
            return None
        return states.masked_fill(fresh[:, None, None, None], 0)

    def keep(self, sample: dict[str, Any], states: Tensor | None) -> None:
        if states is not None:
            self._own[sample["first_stream"]] = states

    def gather(self) -> None:
        """Fill in `everyone`. All ranks must call this together."""
        parts: list[Any] = [{first: states.cpu() for first, states in self._own.items()}]
        if torch.distributed.is_initialized():
            own, parts = parts[0], [None] * torch.distributed.get_world_size()
            torch.distributed.all_gather_object(parts, own)
        if groups := {first: states for part in parts for first, states in part.items()}:
            self.everyone = torch.cat([groups[first] for first in sorted(groups)])
