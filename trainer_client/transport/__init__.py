"""Moving frames to and from shards, through broken connections."""
