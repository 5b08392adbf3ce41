"""Whole runs, on real data and through fairseq, which takes a GPU if one is visible."""
