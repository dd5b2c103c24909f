"""Beliefs and Dirichlet counts from observations."""
