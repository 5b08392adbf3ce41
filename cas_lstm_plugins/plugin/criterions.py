"""The losses, as fairseq's criteria.

The papers' L2 penalty is a term of the loss, so that clipping and Adam's scaling see it. fairseq's decay bypasses both.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import (
    LabelSmoothedCrossEntropyCriterion,
    LabelSmoothedCrossEntropyCriterionConfig,
)
from fairseq.dataclass import FairseqDataclass
from fairseq.logging import metrics
from torch import Tensor

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.backends import asked_for
from cas_lstm_plugins.ops.precision import handwritten_backward, under_autocast, upcast
from cas_lstm_plugins.ops.softmax_loss import OutputLayer, sampling_chances, softmax_loss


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


# Cross-entropy that a CPU forms a block of logits at a time.


@dataclass
class SamplingConfig(FairseqDataclass):
    softmax_samples: int = field(
        default=0, metadata={"help": "on a CPU, train each batch against about this many symbols; 0 is all"}
    )


def check_samples(config: Any) -> None:
    if config.softmax_samples < 0:
        raise UserError(f"--softmax-samples is {config.softmax_samples}; it must be at least 0.")


def symbol_counts(dictionary: Any) -> Tensor:
    """[V]. No dictionary counts the end-of-sentence, which is taken to be as common as any symbol."""
    counts = torch.tensor(dictionary.count, dtype=torch.float32)
    counts[dictionary.eos()] = counts.max()
    return counts


class _Blockwise(FairseqCriterion):
    """Goes before a stock criterion, whose `compute_loss` it replaces by `softmax_loss` wherever that can run."""

    eps = 0.0  # fairseq's name for the label smoothing

    def prepare_sampling(self, cfg: SamplingConfig) -> None:
        check_samples(cfg)
        counts = symbol_counts(self.task.target_dictionary)
        is_sampled = 0 < cfg.softmax_samples < len(counts)
        self._chances = sampling_chances(counts, cfg.softmax_samples) if is_sampled else None

    def _can_leave_unformed(self, model: Any) -> bool:
        weight = next(model.parameters())
        is_ours = hasattr(model, "plain")
        needs_logits = getattr(self, "report_accuracy", False) or getattr(self, "ignore_prefix_size", 0)
        is_wide = weight.dtype in (torch.float32, torch.float64) and not under_autocast(weight)
        return is_ours and is_wide and weight.is_cpu and not needs_logits and asked_for("auto") != "reference"

    def forward(self, model: Any, sample: dict[str, Any], reduce: bool = True) -> Any:
        if reduce and self._can_leave_unformed(model):
            sample = sample | {"net_input": sample["net_input"] | {"unformed": True}}
        return super().forward(model, sample, reduce)

    def compute_loss(self, model: Any, net_output: Any, sample: dict[str, Any], reduce: bool = True) -> Any:
        layer = net_output[0]
        if not isinstance(layer, OutputLayer):
            # fairseq's smoothing by 0 would still be NaN for the symbols that a language model excludes.
            stock = LabelSmoothedCrossEntropyCriterion if self.eps else CrossEntropyCriterion
            return stock.compute_loss(self, model, net_output, sample, reduce)
        is_real = sample["target"] != self.padding_idx
        chances = self._chances if model.training else None
        return softmax_loss(
            layer._replace(vectors=layer.vectors[is_real]), sample["target"][is_real], self.eps, chances
        )


@dataclass
class CrossEntropyConfig(SamplingConfig, LabelSmoothedCrossEntropyCriterionConfig):
    pass


@register_criterion("cas_cross_entropy", dataclass=CrossEntropyConfig)
class CrossEntropy(_Blockwise, LabelSmoothedCrossEntropyCriterion):
    """fairseq's `label_smoothed_cross_entropy`, with the same flags and values unless the softmax is sampled."""

    def __init__(self, cfg: CrossEntropyConfig, task: Any) -> None:
        super().__init__(task, cfg.sentence_avg, cfg.label_smoothing, cfg.ignore_prefix_size, cfg.report_accuracy)
        self.prepare_sampling(cfg)


# The Mogrifier paper's loss.


@dataclass
class SequenceLossConfig(SamplingConfig):
    l2_penalty: float = field(default=0.0, metadata={"help": "add this times half the sum of all squared weights"})


@register_criterion("cas_sequence_loss", dataclass=SequenceLossConfig)
class SequenceLoss(_Blockwise, CrossEntropyCriterion):
    """Cross-entropy summed over time and averaged over sequences, plus the penalty. What it logs is per token.

    On this scale the paper's penalty, clipping norm and Adam epsilon hold as published, at any window.
    """

    def __init__(self, cfg: SequenceLossConfig, task: Any) -> None:
        check_penalty(cfg)
        super().__init__(task, sentence_avg=False)
        self.prepare_sampling(cfg)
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
