"""The command line: each command parses its options, calls the pipeline and shows the result."""
