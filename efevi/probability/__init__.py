"""Zeros, logs, entropies and the tables that they are taken of."""
