"""Maths on tensors, free of fairseq. Each operator keeps a plain reference beside its fast back ends."""

from cas_lstm_plugins.ops.stack import nondeterministic_stack, superposition_stack

__all__ = ["nondeterministic_stack", "superposition_stack"]
