"""Checks and benchmarks against pymdp. Run `python -m comparisons --help` from a clone."""
