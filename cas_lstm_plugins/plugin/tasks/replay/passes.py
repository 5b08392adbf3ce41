"""One forward and backward pass as a function of tensors, and a graph that repeats it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.ops.graphs import GraphRecorder, default_generator, preserved_random_state
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.plugin.tasks.replay.padding import Batch

_FAILURES_BEFORE_GIVING_UP = 8


class PassResult(NamedTuple):
    loss: Tensor
    logged: dict[str, Tensor]  # the tensors among what the criterion logs
    gradients: Sequence[Tensor | None]  # of the scaled loss, for each trained weight; None if it is unused
    states: Tensor | None  # where a stream has got to
    doubtful: Tensor | None = None  # true if a stack's range check, which was put off, has failed
    stack_sequences: int = 0


def as_sample(batch: Batch, model: nn.Module) -> dict[str, Any]:
    """A padded batch as criteria take it. The counts that they derive from it are not those of the real batch."""
    inputs: dict[str, Any] = {name: tensor for name, tensor in batch.items() if name not in ("target", "states")}
    if "states" in batch:
        inputs["memory"] = Memory(batch["states"])
    inputs |= getattr(model, "replay_arguments", {})
    return {"net_input": inputs, "target": batch["target"], "ntokens": 0}


def final_states(sample: dict[str, Any]) -> Tensor | None:
    """The states that the model has left in a stream's sample."""
    memory = sample["net_input"].get("memory")
    return None if memory is None else memory.states


@contextlib.contextmanager
def _aliased_weights(model: nn.Module) -> Iterator[list[Tensor]]:
    """Give the model new parameters that share the memory of its trained ones.

    Autograd ties a parameter to the CUDA stream on which it was first used, and a capture may not touch another
    stream. `torch.func.functional_call` would do this too, but it does not restore a module that has two names.
    """
    aliases = {weight: nn.Parameter(weight.data) for weight in model.parameters() if weight.requires_grad}
    places = [
        (module, name, weight)
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False)
        if weight.requires_grad
    ]
    try:
        for module, name, weight in places:
            setattr(module, name, aliases[weight])
        yield list(aliases.values())
    finally:
        for module, name, weight in places:
            setattr(module, name, weight)


def run_pass(model: nn.Module, criterion: nn.Module, sample: dict[str, Any], loss_scale: Tensor) -> PassResult:
    """Forward and backward, leaving every `.grad` alone."""
    with _aliased_weights(model) as weights:
        loss, _, logged = criterion(model, sample)
    gradients = torch.autograd.grad(loss * loss_scale, weights, allow_unused=True)
    logged_tensors = {name: value for name, value in logged.items() if isinstance(value, Tensor)}
    return PassResult(loss.detach(), logged_tensors, gradients, final_states(sample))


@contextlib.contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Afterwards the random state, batch norm's statistics and the stacks' counts are as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    counts = guard.counts.copy()
    try:
        with preserved_random_state(next(model.parameters()).device):
            yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)
        guard.counts.clear()
        guard.counts.update(counts)


def _shapes(batch: Batch) -> tuple[torch.Size, ...]:
    return tuple(tensor.shape for tensor in batch.values())


class Graph:
    """A captured pass, and the tensors that it reads."""

    def __init__(self, inputs: Batch, replay: Callable[[], PassResult]) -> None:
        self._inputs = inputs
        self._replay = replay
        self._passed_checks = 0
        self._failed_checks = 0

    def replay(self, batch: Batch) -> PassResult:
        """The result lasts only until the next replay of any graph."""
        for name, tensor in batch.items():
            self._inputs[name].copy_(tensor)
        return self._replay()

    def checked_replay(self, batch: Batch) -> PassResult | None:
        """None, with the random state as it was, if a stack's range check fails, or has mostly failed so far."""
        if self._failed_checks >= max(self._passed_checks, _FAILURES_BEFORE_GIVING_UP):
            return None
        generator = default_generator(batch["target"].device)
        random_state = generator.get_state()
        result = self.replay(batch)
        if result.doubtful is not None and result.doubtful.item():  # the only wait for the device
            generator.set_state(random_state)
            self._failed_checks += 1
            return None
        self._passed_checks += 1
        return result


class PassGraphs:
    """The graphs of one model, by the shapes of their batch. All write their gradients to the same buffers."""

    def __init__(self, model: nn.Module, criterion: nn.Module, recorder: GraphRecorder) -> None:
        self._model = model
        self._criterion = criterion
        self._recorder = recorder
        self._gradients = [torch.empty_like(weight) for weight in model.parameters() if weight.requires_grad]
        self.loss_scale = self._gradients[0].new_ones((), dtype=torch.float32)  # a number would be frozen into a graph
        self._graphs: dict[tuple[torch.Size, ...], Graph] = {}

    def __len__(self) -> int:
        return len(self._graphs)

    def find(self, batch: Batch) -> Graph | None:
        return self._graphs.get(_shapes(batch))

    def capture(self, batch: Batch) -> Graph:
        """Add the graph for batches of these shapes."""
        inputs = {name: tensor.clone() for name, tensor in batch.items()}
        with without_side_effects(self._model):
            graph = Graph(inputs, self._recorder.capture(lambda: self._run(inputs)))
        self._graphs[_shapes(batch)] = graph
        return graph

    def _run(self, inputs: Batch) -> PassResult:
        with guard.deferred_range_checks() as checks:
            result = run_pass(self._model, self._criterion, as_sample(inputs, self._model), self.loss_scale)
        pairs = zip(self._gradients, result.gradients, strict=True)
        gradients = [None if gradient is None else buffer.copy_(gradient) for buffer, gradient in pairs]
        return result._replace(gradients=gradients, doubtful=checks.any_doubtful(), stack_sequences=checks.sequences)
