"""Getting the corpora of the papers."""
