"""Language modelling with each line as a sequence of its own."""

from dataclasses import dataclass, field
from typing import Any

from fairseq.tasks import register_task
from fairseq.tasks.language_modeling import SAMPLE_BREAK_MODE_CHOICES, LanguageModelingConfig, LanguageModelingTask

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.tasks.training import TrainingConfig, TrainingTask


@dataclass
class SentenceLMConfig(TrainingConfig, LanguageModelingConfig):
    sample_break_mode: SAMPLE_BREAK_MODE_CHOICES = field(default="eos", metadata={"help": "always eos in this task"})


def check_task(config: Any) -> None:
    if str(config.sample_break_mode) != "eos":
        raise UserError("This task takes one line at a time. Leave out --sample-break-mode.")
    if config.add_bos_token:
        raise UserError("The models add their own start symbol. Leave out --add-bos-token.")


@register_task("cas_sentence_lm", dataclass=SentenceLMConfig)
class SentenceLMTask(TrainingTask, LanguageModelingTask):
    """fairseq's `language_modeling` with `--sample-break-mode eos`, and `TrainingTask`'s additions."""

    def __init__(self, cfg: Any, *args: Any, **kwargs: Any) -> None:
        check_task(cfg)
        super().__init__(cfg, *args, **kwargs)
        self.cfg = cfg  # the stock task keeps it as `args` only
