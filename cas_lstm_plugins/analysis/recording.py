"""Running a model on one sentence, and keeping what its stacks and recurrent layers were given."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.nn.multilayer_rnn import MultilayerRNN
from cas_lstm_plugins.nn.tracing import LayerTrace, trace
from cas_lstm_plugins.ops.recurrent import State


@dataclass
class Part:
    """A differentiable stack or a multilayer RNN of the model. A decoder may give it a step at a time."""

    path: str
    module: Any
    pieces: list[Tensor] = field(default_factory=list)
    states: Sequence[State] = ()  # an RNN's first

    @property
    def backwards(self) -> bool:
        return ".directions.1" in self.path

    @functools.cached_property
    def given(self) -> Tensor:
        return torch.cat(self.pieces)

    @functools.cached_property
    def layers(self) -> Sequence[LayerTrace]:
        """An RNN's gates and rounds."""
        return trace(self.module, self.given, self.states) if self.states else ()

    @property
    def heads(self) -> Sequence[Tensor]:
        """A stack's actions [T, ...] for each head."""
        return () if self.states else self.given.unflatten(1, (-1, *self.module.action_shape)).unbind(1)

    def name(self, has_sides: bool, *suffixes: str) -> str:
        """Such as "encoder, layer 3"."""
        words = [self.path.partition(".")[0]] if has_sides else []
        if self.backwards:
            words.append("right to left")
        if layer := re.search(r"layers\.(\d+)", self.path):
            words.append(f"layer {int(layer[1]) + 1}")
        return ", ".join([*words, *suffixes])


def _keep_input(part: Part, x: Tensor, states: Sequence[State]) -> None:
    part.pieces.append(x)
    part.states = part.states or states


def _keep_actions(part: Part, module: nn.Module, inputs: object, actions: Tensor) -> None:
    part.pieces.append(actions[0])


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[list[Part]]:
    """The parts gather their inputs [T, m], or their actions [T, ...], while the model runs on a batch of one."""
    parts = []
    with torch.no_grad(), contextlib.ExitStack() as undo:
        for path, module in model.named_modules():
            part = Part(path, module)
            if isinstance(module, MultilayerRNN):
                module.observer = functools.partial(_keep_input, part)
                undo.callback(setattr, module, "observer", None)
            elif hasattr(module, "action_shape") and hasattr(module, "actions"):
                undo.enter_context(part.module.actions.register_forward_hook(functools.partial(_keep_actions, part)))
            else:
                continue
            parts.append(part)
        yield parts
