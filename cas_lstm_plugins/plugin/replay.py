"""Replayed updates: a batch's forward and backward pass as one CUDA graph for each padded shape.

`ReplayedCriterion`, at the end, stands in for the criterion, so that fairseq's accumulation, loss scaling and
all-reduce work as they always do.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.distributed import LegacyDistributedDataParallel, ModuleProxyWrapper
from fairseq.optim import AMPOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cas_lstm_plugins.models.streaming import Memory
from cas_lstm_plugins.ops import graphs
from cas_lstm_plugins.ops.fast_paths import Comparison, FastPath, relative_error
from cas_lstm_plugins.ops.graphs import GraphRecorder, default_generator, preserved_random_state
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.plugin.criterions import ClassificationLoss, CrossEntropy, SequenceLoss
from cas_lstm_plugins.text.vocabularies.subwords import PAD

logger = logging.getLogger(__name__)

# Padding batches to a few shapes, without changing their loss or their gradients.

Batch = dict[str, Tensor]  # the model's tensor arguments, "target", and a stream's "states"

_TOKENS = ("src_tokens", "prev_output_tokens")
_SMALLEST_LENGTH_STEP = 4


def round_up(size: int, smallest_step: int = 1) -> int:
    """To one of four sizes in each doubling: 1, 2, ..., 8, 10, 12, 14, 16, 20, 24, 28, 32, 40 and so on."""
    step = max(smallest_step, (1 << size.bit_length()) // 8)
    return math.ceil(size / step) * step


@dataclass(frozen=True)
class Padding:
    """How far a model's batches may be padded."""

    length_limit: int  # the model's longest sequence
    filler_rows: bool  # false if rows are counted, as by batch norm and the L2 penalty

    def pad(self, sample: dict[str, Any]) -> Batch:
        """The tensors of a fairseq sample, padded on the right and with filler rows below."""
        inputs = sample["net_input"]
        batch = {name: value for name, value in inputs.items() if isinstance(value, Tensor)}
        batch["target"] = sample["target"]
        if "memory" in inputs:  # all windows of a stream have one shape, and padding would move its state on
            return batch | {"states": inputs["memory"].states}
        batch = self._pad_lengths(batch)
        return _pad_rows(batch) if self.filler_rows else batch

    def _pad_lengths(self, batch: Batch) -> Batch:
        names = [name for name in _TOKENS if name in batch]
        if batch["target"].dim() > 1:  # else it holds labels
            names.append("target")
        longest = max(batch[name].size(-1) for name in names)
        padded = dict(batch)
        for name in names:
            length = batch[name].size(-1)
            # Sides of similar length share one, or every pair of lengths would need a graph.
            wanted = round_up(longest if 2 * length >= longest else length, _SMALLEST_LENGTH_STEP)
            extra = max(0, min(wanted, self.length_limit) - length)
            padded[name] = F.pad(batch[name], (0, extra), value=PAD)
        return padded


def _pad_rows(batch: Batch) -> Batch:
    """A filler row has no target. It repeats the first row's input, since attention over nothing gives NaN."""
    rows = len(batch["target"])
    extra = round_up(rows) - rows
    if not extra:
        return batch
    padded = {}
    for name, tensor in batch.items():
        filler = tensor[:1].expand(extra, *tensor.shape[1:])
        padded[name] = torch.cat([tensor, torch.full_like(filler, PAD) if name == "target" else filler])
    return padded


# One forward and backward pass as a function of tensors, and a graph that repeats it.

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
def preserved_buffers(model: nn.Module) -> Iterator[None]:
    """Afterwards the model's buffers, such as batch norm's statistics, are as they were."""
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for buffer, before in buffers:
            buffer.copy_(before)


@contextlib.contextmanager
def without_side_effects(model: nn.Module) -> Iterator[None]:
    """Afterwards the random state, batch norm's statistics and the stacks' counts are as they were."""
    counts = guard.counts.copy()
    try:
        with preserved_buffers(model), preserved_random_state(next(model.parameters()).device):
            yield
    finally:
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


# Comparing replay with the eager pass, on the first batch of a run.

# Other shapes get other kernels, which round otherwise, and that can tip a maximum or a ReLU. A fault gives about 1.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-2, torch.float16: 5e-2, torch.bfloat16: 0.15}
_LOSS_SCALE = 1 / 8  # the run's first scale may well overflow in float16


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """Batch norm stays in training mode, and so does the model itself, which the L2 penalty asks."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        if module is not model and not isinstance(module, nn.BatchNorm1d):
            module.training = False
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


def _with_own_memory(sample: dict[str, Any]) -> dict[str, Any]:
    """A copy whose pass leaves the stream's states where they are."""
    inputs = dict(sample["net_input"])
    if "memory" in inputs:
        inputs["memory"] = Memory(inputs["memory"].states)
    return sample | {"net_input": inputs}


def _tolerance(weight: Tensor) -> float:
    is_tf32 = weight.dtype == torch.float32 and weight.is_cuda and torch.backends.cuda.matmul.allow_tf32
    return _TOLERANCES[torch.float16 if is_tf32 else weight.dtype]  # TF32 has float16's mantissa


