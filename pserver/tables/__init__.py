"""Embedding tables on a shard. Numba is loaded only when the first of them is created."""
