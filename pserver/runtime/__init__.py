"""A daemon's process, and the roles in which it serves."""
