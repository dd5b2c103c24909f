"""Checks of efevi against pymdp. Each has a `run` that prints a table and says if it passed."""
