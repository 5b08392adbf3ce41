"""The modules and operators through torch.compile, torch.export, torch.jit.trace and torch.func.

Eager results are the oracle, always on inputs of other sizes and values than those that were traced.
"""

import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from cas_lstm_plugins import UserError
from cas_lstm_plugins.nn import CASLSTM, MogrifierLSTM, StackAttention
from cas_lstm_plugins.ops import nondeterministic_stack, superposition_stack
from cas_lstm_plugins.ops.backends import BACKENDS
from cas_lstm_plugins.ops.dropout import dropout

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
BATCH = Dim("batch")
LENGTH = Dim("length")
BATCH_FIRST = {0: BATCH, 1: LENGTH}


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def padding(batch, length):
    return torch.rand(batch, length) < 0.3


class Cas:
    free_axes = ({0: LENGTH, 1: BATCH},)

    def build(self, backend):
        return CASLSTM(4, 5, 2, dropout=0.3, lam="trainable", backend=backend)

    def inputs(self, batch, length):
        return (leaf(length, batch, 4),)


class Mogrifier:
    free_axes = (BATCH_FIRST, ({1: BATCH}, {1: BATCH}))

    def build(self, backend):
        options = {"batch_first": True, "dropout": 0.3, "bidirectional": True, "state_dropout": 0.3}
        return MogrifierLSTM(4, 5, 2, rounds=2, rank=3, backend=backend, **options)

    def inputs(self, batch, length):
        return leaf(batch, length, 4), (leaf(4, batch, 5), leaf(4, batch, 5))


class Attention:
    def __init__(self, stack, masked, **options):
        self.stack = stack
        self.masked = masked
        self.options = options
        self.free_axes = (BATCH_FIRST, BATCH_FIRST) if masked else (BATCH_FIRST,)

    def build(self, backend):
        return StackAttention(8, self.stack, states=2, symbols=2, backend=backend, **self.options)

    def inputs(self, batch, length):
        x = leaf(batch, length, 8)
        return (x, padding(batch, length)) if self.masked else (x,)


class BothOperators(nn.Module):
    def __init__(self, bound, backend):
        super().__init__()
        self.bound = bound
        self.backend = backend

    def forward(self, actions, values, bottom, mask):
        options = {"padding_mask": mask, "return_weights": True, "backend": self.backend}
        probabilities = actions[:, :, 0, 0, :3].softmax(2)
        return (
            nondeterministic_stack(actions, values, bottom, window=self.bound, **options),
            superposition_stack(probabilities, values, depth=self.bound, **options),
        )


class Operators:
    free_axes = (BATCH_FIRST, BATCH_FIRST, None, BATCH_FIRST)

    def __init__(self, bound):
        self.bound = bound

    def build(self, backend):
        return BothOperators(self.bound, backend)

    def inputs(self, batch, length):
        return leaf(batch, length, 2, 2, 10), leaf(batch, length, 3), leaf(3), padding(batch, length)


CASES = {
    "cas": Cas(),
    "mogrifier": Mogrifier(),
    "nondeterministic": Attention("nondeterministic", masked=True, heads=2),
    "superposition": Attention("superposition", masked=False),
    "window": Attention("nondeterministic", masked=False, window=3),
    "depth": Attention("superposition", masked=True, heads=2, depth=2),
    "operators": Operators(bound=None),
    "bounded operators": Operators(bound=3),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
# The graph is the same for every back end, and tests/ops/test_library.py runs the operators on each of them.
wide_backends = pytest.mark.parametrize(
    "backend", [pytest.param(name, marks=[] if name == "numba" else [pytest.mark.slow]) for name in BACKENDS]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def floats(tree):
    return [item for item in tree_leaves(tree) if torch.is_tensor(item) and item.is_floating_point()]


def loss_of(result):
    return sum(output.sin().sum() for output in floats(result))


def outcome(module, inputs):
    """The results, and the gradients of the inputs and parameters, under a fixed seed for dropout."""
    torch.manual_seed(1)
    result = module(*inputs)
    parameters = [parameter for _, parameter in sorted(module.named_parameters())]
    return floats(result), torch.autograd.grad(loss_of(result), floats(inputs) + parameters)


def assert_same_as_eager(candidate, module, case, sizes):
    for batch, length in sizes:
        inputs = case.inputs(batch, length)
        assert_close(outcome(candidate, inputs), outcome(module, inputs))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("cas", "nondeterministic") else pytest.mark.slow) for name in CASES],
)
@wide_backends
def test_one_compiled_graph_serves_every_batch_and_length(name, backend):
    case = CASES[name]
    module = case.build(backend)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_same_as_eager(compiled, module, case, [(7, 6)])
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_as_eager(compiled, module, case, [(2, 9)])


@every_case
@wide_backends
def test_an_exported_program_is_saved_with_free_batch_and_length(case, backend):
    module = case.build(backend)
    program = torch.export.export(module, case.inputs(3, 6), dynamic_shapes=case.free_axes)
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_same_as_eager(torch.export.load(file).module(), module, case, [(2, 9), (1, 1)])


@pytest.mark.slow
@every_case
def test_a_strict_export_can_be_decomposed(case):
    module = case.build("auto").eval()
    program = torch.export.export(module, case.inputs(3, 6), dynamic_shapes=case.free_axes, strict=True)
    assert_same_as_eager(program.run_decompositions().module(), module, case, [(2, 9)])


@every_case
@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
def test_a_trace_is_right_on_new_inputs(case):
    module = case.build("auto").eval()
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(module, case.inputs(3, 6)), file)
    file.seek(0)
    assert_same_as_eager(torch.jit.load(file), module, case, [(6, 3), (2, 9), (1, 1)])


