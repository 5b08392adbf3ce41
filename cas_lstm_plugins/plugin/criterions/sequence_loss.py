"""The Mogrifier paper's loss."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.dataclass import FairseqDataclass

from cas_lstm_plugins.plugin.criterions.penalty import check_penalty, half_sum_of_squares


@dataclass
class SequenceLossConfig(FairseqDataclass):
    l2_penalty: float = field(default=0.0, metadata={"help": "add this times half the sum of all squared weights"})


@register_criterion("cas_sequence_loss", dataclass=SequenceLossConfig)
class SequenceLoss(CrossEntropyCriterion):
    """Cross-entropy summed over time and averaged over sequences, plus the penalty. What it logs is per token.

    On this scale the paper's penalty, clipping norm and Adam epsilon hold as published, at any window.
    """

    def __init__(self, cfg: SequenceLossConfig, task: Any) -> None:
        check_penalty(cfg)
        super().__init__(task, sentence_avg=False)
        self.l2_penalty = cfg.l2_penalty

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> Any:
        loss, _, logged = super().forward(model, sample, reduce)
        sequences = len(sample["target"])
        if self.l2_penalty and model.training:  # the trainer divides by the number of sequences
            loss = loss + sequences * self.l2_penalty * half_sum_of_squares(model.parameters())
        return loss, sequences, logged
