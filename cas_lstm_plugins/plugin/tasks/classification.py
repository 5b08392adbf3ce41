"""The fairseq task `cas_classification`: classifying sentences and sentence pairs."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import numpy as np
import torch
from fairseq.data import FairseqDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.tasks import register_task
from omegaconf import II
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.models.bag_of_words import BagOfWords
from cas_lstm_plugins.plugin.tasks.training import OneDictionaryTask, TrainingConfig, TrainingTask
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest
from cas_lstm_plugins.text.labelled import stored
from cas_lstm_plugins.text.vocabularies.subwords import PAD

logger = logging.getLogger(__name__)

_LONGEST_TEXT = 50_000  # tokens; the backward pass needs all the states of one text at once
_MOST_PADDED_TOKENS = 32_768  # in a batch that a GPU replays, since there padding costs as much as text


@dataclass
class ClassificationConfig(TrainingConfig):
    data: Optional[str] = field(default=None, metadata={"help": "the data folder"})  # noqa: UP045
    train_length: int = field(default=0, metadata={"help": "cut training sentences to this many tokens; 0 never"})
    train_subset: str = II("dataset.train_subset")


def check_classification(config: Any, data: DataManifest, embed_dim: int) -> None:
    if config.train_length < 0:
        raise UserError(f"--train-length is {config.train_length}; it must be at least 0.")
    longest = max(data.splits["train"].longest)
    if min(longest, config.train_length or longest) > _LONGEST_TEXT:
        raise UserError(
            f"A training text has {longest:,} tokens, and the limit is {_LONGEST_TEXT:,}. Shorten it, or train on the "
            f"start of each text with `-- --train-length {_LONGEST_TEXT}`."
        )
    vectors = data.details["vectors"]
    if vectors and not config.init_weights and vectors["width"] != embed_dim:
        width = vectors["width"]
        raise UserError(f"The data's vectors have {width} numbers, and --embed-dim is {embed_dim}. Make it {width}.")


class _Examples(FairseqDataset):
    """Batches are random and new each epoch: rows of one length would skew batch norm, and padding costs no work."""

    can_reuse_epoch_itr_across_epochs = False

    def __init__(self, folder: Path, split: str, sides: int, most: int | None) -> None:
        self.sides = [MMapIndexedDataset(str(prefix)) for prefix in stored.text_prefixes(folder, split, sides)]
        self.labels = np.load(stored.labels_path(folder, split))
        # The end-of-sentence is read only where there is nothing else.
        self.lengths = np.clip(np.stack([side.sizes for side in self.sides], axis=1) - 1, 1, most)
        self.sizes = self.lengths.max(axis=1)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[int, list[Tensor]]:
        return index, [side[index][:length] for side, length in zip(self.sides, self.lengths[index], strict=True)]

    def collater(self, samples: list[tuple[int, list[Tensor]]]) -> dict[str, Any]:
        if not samples:
            return {}
        rows = [index for index, _ in samples]
        tokens = pad_sequence([side for _, sides in samples for side in sides], batch_first=True, padding_value=PAD)
        return {
            "id": torch.tensor(rows),
            "nsentences": len(rows),
            "ntokens": int(self.lengths[rows].sum()),
            "net_input": {"src_tokens": tokens.unflatten(0, (len(rows), -1))},
            "target": torch.from_numpy(self.labels[rows]).long(),
            "skip_replay": tokens.numel() > _MOST_PADDED_TOKENS,
        }

    def num_tokens(self, index: int) -> int:
        return int(self.sizes[index]) * len(self.sides)

    def num_tokens_vec(self, indices: Any) -> Any:
        return self.sizes[indices].astype(np.int64) * len(self.sides)

    def size(self, index: int) -> int:
        return int(self.sizes[index])

    def ordered_indices(self) -> Any:
        return np.random.permutation(len(self))  # fairseq seeds this by epoch


@register_task("cas_classification", dataclass=ClassificationConfig)
class ClassificationTask(TrainingTask, OneDictionaryTask):
    def __init__(self, cfg: ClassificationConfig, **kwargs: Any) -> None:
        self._folder = Path(str(cfg.data))
        self._manifest = read_manifest(self._folder, DataManifest)
        if self._manifest.task != "classification":
            raise UserError(
                f"{cfg.data} is for the task '{self._manifest.task}'. Use `casctl preprocess classification`."
            )
        super().__init__(cfg, **kwargs)
        self.labels = self._manifest.details["labels"]
        self.sides = self._manifest.details["sides"]

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        model = super().build_model(cfg, from_checkpoint)
        if from_checkpoint:
            return model
        weight, scale = model.sentences.embed.weight, model.plain.config.embed_scale
        check_classification(self.cfg, self._manifest, weight.size(1))
        if model.plain.bag is not None:
            self._fit_bag(model.plain.bag)
        if self.cfg.init_weights:
            return model
        if self._manifest.details["vectors"]:
            weight.data.copy_(torch.from_numpy(np.load(self._folder / stored.VECTORS)) / scale)
        elif not weight.requires_grad:
            logger.info("the data has no pretrained vectors, so the embeddings are trained")
            weight.requires_grad_()
        return model

    def _fit_bag(self, bag: BagOfWords) -> None:
        examples = _Examples(self._folder, self.cfg.train_subset, self.sides, most=None)
        rows = []
        features = []
        for side, texts in enumerate(examples.sides):
            rows.append(torch.arange(len(texts)).repeat_interleave(torch.tensor(texts.sizes)))
            features.append(torch.cat([texts[row] for row in range(len(texts))]) + side * bag.symbols)
        bag.fit(torch.cat(rows), torch.cat(features), torch.from_numpy(examples.labels).long())

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        if split not in self._manifest.splits:
            raise unknown_choice("split", split, self._manifest.splits)
        most = self.cfg.train_length if split == self.cfg.train_subset else 0
        self.datasets[split] = _Examples(self._folder, split, self.sides, most or None)
