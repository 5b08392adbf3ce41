"""Stack attention: a differentiable stack in place of a transformer's self-attention.

    actions_t = W_a x_t      (through a softmax, for the superposition stack)
    v_t = activation(W_v x_t)
    y_t = W_y r_t            where r_t is the stack's reading after it has taken actions_t with the vector v_t

The equations of r_t are beside the code that computes them, in `ops/stack/superposition/reference.py` and
`ops/stack/nondeterministic/reference.py`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cas_lstm_plugins.errors import UserError, unknown_choice
from cas_lstm_plugins.nn.linear import Linear
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.linear import kernels_pay, stepwise_linear
from cas_lstm_plugins.ops.modes import eager_only, needs_builtin_ops
from cas_lstm_plugins.ops.precision import upcast
from cas_lstm_plugins.ops.stack import KINDS, StackState
from cas_lstm_plugins.ops.stack.api import check_bound, empty_stacks, run_stack
from cas_lstm_plugins.ops.stack.state import action_shape, check_length, check_padding_mask

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}
LENGTH_LIMIT = 512


def _check_bounds(stack: str, window: int | None, depth: int | None) -> None:
    check_bound("window", window)
    check_bound("depth", depth)
    if window is not None and stack != "nondeterministic":
        raise UserError(f"Only the nondeterministic stack has a window. Give the superposition stack depth={window}.")
    if depth is not None and stack != "superposition":
        raise UserError(f"Only the superposition stack has a depth. Give the nondeterministic stack window={depth}.")


class StackAttention(nn.Module):
    """Stack attention (DuSell and Chiang, 2024): x [B, n, d] -> [B, n, d]. A step sees only itself and earlier ones.

    Like `torch.nn.MultiheadAttention` it has no norm, dropout or residual; unlike that, the batch comes first.

    Args:
        embed_dim: d.
        stack: "nondeterministic" or "superposition".
        value_dim: m, the width of the vectors on each stack. By default the readings are about d wide in all.
        states, symbols: Q and G of the nondeterministic stack.
        heads: H, the number of independent stacks.
        activation: on pushed vectors: "none", "exp", "sigmoid" or "tanh". "auto" is the paper's: "exp" for the
            nondeterministic stack, and "none" for the other.
        window: for how many steps an element of the nondeterministic stack may be on top, from the one that pushes it.
        depth: how many cells the superposition stack keeps. With this or a window, time and memory are linear in
            length, and the state of `step` has a fixed size.
        length_limit: with no window or depth, longer sequences are refused, because time is cubic in length.
        backend: "auto", "triton", "numba", "torch" or "reference".

    Example:
        >>> layer = StackAttention(64, "nondeterministic", window=32)
        >>> layer(torch.randn(2, 1000, 64)).shape
        torch.Size([2, 1000, 64])
    """

    def __init__(
        self,
        embed_dim: int,
        stack: str = "nondeterministic",
        *,
        value_dim: int | None = None,
        states: int = 3,
        symbols: int = 3,
        heads: int = 1,
        activation: str = "auto",
        window: int | None = None,
        depth: int | None = None,
        length_limit: int = LENGTH_LIMIT,
        backend: str = "auto",
        **factory: Any,
    ) -> None:
        super().__init__()
        for name, choice, choices in (
            ("stack", stack, KINDS),
            ("activation", activation, ("auto", *ACTIVATIONS)),
            ("back end", backend, ("auto", *BACKENDS)),
        ):
            if choice not in choices:
                raise unknown_choice(name, choice, choices)
        sizes = {"embed_dim": embed_dim, "value_dim": value_dim, "states": states, "symbols": symbols, "heads": heads}
        for name, size in (sizes | {"length_limit": length_limit}).items():
            if size is not None and size < 1:
                raise UserError(f"{name} is {size}; it must be at least 1.")
        _check_bounds(stack, window, depth)
        nondeterministic = stack == "nondeterministic"
        if activation == "auto":
            activation = "exp" if nondeterministic else "none"
        self.embed_dim = embed_dim
        self.stack = stack
        self.heads = heads
        self.activation = activation
        self.window = window
        self.depth = depth
        self.length_limit = length_limit
        self.backend = backend
        self.action_shape = action_shape(stack, states, symbols)
        readings = heads * self.action_shape[:-1].numel()
        self.value_dim = value_dim or max(1, embed_dim // readings)
        self.actions = Linear(embed_dim, heads * self.action_shape.numel(), bias=False, **factory)
        self.values = Linear(embed_dim, heads * self.value_dim, bias=False, **factory)
        self.output = Linear(readings * self.value_dim, embed_dim, bias=False, **factory)
        self.bottom = nn.Parameter(torch.empty(heads, self.value_dim, **factory)) if nondeterministic else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weights afresh, as the paper does."""
        for projection in (self.actions, self.values, self.output):
            nn.init.xavier_uniform_(projection.weight)
        if self.bottom is not None:
            nn.init.uniform_(self.bottom, -0.1, 0.1)

    @property
    def bound(self) -> int | None:
        """The window or the depth, whichever this kind of stack has."""
        return self.window if self.stack == "nondeterministic" else self.depth

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """x [B, n, d] -> [B, n, d]. Steps where `padding_mask` [B, n] is true leave the stack alone, and give zeros."""
        readings, _ = self._run(x, padding_mask, weigh=False)
        return self._merge(readings, x)

    def attention_weights(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """The weights of each head, as the operators define them.

        They are [B, H, n, Q, G, 1 + n], or [B, H, n, Q, G, window], or [B, H, n, n] for the superposition stack.
        """
        _, weights = self._run(x, padding_mask, weigh=True)
        assert weights is not None
        return weights.view(x.size(0), self.heads, x.size(1), *self.action_shape[:-1], weights.size(-1))

    @eager_only
    def step(
        self, x: Tensor, state: StackState | None = None, padding_mask: Tensor | None = None
    ) -> tuple[Tensor, StackState]:
        """Take the next steps of a sequence, as a decoder does.

        Args:
            x: [B, k, d], with k at least 1.
            state: what the last call returned, or None to start. It is advanced in place.
            padding_mask: [B, k], for these steps alone. Those where it is true leave the stack alone, and give zeros.

        Returns:
            The output [B, k, d], and the state to pass in with the steps after these.

        Example:
            >>> layer = StackAttention(8, window=4)
            >>> left_padding = torch.tensor([[True, False, False], [False, False, False]])
            >>> output, state = layer.step(torch.randn(2, 3, 8), padding_mask=left_padding)
            >>> output, state = layer.step(torch.randn(2, 1, 8), state)
        """
        self._check(x, padding_mask)
        if state is None:
            backend = "reference" if needs_builtin_ops() else self.backend
            state = StackState(self._bottoms(x.size(0)), backend, self.bound)
        mask = self._for_each_head(padding_mask)
        check_length(state.steps + x.size(1), state.padding_with(mask), self._limit(), self.bottom is not None)
        readings, _ = state.advance(*self._project(x), padding_mask=mask)
        return self._merge(readings, x), state

    @eager_only
    def reorder(self, state: StackState, order: Tensor) -> None:
        """Let sequence i of `state` continue from the old sequence order[i], as beam search does."""
        state.reorder(self._order_of_heads(order))

    def stepper(self, rows: int) -> Callable[[int], "StackSteps"]:
        """For this package's decoders: starts batches of any size, with weights packed for about `rows` hypotheses.

        Make it and use it under `torch.no_grad()`.
        """
        layers = (self.actions, self.values, self.output)
        products = [stepwise_linear(layer.weight, None, 1, rows, self.backend) for layer in layers]
        fused = self.backend in ("auto", "numba") and kernels_pay(self.output.weight)
        return functools.partial(StackSteps, self, products, fused)

    def _order_of_heads(self, order: Tensor) -> Tensor:
        if self.heads == 1:
            return order
        return (order[:, None] * self.heads + torch.arange(self.heads, device=order.device)).flatten()

    def _check(self, x: Tensor, mask: Tensor | None) -> None:
        if torch.jit.is_tracing():  # a trace keeps no checks, and warns about each one
            return
        if x.dim() != 3 or x.size(2) != self.embed_dim:
            raise UserError(f"The input is {list(x.shape)}; it must be [batch, length, {self.embed_dim}].")
        check_padding_mask(mask, x)

    def _limit(self) -> int | None:
        return self.length_limit if self.bound is None else None

    def _for_each_head(self, mask: Tensor | None) -> Tensor | None:
        return mask if mask is None or self.heads == 1 else mask.repeat_interleave(self.heads, dim=0)

    def _run(self, x: Tensor, mask: Tensor | None, weigh: bool) -> tuple[Tensor, Tensor | None]:
        self._check(x, mask)
        actions, values = self._project(x)
        bottoms = self._bottoms(x.size(0))
        mask = self._for_each_head(mask)
        return run_stack(
            actions,
            values,
            bottoms,
            padding_mask=mask,
            return_weights=weigh,
            backend=self.backend,
            bound=self.bound,
            length_limit=self._limit(),
        )

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Actions [BH, n, ...] and values [BH, n, m], in at least float32: exp() soon overflows in half precision."""
        actions = self._split_heads(upcast(self.actions(x)), self.action_shape)
        values = self._split_heads(upcast(self.values(x)), (self.value_dim,))
        return self._activate(actions, values)

    def _activate(self, actions: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return actions.softmax(-1) if self.bottom is None else actions, ACTIVATIONS[self.activation](values)

    def _split_heads(self, projected: Tensor, shape: tuple[int, ...]) -> Tensor:
        return projected.unflatten(2, (self.heads, *shape)).transpose(1, 2).flatten(0, 1)

    def _bottoms(self, batch: int) -> Tensor | None:
        return None if self.bottom is None else upcast(self.bottom).sigmoid().repeat(batch, 1)

    def _merge(self, readings: Tensor, x: Tensor) -> Tensor:
        readings = readings.unflatten(0, (x.size(0), self.heads)).transpose(1, 2).flatten(2)
        return self.output(readings.to(self.output.weight.dtype))

    def extra_repr(self) -> str:
        bounds = [f"{name}={size}" for name, size in (("window", self.window), ("depth", self.depth)) if size]
        return ", ".join([self.stack, f"heads={self.heads}", f"activation={self.activation}", *bounds])


class StackSteps:
    """N hypotheses that are being decoded through a `StackAttention`, whose `step` is the reference."""

    def __init__(
        self, layer: StackAttention, products: list[Callable[[Tensor], Tensor]], fused: bool, batch: int
    ) -> None:
        self._layer = layer
        self._actions, self._values, self._output = products
        self._steps = 0
        self._stacks = empty_stacks(
            rows=batch * layer.heads,
            action_shape=layer.action_shape,
            width=layer.value_dim,
            bottom=layer._bottoms(batch),
            bound=layer.bound,
            backend=layer.backend,
            fused=fused,
        )

    def step(self, x: Tensor) -> Tensor:
        """x [N, d] -> [N, d]."""
        layer = self._layer
        self._steps += 1
        check_length(self._steps, None, layer._limit(), layer.bottom is not None)
        actions = upcast(self._actions(x)).reshape(-1, *layer.action_shape)
        values = upcast(self._values(x)).reshape(-1, layer.value_dim)
        readings = self._stacks.step(*layer._activate(actions, values))
        return self._output(readings.reshape(len(x), -1).to(x.dtype))

    def reorder(self, rows: Tensor) -> None:
        """Let hypothesis i continue from the old one rows[i]."""
        self._stacks.reorder(self._layer._order_of_heads(rows))
