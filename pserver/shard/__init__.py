"""A running shard. Every change to its job or its values passes through here."""
