"""Lets the operators work under `torch.compile`, `torch.export`, `torch.jit.trace` and `torch.func`.

The functions at the top tell which of these is running the code. `define_operator` registers a differentiable function
with `torch.library`, so that compilers see it as one opaque operator. The function may then do anything that eager code
may: choose a back end, call Numba or Triton, or branch on its data. Its gradient comes from a second operator,
`NAME_backward`, which runs the autograd graph that the function builds.

Only tensors can pass between two operators. The first therefore returns a small extra tensor, the *handle*, and the
autograd graph is kept for as long as that tensor's memory lives. If no graph is found for a handle, as in an exported
program or a second backward pass, the function is run again. The handle comes last, because `torch.library.opcheck`
cannot add floats to an integer first result.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import torch
from torch import Tensor

from cas_lstm_plugins.errors import UserError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
NAMESPACE = "cas_lstm_plugins"
# These functions wait for the device to choose their next step, which a captured CUDA graph cannot do.
_TAGS = (torch.Tag.cudagraph_unsafe,)


def is_building_graph() -> bool:
    """Whether `torch.compile`, `torch.export` or `torch.jit.trace` is recording the code."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_saving_graph() -> bool:
    """Whether the graph must stand without the Python code, as those of `torch.export` and `torch.jit.trace` do."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def needs_builtin_ops() -> bool:
    """Whether only torch's own operators will do, as under `torch.func` and in an export to ONNX."""
    return torch._C._are_functorch_transforms_active() or (is_building_graph() and torch.onnx.is_in_onnx_export())


def needs_custom_op() -> bool:
    """Whether a graph is being recorded that can hold this package's operators."""
    return is_building_graph() and not needs_builtin_ops()


def is_eager() -> bool:
    """Whether tensors hold real data and nothing is recorded, so that any kernel may run."""
    return not (is_building_graph() or needs_builtin_ops())


def eager_only(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a function that keeps state between calls: `torch.compile` runs it as it is, and exports refuse it."""

    @functools.wraps(function)
    def wrapper(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if is_saving_graph():
            raise UserError(
                f"{function.__qualname__} keeps state between calls, so it cannot be exported or traced. "
                "Export the call on whole sequences instead."
            )
        if torch.compiler.is_compiling():
            # As a decorator, `disable` would load the compiler whenever this package is imported.
            return torch.compiler.disable(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return wrapper


class _Graph(NamedTuple):
    inputs: list[Tensor]
    outputs: Sequence[Tensor]


_graphs: weakref.WeakKeyDictionary[torch.UntypedStorage, _Graph] = weakref.WeakKeyDictionary()


def _is_float(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.is_floating_point()


def _float_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    """The arguments that have gradients, in order. Lists are opened."""
    tensors = []
    for argument in arguments:
        if isinstance(argument, list):
            tensors += _float_tensors(argument)
        elif _is_float(argument):
            tensors.append(argument)
    return tensors


def _map_arguments(function: Callable[[Any], Any], arguments: Sequence[Any]) -> list[Any]:
    """Apply `function` to each argument, and to each element of those that are lists."""
    return [_map_arguments(function, item) if isinstance(item, list) else function(item) for item in arguments]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _new_handle() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def _build_graph(function: Callable[..., Sequence[Tensor]], arguments: Sequence[Any]) -> _Graph:
    """Run `function` under autograd, on copies: a compiler may reuse an argument's memory once the call returns."""

    def as_leaf(argument: Any) -> Any:
        return argument.detach().clone().requires_grad_(_is_float(argument)) if torch.is_tensor(argument) else argument

    # Autograd is switched off inside an operator, and enable_grad alone does not bring it back.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = _map_arguments(as_leaf, arguments)
        return _Graph(inputs=_float_tensors(leaves), outputs=function(*leaves))


def define_operator(
    name: str, schema: str, function: Callable[..., Sequence[Tensor]], fake: Callable[..., Sequence[Tensor]]
) -> Callable[..., list[Tensor]]:
    """Register `torch.ops.cas_lstm_plugins.NAME` and `NAME_backward`.

    Args:
        name: the operator's name.
        schema: the arguments of `function` in torch's schema language, such as "Tensor x, int? depth".
        function: returns new floating-point tensors, and the same ones whenever it gets the same arguments.
        fake: takes the same arguments, and returns empty, contiguous tensors of the results' shapes and dtypes.

    Returns:
        A function that takes those arguments by position, and gives the results of `function` through the operator.
    """

    def forward(keep_graph: bool, *arguments: Any) -> list[Tensor]:
        handle = _new_handle()
        if not keep_graph:
            with torch.no_grad():
                return [*(output.contiguous() for output in function(*arguments)), handle]
        graph = _build_graph(function, arguments)
        _graphs[handle.untyped_storage()] = graph
        return [*map(_copy, graph.outputs), handle]

    def backward(handle: Tensor, d_outputs: list[Tensor], *arguments: Any) -> list[Tensor]:
        graph = _graphs.pop(handle.untyped_storage(), None) or _build_graph(function, arguments)
        used = [index for index, output in enumerate(graph.outputs) if output.requires_grad]
        with torch.inference_mode(False):
            gradients = torch.autograd.grad(
                outputs=[graph.outputs[index] for index in used],
                inputs=graph.inputs,
                grad_outputs=[d_outputs[index] for index in used],
                materialize_grads=True,
            )
        return [_copy(gradient) for gradient in gradients]

    def fake_forward(keep_graph: bool, *arguments: Any) -> list[Tensor]:
        return [*fake(*arguments), _new_handle()]

    def fake_backward(handle: Tensor, d_outputs: list[Tensor], *arguments: Any) -> list[Tensor]:
        return [tensor.new_empty(tensor.shape) for tensor in _float_tensors(arguments)]

    forward_op = _register(name, f"bool keep_graph, {schema}", forward, fake_forward)
    backward_op = _register(f"{name}_backward", f"Tensor handle, Tensor[] d_outputs, {schema}", backward, fake_backward)
    _register_autograd(forward_op, backward_op)

    def call(*arguments: Any) -> list[Tensor]:
        needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in _float_tensors(arguments))
        keep_graph = needs_gradients and not is_saving_graph()  # a saved graph is mostly run for inference
        return forward_op(keep_graph, *arguments)[:-1]

    return call


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    operator = torch.library.custom_op(
        f"{NAMESPACE}::{name}", real, mutates_args=(), schema=f"({schema}) -> Tensor[]", tags=_TAGS
    )
    operator.register_fake(fake)
    return operator


def _register_autograd(forward_op: Any, backward_op: Any) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        tensors = [output[-1]]

        def set_aside(argument: Any) -> Any:
            if not torch.is_tensor(argument):
                return argument
            tensors.append(argument)
            return Tensor  # marks its place

        ctx.arguments = _map_arguments(set_aside, inputs[1:])
        ctx.save_for_backward(*tensors)

    def backward(ctx: Any, d_outputs: list[Tensor]) -> tuple[Any, ...]:
        saved = iter(ctx.saved_tensors)
        handle = next(saved)
        arguments = _map_arguments(lambda argument: next(saved) if argument is Tensor else argument, ctx.arguments)
        gradients = iter(backward_op(handle, d_outputs[:-1], *arguments))
        return None, *_map_arguments(lambda argument: next(gradients) if _is_float(argument) else None, arguments)

    forward_op.register_autograd(backward, setup_context=setup_context)
