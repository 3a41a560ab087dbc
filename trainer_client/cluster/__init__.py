"""Finding a job's shards, and checking that they belong together."""
