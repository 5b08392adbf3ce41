"""The fairseq task `cas_sentence_lm`: language modelling with each line as a sequence of its own."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.tasks import register_task
from fairseq.tasks.language_modeling import SAMPLE_BREAK_MODE_CHOICES, LanguageModelingConfig, LanguageModelingTask

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.plugin.tasks.averaging import AveragingConfig, AveragingTask


@dataclass
class SentenceLMConfig(AveragingConfig, LanguageModelingConfig):
    sample_break_mode: SAMPLE_BREAK_MODE_CHOICES = field(default="eos", metadata={"help": "always eos in this task"})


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


def check_task(config: Any) -> None:
    for reason, options in _FIXED.items():
        for option in options:
            if str(getattr(config, option)) != str(getattr(SentenceLMConfig, option)):
                raise UserError(f"{reason}. Leave out {flag_name(option)}.")


def check_criterion(config: Any) -> None:
    name = getattr(config, "criterion", None) or config._name  # of parsed flags, or of fairseq's config
    if getattr(config, "label_smoothing", 0) or name == "label_smoothed_cross_entropy":
        raise UserError("Label smoothing would reach symbols that a language model never gives. Use cross_entropy.")


@register_task("cas_sentence_lm", dataclass=SentenceLMConfig)
class SentenceLMTask(AveragingTask, LanguageModelingTask):
    """fairseq's `language_modeling` with `--sample-break-mode eos`, and `TrainingTask`'s additions."""

    def __init__(self, cfg: Any, *args: Any, **kwargs: Any) -> None:
        check_task(cfg)
        super().__init__(cfg, *args, **kwargs)
        self.cfg = cfg  # the stock task keeps it as `args` only

    def build_criterion(self, cfg: Any, *args: Any, **kwargs: Any) -> Any:
        check_criterion(cfg)
        return super().build_criterion(cfg, *args, **kwargs)
