"""Probabilistic context-free grammars: reading them, sampling from them, and their exact probabilities."""
