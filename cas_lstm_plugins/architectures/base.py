"""What an architecture is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

Settings = Mapping[str, str | int | float | bool]
PRESET_REVISION = 2  # raise it when a preset changes, and keep the old one in `earlier_presets`
NO_LIMIT = 2**31 - 1  # tokens
_NEVER = 1_000_000  # epochs
_WIDTH_OR_BUDGET = {"mogrifier_lm", "mogrifier_seq2seq"}  # the others scale their widths to meet a budget
_WIDTHS = ("hidden_size", "embed_dim", "ffn_dim")  # of the models whose architectures may have a budget

TRANSLATION: Settings = {
    "task": "cas_translation",
    "criterion": "label_smoothed_cross_entropy",
    "label_smoothing": 0.1,
    "optimizer": "cas_adam",
    "adam_betas": "(0.9, 0.98)",
    "lr_scheduler": "inverse_sqrt",
    "clip_norm": 1.0,
    "patience": 5,
}
# For the small architectures, which must be near their best wherever they stop. The rate stays high, and what is
# validated and saved is a mean of the recent weights.
ANY_LIMIT: Settings = {
    "lr_scheduler": "cas_plateau",
    "warmup_updates": 30,
    "lr_patience": 0,
    "min_gain": 0.001,
    "patience": 3,
    "average_after": 1,
    "average_power": 6,
    "embedding_lr_factor": 3,
    "fp16_no_flatten_grads": True,  # the optimiser tells the weights apart
    "output_init": "unigram",
    "softmax_samples": 1200,
    "dropout_epochs": 4,
}
SMALL_TRANSLATION: Settings = {
    **TRANSLATION,
    **ANY_LIMIT,
    "criterion": "cas_cross_entropy",
    "max_tokens": 1200,
    "weight_decay": 0.1,
    "dropout_epochs": 3,
}
# 32,000 tokens in an update, which is one batch for each of 8 GPUs.
WMT: Settings = {
    **TRANSLATION,
    "warmup_updates": 4000,
    "max_tokens": 4000,
    "update_freq": 8,
    "save_interval_updates": 2000,
    "patience": 10,
}


@dataclass(frozen=True)
class Architecture:
    """Keys of `settings` and `preset` are fairseq's options, with underscores."""

    model: str  # the registered model that it configures
    task: str  # the kind of data folder that it trains on
    summary: str
    settings: Settings  # model options; stock fairseq applies these too
    preset: Settings  # training options, which fairseq gives an architecture no way to set
    epochs: int  # where training ends if no limit is given and it has not stopped early
    by_stack: Mapping[str, Settings] = field(default_factory=dict)  # model options that follow --stack
    with_bounded_stack: Settings = field(default_factory=dict)  # and those that follow --stack-window or --stack-depth
    by_grammar: Mapping[str, Settings] = field(default_factory=dict)  # what casctl adds for a context-free task
    updates: int = 0  # replaces `epochs`
    without_rounds: Settings = field(default_factory=dict)  # model options that follow --mogrifier-rounds 0
    preset_without_rounds: Settings = field(default_factory=dict)
    without_vectors: Settings = field(default_factory=dict)  # what casctl adds if the data has no pretrained ones
    # By the last revision that had each. A stored sweep trains its remaining runs as it did its first.
    earlier_presets: Mapping[int, Settings] = field(default_factory=dict)
    auto_precision: str = "tf32"  # what --precision auto is, on GPUs that have both tf32 and bf16
    validations_per_epoch: int = 0  # casctl turns this, and a cosine over `epochs`, into numbers of updates
    suits_any_limit: bool = False  # casctl then fits the preset to the size of the data, and to fine-tuning
    decay_tokens: int = 0  # over the training tokens, this is then the weight decay, which is so alike in any epoch

    def settings_for(self, given: Mapping[str, Any]) -> Settings:
        """The model options that go with those that the user gave."""
        stack = given.get("stack") or "nondeterministic"
        settings = {**self.settings, **self.by_stack.get(stack, {})}
        if given.get("stack_window") or given.get("stack_depth"):
            settings |= self.with_bounded_stack
        if _has_no_rounds(given):
            settings |= self.without_rounds
        # The user's way to set the width replaces the architecture's.
        if any(given.get(width) for width in _WIDTHS):
            settings.pop("parameter_budget", None)
        if given.get("parameter_budget") and self.model in _WIDTH_OR_BUDGET:
            settings.pop("hidden_size", None)
        return settings

    def preset_for(self, given: Mapping[str, Any], revision: int = PRESET_REVISION) -> Settings:
        """The training options that go with the model options that the user gave."""
        since = [last for last in self.earlier_presets if last >= revision]
        preset = dict(self.earlier_presets[min(since)] if since else self.preset)
        if _has_no_rounds(given):
            preset |= self.preset_without_rounds
        return preset


def flag_name(option: str) -> str:
    """An option as it is typed: max_tokens is --max-tokens."""
    return "--" + option.replace("_", "-")


def validating_every(updates: int, validations_per_save: int = 1) -> Settings:
    """Validate at this interval, and not at the ends of epochs too. A new best model is saved in any case."""
    return {
        "validate_interval_updates": updates,
        "validate_interval": _NEVER,
        "save_interval_updates": updates * validations_per_save,
        "save_interval": _NEVER,
    }


def _has_no_rounds(given: Mapping[str, Any]) -> bool:
    return str(given.get("mogrifier_rounds")) == "0"
