"""Timings of efevi beside jitted pymdp, in the same run."""
