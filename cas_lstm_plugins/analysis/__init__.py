"""What a model knows and computes inside: test suites, surprisal, trees, hidden states and pictures."""
