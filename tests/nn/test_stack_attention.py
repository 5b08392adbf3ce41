import numpy as np
import pytest
import torch

from cas_lstm_plugins import UserError
from cas_lstm_plugins.nn import StackAttention
from cas_lstm_plugins.ops import nondeterministic_stack
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.stack import KINDS

every_kind = pytest.mark.parametrize("kind", KINDS)
VARIANTS = [
    {"stack": "superposition"},
    {"stack": "superposition", "depth": 2},
    {"stack": "nondeterministic"},
    {"stack": "nondeterministic", "window": 4},
]
every_variant = pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: "-".join(variant.keys() - {"stack"}))


@every_kind
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 3e-4)])
def test_the_authors_vectors(shared, kind, backend, dtype, tolerance):
    name = "layer_sup" if kind == "superposition" else "layer_dvpda"
    arrays = {key: torch.tensor(array) for key, array in np.load(shared / f"vectors/{name}.npz").items()}
    sizes = {"states": int(arrays.get("Q", 1)), "symbols": int(arrays.get("G", 1)), "value_dim": len(arrays["W_v"])}
    layer = StackAttention(arrays["x"].size(2), kind, **sizes, backend=backend, dtype=dtype)
    tensors = {"W_a": layer.actions.weight, "W_v": layer.values.weight, "W_y": layer.output.weight, "w": layer.bottom}
    tensors = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    for key, tensor in tensors.items():
        tensor.data.copy_(arrays[key])
    tensors["x"] = arrays["x"].to(dtype).requires_grad_()
    y = layer(tensors["x"])
    y.backward(arrays["grad_y"].to(dtype))
    for key, ours in {"y": y, **{f"grad_{key}": tensor.grad for key, tensor in tensors.items()}}.items():
        assert (ours - arrays[key]).abs().max() <= tolerance * max(1, arrays[key].abs().max())


@pytest.mark.parametrize("activation", ["none", "exp", "sigmoid", "tanh"])
def test_heads_are_independent_stacks(activation):
    layer = StackAttention(8, states=2, symbols=2, heads=3, value_dim=5, activation=activation).double()
    x = torch.randn(2, 7, 8, dtype=torch.float64)
    mask = torch.tensor([[False] * 7, [True] * 3 + [False] * 4])
    values = layer.values(x) if activation == "none" else getattr(torch, activation)(layer.values(x))
    heads = [
        nondeterministic_stack(
            actions.view(2, 7, 2, 2, 10), own, bottom.sigmoid(), padding_mask=mask, return_weights=True
        )
        for actions, own, bottom in zip(layer.actions(x).chunk(3, 2), values.chunk(3, 2), layer.bottom, strict=True)
    ]
    torch.testing.assert_close(layer(x, mask), layer.output(torch.cat([head[0].flatten(2) for head in heads], 2)))
    torch.testing.assert_close(layer.attention_weights(x, mask), torch.stack([head[1] for head in heads], 1))


@every_variant
@torch.no_grad()
def test_steps_and_reordering_equal_the_whole_sequence(variant):
    layer = StackAttention(8, heads=2, **variant)
    x = torch.randn(3, 9, 8)
    first, state = layer.step(x[:, :5])
    order = torch.tensor([2, 2, 0, 1])
    layer.reorder(state, order)
    later = [layer.step(x[order, step : step + 1], state)[0] for step in range(5, 9)]
    torch.testing.assert_close(torch.cat([first[order], *later], 1), layer(x)[order])


@every_kind
@pytest.mark.parametrize("mode", ["autocast", torch.bfloat16, torch.float16])
def test_mixed_precision(kind, mode):
    layer, x = StackAttention(16, kind), torch.randn(2, 20, 16)
    expected = layer(x)
    with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
        output = layer(x) if mode == "autocast" else layer.to(mode)(x.to(mode))
    assert output.dtype == (torch.bfloat16 if mode == "autocast" else mode)
    assert (output - expected).norm() < 0.03 * expected.norm()
    output.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


@every_variant
@pytest.mark.parametrize("backend", BACKENDS)
def test_padded_steps_equal_each_sequence_alone(variant, backend):
    layer = StackAttention(8, heads=2, states=2, symbols=2, backend=backend, **variant).double()
    x = torch.randn(3, 9, 8, dtype=torch.float64, requires_grad=True)
    mask = torch.arange(9) < torch.tensor([[0], [3], [5]])  # the last prompt is empty
    mask[0, 6] = True
    spoilt = x.masked_fill(mask[..., None], 1e6)
    prompt, state = layer.step(spoilt[:, :5], padding_mask=mask[:, :5])
    later = [layer.step(spoilt[:, step, None], state, mask[:, step, None])[0] for step in (5, 6)]
    ours = torch.cat([prompt, *later, layer.step(spoilt[:, 7:], state)[0]], dim=1)
    expected = torch.zeros_like(ours)
    for row, real in enumerate(~mask):
        expected[row, real] = layer(x[None, row, real])[0]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in (ours, expected)))


@every_variant
def test_a_bound_lifts_the_length_limit_and_the_refusal_suggests_one(variant):
    layer = StackAttention(4, length_limit=5, **variant)
    x = torch.randn(1, 6, 4)
    if layer.bound:
        torch.testing.assert_close(layer(x), layer.step(x)[0])
        return
    with pytest.raises(UserError, match="window=32" if layer.stack == "nondeterministic" else "depth=32"):
        layer(x)


def test_the_length_limit_counts_real_steps():
    layer, x = StackAttention(4, length_limit=5), torch.randn(1, 6, 4)
    assert layer(x, torch.tensor([[True] + [False] * 5]))[0, 1:].all()
    with pytest.raises(UserError, match=r"6 steps.*limit of 5"):
        layer(x)
    state = layer.step(x[:, :5])[1]
    with pytest.raises(UserError, match="limit of 5"):
        layer.step(x[:, 5:], state)
    state = layer.step(x, padding_mask=torch.arange(6)[None] < 2)[1]
    assert layer.step(x[:, :1], state)[0].all()
    with pytest.raises(UserError, match=r"6 steps.*limit of 5"):
        layer.step(x[:, :1], state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stack": "superpos"}, "superposition"),
        ({"heads": 0}, "heads is 0"),
        ({"activation": "relu"}, "tanh"),
        ({"window": 0}, "window is 0"),
        ({"depth": 8}, "window=8"),
        ({"stack": "superposition", "window": 8}, "depth=8"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(UserError, match=message):
        StackAttention(4, **options)
