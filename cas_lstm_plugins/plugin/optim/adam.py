"""fairseq's Adam, with the gradients' scaling, their clipping and the update fused into a few launches."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.adam import Adam, FairseqAdam, FairseqAdamConfig
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError
from cas_lstm_plugins.ops.fast_paths import Comparison, FastPath, relative_error
from cas_lstm_plugins.plugin.patches.patching import replaced

FUSED_OPTIMIZER = FastPath("fused-optimizer", fallback="fairseq's Adam")

_CLIP_EPSILON = 1e-6  # as in fairseq
_LARGEST_CHECKED_TENSOR = 1 << 14  # elements


class FusedAdam(Adam):
    """The update and the state of fairseq's `Adam`, by torch's fused kernel. Weights must be contiguous float32."""

    # It does not claim `supports_step_with_scale`: in bfloat16 fairseq would then never reset its gradients' factor.

    @torch.no_grad()
    def step(self, closure: Any = None, scale: Tensor | float = 1.0) -> Any:
        """Update the weights from their gradients divided by `scale`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            by_step = defaultdict(list)  # a weight that got no gradient in some update is a step behind
            for weight in group["params"]:
                if weight.grad is not None:
                    by_step[self._count_step(weight)].append(weight)
            for step, weights in by_step.items():
                self._update(weights, step, scale, group)
        return loss

    def _count_step(self, weight: Tensor) -> int:
        state = self.state[weight]
        if not state:
            state.update(step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        state["step"] += 1
        return state["step"]

    def _update(self, weights: list[Any], step: int, scale: Tensor | float, group: dict[str, Any]) -> None:
        beta1, beta2 = group["betas"]
        torch._fused_adamw_(
            weights,
            [weight.grad.contiguous() for weight in weights],
            [self.state[weight]["exp_avg"] for weight in weights],
            [self.state[weight]["exp_avg_sq"] for weight in weights],
            [],
            [weights[0].new_full((), step)] * len(weights),
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            weight_decay=group["weight_decay"],
            # torch adds epsilon after the bias correction. fairseq, like the papers' TensorFlow, adds it before.
            eps=group["eps"] / math.sqrt(1 - beta2**step),
            amsgrad=False,
            maximize=False,
            grad_scale=weights[0].new_ones(()).mul_(scale),
        )


def compare_with_plain(sizes: list[int], device: torch.device) -> Comparison:
    """Two updates by each implementation, of made-up weights with these numbers of elements."""
    generator = torch.Generator().manual_seed(0)
    gradients = [torch.randn(size, generator=generator, device="cpu").to(device) for size in sizes]
    fused_weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    plain_weights = [nn.Parameter(torch.zeros_like(gradient)) for gradient in gradients]
    options: dict[str, Any] = {"lr": 0.5, "eps": 0.01, "weight_decay": 0.1}
    fused = FusedAdam(fused_weights, **options)
    plain = Adam(plain_weights, **options)
    for scale in (4.0, -0.5):
        for fused_weight, plain_weight, gradient in zip(fused_weights, plain_weights, gradients, strict=True):
            fused_weight.grad = gradient.clone()
            plain_weight.grad = gradient / scale
        fused.step(scale=scale)
        plain.step()
    # Not timed: timings vary, and ranks that chose differently would round their weights apart.
    return Comparison(relative_error(fused_weights, plain_weights), tolerance=1e-4)


def _can_fuse(weights: list[Tensor]) -> bool:
    device = weights[0].device
    if not all(weight.dtype == torch.float32 and weight.is_contiguous() for weight in weights):
        return False
    if any(weight.device != device for weight in weights):
        return False
    sizes = [min(weight.numel(), _LARGEST_CHECKED_TENSOR) for weight in weights]
    return FUSED_OPTIMIZER.approved(f"Adam on {device}", lambda: compare_with_plain(sizes, device))


@dataclass
class AdamConfig(FairseqAdamConfig):
    embedding_lr_factor: float = field(default=1.0, metadata={"help": "embeddings learn at this times the rate"})


def check_factor(config: Any) -> None:
    if not 0 < config.embedding_lr_factor < math.inf:
        raise UserError(f"--embedding-lr-factor is {config.embedding_lr_factor}; it must be above 0.")


def mark_embeddings(model: nn.Module) -> None:
    """An optimiser sees only weights. fairseq hands this one attribute on to their float32 copies."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            vars(module.weight).setdefault("param_group", "embeddings")


def is_embedding(weight: Tensor) -> bool:
    return getattr(weight, "param_group", None) == "embeddings"


@register_optimizer("cas_adam", dataclass=AdamConfig)
class CASAdam(FairseqAdam):
    """`--optimizer adam`, with the same flags and the same updates up to rounding, in fewer passes over the weights.

    Scaling and clipping only note a factor, which the update applies as it reads the gradients. Where the fused kernel
    fails its first-use check, or the weights are not float32, fairseq's own code runs.
    """

    def __init__(self, cfg: AdamConfig, params: Iterable[Tensor]) -> None:
        check_factor(cfg)
        if cfg.fp16_adam_stats:
            raise UserError("--fp16-adam-stats needs --optimizer adam, with NVIDIA's apex. Leave out one of them.")
        FairseqOptimizer.__init__(self, cfg)  # `FairseqAdam` would build its own optimiser
        weights = list(params)
        self.is_fused = not cfg.use_old_adam and _can_fuse(weights)
        self._optimizer = (FusedAdam if self.is_fused else Adam)(weights, **self.optimizer_config)
        self._forget_factors()

    def _forget_factors(self) -> None:
        self._factor: Tensor | float = 1.0
        self._clip_factor: Tensor | float = 1.0

    def multiply_grads(self, c: Tensor | float) -> None:
        if self.is_fused:
            self._factor = self._factor * c
        else:
            super().multiply_grads(c)

    def clip_grad_norm(self, max_norm: float, aggregate_norm_fn: Any = None) -> Tensor:
        if not self.is_fused:
            return super().clip_grad_norm(max_norm, aggregate_norm_fn)
        gradients = [weight.grad for weight in self.params if weight.grad is not None]
        norm = self._factor * torch.nn.utils.get_total_norm(gradients)
        if aggregate_norm_fn is not None:
            norm = aggregate_norm_fn(norm)
        if max_norm > 0:
            self._clip_factor = (max_norm / (norm + _CLIP_EPSILON)).clamp(max=1)
        return norm

    @property
    def supports_flat_params(self) -> bool:
        return self.cfg.embedding_lr_factor == 1

    def is_for_adam(self, weight: Tensor) -> bool:
        return True

    def update_others(self, weights: Iterable[Tensor], scale: Tensor | float, group: dict[str, Any]) -> None:
        """Update the weights that are not for Adam, from their gradients divided by `scale`."""

    def _by_rate(self, group: dict[str, Any]) -> list[dict[str, Any]]:
        by_factor = defaultdict(list)
        for weight in filter(self.is_for_adam, group["params"]):
            by_factor[self.cfg.embedding_lr_factor if is_embedding(weight) else 1].append(weight)
        return [group | {"params": weights, "lr": factor * group["lr"]} for factor, weights in by_factor.items()]

    def step(self, closure: Any = None, scale: Tensor | float = 1.0, groups: Any = None) -> None:
        [group] = self.param_groups  # schedules and checkpoints see one group, whatever the factor
        scale = scale / (self._factor * self._clip_factor)
        self.update_others([weight for weight in group["params"] if not self.is_for_adam(weight)], scale, group)
        with replaced(self.optimizer, "param_groups", self._by_rate(group)):
            if self.is_fused:
                self.optimizer.step(closure, scale=scale)
            else:
                super().step(closure, scale, groups)
        self._forget_factors()

    def zero_grad(self) -> None:
        super().zero_grad()
        self._forget_factors()

    def state_dict(self) -> dict[str, Any]:
        """With beta1 = 0 no update reads the last one's first moment, so it is left out: a third of a checkpoint."""
        saved = super().state_dict()
        if all(group["betas"][0] == 0 for group in self.param_groups):
            saved["state"] = {
                index: {name: value for name, value in state.items() if name != "exp_avg"}
                for index, state in saved["state"].items()
            }
        return saved

    def load_state_dict(self, state_dict: dict[str, Any], optimizer_overrides: Any = None) -> None:
        super().load_state_dict(state_dict, optimizer_overrides)
        for state in self.optimizer.state.values():
            if "exp_avg_sq" in state and "exp_avg" not in state:
                state["exp_avg"] = torch.zeros_like(state["exp_avg_sq"])
