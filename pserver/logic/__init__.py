"""A shard's decisions: plain objects with no I/O, no threads and no clock. Callers pass `now`."""
