"""What a job holds, and on which shard: types, parameters, tables and placement."""
