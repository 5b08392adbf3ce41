"""The fairseq task `cas_reverse_copy`: reading a sequence and giving it back in reverse."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq.data import BaseWrapperDataset, LanguagePairDataset, data_utils
from fairseq.tasks import register_task
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.tasks.training import OneDictionaryTask, TrainingConfig, TrainingTask


@dataclass
class ReverseCopyConfig(TrainingConfig):
    data: Optional[str] = field(default=None, metadata={"help": "the data folder"})  # noqa: UP045


class _Reversed(BaseWrapperDataset):
    def __getitem__(self, index: int) -> Tensor:
        tokens = self.dataset[index]
        return torch.cat([tokens[:-1].flip(0), tokens[-1:]])


@register_task("cas_reverse_copy", dataclass=ReverseCopyConfig)
class ReverseCopyTask(TrainingTask, OneDictionaryTask):
    """Each line is a source. The end-of-sentence marks its end, and ends the target."""

    def load_dataset(self, split: str, *args: Any, **kwargs: Any) -> None:
        prefix = Path(self.cfg.data, split)
        lines = data_utils.load_indexed_dataset(str(prefix), self.dictionary)
        if lines is None:
            raise UserError(f"{prefix}.bin does not exist. Give a split of `casctl preprocess reverse-copy`.")
        self.datasets[split] = LanguagePairDataset(
            src=lines,
            src_sizes=lines.sizes,
            src_dict=self.dictionary,
            tgt=_Reversed(lines),
            tgt_sizes=lines.sizes,
            tgt_dict=self.dictionary,
            left_pad_source=False,
        )

    def build_dataset_for_inference(self, src_tokens: list[Tensor], src_lengths: list[int], **kwargs: Any) -> Any:
        return LanguagePairDataset(src_tokens, src_lengths, self.dictionary, left_pad_source=False)
