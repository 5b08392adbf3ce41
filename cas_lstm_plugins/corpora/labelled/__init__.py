"""Labelled text: tables, JSON lines and sentiment trees, found by their contents."""