def _error(found: PassResult, expected: PassResult) -> float:
    def groups(result: PassResult) -> list[list[Tensor]]:
        gradients = [gradient for gradient in result.gradients if gradient is not None]
        return [[result.loss], gradients] if result.states is None else [[result.loss], gradients, [result.states]]

    return sum(relative_error(ours, theirs) for ours, theirs in zip(groups(found), groups(expected), strict=True))


def compare_with_eager(
    model: nn.Module, criterion: nn.Module, passes: PassGraphs, sample: dict[str, Any], batch: Batch
) -> Comparison:
    """Captures the graph of `batch`, which is `sample` padded, and compares loss, states and all gradients.

    Padding changes dropout's masks, so the comparison has two steps: the padded pass against the plain one without
    dropout, and then the graph against the padded pass with the same masks.
    """
    graph = passes.capture(batch)
    passes.loss_scale.fill_(_LOSS_SCALE)

    def plain() -> PassResult:
        return run_pass(model, criterion, _with_own_memory(sample), passes.loss_scale)

    def padded() -> PassResult:
        return run_pass(model, criterion, as_sample(batch, model), passes.loss_scale)

    def replayed() -> PassResult:
        return graph.replay(batch)

    def once(run: Callable[[], PassResult]) -> PassResult:
        with without_side_effects(model):
            return run()

    with _without_dropout(model):
        padding_error = _error(once(padded), once(plain))
    graph_error = _error(once(replayed), once(padded))

    weight = next(model.parameters())
    with without_side_effects(model):
        speedup = graphs.speedup(plain, replayed, weight.device)
    return Comparison(padding_error + graph_error, _tolerance(weight), speedup)


# The stand-in for the criterion.

MOST_GRAPHS = 128
_TOKEN_CRITERIA = (CrossEntropy, CrossEntropyCriterion, LabelSmoothedCrossEntropyCriterion)  # they skip padding
_ROW_CRITERIA = (SequenceLoss, ClassificationLoss)  # these count rows, so their batches get no filler rows
_WRAPPERS = (ModuleProxyWrapper, LegacyDistributedDataParallel, DistributedDataParallel)
_SPARE_BYTES_PER_WEIGHT = 20  # in float32: a gradient, Adam's two moments, a running mean and the weight it displaces


