"""What every whole model is made of, and the one way in which all decoders take a step.

Shapes: B sentences, S source tokens, T target tokens, V symbols and d features. Decoding has K hypotheses for each
sentence, which stand side by side in N = B * K rows.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor, nn

from cas_lstm_plugins.architectures.base import NO_LIMIT
from cas_lstm_plugins.models.budget import fit_to_budget
from cas_lstm_plugins.models.config import ModelConfig
from cas_lstm_plugins.ops.linear import stepwise_linear, use_int8
from cas_lstm_plugins.ops.softmax_loss import OutputLayer

_Module = TypeVar("_Module", bound=nn.Module)
_Model = TypeVar("_Model", bound="Model")


@dataclass(frozen=True)
class DataShape:
    """What a model must know of its data. A vocabulary's size includes the special symbols, which come first."""

    symbols: int
    source_symbols: int | None = None  # None if the source has the same vocabulary
    classes: int = 0  # a classifier's labels
    sides: int = 1  # the sentences in each of its examples


class Encoded(NamedTuple):
    """What an encoder hands to its decoder. e is its width, and L its number of layers."""

    states: Tensor  # [B, S, e], at the positions of their tokens
    padding: Tensor  # [B, S]
    final: Tensor | None = None  # [B, L, 2, e]: a recurrent encoder's h and c, after its last real token

    def select(self, sentences: Tensor) -> "Encoded":
        final = None if self.final is None else self.final[sentences]
        return Encoded(self.states[sentences], self.padding[sentences], final)


class DecoderState(ABC):
    """A batch that is being decoded. It starts with one hypothesis for each sentence.

    What belongs to a source, such as its keys and values, is held once for all of that sentence's hypotheses.
    """

    attention: Tensor | None = None  # [N, S]: the last step's weights on the source, if the decoder has any

    @abstractmethod
    def step(self, tokens: Tensor) -> Tensor:
        """Read each hypothesis's next token [N], at first the end-of-sentence, and give the features [N, d]."""

    @abstractmethod
    def reorder(self, rows: Tensor) -> None:
        """Let hypothesis i continue from the old one rows[i]. Each sentence must get the same number, side by side."""

    def keep_sources(self, sentences: Tensor) -> None:  # noqa: B027 (not every decoder has a source)
        """Keep only these sentences' sources. Call it with a `reorder` that leaves out other sentences."""


class Stepper(NamedTuple):
    """A decoder with its weights packed, for any number of batches. Make it and use it under `torch.no_grad()`."""

    start: Callable[[int, Encoded | None], DecoderState]  # from B and any source
    logits: Callable[[Tensor], Tensor]  # features [N, d] -> [N, V]
    read: Callable[[Tensor, Encoded | None], Tensor] | None = None  # `Decoder.forward`, if steps are slower


class Decoder(nn.Module, ABC):
    """Predicts each token from those before it, and from any source."""

    @abstractmethod
    def forward(self, tokens: Tensor, source: Encoded | None = None) -> Tensor:
        """tokens [B, T], which begin with the end-of-sentence -> the features [B, T, d] that predict the next ones."""

    @abstractmethod
    def logits(self, features: Tensor) -> Tensor:
        """[..., d] -> [..., V]."""

    def output_layer(self, features: Tensor) -> OutputLayer | Tensor:
        """`logits`, left unformed where they are one large product, so that a loss need not hold them all."""
        return self.logits(features)

    @abstractmethod
    def start_output(self, log_frequencies: Tensor) -> None:
        """Bring a new model's guesses as near to these [V] as its output layer can. Call it with no gradients."""

    @abstractmethod
    def stepper(self, rows: int) -> Stepper:
        """`forward` and `logits` a step at a time, at their fastest for about N = `rows`."""

    def attend(self, tokens: Tensor, source: Encoded | None, aligning: bool = False) -> tuple[Tensor, Tensor | None]:
        """`forward`, and any weights on the source [B, T, S]: the last layer's, or else the best for `aligning`."""
        return self(tokens, source), None


class Model(nn.Module):
    """A whole model. A subclass is made from `(config, data)`, and `build` does so with the checks."""

    config_type: ClassVar[type[ModelConfig]]
    config: Any  # a `config_type`
    is_int8 = False

    @classmethod
    def build(cls: type[_Model], config: ModelConfig, data: DataShape) -> _Model:
        """The model with fresh weights, as wide as any parameter budget allows."""
        config.check()
        return cls(fit_to_budget(config, lambda trial: cls(trial, data)), data)

    def use_int8(self) -> None:
        """Multiply in int8 from here on, for inference on a CPU. The weights stay float32, and must not change."""
        self.is_int8 = True
        use_int8(self.parameters())

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.is_int8:  # a copy's weights are in new memory
            self.use_int8()

    @property
    def max_length(self) -> int:
        """The most tokens in a line, with its end-of-sentence."""
        return getattr(self.config, "length_limit", NO_LIMIT)


class DecoderOnly(Model):
    """A language model."""

    decoder: Decoder

    def forward(self, tokens: Tensor) -> Tensor:
        """tokens [B, T], which begin with the end-of-sentence -> each next token's logits [B, T, V]."""
        return self.decoder.logits(self.decoder(tokens))


class EncoderDecoder(Model):
    """A model that writes one sequence for another.

    Its encoder takes tokens [B, S], padded on either side, and gives an `Encoded`. With `packed=False` the result is
    the same and the host never waits for the device, as a CUDA graph needs.
    """

    encoder: nn.Module
    decoder: Decoder

    def forward(self, source: Tensor, previous: Tensor) -> Tensor:
        """source [B, S] and the target so far [B, T] -> each next token's logits [B, T, V]."""
        return self.decoder.logits(self.decoder(previous, self.encoder(source)))

    def packed_encoder(self) -> Callable[[Tensor], Encoded]:
        """The encoder for any number of batches, as a `Stepper` is the decoder."""
        return self.encoder


class _PackedLinear(nn.Module):
    def __init__(self, layer: nn.Linear, rows: int) -> None:
        super().__init__()
        self.weight = layer.weight
        self._product = stepwise_linear(layer.weight, layer.bias, steps=1, rows=rows)

    def forward(self, x: Tensor) -> Tensor:
        return self._product(x.flatten(0, -2)).unflatten(0, x.shape[:-1])


def with_packed_weights(module: _Module, rows: int) -> _Module:
    """A twin for a `Stepper`. It shares the module's weights, and its linear layers have packed theirs."""
    parts: dict[int, object] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    parts |= {id(layer): _PackedLinear(layer, rows) for layer in module.modules() if isinstance(layer, nn.Linear)}
    return copy.deepcopy(module, parts)
