"""Differentiable stacks, computed as attention over what was pushed.

Shapes: B sequences, n steps, m units in a vector, Q states, G stack symbols, S = QG. The element on top of a stack is
always one that some step pushed, so a reading is a weighted sum of pushed vectors. A chart computes those weights from
the actions alone, and one matrix product does the rest.

Each kind of stack has a folder, with its equations in `reference.py` and a file for each fast back end:

    superposition       blends a push, a pop and a no-op at every step
    nondeterministic    sums over all runs of a pushdown automaton
    bounded_depth       the superposition stack with a fixed number of cells
    windowed            the nondeterministic stack with a limit on how long an element may stay on top

A call goes from `api` through `sequence` (padding) and `state` (the pushed vectors) to the chart that `dispatch`
chooses, which `guard` keeps safe from underflow. A decoder on a CPU takes its single steps in `decoding` instead.
"""

from cas_lstm_plugins.ops.stack.api import nondeterministic_stack, run_stack, superposition_stack
from cas_lstm_plugins.ops.stack.state import KINDS, StackState, action_shape

__all__ = ["KINDS", "StackState", "action_shape", "nondeterministic_stack", "run_stack", "superposition_stack"]
