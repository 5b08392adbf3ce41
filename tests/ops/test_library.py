"""The registered operators. tests/nn/test_compile.py puts them through the compilers."""

import weakref

import pytest
import torch
from torch.testing import assert_close

from cas_lstm_plugins.ops import modes, nondeterministic_stack
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.stack import guard

OPERATORS = torch.ops.cas_lstm_plugins
QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def plain_scan(backend):
    inputs = [leaf(6, 3), None, leaf(2, 4), leaf(2, 4), None, None]
    weights = [leaf(3, 16), leaf(4, 16), leaf(16), None, []]
    return OPERATORS.scan.default, (*inputs, *weights, 0, "zigzag", False, True, backend, None)


def packed_scan_with_both_gates(backend):
    mask = torch.rand(2, 4, dtype=torch.float64)
    inputs = [leaf(5, 3), leaf(5, 4), leaf(2, 4), leaf(2, 4), torch.tensor([2, 2, 1], device="cpu"), mask]
    rounds = [leaf(4, 2), leaf(2, 3), leaf(3), leaf(3, 2), leaf(2, 4), leaf(4)]
    weights = [leaf(3, 20), leaf(4, 20), leaf(20), leaf(4, 4), rounds]
    return OPERATORS.scan.default, (*inputs, *weights, 2, "zigzag", True, True, backend, None)


def stack(is_nondeterministic, bound):
    def sample(backend):
        actions = leaf(2, 3, 1, 2, 5) if is_nondeterministic else leaf(2, 3, 3)
        bottom = leaf(4) if is_nondeterministic else None
        mask = torch.tensor([[False, False, False], [True, False, False]])
        return OPERATORS.stack.default, (actions, leaf(2, 3, 4), bottom, mask, True, backend, bound, None)

    return sample


SAMPLES = {
    "plain scan": plain_scan,
    "packed scan": packed_scan_with_both_gates,
    "superposition": stack(False, bound=None),
    "depth": stack(False, bound=2),
    "nondeterministic": stack(True, bound=None),
    "window": stack(True, bound=3),
}
every_sample = pytest.mark.parametrize("sample", SAMPLES.values(), ids=SAMPLES)


def gradients(outputs, arguments):
    inputs = [tensor for tensor in modes._float_tensors(arguments) if tensor.requires_grad]
    return torch.autograd.grad(sum(output.sin().sum() for output in outputs), inputs, retain_graph=True)


@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("backend", ["numba", "triton"])
@every_sample
def test_opcheck_without_the_compiler(sample, backend):
    operator, arguments = sample(backend)
    torch.library.opcheck(operator, (True, *arguments), test_utils=QUICK_CHECKS)


@pytest.mark.slow
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("keep_graph", [False, True])
@every_sample
def test_opcheck(sample, keep_graph, backend):
    operator, arguments = sample(backend)
    torch.library.opcheck(operator, (keep_graph, *arguments))


@pytest.mark.parametrize("sample", [packed_scan_with_both_gates, SAMPLES["window"]])
def test_opcheck_of_the_backward_operators(sample):
    operator, arguments = sample("auto")
    arguments = modes._map_arguments(lambda item: item.detach() if torch.is_tensor(item) else item, arguments)
    *outputs, handle = operator(False, *arguments)
    backward = getattr(OPERATORS, f"{operator.overloadpacket.__name__}_backward").default
    torch.library.opcheck(backward, (handle, outputs, *arguments), test_utils=QUICK_CHECKS)


def test_opcheck_of_the_dropout_mask():
    torch.library.opcheck(OPERATORS.dropout_mask.default, (torch.zeros(3, 5), 20_000), test_utils=QUICK_CHECKS)


@pytest.mark.short
@pytest.mark.usefixtures("device")
@pytest.mark.parametrize("backend", BACKENDS)
@every_sample
def test_kept_and_repeated_forward_passes_give_the_references_gradients(sample, backend):
    torch.manual_seed(0)
    operator, arguments = sample("reference")
    expected = operator(False, *arguments)[:-1]
    expected_gradients = gradients(expected, arguments)
    torch.manual_seed(0)
    operator, arguments = sample(backend)
    outputs = operator(True, *arguments)[:-1]
    assert_close(outputs, expected)
    assert_close(gradients(outputs, arguments), expected_gradients)
    assert_close(gradients(outputs, arguments), expected_gradients)  # the kept graph is spent by now


@pytest.fixture(scope="module")
def square():
    """An operator, and a weak reference to the input of each call of its function."""
    calls = []

    def run(x):
        calls.append(weakref.ref(x))
        return [x * x]

    call = modes.define_operator("test_square", "Tensor x", run, lambda x: [x.new_empty(x.shape)])
    return call, calls


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_runs_the_function_once(square, compiled):
    call, calls = square
    calls.clear()
    x = leaf(3)
    [y] = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x)
    y.sum().backward()
    assert_close(x.grad, 2 * x)
    assert len(calls) == 1


def test_the_kept_graph_is_freed_with_a_result_that_is_never_differentiated(square):
    call, calls = square
    result = call(leaf(3))
    assert calls[-1]() is not None
    del result
    assert calls[-1]() is None


@pytest.mark.usefixtures("square")
def test_the_kept_graph_survives_reuse_of_the_calls_memory():
    x = torch.tensor([1.0, 2.0])
    buffer = x.clone()
    y, handle = OPERATORS.test_square(True, buffer)
    buffer.zero_()
    y.zero_()
    assert_close(OPERATORS.test_square_backward(handle, [torch.ones(2)], x), [2 * x])


class Nondeterministic(torch.nn.Module):
    def forward(self, actions, values, bottom):
        return nondeterministic_stack(actions, values, bottom)


def test_the_range_guard_acts_on_each_call_of_an_exported_program():
    tame = (leaf(2, 8, 2, 2, 10), leaf(2, 8, 3), leaf(3))
    program = torch.export.export(Nondeterministic(), tame).module()
    wild = (1000 * tame[0], *tame[1:])
    redone = guard.counts["redone"]
    readings = program(*wild)
    assert guard.counts["redone"] > redone
    expected = nondeterministic_stack(*wild, backend="reference")
    assert_close(readings, expected)
    assert_close(gradients([readings], tame), gradients([expected], tame))
