"""The superposition stack, which blends a push, a pop and a no-op at every step."""
