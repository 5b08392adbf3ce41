"""The fairseq task `cas_stream_lm`: language modelling on continuous streams, with truncated back-propagation."""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np
import torch
from fairseq.data import FairseqDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.data.iterators import EpochBatchIterator
from fairseq.tasks import register_task
from omegaconf import II
from torch import Tensor

from cas_lstm_plugins.corpora.streams import Streams, read_tokens
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.streaming import Memory, best_temperature, carries_state
from cas_lstm_plugins.plugin.tasks.training import (
    OneDictionaryTask,
    ShardedBatchIterator,
    TrainingConfig,
    TrainingTask,
    is_for_training,
)
from cas_lstm_plugins.text.vocabularies.subwords import PAD

logger = logging.getLogger(__name__)

# Streams as fairseq's batches, and the states that pass from each to the next.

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


# The task.


# ruff: noqa: UP045 (fairseq cannot read `str | None`)
@dataclass
class StreamLMConfig(TrainingConfig):
    data: Optional[str] = field(default=None, metadata={"help": "the data folder"})
    tokens_per_sample: int = field(default=70, metadata={"help": "the window: how far gradients reach back"})
    state_reset: float = field(default=0.01, metadata={"help": "the chance that a stream starts a window afresh"})
    valid_streams: int = field(default=16, metadata={"help": "streams that a validation split is cut into"})
    temperature_tokens: int = field(
        default=50_000, metadata={"help": "validation tokens that the softmax temperature is tuned on; 0 leaves it"}
    )
    valid_subset: str = II("dataset.valid_subset")


def check_streams(config: Any) -> None:
    if min(config.tokens_per_sample, config.valid_streams) < 1 or config.temperature_tokens < 0:
        raise UserError("--tokens-per-sample and --valid-streams must be above 0, and --temperature-tokens at least 0.")
    if not 0 <= config.state_reset <= 1:
        raise UserError(f"--state-reset is {config.state_reset}; it must be a probability from 0 to 1.")
    if len(set(config.update_freq)) > 1:
        raise UserError("--update-freq sets the number of streams, so it cannot change by epoch. Give one number.")


def check_batch(max_tokens: int | None) -> None:
    if max_tokens:
        raise UserError("A batch is --batch-size streams of --tokens-per-sample tokens. Leave out --max-tokens.")


@register_task("cas_stream_lm", dataclass=StreamLMConfig)
class StreamLMTask(TrainingTask, OneDictionaryTask):
    """Training reads as many streams as an update has rows. Validation scores every token once."""

    def __init__(self, cfg: StreamLMConfig, **kwargs: Any) -> None:
        check_streams(cfg)
        super().__init__(cfg, **kwargs)
        self._training = CarriedStates()
        self._validation = CarriedStates()

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if not carries_state(getattr(model, "plain", model)):
            raise UserError(
                "Only the mogrifier_lm architectures and stack_rnn_lm_stream carry state. "
                "Use --task cas_sentence_lm for this one."
            )
        return model

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        self.datasets[split] = Corpus(Path(self.cfg.data, split))

    def get_batch_iterator(
        self,
        dataset: Corpus,
        max_tokens: int | None = None,
        max_sentences: Any = None,
        seed: int = 1,
        num_shards: int = 1,
        shard_id: int = 0,
        epoch: int = 1,
        **options: Any,
    ) -> Any:
        if is_for_training(options):
            check_batch(max_tokens)
            windows = self._training_windows(dataset, max_sentences, num_shards, seed, epoch)
        else:
            streams = Streams(dataset.tokens, count=self.cfg.valid_streams, window=self.cfg.tokens_per_sample)
            windows = Windows(streams, groups=num_shards)
        return ShardedBatchIterator(
            windows,
            _one_at_a_time(windows),
            pieces=1,
            per_update=self.cfg.update_freq[0],
            disable_shuffling=True,
            num_shards=num_shards,
            shard_id=shard_id,
            epoch=epoch,
        )

    def _training_windows(self, corpus: Corpus, batch_size: int, ranks: int, seed: int, epoch: int) -> Windows:
        groups = self.cfg.update_freq[0] * ranks
        pieces = self.cfg.batch_pieces
        if pieces < 1 or groups % pieces:
            raise UserError(f"--batch-pieces must divide {groups}, which is --update-freq times the number of ranks.")
        streams = Streams(
            corpus.tokens,
            count=batch_size * groups // pieces,
            window=self.cfg.tokens_per_sample,
            wrap=True,
            shift=corpus.random_shift(seed, epoch),
        )
        return Windows(streams, groups, reset=self.cfg.state_reset, seed=(seed, epoch))

    def eval_lm_dataloader(self, dataset: Corpus, num_shards: int = 1, **options: Any) -> Iterator[dict[str, Any]]:
        """For fairseq-eval-lm: one stream from the zero state, as in `casctl evaluate`."""
        if num_shards > 1 or options.get("context_window"):
            raise UserError("This task scores one unbroken stream. Use one device, and leave out --context-window.")
        windows = Windows(Streams(dataset.tokens, count=1, window=self.cfg.tokens_per_sample), groups=1)
        memory = Memory()
        batches = EpochBatchIterator(windows, lambda samples: _with_memory(samples[0], memory), _one_at_a_time(windows))
        return batches.next_epoch_itr(shuffle=False)

    def build_generator(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError("A stream has no sentences to decode. Use `casctl generate`, or fairseq-eval-lm to score it.")

    def train_step(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        return _carry_states(self._training, super().train_step, sample, *args, **kwargs)

    def valid_step(self, sample: Any, *args: Any, **kwargs: Any) -> Any:
        return _carry_states(self._validation, super().valid_step, sample, *args, **kwargs)

    def begin_valid_epoch(self, epoch: int, model: Any) -> None:
        super().begin_valid_epoch(epoch, model)
        if self.cfg.temperature_tokens:
            corpus = self.datasets.get(self.cfg.valid_subset.split(",")[0]) or self.dataset("valid")
            tokens = corpus.tokens[: self.cfg.temperature_tokens]
            streams = Streams(tokens, self.cfg.valid_streams, self.cfg.tokens_per_sample)
            temperature = best_temperature(model.plain.decoder.eval(), streams)
            model.plain.decoder.temperature.fill_(temperature)
            logger.info("softmax temperature: %.2f", temperature)

    def before_saving(self, model: Any) -> None:
        super().before_saving(model)
        self._training.gather()

    def checkpoint_state(self) -> dict[str, Any]:
        return super().checkpoint_state() | {"streams": self._training.gathered}

    def set_checkpoint_dict(self, state: dict[str, Any]) -> None:
        super().set_checkpoint_dict(state)
        self._training = CarriedStates(state["streams"])


def _one_at_a_time(windows: Windows) -> list[list[int]]:
    """fairseq's batches, as lists of indices. Each item is a whole batch already."""
    return [[index] for index in range(len(windows))]


def _with_memory(sample: dict[str, Any], memory: Memory) -> dict[str, Any]:
    return sample | {"net_input": sample["net_input"] | {"memory": memory}}


def _carry_states(carried: CarriedStates, step: Callable[..., Any], sample: Any, *args: Any, **kwargs: Any) -> Any:
    """Run `step` from the states in which this batch's streams last ended, and keep the new ones."""
    memory = Memory(carried.before(sample))
    result = step(_with_memory(sample, memory), *args, **kwargs)
    if not sample.get("is_filler"):
        carried.keep(sample, memory.states)
    return result
