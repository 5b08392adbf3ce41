"""Drawing, with matplotlib."""
