"""What the stack transformers and the stack RNN share."""

from dataclasses import dataclass
from typing import Optional

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.models.options import ModelConfig, option
from cas_lstm_plugins.nn.stack_attention import LENGTH_LIMIT
from cas_lstm_plugins.ops.stack import KINDS


@dataclass
class StackConfig(ModelConfig):
    stack: str = option("nondeterministic", "the kind of stack; none is the baseline", "none", *KINDS)
    stack_states: int = option(3, "states of the nondeterministic stack's automaton")
    stack_symbols: int = option(3, "its stack symbols")
    stack_value_dim: Optional[int] = option(None, "width of the vectors on a stack")  # noqa: UP045
    length_limit: int = option(LENGTH_LIMIT, "the most tokens in a sentence, with its end; time is cubic in length")
    init_range: float = option(0.1, "most weights start uniform within this, as in the paper; 0 starts them as usual")

    def check(self) -> None:
        if self.length_limit < 2:
            raise UserError("--length-limit counts the end-of-sentence, so it must be at least 2.")
        if not 0 <= self.init_range <= 100:
            raise UserError(f"--init-range is {self.init_range}; it must be from 0 to 100.")
