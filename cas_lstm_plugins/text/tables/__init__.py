"""Files with columns. `opening.open_table` reads any of them."""
