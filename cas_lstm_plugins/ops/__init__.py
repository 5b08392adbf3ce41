"""Maths on tensors, free of fairseq. Each operator keeps a plain reference beside its fast back ends."""
