"""Test suites for syntax: the published ones, and tables of a user's own pairs."""
