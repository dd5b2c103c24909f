"""The generative model: its tables, its labels and the ways to build one."""