class _KnownGradients(torch.autograd.Function):
    """A loss whose gradients, times `loss_scale`, have been computed already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, loss_scale: float, gradients: list[Tensor], *weights: Tensor) -> Tensor:
        ctx.loss_scale = loss_scale
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        factor = (d_loss / ctx.loss_scale).to(ctx.gradients[0].dtype)  # 1, or 0 for a batch that is to be ignored
        return None, None, None, *torch._foreach_mul(ctx.gradients, factor)


def _unwrap(model: Any) -> Any:
    while isinstance(model, _WRAPPERS):
        model = model.module
    return model


def _obstacle(model: nn.Module, criterion: Any, optimizer: Any) -> str | None:
    """Why this kind of training cannot be replayed, if it cannot."""
    if not getattr(type(model), "replayable", False):
        return f"the model {type(model).__name__}"
    if type(criterion) not in (*_TOKEN_CRITERIA, *_ROW_CRITERIA):
        return f"the criterion {type(criterion).__name__}"
    if getattr(criterion, "report_accuracy", False):
        return "--report-accuracy"
    if isinstance(optimizer, AMPOptimizer):
        return "--amp"
    return None


def _length_limit(model: Any) -> int:
    positions = model.max_positions()
    limits = positions if isinstance(positions, tuple) else [positions]
    return int(min((limit for limit in limits if limit is not None), default=2**31))


def _layout(weights: Sequence[Tensor]) -> list[tuple[int, bool]]:
    return [(weight.data_ptr(), weight.requires_grad) for weight in weights]


class ReplayedCriterion:
    """Called like `criterion`, but replays forward and backward from a graph wherever that is possible and pays.

    The first batch is compared with the eager pass. If that fails, or any later capture does, the rest of the run is
    eager. A single batch that has no graph, or whose range check fails, runs eagerly with the same padding and the same
    random draws, so an update does not depend on which graphs exist, and a resumed run equals an unbroken one.

    A model takes part by setting `replayable = True`. Its forward pass must then ignore padding on the right, and never
    wait for the device. It gets its `replay_arguments`, if it has any, as further keywords.
    """

    def __init__(self, model: nn.Module, criterion: Any, optimizer: Any) -> None:
        self._model = _unwrap(model)
        self._criterion = criterion
        self._optimizer = optimizer
        self._weights = list(self._model.parameters())
        self._layout = _layout(self._weights)
        self._path = FastPath("replay", fallback="the eager update")
        weight = self._weights[0]
        self._case = f"{type(self._model).__name__} in {str(weight.dtype).removeprefix('torch.')} on {weight.device}"
        self._reported_limit = False
        self._graphs = self._new_graphs()
        if self._graphs is not None:
            self._padding = Padding(_length_limit(self._model), filler_rows=type(criterion) in _TOKEN_CRITERIA)

    def _new_graphs(self) -> PassGraphs | None:
        if not self._path.enabled():
            return None
        spare_bytes = _SPARE_BYTES_PER_WEIGHT * sum(weight.numel() for weight in self._weights)
        recorder = graphs.new_recorder(self._weights[0].device, spare_bytes)
        if recorder is None:
            return None
        if obstacle := _obstacle(self._model, self._criterion, self._optimizer):
            logger.info("replay does not support %s, so the eager update runs.", obstacle)
            return None
        try:
            return PassGraphs(self._model, self._criterion, recorder)
        except torch.OutOfMemoryError as failure:
            self._path.failed(self._case, failure)
            return None

    def serves(self, model: nn.Module, criterion: Any, optimizer: Any) -> bool:
        """Whether it was made for these, and no weight has been moved or frozen since."""
        same_parts = _unwrap(model) is self._model and criterion is self._criterion and optimizer is self._optimizer
        return same_parts and _layout(self._weights) == self._layout

    def __call__(self, model: nn.Module, sample: dict[str, Any]) -> tuple[Tensor, int, dict[str, Any]]:
        """The loss, the sample size and what to log. `model` may be wrapped for several ranks."""
        # A graph would skip hooks, as of fairseq's NaN detector. A task may find a batch too large to pad.
        if self._graphs is None or self._model._forward_hooks or sample.get("skip_replay"):
            return self._criterion(model, sample)
        memory = sample["net_input"].get("memory")
        if memory is not None and memory.states is None:
            memory.states = self._model.decoder.zero_states(len(sample["target"]))
        batch = self._padding.pad(sample)
        if not self._prepare_graph(sample, batch):
            self._graphs = None  # frees their memory
            return self._criterion(model, sample)

        loss, logged, states = self._replay(model, batch, len(sample["target"])) or self._run_eagerly(model, batch)
        if memory is not None:
            memory.states = states
        return self._with_real_counts(loss, logged, sample)

    def _prepare_graph(self, sample: dict[str, Any], batch: Batch) -> bool:
        """Capture this batch's graph, if it is new and there is room. False if replay is to be given up."""
        passes = self._graphs
        assert passes is not None
        if not self._path.approved(
            self._case, lambda: compare_with_eager(self._model, self._criterion, passes, sample, batch)
        ):
            return False
        if passes.find(batch):
            return True
        if len(passes) >= MOST_GRAPHS:
            if not self._reported_limit:
                logger.info("replay has its limit of %d graphs, so batches of other shapes run eagerly.", MOST_GRAPHS)
                self._reported_limit = True
            return True
        try:
            passes.capture(batch)
        except Exception as failure:  # drivers raise all kinds; a fault of the batch itself returns in the eager pass
            self._path.failed(self._case, failure)
            return False
        return True

    def _replay(self, model: nn.Module, batch: Batch, real_rows: int) -> tuple[Tensor, Any, Tensor | None] | None:
        """The loss, the logged tensors and a stream's states. None if the batch must run eagerly."""
        assert self._graphs is not None
        graph = self._graphs.find(batch)
        if graph is None:
            return None
        scaler = getattr(self._optimizer, "scaler", None)
        loss_scale = 1.0 if scaler is None else float(scaler.loss_scale)
        self._graphs.loss_scale.fill_(loss_scale)
        result = graph.checked_replay(batch)
        if result is None:
            return None
        if result.stack_sequences:
            guard.counts["sequences"] += result.stack_sequences * real_rows // len(batch["target"])
        logged = {name: value.clone() for name, value in result.logged.items()}
        states = None if result.states is None else result.states.clone()
        return self._attach_gradients(model, result, loss_scale), logged, states

    def _attach_gradients(self, model: nn.Module, result: PassResult, loss_scale: float) -> Tensor:
        """The loss, such that its backward pass only hands the gradients over."""
        trained = [weight for weight in self._weights if weight.requires_grad]
        weights = [weight for weight, gradient in zip(trained, result.gradients, strict=True) if gradient is not None]
        gradients = [gradient for gradient in result.gradients if gradient is not None]
        # torch's DistributedDataParallel reduces gradients only for what came out of its own forward pass. So the loss
        # is fetched through the wrappers, with the model's forward method shadowed for that one call.
        self._model.forward = lambda loss: _KnownGradients.apply(loss, loss_scale, gradients, *weights)
        try:
            return model(result.loss)
        finally:
            del self._model.forward

    def _run_eagerly(self, model: nn.Module, batch: Batch) -> tuple[Tensor, Any, Tensor | None]:
        sample = as_sample(batch, self._model)
        loss, _, logged = self._criterion(model, sample)
        return loss, logged, final_states(sample)

    def _with_real_counts(
        self, loss: Tensor, logged: dict[str, Any], sample: dict[str, Any]
    ) -> tuple[Tensor, int, Any]:
        rows = len(sample["target"])
        logged_size = rows if self._criterion.sentence_avg else sample["ntokens"]
        counts = {"ntokens": sample["ntokens"], "nsentences": rows, "sample_size": logged_size}
        return loss, rows if type(self._criterion) in _ROW_CRITERIA else logged_size, logged | counts
