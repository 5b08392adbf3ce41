"""The options for evaluating a language model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields

from cas_lstm_plugins.architectures import ARCHITECTURES
from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.families.lm.info import LMInfo
from cas_lstm_plugins.inference.evaluation import EvalOptions, listed
from cas_lstm_plugins.storage.model_folder import ModelFolder

_NEEDS = {
    "mc_dropout": ("mc_scale", "seed"),
    "dynamic": ("dynamic_window", "dynamic_lr", "dynamic_decay", "dynamic_epsilon", "dynamic_batches"),
}
_MAY_BE_ZERO = ("dynamic_lr", "dynamic_decay", "seed")


@dataclass(frozen=True, kw_only=True, eq=False)
class StreamOptions:
    """For a model that carries its state from line to line.

    A setting of Monte Carlo dropout or dynamic evaluation that is None is searched for on validation text.
    """

    each_line: bool = False
    window: int | None = None
    softmax_temperature: float | None = None  # by default the model's own
    tune_temperature: bool = False
    mc_dropout: int | None = None  # passes
    mc_scale: float | None = None
    seed: int = 1
    dynamic: bool = False
    dynamic_window: int | None = None
    dynamic_lr: float | None = None
    dynamic_decay: float | None = None
    dynamic_epsilon: float | None = None
    dynamic_batches: int = 500
    tune_tokens: int = 10_000

    def _given_for_streams(self) -> dict[str, float]:
        values = {option.name: getattr(self, option.name) for option in fields(StreamOptions)}
        return {name: value for name, value in values.items() if value != getattr(StreamOptions, name)}

    def __post_init__(self) -> None:
        given = self._given_for_streams()
        for name, value in given.items():
            if not (0 < value < math.inf or (value == 0 and name in _MAY_BE_ZERO)):
                raise UserError(f"{flag_name(name)} is {value}; it must be above 0.")
        for switch, names in _NEEDS.items():
            dependent = given.keys() & names
            if dependent and switch not in given:
                raise UserError(f"{flag_name(min(dependent))} needs {flag_name(switch)}. Add that, or leave it out.")
        others = given.keys() - {"each_line"}
        if self.each_line and others:
            raise UserError(f"{flag_name(min(others))} is for text read as one stream. Leave out it or --each-line.")
        if self.softmax_temperature and self.tune_temperature:
            raise UserError("Give either --softmax-temperature or --tune-temperature, not both.")
        if (self.mc_scale or 0) > 1:
            raise UserError(f"--mc-scale is {self.mc_scale}; it must be at most 1.")


def _carries_state(folder: ModelFolder) -> bool:
    architecture = ARCHITECTURES.get(folder.config["_name"])
    return bool(folder.config.get("carry_state") or (architecture and architecture.model == "mogrifier_lm"))


@dataclass(frozen=True, kw_only=True, eq=False)
class LMEvalOptions(StreamOptions, EvalOptions):
    """How to evaluate a language model."""

    marker: str | Sequence[str] | None = None  # words after which the rest of each line is measured too

    def __post_init__(self) -> None:
        StreamOptions.__post_init__(self)
        EvalOptions.__post_init__(self)

    @property
    def is_tuned(self) -> bool:
        return bool(self.mc_dropout or self.dynamic or self.tune_temperature)

    def key(self) -> dict[str, object]:
        key = super().key()
        del key["marker"]
        return key | {"markers": sorted(listed(self.marker))}  # as saved results have it

    def reads_a_stream(self, folders: Sequence[ModelFolder]) -> bool:
        """Whether these models are evaluated with their state running on from line to line."""
        if self.each_line or self.marker or folders[0].manifest.info(LMInfo).cfl:
            return False
        return all(map(_carries_state, folders))

    def check(self, folders: Sequence[ModelFolder], precision: str) -> None:
        given = self._given_for_streams().keys() - {"each_line"}
        if given and not self.reads_a_stream(folders):
            raise UserError(f"{flag_name(min(given))} is not for this model, or with --marker. Leave it out.")
        if (self.mc_dropout or self.dynamic) and precision != "fp32":
            raise UserError("--mc-dropout and --dynamic work on float32 weights. Leave out --precision.")
