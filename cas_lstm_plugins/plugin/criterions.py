"""The papers' losses, as fairseq's criteria.

Their L2 penalty is a term of the loss, so that clipping and Adam's scaling see it. fairseq's decay bypasses both.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.precision import handwritten_backward, upcast


def check_penalty(config: Any) -> None:
    if not 0 <= config.l2_penalty < math.inf:
        raise UserError(f"--l2-penalty is {config.l2_penalty}; it must be at least 0.")


class _HalfSumOfSquares(torch.autograd.Function):
    """One pass over the weights each way, where autograd would make five."""

    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(*weights)
        return torch.stack([torch.linalg.vector_norm(upcast(weight)) for weight in weights]).square().sum() / 2

    @staticmethod
    @handwritten_backward
    def backward(ctx: Any, d_total: Tensor) -> tuple[Tensor, ...]:
        return tuple(weight * d_total for weight in ctx.saved_tensors)


def half_sum_of_squares(weights: Iterable[Tensor]) -> Tensor:
    """Over the weights that are trained, in at least float32."""
    return _HalfSumOfSquares.apply(*(weight for weight in weights if weight.requires_grad))


# The Mogrifier paper's loss.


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


# The CAS-LSTM paper's loss for classifiers.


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
