"""Agents, their environments, and the loops that run one in the other."""
