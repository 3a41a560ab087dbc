"""A shard's values in memory: slabs of parameters, tables, and the memory budget."""
