"""Embedding tables in memory. Numba is loaded only when the first is created."""
