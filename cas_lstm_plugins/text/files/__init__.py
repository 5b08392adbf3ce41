"""Reading lines, segments and pairs from users' files."""
