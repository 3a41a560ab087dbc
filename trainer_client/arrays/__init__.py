"""Checking users' arguments and arrays, and converting them to NumPy."""
