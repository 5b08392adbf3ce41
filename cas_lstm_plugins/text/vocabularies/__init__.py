"""Cutting text into tokens, and numbering them."""
