"""Changing a job's number of shards while it trains. resize.proto has the steps."""
