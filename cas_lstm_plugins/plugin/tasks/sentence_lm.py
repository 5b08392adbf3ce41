"""The fairseq task `cas_sentence_lm`: language modelling with each line as a sequence of its own."""

import functools
import logging
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fairseq.tasks import register_task
from fairseq.tasks.language_modeling import SAMPLE_BREAK_MODE_CHOICES, LanguageModelingConfig, LanguageModelingTask

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.tasks.training import TrainingConfig, TrainingTask
from cas_lstm_plugins.storage.manifest import DataManifest, read_manifest

logger = logging.getLogger(__name__)


@dataclass
class SentenceLMConfig(TrainingConfig, LanguageModelingConfig):
    sample_break_mode: SAMPLE_BREAK_MODE_CHOICES = field(default="eos", metadata={"help": "always eos in this task"})
    stop_within: float = field(
        default=0.0, metadata={"help": "stop once validation is this many nats from a grammar's lower bound; 0 never"}
    )


_FIXED = {
    "This task takes one whole line at a time": ("sample_break_mode", "shorten_method"),
    "--length-limit sets the longest line": ("tokens_per_sample", "max_target_positions"),
    "The models add their own start symbol": ("add_bos_token",),
    "The models predict the next token, over the whole vocabulary": (
        "self_target",
        "past_target",
        "output_dictionary_size",
    ),
}


_NEEDS_WHOLE_SPLIT = "--stop-within needs validation on all of the split 'valid', and no other. Leave it out."


def _grammar_of(data: str) -> Any:
    """The manifest's entry for a context-free task."""
    cfl = read_manifest(Path(data), DataManifest).details.get("cfl")
    if not cfl:
        raise UserError("--stop-within needs data from `casctl preprocess cfl`. Leave it out.")
    return cfl


def check_goal(args: Any) -> None:
    """Finds in fairseq-train's arguments what the task would find only at its first validation."""
    if args.stop_within:
        _grammar_of(args.data)
        if args.valid_subset != "valid" or args.max_valid_steps is not None or args.disable_validation:
            raise UserError(_NEEDS_WHOLE_SPLIT)


def check_task(config: Any) -> None:
    for reason, options in _FIXED.items():
        for option in options:
            if str(getattr(config, option)) != str(getattr(SentenceLMConfig, option)):
                raise UserError(f"{reason}. Leave out {flag_name(option)}.")
    if not 0 <= config.stop_within < math.inf:
        raise UserError(f"--stop-within is {config.stop_within}; it must be at least 0.")


def check_criterion(config: Any) -> None:
    name = getattr(config, "criterion", None) or config._name  # of parsed flags, or of fairseq's config
    if getattr(config, "label_smoothing", 0) or name == "label_smoothed_cross_entropy":
        raise UserError("Label smoothing would reach symbols that a language model never gives. Use cross_entropy.")


@register_task("cas_sentence_lm", dataclass=SentenceLMConfig)
class SentenceLMTask(TrainingTask, LanguageModelingTask):
    """fairseq's `language_modeling` with `--sample-break-mode eos`, and `TrainingTask`'s additions."""

    def __init__(self, cfg: Any, *args: Any, **kwargs: Any) -> None:
        check_task(cfg)
        super().__init__(cfg, *args, **kwargs)
        self.cfg = cfg  # the stock task keeps it as `args` only

    def build_criterion(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        check_criterion(cfg)
        return super().build_criterion(cfg, *args, **kwargs)

    @functools.cached_property
    def _lower_bound(self) -> Any:
        from cas_lstm_plugins.corpora.grammars.lower_bound import LowerBound

        cfl = _grammar_of(self.cfg.data)
        path = Path(self.cfg.data, "text", "valid.txt")
        strings = path.read_text(encoding="utf-8").removesuffix("\n").split("\n")
        span = cfl["lengths"]["valid"]
        return LowerBound(strings, grammar=cfl["grammar"], rules=cfl.get("rules"), span=span, source=str(path))

    def post_validate(self, model: Any, stats: Any, meters: Any) -> None:
        """fairseq calls this after each validation. Its criteria log `nll_loss` only if `loss` is not per token."""
        if not self.cfg.stop_within:
            return
        bits = meters.get("nll_loss", meters["loss"])
        if bits.count != self._lower_bound.tokens:
            raise UserError(_NEEDS_WHOLE_SPLIT)
        self.stop_rule.above_bound = float(bits.avg) * math.log(2) - self._lower_bound.cross_entropy
        logger.info("cross-entropy difference: %.4f nats", self.stop_rule.above_bound)
