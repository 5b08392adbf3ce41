"""A random recurrent layer that can check any back end against the reference."""

import torch
from torch.testing import assert_close

from cas_lstm_plugins.ops import recurrent
from cas_lstm_plugins.ops.recurrent import LayerWeights, Round


class RandomLayer:
    """A random layer and batch, as a flat list of tensors that can be swapped for copies."""

    def __init__(self, sizes, m, d, rounds, rank, variant="zigzag", capped=True, cell_aware=False, masked=True):
        self.sizes, self.variant, self.capped, self.cell_aware = sizes, variant, capped, cell_aware
        n, b, width = sum(sizes), sizes[0], (5 if cell_aware else 4) * d
        self.mask = torch.rand(b, d).lt(0.7) / 0.7 if masked else None
        self.tensors = [torch.randn(shape) for shape in [(n, m), (n, d), (b, d), (b, d), (width,)]]
        self.tensors += [torch.rand(4, d), *(torch.randn(k, width) / k**0.5 for k in (m, d))]
        maps = [(d, d), (m, d)] if variant == "mlstm" else [((d, m), (m, d))[z % 2] for z in range(rounds)]
        self.each = 3 if rank else 2
        for inputs, outputs in maps:
            shapes = [(inputs, rank), (rank, outputs)] if rank else [(inputs, outputs)]
            self.tensors += [*(torch.randn(shape) / shape[0] ** 0.5 for shape in shapes), torch.randn(outputs) / 3]

    def leaves(self, dtype):
        return [tensor.to(dtype, copy=True).requires_grad_() for tensor in self.tensors]

    def weights(self, bias, mix, w_input, w_hidden, *rest):
        rounds = tuple(
            Round(rest[k : k + self.each - 1], rest[k + self.each - 1]) for k in range(0, len(rest), self.each)
        )
        return LayerWeights(
            w_input, w_hidden, bias, mix if self.cell_aware else None, self.capped, rounds, self.variant
        )

    def scan(self, backend, x, below, h0, c0, *weights):
        return recurrent.scan(x, below, (h0, c0), self.weights(*weights), self.sizes, backend, self.mask)

    def steps(self, backend, x, below, h0, c0, *weights):
        step, states = recurrent.stepper(self.weights(*weights), len(self.sizes), len(h0), backend), [(h0, c0)]
        for x_t, below_t in zip(x.split(self.sizes), below.split(self.sizes), strict=True):
            states.append(step(x_t, below_t, states[-1]))
        return tuple(torch.cat(part) for part in zip(*states[1:], strict=True))

    def check(self, run, backend, dtype):
        exact = self.leaves(torch.float64)
        inputs = self.leaves(dtype)
        expected, actual = self.scan("reference", *exact), run(backend, *inputs)
        cotangents = [torch.randn_like(part) for part in actual]
        expected += torch.autograd.grad(expected, exact, [part.double() for part in cotangents], materialize_grads=True)
        actual += torch.autograd.grad(actual, inputs, cotangents, materialize_grads=True)
        tolerance = 1e-11 if dtype == torch.float64 else 3e-5
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours.double(), theirs, rtol=0, atol=tolerance * max(1, theirs.abs().max().item()))
