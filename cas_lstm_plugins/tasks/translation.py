"""The translation task."""

from dataclasses import dataclass

from fairseq.tasks import register_task
from fairseq.tasks.translation import TranslationConfig, TranslationTask

from cas_lstm_plugins.tasks.training import TrainingConfig, TrainingTask


@dataclass
class CASTranslationConfig(TrainingConfig, TranslationConfig):
    pass


@register_task("cas_translation", dataclass=CASTranslationConfig)
class CASTranslationTask(TrainingTask, TranslationTask):
    """fairseq's `translation`, with the same data and flags, and `TrainingTask`'s additions."""
