"""Figures about models and their output."""
