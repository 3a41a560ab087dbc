"""Being a trainer: joining, heartbeats, rounds, and news of lost updates."""
