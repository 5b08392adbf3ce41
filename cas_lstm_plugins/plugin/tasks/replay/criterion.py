"""A stand-in for the criterion, so that fairseq's accumulation, loss scaling and all-reduce work as they always do."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.distributed import LegacyDistributedDataParallel, ModuleProxyWrapper
from fairseq.optim import AMPOptimizer
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cas_lstm_plugins.ops import graphs
from cas_lstm_plugins.ops.fast_paths import FastPath
from cas_lstm_plugins.ops.stack import guard
from cas_lstm_plugins.plugin.criterions import ClassificationLoss, SequenceLoss
from cas_lstm_plugins.plugin.tasks.replay.padding import Batch, Padding
from cas_lstm_plugins.plugin.tasks.replay.passes import PassGraphs, PassResult, as_sample, final_states
from cas_lstm_plugins.plugin.tasks.replay.self_check import compare_with_eager

logger = logging.getLogger(__name__)

MOST_GRAPHS = 128
_TOKEN_CRITERIA = (CrossEntropyCriterion, LabelSmoothedCrossEntropyCriterion)  # sums over the targets that are not pad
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
