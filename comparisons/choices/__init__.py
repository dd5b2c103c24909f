"""Fits to real and simulated choices."""
