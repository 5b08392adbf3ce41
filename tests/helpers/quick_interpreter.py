"""Changes to Triton's interpreter, for the kernels' tests."""

import dataclasses

import triton.language as tl
from triton.runtime import interpreter


def speed_up():
    """Takes out two costs that change no result, and are most of the kernels' testing time."""
    # It works out every integer operation twice, for an overflow check that only a debug build reads.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # It patches Triton's language again at every call of a helper, though once for each module and launch will do.
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched = {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch_language(function)
        return patched[function.__module__]

    def launch_afresh(*arguments, **options):
        patched.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def mend_comparisons():
    """It gives a comparison's result the type of its operands. Triton 3.9 refuses a mask spread from that."""
    binary_op = interpreter.InterpreterBuilder.binary_op

    def typed_op(self, lhs, rhs, op):
        result = binary_op(self, lhs, rhs, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    interpreter.InterpreterBuilder.binary_op = typed_op