@every_case
def test_torch_func_gives_each_examples_gradients(case):
    module = case.build("auto").eval()
    examples = [case.inputs(2, 5) for _ in range(3)]
    stacked = tree_map(lambda *parts: torch.stack(parts).detach(), *examples)

    def loss(parameters, first, *others):
        return loss_of(torch.func.functional_call(module, parameters, (first, *others)))

    parameters = dict(module.named_parameters())
    gradient = torch.func.grad(loss, argnums=(0, 1))
    gradients = torch.func.vmap(lambda inputs: gradient(parameters, *inputs))(stacked)
    for index, inputs in enumerate(examples):
        expected = torch.autograd.grad(loss_of(module(*inputs)), [*parameters.values(), inputs[0]])
        assert_close([batch[index] for batch in tree_leaves(gradients)], expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mogrifier", "nondeterministic"])
def test_torch_func_has_forward_mode(name):
    module = CASES[name].build("auto").double().eval()
    x = CASES[name].inputs(2, 4)[0].detach().double()
    direction = torch.randn_like(x)

    def loss(x):
        return loss_of(module(x))

    _, slope = torch.func.jvp(loss, (x,), (direction,))
    assert_close(slope, (loss(x + 1e-6 * direction) - loss(x - 1e-6 * direction)) / 2e-6)


def test_compiled_calls_on_the_same_input_draw_their_own_dropout_masks():
    def difference(x):
        return dropout(x, 0.5, training=True) - dropout(x, 0.5, training=True)

    assert torch.compile(difference, fullgraph=True, backend="aot_eager")(leaf(6, 30)).any()


@pytest.mark.slow
def test_autocast_reaches_into_a_compiled_layer():
    module = CASES["cas"].build("auto")
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    inputs = CASES["cas"].inputs(3, 6)
    full_precision = outcome(module, inputs)
    with torch.autocast("cpu", torch.bfloat16):
        narrow = outcome(compiled, inputs)
        assert_close(narrow, outcome(module, inputs))
    assert not torch.equal(narrow[0][0], full_precision[0][0])


@pytest.mark.slow
def test_a_packed_sequence_is_compiled():
    module = CASLSTM(4, 5, bidirectional=True)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for lengths in [(3, 6, 2), (7, 2, 5, 5, 1)]:
        packed = pack_sequence([leaf(length, 4) for length in lengths], enforce_sorted=False)
        assert isinstance(compiled(packed)[0], PackedSequence)
        assert_close(outcome(compiled, (packed,)), outcome(module, (packed,)))


def test_a_packed_sequence_is_not_traced():
    packed = pack_sequence([torch.randn(2, 4), torch.randn(3, 4)], enforce_sorted=False)
    with pytest.raises(UserError, match="padded tensor"):
        torch.jit.trace(CASLSTM(4, 5), (packed,))


def test_a_traced_layer_refuses_an_input_of_another_width():
    traced = torch.jit.trace(MogrifierLSTM(4, 5), torch.randn(6, 3, 4))
    with pytest.raises((UserError, RuntimeError), match="3 features"):
        traced(torch.randn(6, 3, 3))


def test_the_length_limit_acts_inside_an_exported_program():
    layer = StackAttention(8, "superposition", length_limit=7)
    program = torch.export.export(layer, (torch.randn(3, 6, 8),), dynamic_shapes=(BATCH_FIRST,))
    with pytest.raises(UserError, match="length limit of 7"):
        program.module()(torch.randn(3, 8, 8))


@every_case
def test_onnx_runtime_agrees_at_the_exported_shape(case):
    import onnxruntime

    module = case.build("auto").eval()
    program = torch.onnx.export(module, case.inputs(2, 3), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    inputs = case.inputs(2, 3)
    names = [argument.name for argument in session.get_inputs()]
    arrays = [tensor.detach().numpy() for tensor in tree_leaves(inputs)]
    outputs = session.run(None, dict(zip(names, arrays, strict=True)))
    assert_close([torch.from_numpy(output) for output in outputs], floats(module(*inputs)))


class TwoSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = StackAttention(8, states=2, symbols=2)

    def forward(self, x):
        first, state = self.layer.step(x[:, :2])
        rest, _ = self.layer.step(x[:, 2:], state)
        return torch.cat([first, rest], dim=1)


def test_decoding_runs_eagerly_in_a_compiled_model_and_is_never_exported():
    model = TwoSteps()
    x = torch.randn(2, 5, 8)
    assert_close(torch.compile(model, backend="aot_eager")(x), model.layer(x))
    assert_close(torch.func.grad(lambda x: model(x).sum())(x), torch.func.grad(lambda x: model.layer(x).sum())(x))
    with pytest.raises(UserError, match="keeps state"):
        torch.export.export(model, (x,))
    with pytest.raises(UserError, match="keeps state"):
        torch.jit.trace(model, x)


@pytest.mark.slow
def test_the_default_compiler_needs_no_warm_up_in_a_new_process(pytestconfig):
    script = """
import torch
from cas_lstm_plugins.nn import MogrifierLSTM, StackAttention

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = MogrifierLSTM(4, 4, 2, batch_first=True, dropout=0.3, bidirectional=True, cell="cas", rank=2)
        self.stack = StackAttention(8, states=2, symbols=2)

    def forward(self, x):
        return self.stack(self.rnn(x)[0])

model = Model()
compiled = torch.compile(model, fullgraph=True, dynamic=True)
for shape in [(3, 6, 4), (5, 9, 4)]:
    x = torch.randn(shape)
    results = []
    for module in (compiled, model):
        torch.manual_seed(0)
        y = module(x)
        results.append((y, torch.autograd.grad(y.sin().sum(), list(model.parameters()))))
    torch.testing.assert_close(*results)
"""
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)
