"""How a model declares its options, and the options that several models have.

An option is declared once, as a field of a dataclass. Its flag, its help and its checks follow from that field.
"""

from dataclasses import Field, dataclass, field, fields
from typing import Any, TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.architectures.base import flag_name
from cas_lstm_plugins.architectures.stacks import BOUND_FLAGS
from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.nn.layer import Mogrification, check_lambda
from cas_lstm_plugins.nn.stack_attention import LENGTH_LIMIT
from cas_lstm_plugins.ops.recurrent import VARIANTS
from cas_lstm_plugins.ops.stack import KINDS
from cas_lstm_plugins.text.vocabularies.subwords import BOS, PAD, UNK

Config = TypeVar("Config", bound="ModelConfig")


def option(default: Any, text: str, *choices: object, least: int = 1) -> Any:
    """A config field with its help `text`. Its value must be one of any `choices`, and an integer at least `least`.

    A bool must default to False, since fairseq cannot switch off a flag that an architecture switches on.
    """
    listing = f" ({'|'.join(map(str, choices))})" if choices else ""
    return field(default=default, metadata={"help": text + listing, "choices": choices, "least": least})


def _check_option(entry: Field[Any], value: Any) -> None:
    flag = flag_name(entry.name)
    choices = entry.metadata["choices"]
    if choices and value not in choices:
        raise unknown_choice(flag, str(value), map(str, choices))
    if value is None:
        return
    if entry.type in (int, int | None) and value < entry.metadata["least"]:
        raise UserError(f"{flag} is {value}; it must be at least {entry.metadata['least']}.")
    if "dropout" in entry.name and not 0 <= value < 1:
        raise UserError(f"{flag} is {value}; it must be at least 0 and below 1.")


@dataclass
class ModelConfig:
    """The base of every model's options. Fields come from `option`, and rules between them go in `check`."""

    parameter_budget: str | None = option(
        None, "make the model as wide as it can be with at most this many parameters, as in 24M"
    )

    def check(self) -> None:
        """Raise `UserError` for an option that is out of range, or options that do not go together."""
        for entry in fields(self):
            _check_option(entry, getattr(self, entry.name))

    @staticmethod
    def budget_widths() -> tuple[str, ...]:
        """The options that `fit_to_budget` scales. The others keep their proportion to the first."""
        return ()

    def width_step(self) -> int:
        """What the first of `budget_widths` must be a multiple of."""
        return 1


@dataclass
class LanguageModelConfig(ModelConfig):
    """What every language model has."""

    closed_vocabulary: bool = option(False, "give the unknown symbol no probability")

    def excluded_logits(self, symbols: int) -> Tensor:
        """[V]: minus infinity for the symbols that are outside the softmax, and 0 for the rest."""
        excluded = [BOS, PAD, UNK] if self.closed_vocabulary else [BOS, PAD]
        return torch.zeros(symbols).index_fill(0, torch.tensor(excluded), -torch.inf)


@dataclass
class RecurrentConfig(ModelConfig):
    """The variants of the recurrent cell."""

    cas_lambda: str = option("0.5", "the lower cell's share: a number from 0 to 1, trainable, none or peephole")
    mogrifier_rounds: int = option(0, "how often input and state gate each other before a step; 0 never", least=0)
    mogrifier_rank: int = option(32, "inner size of a round's two matrices; 0 for one whole matrix", least=0)
    mogrifier_variant: str = option("zigzag", "the paper's, or an ablation; mlstm replaces the rounds", *VARIANTS)
    input_gate: str = option("free", "capped is min(i, 1 - f)", "free", "capped")

    def check(self) -> None:
        super().check()
        check_lambda(self.cas_lambda)
        if self.mogrifier_variant == "no-zigzag" and not self.mogrifier_rounds:
            raise UserError("--mogrifier-variant no-zigzag needs rounds. Add --mogrifier-rounds 5, or leave it out.")

    def mogrification(self) -> Mogrification:
        """These options as the recurrent layers take them."""
        return Mogrification(
            rounds=self.mogrifier_rounds,
            rank=self.mogrifier_rank,
            variant=self.mogrifier_variant,
            capped=self.input_gate == "capped",
        )


@dataclass
class StackConfig(ModelConfig):
    """The options of every model with a stack."""

    stack: str = option("nondeterministic", "the kind of stack; none is the baseline", "none", *KINDS)
    stack_states: int = option(3, "states of the nondeterministic stack's automaton")
    stack_symbols: int = option(3, "its stack symbols")
    stack_window: int | None = option(None, "steps for which its elements may be on top; makes its time linear")
    stack_depth: int | None = option(None, "cells that the superposition stack keeps; makes its time linear")
    stack_value_dim: int | None = option(None, "width of the vectors on a stack")
    length_limit: int = option(LENGTH_LIMIT, "the most tokens in a line, with its end; a window or depth raises this")
    init_range: float = option(0.1, "most weights start uniform within this, as in the paper; 0 starts them as usual")

    def stack_bound(self) -> int | None:
        """The window or the depth, whichever this kind of stack has."""
        return {"nondeterministic": self.stack_window, "superposition": self.stack_depth}.get(self.stack)

    def bound_flag(self) -> str:
        """The flag that sets `stack_bound`."""
        return BOUND_FLAGS[self.stack]

    def check(self) -> None:
        super().check()
        if self.length_limit < 2:
            raise UserError("--length-limit counts the end-of-sentence, so it must be at least 2.")
        if not 0 <= self.init_range <= 100:
            raise UserError(f"--init-range is {self.init_range}; it must be from 0 to 100.")
        # Both may be given, so that --stack alone tells the models of a comparison apart.
        other_bound = self.stack_window or self.stack_depth
        if self.stack != "none" and other_bound and self.stack_bound() is None:
            [other_flag] = set(BOUND_FLAGS.values()) - {self.bound_flag()}
            raise UserError(f"The {self.stack} stack has no {other_flag}. Give {self.bound_flag()} {other_bound}.")
