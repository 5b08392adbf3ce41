"""The maintainers' scripts. Run one from the root of the checkout, as in `python -m tools.doc_commands`."""
