"""Keeping further copies of a shard, and taking over from its primary."""
