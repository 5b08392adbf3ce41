"""Training: `plan` works out and checks a fairseq-train command, and `launch` runs it."""
