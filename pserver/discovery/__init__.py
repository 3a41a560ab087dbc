"""How a daemon gets its index and finds the job's other daemons."""
