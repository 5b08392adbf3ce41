"""Differentiable stacks, computed as attention over what was pushed.

Shapes: B sequences, n steps, m units in a vector, Q states, G stack symbols, S = QG. The element on top of a stack is
always one that some step pushed, so a reading is a weighted sum of pushed vectors. A chart computes those weights from
the actions alone, and one matrix product does the rest.
"""

from cas_lstm_plugins.ops.stack.api import nondeterministic_stack, run_stack, superposition_stack
from cas_lstm_plugins.ops.stack.state import KINDS, StackState, action_shape

__all__ = ["KINDS", "StackState", "action_shape", "nondeterministic_stack", "run_stack", "superposition_stack"]
