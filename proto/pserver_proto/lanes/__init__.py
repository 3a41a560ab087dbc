"""The calling end of lanes, which clients use, and a primary for its backups."""
