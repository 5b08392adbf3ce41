"""The CAS-LSTM paper's loss for classifiers."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from cas_lstm_plugins.plugin.criterions.penalty import check_penalty, half_sum_of_squares


@dataclass
class ClassificationLossConfig(FairseqDataclass):
    l2_penalty: float = field(
        default=0.0, metadata={"help": "add this times the unsquared norm of all trained weights"}
    )


def _class_counts(predicted: Tensor, target: Tensor, classes: int) -> Tensor:
    """[3, classes]: the rows of each class that are right, that are predicted, and that are true."""
    selections = (target[predicted == target], predicted, target)
    return torch.stack([torch.bincount(labels, minlength=classes) for labels in selections])


def _macro_f1(meters: Any) -> float:
    """In per cent. As in `casctl evaluate`, a class that is neither true nor predicted is left out."""
    right, predicted, true = meters["_class_counts"].sum.double()
    met = predicted + true
    return round(100 * (2 * right / met)[met > 0].mean().item(), 3)


@register_criterion("cas_classification_loss", dataclass=ClassificationLossConfig)
class ClassificationLoss(FairseqCriterion):
    """Mean cross-entropy plus the penalty.

    It logs the cross-entropy alone, in bits, and accuracy in per cent. Validation also logs macro F1, from counts that
    are summed over all batches and ranks, since a mean of the batches' F1 would be another number.
    """

    sentence_avg = True  # as on fairseq's criteria: the logged sample size is the number of rows

    def __init__(self, cfg: ClassificationLossConfig, task: Any) -> None:
        check_penalty(cfg)
        super().__init__(task)
        self.l2_penalty = cfg.l2_penalty

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> Any:
        logits = model(**sample["net_input"]).float()
        target = sample["target"]
        rows = len(target)
        loss = F.cross_entropy(logits, target, reduction="sum")
        predicted = logits.argmax(1)
        logged = {"loss": loss.detach(), "correct": predicted.eq(target).sum(), "ntokens": sample["ntokens"]}
        if not model.training:
            logged["class_counts"] = _class_counts(predicted, target, logits.size(1))
        if self.l2_penalty and model.training:  # the trainer divides by the number of rows
            norm = (2 * half_sum_of_squares(model.parameters())).sqrt()
            loss = loss + rows * self.l2_penalty * norm
        return loss, rows, logged | {"nsentences": rows, "sample_size": rows}

    @staticmethod
    def reduce_metrics(logging_outputs: list[dict[str, Any]]) -> None:
        loss = sum(log.get("loss", 0) for log in logging_outputs)
        correct = sum(log.get("correct", 0) for log in logging_outputs)
        rows = sum(log.get("nsentences", 0) for log in logging_outputs)
        metrics.log_scalar("loss", loss / rows / math.log(2), rows, round=3)
        metrics.log_scalar("accuracy", 100 * correct / rows, rows, round=3)
        class_counts = [log["class_counts"] for log in logging_outputs if "class_counts" in log]
        if class_counts:
            metrics.log_scalar_sum("_class_counts", sum(class_counts))  # the underscore keeps it out of the log
            metrics.log_derived("macro_f1", _macro_f1)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True
